"""Synchronization of the database with one output directory.

The rows of other output directories in a shared database are not modified.
"""

import json
import logging
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import orjson
import sqlalchemy as sa

from tavae_dist.config.overrides import flatten_config
from tavae_dist.errors import InputError
from tavae_dist.files import hash_json, read_json_lines, write_bytes
from tavae_dist.storage.base_directory import RunOrSweepDirectory, RunState
from tavae_dist.storage.database import schema
from tavae_dist.storage.database.connection import OUTPUT_ID_FILE_NAME
from tavae_dist.storage.records import RungRecord, RunResult
from tavae_dist.storage.run_directory import RunDirectory, summarize_record
from tavae_dist.storage.sweep_directory import SweepDirectory

log = logging.getLogger(__name__)

Row = dict[str, object]  # values by column name
RowsByTable = dict[sa.Table, list[Row]]
StateResolver = Callable[[RunOrSweepDirectory], RunState]

_DIRECTORIES_PER_INSERT = 200
_STATE_COLUMNS = ("status", "step", "steps", "error")
# These statuses change only when the directory's files do. The others also depend on SLURM's queue.
_STABLE_STATUSES = ("done", "paused")
# The keys of `BestTrial` that the column `sweeps.best` stores.
_BEST_TRIAL_KEYS = ("corpora", "trial", "settings", "objective", "retrained_objective", "config")


def synchronize_index(
    connection: sa.Connection, output_directory: Path, resolve_state: StateResolver
) -> None:
    """Insert, update and delete rows to match the runs and sweeps in `output_directory`."""
    if not output_directory.is_dir():
        return
    indexer = _Indexer(connection, output_directory, resolve_state)
    indexer.register_output_directory()
    indexer.synchronize_directories(
        RunDirectory,
        schema.runs,
        [schema.settings, schema.metrics, schema.history, schema.provenance],
        indexer.build_run_rows,
    )
    indexer.synchronize_directories(
        SweepDirectory, schema.sweeps, [schema.trials], indexer.build_sweep_rows
    )


def _get_or_create_output_id(connection: sa.Connection, output_directory: Path) -> str:
    """Return the id that is stored in `output_directory`.

    Unlike the path, it survives a move and differs between machines that use the same path. A
    read-only directory without one gets an id from its path and inode, which is stored once the
    directory is writable, so that a shared database does not list its runs twice.
    """
    path = output_directory / OUTPUT_ID_FILE_NAME
    if not path.exists():
        derived_id = hash_json([str(output_directory.resolve()), output_directory.stat().st_ino])
        if not os.access(output_directory, os.W_OK):
            return derived_id
        is_indexed = connection.scalar(
            sa.select(sa.exists().where(schema.outputs.c.output == derived_id))
        )
        write_bytes(path, (derived_id if is_indexed else uuid.uuid4().hex).encode())
    return path.read_text()


