"""Parsing of delimited text (CSV and TSV) into rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from statistics import mode
from typing import Any

from tavae_dist.config.schema import DataConfig, ReaderConfig
from tavae_dist.data.readers.cells import CONVENTIONAL_NAMES, SAMPLE_ROW_COUNT, unescape_formula
from tavae_dist.data.readers.header import HEADER_SEARCH_ROW_COUNT, list_configured_names
from tavae_dist.data.readers.names import normalize_name
from tavae_dist.data.readers.table import NumberedRow, Table
from tavae_dist.data.readers.text import MAX_LINE_LENGTH, TextFile
from tavae_dist.errors import InputError

STANDARD_DELIMITERS = ("\t", ",", ";", "|")
_SINGLE_COLUMN = "\x1f"  # as a delimiter: the ASCII unit separator, which does not occur in text
_QUOTE_CHARACTERS = {"double": '"', "single": "'", "none": None}
_DIALECT_SAMPLE_LINE_COUNT = 200
_DIALECT_SAMPLE_CHARACTERS = 100_000
_MAX_UNCHECKED_CELL_LINE_COUNT = 3
_POSSIBLE_FORMULA_ESCAPE = re.compile(r"'\s*[=+\-@]")
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quote: str | None = '"'
    escape: str | None = None
    has_space_before_quotes: bool = False

    @property
    def reader_options(self) -> dict[str, Any]:
        return {
            "delimiter": self.delimiter,
            "quotechar": self.quote,
            "escapechar": self.escape,
            "skipinitialspace": self.has_space_before_quotes,
            "strict": True,
        }


def open_delimited_table(
    file: TextFile, config: ReaderConfig, delimiter: str | None, warnings: list[str]
) -> Table:
    """Return the table in `file`. If `delimiter` is None, it is detected."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    lines = file.read_first_lines(SAMPLE_ROW_COUNT)
    dialect = _detect_dialect(lines[:_DIALECT_SAMPLE_LINE_COUNT], config, delimiter)
    keeps_escapes = isinstance(config, DataConfig) and config.preparation_version == 1
    parser = _RowParser(file, dialect, lines, config.quote != "auto", not keeps_escapes, warnings)
    description = "table of one column"
    if dialect.delimiter != _SINGLE_COLUMN:
        description = f"table delimited by {dialect.delimiter!r}"
    if dialect.quote == "'":
        description += ", with single quotes"
    return Table(
        file.path,
        {"format": description, "encoding": file.encoding},
        parser.read_rows,
        delimiter=dialect.delimiter,
        row_name="line",
    )


def find_header_delimiter(lines: list[str], config: ReaderConfig) -> str | None:
    """Return the delimiter of the first of `lines` that has a known column name and no prose."""
    names = {*list_configured_names(config), *chain(*CONVENTIONAL_NAMES.values())}
    for line in lines:
        for delimiter in (*STANDARD_DELIMITERS, _SINGLE_COLUMN):
            cells = [normalize_name(cell).strip("\"'") for cell in line.split(delimiter)]
            is_split = len(cells) > 1 or delimiter == _SINGLE_COLUMN
            if is_split and names.intersection(cells) and all(c.count(" ") < 4 for c in cells):
                return delimiter
    return None


def _detect_dialect(lines: list[str], config: ReaderConfig, delimiter: str | None) -> _Dialect:
    delimiter = delimiter or find_header_delimiter(lines[:HEADER_SEARCH_ROW_COUNT], config)
    if delimiter and (len(delimiter) > 1 or delimiter in "\"'\\"):
        return _Dialect(delimiter, quote=None)
    delimiters = [delimiter] if delimiter else STANDARD_DELIMITERS
    standard_matches = [other for other in delimiters if _is_standard_table(lines, other)]
    if len(standard_matches) == 1 or "\t" in standard_matches or delimiter == _SINGLE_COLUMN:
        dialect = _Dialect(delimiter or standard_matches[0])
    else:
        import clevercsv  # slow to import, and a regular file does not need it

        sample = "".join(lines)[:_DIALECT_SAMPLE_CHARACTERS]
        detected = clevercsv.Detector().detect(sample, delimiters=delimiters)
        # The sample may have no quoted cell although the file does, so quoting stays enabled.
        quote = "'" if detected and detected.quotechar == "'" else '"'
        escape = "\\" if detected and detected.escapechar == "\\" else None
        delimiter = delimiter or _select_common_delimiter(
            lines, getattr(detected, "delimiter", None)
        )
        dialect = _Dialect(delimiter, quote, escape)
    return replace(
        dialect,
        quote=_QUOTE_CHARACTERS.get(config.quote, dialect.quote),
        has_space_before_quotes=f"{dialect.delimiter} {dialect.quote}" in "".join(lines),
    )


def _select_common_delimiter(lines: list[str], detected: str | None) -> str:
    """Return `detected`, or else another delimiter, if it splits nearly all rows."""
    for delimiter in filter(None, (detected, *STANDARD_DELIMITERS)):
        widths = [len(cells) for cells in csv.reader(lines, delimiter=delimiter) if cells]
        if widths.count(1) <= max(1, 0.1 * len(widths)) < len(widths):
            return delimiter
    return _SINGLE_COLUMN


