"""The report section of a sweep, and the statistics behind its plots."""

import random

from hypothesis import given
from hypothesis import strategies as st
from lxml import html
from simulated_sweep import UNIT_INTERVAL, compute_gaussian_objective, create_sweep, simulate_sweep

from tavae_dist.report.sweep_figures import compute_importances, compute_pareto_front
from tavae_dist.sweep.result import write_sweep_result


def test_sweep_section_has_tables_and_plots(tavae, tmp_path):
    def compute_objective_or_diverge(settings, corpus):
        return None if settings["x"] > 0.8 else compute_gaussian_objective(settings, corpus)

    space = {"x": UNIT_INTERVAL | {"low": 0.01, "log": True}, "y": {"choices": ["<b>$", None]}}
    sweep = create_sweep(tmp_path / "runs", ("a", "b"), space, trials=14)
    assert tavae("report")["sweeps"] == 1  # the sweep has no trials yet
    planner, _ = simulate_sweep(sweep, compute_objective_or_diverge)
    write_sweep_result(planner)
    page = html.parse(tavae("report")["files"]["html"])
    assert page.xpath("//h3/text()") == [
        "Best settings",
        "Best objective over time",
        "Importance of each setting",
        "Objective against each setting on a",
        "Objective against each setting on b",
        "Control against perplexity",
        "Trials",
    ]
    best_table, trial_table = page.xpath("//tbody")
    best_numbers = [str(trial.number) for _, trial in planner.find_best_trials()]
    assert [row.xpath("td")[0].text_content().strip() for row in best_table] == best_numbers
    trial_numbers = trial_table.xpath("tr/th/text()")
    assert sorted(map(int, trial_numbers)) == list(range(14))
    assert trial_numbers[0] == best_numbers[-1]  # the best trial on all corpora together
    assert "<b>$" in trial_table.text_content()


def test_importance_is_highest_for_setting_that_determines_objective():
    rng = random.Random(0)
    trial_settings = [
        {"x": rng.random(), "y": rng.random(), "z": rng.choice("ab")} for _ in range(40)
    ]
    objectives_from_x = [compute_gaussian_objective(settings, "a") for settings in trial_settings]
    assert compute_importances(trial_settings, objectives_from_x)["x"] > 0.9
    objectives_from_z = [(settings["z"] == "a") + rng.random() / 9 for settings in trial_settings]
    assert compute_importances(trial_settings, objectives_from_z)["z"] > 0.7


@given(st.sets(st.tuples(st.integers(0, 9), st.integers(0, 9))))
def test_pareto_front_is_set_of_non_dominated_points(points):
    def is_dominated(point):
        return any(ppl <= point[0] and control >= point[1] for ppl, control in points - {point})

    expected = sorted(point for point in points if not is_dominated(point))
    assert compute_pareto_front(list(points)) == expected
