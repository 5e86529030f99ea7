"""The interface that a model family implements. Importing it does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol

from tavae_dist.config.schema import ModelConfig, ModelMetadata, RunConfig
from tavae_dist.data.corpus import Corpus
from tavae_dist.data.prepare.cache import PreparedCorpus
from tavae_dist.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from tavae_dist.distributed.context import DistributedContext
    from tavae_dist.evaluation.result import EvaluationResult, ProgressCallback
    from tavae_dist.generation.text_generator import TextGenerator
    from tavae_dist.training.plan import TrainingPlan

# Fits one artifact (such as an LDA model) and caches it in the corpus's directory. Picklable.
ArtifactFitter = Callable[[Corpus], object]


class Task(Protocol):
    """The training and evaluation of one model on one corpus. Each rank has an instance.

    It is unrelated to a SLURM task and to a sweep's `TrialTask`.
    """

    def build_plan(self) -> TrainingPlan | None:
        """Return the training plan, or None if the model is not trained by gradient descent."""

    def evaluate(self, on_progress: ProgressCallback) -> EvaluationResult:
        """Compute the final metrics. The names of validation metrics start with `valid_`."""

    def evaluate_objective(self) -> EvaluationResult:
        """Compute the sweep objective and its factors for the current weights."""

    def generate_preview(self) -> dict[str, list[str]]:
        """Return the lines of topics.txt and samples.txt, keyed by "topics" and "samples"."""


class ModelFamily(ABC):
    """The entry points of one model family.

    Submitting and reporting use the family without torch, which takes seconds to import. So only
    `build_task` and `load_text_generator` may import torch, inside their bodies.
    """

    title: ClassVar[str]  # shown in reports
    config_class: ClassVar[type[ModelConfig]]

    @abstractmethod
    def build_task(
        self,
        config: RunConfig,
        corpus: Corpus,
        directory: RunDirectory,
        dist_context: DistributedContext,
    ) -> Task:
        """Build the untrained model and its task. Every rank calls this."""

    @abstractmethod
    def load_text_generator(
        self, directory: RunDirectory, metadata: ModelMetadata, device: str
    ) -> TextGenerator:
        """Load the trained model of a run or export. `device` is auto, cpu or cuda."""

    def check_config(self, config: RunConfig, corpus: PreparedCorpus) -> None:  # noqa: B027
        """Raise `InputError` if `config` is invalid for `corpus`. Called before submission."""

    def is_steered_by_labels(self, config: RunConfig, corpus: PreparedCorpus) -> bool:
        """Return whether the model trains on labels, so that objective.judge=auto uses them."""
        return False

    def get_encoder_name(self, config: RunConfig) -> str | None:
        """Return the pretrained sentence encoder that the run needs, by Hub id or directory."""
        return None

    def list_artifacts(
        self, config: RunConfig, corpus: Corpus, directory: RunDirectory
    ) -> dict[str, ArtifactFitter]:
        """Return the artifacts that background workers may fit without torch, by file name.

        They are in the order in which the run needs them.
        """
        return {}

    def ensure_fitted_files(  # noqa: B027
        self, config: RunConfig, corpus: Corpus, directory: RunDirectory
    ) -> None:
        """Create or rebuild the files that `build_task` reads, such as a guide. Rank 0 calls it."""

    def list_model_files(self, directory: RunDirectory) -> list[Path]:
        """Return the files of a run that inference needs, other than run.json."""
        return [directory.weights_file, directory.vocabulary_file]

    def get_model_file(self, directory: RunDirectory) -> Path:
        """Return the file that exists once the run has a usable model."""
        return directory.weights_file

    def resolve_model_metadata(
        self, metadata: ModelMetadata, directory: RunDirectory
    ) -> ModelMetadata:
        """Return `metadata` with the values that depend on the corpus, such as the topic count."""
        return metadata
