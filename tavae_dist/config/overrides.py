"""Parsing of `key=value` command-line arguments.

Values remain strings until the schema converts them, so only a list-valued or map-valued setting
gives brackets and braces a meaning. Hydra's override grammar is not used, because it rejects paths
that contain `=`, `,` or spaces, and expands `${...}` in them.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from tavae_dist.errors import InputError
from tavae_dist.files import make_absolute, read_yaml

Overrides = Mapping[str, object]  # values by dotted key, such as "model.topics"


def parse_overrides(arguments: Iterable[str]) -> dict[str, object]:
    """Parse `key=value` arguments into values by dotted key.

    `config=FILE` adds the settings in that YAML file. The other arguments take precedence.
    """
    overrides: dict[str, object] = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not (key and separator and value):
            raise InputError(f"Expected key=value, but got {argument!r}.")
        overrides[key.lstrip("+")] = _parse_value(value)
    if "config" not in overrides:
        return overrides
    file_settings = flatten_config(read_yaml(make_absolute(str(overrides.pop("config")))))
    if specifies_corpus(overrides):
        file_settings.pop("data", None)
        file_settings.pop("data.path", None)
    return file_settings | overrides


def _parse_value(value: str) -> str | None:
    """Remove enclosing quotes, and convert an unquoted `null` to None."""
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1]
    return None if value == "null" else value


def specifies_corpus(overrides: Overrides) -> bool:
    return "data" in overrides or "data.path" in overrides


def flatten_config(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested sections to dotted keys: {"a": {"b": 1}} becomes {"a.b": 1}."""
    settings: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            settings |= flatten_config(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}"] = value
    return settings
