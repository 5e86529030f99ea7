"""Reading of one source file's records, with the parser for its format."""

import re
from collections.abc import Iterator
from itertools import zip_longest

from tavae_dist.config.schema import LineFormat, ReaderConfig
from tavae_dist.data.readers import plain_text
from tavae_dist.data.readers.binary import open_excel_table, open_parquet_table
from tavae_dist.data.readers.cells import AUTO, SAMPLE_ROW_COUNT
from tavae_dist.data.readers.delimited import (
    STANDARD_DELIMITERS,
    find_header_delimiter,
    open_delimited_table,
)
from tavae_dist.data.readers.formats import get_format, reject_archive, reject_markup
from tavae_dist.data.readers.json_files import MAX_DOCUMENT_LENGTH, open_json_table
from tavae_dist.data.readers.names import normalize_label
from tavae_dist.data.readers.sources import SourceFile
from tavae_dist.data.readers.summary import FileSummary
from tavae_dist.data.readers.table import Record, Table, TableReader
from tavae_dist.data.readers.text import TextFile
from tavae_dist.errors import InputError

_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*\[?\s*"[^"\n]*"\s*,')
_CHECKED_DOCUMENT_COUNT = 3  # the format of the other documents in a directory is not checked


class FileReader:
    """Reads the files of one corpus. Later tables use the columns of the first if they can."""

    def __init__(self, config: ReaderConfig, warnings: list[str]) -> None:
        self._config = config
        self._warnings = warnings
        self._first_table: FileSummary | None = None
        # Of the first plain text file. A later file can be too small to detect its layout.
        self._first_delimiter: str | None = None
        self._first_line_format: LineFormat | None = None
        self._checked_document_count = 0
        self.mail_header_word_count = 0
        self.summary: FileSummary  # of the last file; complete once its records are exhausted

    def read_records(self, source: SourceFile) -> Iterator[Record]:
        path, config = source.path, self._config
        reject_archive(path)
        if get_format(path) == "xlsx":
            yield from self._read_table(open_excel_table(path, config.sheet), source)
        elif get_format(path) == "parquet":
            yield from self._read_table(open_parquet_table(path), source)
        else:
            file = TextFile(path, config.encoding)
            yield from self._read_text_file(source, file)
            if numbers := file.repaired_line_numbers:
                self._warnings.append(
                    f"{path.name}: bytes that are not UTF-8 were read as Windows-1252, in "
                    f"{len(numbers)} of its lines. The first is line {numbers[0]}."
                )

    def _read_text_file(self, source: SourceFile, file: TextFile) -> Iterator[Record]:
        config = self._config
        layout = self._detect_layout(source, file)
        if isinstance(layout, Table):
            return self._read_table(layout, source)
        self.summary = {"format": plain_text.DESCRIPTIONS[layout], "encoding": file.encoding}
        if layout == "file":
            record, word_count = plain_text.read_document(file)
            self.mail_header_word_count += word_count
            return iter([record])
        records = plain_text.read_line_records(file, layout)
        if source.labels_path:
            self.summary["format"] += ", with labels in a parallel file"
            return _add_labels(records, file, TextFile(source.labels_path, config.encoding))
        return records

    def _read_table(self, table: Table, source: SourceFile) -> Iterator[Record]:
        reader = TableReader(table, self._config, self._first_table, self._warnings)
        self.summary = table.summary
        self._first_table = self._first_table or table.summary
        return reader.read_records(has_path_label=source.label is not None)

    def _detect_layout(self, source: SourceFile, file: TextFile) -> Table | LineFormat:
        """Return the table in `file`, or else the format of its lines. Settings take precedence."""
        config, file_format = self._config, get_format(source.path)
        delimiter = {"tab": "\t", "\\t": "\t"}.get(config.delimiter or "", config.delimiter)
        if file_format == "json":
            return open_json_table(file, config)
        if delimiter:
            return open_delimited_table(file, config, delimiter, self._warnings)
        selects_columns = config.text != AUTO or config.label not in (None, AUTO)
        if config.lines != "auto" and not selects_columns:
            return config.lines
        if source.is_document and self._checked_document_count >= _CHECKED_DOCUMENT_COUNT:
            return "file"

        first_lines = file.read_first_lines(SAMPLE_ROW_COUNT, MAX_DOCUMENT_LENGTH)
        if _JSON_START.match("".join(line[:200] for line in first_lines[:10])):
            return open_json_table(file, config)
        if source.is_document or source.labels_path:
            reject_markup(file.path, first_lines)
            self._checked_document_count += source.is_document
            return "file" if source.is_document else "whole"
        delimiter = find_header_delimiter(first_lines[:1], config)
        if file_format == "csv":
            if not (delimiter or selects_columns):
                reject_markup(file.path, first_lines[:1])
            if not delimiter and plain_text.has_fasttext_labels(first_lines):
                return "labelled"
            return open_delimited_table(file, config, None, self._warnings)
        # In prose such as "Review, please", a space follows the delimiter.
        if delimiter not in STANDARD_DELIMITERS or re.search("[,;] ", first_lines[0]):
            if not selects_columns:
                reject_markup(file.path, first_lines)
            return self._detect_text_layout(file, first_lines, selects_columns)
        return open_delimited_table(file, config, delimiter, self._warnings)

    def _detect_text_layout(
        self, file: TextFile, first_lines: list[str], is_table: bool
    ) -> Table | LineFormat:
        """Detect the layout of a plain text file without a known header."""
        sample = plain_text.sample_lines(file)
        if plain_text.has_fasttext_labels(sample) or (
            self._first_line_format == "labelled" and plain_text.all_start_with_label_code(sample)
        ):
            return "labelled"
        delimiter = self._first_delimiter
        if not (delimiter and all(delimiter in line for line in sample)):
            delimiter = plain_text.detect_delimiter(sample)
        if delimiter or is_table:
            self._first_delimiter = self._first_delimiter or delimiter
            return open_delimited_table(file, self._config, delimiter, self._warnings)
        line_format = plain_text.detect_line_format(file, first_lines, sample)
        self._first_line_format = self._first_line_format or line_format
        return line_format


def _add_labels(records: Iterator[Record], file: TextFile, labels: TextFile) -> Iterator[Record]:
    """Give each record the label on the same line of `labels`."""
    for line_number, (record, line) in enumerate(zip_longest(records, labels.read_lines()), 1):
        if record and line:
            yield record[0], normalize_label(line), None
        elif "".join(record[0] if record else line).strip():
            raise InputError(
                f"{labels.path} must have one label for each line of {file.path}, but only one of "
                f"them has a line {line_number}. Correct it, or skip it with data.exclude."
            )
