"""Detection of the layout of a plain text file, and parsing of its lines into records."""

import re
from collections import Counter
from collections.abc import Iterator
from email.parser import HeaderParser
from itertools import groupby, islice, pairwise, takewhile
from statistics import median

import regex

from tavae_dist.config.schema import LineFormat
from tavae_dist.data.readers.cells import SAMPLE_ROW_COUNT, is_categorical
from tavae_dist.data.readers.names import normalize_label
from tavae_dist.data.readers.table import Record
from tavae_dist.data.readers.text import TextFile
from tavae_dist.errors import InputError

DESCRIPTIONS: dict[LineFormat, str] = {
    "whole": "one text per line",
    "labelled": "a label and a text on each line",
    "documents": "one document of tab-separated sentences per line",
    "paragraphs": "wrapped paragraphs",
    "file": "one document per file",
}
# Longer delimiters come first, because they contain shorter ones.
_DELIMITERS = ("+++$+++", "_!_", "|||", "::", ";", "|", "@", ",")
_MIN_MATCH_FRACTION = 0.95
# With fewer lines, a pattern at their start or end is no evidence of labels.
_MIN_CODE_LINE_COUNT = 10
_MIN_WORD_LINE_COUNT = 50
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__[^\s,;]+(?: ?,)?(?!\S)")
_LABEL_CODE = re.compile(r"[-+]?\d{1,3}|[^\W\d]\w*[:_][\w-]*|\[\w+\]")  # not an ordinary word
# A first or last word that could be a label, and the setting that reads it as one.
_POSSIBLE_LABELS = {
    r"^([a-z-]{3,}|[A-Z-]{3,}|[A-Z][a-z]{2,}(?= [A-Z]))(?= )": "data.lines=labelled",
    r"^(\w{3,})[,;] ": "data.delimiter to the character after them",
    r"[,;] (\w+)$": "data.delimiter to the character before them",
    r"[.!?] (\w+)$": "data.delimiter=tab after replacing the space before them with a tab",
}
_SHORT_CELL = re.compile(r""" ?["']?[\w&/+-]+(?:[ .][\w&/+-]+){0,2}["']? ?""")
_MAIL_HEADER = re.compile(r"(?:From .*\n)?(?:[\w-]+:.*\n(?:[ \t]+\S.*\n)*){2,}\s*?\n")
_SENTENCE_END = r"""\p{Sentence_Terminal}[\p{Pe}\p{Pf}"']*"""
_ENDS_SENTENCE = regex.compile(rf"{_SENTENCE_END}\s*$")
_TEXT_BOUNDARY = regex.compile(rf"\n\s*\n|(?<={_SENTENCE_END} *)\n")


def sample_lines(file: TextFile) -> list[str]:
    """Return evenly spaced non-blank lines, stripped. A file is often sorted by label."""
    lines = filter(None, map(str.strip, file.read_lines()))
    sample = list(islice(lines, SAMPLE_ROW_COUNT))
    step = 1
    while next_lines := list(islice(lines, 0, step * SAMPLE_ROW_COUNT, step)):
        sample = (sample + next_lines)[::2]
        step *= 2
    return sample


def detect_delimiter(sample: list[str]) -> str | None:
    """Return the delimiter if the lines in `sample` are the rows of a table."""
    tab_counts = Counter(line.count("\t") for line in sample)
    if 2 * tab_counts[0] < len(sample) and len(sample) > 1:
        is_regular = max(tab_counts.values()) >= 0.9 * len(sample)
        return "\t" if is_regular or _has_label_or_id_column(sample, "\t") else None
    if len(sample) < _MIN_CODE_LINE_COUNT:
        return None
    return next((other for other in _DELIMITERS if _has_label_or_id_column(sample, other)), None)


def _has_label_or_id_column(sample: list[str], delimiter: str) -> bool:
    """Return whether nearly all lines start or end with a label or a number, and `delimiter`."""
    rows = [line.split(delimiter) for line in sample if delimiter in line]
    if delimiter == "@":  # after a space, it starts a user name
        rows = [row for row in rows if not row[-2].endswith(" ")]
    # A comma or semicolon that a space follows is punctuation, unless it is next to a number.
    for cell_index, following_index in ((0, 1), (-1, -1)):
        cells = [
            row[cell_index]
            for row in rows
            if _SHORT_CELL.fullmatch(row[cell_index])
            if delimiter not in ",;"
            or row[following_index][:1] != " "
            or row[cell_index].strip().isdecimal()
        ]
        if len(cells) >= _MIN_MATCH_FRACTION * len(sample) and (
            is_categorical(Counter(cells)) or all(re.search(r"\d", cell) for cell in cells[1:])
        ):
            return True
    return False


def has_fasttext_labels(sample: list[str]) -> bool:
    """Return whether most lines have fastText labels, and no further columns."""
    lines = [line for line in sample if line.count("\t") < 2]
    return 2 * sum(bool(_FASTTEXT_LABEL.search(line)) for line in lines) > len(sample)


