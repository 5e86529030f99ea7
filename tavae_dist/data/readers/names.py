"""Normalization of column names, labels and split names."""

import re
from collections.abc import Collection
from functools import lru_cache

from tavae_dist.data.normalization import normalize_unicode

# Matches a word such as "dev" or "test_set2". The name of the matching group is the split.
SPLIT_PATTERN = re.compile(
    r"(?<![^\W_])"
    r"(?:(?P<train>train(?:ing)?)"
    r"|(?P<valid>val(?:id(?:ation)?)?|dev(?:el(?:opment)?)?|eval(?:uation)?)"
    r"|(?P<test>test(?:ing)?|h[eo]ld[_-]?out))"
    r"(?:[_ -]?(?:set|data|split))?\d*(?![^\W_])"
)
_LABEL_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_ENUMERATION = re.compile(r", (?:and|or|&) ")  # within the name of one class
_FLOAT = re.compile(r"-?\d+\.0+|-?\d(?:\.\d+)?e\+\d\d")
_MISSING_VALUE = re.compile(r"|nan|<na>|#n/a|#(?:div/0|value|ref|num|null)!|#name\?")
_FASTTEXT_PREFIX = "__label__"


def normalize_name(name: str) -> str:
    """Normalize the Unicode, whitespace and case of a column, sheet or label name."""
    return " ".join(normalize_unicode(name).split()).lower()


def parse_split_name(name: str) -> str | None:
    """Return the split that all of `name` denotes, such as "valid" for "Dev", or None."""
    return match.lastgroup if (match := SPLIT_PATTERN.fullmatch(normalize_name(name))) else None


def search_split_name(name: str) -> str | None:
    """Return the split that a word in `name` denotes, or None."""
    return match.lastgroup if (match := SPLIT_PATTERN.search(name.lower())) else None


@lru_cache(10_000)
def normalize_label(cell: str) -> str | None:
    """Return the normalized label in `cell`, or None if it is blank, NaN or a spreadsheet error.

    "good." becomes "good", and "['a', 'b']" becomes "a, b". "1.0" becomes "1", because a data frame
    writes an integer column with missing values as floats.
    """
    label = normalize_name(cell).replace(f" {_FASTTEXT_PREFIX}", ", ")
    if label.startswith("[") and label.endswith("]"):
        label = re.sub("""["']""", "", label[1:-1])
    label = label.removeprefix(_FASTTEXT_PREFIX)
    if _FLOAT.fullmatch(label) and float(label).is_integer():
        return str(int(float(label)))
    return None if _MISSING_VALUE.fullmatch(label) else re.sub(r"(?<=\w)\.$", "", label)


def split_label(label: str) -> list[str]:
    """Return the labels that `label` lists."""
    return [label] if _ENUMERATION.search(label) else _LABEL_SEPARATOR.split(label)


def find_multi_label_value(labels: Collection[str]) -> str | None:
    """Return one of `labels` that lists several classes, if the corpus is multi-label.

    A comma can also be part of a class's name, as in "food, drink". In a multi-label corpus, a
    listed class also occurs alone, or there are more combinations than classes.
    """
    parts_by_label = {label: split_label(label) for label in sorted(labels)}
    class_count = len({part for parts in parts_by_label.values() for part in parts})
    for label, parts in parts_by_label.items():
        occurs_alone = any(part in labels for part in parts)
        if len(parts) > 1 and (occurs_alone or class_count < len(labels)):
            return label
    return None
