"""The commands that print and export metrics.

Imports inside functions are slow ones; see the package's docstring.
"""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import orjson

from tavae_dist.cli.arguments import (
    add_force_argument,
    add_output_argument,
    add_overrides_argument,
    parse_output_directory,
    pop_output_directory,
)
from tavae_dist.cli.command import Command, JsonObject
from tavae_dist.cli.tables import (
    METRIC_COLUMNS,
    NO_RUNS_MESSAGE,
    RUN_COLUMNS,
    TableRow,
    format_mean_and_std,
    format_metric_table,
    format_run_table,
    format_table,
    format_warning_notes,
)
from tavae_dist.config.overrides import parse_overrides
from tavae_dist.errors import InputError
from tavae_dist.files import make_absolute
from tavae_dist.storage.run_warnings import WarningNotes

if TYPE_CHECKING:
    from tavae_dist.storage.database.queries import RunRow

_LEGEND = """\
Metrics are on the test split, except the valid_ columns. --json gives each metric's protocol.
ppl_reconstruction (from the TA-VAE paper) conditions on the scored sentence: not a likelihood."""
_PARTIAL_MEAN_LEGEND = "(n=N) marks a mean over only N seeds. The other seeds lack that metric."
_CSV_RUN_COLUMNS = (*RUN_COLUMNS, "fingerprint")
_CSV_METRIC_COLUMNS = ("metric", "value", "sd", "n", "protocol")
_STANDARD_OUTPUT_DESCRIPTOR = 1

# The description of how each metric was computed, by a run's "protocols" key and the metric's name.
Protocols = Mapping[str, Mapping[str, str]]


class ScoreCommand(Command[JsonObject]):
    """Compute BLEU, self-BLEU and BLEU-F1 of a text file from any generator.

    Each file has one sentence per line.

    tavae score samples.txt --references test.txt
    tavae score rewritten.txt --references test.txt --train train.txt --sources originals.txt
    """

    name = "score"
    summary = "compute BLEU and diversity metrics of a text file"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("samples", type=Path, metavar="SAMPLES", help="the generated sentences")
        parser.add_argument(
            "--references",
            type=Path,
            metavar="FILE",
            required=True,
            help="the reference sentences for BLEU",
        )
        parser.add_argument(
            "--train",
            type=Path,
            metavar="FILE",
            help="the training sentences; adds the metrics novelty and copied",
        )
        parser.add_argument(
            "--sources",
            type=Path,
            metavar="FILE",
            help="the source sentence of each sample; adds their overlap as BLEU and chrF",
        )
        parser.add_argument(
            "--pretokenized", action="store_true", help="split on spaces only, and do not lowercase"
        )

    def run(self, args: Namespace) -> JsonObject:
        from tavae_dist.evaluation.score_files import score_files

        return score_files(
            args.samples, args.references, args.train, args.sources, args.pretokenized
        )

    def render(self, result: JsonObject) -> str:
        table = format_metric_table({name: result[name] for name in result["protocols"]})
        return f"{table}\n\nBLEU: {result['protocols']['bleu_4']}"


class QueryResult(TypedDict):
    runs: NotRequired[Sequence[TableRow]]  # without --group
    groups: NotRequired[Sequence[TableRow]]  # with --group: one row per configuration
    sweeps: Sequence[TableRow]
    protocols: Protocols
    metrics: NotRequired[list[str]]  # the names in --metrics
    csv: NotRequired[str]  # with --csv /dev/stdout: the text that is printed instead of the table


