"""Definition of a sweep from a search space and overrides. All input validation happens here."""

import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from tavae_dist.config.compose import is_named_corpus, pop_search_space
from tavae_dist.config.identity import affects_run_id
from tavae_dist.config.model_names import make_model_paths_absolute
from tavae_dist.config.overrides import Overrides, flatten_config, specifies_corpus
from tavae_dist.config.schema import RunConfig
from tavae_dist.config.space import MAX_TRIALS, Dimension, SearchRange, TuneConfig
from tavae_dist.errors import InputError
from tavae_dist.files import hash_json, make_absolute
from tavae_dist.runner.compose import compose_run
from tavae_dist.runner.define import define_run
from tavae_dist.runner.language_models import fetch_guide_encoder, fetch_language_models
from tavae_dist.storage.language_models import LanguageModelStore
from tavae_dist.storage.records import SearchDimension, Settings, SweepRecord, TuneSettings
from tavae_dist.storage.sweep_directory import SweepDirectory
from tavae_dist.sweep.grid import list_grid_values

_DEFAULT_TRIAL_COUNT = 27
# The data.* keys that change neither the validation sentences nor the vocabulary.
_SEARCHABLE_DATA_KEYS = ("data.topic_min_documents", "data.topic_drop_top", "data.glove")
_PATH_KEYS = ("output", "data.path", "data.cache", "data.glove", "data.stopwords")
# The keys that determine the default of objective.judge, the classifier that scores control.
_CLASSIFIER_SELECTING_KEYS = {"model", "recipe", "model.guide", "model.condition"}
# The searchable keys that determine which pretrained models a trial needs.
_MODEL_SELECTING_KEYS = (
    "model",
    "recipe",
    "model.pretrained",
    "model.guide",
    "model.guide_encoder",
    "model.topics",
)


def define_sweep(overrides: Overrides) -> tuple[SweepDirectory, SweepRecord]:
    """Validate `overrides`, and return the sweep's directory and record without writing them.

    The sweep's id excludes tune.trials and tune.seeds, so that raising them extends the sweep.
    """
    user_overrides = dict(overrides)
    space_name, space = pop_search_space(user_overrides)
    tune_config = space.tune
    searched = {key: values for key, values in space.search.items() if key not in user_overrides}
    if not searched:
        raise InputError(
            f"space={space_name} has nothing to search, because the overrides fix all of its "
            f"keys: {', '.join(space.search)}. Remove at least one of these overrides."
        )

    settings = _make_paths_absolute({**flatten_config(space.settings), **user_overrides})
    if "objective.rungs" in settings:
        raise InputError(
            "objective.rungs cannot be set in a sweep. Set tune.rungs and tune.reduction instead."
        )
    settings["objective.rungs"] = tune_config.rung_fractions
    if _CLASSIFIER_SELECTING_KEYS & searched.keys():
        settings.setdefault("objective.judge", "topics")  # all trials need the same classifier
    if "tune.data" in overrides and not specifies_corpus(user_overrides):
        # tune.data on the command line replaces the corpus that the space file sets.
        settings.pop("data", None)
        settings.pop("data.path", None)
    corpus_settings = _expand_corpora(settings, tune_config)

    dimensions = {
        key: _build_dimension(key, values, corpus_settings[0], tune_config)
        for key, values in searched.items()
    }
    trial_count = _resolve_trial_count(tune_config, dimensions)
    base_runs = [define_run(run_settings) for run_settings in corpus_settings]
    corpus_names = [run.record["data"] for run in base_runs]
    for corpus_name in corpus_names:
        if corpus_names.count(corpus_name) > 1:
            raise InputError(
                f"tune.data has two corpora named {corpus_name!r}. Rename one file, or remove it."
            )
    config = base_runs[0].config
    if tune_config.gpus < 1 and (config.ranks or 1) > 1:
        raise InputError(
            f"tune.gpus={tune_config.gpus:g} conflicts with ranks={config.ranks}: only "
            "single-rank trials can share a GPU. Set tune.gpus=1."
        )

    _fetch_searched_models(corpus_settings[0], dimensions)

    # An epoch count is `auto` if that is a choice, and otherwise its value on the first corpus.
    recipe_values = _select_recipe_values(config, dimensions)
    recipe_values |= _select_recipe_values(compose_run(corpus_settings[0]), dimensions)
    run_ids = {run.record["data"]: run.record["id"] for run in base_runs}
    sweep_id = hash_json([dimensions, run_ids, tune_config.search, tune_config.seed])[:12]
    tune_settings = tune_config.model_dump(exclude={"data"}) | {"trials": trial_count}
    record: SweepRecord = {
        "id": sweep_id,
        "name": space_name,
        "tune": cast(TuneSettings, tune_settings),
        "search": dimensions,
        "corpora": dict(zip(corpus_names, corpus_settings, strict=True)),
        "own_values": recipe_values,
        "seed": config.seed,
        "ranks": config.ranks or 1,
        "device": config.device,
        "strategy": config.strategy.name,
    }
    return _locate_sweep_directory(config.output, space_name, sweep_id), record


