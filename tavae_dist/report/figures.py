"""The plots of a study. Each public function yields one figure, or none if there is no data."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from tavae_dist.config.overrides import flatten_config
from tavae_dist.config.schema import TableConfig
from tavae_dist.files import read_json_lines
from tavae_dist.report.cells import build_metric_cell, format_metric_title
from tavae_dist.report.collect import CorpusInfo, FinishedRun, LoadedStudy, SeedGroup
from tavae_dist.report.document import Figure
from tavae_dist.report.plotting import DrawSubplot, render_figure

_LEARNING_CURVE_METRICS = (
    "ppl",
    "kl_s",
    "kl_t",
    "ppl_conditional",
    "bleu_4",
    "label_accuracy_bow",
    "topic_kl",
)


def plot_ablation(
    study: LoadedStudy, table_config: TableConfig, corpora: list[CorpusInfo]
) -> Iterator[Figure]:
    """Plot a table's metrics against its rows, or against the setting `table_config.plot`."""

    def draw_metric(
        corpus: CorpusInfo, metric: str, groups: dict[str, SeedGroup], axes: Axes
    ) -> None:
        cells = [build_metric_cell(group, metric) for group in groups.values()]
        means = np.array([cell.mean for cell in cells], float)
        stds = np.array([cell.std or 0 for cell in cells], float)
        if table_config.plot == "rows":
            y = -np.arange(len(groups))
            axes.errorbar(means, y, xerr=stds, fmt="o", capsize=3)
            axes.set_yticks(y, [textwrap.fill(study.get_label(name), 18) for name in groups])
            axes.margins(y=0.15)
            axes.locator_params("x", nbins=3, steps=[1, 2, 5, 10])  # keeps the tick labels short
        else:
            key = str(table_config.plot)
            configs = (group.finished_runs[0].record["config"] for group in groups.values())
            x = np.array([flatten_config(config).get(key, "none") for config in configs])
            order = np.argsort(x)
            axes.errorbar(x[order], means[order], stds[order], fmt="o-", capsize=3)
            axes.set_xlabel(key)
        axes.set_title(f"{corpus.label}: {format_metric_title(metric)}")

    subplots: list[DrawSubplot] = []
    for corpus in corpora:
        for metric in table_config.metrics:
            groups = {
                configuration: group
                for configuration in table_config.rows
                if (group := study.groups.get((configuration, corpus.label)))
                and build_metric_cell(group, metric).seed_count
            }
            if len(groups) > 1:
                subplots.append(partial(draw_metric, corpus, metric, groups))
    note = (
        "Points are means over seeds. Error bars show one standard deviation. The table has each "
        "point's number of seeds and warnings."
    )
    yield from render_figure(f"{table_config.title} (plot)", note, subplots)


def plot_learning_curves(study: LoadedStudy, corpus: CorpusInfo) -> Iterator[Figure]:
    curves_by_metric = defaultdict(list)
    for color_index, (label, runs) in enumerate(study.select_showcase_runs(corpus)):
        for run in runs:
            events = list(read_json_lines(run.directory.metrics_file))
            for metric in _LEARNING_CURVE_METRICS:
                tag = f"valid/{metric}"
                tagged_events = [event for event in events if tag in event["scalars"]]
                if tagged_events:
                    steps = [event["step"] for event in tagged_events]
                    values = [event["scalars"][tag] for event in tagged_events]
                    curves_by_metric[metric].append((label, f"C{color_index}", steps, values))

    def draw_metric(metric: str, axes: Axes) -> None:
        for label, color, steps, values in curves_by_metric[metric]:
            axes.plot(steps, values, ".-", color=color, label=label, linewidth=1, markersize=3)
        axes.set(title=format_metric_title(metric), xlabel="step")
        axes.locator_params("x", nbins=4)

    metrics = [metric for metric in _LEARNING_CURVE_METRICS if metric in curves_by_metric]
    yield from render_figure(
        f"Learning curves on {corpus.label}",
        "Metrics on the validation split, with one line per seed.",
        [partial(draw_metric, metric) for metric in metrics],
    )


def plot_quality_against_diversity(study: LoadedStudy, corpus: CorpusInfo) -> Iterator[Figure]:
    """Plot BLEU-4 against self-BLEU-4 over sampling temperatures."""
    series = [
        (label, f"C{color_index}", runs)
        for color_index, (label, runs) in enumerate(study.select_showcase_runs(corpus))
        if all("curve" in run.result for run in runs)
    ]

    def draw_curves(axes: Axes) -> None:
        for label, color, runs in series:
            temperatures, x = _average_temperature_curves(runs, "self_bleu_4")
            _, y = _average_temperature_curves(runs, "bleu_4")
            axes.plot(x, y, ".-", color=color, label=label)
        # Only the last series gets temperature labels, and supplies the point for real sentences.
        for index in (0, -1):
            text, point = f"T={temperatures[index]:g}", (x[index], y[index])
            axes.annotate(text, point, (7, -7), textcoords="offset points", size=8)
        metrics = runs[0].result["metrics"]
        axes.plot(
            metrics["real_self_bleu_4"], metrics["real_bleu_4"], "k*", label="Training sentences"
        )
        axes.set(xlabel=format_metric_title("self_bleu_4"), ylabel=format_metric_title("bleu_4"))

    yield from render_figure(
        f"Quality against diversity on {corpus.label}",
        "Each point is the mean over seeds at one sampling temperature T. Upper left is better.",
        [draw_curves] if series else [],
        subplot_size=(5.0, 3.4),
    )


def _average_temperature_curves(
    runs: list[FinishedRun], metric: str
) -> tuple[list[float], list[float]]:
    """Return the temperatures that all `runs` were sampled at, and the mean of `metric` at each."""
    curves = [
        {point["temperature"]: point[metric] for point in run.result["curve"]} for run in runs
    ]
    temperatures = sorted(set(curves[0]).intersection(*curves))
    values = [[curve[temperature] for temperature in temperatures] for curve in curves]
    return temperatures, np.mean(values, axis=0).tolist()
