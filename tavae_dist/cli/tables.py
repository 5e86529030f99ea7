"""Plain-text tables. They are formatted here because tabulate takes seconds for 10,000 rows."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tavae_dist.storage.run_warnings import WarningNotes

TableRow = Mapping[str, Any]  # cell values by column name

NO_RUNS_MESSAGE = "No runs found. Train one, or set output=DIR to the directory that contains them."
RUN_COLUMNS = ("id", "model", "data", "recipe", "changes", "seed", "status")
METRIC_COLUMNS = (
    *("ppl", "valid_ppl", "ppl_elbo", "ppl_reconstruction", "kl_s", "kl_t"),
    *("npmi", "temperature", "bleu_4", "self_bleu_4"),
    *("steering", "label_accuracy", "fluency", "real_fluency"),
    *("topic_kl", "topic_kl_shuffled", "distinct", "copied"),
)


def format_table(rows: Sequence[TableRow], columns: Sequence[str]) -> str:
    """Format `rows` under a header, omitting the `columns` that are empty in every row.

    A cell may contain newlines. Strings stay strings, because an id can look like a number.
    """
    padded_columns = [
        _pad_column(column, [row.get(column) for row in rows])
        for column in columns
        if any(row.get(column) not in (None, "") for row in rows)
    ]
    lines = []
    for cells in zip(*padded_columns, strict=True):
        line = "  ".join(cells)
        if "\n" in line:
            lines.extend(_join_multiline_cells(cells))
        else:
            lines.append(line)
    return "\n".join(line.rstrip() for line in lines)


def format_metric_table(metrics: Mapping[str, float]) -> str:
    rows = [{"metric": name, "value": value} for name, value in metrics.items()]
    return format_table(rows, ("metric", "value"))


def format_run_table(runs: Sequence[TableRow], extra_columns: Sequence[str]) -> str:
    """Format `runs` with `RUN_COLUMNS` followed by `extra_columns`.

    If different corpora have the same name, a prefix of the fingerprint is appended to it.
    """
    corpora = {(run["data"], run["fingerprint"]) for run in runs}
    corpus_count_by_name = Counter(name for name, _ in corpora)
    rows = []
    for run in runs:
        corpus_name = run["data"]
        if corpus_count_by_name[corpus_name] > 1:
            corpus_name += f"@{run['fingerprint'][:4]}"
        rows.append({**run, "data": corpus_name, "changes": _wrap_text(run["changes"])})
    return format_table(rows, (*RUN_COLUMNS, *extra_columns))


def format_mean_and_std(summary: Mapping[str, Any], seed_count: int) -> str:
    """Format a `MetricSummary`, with its count if fewer than `seed_count` seeds have the metric.

    With one seed it has no standard deviation.
    """
    text = _format_cell(summary["mean"])
    if summary["sd"] is not None:
        text += f" ± {_format_cell(summary['sd'])}"
    return text if summary["n"] == seed_count else f"{text} (n={summary['n']})"


def format_warning_notes(notes: WarningNotes) -> str:
    """Format the warnings that the markers in a table's `warnings` column refer to."""
    lines = [f"Warning {marker}: {text}" for marker, text in notes.format_notes().items()]
    if notes.omits_texts:
        lines.append("--json has the warnings of each run in full.")
    return "\n".join(lines)


def _pad_column(heading: str, values: Sequence[Any]) -> list[str]:
    """Return the heading, a rule and the cells, all of equal width. Numbers are right-aligned."""
    cells = [heading, *map(_format_cell, values)]
    lines = "\n".join(cells).split("\n")
    has_multiline_cell = len(lines) > len(cells)
    width = max(map(len, lines))
    cells.insert(1, "-" * width)
    pad = str.rjust if any(isinstance(value, int | float) for value in values) else str.ljust
    if has_multiline_cell:
        padded_by_cell = {  # the seeds of a configuration have equal cells
            cell: "\n".join(pad(line, width) for line in cell.split("\n")) for cell in set(cells)
        }
        return [padded_by_cell[cell] for cell in cells]
    return [pad(cell, width) for cell in cells]


def _join_multiline_cells(padded_cells: Sequence[str]) -> list[str]:
    """Return the lines of one row, filling the cells that have fewer lines with spaces."""
    lines_by_cell = [cell.split("\n") for cell in padded_cells]
    row_height = max(map(len, lines_by_cell))
    for lines in lines_by_cell:
        lines.extend([" " * len(lines[0])] * (row_height - len(lines)))
    return list(map("  ".join, zip(*lines_by_cell, strict=True)))


@cache
def _wrap_text(text: str) -> str:
    """Break `text` at spaces into lines of up to 40 characters. A longer word is not split."""
    return re.sub(r"(\S.{0,39}|\S+)(?: |$)", "\\1\n", text).rstrip()


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        if abs(value) >= 1e7:  # such as the perplexity of an ablation
            return f"{value:.1e}"
        return f"{value:.3f}" if -1 < value < 1 else f"{value:.2f}"
    return "" if value is None else str(value)
