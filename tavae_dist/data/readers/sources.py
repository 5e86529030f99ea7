"""Inference of the splits and labels of a corpus's files from their paths."""

import os
import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from statistics import median

from tavae_dist.config.schema import ReaderConfig
from tavae_dist.data.normalization import normalize_unicode
from tavae_dist.data.readers.formats import FORMAT_BY_SUFFIX, get_format, remove_gzip_suffix
from tavae_dist.data.readers.listing import select_data_files
from tavae_dist.data.readers.names import SPLIT_PATTERN, parse_split_name, search_split_name
from tavae_dist.data.readers.plain_text import is_prose
from tavae_dist.data.readers.text import TextFile
from tavae_dist.errors import InputError

_SHARD_NUMBER_PATTERN = re.compile(
    r"\d+-of-\d+|(?<![a-z])(?:part|shard|chunk|batch|file|page|chapter|article|doc)[ _-]?\d+"
)
_SEPARATORS = "._/ -"
_SEGMENT_PATTERN = re.compile(f"[{_SEPARATORS}]*[^{_SEPARATORS}]+")  # separators, then a word
_CLASS_WORD = re.compile(r"class|label|cat|topic|intent|cluster")  # as in class_12.txt
_MAX_NUMBERED_CLASS_COUNT = 11  # ratings from 0 to 10; more numbered files are not classes
_MIN_DOCUMENT_COUNT = 12
_MIN_DOCUMENTS_PER_DIRECTORY = 4
_MAX_DOCUMENT_BYTES = 100_000  # the median size, unless the files are evidently prose
_MIN_CLASS_LINE_COUNT = 5


@dataclass(frozen=True)
class SourceFile:
    """An input file of a corpus."""

    path: Path
    split: str = "train"
    label: str | None = None  # inferred from the path; applies to all texts of the file
    labels_path: Path | None = None  # a file with the label of each line
    is_document: bool = False  # whether the whole file is one document


def find_sources(path: Path, config: ReaderConfig, skipped: dict[Path, str]) -> list[SourceFile]:
    """Return the files of the corpus at `path`, with the training files first.

    In a directory, each file's relative path determines its split and label. The files that are
    not data are added to `skipped`, with the reason.
    """
    if path.is_file():
        return [SourceFile(path)]
    label_paths = select_data_files(path, config, skipped)
    files = list(label_paths)
    if len(set(map(get_format, files))) > 1:
        examples = ", ".join({get_format(file): file.name for file in files}.values())
        raise InputError(
            f"data.path: {path} mixes file formats ({examples}). "
            "Name one file, or skip some with data.exclude."
        )
    root = Path(os.path.commonpath({file.parent for file in files}))
    names = [_normalize_relative_path(file.relative_to(root)) for file in files]
    are_documents = config.lines == "file" or (
        config.lines == "auto" and _are_documents(files, names, config)
    )
    splits = _infer_splits(names, files, are_documents) if config.split else ["train"] * len(files)
    if len(set(splits)) > 1:
        names = [SPLIT_PATTERN.sub("", name, count=1) for name in names]
    if are_documents or (config.lines == "auto" and _are_numbered(names)):
        names = [name.rpartition("/")[0] + "/" for name in names]
    has_path_labels = config.label and not any(label_paths.values())
    labels = _infer_labels(names, splits) if has_path_labels else None
    sources = [
        SourceFile(file, split, labels[index] if labels else None, label_paths[file], are_documents)
        for index, (file, split) in enumerate(zip(files, splits, strict=True))
    ]
    train_labels = {source.label for source in sources if source.split == "train"} - {""}
    for source in sources:
        if source.label not in train_labels:
            label_names = ", ".join(sorted(map(str, train_labels))[:10])
            raise InputError(
                f"data.path: the file names in {path} define the labels {label_names}, but "
                f"{source.path.name}, read as {source.split}, has none of them. Rename it, or skip "
                "it with data.exclude. If the names are not labels or not splits, set "
                "data.label=null or data.split=null."
            )
    return sorted(sources, key=lambda source: source.split != "train")


def infer_corpus_name(path: Path) -> str:
    """Return the stem of `path`, or its parent's name if the stem is a split (`news/test.csv`)."""
    path = remove_gzip_suffix(path.resolve())
    return path.parent.name if parse_split_name(path.stem) else path.stem


def _normalize_relative_path(path: Path) -> str:
    """Return `path` in lowercase, without a format suffix or a shard number such as 01-of-08."""
    path = remove_gzip_suffix(path)
    if path.suffix.lower() in FORMAT_BY_SUFFIX:
        path = path.with_suffix("")
    return _SHARD_NUMBER_PATTERN.sub("", normalize_unicode(path.as_posix()).lower())


