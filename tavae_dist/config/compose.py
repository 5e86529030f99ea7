"""Composition of run, study, search-space and cluster configs from YAML files and overrides."""

import copy
import tempfile
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tavae_dist.config.directories import find_yaml_files
from tavae_dist.config.overrides import Overrides
from tavae_dist.config.schema import LocalClusterConfig, SlurmClusterConfig, StudyConfig
from tavae_dist.config.space import SpaceConfig, TuneConfig
from tavae_dist.config.validation import validate_section
from tavae_dist.errors import InputError
from tavae_dist.files import make_absolute, read_yaml

# Hydra config groups. Each is a subdirectory of configs/ with one YAML file per option.
CONFIG_GROUPS = ("model", "data", "strategy", "recipe")


def merge_config_groups(overrides: Overrides, families: Collection[str]) -> dict[str, Any]:
    """Merge the YAML files of the group options that `overrides` select, such as `model=lda`.

    All other overrides are ignored. `families` lists the valid values of `model.family`.
    """
    config_files = find_yaml_files("configs")
    choices = _read_default_choices(config_files["config"])
    if "data.path" in overrides:
        choices["data"] = "custom"
    choices |= {group: str(overrides[group]) for group in CONFIG_GROUPS if group in overrides}

    model_path = _get_option_path(_list_options(config_files, "model"), "model", choices["model"])
    model_tree = read_yaml(model_path)
    family = _validate_family(model_tree, model_path, families)

    # Each family has its own recipes, in configs/recipe/<family>/.
    directories = {group: group for group in CONFIG_GROUPS} | {"recipe": f"recipe/{family}"}
    if overrides.get("recipe", "default") == "default":
        choices["recipe"] = "tuned" if f"recipe/{family}/tuned" in config_files else "paper"
    for group in CONFIG_GROUPS:  # reject an unknown option before Hydra does, with a clearer error
        _get_option_path(_list_options(config_files, directories[group]), group, choices[group])
    hydra_choices = choices | {"recipe": f"{family}/{choices['recipe']}"}
    hydra_overrides = tuple(f"{group}='{hydra_choices[group]}'" for group in CONFIG_GROUPS)

    file_contents = tuple((name, path.read_bytes()) for name, path in config_files.items())
    tree = copy.deepcopy(_compose_with_hydra(file_contents, hydra_overrides))
    tree["recipe"] = choices["recipe"]
    if "defaults" in model_tree:
        # The model extends another model's file. Its own keys take precedence over the recipe.
        tree["model"] |= {key: value for key, value in model_tree.items() if key != "defaults"}
    return tree


def list_recipes(family: str) -> list[str]:
    return list(_list_options(find_yaml_files("configs"), f"recipe/{family}"))


def is_named_corpus(name: str) -> bool:
    """Return whether configs/data/<name>.yaml exists, so that `data=<name>` is valid."""
    return f"data/{name}" in find_yaml_files("configs")


def compose_study(name: str, overrides: Overrides) -> StudyConfig:
    study_files = _list_options(find_yaml_files("configs"), "study")
    tree = read_yaml(_get_option_path(study_files, "study", name))
    return validate_section(StudyConfig, tree, overrides)


def pop_search_space(overrides: dict[str, object]) -> tuple[str, SpaceConfig]:
    """Remove `space` and `tune.*` from `overrides`, and return the space's name and config.

    The value of `space` is the name of a file in tune/, or the path of a YAML file.
    """
    if "space" not in overrides:
        raise InputError("The setting space is missing. Example: `tavae tune space=tavae`.")
    name = str(overrides.pop("space"))
    reject_file_only_keys(overrides, ("settings", "search"), f"the file of space={name}")
    if "tune" in overrides:
        raise InputError(
            f"Bad value tune={overrides['tune']}: tune is a section. Set each of its keys "
            "separately, as in tune.trials=VALUE."
        )
    if name.lower().endswith((".yaml", ".yml")):
        path = make_absolute(name)
    else:
        path = _get_option_path(find_yaml_files("tune"), "space", name)
    tree = read_yaml(path)
    tune_section = tree.get("tune") or {}
    if isinstance(tune_section, dict):  # the schema rejects any other type
        tree["tune"] = TuneConfig().model_dump() | tune_section
    tune_overrides = _pop_prefixed_keys(overrides, "tune.")
    return path.stem, validate_section(SpaceConfig, tree, tune_overrides)