class ResultsCommand(Command[QueryResult]):
    """Update the results database from the run directories, and print the runs' metrics.

    The table has the main metrics. --json and --csv have all of them.

    tavae results output=runs
    tavae results model=tavae data=ptb,coco model.flow_depth=10 --group --csv table.csv
    tavae results sweep=tavae --sort valid_objective --metrics valid_objective,ppl
    tavae results database=postgresql://lab@db.example/results
    """

    name = "results"
    summary = "print the metrics of runs"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_overrides_argument(
            parser, "output=DIR, database=URL, and filters on id, status, sweep or any config key"
        )
        parser.add_argument(
            "--group",
            action="store_true",
            help="print the mean ± standard deviation over the seeds of each configuration",
        )
        parser.add_argument("--metrics", metavar="A,B", help="include only these metrics")
        parser.add_argument("--sort", metavar="METRIC", help="sort by this metric, ascending")
        parser.add_argument(
            "--csv",
            type=make_absolute,
            metavar="FILE",
            help="also write a CSV file with one row per run and metric (/dev/stdout: no table)",
        )
        add_force_argument(parser)

    def run(self, args: Namespace) -> QueryResult:
        filters = parse_overrides(args.overrides)
        output_directory = pop_output_directory(filters)
        database_url = filters.pop("database", os.environ.get("TAVAE_DATABASE"))
        prints_csv = bool(args.csv) and _check_csv_path(args.csv, args.force, args.json)
        runs, sweeps, protocols = _query_database(
            output_directory, str(database_url) if database_url else None, filters
        )
        metric_names = [name.strip() for name in args.metrics.split(",")] if args.metrics else []
        for name in filter(None, [*metric_names, args.sort]):
            if runs and not any(name in run["metrics"] for run in runs):
                raise InputError(
                    f"No selected run has a metric {name}. "
                    "`tavae results --json` lists the metrics."
                )
        rows: Sequence[TableRow] = runs
        if args.group:
            from tavae_dist.storage.database.queries import group_by_configuration

            rows = group_by_configuration(runs)
        if args.sort:
            rows = sorted(rows, key=lambda row: _get_sort_key(row, args.sort))
        if metric_names:
            rows = [{**row, "metrics": _select_metrics(row, metric_names)} for row in rows]

        result: QueryResult
        if args.group:
            result = {"sweeps": sweeps, "protocols": protocols, "groups": rows}
        else:
            result = {"runs": rows, "sweeps": sweeps, "protocols": protocols}
        if metric_names:
            result["metrics"] = metric_names
        if args.csv:
            from tavae_dist.report.destination import write_files

            content = _render_csv(rows, protocols)
            if prints_csv:
                result["csv"] = content.decode()
            else:
                write_files({args.csv: content}, args.force)
        return result

    def render(self, result: QueryResult) -> str:
        if "csv" in result:
            return result["csv"].removesuffix("\n")  # `print` adds it
        rows = result.get("runs", result.get("groups"))
        if not rows:
            return NO_RUNS_MESSAGE
        metric_names = result.get("metrics", [*METRIC_COLUMNS, "valid_objective"])
        notes = WarningNotes()
        table_rows = []
        has_partial_mean = False
        for row in rows:
            cells = _select_metrics(row, metric_names)
            if _is_group(row):
                seed_count = len(row["seeds"])
                has_partial_mean |= any(summary["n"] < seed_count for summary in cells.values())
                cells = {name: format_mean_and_std(cells[name], seed_count) for name in cells}
                cells |= {"n": seed_count, "unfinished": row["unfinished"] or None}
                cells["warnings"] = notes.add_runs(row["warnings_by_run"], seed_count)
            else:
                cells["warnings"] = notes.add_runs({row["id"]: row["warnings"]})
            table_rows.append({**row, **cells})
        sections = [
            format_run_table(table_rows, ("n", "unfinished", "warnings", *metric_names)),
            format_warning_notes(notes),
            f"{_LEGEND}\n{_PARTIAL_MEAN_LEGEND}" if has_partial_mean else _LEGEND,
        ]
        if sweep_rows := [{**sweep, "sweep": sweep["id"]} for sweep in result["sweeps"]]:
            sections.append(format_table(sweep_rows, ("sweep", "name", "trials", "status")))
        return "\n\n".join(filter(None, sections))

    def to_json(self, result: QueryResult) -> str:
        return orjson.dumps(result).decode()  # the json module takes a second for 10,000 runs


class ReportCommand(Command[JsonObject]):
    """Write the tables and plots of all runs as one HTML page, and as Markdown, LaTeX and CSV.

    tavae report output=runs
    """

    name = "report"
    summary = "write tables and plots as HTML, Markdown, LaTeX and CSV"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_output_argument(parser)
        parser.add_argument(
            "--to",
            type=make_absolute,
            dest="report_directory",
            metavar="DIR",
            help="the directory to write the report to (default: <output>/report)",
        )
        add_force_argument(parser)

    def run(self, args: Namespace) -> JsonObject:
        output_directory = parse_output_directory(args.overrides)  # fails before the slow imports
        from tavae_dist.launch.status import JobStatusResolver
        from tavae_dist.report.build import write_report

        report_directory = args.report_directory or output_directory / "report"
        resolve_state = JobStatusResolver().resolve_state
        return write_report(output_directory, report_directory, resolve_state, args.force)

    def render(self, result: JsonObject) -> str:
        summary = f"{result['tables']} tables and {result['figures']} plots."
        if result["sweeps"]:
            summary += f" Sweeps: {result['sweeps']}."
        if result["runs"]:
            run_counts = ", ".join(f"{count} {status}" for status, count in result["runs"].items())
            summary += f" Runs: {run_counts}."
        return "\n".join([summary, *result["files"].values()])


