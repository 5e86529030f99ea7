"""CTERM-GAN's entry in the model registry."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tavae_dist.config.schema import ModelMetadata, RunConfig
from tavae_dist.data.corpus import Corpus
from tavae_dist.data.prepare.cache import PreparedCorpus
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.evaluation.artifacts import list_evaluation_artifacts
from tavae_dist.models.ctermgan.condition_provider import fit_conditions
from tavae_dist.models.ctermgan.config import CtermganConfig
from tavae_dist.models.family import ArtifactFitter, ModelFamily, Task
from tavae_dist.models.fitted_file import ensure_fitted_file
from tavae_dist.storage.language_models import locate_language_model
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.topics.conditions import Conditions

if TYPE_CHECKING:
    from tavae_dist.distributed.context import DistributedContext
    from tavae_dist.generation.text_generator import TextGenerator


class CtermganFamily(ModelFamily):
    title = "CTERM-GAN"
    config_class = CtermganConfig

    def build_task(
        self,
        config: RunConfig,
        corpus: Corpus,
        directory: RunDirectory,
        dist_context: DistributedContext,
    ) -> Task:
        # Imported here, because the registry must be importable without torch.
        from tavae_dist.models.ctermgan.task import CtermganTask

        conditions = dist_context.run_on_rank_zero_and_broadcast(
            lambda: Conditions.load(directory.conditions_file)
        )
        language_model_directory = dist_context.run_on_rank_zero_and_broadcast(
            lambda: locate_language_model(directory, config.model)
        )
        return CtermganTask(config, corpus, dist_context, conditions, language_model_directory)

    def ensure_fitted_files(
        self, config: RunConfig, corpus: Corpus, directory: RunDirectory
    ) -> None:
        def fit_and_save(path: Path) -> None:
            fit_conditions(config.model.downcast(CtermganConfig), corpus).save(path)

        ensure_fitted_file(directory, directory.conditions_file, fit_and_save)

    def list_model_files(self, directory: RunDirectory) -> list[Path]:
        return [*super().list_model_files(directory), directory.conditions_file]

    def load_text_generator(
        self, directory: RunDirectory, metadata: ModelMetadata, device: str
    ) -> TextGenerator:
        # Imported here, because the registry must be importable without torch.
        from tavae_dist.models.ctermgan.generation import CtermganTextGenerator
        from tavae_dist.models.ctermgan.model import build_generator
        from tavae_dist.training.checkpoints import load_for_inference

        model_config = metadata.model.downcast(CtermganConfig)
        vocabulary = Vocabulary.load(directory.vocabulary_file)
        conditions = Conditions.load(directory.conditions_file)
        generator = load_for_inference(
            partial(
                build_generator,
                model_config,
                len(vocabulary),
                conditions,
                metadata.longest_sentence,
                locate_language_model(directory, model_config),
            ),
            directory.weights_file,
            device,
        )
        return CtermganTextGenerator(
            generator, vocabulary, Tokenizer.from_settings(metadata), conditions
        )

    def is_steered_by_labels(self, config: RunConfig, corpus: PreparedCorpus) -> bool:
        if config.model.downcast(CtermganConfig).condition not in ("auto", "labels"):
            return False
        return Corpus.open_for_training(corpus.directory).has_categorical_labels

    def list_artifacts(
        self, config: RunConfig, corpus: Corpus, directory: RunDirectory
    ) -> dict[str, ArtifactFitter]:
        model_config = config.model.downcast(CtermganConfig)
        uses_lda = model_config.condition == "topics" or len(corpus.labels) < 2
        topic_count = model_config.topics if uses_lda and model_config.topics != "auto" else None
        return list_evaluation_artifacts(corpus, topic_count, has_topics=True)
