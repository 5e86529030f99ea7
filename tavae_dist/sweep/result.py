"""A finished sweep's result.json, and its best trials as files for `tavae train config=FILE`."""

import re
import statistics
from collections.abc import Sequence

import yaml

from tavae_dist.config.identity import affects_run_id
from tavae_dist.errors import TavaeError
from tavae_dist.files import write_bytes, write_json
from tavae_dist.storage.aggregation import aggregate_over_seeds
from tavae_dist.storage.records import BestTrial, RetrainedRuns, SweepResult
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.storage.sweep_directory import SweepDirectory, Trial, count_runs_by_status
from tavae_dist.sweep.planner import AshaPlanner


def write_sweep_result(planner: AshaPlanner) -> None:
    """Write result.json and the config file of each best trial. Raise if no trial finished."""
    best_trials = planner.find_best_trials()
    if not best_trials:
        errors = [run.error for trial in planner.trials for run in trial.runs if run.error]
        raise TavaeError(f"No trial reached the end of training. The last error: {errors[-1]}")
    result: SweepResult = {
        "tune": planner.tune_settings,
        "trials": len(planner.trials),
        "runs": count_runs_by_status(planner.trials, planner.tune_settings["rungs"]),
        "best": [_export_best_trial(planner, corpora, trial) for corpora, trial in best_trials],
    }
    write_json(planner.sweep.result_file, result)


def _export_best_trial(planner: AshaPlanner, corpora: Sequence[str], trial: Trial) -> BestTrial:
    """Write the config file of the best trial on `corpora`, and return its entry in result.json.

    The objective from the search is biased upward, because it is the maximum over many trials.
    The objective of the retrained runs is not.
    """
    search_objective = trial.compute_objective(corpora, planner.tune_settings["rungs"] - 1)
    assert search_objective is not None  # a best trial has a score at the last rung
    retrained = {
        corpus: summary
        for corpus in corpora
        if (summary := _summarize_retrained_runs(planner.sweep, trial, corpus))
    }
    means = [summary["metrics"]["valid_objective"]["mean"] for summary in retrained.values()]
    retrained_objective = statistics.geometric_mean(means) if len(means) == len(corpora) else None
    return {
        "corpora": list(corpora),
        "trial": trial.number,
        "settings": trial.settings,
        "objective": search_objective,
        "config": _write_config(planner, corpora, trial),
        "retrained_objective": retrained_objective,
        "retrained": retrained,
    }


def _write_config(planner: AshaPlanner, corpora: Sequence[str], trial: Trial) -> str:
    """Write the settings of `trial` as YAML, and return the file name.

    With seed= added, the file defines the same run ids as the sweep's retraining runs.
    """

    def is_exported(key: str) -> bool:
        if key in ("data", "data.path") and len(corpora) > 1:
            return False  # the user selects one of the corpora
        return affects_run_id(key) or key.partition(".")[0] == "data"

    all_settings = planner.record["corpora"][corpora[0]] | trial.settings | {"objective.rungs": [1]}
    settings = {key: value for key, value in all_settings.items() if is_exported(key)}
    file_name = "best.yaml"
    if len(corpora) < len(planner.corpora):
        # The number distinguishes corpus names that are equal after sanitization.
        corpus_number = planner.corpora.index(corpora[0]) + 1
        file_name = re.sub(r"[^\w.-]+", "_", f"best-{corpus_number}-{corpora[0]}")[:80] + ".yaml"
    header = (
        f"# Trial {trial.number} of {planner.sweep.path.name}. Use `tavae train config=FILE`.\n"
    )
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None)
    write_bytes(planner.sweep.path / file_name, (header + text).encode())
    return file_name


def _summarize_retrained_runs(
    sweep: SweepDirectory, trial: Trial, corpus: str
) -> RetrainedRuns | None:
    """Aggregate the trial's runs with new seeds on `corpus`. Return None if none has a result."""
    runs = [run for run in trial.runs if run.corpus == corpus and run.seed is not None]
    directories = [
        RunDirectory(sweep.output_directory / str(run.folder)) for run in runs if run.scores
    ]
    results = [result for directory in directories if (result := directory.read_result())]
    if not results:
        return None
    return {
        "run_dirs": [directory.path.name for directory in directories],
        "faults": [run.fault for run in runs if run.fault],
        "metrics": aggregate_over_seeds([result["metrics"] for result in results]),
        "protocols": {  # a seed can lack a metric
            name: protocol
            for result in reversed(results)
            for name, protocol in result["protocols"].items()
        },
    }
