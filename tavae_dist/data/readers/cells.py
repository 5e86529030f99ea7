"""Conversion of a table's cells to strings, and statistics of its columns."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import regex

Rows = Sequence[Sequence[Any]]

AUTO = "auto"  # the value of a setting that is detected
SAMPLE_ROW_COUNT = 1000  # the rows from which the header and the text column are detected
CONVENTIONAL_NAMES = {
    "text": ("text", "sentence", "review", "utterance", "caption", "content", "body", "comment"),
    "label": ("label", "class", "category", "sentiment", "topic"),
}
# In a script without spaces, a word has about two ideographs or four letters.
_WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}]{1,2}|[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{1,4}|\p{L}\S*"
)
_FORMULA_START = re.compile(r"['\s]*[=+\-@]")


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `cell`, or if it looks escaped."""
    return f"'{cell}" if _FORMULA_START.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula`."""
    return cell[1:] if cell.startswith("'") and _FORMULA_START.match(cell) else cell


def format_cell(cell: object) -> str:
    """Return `cell` as stripped text. A missing value, which is None or NaN, is empty."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, list):
        return ", ".join(map(format_cell, cell))
    return "" if cell is None or cell != cell else str(cell)


def is_blank(cell: object) -> bool:
    return not format_cell(cell)


def trim_row(cells: Sequence[Any]) -> list[Any]:
    """Return `cells` without the blank cells at the end."""
    trimmed = list(cells)
    while trimmed and is_blank(trimmed[-1]):
        trimmed.pop()
    return trimmed


def get_column(rows: Rows, index: int) -> list[str]:
    """Return the non-blank cells at `index`, as text."""
    return list(filter(None, (format_cell(row[index]) for row in rows if index < len(row))))


def is_categorical(counts: Counter[str]) -> bool:
    """Return whether the counted values occur at least twice each on average."""
    return 0 < 2 * len(counts) <= counts.total()


def estimate_word_count(cell: str) -> int:
    """Estimate the word count. Numbers are not words, and a URL or an id is one word."""
    return len(_WORD.findall(cell[:2000]))


def compute_mean_word_counts(rows: Rows, column_count: int) -> list[float]:
    """Return the words per row of each column, counting each distinct value at most five times.

    A column of long but recurring values, such as product names, therefore has a low mean.
    """
    rows = rows[:: 1 + len(rows) // 200]
    columns = (Counter(get_column(rows, index)) for index in range(column_count))
    return [
        sum(estimate_word_count(value) * min(count, 5) for value, count in counts.items())
        / len(rows)
        for counts in columns
    ]
