"""The plots of a sweep: progress, each setting's importance and effect, and Pareto fronts."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tavae_dist.report.cells import format_metric_title
from tavae_dist.report.document import Figure
from tavae_dist.report.plotting import DrawSubplot, render_figure
from tavae_dist.storage.records import Settings, SweepRecord
from tavae_dist.storage.sweep_directory import Trial, TrialRun, get_ranking_groups

_MIN_TRIALS_FOR_IMPORTANCE = 8


def compute_importances(
    trial_settings: Sequence[Settings], objectives: Sequence[float]
) -> dict[str, float]:
    """Return the permutation importance of each searched setting, normalized to sum to 1.

    The model is an extra-trees regressor from the ranks of the settings to those of `objectives`.
    """
    # These imports are slow, and a report without a sweep does not need them.
    from scipy.stats import rankdata
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.inspection import permutation_importance

    keys = list(trial_settings[0])
    columns = []
    for key in keys:
        coordinates, _ = _convert_to_coordinates([settings[key] for settings in trial_settings])
        columns.append(rankdata(coordinates))
    features, targets = np.column_stack(columns), rankdata(objectives)
    forest = ExtraTreesRegressor(50, min_samples_leaf=2, random_state=0).fit(features, targets)
    result = permutation_importance(forest, features, targets, random_state=0)
    importances = result.importances_mean.clip(0)
    return dict(zip(keys, importances / (importances.sum() or 1), strict=True))


def compute_pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the non-dominated (ppl, control) points, minimizing ppl and maximizing control."""
    front: list[tuple[float, float]] = []
    for ppl, control in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or control > front[-1][1]:
            front.append((ppl, control))
    return front


def _convert_to_coordinates(values: Sequence[Any]) -> tuple[list[float], list[str]]:
    """Return the axis coordinates of a setting's `values`, and the tick labels.

    Numbers are their own coordinates, and get no labels. If any value is not a number, all are
    treated as categories, and the coordinates are indices into the labels.
    """
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
        return list(values), []
    labels = sorted({str(value) for value in values})
    return [labels.index(str(value)) for value in values], labels