def _are_numbered(names: list[str]) -> bool:
    """Return whether there are many files whose base names differ mainly by their numbers."""
    base_names = {SPLIT_PATTERN.sub("", name.rpartition("/")[2]) for name in names}
    stems = {re.sub(r"[\W\d_]", "", name) for name in base_names}
    return len(base_names) > max(
        _MAX_NUMBERED_CLASS_COUNT, 2 * len(stems)
    ) and not _CLASS_WORD.search(min(stems))


def _are_documents(files: list[Path], names: list[str], config: ReaderConfig) -> bool:
    """Return whether each file is one document, rather than a class, split or shard of lines."""
    if len(files) < _MIN_DOCUMENT_COUNT or get_format(files[0]) != "text":
        return False
    sample = files[:: 1 + len(files) // 30]
    are_small = median(file.stat().st_size for file in sample) <= _MAX_DOCUMENT_BYTES
    directories = {name.rpartition("/")[0] for name in names}
    class_count = len({SPLIT_PATTERN.sub("", name).strip(_SEPARATORS) for name in directories})
    if class_count > 1:
        return are_small and len(files) >= _MIN_DOCUMENTS_PER_DIRECTORY * len(directories)
    if are_small and (_are_numbered(names) or len(set(names)) <= len(directories)):
        return True  # the second condition holds if the names were shard numbers only

    # Files with other names are classes, unless they are prose or have one or two lines.
    lines_by_file = [TextFile(file, config.encoding).read_first_lines(200) for file in sample]
    line_count = median(sum(not line.isspace() for line in lines) for lines in lines_by_file)
    if line_count <= 2 or 2 * sum(map(is_prose, lines_by_file)) > len(sample):
        return True
    if line_count < _MIN_CLASS_LINE_COUNT:
        raise InputError(
            f"data.path: {files[0].parent} has {len(files)} short files. If each file is a "
            "document, set data.lines=file. If it is a class with one text per line, set "
            "data.lines=whole."
        )
    return False


def _infer_splits(names: list[str], files: list[Path], are_documents: bool) -> list[str]:
    """Return the split of each of `files`, from its normalized path in `names`."""
    splits = list(map(search_split_name, names))
    if None in splits and (are_documents or all("/" in name for name in names)):
        # In `garden/soil test results`, "test" is an ordinary word.
        parts_by_name = [
            name.split("/")[:-1] if are_documents else name.split("/") for name in names
        ]
        splits = [next(filter(None, map(parse_split_name, parts)), None) for parts in parts_by_name]
    if len(set(splits)) == 1:  # a split name that all files have, as in dev.0 and dev.1, is ignored
        return ["train"] * len(files)
    if "train" in splits and None in splits:
        # The file could be held-out data or a copy of the whole corpus, so it is not trained on.
        raise InputError(
            "data.path: the directory has a training split, but the name of "
            f"{files[splits.index(None)]} specifies no split. Add train, valid or test to its "
            "name, or skip it with data.exclude. If no name is a split, set data.split=null."
        )
    # Without training files, the validation files are used for training.
    train_name = "valid" if set(splits) == {"valid", "test"} else None
    return ["train" if not split or split == train_name else split for split in splits]


def _infer_labels(names: list[str], splits: list[str]) -> list[str] | None:
    """Return each file's label, or None if the training files would all have the same label.

    The label is the substring that differs between the files' directories or, if the training
    files' directories do not differ, between their base names.
    """
    directory_names = [name.rpartition("/")[0] for name in names]
    base_names = [name.rpartition("/")[2] for name in names]
    for candidates in (directory_names, base_names):
        labels = _remove_common_affixes(candidates)
        train_labels = {
            label for label, split in zip(labels, splits, strict=True) if split == "train"
        }
        if len(train_labels) > 1:
            return labels
    return None


def _remove_common_affixes(names: list[str]) -> list[str]:
    """Remove the leading and trailing words that all `names` have in common."""
    segments_by_name = [_SEGMENT_PATTERN.findall(name) for name in names]
    words_by_name = [
        [segment.lstrip(_SEPARATORS) for segment in segments] for segments in segments_by_name
    ]
    prefix_length = _count_common_prefix_words(words_by_name)
    suffix_length = _count_common_prefix_words(
        [words[prefix_length:][::-1] for words in words_by_name]
    )
    return [
        "".join(segments[prefix_length : len(segments) - suffix_length]).lstrip(_SEPARATORS)
        for segments in segments_by_name
    ]


def _count_common_prefix_words(words_by_name: list[list[str]]) -> int:
    words_by_position = zip(*words_by_name, strict=False)
    return len(list(takewhile(lambda words: len(set(words)) == 1, words_by_position)))