class _Indexer:
    """The writer of one output directory's rows."""

    def __init__(
        self, connection: sa.Connection, output_directory: Path, resolve_state: StateResolver
    ) -> None:
        self._connection = connection
        self._output_directory = output_directory
        self._output_id = _get_or_create_output_id(connection, output_directory)
        self._resolve_state = resolve_state
        self._protocol_keys = set(connection.scalars(sa.select(schema.protocols.c.protocols)))

    def register_output_directory(self) -> None:
        """Insert the row in `outputs`, or update its path in case the directory has moved."""
        outputs, path = schema.outputs, str(self._output_directory)
        update = outputs.update().where(outputs.c.output == self._output_id).values(path=path)
        if not self._connection.execute(update).rowcount:
            self._connection.execute(outputs.insert(), {"output": self._output_id, "path": path})

    def synchronize_directories[Directory: RunOrSweepDirectory](
        self,
        directory_class: type[Directory],
        main_table: sa.Table,
        child_tables: Sequence[sa.Table],
        build_rows: Callable[[Directory], RowsByTable],
    ) -> None:
        """Reindex the new and modified directories of `directory_class`, and drop the deleted ones.

        `main_table` has one row per directory. `child_tables` refer to that row through the key
        column named `directory_class.KIND`. `build_rows` returns one directory's rows for them all.
        """
        kind = directory_class.KIND
        parent_directory = self._output_directory / directory_class.PARENT_NAME
        stamp: sa.ColumnElement[Any] = main_table.c.stamp
        if main_table is schema.runs:  # a row without warnings is stale, whatever its stamp
            stamp = sa.case((main_table.c.warnings.is_not(None), stamp)).label("stamp")
        query = sa.select(stamp, *main_table.c["folder", *_STATE_COLUMNS])
        query = query.where(main_table.c.output == self._output_id)
        # The loop removes the unmodified directories, which leaves the modified and deleted ones.
        stale_rows = {row.folder: row for row in self._connection.execute(query)}
        unindexed = []
        for name, signature in _scan_signatures(parent_directory, kind):
            row = stale_rows.get(name)
            if row is None or row.stamp != signature:
                unindexed.append((directory_class(parent_directory / name), signature))
                continue
            del stale_rows[name]
            if row.status not in _STABLE_STATUSES:
                self._update_state(directory_class(parent_directory / name), main_table, row)

        if stale_rows:
            stale_keys = [{"stale_key": self._compute_row_key(name)} for name in stale_rows]
            for table in (*child_tables, main_table):
                delete = table.delete().where(table.c[kind] == sa.bindparam("stale_key"))
                self._connection.execute(delete, stale_keys)
        if len(unindexed) > _DIRECTORIES_PER_INSERT:
            log.info("Indexing %d %ss", len(unindexed), kind)
        for batch in batched(unindexed, _DIRECTORIES_PER_INSERT):
            self._insert_directories(batch, main_table, build_rows)

    def build_run_rows(self, directory: RunDirectory) -> RowsByTable:
        record, result = directory.read_record(), directory.read_result()
        config = record["config"]
        evaluation: RunResult | RungRecord | None
        if result:
            config = config | {"eval": result["eval"]}
            evaluation = result
        else:  # an unfinished run of a sweep has the metrics of its latest rung
            rungs = directory.read_rungs().values()
            evaluation = max(rungs, key=lambda rung: rung["step"], default=None)
        metrics = evaluation["metrics"] if evaluation else {}
        history = {
            (tag, event["step"]): value
            for event in read_json_lines(directory.metrics_file)
            for tag, value in event["scalars"].items()
            if tag.startswith("valid/") or tag.endswith("/loss")
        }
        run_row: Row = {
            **summarize_record(record),
            "variant": record["variant"],
            "metrics": orjson.dumps(metrics).decode(),
            "protocols": self._store_protocols(evaluation["protocols"]) if evaluation else None,
            "warnings": orjson.dumps(result["warnings"] if result else []).decode(),
        }
        provenance_columns = schema.provenance.columns.keys()
        return {
            schema.runs: [run_row],
            schema.settings: [
                {"key": key, "value": orjson.dumps(value).decode()}
                for key, value in flatten_config(config).items()
            ],
            schema.metrics: [{"name": name, "value": value} for name, value in metrics.items()],
            schema.history: [
                {"name": tag, "step": step, "value": value}
                for (tag, step), value in history.items()
            ],
            schema.provenance: [
                {column: entry.get(column) for column in provenance_columns}
                | {"start": index, "command": json.dumps(entry["command"])}
                for index, entry in enumerate(directory.read_provenance())
            ],
        }

    def build_sweep_rows(self, directory: SweepDirectory) -> RowsByTable:
        record, result = directory.read_record(), directory.read_result()
        sweep_row: Row = {
            "id": record["id"],
            "name": record["name"],
            "tune": json.dumps(record["tune"]),
            "search": json.dumps(record["search"]),
            "corpora": json.dumps(record["corpora"]),
            "best": None,
        }
        if result:
            sweep_row["best"] = json.dumps(
                [{key: best.get(key) for key in _BEST_TRIAL_KEYS} for best in result["best"]]
            )
        trial_rows: list[Row] = [
            {
                "trial": trial.number,
                "settings": json.dumps(trial.settings),
                "corpus": run.corpus,
                "fresh_seed": run.seed,
                "run": self._compute_row_key(run.folder) if run.folder else None,
                "status": run.get_status(record["tune"]["rungs"]),
                "rungs": len(run.scores),
                "objective": run.scores[-1]["objective"] if run.scores else None,
                "error": run.error,
            }
            for trial in directory.read_trials()
            for run in trial.runs
        ]
        return {schema.sweeps: [sweep_row], schema.trials: trial_rows}

    def _insert_directories[Directory: RunOrSweepDirectory](
        self,
        directories_with_signatures: Iterable[tuple[Directory, str]],
        main_table: sa.Table,
        build_rows: Callable[[Directory], RowsByTable],
    ) -> None:
        batch_rows: RowsByTable = defaultdict(list)
        for directory, signature in directories_with_signatures:
            try:
                directory_rows = build_rows(directory)
                state_columns = self._resolve_state_columns(directory)
            except InputError as error:
                log.warning("Skipping an unreadable %s: %s", directory.KIND, error)
                continue
            name = directory.path.name
            (main_row,) = directory_rows[main_table]
            main_row.update(state_columns, output=self._output_id, folder=name, stamp=signature)
            key_column = {directory.KIND: self._compute_row_key(name)}
            for table, rows in directory_rows.items():
                batch_rows[table] += [row | key_column for row in rows]
        for table, rows in batch_rows.items():
            if rows:
                # Bypass SQLAlchemy's parameter processing, because there can be millions of rows.
                statement = str(table.insert().compile(self._connection))
                self._connection.exec_driver_sql(statement, rows)

    def _update_state(
        self, directory: RunOrSweepDirectory, main_table: sa.Table, indexed_row: sa.Row[Any]
    ) -> None:
        state_columns = self._resolve_state_columns(directory)
        if any(getattr(indexed_row, name) != value for name, value in state_columns.items()):
            has_key = main_table.c[directory.KIND] == self._compute_row_key(directory.path.name)
            self._connection.execute(main_table.update().where(has_key).values(state_columns))

    def _resolve_state_columns(self, directory: RunOrSweepDirectory) -> Row:
        state = self._resolve_state(directory)
        return {name: getattr(state, name) for name in _STATE_COLUMNS}

    def _compute_row_key(self, directory_name: str) -> int:
        """Return the directory's primary key: a 60-bit hash, which fits a signed BIGINT."""
        return int(hash_json([self._output_id, directory_name])[:15], 16)

    def _store_protocols(self, protocols: dict[str, str]) -> str:
        """Insert `protocols` unless an equal mapping is stored, and return its key.

        The texts are long, and most runs on a corpus have the same ones.
        """
        key = hash_json(protocols)[:12]
        if protocols and key not in self._protocol_keys:
            self._protocol_keys.add(key)
            rows = [
                {"protocols": key, "name": metric, "protocol": protocol}
                for metric, protocol in protocols.items()
            ]
            self._connection.execute(schema.protocols.insert(), rows)
        return key


def _scan_signatures(parent_directory: Path, kind: str) -> Iterator[tuple[str, str]]:
    """Yield the name and signature of each run or sweep directory in `parent_directory`.

    The signature changes when the directory's files do. For speed, paths are strings, not `Path`s.
    """
    if not parent_directory.is_dir():
        return
    for entry in os.scandir(parent_directory):
        record_signature = _read_file_signature(f"{entry.path}/{kind}.json")
        if not record_signature:
            continue
        result_signature = _read_file_signature(f"{entry.path}/result.json")
        signatures = [record_signature, result_signature]
        if not result_signature:
            for name in ("state.json", "cancelled", "trials"):
                signatures.append(_read_file_signature(f"{entry.path}/{name}"))
        yield entry.name, " ".join(signatures)


def _read_file_signature(path: str) -> str:
    """Return the inode, modification time and size of `path`, or "" if it does not exist."""
    try:
        stat = os.stat(path)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        return ""
    return f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_size}"
