"""A run: its directory, validated config and stored record."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tavae_dist.config.identity import abbreviate_changes
from tavae_dist.config.overrides import Overrides, flatten_config
from tavae_dist.config.schema import RunConfig
from tavae_dist.config.validation import apply_overrides
from tavae_dist.data.corpus import Corpus
from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.errors import CorruptFileError, InputError
from tavae_dist.integrity import find_corruption
from tavae_dist.models.registry import get_config_classes
from tavae_dist.runner.corpus import load_or_rebuild_texts, open_or_rebuild_corpus
from tavae_dist.storage.records import RunRecord, RunResult
from tavae_dist.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)

# The settings that select a run's hardware and strategy. They may change when the run is resumed.
RESUME_OVERRIDE_KEYS = (
    "ranks",
    "device",
    "strategy",
    "strategy.zero",
    "strategy.offload",
    "strategy.gradient_checkpointing",
)


@dataclass(frozen=True)
class Run:
    directory: RunDirectory
    config: RunConfig
    corpus_directory: Path  # of the prepared corpus
    record: RunRecord

    @classmethod
    def open(cls, directory: RunDirectory) -> "Run":
        record = directory.read_record()
        config = RunConfig.model_validate(record["config"], context=get_config_classes())
        corpus_directory = (directory.path / record["corpus"]).resolve()
        return cls(directory, config, corpus_directory, record)

    def open_corpus(self) -> Corpus:
        """Open the prepared corpus for training, after rebuilding it if it is corrupt.

        For a pretrained decoder, its splits have `texts`.
        """
        corpus = self._open_corpus_without_texts()
        if text_fingerprint := self.record.get("text_fingerprint"):
            return load_or_rebuild_texts(corpus, text_fingerprint, self.config.data)
        return corpus

    def _open_corpus_without_texts(self) -> Corpus:
        return open_or_rebuild_corpus(
            self.corpus_directory, self.record["fingerprint"], self.config.data
        )

    def apply_overrides(
        self, overrides: Overrides, allowed_keys: Sequence[str] = RESUME_OVERRIDE_KEYS
    ) -> "Run":
        """Return a copy with `overrides` applied. `allowed_keys` must not affect the run's id."""
        if not overrides:
            return self
        if invalid_keys := overrides.keys() - set(allowed_keys):
            raise InputError(
                f"{min(invalid_keys)} cannot change for an existing run. "
                f"This command accepts only {', '.join(allowed_keys)}."
            )
        config = apply_overrides(self.config, overrides)
        check_world_size(config, config.ranks or 1)
        config_tree = config.model_dump(mode="json")
        settings = flatten_config(config_tree)
        eval_changes = {key: settings[key] for key in overrides if key not in RESUME_OVERRIDE_KEYS}
        record: RunRecord = {
            **self.record,
            "config": config_tree,
            "changes": self.record["changes"] | abbreviate_changes(eval_changes),
        }
        return Run(self.directory, config, self.corpus_directory, record)

    def read_result_if_eval_settings_match(self) -> RunResult | None:
        """Return the stored result, or None if it is missing or has other `eval.*` settings."""
        result = self.directory.read_result()
        return result if result and result["eval"] == self.config.eval.explicit_settings else None

    def restore_eval_settings(self, overrides: Overrides) -> "Run":
        """Return the run with its stored result's `eval.*` settings.

        Repeating `tavae train` then does not replace the result of a later `tavae evaluate`. If
        `overrides` has an `eval.*` key, return the run unchanged.
        """
        try:
            result = self.directory.read_result()
        except CorruptFileError:  # resuming replaces it
            return self
        if (
            not result
            or self.read_result_if_eval_settings_match()
            or any(key.startswith("eval.") for key in overrides)
        ):
            return self
        # A result omits the settings that are None.
        null_settings = dict.fromkeys(["max_sentences", *self.config.eval.explicit_settings])
        eval_settings = flatten_config({"eval": null_settings | result["eval"]})
        return self.apply_overrides(eval_settings, list(eval_settings))

    def check_resumable(self) -> None:
        """Raise `InputError` if the run is finished and its checkpoints were deleted."""
        result = self.directory.read_result()
        if result and result["steps"] and not self.directory.list_checkpoints():
            raise InputError(
                f"{self.directory.path} has no checkpoint to resume from. To evaluate it with "
                "other eval.* settings, use `tavae evaluate`."
            )

    def save(self) -> None:
        """Create or update the run directory. A result with other `eval.*` settings is archived."""
        if self.directory.read_result() and not self.read_result_if_eval_settings_match():
            self.check_resumable()
            self.directory.archive_result(self.config.eval.explicit_settings)
            self.directory.result_file.unlink()
        self.ensure_vocabulary_file()
        self.directory.write_record(self.record)

    def ensure_vocabulary_file(self) -> None:
        """Copy the corpus's vocabulary to the run directory, unless an intact copy is there."""
        path = self.directory.vocabulary_file
        if error := find_corruption(path, Vocabulary.load):
            if self.directory.has_training_output():
                log.warning("%s Restoring it from the prepared corpus.", error)
            self._open_corpus_without_texts().vocabulary.save(path)


def check_world_size(config: RunConfig, world_size: int) -> None:
    if world_size > 1 and config.strategy.name == "single":
        raise InputError(f"strategy=single cannot run on {world_size} ranks. Use strategy=ddp.")
    check_batch_size(config.train.batch_size, config, world_size)


def check_batch_size(batch_size: int, config: RunConfig, world_size: int) -> None:
    """Check that each micro-batch has one sentence per rank, and two for batch statistics."""
    micro_batch_count = config.train.accumulation
    min_batch_size = max(2, world_size) * micro_batch_count
    if batch_size >= min_batch_size:
        return
    if batch_size == config.train.batch_size:
        subject = f"train.batch_size={batch_size}"
    else:
        subject = f"The corpus limits the global batch size to {batch_size}, which"
    constraints = f"ranks={world_size}"
    if micro_batch_count > 1:
        constraints += f" and train.accumulation={micro_batch_count}"
    raise InputError(
        f"{subject} is too small for {constraints}. "
        f"The global batch needs at least {min_batch_size} sentences."
    )