def _is_standard_table(lines: list[str], delimiter: str) -> bool:
    """Return whether `lines` are RFC 4180 rows of equal width, with no single-quoted cell."""
    rows: list[list[str]] = []
    reader = csv.reader(lines, **_Dialect(delimiter).reader_options)
    try:
        rows.extend(filter(None, reader))
    except csv.Error:
        if reader.line_num < len(lines):  # otherwise the sample ends inside a cell
            return False
    quoted_count = sum(any(cell[:1] == cell[-1:] == "'" for cell in cells) for cells in rows)
    widths = set(map(len, rows))
    return len(widths) == 1 and widths != {1} and 2 * quoted_count < len(rows)


class _RowParser:
    """A CSV parser that does not let a stray quote join the following rows into one cell."""

    def __init__(
        self,
        file: TextFile,
        dialect: _Dialect,
        first_lines: list[str],
        is_quote_explicit: bool,
        unescapes_formulas: bool,
        warnings: list[str],
    ) -> None:
        self._file = file
        self._dialect = dialect
        self._is_quote_explicit = is_quote_explicit
        self._unescapes_formulas = unescapes_formulas
        self._warnings = warnings
        self._has_warned = False
        lines = list(filter(str.strip, first_lines))
        unquoted_lines = [line for line in lines if (dialect.quote or '"') not in line]
        rows = [line.split(dialect.delimiter) for line in unquoted_lines or lines]
        self._column_count = mode(map(len, rows or [[]]))
        # TSV files are often written without quoting, and then have equal tabs on all lines.
        tab_counts = {line.count("\t") for line in lines}
        self._is_unquoted_tsv = dialect.delimiter == "\t" and len(tab_counts) == 1
        signature_counts = Counter(
            signature
            for cells in rows
            if len(cells) == self._column_count
            for signature in _list_cell_signatures(cells)
        )
        self._recurring_cells = {cell for cell, count in signature_counts.items() if count > 1}

    def read_rows(self) -> Iterator[NumberedRow]:
        delimiter, quote = self._dialect.delimiter, self._dialect.quote
        lines = self._file.read_lines()
        if quote is None:
            yield from enumerate((line.rstrip("\n").split(delimiter) for line in lines), 1)
            return
        line_number = 1
        row_lines: list[str] = []  # the lines that the reader consumed for the current row
        unread_lines: list[str] = []  # a stack of the lines after a stray quote

        def iterate_and_record_lines() -> Iterator[str]:
            while line := unread_lines.pop() if unread_lines else next(lines, None):
                row_lines.append(line)
                yield line

        while True:  # a new reader continues after each stray quote
            try:
                for cells in csv.reader(iterate_and_record_lines(), **self._dialect.reader_options):
                    if len(row_lines) > 1 and self._are_separate_rows(row_lines):
                        self._warn_of_stray_quote(line_number)
                        break
                    # Searching the line is much faster than checking each cell.
                    if self._unescapes_formulas and _POSSIBLE_FORMULA_ESCAPE.search(
                        "".join(row_lines)
                    ):
                        cells[:] = map(unescape_formula, cells)
                    yield line_number, cells
                    line_number += len(row_lines)
                    row_lines.clear()
                else:
                    return
            except csv.Error as error:
                if not self._is_complete_row(row_lines[0]):
                    raise InputError(
                        f"{self._file.path}, line {line_number}: {error}. Close each quoted cell "
                        f"and write a {quote} inside it as {quote * 2}, or set data.quote=none."
                    ) from None
            yield line_number, row_lines[0].rstrip("\n").split(delimiter)
            line_number += 1
            unread_lines += reversed(row_lines[1:])
            row_lines.clear()

    def _warn_of_stray_quote(self, line_number: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warnings.append(
                f"{self._file.path.name}, line {line_number}: a quote was read as text, because "
                "the lines up to the next quote look like rows. If they are one cell, set "
                "data.quote=double."
            )

    def _are_separate_rows(self, lines: list[str]) -> bool:
        """Return whether `lines`, which parse as one row, are each a row."""
        is_table = self._column_count > 1
        # A few lines of a valid cell can resemble rows by chance, as in a numbered list.
        is_long = len(lines) > _MAX_UNCHECKED_CELL_LINE_COUNT or self._is_unquoted_tsv
        return is_table and is_long and all(map(self._is_complete_row, filter(str.strip, lines)))

    def _is_complete_row(self, line: str) -> bool:
        """Return whether `line` resembles the other rows if its quotes are ordinary characters."""
        cells = line.split(self._dialect.delimiter)
        if self._is_quote_explicit or len(cells) != self._column_count:
            return False
        # The delimiter can be punctuation, so a cell must also have a typical value of its column.
        has_typical_cell = not self._recurring_cells.isdisjoint(_list_cell_signatures(cells))
        return has_typical_cell or self._is_unquoted_tsv or self._column_count == 1


def _list_cell_signatures(cells: list[str]) -> list[tuple[int, str]]:
    """Return the column and value of each short cell. Numbers of equal length are equal."""
    return [
        (index, value.translate(_DIGITS_TO_ZERO))
        for index, cell in enumerate(cells)
        if (value := cell.strip()) and value.count(" ") < 3
    ]
