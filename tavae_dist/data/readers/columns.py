"""Selection of a table's text, label and split columns, by name, by number or by content."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, Literal

from tavae_dist.config.schema import ReaderConfig
from tavae_dist.data.readers.cells import (
    AUTO,
    CONVENTIONAL_NAMES,
    Rows,
    compute_mean_word_counts,
    estimate_word_count,
    format_cell,
    get_column,
    is_categorical,
)
from tavae_dist.data.readers.names import normalize_label, normalize_name, parse_split_name
from tavae_dist.data.readers.summary import FileSummary
from tavae_dist.errors import InputError

ColumnRole = Literal["text", "label", "split"]

_MIN_TEXT_WORD_COUNT = 2  # the minimum mean word count of a detected text column
_MIN_WORD_COUNT_RATIO = 3  # the minimum ratio of that mean to the mean of any other column
_MAX_DETECTED_LABEL_COUNT = 1000
_MAX_LISTED_COLUMN_COUNT = 30
_ROWS_PER_BATCH = 5000
_LABEL_NAME = re.compile(r"label|class|category|sentiment|topic|intent|emotion|polarity")
# Dates, times, measurements and file names recur, but are not classes.
_NON_LABEL_VALUE = re.compile(
    r"\d[-/.]\w+[-/.]\d|\d:\d\d|\d\.\d\d|\w \d+, \d{4}|\.(?:jpe?g|png|wav|txt)"
)
_SPLIT_COLUMN_NAME = re.compile(r"split|partition|fold|set|train")
_MAX_LABEL_WORD_COUNT = 5  # the mean over a detected column's distinct values
_NON_LABEL_NAME = re.compile(r"(?<!label.)(?<!class.)(?<![a-z])(?:id|fold|split|partition)$")


class ColumnSelector:
    def __init__(
        self,
        path: Path,
        names: Sequence[str] | None,
        column_count: int,
        config: ReaderConfig,
        first_file: FileSummary | None,
    ) -> None:
        """`names` is None without a header. `first_file` is the corpus's first table, if any."""
        self._path = path
        self._config = config
        self._has_header = names is not None
        # An unnamed column is identified by its number.
        self._names = [
            (names[index] if names else "") or str(index + 1) for index in range(column_count)
        ]
        self._first_file = first_file
        self._first_row: Sequence[Any] = ()
        self.warnings: list[str] = []

    def select_text(self, rows: Rows) -> int:
        self._first_row = rows[0]
        if self._config.text != AUTO:
            return self._require_column("text", self._config.text)
        if (index := self._find_column_of_first_file("text")) is not None:
            return index
        word_counts = compute_mean_word_counts(rows, len(self._names))
        candidates = self._find_conventional_columns("text")
        # A column named `review` can also hold a rating, beside another column with the text.
        conventional_word_count = max((word_counts[index] for index in candidates), default=0)
        is_misnamed = (
            conventional_word_count < 1.5
            and max(word_counts) > 5
            and not self._find_columns("text")
        )
        if is_misnamed or not candidates:
            candidates = list(range(len(self._names)))
        best, *others = sorted(candidates, key=lambda index: -word_counts[index])
        # A later file with one column can also be a list of labels or ids.
        if not others and (len(self._names) > 1 or not self._first_file or conventional_word_count):
            return best
        second_count = word_counts[others[0]] if others else 0
        min_word_count = max(_MIN_TEXT_WORD_COUNT, _MIN_WORD_COUNT_RATIO * second_count)
        if word_counts[best] < min_word_count:
            raise self._build_error("text", "cannot detect the text column")
        return best

    def select_label_and_split(
        self,
        text_index: int,
        sample: Rows,
        read_rows: Callable[[], Iterator[list[Any]]],
        has_path_label: bool,
    ) -> tuple[int | None, int | None]:
        """Return the indices of the label column and of the split column, if they exist.

        If names do not determine them, more rows are read, since they may be sorted by either.
        """
        config = self._config
        label_index = self._find_named_label(text_index)
        split_index = None
        if config.split not in (AUTO, None):
            split_index = self._require_column("split", str(config.split))
        detects_label = config.label == AUTO and label_index is None and self._first_file is None
        indices = [
            index
            for index in range(len(self._names))
            if index not in (text_index, label_index, split_index)
            and (detects_label or any(map(parse_split_name, get_column(sample[:20], index))))
        ]
        counts_by_index = _count_values(read_rows(), indices)
        for index, counts in list(counts_by_index.items()):
            splits = set(map(parse_split_name, counts))
            is_named = _SPLIT_COLUMN_NAME.search(self._names[index].lower())
            is_split_column = {"train", "test"} <= counts.keys() or (is_named and splits - {None})
            # It is selected even if it has an unknown value, so that reading reports that value.
            if (None not in splits and "train" in splits) or is_split_column:
                del counts_by_index[index]
                if config.split == AUTO and len(splits) > 1 and split_index is None:
                    split_index = index
        if detects_label:
            # In a table with a header, an arbitrary column is weaker evidence than the file's name.
            prefers_path_label = has_path_label and self._has_header
            label_index = self._detect_label(counts_by_index, sample, prefers_path_label)
        return label_index, split_index

    def describe_columns(
        self, text_index: int, label_index: int | None, split_index: int | None
    ) -> Any:
        """Return the keys of a `FileSummary` that describe the columns."""
        indices = {"text": text_index, "label": label_index, "split": split_index}
        return {
            "header": self._has_header,
            "column_count": len(self._names),
            **{
                f"{role}_column": self._names[index]
                for role, index in indices.items()
                if index is not None
            },
            "unused_columns": [
                name for index, name in enumerate(self._names) if index not in indices.values()
            ],
        }

    def _find_named_label(self, text_index: int) -> int | None:
        selector = self._config.label
        if selector is None:
            return None
        if selector == AUTO:
            if (index := self._find_column_of_first_file("label")) is not None:
                return index
            matches = set(self._find_conventional_columns("label")) - {text_index}
            if len(matches) > 1:
                raise self._build_error("label", "several columns could be the label")
            return min(matches, default=None)
        if self._first_file and not self._find_columns(selector):
            return None  # a test file often has no labels
        if (index := self._require_column("label", selector)) == text_index:
            raise self._build_error("label", f"data.label={selector} selects the text column")
        return index

    def _detect_label(
        self, counts_by_index: dict[int, Counter[str]], sample: Rows, prefers_path_label: bool
    ) -> int | None:
        """Return the index of the only categorical column, or else list them in a warning."""
        candidates = [
            index
            for index, counts in counts_by_index.items()
            if len(counts) > 1 and is_categorical(counts)
            if not all(map(_NON_LABEL_VALUE.search, counts))
            if sum(map(estimate_word_count, counts)) <= _MAX_LABEL_WORD_COUNT * len(counts)
        ]
        # Of several columns, prefer a complete one with a name such as `airline_sentiment`.
        max_count = max((counts_by_index[index].total() for index in candidates), default=0)
        preferred = [
            index
            for index in candidates
            if _LABEL_NAME.search(self._names[index].lower())
            if counts_by_index[index].total() == max_count
        ] or candidates
        if len(preferred) == 1 and not prefers_path_label:
            is_filled = 2 * len(get_column(sample, preferred[0])) >= len(sample)
            if is_filled and not _NON_LABEL_NAME.search(self._names[preferred[0]].lower()):
                return preferred[0]
        if candidates:
            listing = "".join(
                f"\n  {self._names[index]}: {len(counts_by_index[index])} values, such as "
                + ", ".join(repr(value[:20]) for value, _ in counts_by_index[index].most_common(3))
                for index in candidates[:_MAX_LISTED_COLUMN_COUNT]
            )
            self.warnings.append(
                f"{self._path.name}: no label column was selected. "
                f"To use one, set data.label to one of these:{listing}"
            )
        return None

    def _find_column_of_first_file(self, role: ColumnRole) -> int | None:
        first_file: Any = self._first_file
        if not first_file or first_file.get("header") != self._has_header:
            return None
        name = first_file.get(f"{role}_column")
        if name in self._names and (
            self._has_header or first_file["column_count"] == len(self._names)
        ):
            return self._names.index(name)
        return None

    def _find_conventional_columns(self, role: ColumnRole) -> list[int]:
        matches = (index for name in CONVENTIONAL_NAMES[role] for index in self._find_columns(name))
        return self._find_columns(role) or list(matches)

    def _find_columns(self, selector: str) -> list[int]:
        """Return the indices that match `selector`, which is a name or a 1-based number."""
        if selector.isdecimal() and 1 <= int(selector) <= len(self._names):
            return [int(selector) - 1]
        name = normalize_name(selector)
        return [index for index, other in enumerate(self._names) if normalize_name(other) == name]

    def _require_column(self, role: ColumnRole, selector: str) -> int:
        matches = self._find_columns(selector)
        if len(matches) != 1:
            problem = "several columns are named" if matches else "there is no column"
            raise self._build_error(role, f"{problem} {selector!r}")
        return matches[0]

    def _build_error(self, role: ColumnRole, problem: str) -> InputError:
        names = self._names if self._has_header else list(map(format_cell, self._first_row))
        listing = ", ".join(
            f"{number}: {name[:30]!r}"
            for number, name in enumerate(names[:_MAX_LISTED_COLUMN_COUNT], 1)
        )
        return InputError(
            f"{self._path}: {problem}. Set data.{role} to a name or a number from {listing}."
        )


def _count_values(rows: Iterator[list[Any]], indices: list[int]) -> dict[int, Counter[str]]:
    """Count the normalized values of the columns at `indices` that have few distinct ones."""
    raw_counts: dict[int, Counter[str]] = {index: Counter() for index in indices}
    for batch in batched(rows if indices else (), _ROWS_PER_BATCH):
        for index, counts in list(raw_counts.items()):
            counts.update(get_column(batch, index))
            if len(counts) > _MAX_DETECTED_LABEL_COUNT or isinstance(batch[0][index], dict):
                del raw_counts[index]
        # More rows matter only for a column that is constant so far, or to compare columns.
        if len(raw_counts) <= 1 and all(len(counts) > 1 for counts in raw_counts.values()):
            break
    counts_by_index: dict[int, Counter[str]] = {}
    for index, counts in raw_counts.items():
        for value, count in counts.items():
            if label := normalize_label(value):
                counts_by_index.setdefault(index, Counter())[label] += count
    return counts_by_index
