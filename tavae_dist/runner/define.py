"""The definition of a run from overrides. It does not import torch, so that submission is fast."""

import os
import re

from tavae_dist.config.decoder import DecoderConfig
from tavae_dist.config.identity import combine_fingerprints, compute_run_id, diff_from_recipe
from tavae_dist.config.overrides import Overrides
from tavae_dist.config.schema import RunConfig
from tavae_dist.data.corpus import Corpus
from tavae_dist.data.prepare.cache import PreparedCorpus, prepare_corpus, prepare_texts
from tavae_dist.errors import InputError
from tavae_dist.evaluation.naive_bayes import check_objective_classifier, objective_uses_labels
from tavae_dist.models.registry import FAMILIES
from tavae_dist.runner.compose import compose_recipe, compose_run
from tavae_dist.runner.epochs import resolve_epochs, restore_auto_epochs
from tavae_dist.runner.language_models import fetch_guide_encoder, fetch_language_models
from tavae_dist.runner.run import Run, check_world_size
from tavae_dist.storage.language_models import LanguageModelStore
from tavae_dist.storage.records import RunRecord
from tavae_dist.storage.run_directory import RunDirectory


def define_run(
    overrides: Overrides,
    prepared_corpora: dict[str, PreparedCorpus] | None = None,
    dry_run: bool = False,
) -> Run:
    """Validate the config, prepare the corpus, fetch the pretrained models, and compute the id.

    The directory is not created until `Run.save`. `prepared_corpora` is a cache: calls that share
    it hash each corpus's files only once. With `dry_run`, no model is downloaded or stored, so the
    run must not be started.
    """
    config = compose_run(overrides)
    check_world_size(config, config.ranks or 1)
    if prepared_corpora is None:
        prepared_corpora = {}
    if (cache_key := config.data.model_dump_json()) not in prepared_corpora:
        prepared_corpora[cache_key] = prepare_corpus(config.data, config.corpus_cache)
    corpus = prepared_corpora[cache_key]
    manifest = corpus.manifest
    _check_embedding_size(config, corpus)
    FAMILIES[config.model.family].check_config(config, corpus)
    if config.objective.rungs:
        _check_objective(config, corpus)

    store = LanguageModelStore(config.output, dry_run)
    config, decoder = fetch_language_models(config, store)
    text_fingerprint = prepare_texts(config.data, corpus) if decoder else None

    recipe = compose_recipe(overrides)
    sentence_count = manifest["sentences"]["train"]
    # Keep `auto` unresolved, so that record["variant"] and record["changes"] do not depend on the
    # corpus size.
    unresolved_config = restore_auto_epochs(config, recipe, sentence_count)
    config = resolve_epochs(config, sentence_count)
    if isinstance(config.model, DecoderConfig):
        model_config = config.model.resolve_strength(manifest["words"]["train"] / sentence_count)
        config = config.model_copy(update={"model": model_config})
    run_id = compute_run_id(config, combine_fingerprints(manifest["fingerprint"], text_fingerprint))
    name_prefix = re.sub(r"[^\w.-]+", "_", f"{config.model.name}-{corpus.name}")[:60]
    # The id ignores the corpus's name, so reuse a directory with this id and another prefix.
    path = min(config.output.glob(f"*-{run_id}"), default=config.output / f"{name_prefix}-{run_id}")
    record: RunRecord = {
        "id": run_id,
        "variant": compute_run_id(unresolved_config.model_copy(update={"seed": 0}), ""),
        "data": corpus.name,
        "fingerprint": manifest["fingerprint"],
        "longest_sentence": manifest["longest_sentence"],
        "statistics": {
            "documents": manifest["documents"],
            "sentences": manifest["sentences"],
            "words": manifest["words"],
            "vocabulary": manifest["vocabulary"],
            "topic_vocabulary": manifest["topic_vocabulary"],
        },
        "corpus": os.path.relpath(corpus.directory.resolve(), path.resolve()),
        "changes": diff_from_recipe(unresolved_config, recipe),
        "config": config.model_dump(mode="json"),
    }
    if text_fingerprint:
        record["text_fingerprint"] = text_fingerprint
    if decoder and decoder.revision:
        record["pretrained_revision"] = decoder.revision
    run = Run(RunDirectory(path), config, corpus.directory, record)
    if not run.directory.guide_file.exists():
        fetch_guide_encoder(config, store, corpus.directory, text_fingerprint)
    return run.restore_eval_settings(overrides)


def _check_embedding_size(config: RunConfig, corpus: PreparedCorpus) -> None:
    vector_size = corpus.manifest["vector_size"]
    embedding_size = getattr(config.model, "embedding_size", vector_size)
    if vector_size and embedding_size != vector_size:
        raise InputError(
            f"data.glove has vectors of size {vector_size}, but "
            f"model.embedding_size={embedding_size}. Set model.embedding_size={vector_size}."
        )


def _check_objective(config: RunConfig, corpus: PreparedCorpus) -> None:
    uses_labels = config.objective.judge == "labels"
    if uses_labels and not Corpus.open_for_training(corpus.directory).has_categorical_labels:
        raise InputError(
            f"objective.judge=labels needs two or more labels that occur repeatedly, but "
            f"{corpus.name} has fewer. Set data.label, or objective.judge=topics."
        )
    is_steered_by_labels = FAMILIES[config.model.family].is_steered_by_labels(config, corpus)
    if objective_uses_labels(config.objective, is_steered_by_labels):
        check_objective_classifier(Corpus.open_for_training(corpus.directory))
