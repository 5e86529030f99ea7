"""Parsing of the `[a, b]` and `{key: value}` literals of list-valued and map-valued settings.

The syntax is YAML's flow style, which includes JSON. Scalars remain strings until the schema
converts them, so `1:30:00` and `no` are not read as a number and a boolean.
"""

import os
import re
from typing import Any

import yaml

from tavae_dist.errors import InputError
from tavae_dist.files import make_absolute

# The start of a shell command that begins with the builtin `[` or `[[`.
_SHELL_TEST = re.compile(
    r"""
    \[\[\s
    | \[\s+(!|-[a-zA-Z])\s                          # a unary operator
    | \[\s+("[^"]*"|'[^']*'|[^\s"',])+\s+(==?|!=|-(eq|ne|lt|le|gt|ge|nt|ot|ef))\s  # a binary one
    | \[\s.*\s\]\s*(&&|\|\||;).*[^\]\s]\s*$         # any test that another command follows
    """,
    re.VERBOSE,
)
_LIST_SYNTAX = 'a list, such as ["first item", "second item"]'
_MAP_SYNTAX = 'a map, such as {first: 1, second: "a value"}'


def parse_list(key: str, text: str) -> list[Any] | str:
    """Parse `text`, the value of the setting `key`, if it is a list literal. Otherwise return it.

    A shell test and an existing path are not literals, although they can start with a bracket.
    """
    stripped = text.strip()
    if stripped.startswith("{") and stripped.endswith("}"):
        is_literal = not (re.search(r"[;&\n]\s*}$", stripped) or _is_existing_path(text))
    else:
        is_literal = stripped.startswith("[") and not (
            _SHELL_TEST.match(stripped) or _is_existing_path(text)
        )
    return _parse_literal(key, text, list, _LIST_SYNTAX) if is_literal else text


def parse_map(key: str, text: str) -> dict[str, Any]:
    """Parse `text`, the value of the setting `key`, as a map literal."""
    return _parse_literal(key, text, dict, _MAP_SYNTAX)


def parse_names(key: str, value: object) -> list[str]:
    """Return the names in `value`: a list, a list literal or comma-separated text."""
    items = value if isinstance(value, list) else parse_list(key, str(value))
    if isinstance(items, str):
        items = items.split(",")
    if not items or any(isinstance(item, list | dict) for item in items):
        raise InputError(f"Bad value {key}={value}: expected one or more names, such as [a, b].")
    return ["null" if item is None else str(item).strip() for item in items]


def _is_existing_path(text: str) -> bool:
    """Return whether `text`, or the first of its comma-separated items, is an existing path."""
    return any(os.path.lexists(make_absolute(path)) for path in (text, text.partition(",")[0]))


def _parse_literal(key: str, text: str, expected_type: type, syntax: str) -> Any:
    try:
        node = yaml.compose(text, yaml.BaseLoader)
        value = _convert_node(node) if node and getattr(node, "flow_style", False) else None
    except yaml.MarkedYAMLError as error:
        cause = f" ({error.problem})"
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = f" ({str(error).splitlines()[0]})"
    else:
        if isinstance(value, expected_type):
            return value
        cause = ""
    raise InputError(
        f"Bad value {key}={text}: expected {syntax}{cause}. Put the whole argument in single "
        "quotes, and an item that contains any of ,:[]{}# in double quotes."
    )


def _convert_node(node: yaml.Node) -> Any:
    """Convert `node` to lists, dicts and strings. An unquoted `null` becomes None."""
    if isinstance(node, yaml.SequenceNode):
        return [_convert_node(item) for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        return None if node.value == "null" and not node.style else node.value
    entries = {}
    for key_node, value_node in node.value:
        name = key_node.value
        if not isinstance(name, str):
            raise ValueError("a key must be a string")
        if name in entries:
            raise ValueError(f"the key {name!r} is repeated")
        if value_node.value == "" and not value_node.style:
            raise ValueError(f"the key {name!r} is not followed by a colon, a space and a value")
        entries[name] = _convert_node(value_node)
    return entries
