"""The cache of prepared corpora. Concurrent processes prepare each corpus only once."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from tavae_dist.config.schema import DataConfig
from tavae_dist.data.corpus import (
    FORMAT_VERSION,
    Corpus,
    CorpusManifest,
    read_manifest,
    verify_corpus,
)
from tavae_dist.data.prepare.locate import locate_corpus
from tavae_dist.data.prepare.stop_words import ENGLISH_STOP_WORDS_FILE
from tavae_dist.data.readers.formats import get_format
from tavae_dist.data.readers.glove import read_glove
from tavae_dist.data.readers.listing import list_files
from tavae_dist.data.readers.summary import ReadingSummary, create_summary
from tavae_dist.data.texts import TEXTS_FILE, read_text_fingerprint, save_texts
from tavae_dist.errors import InputError
from tavae_dist.files import hash_file, hash_json, read_json_object, write_json
from tavae_dist.integrity import find_corruption

log = logging.getLogger(__name__)

SUMMARY_FILE = "reading.json"
# Increment this whenever the same files and settings would produce a different corpus.
_CACHE_VERSION = 5
_MAX_LOGGED_WARNING_COUNT = 10
_OVERLAP_WARNING_FRACTION = 0.05
# The data.* settings that name or locate files. The cache key hashes the file contents instead.
_LOCATION_FIELDS = {"name", "path", "shipped", "download", "cache", "stopwords", "glove"}


@dataclass(frozen=True)
class PreparedCorpus:
    """An entry of the corpus cache. `Corpus.open(directory)` loads its arrays."""

    name: str
    directory: Path
    manifest: CorpusManifest
    summary: ReadingSummary
    source_path: Path  # the file or directory that it was prepared from


def prepare_corpus(config: DataConfig, cache_directory: Path) -> PreparedCorpus:
    """Return the cache entry of the corpus that `config` describes, and build it if missing."""
    for key, file in (("stopwords", config.stopwords), ("glove", config.glove)):
        if file and not file.is_file():
            raise InputError(f"data.{key}: {file} is not a file.")
    name, path = locate_corpus(config, cache_directory)
    if cache_directory.resolve().is_relative_to(path.resolve()):
        raise InputError(
            f"The corpus cache {cache_directory} is inside {path}, so it would be read as corpus "
            "data. Set output (and data.cache, if used) to a directory outside it."
        )
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"data.path: {path} is not a file or a directory.")
    directory = cache_directory / _compute_cache_key(config, path)
    if find_corruption(directory, _verify_cache_entry):
        cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_directory / f".{directory.name}.lock"):
            if error := find_corruption(directory, _verify_cache_entry):
                if directory.exists():
                    log.warning("%s Rebuilding the corpus from its source files.", error)
                log.info("Preparing %s", name)
                _build_and_save_corpus(config, path, directory)
    manifest = read_manifest(directory)
    summary = _read_summary(directory)
    warnings = summary["warnings"] = _list_manifest_warnings(manifest, config) + summary["warnings"]
    for warning in warnings[:_MAX_LOGGED_WARNING_COUNT]:
        log.warning("%s", warning)
    if omitted_count := len(warnings[_MAX_LOGGED_WARNING_COUNT:]):
        log.warning("%d more warnings are in %s.", omitted_count, directory / SUMMARY_FILE)
    return PreparedCorpus(name, directory, manifest, summary, path)


def prepare_texts(config: DataConfig, prepared: PreparedCorpus) -> str:
    """Store the sentences' texts beside the corpus if they are missing, and return their hash."""
    corpus = Corpus.open(prepared.directory)

    def build_and_save_texts(path: Path) -> None:
        log.info("Preparing the texts of %s", prepared.name)
        rebuilt = _read_and_build_corpus(
            config, prepared.source_path, create_summary(), keep_texts=True
        )
        for name, split in corpus.splits.items():
            rebuilt_split = rebuilt.splits[name]
            if not (
                np.array_equal(split.offsets, rebuilt_split.offsets)
                and np.array_equal(split.tokens, rebuilt_split.tokens)
            ):
                raise InputError(
                    f"{prepared.source_path} now gives other sentences than {prepared.directory} "
                    "has, so their texts are unknown. Set data.cache to a new directory."
                )
        save_texts(rebuilt, path)

    return read_text_fingerprint(corpus.get_or_create_artifact(TEXTS_FILE, build_and_save_texts))


def _verify_cache_entry(directory: Path) -> None:
    verify_corpus(directory)
    _read_summary(directory)


def _read_summary(directory: Path) -> ReadingSummary:
    return read_json_object(directory / SUMMARY_FILE, *ReadingSummary.__annotations__)


def _compute_cache_key(config: DataConfig, path: Path) -> str:
    """Hash the settings and file contents. Editing a file changes the key; moving it does not."""
    if path.is_dir():
        files = {file.relative_to(path).as_posix(): hash_file(file) for file in list_files(path)}
    else:
        files = {f"{get_format(path)}{path.suffix.lower()}": hash_file(path)}
    return hash_json(
        {
            "versions": [FORMAT_VERSION, _CACHE_VERSION],
            "settings": config.model_dump(mode="json", exclude=_LOCATION_FIELDS),
            "files": files,
            "stopwords": hash_file(config.stopwords or ENGLISH_STOP_WORDS_FILE),
            "glove": hash_file(config.glove) if config.glove else None,
        }
    )[:16]


def _read_and_build_corpus(
    config: DataConfig, path: Path, summary: ReadingSummary, keep_texts: bool = False
) -> Corpus:
    # A cache hit must not load Arrow or the file parsers.
    from tavae_dist.data.prepare.build import build_corpus
    from tavae_dist.data.readers.documents import read_documents

    return build_corpus(read_documents(path, config, summary), config, keep_texts)


def _build_and_save_corpus(config: DataConfig, path: Path, directory: Path) -> None:
    summary = create_summary()
    corpus = _read_and_build_corpus(config, path, summary)
    if config.glove:
        corpus = dataclasses.replace(corpus, vectors=read_glove(config.glove, corpus.vocabulary))
    write_json(directory / SUMMARY_FILE, summary)
    corpus.save(directory)


def _list_manifest_warnings(manifest: CorpusManifest, config: DataConfig) -> list[str]:
    warnings = []
    if lost_count := sum(manifest["truncated_words"].values()):
        fraction = lost_count / (lost_count + sum(manifest["words"].values()))
        warnings.append(
            f"{sum(manifest['truncated'].values()):,} sentences were truncated to "
            f"data.max_length={config.max_length}, which dropped {lost_count:,} words "
            f"({fraction:.1%} of the corpus)."
        )
    for name, sentence_count in manifest["sentences"].items():
        overlap_count = manifest["in_train"][name]
        if overlap_count > _OVERLAP_WARNING_FRACTION * sentence_count:
            warnings.append(
                f"{overlap_count} of {sentence_count} {name} sentences are also in train."
            )
    return warnings
