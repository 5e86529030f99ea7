"""Run ids, which hash the settings and the corpus that determine the trained weights."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tavae_dist.config.model_names import FINGERPRINT_KEYS, shorten_model_name
from tavae_dist.config.overrides import flatten_config
from tavae_dist.config.schema import ObjectiveConfig, RunConfig
from tavae_dist.files import hash_json

_HASHED_SECTIONS = ("model", "train", "objective", "seed")
_OUTPUT_INTERVAL_KEYS = ("checkpoint_every", "log_every")  # in train.*; no effect on the weights
# In data.*: the keys that locate a corpus. `name` does so too, by selecting a named corpus.
_PATH_KEYS = ("name", "path", "cache", "download")
# The settings that name a file whose content affects the prepared corpus.
_INPUT_FILE_KEYS = ("data.glove", "data.stopwords")


def compute_run_id(
    config: RunConfig, fingerprint: str, ignored_model_fields: Iterable[str] = ()
) -> str:
    """Hash everything that determines the trained weights.

    The `data.*` settings are represented by `fingerprint`, the hash of the prepared corpus, and
    `model.pretrained` by `model.pretrained_fingerprint`.
    """
    sections = set(_HASHED_SECTIONS)
    if not config.model.uses_trainer:
        sections.remove("train")
    settings = config.model_dump(
        mode="json",
        include=sections,
        exclude={
            "train": set(_OUTPUT_INTERVAL_KEYS),
            "model": {"pretrained", *ignored_model_fields},
        },
        exclude_defaults=True,
    )
    return hash_json({**settings, "data": fingerprint})[:12]


def combine_fingerprints(corpus_fingerprint: str, text_fingerprint: str | None) -> str:
    """Return the `fingerprint` argument of the run id and the pretraining id."""
    return corpus_fingerprint + (text_fingerprint or "")


def affects_run_id(key: str) -> bool:
    """Return whether the dotted `key` changes the run id when the corpus and seed are fixed."""
    section, _, field = key.partition(".")
    is_hashed = section in ("recipe", "model", "train", "objective")
    return is_hashed and field not in _OUTPUT_INTERVAL_KEYS


def compute_pretraining_id(config: RunConfig, fingerprint: str) -> str:
    """Return an id that is equal for all runs that can share their pretraining phases."""
    without_objective = config.model_copy(update={"objective": ObjectiveConfig()})
    ignored_fields = ["name", *config.model.fields_excluded_from_pretraining_id]
    return compute_run_id(without_objective, fingerprint, ignored_fields)


def diff_from_recipe(config: RunConfig, recipe: RunConfig) -> dict[str, Any]:
    """Return the settings of `config` that differ from `recipe`, by dotted key."""
    recipe_settings = _flatten_compared_sections(recipe)
    ignored_fields = (*_OUTPUT_INTERVAL_KEYS, *_PATH_KEYS)
    changes = {
        key: value
        for key, value in _flatten_compared_sections(config).items()
        if value != recipe_settings.get(key) and key.split(".")[1] not in ignored_fields
    }
    return abbreviate_changes(changes)


def abbreviate_changes(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Reduce each path to its base name and omit fingerprints. Tables identify runs by these."""
    abbreviated = {}
    for key, value in changes.items():
        if value and key in _INPUT_FILE_KEYS:
            abbreviated[key] = Path(value).name
        elif value and key in FINGERPRINT_KEYS:
            abbreviated[key] = shorten_model_name(value)
        elif key not in FINGERPRINT_KEYS.values():
            abbreviated[key] = value
    return abbreviated


def _flatten_compared_sections(config: RunConfig) -> dict[str, Any]:
    tree = config.model_dump(mode="json", include={"model", "train", "data", "eval"})
    return flatten_config(tree)
