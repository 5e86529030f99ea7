"""A trained model on disk, in a run directory or in the output directory of `tavae export`."""

import logging
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tavae_dist.config.model_names import shorten_model_name
from tavae_dist.config.schema import ModelMetadata, RunConfig
from tavae_dist.data.sentence_hashes import HashArray, save_hashes
from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.errors import (
    CorruptFileError,
    InputError,
    add_corruption_advice,
    check_format_version,
    translate_allocation_failures,
)
from tavae_dist.files import copy_file, read_json_object, write_json
from tavae_dist.integrity import verify_array_file, verify_safetensors
from tavae_dist.models.registry import FAMILIES, get_config_classes
from tavae_dist.storage.language_models import locate_language_model
from tavae_dist.storage.model_files import copy_model_files
from tavae_dist.storage.run_directory import RunDirectory

if TYPE_CHECKING:  # it imports torch
    from tavae_dist.generation.text_generator import TextGenerator

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FORMAT_VERSION_KEY = "tavae_dist_format"
_WARNING_KEY = "warning"
_EXPORT_REPAIR_ADVICE = "Export the run again, or restore the file from a backup."
_RUN_REPAIR_ADVICE = "`tavae resume` rebuilds it, if that is possible."


@dataclass(frozen=True)
class StoredModel:
    directory: RunDirectory  # an export uses the same file names as a run directory
    metadata: ModelMetadata
    repair_advice: str  # what to do about a corrupt file
    warning: str | None  # set if the run had not finished

    @classmethod
    def from_name(cls, name: str, output_directory: Path) -> Self:
        """Return the export at the path `name`, or else the run that `name` identifies.

        A run is looked up with `RunDirectory.find(name, output_directory)`.
        """
        directory = RunDirectory(Path(name))
        metadata_file = directory.export_metadata_file
        if metadata_file.is_file():
            model = cls._from_export(metadata_file)
        elif directory.vocabulary_file.is_file() and not directory.record_file.exists():
            raise CorruptFileError(
                f"{name} has neither a run's {directory.record_file.name} nor an export's "
                f"{metadata_file.name}. Repeat the command that wrote it."
            )
        else:
            model = cls._from_run(RunDirectory.find(name, output_directory))
        if model.warning:
            log.warning("%s", model.warning)
        return model

    @classmethod
    def _from_export(cls, metadata_file: Path) -> Self:
        with add_corruption_advice(_EXPORT_REPAIR_ADVICE):
            document = read_json_object(metadata_file)
        if _FORMAT_VERSION_KEY not in document:
            raise InputError(
                f"{metadata_file} has no {_FORMAT_VERSION_KEY!r} key, so `tavae export` did not "
                "write it. Pass a run or an exported directory."
            )
        check_format_version(document.pop(_FORMAT_VERSION_KEY), FORMAT_VERSION, metadata_file)
        warning = document.pop(_WARNING_KEY, None)
        metadata = ModelMetadata.model_validate(document, context=get_config_classes())
        directory = RunDirectory(metadata_file.parent.absolute())
        return cls(directory, metadata, _EXPORT_REPAIR_ADVICE, warning)

    @classmethod
    def _from_run(cls, directory: RunDirectory) -> Self:
        record = directory.read_record()
        config = RunConfig.model_validate(record["config"], context=get_config_classes())
        family = FAMILIES[config.model.family]
        if not (family.get_model_file(directory).exists() or directory.result_file.exists()):
            raise InputError(
                f"{directory.path} has no model yet: weights are saved after the first successful "
                "validation. Wait for the run, or resume it."
            )
        metadata = ModelMetadata(
            run=record["id"],
            data=record["data"],
            model=config.model,
            topic_names=[],
            longest_sentence=record["longest_sentence"],
            **config.data.model_dump(
                include={"lowercase", "pretokenized", "preparation_version", "max_length"}
            ),
        )
        with add_corruption_advice(_RUN_REPAIR_ADVICE):
            metadata = family.resolve_model_metadata(metadata, directory)
            return cls(directory, metadata, _RUN_REPAIR_ADVICE, _describe_unfinished_run(directory))

    def load_text_generator(self, device: str) -> "TextGenerator":
        family = FAMILIES[self.metadata.model.family]
        memory_advice = "Load the model on another device, or on a machine with more memory."
        with (
            add_corruption_advice(self.repair_advice),
            translate_allocation_failures(memory_advice),
        ):
            return family.load_text_generator(self.directory, self.metadata, device)

    def export(self, export_directory: Path, training_hashes: HashArray | None = None) -> None:
        """Copy the files that inference needs to `export_directory`, which must be new or empty."""
        if export_directory.exists() and (
            not export_directory.is_dir() or any(export_directory.iterdir())
        ):
            raise InputError(
                f"{export_directory} exists and is not an empty directory. Choose another path."
            )
        document: dict[str, Any] = {
            _FORMAT_VERSION_KEY: FORMAT_VERSION,
            **self.metadata.model_dump(mode="json"),
        }
        if self.warning:
            document[_WARNING_KEY] = self.warning
        family = FAMILIES[self.metadata.model.family]
        target = RunDirectory(export_directory)
        with add_corruption_advice(self.repair_advice), ExitStack() as rollback:
            for path in family.list_model_files(self.directory):
                if path != self.directory.guide_file:  # the metadata has what inference needs of it
                    verify_model_file(path)
                    copy_file(path, export_directory / path.name)
                    rollback.callback((export_directory / path.name).unlink)
            if model_directory := locate_language_model(self.directory, self.metadata.model):
                rollback.callback(
                    shutil.rmtree, target.language_model_directory, ignore_errors=True
                )
                copy_model_files(model_directory, target.language_model_directory)
                model_settings = document["model"]  # an export contains no paths
                model_settings["pretrained"] = shorten_model_name(model_settings["pretrained"])
            if training_hashes is not None:
                save_hashes(training_hashes, target.training_hashes_file)
                rollback.callback(target.training_hashes_file.unlink)
            # The metadata is written last, so that a directory with this file is a complete export.
            write_json(target.export_metadata_file, document)
            rollback.pop_all()


def verify_model_file(path: Path) -> None:
    """Raise `CorruptFileError` if one of `ModelFamily.list_model_files` is missing or corrupt."""
    if path.suffix == ".json":
        Vocabulary.load(path)
    else:
        verify_array_file(path)


def _describe_unfinished_run(directory: RunDirectory) -> str | None:
    """Return a warning about the model of a run without a result, or None if it has one."""
    if directory.result_file.exists():
        return None
    state = directory.read_state()
    status = {"done": "has no result", "failed": "failed"}.get(state.status, f"is {state.status}")
    warning = f"This model is from an unfinished run: {directory.path.name} {status}"
    if state.steps:
        warning += f" at step {state.step} of {state.steps}"
    if directory.weights_file.exists():
        warning += (
            f", with the weights of step {verify_safetensors(directory.weights_file)['step']}"
        )
    return f"{warning}. {state.error or ''}".strip()
