"""Fetching of the pretrained models that a run needs, before it is submitted."""

from pathlib import Path

from tavae_dist.config.decoder import DecoderConfig
from tavae_dist.config.model_names import DECODER_KEY, FINGERPRINT_KEYS, FLUENCY_KEY
from tavae_dist.config.schema import RunConfig
from tavae_dist.config.validation import apply_overrides
from tavae_dist.errors import InputError
from tavae_dist.integrity import find_corruption
from tavae_dist.models.registry import FAMILIES
from tavae_dist.runner.run import Run
from tavae_dist.storage.language_models import (
    FetchedModel,
    LanguageModelStore,
    locate_language_model,
    name_setting_in_errors,
)
from tavae_dist.storage.model_files import check_causal_architecture, have_same_weights
from tavae_dist.topics.sentence_encoder import ENCODER_KEY, get_embeddings_file_name


def fetch_language_models(
    config: RunConfig, store: LanguageModelStore
) -> tuple[RunConfig, FetchedModel | None]:
    """Store model.pretrained and eval.fluency, if they are set.

    Return the config with their fingerprints, and the first of the two models.
    """
    decoder = None
    if isinstance(config.model, DecoderConfig) and config.model.pretrained:
        decoder = _fetch_causal_model(DECODER_KEY, config.model.pretrained, store)
        config = apply_overrides(config, {FINGERPRINT_KEYS[DECODER_KEY]: decoder.fingerprint})
    if config.eval.fluency:
        fingerprint = _fetch_fluency_model(config.eval.fluency, decoder, store)
        config = apply_overrides(config, {FINGERPRINT_KEYS[FLUENCY_KEY]: fingerprint})
    return config, decoder


def update_fluency_model(run: Run) -> Run:
    """Store eval.fluency, which was changed for an existing run, and set its fingerprint."""
    fingerprint = None
    if name := run.config.eval.fluency:
        config, decoder = run.config.model, None
        if isinstance(config, DecoderConfig) and config.pretrained_fingerprint:
            directory = locate_language_model(run.directory, config)
            decoder = FetchedModel(directory, config.pretrained_fingerprint)
        store = LanguageModelStore.from_run(run.directory)
        fingerprint = _fetch_fluency_model(name, decoder, store)
    key = FINGERPRINT_KEYS[FLUENCY_KEY]
    return run.apply_overrides({key: fingerprint}, [key])


def fetch_guide_encoder(
    config: RunConfig,
    store: LanguageModelStore,
    corpus_directory: Path | None = None,
    text_fingerprint: str | None = None,
) -> None:
    """Store the run's sentence encoder, if it has one whose embeddings are not cached."""
    if not (name := FAMILIES[config.model.family].get_encoder_name(config)):
        return
    file_name = get_embeddings_file_name(name, text_fingerprint)
    if not corpus_directory or find_corruption(corpus_directory / file_name):
        store.fetch(ENCODER_KEY, name)


def _fetch_causal_model(key: str, name: str, store: LanguageModelStore) -> FetchedModel:
    model = store.fetch(key, name)
    if model.directory:
        with name_setting_in_errors(key, name):
            check_causal_architecture(model.directory)
    return model


def _fetch_fluency_model(name: str, decoder: FetchedModel | None, store: LanguageModelStore) -> str:
    """Store the model `name` and return its fingerprint. Raise if it has the decoder's weights."""
    model = _fetch_causal_model(FLUENCY_KEY, name, store)
    if decoder and (
        have_same_weights(model.directory, decoder.directory)
        if model.directory and decoder.directory
        else model.fingerprint == decoder.fingerprint
    ):
        raise InputError(
            f"{FLUENCY_KEY}={name} has the same weights as {DECODER_KEY}, so it would favor that "
            f"decoder's samples. Set {FLUENCY_KEY} to another model."
        )
    return model.fingerprint
