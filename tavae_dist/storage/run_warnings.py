"""The warnings in the results of runs: reading them, and merging repeated ones for display."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import orjson

WarningsByRun = Mapping[str, Sequence[str]]  # by run id

_HEAD_BYTE_COUNT = 4096
_WARNINGS_ENTRY = re.compile(rb'"warnings": (\[(?:[\s,]++|"(?:[^"\\]++|\\.)*+")*+\])')
_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
# A number or a list of numbers, but not the digits in a name such as `bleu_4`.
_NUMBERS = re.compile(rf"(?<![\w.])-?{_NUMBER}(?:(?:, ?| and ){_NUMBER})*")


def read_warnings(result_file: Path) -> list[str]:
    """Return the warnings in a run's result.json, or none if the run has no result.

    They are near the start of the file. Parsing all of it would slow `tavae status` by a third.
    """
    try:
        with result_file.open("rb", buffering=0) as file:
            head = file.read(_HEAD_BYTE_COUNT)
            if match := _WARNINGS_ENTRY.search(head):
                return orjson.loads(match[1])
            return orjson.loads(head + file.read())["warnings"]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError):
        return [f"{result_file} is corrupt or unreadable."]


def read_warnings_by_run(
    output_directory: Path, run_names: Iterable[str | None]
) -> dict[str, list[str]]:
    """Return the warnings, by run id, of those directories in `run_names` that have any."""
    return {
        name.rpartition("-")[2]: warnings
        for name in run_names
        if name and (warnings := read_warnings(output_directory / name / "result.json"))
    }


def list_distinct_warnings(warnings_by_run: WarningsByRun) -> list[str]:
    return list(dict.fromkeys(text for texts in warnings_by_run.values() for text in texts))


def collapse_repeated_warnings(warnings: Sequence[str]) -> list[str]:
    """Return the first of each set of `warnings` that differ only in numbers, with their count."""
    texts_by_pattern: dict[str, list[str]] = {}
    for text in warnings:
        texts_by_pattern.setdefault(_mask_numbers(text), []).append(text)
    return [
        f"{first} ({len(others)} more like this.)" if others else first
        for first, *others in texts_by_pattern.values()
    ]


class WarningNotes:
    """The footnotes of a table. Warnings that differ only in numbers share one note."""

    def __init__(self) -> None:
        self._number_by_pattern: dict[str, int] = {}
        self._notes: dict[int, dict[str, str]] = {}  # by note number, each run's first text
        self.omits_texts = False  # whether a note stands for different texts

    def add_runs(self, warnings_by_run: WarningsByRun, run_count: int = 0) -> str:
        """Add the warnings of a row or cell, and return their markers, such as "W1 W3".

        If a warning applies to fewer than `run_count` runs, its marker says so: "W1(2/3)".
        Adding a run again does not change the notes.
        """
        run_numbers = [
            number
            for run_id, texts in warnings_by_run.items()
            for number in {self._add_warning(run_id, text) for text in texts}
        ]
        if not run_count:
            return " ".join([f"W{number}" for number in sorted(set(run_numbers))])
        return " ".join(
            f"W{number}({count}/{run_count})" if count < run_count else f"W{number}"
            for number, count in sorted(Counter(run_numbers).items())
        )

    def format_notes(self) -> dict[str, str]:
        """Return the text of each note, with the runs that it applies to, by marker."""
        notes = {}
        for number, text_by_run in self._notes.items():
            run_id, text = next(iter(text_by_run.items()))
            if len(text_by_run) == 1:
                scope = f"Run {run_id}."
            elif len(set(text_by_run.values())) == 1:
                scope = f"{len(text_by_run)} runs."
            else:
                scope = f"{len(text_by_run)} runs. The numbers are those of run {run_id}."
            notes[f"W{number}"] = f"{text} ({scope})"
        return notes

    def _add_warning(self, run_id: str, text: str) -> int:
        """Record that the run has the warning `text`, and return the number of its note."""
        number = self._number_by_pattern.setdefault(_mask_numbers(text), len(self._notes) + 1)
        text_by_run = self._notes.setdefault(number, {})
        text_by_run.setdefault(run_id, text)
        self.omits_texts |= text != next(iter(text_by_run.values()))
        return number


@lru_cache(maxsize=4096)
def _mask_numbers(text: str) -> str:
    return _NUMBERS.sub("#", text)
