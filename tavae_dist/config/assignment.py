"""Assignment of an override in a config tree. The setting's type determines how text is parsed."""

from collections.abc import Mapping, Sequence, Set
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from tavae_dist.config.literals import parse_list, parse_map
from tavae_dist.config.schema import ConfigSection, ModelConfig
from tavae_dist.errors import InputError


def assign_override(
    schema: type[ConfigSection],
    tree: dict[str, Any],
    key: str,
    value: object,
    prefix: str = "",
    context: object = None,
) -> bool:
    """Set the dotted `key` in `tree`. Return False if `schema` has no section for it.

    `prefix` and `context` are those of `validate_section`.
    """
    components = key.removeprefix(prefix).split(".")
    section, section_type = tree, schema
    while True:
        if section_type is ModelConfig and isinstance(context, Mapping):
            section_type = context.get(str(section.get("family")), section_type)
        name, annotation, components = _resolve_child(section_type, components)
        if not components:
            break
        child_type = _find_map_type(annotation)
        if child_type is None:
            return False
        child = section.get(name) or {}
        if not isinstance(child, dict):
            return False
        # Copied, because the child can be another override's value, which the caller reuses.
        section[name] = dict(child)
        section, section_type = section[name], child_type
    if value is None and not _is_section(section_type):
        section.pop(name, None)
    else:
        section[name] = _parse_value(key, value, annotation)
    return True


def _resolve_child(parent_type: Any, components: list[str]) -> tuple[str, Any, list[str]]:
    """Return the name and type of the child that `components` start with, and the remainder.

    A key of a map can contain dots, as the file name in `data.download.files.train.txt.path` does.
    """
    if _is_section(parent_type):
        field = parent_type.model_fields.get(components[0])
        return components[0], field.annotation if field else Any, components[1:]
    annotation = get_args(parent_type)[1]
    entry_type = _find_map_type(annotation)
    name_length = len(components)
    if _is_section(entry_type):
        name_length -= name_length > 1 and components[-1] in entry_type.model_fields
    elif entry_type:
        name_length = 1
    return ".".join(components[:name_length]), annotation, components[name_length:]


def _parse_value(key: str, value: object, annotation: Any) -> object:
    """Parse `value` if it is text for a list or a map. None empties one that cannot be None."""
    map_type, members = _find_map_type(annotation), _list_union_members(annotation)
    is_list = any(_is_generic(member, (Sequence, Set)) for member in members)
    if not (is_list or map_type):
        return value
    is_optional = NoneType in members
    if _is_section(map_type) and not is_optional and not isinstance(value, dict | ConfigSection):
        raise InputError(
            f"Bad value {key}={value}: {key} is a section. Set each of its keys separately, "
            f"as in {key}.{next(iter(map_type.model_fields))}=VALUE."
        )
    if value is None and not is_optional:
        return [] if is_list else {}
    if not isinstance(value, str):
        return value
    return parse_list(key, value) if is_list else parse_map(key, value)


def _list_union_members(annotation: Any) -> list[Any]:
    """Return the types that `annotation` allows, without `Annotated` wrappers."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _list_union_members(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [member for option in get_args(annotation) for member in _list_union_members(option)]
    return [annotation]


def _find_map_type(annotation: Any) -> Any:
    """Return the section class or `dict[...]` type that `annotation` allows, or None."""
    members = _list_union_members(annotation)
    return next((item for item in members if _is_section(item) or _is_generic(item, Mapping)), None)


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, ConfigSection)


def _is_generic(annotation: Any, base_classes: type | tuple[type, ...]) -> bool:
    origin = get_origin(annotation)
    return isinstance(origin, type) and issubclass(origin, base_classes)
