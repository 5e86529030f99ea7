"""Rungs: their steps, and runs that pause at them."""

import json
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL_OBJECTIVE, TINY, TINY_GAN, assert_same_model, load_tensorboard_events
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.backend_context import Context

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.errors import PausedError
from tavae_dist.runner.define import define_run
from tavae_dist.runner.ranks import run_on_ranks
from tavae_dist.runner.rungs import find_rung_step
from tavae_dist.runner.train import train_run
from tavae_dist.training.plan import Phase
from tavae_dist.training.schedules import compute_cyclical_weight, is_at_full_weight

RUNG_SETTINGS = ["objective.rungs=0.2,0.7", SMALL_OBJECTIVE, "data.label=null"]


def train_until_paused(settings, rung):
    run = define_run(parse_overrides(settings))
    with pytest.raises(PausedError):
        run_on_ranks(partial(train_run, pause_rung_index=rung), run)
    return run.directory


@given(st.integers(20, 500), st.integers(1, 5), st.floats(0.05, 0.7), st.floats(0.01, 1))
def test_rung_is_delayed_until_kl_weight_is_one(step_count, cycle_count, ramp_fraction, fraction):
    def can_evaluate_objective_at(completed_step_count):
        return is_at_full_weight(completed_step_count, step_count, cycle_count, ramp_fraction)

    phase = Phase(
        name="train",
        step_count=step_count,
        updates=[],
        batch_size=1,
        validate=dict,
        validate_every=1,
        can_evaluate_objective_at=can_evaluate_objective_at,
    )
    rung_step = find_rung_step(phase, fraction)
    assert rung_step >= fraction * step_count - 1e-6
    assert compute_cyclical_weight(rung_step - 1, step_count, cycle_count, ramp_fraction) == 1
    assert rung_step - fraction * step_count <= step_count / cycle_count * ramp_fraction + 2


def test_paused_run_supports_generate_evaluate_and_exact_resume(tavae, requests_csv):
    settings = [f"data.path={requests_csv}", *TINY, *RUNG_SETTINGS]
    directory = train_until_paused(settings, 0)
    rungs = directory.read_rungs()
    assert [rung["step"] for rung in rungs.values()] == [7]  # the KL weight reaches 1 at step 7
    (row,) = tavae("results")["runs"]
    assert (row["status"], row["step"], row["metrics"]) == ("paused", 7, rungs["0"]["metrics"])
    assert len(tavae("generate", directory.path, "-n", 3)["samples"]) == 3
    paused_result = tavae("evaluate", directory.path)
    assert "paused at step 7" in paused_result["warnings"][0]
    assert directory.read_state().status == "paused"

    train_until_paused(settings, 1)
    resumed = tavae("resume", directory.path)
    uninterrupted = tavae("train", *settings, "output=uninterrupted")
    assert resumed["resumed_from_step"] == 9
    assert paused_result["metrics"]["ppl"] > resumed["metrics"]["ppl"]
    assert_same_model(resumed, uninterrupted, exact=True)
    expected_rungs = json.loads((Path(uninterrupted["run_dir"]) / "rungs.json").read_text())
    assert directory.read_rungs() == expected_rungs
    objective_events = load_tensorboard_events(directory.path).Scalars("valid/objective")
    assert [event.step for event in objective_events] == [7, 9, 12]
    assert tavae("results")["runs"][0]["metrics"] == resumed["metrics"]

    # TensorBoard's HParams table lists the settings and the objective.
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory("runs").Reload()
    context = Context(
        TBContext(data_provider=data_provider.MultiplexerDataProvider(events, "runs"))
    )
    request = RequestContext(), ""
    hparams = context.hparams_metadata(*request), context.hparams_from_data_provider(*request, None)
    experiment = context.experiment_from_metadata(*request, True, *hparams)
    assert {"model.lambda_s", "data", "seed"} <= {info.name for info in experiment.hparam_infos}
    assert "valid/objective" in {info.name.tag for info in experiment.metric_infos}


def test_ctermgan_rungs_follow_shared_pretraining(requests_csv, tmp_path):
    settings = [f"data.path={requests_csv}", *TINY_GAN, *RUNG_SETTINGS, f"output={tmp_path}"]
    directories = [train_until_paused([*settings, f"model.beta={beta}"], 0) for beta in (0.1, 1)]
    assert [directory.read_rungs()["0"]["step"] for directory in directories] == [6 + 6 + 2] * 2
    assert [directory.read_provenance()[0]["from_step"] for directory in directories] == [0, 12]

    pretraining_only = train_until_paused([*settings, "model=ctermgan_mle"], 0)
    assert pretraining_only.read_rungs()["0"]["step"] == 2
    assert len(list(tmp_path.glob("pretraining/*/metrics.jsonl"))) == 1
