"""The entry point of the readers: the documents of a file, a directory or a zip archive."""

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tavae_dist.config.schema import ReaderConfig
from tavae_dist.data.normalization import normalize_unicode, repair_text
from tavae_dist.data.readers.names import find_multi_label_value, split_label
from tavae_dist.data.readers.records import FileReader
from tavae_dist.data.readers.sources import SourceFile, find_sources
from tavae_dist.data.readers.summary import FileSummary, ReadingSummary
from tavae_dist.errors import InputError

Document = tuple[list[str], str | None, str]  # its texts (usually one), label and split name

_EXAMPLE_COUNT = 3
_COMPARED_DOCUMENT_COUNT = 10  # files that start with this many equal documents are duplicates
_MIN_COMPARED_LETTER_COUNT = 100
_MAX_EXAMPLE_LENGTH = 200  # characters
_MAX_LISTED_FILE_COUNT = 6  # in each group


def read_documents(path: Path, config: ReaderConfig, summary: ReadingSummary) -> Iterator[Document]:
    """Yield the non-blank documents at `path`, and record in `summary` how they were read."""
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not a file or a directory.")
    reader = FileReader(config, summary["warnings"])
    classes: dict[str, str | None] = {}  # by label as read
    sources_by_prefix: dict[tuple[str, str], SourceFile] = {}
    skipped: dict[Path, str] = {}
    with _extract_if_zip(path) as root:
        for source in find_sources(root, config, skipped):
            first_documents: list[Document] = []
            text_count = 0
            has_labels = False
            for texts, label, split in reader.read_records(source):
                if not any(map(str.strip, texts)):
                    continue
                if label is None:  # the file has no labels, whereas "" is a blank cell
                    label = source.label
                elif label in classes:
                    label = classes[label]
                else:
                    label = classes.setdefault(label, _select_class(label, config))
                document = texts, label, split or source.split
                text_count += 1
                has_labels = has_labels or label is not None
                if text_count <= _COMPARED_DOCUMENT_COUNT:
                    first_documents.append(document)
                yield document
            if text_count:
                _add_file(summary, reader.summary, source, root, text_count)
                _add_examples(summary, first_documents)
                if any(classes.values()) and not has_labels:
                    summary["warnings"].append(f"{source.path.name} has no labels.")
                _reject_duplicate_file(source, first_documents, sources_by_prefix)
            elif source.is_document:
                skipped[source.path] = "empty"
            else:
                raise InputError(f"{source.path} has no text.")
    for file, reason in skipped.items():
        summary["skipped_files"][file.relative_to(root).as_posix()] = reason
    if word_count := reader.mail_header_word_count:
        summary["warnings"].append(
            f"Mail headers other than the subject were removed, with {word_count:,} words."
        )
    multi_label_value = find_multi_label_value({*filter(None, classes.values())})
    if multi_label_value and config.multi_label == "error":
        raise InputError(
            f"{path}: some texts have several labels, such as {multi_label_value!r}, but a model "
            "takes one. Set data.multi_label=first to keep the first, data.multi_label=combine to "
            "make each combination a class, or data.label=null."
        )


def _add_examples(summary: ReadingSummary, documents: list[Document]) -> None:
    for texts, label, _ in documents[: _EXAMPLE_COUNT - len(summary["examples"])]:
        text = normalize_unicode(repair_text(" ".join(texts)[:_MAX_EXAMPLE_LENGTH]))
        summary["examples"].append({"text": " ".join(text.split()), "label": label})


def _reject_duplicate_file(
    source: SourceFile,
    documents: list[Document],
    sources_by_prefix: dict[tuple[str, str], SourceFile],
) -> None:
    """Raise InputError if an earlier file of the same split starts with the same `documents`."""
    if len(documents) < _COMPARED_DOCUMENT_COUNT:
        return
    letters = re.sub(r"\W", "", "".join(text for texts, _, _ in documents for text in texts))
    if len(letters) < _MIN_COMPARED_LETTER_COUNT:
        return
    original = sources_by_prefix.setdefault((source.split, letters.lower()), source)
    if original is not source:
        raise InputError(
            f"{original.path} and {source.path} start with the same texts, so they look like two "
            "versions of one file. Skip one with data.exclude."
        )


def _select_class(label: str, config: ReaderConfig) -> str | None:
    if not (label and config.label):
        return None
    return split_label(label)[0] or None if config.multi_label == "first" else label


def _add_file(
    summary: ReadingSummary, file: FileSummary, source: SourceFile, root: Path, text_count: int
) -> None:
    """Count `source` in the group of the files that were parsed like it."""
    counters = ("file_count", "files", "text_count")
    for group in summary["groups"]:
        if {key: value for key, value in group.items() if key not in counters} == file:
            break
    else:
        group = {**file, "file_count": 0, "files": [], "text_count": 0}
        summary["groups"].append(group)
    group["file_count"] += 1
    group["text_count"] += text_count
    if source.path != root and len(group["files"]) < _MAX_LISTED_FILE_COUNT:
        label = None if "label_column" in file else source.label
        roles = ", ".join(filter(None, [None if "split_column" in file else source.split, label]))
        name = source.path.relative_to(root).as_posix()
        group["files"].append(f"{name} ({roles})" if roles else name)


@contextmanager
def _extract_if_zip(path: Path) -> Iterator[Path]:
    """Yield a temporary directory with the contents of a zip archive, or else `path` itself."""
    if path.suffix.lower() != ".zip" or path.is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="tavae-") as directory:
        try:
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
                if size > shutil.disk_usage(directory).free / 2:
                    raise InputError(
                        f"{path} expands to {size:,} bytes, which is over half of the free space "
                        f"in {tempfile.gettempdir()}. Extract it, or set TMPDIR."
                    )
                archive.extractall(directory)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(f"Cannot extract {path} ({error}).") from None
        try:
            yield Path(directory)
        except InputError as error:
            raise InputError(str(error).replace(directory, str(path))) from None
