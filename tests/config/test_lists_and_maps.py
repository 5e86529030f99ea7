"""List-valued and map-valued settings on the command line."""

import json
from pathlib import Path
from typing import get_args, get_origin

import pytest
import yaml
from stored_runs import extract_release_output

from tavae_dist.config.compose import pop_cluster_config, pop_search_space
from tavae_dist.config.overrides import parse_overrides
from tavae_dist.config.schema import (
    ConfigSection,
    LocalClusterConfig,
    RunConfig,
    SlurmClusterConfig,
    StudyConfig,
)
from tavae_dist.config.space import SpaceConfig
from tavae_dist.errors import InputError
from tavae_dist.launch.study import expand_study
from tavae_dist.models.registry import get_config_classes
from tavae_dist.runner.compose import compose_run

FILES = {"a.b.txt": {"path": "x, [y]", "sha256": "0123", "git_blob": None}}
# A valid value of each setting that can be overridden.
EXAMPLES = {
    "data.exclude": ["unsup", "*.feat"],
    "objective.rungs": [0.25, 1.0],
    "data.download": {"url": "https://example.org", "folder": None, "files": FILES},
    "data.download.files": FILES,
    "cluster.setup": ["module load cuda", 'echo "a, b" ${HOME} # [c]'],
    "cluster.sbatch": {"constraint": "a100|h100", "time-min": "1:30:00"},
    "tune.data": ["coco", "a,b.csv"],
}
STUDY = ("submit", "study=ctermgan_all", "only=full", "seeds=1", "--dry-run")


def contains_collection(annotation):
    is_collection = (get_origin(annotation) or annotation) in (list, tuple, set, frozenset, dict)
    return is_collection or any(map(contains_collection, get_args(annotation)))


def list_collection_keys(schema, prefix=""):
    """Yield the dotted key of each list, map and optional section in `schema`."""
    for name, field in schema.model_fields.items():
        if contains_collection(field.annotation):
            yield prefix + name
            continue
        for member in (field.annotation, *get_args(field.annotation)):
            if isinstance(member, type) and issubclass(member, ConfigSection):
                if member is not field.annotation:
                    yield prefix + name
                yield from list_collection_keys(member, f"{prefix}{name}.")


SPACE_KEYS = list(list_collection_keys(SpaceConfig))
OVERRIDABLE_KEYS = [
    *list_collection_keys(RunConfig),
    *(key for cls in get_config_classes().values() for key in list_collection_keys(cls, "model.")),
    *list_collection_keys(SlurmClusterConfig, "cluster."),
    *list_collection_keys(LocalClusterConfig, "cluster."),
    *(key for key in SPACE_KEYS if key.startswith("tune.")),
]


def compose_value(key, *arguments):
    """Return the value of `key` in the config that `arguments` compose."""
    overrides = parse_overrides(arguments)
    if key.startswith("cluster."):
        value = {"cluster": pop_cluster_config(overrides).model_dump(mode="json")}
    elif key.startswith("tune."):
        value = pop_search_space({"space": "tavae", **overrides})[1].model_dump(mode="json")
    else:
        value = compose_run({"data": "mr", **overrides}).model_dump(mode="json")
    for name in key.split("."):
        value = value[name]
    return value


@pytest.mark.parametrize("key", OVERRIDABLE_KEYS)
def test_setting_accepts_json_yaml_and_config_file(key, tmp_path):
    expected = EXAMPLES[key]  # a new list or map needs an entry
    flow_text = yaml.safe_dump(expected, default_flow_style=True, width=999).strip()
    for text in (json.dumps(expected), json.dumps(expected, indent=1), flow_text):
        assert compose_value(key, f"{key}={text}") == expected
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({key: expected}))
    actual = compose_value(key, f"config={tmp_path / 'a.yaml'}")
    if isinstance(expected, list):
        assert actual == expected
    else:  # a file's maps are merged into the stored ones
        assert json.dumps(FILES["a.b.txt"] if "download" in key else expected) in json.dumps(actual)
    assert not compose_value(key, f"{key}=null")