def _query_database(
    output_directory: Path, database_url: str | None, filters: Mapping[str, object]
) -> tuple[Sequence["RunRow"], Sequence[TableRow], Protocols]:
    """Index `output_directory`. Return the runs that match `filters`, the sweeps and protocols."""
    from tavae_dist.launch.status import JobStatusResolver
    from tavae_dist.storage.database import queries
    from tavae_dist.storage.database.connection import FILE_NAME, open_database
    from tavae_dist.storage.database.index import synchronize_index
    from tavae_dist.storage.run_directory import RunDirectory
    from tavae_dist.storage.sweep_directory import SweepDirectory

    if not (
        database_url
        or (output_directory / FILE_NAME).exists()
        or RunDirectory.list_all(output_directory)
        or SweepDirectory.list_all(output_directory)
    ):
        return [], [], {}  # without creating an empty database
    with open_database(output_directory, database_url) as connection:
        synchronize_index(connection, output_directory, JobStatusResolver().resolve_state)
        # Commit first, so that an invalid filter cannot roll the update back, and so that the
        # queries do not block other writers.
        connection.commit()
        runs = queries.list_runs(connection, filters)
        protocols = queries.query_protocols(connection, (run["protocols"] for run in runs))
        return runs, queries.list_sweeps(connection), protocols


def _is_group(row: TableRow) -> bool:
    """Return whether `row` aggregates seeds, so that each of its metrics is a `MetricSummary`."""
    return "seeds" in row


def _select_metrics(row: TableRow, names: Sequence[str]) -> dict[str, Any]:
    metrics = row["metrics"]
    return {name: metrics[name] for name in names if name in metrics}


def _get_sort_key(row: TableRow, metric_name: str) -> tuple[bool, float]:
    """Return a key that orders rows by the metric, with the rows that lack it first."""
    value = row["metrics"].get(metric_name)
    if value is None:
        return False, 0.0
    return True, value["mean"] if _is_group(row) else value


def _check_csv_path(path: Path, force: bool, prints_json: bool) -> bool:
    """Raise `InputError` unless `path` may be written. Return whether it is standard output."""
    from tavae_dist.report.destination import check_paths, find_file_descriptor

    check_paths([path], force)
    is_standard_output = find_file_descriptor(path) == _STANDARD_OUTPUT_DESCRIPTOR
    if is_standard_output and prints_json:
        raise InputError(f"--csv {path} and --json both write to standard output. Remove one.")
    return is_standard_output


def _render_csv(rows: Sequence[TableRow], protocols: Protocols) -> bytes:
    from tavae_dist.report.formats import render_csv

    csv_rows = (cells for row in rows for cells in _build_csv_rows(row, protocols))
    return render_csv((*_CSV_RUN_COLUMNS, *_CSV_METRIC_COLUMNS, "warnings"), csv_rows)


def _build_csv_rows(row: TableRow, protocols: Protocols) -> Iterator[list[object]]:
    """Yield a CSV row for each metric of a run or group, or a single row if it has no metrics."""
    run_cells = [row.get(column) for column in _CSV_RUN_COLUMNS]
    protocol_keys = row["protocols"] if _is_group(row) else [row["protocols"]]
    warnings = " | ".join(row["warnings"])
    if not row["metrics"]:
        yield [*run_cells, *(None for _ in _CSV_METRIC_COLUMNS), warnings]
    for name, value in row["metrics"].items():
        summary = value if _is_group(row) else {"mean": value, "sd": None, "n": 1}
        distinct_protocols = dict.fromkeys(
            protocols[key][name] for key in protocol_keys if name in protocols[key]
        )
        protocol = " | ".join(distinct_protocols)
        yield [*run_cells, name, summary["mean"], summary["sd"], summary["n"], protocol, warnings]
