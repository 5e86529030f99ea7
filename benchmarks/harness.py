"""The benchmarks' shared inputs, and helpers that time a call, a command or a run's steps."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import psutil

from tavae_dist.cli.tables import TableRow, format_table
from tavae_dist.files import read_json_lines

TAVAE_COMMAND = (sys.executable, "-m", "tavae_dist")
REFERENCE_SCRIPT = Path(__file__).parent / "yardstick" / "yardstick.py"
THROUGHPUT_METRIC = "throughput/sentences_per_second"
MINIMAL_EVALUATION = ("eval.samples=1", "eval.sentences=20", "eval.max_sentences=100")

TableRows = Iterator[TableRow]


class LogEvent(TypedDict):
    """A line of a run's metrics.jsonl."""

    step: int
    time: float  # Unix time
    scalars: dict[str, float]


@dataclass(frozen=True)
class BenchmarkInputs:
    """The options of `python -m benchmarks`."""

    ptb_file: Path
    news_file: Path
    large_corpus: Path
    repetition_count: int
    output_directory: Path

    @property
    def run_overrides(self) -> dict[tuple[str, str], list[str]]:
        """The `tavae train` arguments of the shared runs, by model and size (small or large)."""
        small = ["data=cr", "recipe=quick"]
        data_overrides = {
            ("tavae", "small"): small,
            ("tavae", "large"): [f"data.path={self.large_corpus}"],
            ("ctermgan", "small"): small,
            ("ctermgan", "large"): ["data=coco"],
        }
        return {
            (model, size): [f"model={model}", *overrides, f"output={self.output_directory}"]
            for (model, size), overrides in data_overrides.items()
        }

    def get_or_train_run(self, model: str, size: str) -> Path:
        """Return a shared run's directory, after training the run if no benchmark has yet."""
        return Path(run_tavae("train", *self.run_overrides[model, size])["run_dir"])


def print_table(rows: Sequence[TableRow]) -> None:
    """Print `rows` with every column that occurs in any of them."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print(format_table(rows, columns), flush=True)


def time_call[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[float, T]:
    """Return the call's wall-clock seconds and its result."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def time_command(*command: object) -> float:
    """Return the wall-clock seconds of a subprocess, whose standard output is discarded."""
    arguments = list(map(str, command))
    return time_call(subprocess.run, arguments, check=True, stdout=subprocess.DEVNULL)[0]


def run_tavae(*arguments: object, **environment: str) -> Any:
    """Run `tavae` in a subprocess, and return its `--json` output."""
    command = [*TAVAE_COMMAND, *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def sum_step_seconds(events: Sequence[LogEvent], batch_size: int) -> float:
    """Return the time of the steps up to the last event, without logging, validation and saving."""
    seconds = 0.0
    previous_step = 0
    for event in events:
        if sentences_per_second := event["scalars"].get(THROUGHPUT_METRIC):
            seconds += (event["step"] - previous_step) * batch_size / sentences_per_second
            previous_step = event["step"]
    return seconds


def estimate_first_step_time(events: Sequence[LogEvent], batch_size: int) -> float:
    """Return the Unix time at which the run began its first step."""
    return events[0]["time"] - sum_step_seconds(events[:1], batch_size)


def train_until_validation(
    overrides: Sequence[str], output_directory: Path, **environment: str
) -> tuple[list[LogEvent], float]:
    """Train TA-VAE until its first validation.

    Return the events before that validation, and the median resident memory of the steps in MiB.
    """
    command = [*TAVAE_COMMAND, "train", *overrides, f"output={output_directory}"]
    process = psutil.Popen(command, env=os.environ | environment)
    events: list[LogEvent] = []
    validation_indices: list[int] = []
    resident_mib = []
    while not validation_indices:
        if process.poll() is not None:
            sys.exit(f"`tavae train` exited with code {process.returncode} before a validation.")
        time.sleep(0.5)
        log_files = output_directory.glob("*/metrics.jsonl")
        events = [event for log_file in log_files for event in read_json_lines(log_file)]
        if events:
            resident_mib.append(process.memory_info().rss / 2**20)
        validation_indices = [
            index for index, event in enumerate(events) if "valid/ppl" in event["scalars"]
        ]
    process.terminate()
    process.wait()
    return events[: validation_indices[0]], statistics.median_high(resident_mib)
