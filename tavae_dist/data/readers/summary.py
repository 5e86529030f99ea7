"""The record of how a corpus's files were interpreted, which commands show to the user."""

from typing import NotRequired, TypedDict


class FileSummary(TypedDict):
    """How a file was parsed. Columns are given by name, or by number if there is no header."""

    format: str
    encoding: NotRequired[str]
    header: NotRequired[bool]
    column_count: NotRequired[int]
    text_column: NotRequired[str]
    label_column: NotRequired[str]
    split_column: NotRequired[str]
    unused_columns: NotRequired[list[str]]


class FileGroup(FileSummary):
    """The files that were parsed in the same way."""

    file_count: int
    files: list[str]  # the first few, each with the split and label that its path specifies
    text_count: int


class Example(TypedDict):
    text: str
    label: str | None


class ReadingSummary(TypedDict):
    groups: list[FileGroup]
    skipped_files: dict[str, str]  # the reason, by path relative to data.path
    examples: list[Example]  # the first texts
    warnings: list[str]


def create_summary() -> ReadingSummary:
    return {"groups": [], "skipped_files": {}, "examples": [], "warnings": []}
