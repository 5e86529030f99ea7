"""Validation of search spaces, sweep ids, and the resources of a node."""

import os

import pytest
import yaml
from support import TINY

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.errors import InputError
from tavae_dist.sweep.define import define_sweep
from tavae_dist.sweep.ray_cluster.resources import NodeResources


@pytest.fixture
def define_test_sweep(tmp_path, requests_csv):
    def define_from_space(space, *overrides):
        """Define a sweep from `space`: the text of a space file, or its `search` mapping."""
        path = tmp_path / "my space.yaml"
        path.write_text(space if isinstance(space, str) else yaml.safe_dump({"search": space}))
        common = [f"space={path}", f"data.path={requests_csv}", f"output={tmp_path}", *TINY[:2]]
        return define_sweep(parse_overrides([*common, *overrides]))

    return define_from_space


def test_model_train_and_topic_data_keys_are_searchable(define_test_sweep):
    space_text = """search:
      train.learning_rate: {low: 1e-4, high: 1e-2, log: true}
      model.hidden_size: {low: 8, high: 64}
      model.guide: [none, clusters]
      model.softmax_words: [null, 100]
      data.topic_drop_top: [0, 0.01]
    """
    _, record = define_test_sweep(space_text)
    is_integer = [dimension.get("whole") for dimension in record["search"].values()]
    assert is_integer == [False, True, None, None, None]
    assert record["own_values"] == {
        "train.learning_rate": 3e-3,
        "model.hidden_size": 64,
        "model.guide": "none",
        "model.softmax_words": None,
    }
    assert record["corpora"]["requests"]["objective.judge"] == "topics"


@pytest.mark.parametrize(
    ("space", "overrides", "message"),
    [
        ({"model.lamda_s": [1]}, [], "Did you mean model.lambda_s"),
        ({"model.dropout": {"low": 0, "high": 2}}, [], "Bad value model.dropout=2"),
        ({"model.flow_depth": {"low": 0.5, "high": 2}}, [], "Bad value model.flow_depth"),
        ({"model.lambda_s": {"low": 0, "high": 2, "log": True}}, [], "above 0"),
        ({"model.lambda_s": {"low": "a", "high": 2}}, [], "search.model.lambda_s.low"),
        ({"model.lambda_s": 3}, [], "search.model.lambda_s"),
        ({"model.lambda_s": [1]}, ["model.lambda_s=2"], "fix all of its keys: model.lambda_s"),
        ({"model.lambda_s": [1]}, ["tune.trails=2"], "Did you mean tune.trials"),
        ({"model.lambda_s": [1]}, ["objective.rungs=1"], "objective.rungs cannot be set"),
        ({"model.lambda_s": [1]}, ["objective.control=0"], "objective.control"),
        ({"model.lambda_s": [1]}, ["objective.likelihood=0"], "does not measure fluency"),
        ({"model.lambda_s": [1]}, ["ranks=2", "tune.gpus=0.5"], "share a GPU"),
        ({"data.max_words": [10, 1000]}, [], "changes the text"),
        ({"objective.sentences": [20, 30]}, [], "'objective.sentences'. Searchable keys are"),
        ({"seed": [0, 1]}, [], "'seed'. Searchable keys are"),
        ({"model.rounds": [0, 5]}, ["model=ctermgan"], "different training phases"),
        ({"model.passes": [1, 2]}, ["model=lda"], "model=lda generates no sentences"),
        (
            {f"model.lambda_{suffix}": {"low": 0, "high": 1, "points": 30} for suffix in "std"},
            ["tune.search=grid"],
            "27000 points",
        ),
        ("search: [", [], "not valid YAML"),
        ("tune: 3\nsearch: {seed: [1]}", [], "tune"),
    ],
)
def test_invalid_space_is_rejected(space, overrides, message, define_test_sweep):
    with pytest.raises(InputError, match=message):
        define_test_sweep(space, *overrides)


def test_sweep_id_depends_on_settings_but_not_on_counts_or_resources(define_test_sweep):
    def get_sweep_path(*overrides):
        space = {"model.lambda_s": [1, 2], "model.lambda_t": [1, 2]}
        sweep, _ = define_test_sweep(space, *overrides)
        return sweep.path

    ignored_overrides = ["tune.trials=99", "tune.seeds=1", "tune.parallel=2", "ranks=2"]
    assert get_sweep_path() == get_sweep_path(*ignored_overrides)
    id_overrides = ["tune.seed=1", "seed=1", "tune.rungs=2", "model.lambda_t=1", "objective.bleu=1"]
    assert len({get_sweep_path(), *map(get_sweep_path, id_overrides)}) == 1 + len(id_overrides)


def test_bundled_spaces_contain_the_recipe_values(tmp_path, requests_csv):
    for space in ("tavae", "ctermgan"):
        _, record = define_sweep({"space": space, "data.path": requests_csv, "output": tmp_path})
        assert record["own_values"].keys() == record["search"].keys()


def test_command_line_overrides_take_precedence_over_a_config_file(tmp_path):
    path = tmp_path / "best.yaml"
    path.write_text("data.path: a.csv\nmodel: {topics: 3}\nseed: 1")
    overrides = parse_overrides(["seed=2", f"config={path}", "data=cr"])
    assert overrides == {"model.topics": 3, "seed": "2", "data": "cr"}


@pytest.mark.parametrize(
    ("environment", "world_size", "tune_overrides", "expected"),
    [
        ({}, 1, {}, (6, 1, 0)),
        ({}, 2, {}, (3, 1, 0)),
        ({}, 1, {"parallel": 2}, (2, 3, 0)),
        ({"OMP_NUM_THREADS": "2"}, 1, {}, (3, 2, 0)),
        ({"CUDA_VISIBLE_DEVICES": "2,5"}, 1, {}, (2, 3, 1)),
        ({"CUDA_VISIBLE_DEVICES": "2,5"}, 1, {"gpus": 0.4}, (4, 1, 0.4)),
        ({"CUDA_VISIBLE_DEVICES": "2,5,6"}, 2, {}, (1, 3, 2)),
    ],
)
def test_node_resources_stay_within_the_slurm_allocation(
    environment, world_size, tune_overrides, expected, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(
        os, "environ", {"SLURM_JOB_ID": "1", "SLURM_CPUS_ON_NODE": "6"} | environment
    )
    tune_settings = {"parallel": None, "gpus": 1} | tune_overrides
    resources = NodeResources.detect({"ranks": world_size, "device": "auto", "tune": tune_settings})
    assert (resources.slot_count, resources.threads_per_rank, resources.gpus_per_run) == expected
    with pytest.raises(InputError, match="needs 4 GPUs"):
        NodeResources.detect({"ranks": 4, "device": "cuda", "tune": {"parallel": 1, "gpus": 1}})
