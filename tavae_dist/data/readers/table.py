"""Extraction of texts, labels and splits from the rows of a table in any file format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from tavae_dist.config.schema import ReaderConfig
from tavae_dist.data.readers.cells import (
    SAMPLE_ROW_COUNT,
    format_cell,
    get_column,
    is_blank,
    trim_row,
)
from tavae_dist.data.readers.columns import ColumnSelector
from tavae_dist.data.readers.header import count_columns, find_header_index
from tavae_dist.data.readers.names import normalize_label, parse_split_name
from tavae_dist.data.readers.summary import FileSummary
from tavae_dist.errors import InputError

NumberedRow = tuple[int, list[Any]]  # a 1-based line or row number, and the cells
# A document's texts (usually one), and its label and split if the file specifies them.
Record = tuple[list[str], str | None, str | None]


@dataclass(frozen=True)
class Table:
    path: Path
    summary: FileSummary  # `TableReader` adds the columns
    read_rows: Callable[[], Iterator[NumberedRow]]  # each call starts at the first row
    names: list[str] | None = None  # None if the rows may include a header
    # The string at which the cells were split. None if a cell cannot have been split in error.
    delimiter: str | None = None
    row_name: str = "row"  # what the rows' numbers count


class TableReader:
    """Finds the header and the columns of a table, and reads its records."""

    def __init__(
        self,
        table: Table,
        config: ReaderConfig,
        first_file: FileSummary | None,
        warnings: list[str],
    ) -> None:
        """`first_file` is the first table of the same corpus, whose columns are preferred."""
        self._table = table
        self._config = config
        self._first_file = first_file
        self._warnings = warnings
        self._header: list[str] | None = None
        self._first_row_number = 0
        self._column_count = 0
        self._text_index = 0
        self._regular_rows: list[list[Any]] = []  # the sample's rows without extra cells
        self._ignored_word_counts: dict[int, int] = {}  # of extra cells, by row number
        self._joined_row_numbers: set[int] = set()

    def read_records(self, has_path_label: bool) -> Iterator[Record]:
        table = self._table
        nonblank_rows = (row for row in table.read_rows() if not all(map(is_blank, row[1])))
        sample = self._remove_header(list(islice(nonblank_rows, SAMPLE_ROW_COUNT)))
        if not sample:
            return
        names = table.names or self._header
        self._column_count = len(table.names) if table.names else count_columns(sample, names)
        self._regular_rows = [row for row in sample if len(trim_row(row)) <= self._column_count]
        selector = ColumnSelector(
            table.path, names, self._column_count, self._config, self._first_file
        )
        self._text_index = selector.select_text(self._regular_rows or sample)
        label_index, split_index = selector.select_label_and_split(
            self._text_index,
            sample,
            lambda: (cells for _, cells in self._read_data_rows()),
            has_path_label,
        )
        table.summary.update(selector.describe_columns(self._text_index, label_index, split_index))
        self._warnings += selector.warnings
        yield from self._extract_records(label_index, split_index)
        if numbers := self._joined_row_numbers:
            self._warnings.append(
                f"{table.path.name}: extra cells were read as text with an unquoted "
                f"{table.delimiter!r}, in {len(numbers)} of its rows. "
                f"The first is {self._format_row_location(min(numbers))}."
            )
        if word_counts := self._ignored_word_counts:
            self._warnings.append(
                f"{table.path.name}: ignored {sum(word_counts.values())} words in cells beyond the "
                f"last column, starting at {self._format_row_location(min(word_counts))}."
            )

    def _remove_header(self, sample: list[NumberedRow]) -> list[list[Any]]:
        """Find the header in `sample`, and return the cells of the rows below it."""
        rows = [cells for _, cells in sample]
        index = None if self._table.names or not rows else find_header_index(rows, self._config)
        if index is None:
            return rows
        self._header = [format_cell(cell) for cell in rows[index]]
        first_cells = get_column(rows[index + 1 :], 0)
        if {*map(len, rows[index + 1 :])} == {len(self._header) + 1} and all(
            map(str.isdecimal, first_cells)
        ):
            self._header.insert(0, "")  # R's write.table does not name its column of row numbers
        self._first_row_number = sample[index][0] + 1
        if index:
            location = self._format_row_location(sample[index][0])
            word_count = sum(len(format_cell(cell).split()) for row in rows[:index] for cell in row)
            self._warnings.append(
                f"{self._table.path.name}: the header is {location}. "
                f"Skipped {word_count} words above it."
            )
        return [cells for cells in rows[index + 1 :] if not self._repeats_header(cells)]

    def _repeats_header(self, cells: Sequence[Any]) -> bool:
        lowercase_cells = [format_cell(cell).lower() for cell in trim_row(cells)]
        return lowercase_cells == [name.lower() for name in trim_row(self._header or [])]

    def _read_data_rows(self) -> Iterator[NumberedRow]:
        """Yield the rows below the header, each with one cell for each column."""
        column_count, text_index = self._column_count, self._text_index
        text_name = self._header[text_index].lower() if self._header else None
        max_name_length = len(text_name or "") + 2  # allows for surrounding spaces
        first_row_number = self._first_row_number
        for number, cells in self._table.read_rows():
            if number < first_row_number:
                continue
            if len(cells) != column_count:
                cells = self._normalize_row_width(number, cells)
            # Concatenated files repeat the header. Comparing the length is a fast pre-check.
            is_short = text_name and len(str(cells[text_index])) <= max_name_length
            if not (is_short and self._repeats_header(cells)):
                yield number, cells

    def _normalize_row_width(self, number: int, cells: list[Any]) -> list[Any]:
        """Pad a short row, or join the extra cells of a long row to its text."""
        column_count, text_index = self._column_count, self._text_index
        delimiter = self._table.delimiter
        trimmed = trim_row(cells)
        extra_count = len(trimmed) - column_count
        if extra_count <= 0:
            # A line without a delimiter or without the text cell is probably half of a row.
            if not (delimiter and trimmed and len(cells) <= max(1, text_index) < column_count):
                return trimmed + [""] * (column_count - len(trimmed))
        elif delimiter and self._regular_rows:
            is_text_last = text_index == column_count - 1
            if (
                not is_text_last
                and format_cell(trimmed[column_count - 1]) in self._last_column_values
            ):
                self._ignored_word_counts[number] = len(" ".join(trimmed[column_count:]).split())
                return trimmed[:column_count]  # a note beside the table
            # The cells after the text must line up with their columns again.
            last_cell = format_cell(trimmed[-1])
            if is_text_last or last_cell in self._last_column_values:
                self._joined_row_numbers.add(number)
                end = text_index + extra_count + 1
                text = delimiter.join(map(str, trimmed[text_index:end]))
                return [*trimmed[:text_index], text, *trimmed[end:]]
        raise InputError(
            f"{self._format_location(number)}: {len(cells)} cells, but the table has "
            f"{column_count} columns. Put quotes around text that contains {delimiter!r} or a line "
            "break, or set data.delimiter and data.quote."
        )

    @cached_property
    def _last_column_values(self) -> set[str]:
        index = self._column_count - 1
        return {format_cell(row[index]) for row in self._regular_rows if index < len(row)}

    def _extract_records(
        self, label_index: int | None, split_index: int | None
    ) -> Iterator[Record]:
        text_index = self._text_index
        label = split = None
        empty_row_count = 0
        for number, cells in self._read_data_rows():
            text = cells[text_index]
            if not isinstance(text, str) or not text or text.isspace():
                self._check_type(text, "text", number, str)
                empty_row_count += not all(map(is_blank, cells))
                continue
            if label_index is not None:
                cell = cells[label_index]
                if not isinstance(cell, str):
                    self._check_type(cell, "label", number, int | float | list)
                    cell = format_cell(cell)
                label = normalize_label(cell) or ""
            if split_index is not None:
                split = parse_split_name(cell := format_cell(cells[split_index]))
                if split is None:
                    raise InputError(
                        f"{self._format_location(number)}: the split {cell!r} is not "
                        "train, valid or test. Change it, or set data.split=null."
                    )
            yield [text], label, split
        if empty_row_count:
            self._warnings.append(
                f"{self._table.path.name}: {empty_row_count} of its rows had no text."
            )

    def _check_type(self, cell: object, role: str, number: int, expected_type: Any) -> None:
        if not (isinstance(cell, expected_type) or is_blank(cell)):
            expected = "a string" if role == "text" else "a string or a number"
            raise InputError(
                f"{self._format_location(number)}: the {role} must be {expected}, but "
                f"its type is {type(cell).__name__}. Set data.{role} to another column, or "
                "convert the file to one row or object for each text."
            )

    def _format_location(self, number: int) -> str:
        return f"{self._table.path}, {self._format_row_location(number)}"

    def _format_row_location(self, number: int) -> str:
        return f"{self._table.row_name} {number}"
