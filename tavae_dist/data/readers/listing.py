"""Listing of the files in a corpus directory, and selection of those that hold its data."""

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import mode

from tavae_dist.config.schema import ReaderConfig
from tavae_dist.data.readers.cells import SAMPLE_ROW_COUNT, estimate_word_count, is_categorical
from tavae_dist.data.readers.formats import find_markup, get_format
from tavae_dist.data.readers.names import search_split_name
from tavae_dist.data.readers.text import TextFile
from tavae_dist.errors import InputError

_SYSTEM_NAME = re.compile(r"[.~].*|_success|__macosx|__pycache__|thumbs\.db|desktop\.ini")
_README_NAME = re.compile(r"(?:.*[._-])?read_?me(?:[._-].*)?")
_LICENSE_NAME = re.compile(r"(?:licen[cs]e|copying)(?:[.-].*)?")
_LICENSE_TEXT = re.compile(
    rb"(?i)copyright \(?[c\d]|creative commons|is hereby granted|warrant[yi]"
)
_METADATA_NAME = re.compile(
    r"(?:categories|dataset_(?:infos?|dict)|sample_?submission)\.(?:json|csv)"
)
# With short lines, these files list classes or words, or give the label of another file's lines.
_WORD_LIST_NAME = re.compile(r"vocab|class|categor|mapping|words|dict")
_LABEL_FILE_NAME = re.compile(r"(?<![a-z])(?:labels?|targets?|y)(?![a-z])")
_NON_DATA_SUFFIXES = {
    *(".md", ".rst", ".pdf", ".html", ".bib", ".cff", ".yaml", ".yml", ".names"),
    *(".py", ".ipynb", ".sh", ".pl", ".png", ".jpg", ".jpeg", ".gif", ".svg"),
    *(".pkl", ".pickle", ".npy", ".npz", ".pt", ".bin"),
}
_MAX_INSPECTED_FILE_COUNT = 30
_MAX_LIST_WORD_COUNT = 2.5  # the mean per line


def list_files(directory: Path) -> list[Path]:
    """List files recursively in sorted order, except hidden and system files."""
    files = []
    for entry in sorted(directory.iterdir()):
        if not _SYSTEM_NAME.fullmatch(entry.name.lower()):
            files += list_files(entry) if entry.is_dir() else [entry]
    return files


def select_data_files(
    directory: Path, config: ReaderConfig, skipped: dict[Path, str]
) -> dict[Path, Path | None]:
    """Return each data file with the file of its lines' labels, if any. Add others to `skipped`."""
    files = []
    for file in list_files(directory):
        if reason := _find_skip_reason(file, directory, config.exclude):
            skipped[file] = reason
        else:
            files.append(file)
    if not files:
        raise InputError(f"data.path: the directory {directory} has no data files.")
    non_data_files = [file for file in files if file.suffix.lower() in _NON_DATA_SUFFIXES]
    if len(non_data_files) < len(files) and len(non_data_files) <= _MAX_INSPECTED_FILE_COUNT:
        skipped |= dict.fromkeys(non_data_files, "not a data format")
    files = [file for file in files if file not in skipped]

    # In a corpus of many documents, a few files of another format, or in a parent directory of
    # the documents, are metadata.
    upper_directories = {
        parent for directory in {file.parent for file in files} for parent in directory.parents
    }
    common_format = mode(map(get_format, files))
    unusual_files = [
        file
        for file in files
        if file.parent in upper_directories or get_format(file) != common_format
    ]
    if len(files) - len(unusual_files) >= max(10, 0.9 * len(files)):
        for file in unusual_files:
            if not search_split_name(file.name):
                skipped[file] = "in another format or directory than the documents"
        files = [file for file in files if file not in skipped]
    if 1 < len(files) <= _MAX_INSPECTED_FILE_COUNT:
        return _pair_label_files(files, config, skipped)
    return dict.fromkeys(files)


def _find_skip_reason(file: Path, directory: Path, patterns: Sequence[str]) -> str | None:
    if patterns:
        relative_path = file.relative_to(directory)
        names = (relative_path.as_posix(), *relative_path.parts)
        if any(fnmatchcase(name, pattern.strip()) for name in names for pattern in patterns):
            return "data.exclude"
    name = file.name.lower()
    if _README_NAME.fullmatch(name):
        return "README"
    # A class can also be named "license".
    if _LICENSE_NAME.fullmatch(name) and (
        file.stem.isupper() or _LICENSE_TEXT.search(file.read_bytes())
    ):
        return "license"
    return "metadata" if _METADATA_NAME.fullmatch(name) else None


def _read_first_lines(file: Path, config: ReaderConfig) -> list[str]:
    return TextFile(file, config.encoding).read_first_lines(SAMPLE_ROW_COUNT)


def _pair_label_files(
    files: list[Path], config: ReaderConfig, skipped: dict[Path, str]
) -> dict[Path, Path | None]:
    """Find the files that have a label on each line, and the text file that each belongs to."""
    label_files = []
    for file in files:
        is_named_labels = _LABEL_FILE_NAME.search(file.name.lower())
        if get_format(file) == "text" and (
            is_named_labels or _WORD_LIST_NAME.search(file.name.lower())
        ):
            counts = Counter(filter(None, map(str.strip, _read_first_lines(file, config))))
            if not counts or sum(map(estimate_word_count, counts)) > _MAX_LIST_WORD_COUNT * len(
                counts
            ):
                continue
            if is_categorical(counts) or (is_named_labels and search_split_name(file.name)):
                label_files.append(file)
            else:
                skipped[file] = "a list of words or classes"
    pairs: dict[Path, Path | None] = dict.fromkeys(
        file for file in files if file not in label_files and file not in skipped
    )
    if not pairs:
        raise InputError(
            f"data.path: {files[0]} and the other files have only labels or word lists."
        )
    for label_file in label_files:
        matches = [
            file
            for file in pairs
            if file.parent == label_file.parent
            and search_split_name(file.name) == search_split_name(label_file.name)
        ]
        for file in list(matches):  # skips the slot tags beside `seq.in`, for example
            if len(matches) > 1 and (markup := find_markup(_read_first_lines(file, config))):
                skipped[file] = markup[0]
                matches.remove(file)
                del pairs[file]
        if len(matches) != 1 or pairs[matches[0]]:
            names = ", ".join(file.name for file in matches) or "none"
            raise InputError(
                f"data.path: {label_file} has a label on each line, so it needs exactly one text "
                f"file of the same split beside it, but the candidates are: {names}. "
                "Skip the other files with data.exclude."
            )
        pairs[matches[0]] = label_file
    return pairs
