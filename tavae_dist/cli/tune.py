"""The command that runs a hyperparameter sweep, and prints its best trials.

Imports inside functions are slow ones; see the package's docstring.
"""

from __future__ import annotations

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tavae_dist.cli.arguments import add_overrides_argument
from tavae_dist.cli.command import Command, JsonObject
from tavae_dist.cli.tables import format_mean_and_std, format_table, format_warning_notes
from tavae_dist.config.overrides import parse_overrides
from tavae_dist.storage.run_warnings import (
    WarningNotes,
    list_distinct_warnings,
    read_warnings_by_run,
)

if TYPE_CHECKING:
    from tavae_dist.storage.records import BestTrial
    from tavae_dist.storage.sweep_directory import SweepDirectory, Trial


class TuneCommand(Command[JsonObject]):
    """Run a hyperparameter sweep.

    Repeating the command resumes the sweep. A larger tune.trials extends it.

    tavae tune space=tavae
    tavae tune space=ctermgan data=cr tune.trials=9
    tavae tune space=my_space.yaml tune.data=coco,reviews.csv cluster=slurm cluster.nodes=2
    """

    name = "tune"
    summary = "run a hyperparameter sweep"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_overrides_argument(
            parser, "space=NAME, and tune.*, cluster.* and config overrides; see tune/tavae.yaml"
        )

    def run(self, args: Namespace) -> JsonObject:
        from tavae_dist.sweep.start import start_sweep

        sweep = start_sweep(parse_overrides(args.overrides))
        identifiers = {"id": sweep.read_record()["id"], "sweep_dir": str(sweep.path)}
        result = sweep.read_result()
        if not result:
            job = sweep.read_job()
            assert job is not None  # a local sweep has finished by now, so this one is on SLURM
            return {**identifiers, "job": job["id"]}
        trials = sweep.read_trials()
        best_trials = [_describe_best_trial(sweep, best, trials) for best in result["best"]]
        return {**identifiers, **result, "best": best_trials}

    def render(self, result: JsonObject) -> str:
        if "job" in result:
            return f"Submitted {result['sweep_dir']} as job {result['job']}. See `tavae status`."
        run_counts = ", ".join(f"{count} {status}" for status, count in result["runs"].items())
        notes = WarningNotes()
        sections = [
            f"{result['trials']} trials. Their runs: {run_counts}.",
            *(_format_best_trial(trial, notes) for trial in result["best"]),
            format_warning_notes(notes),
            f"Sweep: {result['sweep_dir']}\nSee `tavae report` for plots.",
        ]
        return "\n\n".join(filter(None, sections))


def _describe_best_trial(
    sweep: SweepDirectory, best: BestTrial, trials: Sequence[Trial]
) -> JsonObject:
    """Return `best` with absolute paths, and with the warnings of its search and retraining runs.

    The warnings are read from the run directories, because evaluating a run again can change them.
    """

    def read_warning_fields(run_names: Iterable[str | None]) -> JsonObject:
        by_run = read_warnings_by_run(sweep.output_directory, run_names)
        return {"warnings": list_distinct_warnings(by_run), "warnings_by_run": by_run}

    search_runs = trials[best["trial"]].get_search_runs(best["corpora"])
    return {
        **best,
        "config": str(sweep.path / best["config"]),
        **read_warning_fields(run.folder for run in search_runs),
        "retrained": {
            corpus: {
                **runs,
                "run_dirs": [str(sweep.output_directory / name) for name in runs["run_dirs"]],
                **read_warning_fields(runs["run_dirs"]),
            }
            for corpus, runs in best["retrained"].items()
        },
    }


def _format_best_trial(trial: JsonObject, notes: WarningNotes) -> str:
    """Format the trial's settings, its metrics on new seeds, and the command that trains it."""
    from tavae_dist.storage.sweep_directory import BEST_TRIAL_METRICS

    markers = notes.add_runs(trial["warnings_by_run"])
    lines = [
        f"Best on {' and '.join(trial['corpora'])}: trial {trial['trial']}, "
        f"with an objective of {trial['objective']:.4g} in the search"
        + (f" (warnings: {markers})" if markers else ""),
        " ".join(f"{key}={value}" for key, value in trial["settings"].items()),
    ]
    rows = [
        {
            "retrained on": corpus,
            "n": len(runs["run_dirs"]),
            "failures": " ".join(runs["faults"]),
            "warnings": notes.add_runs(runs["warnings_by_run"], len(runs["run_dirs"])),
            **{
                name: format_mean_and_std(summary, len(runs["run_dirs"]))
                for name, summary in runs["metrics"].items()
            },
        }
        for corpus, runs in trial["retrained"].items()
    ]
    if rows:
        columns = ("retrained on", "n", *BEST_TRIAL_METRICS, "failures", "warnings")
        lines.append(format_table(rows, columns))
    train_command = f"tavae train config={shlex.quote(trial['config'])}"
    if len(trial["corpora"]) > 1:
        train_command += " data=NAME"
    return "\n".join([*lines, train_command])
