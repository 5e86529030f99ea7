"""Identification of a file's format from its suffix, and rejection of unsupported formats."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from tavae_dist.errors import InputError

Format = Literal["text", "csv", "json", "xlsx", "parquet"]

FORMAT_BY_SUFFIX: dict[str, Format] = {
    ".txt": "text",
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_INSPECTED_LENGTH = 5000  # the characters of a line that the patterns see
# Each of these formats is identified by one of its first lines.
_SIGNATURES = {
    "ARFF": r"(?i)@(?:relation|attribute)\s+\S+\s*(?:$|string|numeric|\{)",
    "XML or HTML": r"(?i)<(?:\?xml|!doctype|html)\b",
    "PDF": r"%PDF-\d",
    "RTF": r"\{\\rtf\d",
    "LaTeX": r"\\documentclass[\[{]",
    "a subtitle file": r"[\d:]+[.,]\d{3} --> \d",
    "a Git LFS pointer without its data": r"version https://git-lfs\.",
}
# Each of these formats is identified by most of its lines.
_LINE_PATTERNS = {
    "CoNLL token annotations": (
        r"\d+(?:\t[^\t]+){3,}\t_(?:\t|$)|# \w+ = "
        r"|(?:\S+\s+){0,4}(?:(?:O|[BI]-[\w.-]+)(?:\s+|$))+$"
    ),
    "a file of parse trees": r"\(\S* ?\(.*\)$|\([A-Z]+\b.*\)$|\([A-Z][A-Z\d=-]*$",
    "a file of word/tag pairs": r"(?:\S+/[^\s/]+(?:\s+|$)){3,}$",
    "XML or HTML": r"<(?!unk>|s>)[/a-zA-Z][^<>]*>(?:.*</\w+>)?$",
    "a file of sparse feature vectors": r"\S+(?:\s+\S+:[\d.e-]+){3,}",
    "a file of Python dicts": r"\{u?'[^']+': .*\},?$",
    "SQL": r"INSERT INTO |\(\d+, ?'.*\)[,;]$",
    "a file of `key: value` records": r"\w+/\w+: |(?:- )?(?:text|label): ",
}


def get_format(path: Path) -> Format:
    """Return the format that the suffix of `path` specifies. The default is plain text."""
    return FORMAT_BY_SUFFIX.get(remove_gzip_suffix(path).suffix.lower(), "text")


def remove_gzip_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def reject_archive(path: Path) -> None:
    if remove_gzip_suffix(path).suffix.lower() in _ARCHIVE_SUFFIXES:
        raise InputError(
            f"{path} is an archive. Extract it, and set data.path to the result. Only a .zip that "
            "data.path names, and files compressed with gzip, are read directly."
        )


def find_markup(first_lines: Sequence[str]) -> tuple[str, str] | None:
    """Return the name of the unsupported format of `first_lines`, if any, and a typical line."""
    lines = [line.strip()[:_INSPECTED_LENGTH] for line in first_lines if line.strip()]
    for patterns, sample, min_count in (
        (_SIGNATURES, lines[:30], 1),
        (_LINE_PATTERNS, lines[:200], max(3, 0.6 * len(lines[:200]))),
    ):
        for name, pattern in patterns.items():
            if len(matches := list(filter(re.compile(pattern).match, sample))) >= min_count:
                return name, matches[0]
    return None


def reject_markup(path: Path, first_lines: Sequence[str]) -> None:
    """Raise InputError if `first_lines` are in a format whose markup would be read as words."""
    if markup := find_markup(first_lines):
        raise InputError(
            f"{path} looks like {markup[0]}, which is not supported: it has the line "
            f"{markup[1][:60]!r}. Convert it to CSV with the columns text and label, or to one "
            "text per line. If it is plain text, set data.lines=whole."
        )
