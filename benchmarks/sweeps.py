"""Seconds that a trial of `tavae tune` takes beyond its steps, validations and evaluations."""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import (
    MINIMAL_EVALUATION,
    BenchmarkInputs,
    TableRows,
    estimate_first_step_time,
    run_tavae,
)
from tavae_dist.files import read_json_lines
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.storage.sweep_directory import SweepDirectory, TrialRun

# The default recipe, reduced until a trial trains in 30 seconds on an older CPU core.
SWEEP_OVERRIDES = [
    *("space=tavae", "data=clinc150", "data.label=null", "device=cpu"),
    *("model.embedding_size=64", "model.hidden_size=64", "model.encoder_size=32"),
    *("model.topic_hidden_size=64", "train.epochs=2", "train.learning_rate=0.01"),
    *("train.validate_every=1000", "train.validation_logits=20000000"),
    *MINIMAL_EVALUATION,
    *("tune.seeds=0", "tune.parallel=1"),
]
SHORT_TRIAL_OVERRIDES = [
    *("tune.trials=12", "train.max_steps=45", "train.log_every=1"),
    *("train.validation_logits=1000000", "objective.sentences=100"),
]


def run_sweep(*overrides: str) -> tuple[SweepDirectory, list[TrialRun]]:
    """Run a sweep on one thread, and return its directory and the runs of all its trials."""
    result = run_tavae("tune", *SWEEP_OVERRIDES, *overrides, OMP_NUM_THREADS="1")
    sweep = SweepDirectory(Path(result["sweep_dir"]))
    return sweep, [run for trial in sweep.read_trials() for run in trial.runs]


def run_benchmark(inputs: BenchmarkInputs) -> TableRows:
    with tempfile.TemporaryDirectory() as directory:
        yield _measure_overhead(*SHORT_TRIAL_OVERRIDES, f"output={directory}")


def _measure_overhead(*overrides: str) -> dict[str, float]:
    start_time = time.time()
    sweep, runs = run_sweep(*overrides)
    wall_seconds = time.time() - start_time
    # One score per run and rung. Its "time" is when the rung was reached, after "seconds" of work.
    scores = [score for run in runs for score in run.scores]
    first_score = min(scores, key=lambda score: score["time"])
    search_start_time = first_score["time"] - first_score["seconds"]
    search_seconds = max(score["time"] for score in scores) - search_start_time
    scheduling_seconds = search_seconds - sum(score["seconds"] for score in scores)
    setup_seconds = [_compute_setup_and_save_seconds(sweep, run) for run in runs]
    median_setup_seconds = statistics.median(setup_seconds)
    # The slowest setup includes the worker's one-time costs, which count as startup.
    startup_seconds = wall_seconds - search_seconds + max(setup_seconds) - median_setup_seconds
    return {
        "trials": len(runs),
        "scheduling per rung": scheduling_seconds / len(scores),
        "setup and saving per rung": median_setup_seconds,
        "per trial": (scheduling_seconds + median_setup_seconds * len(scores)) / len(runs),
        "startup": startup_seconds,
    }


def _compute_setup_and_save_seconds(sweep: SweepDirectory, run: TrialRun) -> float:
    """Return the seconds of the run's first rung that its metrics log does not account for."""
    run_directory = RunDirectory(sweep.output_directory / str(run.folder))
    score = run.scores[0]
    all_events = read_json_lines(run_directory.metrics_file)
    events = [event for event in all_events if event["step"] <= score["step"]]
    batch_size = run_directory.read_record()["config"]["train"]["batch_size"]
    logged_seconds = events[-1]["time"] - estimate_first_step_time(events, batch_size)
    return score["seconds"] - logged_seconds
