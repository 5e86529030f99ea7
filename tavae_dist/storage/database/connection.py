"""Connections to the results database, an index that only `tavae results` writes.

Training jobs never open it, because SQLite's locks are unreliable across the nodes of a cluster.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock

from tavae_dist.errors import InputError, check_format_version
from tavae_dist.storage.database import schema

FILE_NAME = "results.sqlite"
OUTPUT_ID_FILE_NAME = ".output-id"
_ADVISORY_LOCK_KEY = int.from_bytes(b"tavae")
_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def open_database(output_directory: Path, postgres_url: str | None) -> Iterator[sa.Connection]:
    """Connect to `postgres_url` or, if it is None, to the SQLite file in `output_directory`.

    Other writers are locked out at least until the connection's first commit. If the SQLite file
    cannot be written, the connection is to a temporary copy.
    """
    sqlite_file = output_directory / FILE_NAME
    lock_file = output_directory / f".{FILE_NAME}.lock"
    is_read_only = not all(
        os.access(path, os.W_OK)
        for path in (output_directory, sqlite_file, lock_file)
        if path.exists()
    )
    engine_options: dict[str, Any] = {}
    if postgres_url:
        url = _parse_postgres_url(postgres_url)
        # `str` masks the URL's password, but not one in its query.
        display_name = str(url.set(drivername="postgresql", query={}))
    else:
        display_name = str(sqlite_file)
        url = sa.URL.create("sqlite", database=display_name)
        engine_options["paramstyle"] = "named"
        if is_read_only:
            engine_options["creator"] = lambda: _open_temporary_copy(sqlite_file)
    try:
        engine = sa.create_engine(url, poolclass=sa.NullPool, **engine_options)
    except ImportError:
        raise InputError(
            "The PostgreSQL driver is not installed. "
            "Run `python -m tavae_dist.install --extra postgres`."
        ) from None
    try:
        lock = nullcontext() if postgres_url or is_read_only else FileLock(lock_file)
        with lock, engine.connect() as connection:
            if postgres_url:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK_KEY)))
            _create_or_check_schema(connection, display_name)
            yield connection
    except sa.exc.DBAPIError as error:
        message = f"Cannot use the database {display_name} ({str(error.orig).strip()})."
        if not postgres_url:
            message += " You can delete it: `tavae results` rebuilds it from the run directories."
        raise InputError(message) from None


def _open_temporary_copy(sqlite_file: Path) -> sqlite3.Connection:
    """Return a database that is deleted on closing, with the rows of `sqlite_file` if it is usable.

    The rows are only a cache, so an empty database gives the same results.
    """
    connection = sqlite3.connect("")
    directory = sqlite_file.parent
    if not (directory / OUTPUT_ID_FILE_NAME).exists() and any(directory.glob("*/run.json")):
        return connection  # without the id, the stored rows would duplicate those of the runs
    try:
        with closing(sqlite3.connect(f"{sqlite_file.as_uri()}?mode=ro", uri=True)) as source:
            source.backup(connection)
        connection.execute("SELECT * FROM schema_version").fetchall()
    except sqlite3.Error:
        connection.close()
        return sqlite3.connect("")
    return connection


def _parse_postgres_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if not url or url.get_backend_name() not in ("postgres", "postgresql"):
        # The message omits `text`, which may contain a password.
        raise InputError("database= must be a PostgreSQL URL, such as postgresql://user@host/name.")
    query = {"connect_timeout": str(_CONNECT_TIMEOUT_SECONDS), **url.query}
    return url.set(drivername="postgresql+psycopg", query=query)


def _create_or_check_schema(connection: sa.Connection, display_name: str) -> None:
    table_names = sa.inspect(connection).get_table_names()
    if schema.version.name not in table_names:
        if table_names and connection.dialect.name == "sqlite":
            raise InputError(
                f"{display_name} is a database that tavae did not create. Rename or move it."
            )
        schema.version.create(connection)
    stored_version = connection.scalar(sa.select(schema.version))
    if stored_version is None:
        schema.metadata.create_all(connection)
        connection.execute(schema.version.insert(), {"version": schema.VERSION})
    else:
        check_format_version(stored_version, schema.VERSION, display_name)
        _add_warnings_column(connection)


def _add_warnings_column(connection: sa.Connection) -> None:
    """Add `runs.warnings` if the database lacks it. Indexing then fills it for each run."""
    with connection.exec_driver_sql("SELECT * FROM runs LIMIT 0") as result:
        column_names = list(result.keys())
    if "warnings" not in column_names:
        connection.exec_driver_sql("ALTER TABLE runs ADD COLUMN warnings TEXT")