@pytest.mark.parametrize("key", OVERRIDABLE_KEYS)
def test_malformed_value_is_rejected_by_every_command(key, tavae):
    commands = {
        "cluster": [STUDY, ("tune", "space=tavae"), ("doctor",)],
        "tune": [("tune", "space=tavae")],
    }.get(key.partition(".")[0], [("prepare",), ("train",), STUDY, ("tune", "space=tavae")])
    if key == "objective.rungs":  # a sweep sets it
        commands.pop()
    for command in commands:
        assert f"Bad value {key}=[a: expected a" in tavae.run_expecting_error(*command, f"{key}=[a")
    for text in ('["a" "b"]', "[a] b", "[a]]", "[[a]]", "{a:b}", "{a: 1, a: 2}", "{a: [1]}"):
        with pytest.raises(InputError, match=key):
            compose_value(key, f"{key}={text}")


def test_keys_of_study_and_space_files_are_rejected(tavae):
    cases = [(STUDY, key) for key in list_collection_keys(StudyConfig) if key != "data"]
    cases += [(("tune", "space=tavae"), key) for key in SPACE_KEYS if "." not in key]
    assert len(cases) >= 7
    for command, key in cases:
        assert f"{key} cannot be overridden" in tavae.run_expecting_error(*command, f"{key}=[a]")
    assert "train is a section" in tavae.run_expecting_error("train", "train={epochs: 2}")


@pytest.mark.parametrize(
    "line",
    [
        "module load a,b",
        "export A=${B:-[c]}",
        "[ -f env.sh ] && . env.sh",
        "[ -d /scratch ]",
        '[ "$A" = "b c" ] || [ -z "$A" ]',
        "[ $(id -u) -eq 0 ] && echo root",
        "[[ -n $A ]] && echo a",
        "{ echo a; echo b; }",
    ],
)
def test_shell_line_is_one_command(line):
    assert compose_value("cluster.setup", f"cluster.setup={line}") == [line]


def test_plain_strings_keep_brackets_braces_and_commas(tavae):
    for text in ("[a, b]", "{a: b}", "[old] a,b"):
        assert compose_value("data.path", f"data.path={text}") == str(Path(text).absolute())
        arguments = ("model.guide=words", f"model.seed_words={text}")
        assert compose_value("model.seed_words", *arguments) == text
        assert compose_value("cluster.sbatch.comment", f"cluster.sbatch.comment={text}") == text
    Path("[2024] a.csv").touch()
    assert compose_value("tune.data", "tune.data=[2024] a.csv,coco") == ["[2024] a.csv", "coco"]


def test_map_entries_are_set_after_the_map():
    arguments = ("cluster.sbatch.a=1", "cluster.sbatch.b=null", "cluster.sbatch={b: 2, c: 3}")
    assert compose_value("cluster.sbatch", *arguments) == {"a": "1", "c": "3"}


def test_job_script_has_each_setup_line_and_sbatch_option(tavae):
    setup = 'cluster.setup=["module load cuda","conda activate nlp"]'
    sbatch = "cluster.sbatch={constraint: a100, exclusive: true, hold: false}"
    script = tavae(*STUDY, "data=[cr]", setup, sbatch)["script"]
    assert "\nmodule load cuda\nconda activate nlp\n" in script
    assert {"#SBATCH --constraint=a100", "#SBATCH --exclusive"} <= set(script.splitlines())
    assert "--hold" not in script


def test_study_accepts_lists_of_corpora_and_configurations(tavae):
    arguments = ["study=ctermgan_all", "seeds=1", "data=[cr, coco]", "only=[full, relgan]"]
    entries = expand_study(parse_overrides(arguments)).record.entries
    expected = {(data, name) for data in ("cr", "coco") for name in ("full", "relgan")}
    assert {(entry.data, entry.configuration) for entry in entries} == expected


def test_results_filters_accept_lists(tavae, tmp_path):
    extract_release_output(tmp_path)
    assert {run["model"] for run in tavae("results", "model=[lda, tavae]")["runs"]} == {
        "lda",
        "tavae",
    }
    sweep_runs = tavae("results", "sweep=space")["runs"]
    config = json.loads(Path(sweep_runs[0]["run_dir"], "run.json").read_text())["config"]
    assert tavae("results", f"objective.rungs={config['objective']['rungs']}")["runs"] == sweep_runs
