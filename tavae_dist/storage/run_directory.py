"""The run directory, which is the source of truth for a run. docs/results.md lists its files."""

import logging
from pathlib import Path
from typing import Any, TypedDict

from tavae_dist.errors import CorruptFileError, add_corruption_advice
from tavae_dist.files import quarantine_file, write_json
from tavae_dist.storage.base_directory import BaseDirectory
from tavae_dist.storage.records import ProvenanceRecord, RungRecord, RunRecord, RunResult

log = logging.getLogger(__name__)


class RunSummary(TypedDict):
    """The columns that identify a run in `tavae status` and in the database."""

    id: str
    model: str
    data: str
    fingerprint: str
    recipe: str
    changes: str  # the settings that differ from the recipe, as "key=value key=value"
    seed: int


def summarize_record(record: RunRecord) -> RunSummary:
    config = record["config"]
    return {
        "id": record["id"],
        "model": config["model"]["name"],
        "data": record["data"],
        "fingerprint": record["fingerprint"],
        "recipe": config["recipe"],
        "changes": " ".join(f"{key}={value}" for key, value in sorted(record["changes"].items())),
        "seed": config["seed"],
    }


def list_checkpoints(checkpoint_directory: Path) -> list[Path]:
    """Return the paths of all checkpoints, newest first."""
    return sorted(checkpoint_directory.glob("step-*.safetensors"), reverse=True)


class RunDirectory(BaseDirectory[RunRecord, RunResult]):
    KIND = "run"
    FORMAT_VERSION = 1

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.weights_file = path / "model.safetensors"
        self.vocabulary_file = path / "vocabulary.json"
        self.conditions_file = path / "conditions.npz"
        self.guide_file = path / "guide.npz"
        self.checkpoint_directory = path / "checkpoints"
        self.metrics_file = path / "metrics.jsonl"
        self.tensorboard_directory = path / "tensorboard"
        # Only an export has these three. A run's pretrained model is in its output directory.
        self.export_metadata_file = path / "config.json"
        self.language_model_directory = path / "language_model"
        self.training_hashes_file = path / "training_hashes.npz"

    def list_checkpoints(self) -> list[Path]:
        return list_checkpoints(self.checkpoint_directory)

    def has_training_output(self) -> bool:
        return bool(
            self.result_file.exists() or self.weights_file.exists() or self.list_checkpoints()
        )

    def read_result(self) -> RunResult | None:
        with add_corruption_advice("`tavae resume` evaluates the run again."):
            return super().read_result()

    def write_result(self, result: RunResult) -> None:
        """Write result.json, after archiving a previous result that has other eval.* settings."""
        self.archive_result(new_eval_settings=result["eval"])
        write_json(self.result_file, result)

    def archive_result(self, new_eval_settings: dict[str, int | str]) -> None:
        """Copy result.json to result-<eval settings>.json, if `new_eval_settings` differ."""
        result = self.read_result()
        if result and result["eval"] != new_eval_settings:
            # eval.fluency can contain slashes. Its fingerprint identifies it in the file name.
            settings = {key: value for key, value in result["eval"].items() if key != "fluency"}
            suffix = "-".join(f"{value}-{key}" for key, value in settings.items())
            write_json(self.path / f"result-{suffix}.json", result)

    def read_rungs(self) -> dict[str, RungRecord]:
        """Return the records of the completed rungs, keyed by the rung index as a string."""
        with add_corruption_advice("Restore it, or delete the run directory to train it again."):
            return self._read_optional_json("rungs.json") or {}

    def add_rungs(self, rungs: dict[str, RungRecord]) -> None:
        write_json(self.path / "rungs.json", self.read_rungs() | rungs)

    def read_provenance(self) -> list[ProvenanceRecord]:
        return self._read_optional_json("provenance.json") or []

    def add_provenance(self, entry: ProvenanceRecord) -> None:
        entries = self._read_or_quarantine_json("provenance.json") or []
        write_json(self.path / "provenance.json", [*entries, entry])

    def read_checksums(self) -> dict[str, dict[str, int]]:
        """Return the CRC-32s of the guide's or conditions' arrays, by file name and array."""
        return self._read_or_quarantine_json("checksums.json") or {}

    def add_checksums(self, file_name: str, checksums: dict[str, int]) -> None:
        write_json(self.path / "checksums.json", self.read_checksums() | {file_name: checksums})

    def _read_or_quarantine_json(self, file_name: str) -> Any:
        """Read a file that the run can continue without."""
        try:
            return self._read_optional_json(file_name)
        except CorruptFileError as error:
            log.warning("%s Starting a new one.", error)
            quarantine_file(self.path / file_name)
            return None
