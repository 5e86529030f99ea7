"""LDA's entry in the model registry."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from tavae_dist.config.schema import ModelMetadata, RunConfig
from tavae_dist.data.corpus import Corpus
from tavae_dist.data.prepare.cache import PreparedCorpus
from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.errors import InputError
from tavae_dist.models.family import ModelFamily, Task
from tavae_dist.models.fitted_file import ensure_fitted_file
from tavae_dist.models.lda.config import LdaConfig
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.topics.conditions import Conditions, fit_topic_conditions

if TYPE_CHECKING:
    from tavae_dist.distributed.context import DistributedContext
    from tavae_dist.generation.text_generator import TextGenerator


class LdaFamily(ModelFamily):
    title = "LDA"
    config_class = LdaConfig

    def build_task(
        self,
        config: RunConfig,
        corpus: Corpus,
        directory: RunDirectory,
        dist_context: DistributedContext,
    ) -> Task:
        # Imported here, because the registry must be importable without torch.
        from tavae_dist.models.lda.task import LdaTask

        lda = dist_context.run_on_rank_zero_and_broadcast(
            lambda: Conditions.load(directory.conditions_file)
        )
        return LdaTask(config, corpus, dist_context, lda)

    def ensure_fitted_files(
        self, config: RunConfig, corpus: Corpus, directory: RunDirectory
    ) -> None:
        def fit_and_save(path: Path) -> None:
            model_config = config.model.downcast(LdaConfig)
            fit_topic_conditions(
                corpus.splits["train"],
                corpus.vocabulary,
                model_config.topics,
                model_config.passes,
                config.seed,
            ).save(path)

        ensure_fitted_file(directory, directory.conditions_file, fit_and_save)

    def list_model_files(self, directory: RunDirectory) -> list[Path]:
        return [directory.conditions_file, directory.vocabulary_file]

    def load_text_generator(
        self, directory: RunDirectory, metadata: ModelMetadata, device: str
    ) -> TextGenerator:
        # Imported here, because the registry must be importable without torch.
        from tavae_dist.models.lda.generation import LdaTextGenerator

        vocabulary = Vocabulary.load(directory.vocabulary_file)
        return LdaTextGenerator(vocabulary, Conditions.load(directory.conditions_file))

    def check_config(self, config: RunConfig, corpus: PreparedCorpus) -> None:
        if config.objective.rungs:
            raise InputError(
                "model=lda generates no sentences, so it has no sweep objective. "
                "Remove objective.rungs, or choose another model."
            )

    def get_model_file(self, directory: RunDirectory) -> Path:
        return directory.conditions_file
