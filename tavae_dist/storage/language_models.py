"""The store of pretrained models in an output directory, which lets jobs run without a network.

language_models/<fingerprint>/    a model's files; the fingerprint is their hash
language_models/names/<hash>.json the model that was last fetched for a Hub id or directory
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypedDict

from filelock import FileLock

from tavae_dist.config.decoder import DecoderConfig
from tavae_dist.config.model_names import DECODER_KEY, is_model_path
from tavae_dist.config.schema import ModelConfig
from tavae_dist.errors import CorruptFileError, InputError
from tavae_dist.files import hash_json, make_absolute, read_json_object, write_json
from tavae_dist.integrity import find_corruption
from tavae_dist.storage.model_files import (
    check_model_files,
    compute_model_fingerprint,
    copy_model_files,
)
from tavae_dist.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)


class _NameRecord(TypedDict):
    name: str
    fingerprint: str
    revision: str | None


@dataclass(frozen=True)
class FetchedModel:
    directory: Path | None  # None in a dry run, if the model would be downloaded
    fingerprint: str
    revision: str | None = None  # the Hub commit; None for a model from a directory


class LanguageModelStore:
    """In each method, `name` is a Hub id or a directory, and `key` is the setting that has it."""

    def __init__(self, output_directory: Path, dry_run: bool = False) -> None:
        """With `dry_run`, `fetch` neither downloads nor stores anything."""
        self.path = output_directory / "language_models"
        self._dry_run = dry_run

    @classmethod
    def from_run(cls, directory: RunDirectory) -> Self:
        return cls(directory.path.resolve().parent)

    def fetch(self, key: str, name: str) -> FetchedModel:
        """Return the model `name`, after storing it if necessary.

        A directory is hashed again if it exists, because its files may have changed. Any other name
        keeps the model that it was first resolved to.
        """
        record = self._read_name_record(name)
        if record and not make_absolute(name).is_dir():
            directory = self.path / record["fingerprint"]
            if not _find_model_corruption(directory, record["fingerprint"]):
                return FetchedModel(directory, record["fingerprint"], record["revision"])
        with name_setting_in_errors(key, name):
            source = find_or_download_model(
                name, record["revision"] if record else None, self._dry_run
            )
        if self._dry_run:
            return source
        directory = self._add_model(source)
        new_record = _NameRecord(
            name=name, fingerprint=source.fingerprint, revision=source.revision
        )
        if new_record != record:
            write_json(self._get_name_file(name), new_record)
        return FetchedModel(directory, source.fingerprint, source.revision)

    def locate(self, key: str, name: str, fingerprint: str, revision: str | None = None) -> Path:
        """Return the verified directory of the model with `fingerprint`.

        If it is missing or corrupt, it is fetched again by `name`, at the Hub's `revision`.
        """
        directory = self.path / fingerprint
        if not (corruption := _find_model_corruption(directory, fingerprint)):
            return directory
        log.warning("%s Fetching %s again.", corruption, name)
        if not revision and (record := self._read_name_record(name)):
            revision = record["revision"]
        try:
            with name_setting_in_errors(key, name):
                source = find_or_download_model(name, revision)
                if source.fingerprint != fingerprint:
                    raise InputError(
                        f"{source.directory} now has other files (fingerprint "
                        f"{source.fingerprint}, not {fingerprint})."
                    )
        except InputError as error:
            raise CorruptFileError(
                f"{corruption} {error}", f"Restore {directory} from a backup."
            ) from None
        return self._add_model(source)

    def _add_model(self, source: FetchedModel) -> Path:
        """Copy `source` into the store, unless an intact copy is there, and return that copy."""
        assert source.directory
        directory = self.path / source.fingerprint
        if not _find_model_corruption(directory, source.fingerprint):
            return directory
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / f".{source.fingerprint}.lock"):
            if _find_model_corruption(directory, source.fingerprint):
                log.info("Copying %s to %s", source.directory, directory)
                partial_directory = self.path / f".{source.fingerprint}.partial"
                shutil.rmtree(partial_directory, ignore_errors=True)  # of a killed process
                try:
                    copy_model_files(source.directory, partial_directory)
                    if _find_model_corruption(partial_directory, source.fingerprint):
                        raise InputError(
                            f"{source.directory} changed while it was copied. Repeat the command."
                        )
                    shutil.rmtree(directory, ignore_errors=True)
                    partial_directory.rename(directory)
                finally:
                    shutil.rmtree(partial_directory, ignore_errors=True)
        return directory

    def _get_name_file(self, name: str) -> Path:
        return self.path / "names" / f"{hash_json(name)[:16]}.json"

    def _read_name_record(self, name: str) -> _NameRecord | None:
        try:
            return read_json_object(self._get_name_file(name), *_NameRecord.__annotations__)
        except CorruptFileError:  # `fetch` writes it again
            return None


def find_or_download_model(
    name: str, revision: str | None = None, dry_run: bool = False
) -> FetchedModel:
    """Validate and hash the user's directory, or the snapshot in the Hugging Face cache."""
    if is_model_path(name):
        directory = make_absolute(name)
        if not directory.is_dir():
            raise InputError(f"{directory} is not a directory.")
        revision = None
    else:
        from tavae_dist.storage import hub  # huggingface_hub is slow to import

        snapshot = hub.find_cached_snapshot(name, revision)
        if dry_run and not snapshot:
            return FetchedModel(None, fingerprint=name)  # no stored run has this fingerprint
        directory = snapshot or hub.download_snapshot(name, revision)
        revision = directory.name
    check_model_files(directory)
    return FetchedModel(directory, compute_model_fingerprint(directory), revision)


def locate_language_model(directory: RunDirectory, config: ModelConfig) -> Path | None:
    """Return the verified directory of a run's or an export's pretrained decoder, if it has one."""
    if not (isinstance(config, DecoderConfig) and config.pretrained):
        return None
    assert config.pretrained_fingerprint, "define_run sets the fingerprint"
    if directory.export_metadata_file.is_file():
        _verify_model(directory.language_model_directory, config.pretrained_fingerprint)
        return directory.language_model_directory
    revision = None
    with suppress(CorruptFileError):  # a run has no record until it is saved
        revision = directory.read_record().get("pretrained_revision")
    return LanguageModelStore.from_run(directory).locate(
        DECODER_KEY, config.pretrained, config.pretrained_fingerprint, revision
    )


@contextmanager
def name_setting_in_errors(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use {key}={name}. {error}") from None


def _verify_model(directory: Path, fingerprint: str) -> None:
    if not directory.is_dir():
        raise CorruptFileError(f"{directory} is missing.")
    with suppress(FileNotFoundError):  # another process is replacing a corrupt directory
        if compute_model_fingerprint(directory) == fingerprint:
            return
    raise CorruptFileError(f"{directory} is corrupt (its files do not match its fingerprint).")


def _find_model_corruption(directory: Path, fingerprint: str) -> CorruptFileError | None:
    return find_corruption(directory, lambda path: _verify_model(path, fingerprint))
