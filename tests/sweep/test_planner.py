"""The ASHA planner and the samplers, in simulated sweeps."""

import itertools
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import hypothesis
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated_sweep import UNIT_INTERVAL, compute_gaussian_objective, create_sweep, simulate_sweep

from tavae_dist.errors import TavaeError
from tavae_dist.sweep.grid import list_grid_values, round_sampled_value
from tavae_dist.sweep.result import write_sweep_result


def compute_mean_objective(trial, corpora):
    return statistics.geometric_mean(
        compute_gaussian_objective(trial.settings, corpus) for corpus in corpora
    )


def list_trials_at_rung(completed_tasks, rung):
    return [number for number, _, _, task_rung in completed_tasks if task_rung == rung]


@hypothesis.settings(max_examples=25)
@given(
    trial_count=st.integers(1, 12),
    rung_count=st.integers(1, 3),
    corpora=st.sampled_from([["a"], ["a", "b"]]),
    slot_count=st.integers(1, 4),
    seed=st.integers(0, 99),
)
def test_best_trial_is_found_and_crashes_neither_lose_nor_repeat_tasks(
    trial_count, rung_count, corpora, slot_count, seed
):
    with tempfile.TemporaryDirectory() as output_directory:
        sweep = create_sweep(
            Path(output_directory),
            corpora,
            trials=trial_count,
            rungs=rung_count,
            search="random",
            seed=seed,
            seeds=2,
        )
        planner, completed_tasks = simulate_sweep(
            sweep, slot_count=slot_count, seed=seed, crash_probability=0.15
        )
        _, tasks_after_restart = simulate_sweep(sweep)
        assert tasks_after_restart == []
    assert len(completed_tasks) == len(set(completed_tasks))
    first_rung_tasks = {
        (number, corpus, None, 0) for number in range(trial_count) for corpus in corpora
    }
    assert first_rung_tasks <= set(completed_tasks)
    assert len(planner.find_best_trials()) == (1 if len(corpora) == 1 else 3)
    for ranking_group, best_trial in planner.find_best_trials():
        objectives = [compute_mean_objective(trial, ranking_group) for trial in planner.trials]
        assert compute_mean_objective(best_trial, ranking_group) == max(objectives)
        retraining_tasks = {
            (best_trial.number, corpus, new_seed, 0)
            for corpus in ranking_group
            for new_seed in (1, 2)
        }
        assert retraining_tasks <= set(completed_tasks)


def test_one_third_of_trials_is_promoted_at_each_rung(tmp_path):
    decreasing_values = itertools.count(1000, -1)
    objective_by_settings = {}

    def compute_decreasing_objective(settings, _corpus):
        return objective_by_settings.setdefault(str(settings), next(decreasing_values))

    sweep = create_sweep(tmp_path, trials=27)
    _, completed_tasks = simulate_sweep(sweep, compute_decreasing_objective)
    assert Counter(rung for *_, rung in completed_tasks) == {0: 27, 1: 9, 2: 3}
    assert list_trials_at_rung(completed_tasks, 2) == [0, 1, 2]


def test_higher_trial_count_extends_a_sweep(tmp_path):
    original_planner, _ = simulate_sweep(create_sweep(tmp_path, trials=4))
    extended_planner, completed_tasks = simulate_sweep(create_sweep(tmp_path, trials=7))
    original_settings = [trial.settings for trial in original_planner.trials]
    assert [trial.settings for trial in extended_planner.trials[:4]] == original_settings
    assert list_trials_at_rung(completed_tasks, 0) == [4, 5, 6]


def test_optuna_outperforms_random_search_when_some_settings_diverge(tmp_path):
    def compute_objective_or_diverge(settings, corpus):
        return None if settings["y"] > 0.5 else compute_gaussian_objective(settings, corpus)

    second_half_means = {}
    for search in ("optuna", "random"):
        sweep = create_sweep(tmp_path / search, trials=40, search=search)
        planner, _ = simulate_sweep(sweep, compute_objective_or_diverge)
        _, best_trial = planner.find_best_trials()[0]
        assert best_trial.settings["y"] <= 0.5
        second_half_means[search] = statistics.mean(
            compute_objective_or_diverge(trial.settings, "a") or 0 for trial in planner.trials[20:]
        )
    assert second_half_means["optuna"] > 1.5 * second_half_means["random"]


def test_failed_runs_are_retried_and_diverged_runs_are_not(tmp_path):
    sweep = create_sweep(tmp_path, trials=2, rungs=1)
    planner, _ = simulate_sweep(sweep, lambda *_: None)
    with pytest.raises(TavaeError, match=r"No trial reached the end.*diverged"):
        write_sweep_result(planner)
    planner.trials[1].runs[0].fault = "failed"
    sweep.write_trial(planner.trials[1])
    _, completed_tasks = simulate_sweep(sweep)
    assert completed_tasks == [(1, "a", None, 0)]


@pytest.mark.parametrize("search", ["grid", "random", "optuna"])
def test_each_point_of_a_small_space_is_tried_exactly_once(search, tmp_path):
    space = {"x": {"choices": [0.1, 0.3, 1]}, "y": UNIT_INTERVAL | {"whole": True}}
    planner, _ = simulate_sweep(create_sweep(tmp_path, space=space, trials=50, search=search))
    points = sorted(tuple(trial.settings.values()) for trial in planner.trials)
    assert points == list(itertools.product([0.1, 0.3, 1], [0, 1]))


def test_logarithmic_grid_is_geometrically_spaced():
    dimension = UNIT_INTERVAL | {"low": 1e-3, "high": 1, "log": True, "points": 4}
    assert list_grid_values(dimension) == [0.001, 0.01, 0.1, 1]


@given(st.floats(1e-6, 1e6), st.floats(1e-6, 1e3), st.floats(0, 1))
def test_rounded_value_is_in_range_and_close_to_the_sample(low, relative_width, fraction):
    high = low * (1 + relative_width)
    value = low + fraction * (high - low)
    rounded_value = round_sampled_value(value, UNIT_INTERVAL | {"low": low, "high": high})
    assert low <= rounded_value <= high
    assert abs(rounded_value - value) <= 0.02 * (high - low)
