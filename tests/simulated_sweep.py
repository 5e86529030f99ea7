"""Sweeps that use the real planner, and compute each objective from a formula without training."""

import math
import random

from tavae_dist.config.space import TuneConfig
from tavae_dist.storage.sweep_directory import SweepDirectory
from tavae_dist.sweep.planner import AshaPlanner

UNIT_INTERVAL = {"low": 0.0, "high": 1.0, "log": False, "points": 3, "whole": False}


def create_sweep(output_directory, corpora=("a",), space=None, **tune_settings):
    sweep = SweepDirectory(output_directory / "sweeps" / "toy-0123456789ab")
    record = {
        "id": "0123456789ab",
        "name": "toy",
        "tune": TuneConfig(**{"trials": 9, "seeds": 0, **tune_settings}).model_dump(),
        "search": space or {"x": UNIT_INTERVAL, "y": UNIT_INTERVAL},
        "corpora": {name: {"data": name} for name in corpora},
        "own_values": {},
        "seed": 0,
    }
    sweep.write_record(record)
    return sweep


def compute_gaussian_objective(settings, corpus):
    """Return a Gaussian of settings["x"] that peaks at 0.3 on corpus "a", and otherwise at 0.7."""
    optimum = 0.3 if corpus == "a" else 0.7
    return math.exp(-8 * (settings["x"] - optimum) ** 2)


def simulate_sweep(
    sweep, compute_objective=compute_gaussian_objective, slot_count=1, seed=0, crash_probability=0.0
):
    """Execute the planner's tasks in random order until the sweep is complete.

    A run diverges if `compute_objective` returns None. A crash discards the active tasks and
    reloads the planner from disk. Return the planner, and the (trial number, corpus, seed, rung)
    of each completed task.
    """
    rng = random.Random(seed)
    planner = AshaPlanner(sweep)
    active_tasks = []
    completed_tasks = []
    while True:
        while len(active_tasks) < slot_count and (task := planner.get_next_task(active_tasks)):
            active_tasks.append(task)
        if not active_tasks:
            return planner, completed_tasks
        if rng.random() < crash_probability:
            planner = AshaPlanner(sweep)
            active_tasks = []
            continue
        trial, run = active_tasks.pop(rng.randrange(len(active_tasks)))
        rung = len(run.scores)
        completed_tasks.append((trial.number, run.corpus, run.seed, rung))
        objective = compute_objective(trial.settings, run.corpus)
        if objective is None:
            run.fault = "diverged"
            run.error = "Training diverged."
        else:
            progress = {"step": 3**rung, "time": len(completed_tasks), "seconds": 6}
            metrics = {"objective": objective, "ppl": 20 + trial.number, "control": objective / 2}
            run.scores.append(progress | metrics)
        sweep.write_trial(trial)
