"""Validation of a config tree with overrides applied. Errors name each invalid key."""

import difflib
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tavae_dist.config.assignment import assign_override
from tavae_dist.config.decoder import DecoderConfig
from tavae_dist.config.overrides import Overrides, flatten_config
from tavae_dist.config.schema import ConfigSection, ModelConfigClasses, RunConfig
from tavae_dist.errors import InputError


def apply_overrides(config: RunConfig, overrides: Overrides) -> RunConfig:
    """Return a validated copy of `config` with `overrides`. `strategy` means `strategy.name`."""
    field_overrides = {
        "strategy.name" if key == "strategy" else key: value for key, value in overrides.items()
    }
    config_classes = {config.model.family: type(config.model)}
    return validate_run_config(config.model_dump(mode="json"), field_overrides, config_classes)


def validate_run_config(
    tree: dict[str, Any], overrides: Overrides, config_classes: ModelConfigClasses
) -> RunConfig:
    config = validate_section(RunConfig, tree, overrides, context=config_classes)
    _check_strategy(config, overrides)
    return config


def _check_strategy(config: RunConfig, overrides: Overrides) -> None:
    if "strategy.zero" in overrides and config.strategy.name != "deepspeed":
        raise InputError(
            f"strategy.zero needs strategy=deepspeed, but strategy={config.strategy.name}."
        )
    if isinstance(config.model, DecoderConfig) and config.model.pretrained:
        return
    if config.strategy.shards_weights:
        raise InputError(
            "strategy.zero=3 shards the blocks of a pretrained decoder, but this model has none. "
            "Set strategy.zero to 0, 1 or 2, or use recipe=pretrained."
        )
    if config.strategy.gradient_checkpointing:
        raise InputError(
            "strategy.gradient_checkpointing recomputes the blocks of a pretrained decoder, but "
            "this model has none. Set it to false, or use recipe=pretrained."
        )


def validate_section[Section: ConfigSection](
    schema: type[Section],
    tree: dict[str, Any],
    overrides: Overrides,
    prefix: str = "",
    context: object = None,
) -> Section:
    """Apply `overrides` to `tree` in place, and validate the result against `schema`.

    `prefix`, such as "cluster.", starts the keys in `overrides` and in error messages, but not
    those in `tree`. `context` is passed to the pydantic validators.
    """
    known_keys = [prefix + key for key in flatten_config(tree)]
    # A map is assigned before its entries, so that it does not replace them.
    for key in sorted(overrides, key=lambda key: key.count(".")):
        if not assign_override(schema, tree, key, overrides[key], prefix, context):
            raise InputError(_describe_unknown_key(key, known_keys))
    try:
        return schema.model_validate(tree, context=context)
    except ValidationError as error:
        messages = []
        for details in error.errors():
            key = prefix + _format_error_location(details["loc"], tree)
            messages.append(_describe_validation_error(details, key, known_keys))
        raise InputError("\n".join(messages)) from None


def _describe_validation_error(details: ErrorDetails, key: str, known_keys: list[str]) -> str:
    if details["type"] == "extra_forbidden":
        return _describe_unknown_key(key, known_keys)
    if details["type"] == "missing":
        return f"The setting {key} is missing."
    is_section = isinstance(details["input"], dict) and details["type"] != "string_type"
    setting = key if is_section else f"{key}={details['input']}"
    # Pydantic adds this prefix to the message of a ValueError that a validator raises.
    reason = details["msg"].removeprefix("Value error, ").removesuffix(".")
    return f"Bad value {setting}: {reason}."


def _describe_unknown_key(key: str, known_keys: list[str]) -> str:
    other_keys = [known_key for known_key in known_keys if known_key != key]
    suggestions = difflib.get_close_matches(key, other_keys, n=1)
    if not suggestions:  # the section may have been omitted, as in epochs=3
        suggestions = [known_key for known_key in other_keys if known_key.endswith(f".{key}")]
    hint = f" Did you mean {suggestions[0]}?" if suggestions else ""
    return f"Unknown setting {key}.{hint}"


def _format_error_location(location: tuple[int | str, ...], tree: Any) -> str:
    """Convert a pydantic error `location` to a dotted key, omitting the names of union members."""
    components = []
    for index, component in enumerate(location):
        if isinstance(tree, dict) and (component in tree or index == len(location) - 1):
            components.append(str(component))
            tree = tree.get(component)
    return ".".join(components)
