"""The tables of the results database. docs/results.md describes them.

Column names that need a definition:

- `output`: the id of an output directory, from its file .output-id.
- `folder`: the name of a run or sweep directory.
- `stamp`: the inodes, modification times and sizes of a directory's files when it was indexed.
- `protocols`: the hash of one run's mapping from metric name to protocol text.
- `warnings`: a JSON list. It is NULL in a row from a release that did not have this column.
- `start`: the index of an entry in provenance.json.
- `fresh_seed`: `TrialRun.seed`, which is NULL except for a best trial's retraining runs.
"""

from typing import Any

import sqlalchemy as sa

# Adding a nullable column does not change it, so releases can share a database.
VERSION = 1

metadata = sa.MetaData()

_Columns = list[sa.Column[Any]]
_ColumnType = type[sa.types.TypeEngine[Any]]


def _define_required(column_type: _ColumnType, *names: str) -> _Columns:
    return [sa.Column(name, column_type, nullable=False) for name in names]


def _define_nullable(column_type: _ColumnType, *names: str) -> _Columns:
    return [sa.Column(name, column_type) for name in names]


def _define_primary_key(column_type: _ColumnType, *names: str) -> _Columns:
    return [sa.Column(name, column_type, primary_key=True, autoincrement=False) for name in names]


def _define_foreign_key(name: str, *, primary_key: bool) -> _Columns:
    """Define the column `name`, which refers to the column `name` of the table `<name>s`."""
    target = sa.ForeignKey(f"{name}s.{name}")
    return [sa.Column(name, target, primary_key=primary_key, index=not primary_key, nullable=False)]


def _define_table(name: str, *column_groups: _Columns) -> sa.Table:
    columns = [column for group in column_groups for column in group]
    # With a rowid, SQLite would store a composite key twice: in the table and in its index.
    has_composite_key = sum(column.primary_key for column in columns) > 1
    return sa.Table(name, metadata, *columns, sqlite_with_rowid=not has_composite_key)


version = _define_table("schema_version", _define_required(sa.Integer, "version"))
outputs = _define_table(
    "outputs",
    _define_primary_key(sa.Text, "output"),
    _define_required(sa.Text, "path"),
)
runs = _define_table(
    "runs",
    _define_primary_key(sa.BigInteger, "run"),
    _define_foreign_key("output", primary_key=False),
    _define_required(sa.Text, "folder", "id", "variant", "model", "data", "fingerprint", "recipe"),
    _define_required(sa.Text, "changes", "status", "stamp", "metrics"),
    _define_required(sa.BigInteger, "seed", "step"),
    _define_nullable(sa.BigInteger, "steps"),
    _define_nullable(sa.Text, "error", "protocols", "warnings"),
)
settings = _define_table(
    "settings",
    _define_foreign_key("run", primary_key=True),
    _define_primary_key(sa.Text, "key"),
    _define_required(sa.Text, "value"),
)
metrics = _define_table(
    "metrics",
    _define_foreign_key("run", primary_key=True),
    _define_primary_key(sa.Text, "name"),
    _define_required(sa.Double, "value"),
)
protocols = _define_table(
    "protocols",
    _define_primary_key(sa.Text, "protocols", "name"),
    _define_required(sa.Text, "protocol"),
)
history = _define_table(
    "history",
    _define_foreign_key("run", primary_key=True),
    _define_primary_key(sa.Text, "name"),
    _define_primary_key(sa.BigInteger, "step"),
    _define_required(sa.Double, "value"),
)
provenance = _define_table(
    "provenance",
    _define_foreign_key("run", primary_key=True),
    _define_primary_key(sa.Integer, "start"),
    _define_nullable(sa.Text, "started", "command", "version", "source_hash", "python", "torch"),
    _define_nullable(sa.Text, "host", "slurm_job", "device", "strategy"),
    _define_nullable(sa.BigInteger, "from_step", "threads", "zero", "ranks"),
)
sweeps = _define_table(
    "sweeps",
    _define_primary_key(sa.BigInteger, "sweep"),
    _define_foreign_key("output", primary_key=False),
    _define_required(sa.Text, "folder", "id", "name", "tune", "search", "corpora"),
    _define_required(sa.Text, "status", "stamp"),
    _define_required(sa.BigInteger, "step"),
    _define_nullable(sa.BigInteger, "steps"),
    _define_nullable(sa.Text, "error", "best"),
)
trials = _define_table(
    "trials",
    _define_foreign_key("sweep", primary_key=False),
    _define_required(sa.Integer, "trial", "rungs"),
    _define_required(sa.Text, "corpus", "settings", "status"),
    _define_nullable(sa.BigInteger, "run", "fresh_seed"),
    _define_nullable(sa.Double, "objective"),
    _define_nullable(sa.Text, "error"),
)
