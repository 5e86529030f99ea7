"""Metric titles, and table cells that summarize one metric over seeds."""

import re
from collections import Counter

from tavae_dist.report.collect import SeedGroup
from tavae_dist.report.document import Cell
from tavae_dist.storage.aggregation import compute_mean_and_std

_METRIC_TITLES = {
    "ppl": "PPL ↓",
    "ppl_reconstruction": "Reconstruction PPL",
    "ppl_conditional": "Conditional PPL",
    "valid_objective": "Validation objective ↑",
    "kl_s": "KL of z_s",
    "kl_t": "KL of z_t",
    "mi_s": "MI of z_s",
    "npmi": "NPMI ↑",
    "npmi_coverage": "NPMI coverage",
    "c_v": "C_v ↑",
    "latent_accuracy_t": "Accuracy from z_t ↑",
    "latent_accuracy_s": "Accuracy from z_s ↑",
    "latent_accuracy": "Accuracy from all latents ↑",
    "latent_accuracy_majority": "Majority-class accuracy",
    "steering": "Steering ↑",
    "topic_recovery": "Topic recovery ↑",
    "label_accuracy": "Label accuracy ↑",
    "label_accuracy_bow": "Label accuracy, naive Bayes",
    "real_label_accuracy": "Label accuracy, real text",
    "fluency": "Fluency PPL ↓",
    "real_fluency": "Fluency PPL, real text",
    "distinct_2": "Distinct-2 ↑",
    "real_distinct_2": "Distinct-2, real text",
    "topic_kl": "Topic KL ↓",
    "topic_kl_shuffled": "Topic KL, shuffled",
    "reconstruction_chrf": "Reconstruction chrF ↑",
    "shuffled_chrf": "chrF, shuffled z_s",
    "transfer_bleu": "Transfer BLEU",
    "transfer_chrf": "Transfer chrF",
}
# The placeholder is the n-gram order, which is the suffix of the metric name.
_BLEU_TITLES = {"bleu": "BLEU-{} ↑", "self_bleu": "Self-BLEU-{} ↓", "bleu_f1": "BLEU-F1-{} ↑"}


def format_metric_title(metric: str) -> str:
    if (match := re.fullmatch(r"(.*)_(\d)", metric)) and match[1] in _BLEU_TITLES:
        return _BLEU_TITLES[match[1]].format(match[2])
    return _METRIC_TITLES.get(metric, metric.replace("_", " ").capitalize())


def format_mean_and_std(mean: float, std: float | None) -> str:
    """Return "mean ± std", with a precision that depends on the magnitude of `mean`."""
    if abs(mean) < 1:
        format_spec = ".3f"
    elif abs(mean) < 10:
        format_spec = ".2f"
    elif mean < 1e5:
        format_spec = ".1f"
    else:
        format_spec = ".1e"
    text = format(mean, format_spec)
    return text if std is None else f"{text} ± {std:{format_spec}}"


def build_metric_cell(group: SeedGroup | None, metric: str) -> Cell:
    """Summarize `metric` over the finished runs of `group`, and note the runs that lack it."""
    if group is None:
        return Cell(annotation="not submitted")
    unfinished_counts = Counter(
        run.state.status for run in group.runs_by_seed.values() if not run.result
    )
    remarks = [f"{count} {status}" for status, count in unfinished_counts.items()]
    finished_runs = group.finished_runs
    if not finished_runs:
        return Cell(annotation=", ".join(remarks), link_anchor=group.anchor, has_warning=True)
    runs = [run for run in finished_runs if metric in run.result["metrics"]]
    # These include the runs without the metric, whose warnings can say why it was withheld.
    warnings = {run.record["id"]: run.result["warnings"] for run in finished_runs}
    if not runs:  # the metric was withheld, or does not apply to this model
        return Cell("\N{EN DASH}", warnings=warnings)

    first_result = runs[0].result
    if len(runs) < len(finished_runs):
        remarks.append(f"{len(finished_runs) - len(runs)} without this metric")
    if any(run.result["eval"] != first_result["eval"] for run in runs):
        remarks.append("mixed eval settings")
    summary = compute_mean_and_std([run.result["metrics"][metric] for run in runs])
    return Cell(
        format_mean_and_std(summary["mean"], summary["sd"]),
        ", ".join([f"n={summary['n']}", *remarks]),
        mean=summary["mean"],
        std=summary["sd"],
        seed_count=summary["n"],
        run_names=tuple(run.directory.path.name for run in runs),
        link_anchor=group.anchor,
        protocols=tuple(dict.fromkeys(run.result["protocols"][metric] for run in runs)),
        has_warning=bool(remarks),
        warnings=warnings,
        eval_sentences=first_result["eval"]["sentences"] if "curve" in first_result else None,
        is_pretrained="text_fingerprint" in (runs[0].record or ()),
    )
