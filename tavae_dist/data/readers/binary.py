"""Parsing of Excel workbooks and Parquet files into rows."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tavae_dist.data.readers.cells import trim_row
from tavae_dist.data.readers.names import normalize_name
from tavae_dist.data.readers.table import NumberedRow, Table
from tavae_dist.errors import InputError

_PARQUET_BATCH_SIZE = 4096  # rows


def open_excel_table(path: Path, sheet_title: str | None) -> Table:
    """Return the table in a sheet. A formula cell is read as its saved value."""
    import openpyxl  # slow to import, and only this format needs it

    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about unsupported styles
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook):
            sheet = _select_sheet(workbook.worksheets, sheet_title, path)
            rows = list(_read_sheet_rows(sheet))  # at most 1,048,576, and slow to parse again
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise InputError(
            f"{path} is not an Excel workbook, or is password-protected ({error})."
        ) from None
    column_count = max(len(cells) for _, cells in rows)
    for _, cells in rows:
        cells.extend([""] * (column_count - len(cells)))
    # A workbook that was made from a CSV file can have texts that were split at commas.
    return Table(path, {"format": f"Excel sheet {sheet.title!r}"}, rows.__iter__, delimiter=",")


def open_parquet_table(path: Path) -> Table:
    with _open_parquet_file(path) as file:
        fields = list(file.schema_arrow)
    # Images and audio are stored as structs, which are expensive to convert.
    names = [field.name for field in fields if not str(field.type).startswith("struct")]

    def read_cells() -> Iterator[list[Any]]:
        with _open_parquet_file(path) as file:
            for batch in file.iter_batches(_PARQUET_BATCH_SIZE, columns=names):
                columns = (column.to_pylist() for column in batch.columns)
                yield from map(list, zip(*columns, strict=True))

    return Table(path, {"format": "Parquet"}, lambda: enumerate(read_cells(), 1), names)


@contextmanager
def _open_parquet_file(path: Path) -> Iterator[Any]:
    import pyarrow  # slow to import, and a cache hit does not need it
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"{path} is not a valid Parquet file ({error}).") from None


def _select_sheet(sheets: list[Any], requested_title: str | None, path: Path) -> Any:
    """Return the sheet named `requested_title`, or by default the only non-empty sheet."""
    for sheet in sheets:
        sheet.reset_dimensions()  # the stored dimensions may be too small, which would hide rows
    nonempty_sheets = {sheet.title: sheet for sheet in sheets if any(_read_sheet_rows(sheet))}
    if not nonempty_sheets:
        raise InputError(f"{path} has no text.")
    matches = [
        sheet
        for title, sheet in nonempty_sheets.items()
        if not requested_title or normalize_name(title) == normalize_name(requested_title)
    ]
    if len(matches) != 1:
        titles = ", ".join(map(repr, nonempty_sheets))
        raise InputError(f"{path}: set data.sheet to one of {titles}.")
    return matches[0]


def _read_sheet_rows(sheet: Any) -> Iterator[NumberedRow]:
    """Yield the non-empty rows of an openpyxl worksheet, without trailing empty cells."""
    from openpyxl.utils.escape import unescape  # slow to import, and only this format needs it

    for row_number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if cells := trim_row(["" if value is None else unescape(str(value)) for value in values]):
            yield row_number, cells
