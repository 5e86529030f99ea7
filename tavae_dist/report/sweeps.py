"""The report section of a sweep: its introduction, and the tables of its best and other trials."""

from collections.abc import Sequence
from pathlib import Path

from tavae_dist.config.identity import affects_run_id
from tavae_dist.report.cells import format_mean_and_std, format_metric_title
from tavae_dist.report.document import Cell, Column, Figure, Row, Section, Table
from tavae_dist.report.sweep_figures import SweepPlotter
from tavae_dist.storage.base_directory import RunState
from tavae_dist.storage.records import BestTrial, RetrainedRuns, SweepRecord
from tavae_dist.storage.run_warnings import read_warnings_by_run
from tavae_dist.storage.sweep_directory import (
    BEST_TRIAL_METRICS,
    SweepDirectory,
    Trial,
    TrialRun,
    count_runs_by_status,
)

_MAX_TRIAL_COUNT = 200


def build_sweep_section(sweep: SweepDirectory, state: RunState) -> Section:
    record = sweep.read_record()
    trials = sweep.read_trials()
    blocks: list[Table | Figure] = []
    if result := sweep.read_result():
        blocks.append(_build_best_settings_table(result["best"], trials, sweep.output_directory))
        if retraining_table := _build_retraining_table(result["best"], sweep.output_directory):
            blocks.append(retraining_table)
    plotter = SweepPlotter(record, trials)
    blocks += plotter.plot_progress()
    blocks += plotter.plot_importances()
    blocks += plotter.plot_objective_against_settings()
    blocks += plotter.plot_pareto_fronts()
    if trials:
        blocks.append(_build_trial_table(record, trials, sweep.output_directory))
    return Section(f"Sweep {sweep.path.name}", _build_introduction(record, trials, state), blocks)


def _build_introduction(record: SweepRecord, trials: Sequence[Trial], state: RunState) -> list[str]:
    tune = record["tune"]
    run_counts = count_runs_by_status(trials, tune["rungs"])
    counts_text = ", ".join(f"{count} {status}" for status, count in run_counts.items())
    first_corpus_settings = next(iter(record["corpora"].values()))
    fixed_settings = [f"seed={record['seed']}", f"tune.rungs={tune['rungs']}"] + [
        f"{key}={value}"
        for key, value in first_corpus_settings.items()
        if affects_run_id(key) and key != "objective.rungs"
    ]
    paragraphs = [
        f"Status: {state.status}. Search method: {tune['search']}. Trials started: {len(trials)} "
        f"of {tune['trials']}. Runs: {counts_text or 'none yet'}.",
        f"Fixed settings: {' '.join(fixed_settings)}",
        "All metrics of the search are computed on the validation split. A rung is a training step "
        "at which trials are evaluated and only the best continue.",
    ]
    if state.error:
        paragraphs.append(state.error)
    return paragraphs


def _build_best_settings_table(
    best_trials: Sequence[BestTrial], trials: Sequence[Trial], output_directory: Path
) -> Table:
    titles = ["Trial", *best_trials[0]["settings"], "Search objective", "Config file"]
    rows = []
    for best in best_trials:
        search_runs = trials[best["trial"]].get_search_runs(best["corpora"])
        warnings = read_warnings_by_run(output_directory, (run.folder for run in search_runs))
        cells = [_build_value_cell(value) for value in (best["trial"], *best["settings"].values())]
        cells += [Cell(f"{best['objective']:.4g}", warnings=warnings), Cell(best["config"])]
        rows.append(Row(f"Best on {' and '.join(best['corpora'])}", cells))
    note = (
        "The search objective is the maximum over many trials, so it is biased upward. Retraining "
        "with new seeds gives an unbiased estimate."
    )
    return Table("Best settings", [Column(title) for title in titles], rows, note)


def _build_retraining_table(
    best_trials: Sequence[BestTrial], output_directory: Path
) -> Table | None:
    """Return the metrics of the best trials with new seeds, or None if none was retrained."""
    # A trial that is best both on one corpus and on all corpora gets one row for that corpus.
    runs_by_label = {
        f"Trial {best['trial']} on {corpus}": runs
        for best in best_trials
        for corpus, runs in best["retrained"].items()
    }
    if not runs_by_label:
        return None
    metrics = [
        metric
        for metric in BEST_TRIAL_METRICS
        if any(metric in runs["metrics"] for runs in runs_by_label.values())
    ]
    columns = [Column(format_metric_title(metric), metric=metric) for metric in metrics]
    rows = [
        Row(label, [_build_retraining_cell(runs, metric, output_directory) for metric in metrics])
        for label, runs in runs_by_label.items()
    ]
    return Table("Best trials, retrained with new seeds", columns, rows)


def _build_retraining_cell(runs: RetrainedRuns, metric: str, output_directory: Path) -> Cell:
    summary = runs["metrics"].get(metric)
    warnings = read_warnings_by_run(output_directory, runs["run_dirs"])
    if not summary:
        return Cell("\N{EN DASH}", warnings=warnings)
    remarks = list(runs["faults"])
    if missing_count := len(runs["run_dirs"]) - summary["n"]:
        remarks.append(f"{missing_count} without this metric")
    return Cell(
        format_mean_and_std(summary["mean"], summary["sd"]),
        ", ".join([f"n={summary['n']}", *remarks]),
        mean=summary["mean"],
        std=summary["sd"],
        seed_count=summary["n"],
        run_names=tuple(runs["run_dirs"]),
        protocols=(runs["protocols"][metric],),
        has_warning=bool(remarks),
        warnings=warnings,
    )


def _build_trial_table(
    record: SweepRecord, trials: Sequence[Trial], output_directory: Path
) -> Table:
    rung_count, corpora = record["tune"]["rungs"], list(record["corpora"])

    def compute_sort_key(trial: Trial) -> list[float]:
        """Return the objectives from the last rung to the first, with 0 for an incomplete rung."""
        rung_indices = reversed(range(rung_count))
        return [trial.compute_objective(corpora, rung_index) or 0 for rung_index in rung_indices]

    rows = []
    for trial in sorted(trials, key=compute_sort_key, reverse=True)[:_MAX_TRIAL_COUNT]:
        cells = [_build_value_cell(value) for value in trial.settings.values()]
        cells += [
            _build_objective_cell(run, rung_count, output_directory)
            for run in trial.get_search_runs(corpora)
        ]
        rows.append(Row(str(trial.number), cells))
    titles = [*record["search"], *(f"Objective on {corpus}" for corpus in corpora)]
    note = f"The best {len(rows)} trials. Objectives are comparable only at the same rung."
    return Table("Trials", [Column(title) for title in titles], rows, note, label_header="Trial")


def _build_objective_cell(run: TrialRun, rung_count: int, output_directory: Path) -> Cell:
    text = f"{run.scores[-1]['objective']:.4g}" if run.scores else ""
    annotation = run.get_status(rung_count)
    if 0 < len(run.scores) < rung_count:
        annotation += f" at rung {len(run.scores)}"
    return Cell(
        text,
        annotation,
        run_names=(run.folder or "",),
        has_warning=bool(run.fault),
        warnings=read_warnings_by_run(output_directory, [run.folder]),
    )


def _build_value_cell(value: object) -> Cell:
    return Cell(f"{value:.4g}" if isinstance(value, float) else str(value))