def _fetch_searched_models(settings: Settings, dimensions: Mapping[str, SearchDimension]) -> None:
    """Store every pretrained model that a trial can need, because trials may have no network."""
    values_by_key = {
        key: dimension.get("choices") or [dimension["high"]]
        for key, dimension in dimensions.items()
        if key in _MODEL_SELECTING_KEYS
    }
    if not values_by_key:
        return
    for values in itertools.product(*values_by_key.values()):
        try:
            config = compose_run(settings | dict(zip(values_by_key, values, strict=True)))
        except InputError:  # the sweep records a trial with this combination as refused
            continue
        store = LanguageModelStore(config.output)
        fetch_language_models(config, store)
        fetch_guide_encoder(config, store)


def _locate_sweep_directory(
    output_directory: Path, space_name: str, sweep_id: str
) -> SweepDirectory:
    """Return the existing directory with `sweep_id`, or else a new one named after the space."""
    parent_directory = output_directory / SweepDirectory.PARENT_NAME
    sanitized_name = re.sub(r"[^\w.-]+", "_", space_name)[:40]
    new_path = parent_directory / f"{sanitized_name}-{sweep_id}"
    return SweepDirectory(min(parent_directory.glob(f"*-{sweep_id}"), default=new_path))


def _make_paths_absolute(settings: Overrides) -> Settings:
    """Add the default `output` and make paths absolute: trials can run in another directory."""
    return {
        key: str(make_absolute(str(value))) if key in _PATH_KEYS and value else value
        for key, value in make_model_paths_absolute({"output": "runs", **settings}).items()
    }


def _expand_corpora(settings: Settings, tune_config: TuneConfig) -> list[Settings]:
    """Return `settings` for each corpus of tune.data, unless they already specify a corpus."""
    if specifies_corpus(settings) or not tune_config.data:
        return [settings]
    return [settings | _build_corpus_override(name.strip()) for name in tune_config.data]


def _build_corpus_override(name_or_path: str) -> Settings:
    if not is_named_corpus(name_or_path) and Path(name_or_path).expanduser().exists():
        return {"data.path": str(make_absolute(name_or_path))}
    return {"data": name_or_path}


def _build_dimension(
    key: str, dimension: Dimension, base_settings: Overrides, tune_config: TuneConfig
) -> SearchDimension:
    """Validate `key` and its choices or bounds, and return the stored form of `dimension`."""
    if key.startswith("data.") and key not in _SEARCHABLE_DATA_KEYS:
        raise InputError(
            f"Invalid search key {key!r}: it changes the text or the classifier that trials are "
            f"compared on. Searchable data keys are {', '.join(_SEARCHABLE_DATA_KEYS)}."
        )
    values = [dimension.low, dimension.high] if isinstance(dimension, SearchRange) else dimension
    configs = [compose_run({**base_settings, key: value}) for value in values]
    if key.startswith("objective.") or not (affects_run_id(key) or key in _SEARCHABLE_DATA_KEYS):
        raise InputError(
            f"Invalid search key {key!r}. Searchable keys are model, recipe, model.*, train.* "
            f"(except log_every and checkpoint_every), {', '.join(_SEARCHABLE_DATA_KEYS)}."
        )
    sweep_phases = {(config.model.family, config.model.sweep_phase_name) for config in configs}
    if tune_config.rungs > 1 and len(sweep_phases) > 1:
        raise InputError(
            f"The values of {key} put the rungs in different training phases, so their trials "
            "are comparable only at the end of training. Set tune.rungs=1."
        )
    is_pretrained = {bool(getattr(config.model, "pretrained", None)) for config in configs}
    if len(is_pretrained) > 1 and configs[0].objective.likelihood:
        raise InputError(
            f"The values of {key} select both pretrained and word-level decoders, whose "
            "perplexities are not comparable. Set objective.likelihood=0 objective.bleu=1."
        )
    if not isinstance(dimension, SearchRange):
        choices = (make_model_paths_absolute({key: value})[key] for value in dimension)
        return {"choices": list(dict.fromkeys(choices))}
    return {
        "low": dimension.low,
        "high": dimension.high,
        "log": dimension.log,
        "points": dimension.points,
        "whole": isinstance(_flatten_run_config(configs[0]).get(key), int),
    }


def _flatten_run_config(config: RunConfig) -> Settings:
    return flatten_config(config.model_dump(mode="json")) | {"model": config.model.name}


def _select_recipe_values(config: RunConfig, dimensions: Mapping[str, SearchDimension]) -> Settings:
    """Return the value in `config` of each searched key, if it lies within the key's dimension."""
    values = _flatten_run_config(config)
    return {
        key: values[key]
        for key, dimension in dimensions.items()
        if key in values and _is_in_dimension(values[key], dimension)
    }


def _is_in_dimension(value: Any, dimension: SearchDimension) -> bool:
    if "choices" in dimension:
        return value in dimension["choices"]
    return isinstance(value, int | float) and dimension["low"] <= value <= dimension["high"]


def _resolve_trial_count(tune_config: TuneConfig, dimensions: Mapping[str, SearchDimension]) -> int:
    if tune_config.search != "grid":
        return tune_config.trials or _DEFAULT_TRIAL_COUNT
    grid_size = math.prod(len(list_grid_values(dimension)) for dimension in dimensions.values())
    if grid_size > MAX_TRIALS:
        raise InputError(
            f"The grid has {grid_size} points, and the limit is {MAX_TRIALS}. "
            "Search fewer values, or set tune.search=optuna."
        )
    return min(grid_size, tune_config.trials or grid_size)
