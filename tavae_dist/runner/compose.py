"""The composition of a run's config from overrides, validated against its model family."""

from tavae_dist.config.compose import CONFIG_GROUPS, list_recipes, merge_config_groups
from tavae_dist.config.model_names import FINGERPRINT_KEYS, make_model_paths_absolute
from tavae_dist.config.overrides import Overrides, flatten_config
from tavae_dist.config.schema import RunConfig
from tavae_dist.config.validation import apply_overrides, validate_run_config
from tavae_dist.errors import InputError
from tavae_dist.models.registry import get_config_classes


def compose_run(overrides: Overrides) -> RunConfig:
    config_classes = get_config_classes()
    tree = merge_config_groups(overrides, families=config_classes.keys())
    values = {key: value for key, value in overrides.items() if key not in CONFIG_GROUPS}
    config = validate_run_config(tree, values, config_classes)
    settings = flatten_config(config.model_dump(include={"model", "eval"}))
    for name_key, fingerprint_key in FINGERPRINT_KEYS.items():
        if settings.get(fingerprint_key) is not None:
            raise InputError(
                f"{fingerprint_key} cannot be set: it is computed from the files of {name_key}."
            )
    model_names = {key: settings[key] for key in FINGERPRINT_KEYS if settings.get(key)}
    return (
        apply_overrides(config, make_model_paths_absolute(model_names)) if model_names else config
    )


def compose_recipe(overrides: Overrides) -> RunConfig:
    """Compose the config groups that `overrides` select, ignoring all other overrides."""
    group_keys = (*CONFIG_GROUPS, "data.path")
    return compose_run({key: value for key, value in overrides.items() if key in group_keys})


def filter_applicable_overrides(overrides: Overrides, model_name: object) -> dict[str, object]:
    """Drop the `recipe` and `model.*` overrides that the family of `model_name` does not have."""
    model_config = compose_run({"model": model_name}).model
    recipes = list_recipes(model_config.family)
    fields = type(model_config).model_fields
    return {
        key: value
        for key, value in overrides.items()
        if (key != "recipe" or value in (*recipes, "default"))
        and (not key.startswith("model.") or key.removeprefix("model.") in fields)
    }
