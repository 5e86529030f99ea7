"""TA-VAE's entry in the model registry."""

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
from tavae_dist.files import copy_file
from tavae_dist.models.family import ArtifactFitter, ModelFamily, Task
from tavae_dist.models.fitted_file import ensure_fitted_file
from tavae_dist.models.tavae.config import TavaeConfig
from tavae_dist.storage.language_models import LanguageModelStore, locate_language_model
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.topics.conditions import EVALUATION_TOPIC_COUNT
from tavae_dist.topics.guide import (
    Guide,
    assign_named_topics,
    get_guide_file_name,
    get_or_fit_guide,
)

if TYPE_CHECKING:
    from tavae_dist.distributed.context import DistributedContext
    from tavae_dist.generation.text_generator import TextGenerator


class TavaeFamily(ModelFamily):
    title = "TA-VAE"
    config_class = TavaeConfig

    def build_task(
        self,
        config: RunConfig,
        corpus: Corpus,
        directory: RunDirectory,
        dist_context: DistributedContext,
    ) -> Task:
        # Imported here, because the registry must be importable without torch.
        from tavae_dist.models.tavae.task import TavaeTask

        guide = dist_context.run_on_rank_zero_and_broadcast(
            lambda: Guide.load(directory.guide_file)
        )
        language_model_directory = dist_context.run_on_rank_zero_and_broadcast(
            lambda: locate_language_model(directory, config.model)
        )
        return TavaeTask(config, corpus, dist_context, guide, language_model_directory)

    def ensure_fitted_files(
        self, config: RunConfig, corpus: Corpus, directory: RunDirectory
    ) -> None:
        def copy_cached_guide(path: Path) -> None:
            settings = config.model.downcast(TavaeConfig).guide_settings
            store = LanguageModelStore.from_run(directory)
            copy_file(get_or_fit_guide(settings, corpus, config.data, config.seed, store), path)

        ensure_fitted_file(directory, directory.guide_file, copy_cached_guide)

    def list_model_files(self, directory: RunDirectory) -> list[Path]:
        return [*super().list_model_files(directory), directory.guide_file]

    def load_text_generator(
        self, directory: RunDirectory, metadata: ModelMetadata, device: str
    ) -> TextGenerator:
        # Imported here, because the registry must be importable without torch.
        from tavae_dist.generation.codec import build_codec
        from tavae_dist.models.tavae.generation import TavaeTextGenerator
        from tavae_dist.models.tavae.model import Tavae
        from tavae_dist.training.checkpoints import load_for_inference

        vocabulary = Vocabulary.load(directory.vocabulary_file)
        model_config = metadata.model.downcast(TavaeConfig)
        language_model_directory = locate_language_model(directory, model_config)
        model = load_for_inference(
            partial(
                Tavae, model_config, vocabulary, metadata.longest_sentence, language_model_directory
            ),
            directory.weights_file,
            device,
        )
        codec = build_codec(model.decoder, vocabulary, Tokenizer.from_settings(metadata))
        return TavaeTextGenerator(model, codec, metadata.topic_names)

    def check_config(self, config: RunConfig, corpus: PreparedCorpus) -> None:
        settings = config.model.downcast(TavaeConfig).guide_settings
        if settings.guide in ("labels", "words"):
            # Called for its validation of the labels or seed words. The result is not needed yet.
            assign_named_topics(settings, Corpus.open_for_training(corpus.directory), config.data)

    def is_steered_by_labels(self, config: RunConfig, corpus: PreparedCorpus) -> bool:
        return config.model.downcast(TavaeConfig).guide_settings.guide == "labels"

    def get_encoder_name(self, config: RunConfig) -> str | None:
        settings = config.model.downcast(TavaeConfig).guide_settings
        return settings.guide_encoder if settings.topics and settings.uses_encoder else None

    def list_artifacts(
        self, config: RunConfig, corpus: Corpus, directory: RunDirectory
    ) -> dict[str, ArtifactFitter]:
        settings = config.model.downcast(TavaeConfig).guide_settings
        artifacts: dict[str, ArtifactFitter] = {}
        # A sentence encoder needs torch, so the training process fits such a guide.
        if (
            settings.guide != "none"
            and not settings.uses_encoder
            and not directory.guide_file.exists()
        ):
            artifacts[get_guide_file_name(settings, config.seed)] = partial(
                get_or_fit_guide, settings, data_config=config.data, seed=config.seed
            )
        return artifacts | list_evaluation_artifacts(
            corpus, EVALUATION_TOPIC_COUNT, has_topics=bool(settings.topics)
        )

    def resolve_model_metadata(
        self, metadata: ModelMetadata, directory: RunDirectory
    ) -> ModelMetadata:
        guide = Guide.load(directory.guide_file)
        model_config = metadata.model.downcast(TavaeConfig).resolve_topics(guide)
        return metadata.model_copy(update={"model": model_config, "topic_names": guide.names})