def pop_cluster_config(overrides: dict[str, object]) -> LocalClusterConfig | SlurmClusterConfig:
    """Remove `cluster` and `cluster.*` from `overrides`, and return the config they describe."""
    cluster_overrides = _pop_prefixed_keys(overrides, "cluster.")
    name = str(overrides.pop("cluster", "slurm"))
    tree = read_yaml(_get_option_path(find_yaml_files("cluster"), "cluster", name))
    if tree.get("kind") == "local":
        return validate_section(LocalClusterConfig, tree, cluster_overrides, "cluster.")
    return validate_section(SlurmClusterConfig, tree, cluster_overrides, "cluster.")


def reject_file_only_keys(overrides: Overrides, names: Collection[str], source: str) -> None:
    """Raise `InputError` if `overrides` set any of `names`, which only the file `source` can."""
    for key in overrides:
        if (name := key.partition(".")[0]) in names:
            raise InputError(f"{key} cannot be overridden. Set `{name}` in {source}.")


def _pop_prefixed_keys(overrides: dict[str, object], prefix: str) -> dict[str, object]:
    return {key: overrides.pop(key) for key in list(overrides) if key.startswith(prefix)}


def _validate_family(model_tree: dict[str, Any], path: Path, families: Collection[str]) -> str:
    """Return the `family` of the model YAML file at `path`, which must be one of `families`."""
    family = model_tree.get("family")
    if isinstance(family, str) and family in families:
        return family
    problem = "does not set `family`" if family is None else f"has the unknown family {family!r}"
    raise InputError(f"{path} {problem}. Set `family` to one of: {', '.join(families)}.")


def _read_default_choices(path: Path) -> dict[str, str]:
    """Return the default option of each group, from the Hydra defaults list in `path`."""
    entries = [entry for entry in read_yaml(path)["defaults"] if isinstance(entry, dict)]
    return {group: Path(option).name for entry in entries for group, option in entry.items()}


def _list_options(config_files: dict[str, Path], directory: str) -> dict[str, Path]:
    """Return the `config_files` that are directly in `directory`, keyed by file stem."""
    return {
        path.stem: path
        for name, path in config_files.items()
        if name.rpartition("/")[0] == directory
    }


def _get_option_path(options: dict[str, Path], group: str, name: str) -> Path:
    if name not in options:
        hint = " For your own files, use data.path=FILE_OR_DIRECTORY." if group == "data" else ""
        raise InputError(f"Unknown {group}={name}. Choose from: {', '.join(options)}.{hint}")
    return options[name]


@cache
def _compose_with_hydra(
    file_contents: tuple[tuple[str, bytes], ...], hydra_overrides: tuple[str, ...]
) -> Any:
    """Compose config.yaml from `file_contents`, which are pairs of a config name and its YAML.

    Hydra reads a single directory, so the bundled files and the user's are written to a temporary
    one. The result is cached, and the caller must not modify it.
    """
    with tempfile.TemporaryDirectory(prefix="tavae-") as directory:
        for name, content in file_contents:
            path = Path(directory, f"{name}.yaml")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        try:
            with initialize_config_dir(directory, version_base="1.3"):
                config = compose("config", list(hydra_overrides))
                return OmegaConf.to_container(config, resolve=True)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
            message = str(error).replace(directory, "configs")
            raise InputError(f"Cannot read the files in configs/: {message}") from None