def detect_line_format(file: TextFile, first_lines: list[str], sample: list[str]) -> LineFormat:
    """Return the layout of a file that is not a table."""
    if 2 * sum("\t" in line for line in sample) > len(sample):
        return "documents"
    if is_wrapped(first_lines):
        return "paragraphs"
    first_words = Counter(line.split(maxsplit=1)[0] for line in sample)
    has_classes = len(first_words) > 1 and is_categorical(first_words)
    if len(sample) >= _MIN_CODE_LINE_COUNT and has_classes and all_start_with_label_code(sample):
        return "labelled"
    if len(sample) >= _MIN_WORD_LINE_COUNT:
        _reject_possible_labels(file, sample)
    return "whole"


def all_start_with_label_code(lines: list[str]) -> bool:
    """Return whether each line has a text after a number or a code such as `DESC:manner`."""
    return all(" " in line and _LABEL_CODE.fullmatch(line.split()[0]) for line in lines)


def _reject_possible_labels(file: TextFile, sample: list[str]) -> None:
    """Raise InputError if every line starts or ends with a word that rarely occurs elsewhere."""
    for pattern, setting in _POSSIBLE_LABELS.items():
        matches = list(takewhile(bool, map(re.compile(pattern).search, sample)))
        labels = {match[1].lower() for match in matches if match}
        if len(matches) == len(sample) and 1 < len(labels) <= len(sample) / 10:
            words = re.findall(r"[\w-]+", " ".join(sample).lower())
            if sum(word in labels for word in words) < 1.2 * len(sample):
                raise InputError(
                    f"{file.path}: every line starts or ends with one of {len(labels)} words "
                    f"({', '.join(sorted(labels)[:5])}). If they are labels, set {setting}. "
                    "Otherwise set data.lines=whole."
                )


def is_prose(lines: list[str]) -> bool:
    """Return whether `lines` are paragraphs: wrapped, indented or separated by blank lines."""
    boundary_count = sum(line.isspace() or line.startswith(("  ", "\t")) for line in lines[:-1])
    return boundary_count >= max(2, 0.1 * len(lines)) or is_wrapped(lines)


def is_wrapped(lines: list[str]) -> bool:
    """Return whether `lines` are paragraphs that were wrapped at a fixed width."""
    lines = [line.strip() for line in lines]
    inner_lines = [line for line, next_line in pairwise(lines) if line and next_line]
    last_lines = [line for line, next_line in pairwise(lines) if line and not next_line]
    if len(inner_lines) < 10 or len(last_lines) < 3:
        return False
    width = sorted(map(len, inner_lines))[int(0.95 * len(inner_lines))]
    return (
        median(map(len, inner_lines)) >= 0.8 * width
        and 2 * sum(map(bool, map(_ENDS_SENTENCE.search, inner_lines))) < len(inner_lines)
        and 3 * sum(map(bool, map(_ENDS_SENTENCE.search, last_lines))) > len(last_lines)
    )


def read_document(file: TextFile) -> tuple[Record, int]:
    """Return the whole file as one record, and the number of words in a removed mail header.

    Of a header, only the subject is kept. Other fields, such as Newsgroups, can contain the label.
    """
    content = "".join(file.read_lines())
    removed_count = 0
    if (header := _MAIL_HEADER.match(content)) and re.search(r"(?m)^From:", header[0]):
        subject = HeaderParser().parsestr(header[0]).get("Subject", "")
        removed_count = len(header[0].split()) - len(subject.split())
        content = f"{subject}\n\n{content[header.end() :]}"
    return (_split_wrapped_text(content), None, None), removed_count


def read_line_records(file: TextFile, line_format: LineFormat) -> Iterator[Record]:
    lines = file.read_lines()
    match line_format:
        case "documents":
            return ((line.split("\t"), None, None) for line in lines)
        case "labelled":
            return _parse_labeled_lines(file)
        case "paragraphs":
            return (
                (_split_wrapped_text("".join(group)), None, None)
                for _, group in groupby(lines, str.isspace)
            )
    return (([line], None, None) for line in lines)


def _split_wrapped_text(document: str) -> list[str]:
    """Split `document` at blank lines, and at line breaks after the end of a sentence.

    If no line ends a sentence, each line is a text.
    """
    lines = document.splitlines()
    return _TEXT_BOUNDARY.split(document) if any(map(_ENDS_SENTENCE.search, lines)) else lines


def _parse_labeled_lines(file: TextFile) -> Iterator[Record]:
    """Split each line at its fastText labels, its first tab, or else its first whitespace."""
    is_fasttext = False
    for line_number, line in enumerate(map(str.strip, file.read_lines()), 1):
        if labels := _FASTTEXT_LABEL.findall(line) if "__label__" in line else None:
            is_fasttext = True
            label = " ".join(label.rstrip(" ,") for label in labels)
            yield [_FASTTEXT_LABEL.sub("", line)], normalize_label(label), None
        elif is_fasttext:
            yield [line], None, None
        elif line:
            label, *texts = line.split("\t" if "\t" in line else None, maxsplit=1)
            if not texts:
                raise InputError(
                    f"{file.path}, line {line_number}: expected a label followed by a text. "
                    "If the lines have no labels, set data.lines=whole."
                )
            yield texts, normalize_label(label.rstrip(":")), None
