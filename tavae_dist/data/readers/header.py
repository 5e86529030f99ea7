"""Detection of a table's header row and of its number of columns."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import median_low
from typing import Any

from tavae_dist.config.schema import ReaderConfig
from tavae_dist.data.readers.cells import (
    AUTO,
    CONVENTIONAL_NAMES,
    Rows,
    compute_mean_word_counts,
    estimate_word_count,
    format_cell,
    get_column,
    is_blank,
    is_categorical,
    trim_row,
)
from tavae_dist.data.readers.names import normalize_name

HEADER_SEARCH_ROW_COUNT = 10
_NUMBER_OR_DATE = re.compile(r"[-+]?\.?\d")
_MAX_NAME_WORD_COUNT = 3
_MIN_WIDTH_FRACTION = 0.05  # a row width that is less frequent is an error


def list_configured_names(config: ReaderConfig) -> set[str]:
    """Return the column names that the settings specify."""
    selectors = (config.text, config.label, config.split)
    return {normalize_name(name) for name in selectors if name and not name.isdecimal()} - {AUTO}


def find_header_index(rows: Rows, config: ReaderConfig) -> int | None:
    """Return the index of the header in the non-blank `rows`, or None. Earlier rows are a title."""
    if config.header is False:
        return None
    if config.text.isdecimal():
        text_index = int(config.text) - 1
    else:
        word_counts = compute_mean_word_counts(rows, max(map(len, rows)))
        text_index = word_counts.index(max(word_counts))
    first_rows = [[format_cell(cell) for cell in row] for row in rows[:HEADER_SEARCH_ROW_COUNT]]
    configured_names = list_configured_names(config)
    for index, cells in enumerate(first_rows):
        if configured_names.intersection(map(normalize_name, cells)):
            return index

    # Only the rows up to the first complete one can be the header, unless a name identifies it.
    cell_counts = [sum(map(bool, cells)) for cells in first_rows]
    full_count = median_low(sum(not is_blank(cell) for cell in row) for row in rows[-100:])
    last_index = next((index for index, n in enumerate(cell_counts) if n >= full_count), 0)
    candidates = []
    for index, cells in enumerate(first_rows):
        name = normalize_name(cells[text_index]) if 0 <= text_index < len(cells) else ""
        is_conventional = name in CONVENTIONAL_NAMES["text"]
        if is_conventional and index == 0:
            return index
        if not (is_conventional or (name and index <= last_index)):
            continue
        score = _score_header(cells, rows[index + 1 :], text_index)
        if is_conventional and score >= 0:
            return index
        if index <= last_index and (score > 0 or config.header):
            candidates.append((cell_counts[index], -index))
    if candidates:
        return -max(candidates)[1]  # the first of the rows with the most cells
    return 0 if config.header else None


def _score_header(cells: list[str], later_rows: Rows, text_index: int) -> int:
    """Return a positive score if `cells` differ in kind from the values below them."""
    names = [cell.lower() for cell in cells]  # concatenated files repeat the header
    later_rows = [row for row in later_rows if [format_cell(c).lower() for c in row] != names]
    score = 0
    for index, name in enumerate(cells):
        values = get_column(later_rows, index)
        if not (name and values):
            continue
        if index == text_index:
            word_counts = sorted(map(estimate_word_count, values[:100]))
            is_identifier = " " not in name and (name.isascii() or estimate_word_count(name) <= 2)
            if is_identifier and word_counts[0] > estimate_word_count(name):
                score += 2 if estimate_word_count(name) else 5  # pandas numbers unnamed columns
            elif is_identifier and name.isidentifier() and median_low(word_counts) > 3:
                score += name.islower()
            elif estimate_word_count(name) > _MAX_NAME_WORD_COUNT:
                score -= 1
        elif all(map(_NUMBER_OR_DATE.match, values)):
            score += -3 if _NUMBER_OR_DATE.match(name) else 2
        elif is_categorical(counts := Counter(map(str.lower, values))):
            score += -3 if name.lower() in counts else 1
    return score


def count_columns(rows: Rows, header: Sequence[Any] | None) -> int:
    """Return the number of columns, without trailing ones that are unnamed and mostly blank.

    Such columns hold the rest of texts that a spreadsheet has split at unquoted delimiters.
    """
    used_width = median_low(len(trim_row(row)) for row in rows)
    if header:
        for index in range(used_width, len(header)):  # an unnamed column of labels can be sparse
            counts = Counter(get_column(rows, index))
            if (
                len(counts) > 1
                and is_categorical(counts)
                and max(map(estimate_word_count, counts)) < 3
            ):
                used_width = index + 1
        return max(len(trim_row(header)), min(len(header), used_width))
    # An unquoted delimiter makes a row wider, so the narrowest common width is the table's.
    width_counts = Counter(map(len, rows))
    common_widths = [
        width
        for width, count in width_counts.items()
        if width > 1 and count >= _MIN_WIDTH_FRACTION * len(rows)
    ]
    return min(min(common_widths, default=used_width), max(2, used_width))
