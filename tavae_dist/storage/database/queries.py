"""Queries of the results database: filtered runs, sweeps, and runs grouped over seeds."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, TypedDict, cast

import orjson
import sqlalchemy as sa

from tavae_dist.errors import InputError
from tavae_dist.storage.aggregation import aggregate_over_seeds
from tavae_dist.storage.database.schema import outputs, protocols, runs, settings, sweeps, trials
from tavae_dist.storage.records import MetricSummary, SearchDimension, TuneSettings
from tavae_dist.storage.run_warnings import list_distinct_warnings

# The columns that are equal for all seeds of one configuration.
_CONFIGURATION_COLUMNS = ("model", "data", "recipe", "changes", "variant", "fingerprint")
_RUN_COLUMNS = (
    "id",
    *_CONFIGURATION_COLUMNS,
    "seed",
    "status",
    "step",
    "steps",
    "error",
    "protocols",
    "warnings",
)
_UNKNOWN_WARNINGS = (
    "The warnings of this run are unknown, because an earlier release indexed it. "
    "Run `tavae results` with this release on its output directory."
)


class _ConfigurationColumns(TypedDict):
    model: str
    data: str
    recipe: str
    changes: str
    variant: str
    fingerprint: str


class RunRow(_ConfigurationColumns):
    """An entry of "runs" in `tavae results --json`."""

    id: str
    seed: int
    status: str
    step: int
    steps: int | None
    error: str | None
    protocols: str | None  # a key for `query_protocols`; None if the run has no metrics
    warnings: list[str]
    run_dir: str
    metrics: dict[str, float]


class GroupRow(_ConfigurationColumns):
    """An entry of "groups" in `tavae results --group --json`."""

    seeds: list[int]  # the seeds of the finished runs
    unfinished: int  # the number of other seeds
    metrics: dict[str, MetricSummary]
    protocols: list[str | None]  # the distinct `RunRow.protocols` of the finished runs
    warnings: list[str]  # the distinct warnings of the finished runs
    warnings_by_run: dict[str, list[str]]  # by run id, for the runs that have any


class SweepRow(TypedDict):
    """An entry of "sweeps" in `tavae results --json`."""

    id: str
    name: str
    status: str
    error: str | None
    trials: int  # the number of started trials
    sweep_dir: str
    tune: TuneSettings
    search: dict[str, SearchDimension]
    best: list[dict[str, Any]]  # each has a subset of the keys of `BestTrial`


def list_runs(connection: sa.Connection, filters: Mapping[str, object]) -> list[RunRow]:
    """Return the runs that match all `filters`. A value may be a list of alternatives."""
    query = (
        sa.select(*runs.c[_RUN_COLUMNS], outputs.c.path + "/" + runs.c.folder, runs.c.metrics)
        .join_from(runs, outputs)
        .where(*(_build_condition(connection, key, value) for key, value in filters.items()))
    )
    keys = (*_RUN_COLUMNS, "run_dir", "metrics")
    run_rows = []
    for values in connection.execute(query):
        row = dict(zip(keys, values, strict=True))
        row["metrics"] = orjson.loads(row["metrics"])
        row["warnings"] = _decode_warnings(row["warnings"], row["status"])
        run_rows.append(row)
    # Sort in Python, because PostgreSQL's collation differs from SQLite's.
    run_rows.sort(key=itemgetter("model", "data", "recipe", "changes", "seed", "run_dir"))
    return cast(list[RunRow], run_rows)


def list_sweeps(connection: sa.Connection) -> list[SweepRow]:
    query = sa.select(sweeps, outputs.c.path).join_from(sweeps, outputs)
    return [
        SweepRow(
            id=row["id"],
            name=row["name"],
            status=row["status"],
            error=row["error"],
            trials=row["step"],
            sweep_dir=f"{row['path']}/sweeps/{row['folder']}",
            tune=json.loads(row["tune"]),
            search=json.loads(row["search"]),
            best=json.loads(row["best"] or "[]"),
        )
        for row in connection.execute(query.order_by(sweeps.c.name, sweeps.c.id)).mappings()
    ]


def query_protocols(
    connection: sa.Connection, keys: Iterable[str | None]
) -> dict[str, dict[str, str]]:
    """Return, for each `RunRow.protocols` in `keys`, the protocol texts by metric name."""
    protocols_by_key: dict[str, dict[str, str]] = {key: {} for key in keys if key}
    for key, metric, protocol in connection.execute(sa.select(protocols)):
        if key in protocols_by_key:
            protocols_by_key[key][metric] = protocol
    return protocols_by_key


def group_by_configuration(run_rows: Sequence[RunRow]) -> list[GroupRow]:
    """Aggregate the metrics of each configuration's finished runs over seeds.

    A run that exists in several output directories counts once.
    """
    get_configuration = itemgetter(*_CONFIGURATION_COLUMNS)
    runs_by_configuration = defaultdict(list)
    for run in run_rows:
        runs_by_configuration[get_configuration(run)].append(run)
    groups = []
    for configuration, group_runs in runs_by_configuration.items():
        finished_by_seed = {run["seed"]: run for run in group_runs if run["status"] == "done"}
        finished_runs = finished_by_seed.values()
        warnings_by_run = {run["id"]: run["warnings"] for run in finished_runs if run["warnings"]}
        groups.append(
            dict(
                zip(_CONFIGURATION_COLUMNS, configuration, strict=True),
                seeds=list(finished_by_seed),
                unfinished=len({run["seed"] for run in group_runs}) - len(finished_by_seed),
                metrics=aggregate_over_seeds(run["metrics"] for run in finished_runs),
                protocols=list(dict.fromkeys(run["protocols"] for run in finished_runs)),
                warnings=list_distinct_warnings(warnings_by_run),
                warnings_by_run=warnings_by_run,
            )
        )
    return cast(list[GroupRow], groups)


def _decode_warnings(column_value: str | None, status: str) -> list[str]:
    if column_value is None:
        return [_UNKNOWN_WARNINGS] if status == "done" else []
    return orjson.loads(column_value)


def _build_condition(connection: sa.Connection, key: str, value: object) -> sa.ColumnElement[bool]:
    """Return the condition on `runs` for the filter `key=value`."""
    items = _split_filter_value(key, value)
    # The unsplit text is an alternative too, because a value may contain commas and brackets.
    alternatives = [*items, str(value)] if value is not None else items
    if key in ("model", "data", "status", "fingerprint", "variant"):
        return runs.c[key].in_(alternatives)
    if key == "id":
        return sa.or_(*(runs.c.id.startswith(text, autoescape=True) for text in alternatives))
    if key == "sweep":
        matches_sweep = sa.or_(
            sweeps.c.name.in_(alternatives),
            sweeps.c.folder.in_(alternatives),
            *(sweeps.c.id.startswith(text, autoescape=True) for text in alternatives),
        )
        return runs.c.run.in_(sa.select(trials.c.run).join(sweeps).where(matches_sweep))
    has_setting = sa.exists().where(settings.c.run == runs.c.run, settings.c.key == key)
    if not connection.scalar(sa.select(runs.c.run).where(has_setting).limit(1)):
        raise InputError(
            f"No run has a setting {key}. Filter by id, status, sweep or a config key."
        )
    encodings = [encoding for text in alternatives for encoding in _list_json_encodings(text)]
    with suppress(ValueError):  # `items` can also be the whole value of a list of numbers
        encodings.append(orjson.dumps([float(item) for item in items]).decode())
    return has_setting.where(settings.c.value.in_(encodings))


def _split_filter_value(key: str, value: object) -> list[str]:
    """Return the items of a list literal or of comma-separated text."""
    if value is None:
        return ["null"]
    if str(value).startswith("["):
        from tavae_dist.config.literals import parse_names  # imports PyYAML, which is slow

        with suppress(InputError):  # other text that starts with a bracket can be a corpus's name
            return parse_names(key, value)
    return [text.strip() for text in str(value).split(",")]


def _list_json_encodings(text: str) -> list[str]:
    """Return the values of `settings.value` that the filter value `text` matches.

    `text` can be a string, a boolean, null or a number. The numbers 1, 1.0 and 1e0 are equal.
    """
    encodings = [json.dumps(text, ensure_ascii=False), text.lower()]
    with suppress(ValueError):
        number = float(text)
        if math.isfinite(number):
            encodings.append(orjson.dumps(number).decode())
            if number.is_integer():
                encodings.append(str(int(number)))
    return encodings