class SweepPlotter:
    """The figures of one sweep. The `plot_*` methods yield nothing if there is too little data."""

    def __init__(self, record: SweepRecord, trials: Sequence[Trial]) -> None:
        self._search_space = record["search"]
        self._corpora = list(record["corpora"])
        self._trials = trials
        self._rung_count = record["tune"]["rungs"]
        self._scored_corpora = [corpus for corpus in self._corpora if self._get_scores(corpus, 0)]

    def plot_progress(self) -> Iterator[Figure]:
        """Plot the objective against the cumulative training time of all search runs."""
        timings = sorted(
            (score["time"], score["seconds"])
            for trial in self._trials
            for run in trial.get_search_runs(self._corpora)
            for score in run.scores
        )
        end_times = [end_time for end_time, _ in timings]
        cumulative_minutes = list(accumulate(seconds / 60 for _, seconds in timings))
        minutes_by_end_time = dict(zip(end_times, cumulative_minutes, strict=True))

        def draw_corpus(corpus: str, axes: Axes) -> None:
            for rung_index in range(self._rung_count):
                points = sorted(
                    (minutes_by_end_time[score["time"]], score["objective"])
                    for score in self._get_scores(corpus, rung_index).values()
                )
                if points:
                    x, y = np.array(points).T
                    self._draw_points(axes, points, rung_index)
                    # The extra point extends the running maximum to the sweep's total time.
                    step_x = [*x, cumulative_minutes[-1]]
                    step_y = np.maximum.accumulate([*y, 0])
                    axes.step(step_x, step_y, f"C{rung_index}", where="post")
            axes.set(title=corpus, xlabel="cumulative run time (minutes)", ylabel="objective ↑")

        yield from render_figure(
            "Best objective over time",
            "Each point is one run at one rung. Each line is the running maximum at that rung.",
            [partial(draw_corpus, corpus) for corpus in self._scored_corpora],
            subplot_size=(4.2, 2.8),
        )

    def plot_importances(self) -> Iterator[Figure]:
        if len(self._search_space) < 2:
            return

        def draw_bars(title: str, importances: dict[str, float], axes: Axes) -> None:
            keys = list(reversed(importances))  # `barh` draws from the bottom up
            axes.barh(keys, [importances[key] for key in keys])
            axes.set(title=title, xlim=(0, 1), xlabel="relative importance")

        subplots: list[DrawSubplot] = []
        for corpora in get_ranking_groups(self._corpora):
            trial_settings, objectives = [], []
            for trial in self._trials:
                if (objective := trial.compute_objective(corpora, 0)) is not None:
                    trial_settings.append(trial.settings)
                    objectives.append(objective)
            if len(objectives) >= _MIN_TRIALS_FOR_IMPORTANCE:
                title = "all corpora" if len(corpora) > 1 else corpora[0]
                importances = compute_importances(trial_settings, objectives)
                subplots.append(partial(draw_bars, title, importances))
        yield from render_figure(
            "Importance of each setting",
            "Permutation importance in a random forest that predicts the rank of the objective at "
            "the first rung, which all trials reach. It is noisy with only a few dozen trials.",
            subplots,
            subplot_size=(4.2, 0.9 + 0.25 * len(self._search_space)),
        )

    def plot_objective_against_settings(self) -> Iterator[Figure]:
        """Yield one figure per corpus, with one subplot per searched setting."""

        def draw_setting(corpus: str, key: str, axes: Axes) -> None:
            values = [trial.settings[key] for trial in self._trials]
            coordinates, tick_labels = _convert_to_coordinates(values)
            for rung_index in range(self._rung_count):
                points = [
                    (coordinates[trial_number], score["objective"])
                    for trial_number, score in self._get_scores(corpus, rung_index).items()
                ]
                self._draw_points(axes, points, rung_index)
            diverged_x = [
                coordinates[trial_number]
                for trial_number, run in self._get_search_runs(corpus).items()
                if run.fault == "diverged"
            ]
            if diverged_x:
                axes.plot(diverged_x, [0] * len(diverged_x), "kx", label="Diverged")
            dimension = self._search_space[key]
            if dimension.get("log"):
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter("{x:g}")
                axes.xaxis.set_minor_formatter("")
                ticks = np.geomspace(dimension["low"], dimension["high"], 3)
                axes.set_xticks([float(f"{tick:.2g}") for tick in ticks])
            if tick_labels:
                axes.set_xticks(range(len(tick_labels)), tick_labels)
            axes.set(xlabel=key, ylabel="objective ↑")

        for corpus in self._scored_corpora:
            yield from render_figure(
                f"Objective against each setting on {corpus}",
                "Compare only points of the same color, which are at the same rung. The other "
                "settings also vary between points.",
                [partial(draw_setting, corpus, key) for key in self._search_space],
            )

    def plot_pareto_fronts(self) -> Iterator[Figure]:
        """Plot the objective's control factor against perplexity."""

        def draw_corpus(corpus: str, axes: Axes) -> None:
            for rung_index in range(self._rung_count):
                scores = self._get_scores(corpus, rung_index).values()
                if points := [(score["ppl"], score["control"]) for score in scores]:
                    self._draw_points(axes, points, rung_index)
                    x, y = np.array(compute_pareto_front(points)).T
                    axes.plot(x, y, f"C{rung_index}", linewidth=1)
            axes.set(title=corpus, xlabel=format_metric_title("ppl"), ylabel="control ↑")

        yield from render_figure(
            "Control against perplexity",
            "Upper left is better. Each line is the Pareto front of the runs at one rung.",
            [partial(draw_corpus, corpus) for corpus in self._scored_corpora],
            subplot_size=(4.2, 2.8),
        )

    def _get_search_runs(self, corpus: str) -> dict[int, TrialRun]:
        """Return the search run on `corpus` of each trial, by trial number."""
        return {trial.number: trial.get_search_runs([corpus])[0] for trial in self._trials}

    def _get_scores(self, corpus: str, rung_index: int) -> dict[int, dict[str, float]]:
        """Return the scores of the trials that completed the rung on `corpus`, by trial number."""
        return {
            trial_number: run.scores[rung_index]
            for trial_number, run in self._get_search_runs(corpus).items()
            if rung_index < len(run.scores)
        }

    def _draw_points(
        self, axes: Axes, points: Sequence[tuple[float, float]], rung_index: int
    ) -> None:
        is_last_rung = rung_index == self._rung_count - 1
        axes.plot(
            [x for x, _ in points],
            [y for _, y in points],
            color=f"C{rung_index}",
            label="End of training" if is_last_rung else f"Rung {rung_index + 1}",
            marker="o",
            markersize=3,
            linestyle="",
        )
