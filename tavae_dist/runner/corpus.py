"""The prepared corpus of an existing run, rebuilt from its source files if it is corrupt."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tavae_dist.config.schema import DataConfig
from tavae_dist.data.corpus import Corpus, copy_corpus, read_manifest
from tavae_dist.data.prepare.cache import prepare_corpus, prepare_texts
from tavae_dist.data.texts import TEXTS_FILE, load_texts
from tavae_dist.errors import CorruptFileError, InputError
from tavae_dist.files import copy_file

log = logging.getLogger(__name__)


def open_or_rebuild_corpus(directory: Path, fingerprint: str, data_config: DataConfig) -> Corpus:
    """Open the corpus in `directory` for training. Raise unless it has `fingerprint`."""
    try:
        if read_manifest(directory)["fingerprint"] != fingerprint:
            raise CorruptFileError(f"{directory} is not the corpus that the run was trained on.")
        return Corpus.open_for_training(directory)
    except CorruptFileError as error:
        corruption = error
    with _translate_preparation_errors(corruption, directory):
        prepared = prepare_corpus(data_config, directory.resolve().parent)
    _check_rebuilt_fingerprint(prepared.manifest["fingerprint"], fingerprint, corruption, directory)
    if prepared.directory.resolve() != directory.resolve():  # the cache key has changed
        log.warning("%s Restoring it from %s.", corruption, prepared.directory)
        copy_corpus(prepared.directory, directory)
    return Corpus.open_for_training(directory)


def load_or_rebuild_texts(corpus: Corpus, text_fingerprint: str, data_config: DataConfig) -> Corpus:
    """Return `corpus` with `Split.texts`. Raise unless they have `text_fingerprint`."""
    try:
        return load_texts(corpus, text_fingerprint)
    except CorruptFileError as error:
        corruption = error
    directory = corpus.directory
    assert directory
    with _translate_preparation_errors(corruption, directory):
        prepared = prepare_corpus(data_config, directory.resolve().parent)
        actual_fingerprint = prepare_texts(data_config, prepared)
    _check_rebuilt_fingerprint(actual_fingerprint, text_fingerprint, corruption, directory)
    if prepared.directory.resolve() != directory.resolve():  # the cache key has changed
        log.warning("%s Restoring it from %s.", corruption, prepared.directory)
        copy_file(prepared.directory / TEXTS_FILE, directory / TEXTS_FILE)
    return load_texts(corpus, text_fingerprint)


@contextmanager
def _translate_preparation_errors(corruption: CorruptFileError, directory: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise CorruptFileError(
            f"{corruption} The corpus cannot be prepared again: {error} {_format_advice(directory)}"
        ) from None


def _check_rebuilt_fingerprint(
    actual: str, expected: str, corruption: CorruptFileError, directory: Path
) -> None:
    if actual != expected:
        raise CorruptFileError(
            f"{corruption} The source files now give another corpus (fingerprint {actual}, not "
            f"{expected}). {_format_advice(directory)} "
            "`tavae train` starts a new run on the current files."
        )


def _format_advice(directory: Path) -> str:
    return f"Restore the source files, or {directory} from a backup."
