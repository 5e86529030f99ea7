"""The SQLite index that `tavae results` builds from the run directories."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import load_tensorboard_events

CHILD_TABLES = ("settings", "metrics", "history", "provenance")


@pytest.fixture
def run_directory(trained_run, tmp_path):
    """A copy of the trained run in the default output directory."""
    source = Path(trained_run["run_dir"])
    return shutil.copytree(source, tmp_path / "runs" / source.name)


@pytest.fixture
def database_file(run_directory):
    return run_directory.parent / "results.sqlite"


def execute_sql(database_file, sql):
    with closing(sqlite3.connect(database_file)) as connection, connection:
        return connection.execute(sql).fetchall()


def test_database_has_run_settings_metrics_history_and_provenance(
    tavae, run_directory, database_file, trained_run
):
    (run,) = tavae("results")["runs"]
    assert (run["id"], run["metrics"]) == (trained_run["id"], trained_run["metrics"])
    assert (run["model"], run["data"], run["status"]) == ("tavae", "requests", "done")
    assert "model.topics=4" in run["changes"].split()

    settings = dict(execute_sql(database_file, "SELECT key, value FROM settings"))
    assert settings["model.topics"] == "4"
    metrics = dict(execute_sql(database_file, "SELECT name, value FROM metrics"))
    assert metrics == trained_run["metrics"]
    sql = "SELECT name, protocol FROM runs JOIN protocols USING (protocols)"
    assert dict(execute_sql(database_file, sql)) == trained_run["protocols"]
    events = load_tensorboard_events(run_directory).Scalars("valid/ppl")
    assert events
    history = execute_sql(database_file, "SELECT step, value FROM history WHERE name = 'valid/ppl'")
    assert history == [(event.step, pytest.approx(event.value)) for event in events]
    provenance = execute_sql(database_file, "SELECT start, strategy, ranks FROM provenance")
    assert provenance == [(0, "single", 1)]
    assert f"{trained_run['metrics']['ppl']:.2f}" in tavae.run_text("results")


def test_index_is_rebuilt_after_deletion_and_tracks_run_changes(
    tavae, run_directory, database_file
):
    expected = tavae("results")
    assert len(expected["runs"]) == 1
    assert tavae("results") == expected
    database_file.unlink()
    assert tavae("results") == expected

    result_file = run_directory / "result.json"
    result = json.loads(result_file.read_text())
    result["metrics"]["ppl"] = 1.5
    result_file.write_text(json.dumps(result))
    assert tavae("results")["runs"][0]["metrics"]["ppl"] == 1.5
    for table in CHILD_TABLES:
        assert execute_sql(database_file, f"SELECT * FROM {table}")

    shutil.rmtree(run_directory)
    assert tavae("results")["runs"] == []
    for table in CHILD_TABLES:
        assert execute_sql(database_file, f"SELECT * FROM {table}") == []


def test_corrupt_run_is_skipped_with_warning(tavae, run_directory, caplog):
    corrupt_directory = shutil.copytree(run_directory, run_directory.with_name("copy"))
    (corrupt_directory / "run.json").write_text("{")
    for command in ("results", "status"):
        caplog.clear()
        assert [run["run_dir"] for run in tavae(command)["runs"]] == [str(run_directory)]
        assert f"{corrupt_directory}/run.json is corrupt" in caplog.text


def test_newer_or_corrupt_database_reports_error(tavae, database_file):
    tavae("results")
    execute_sql(database_file, "UPDATE schema_version SET version = 2")
    assert "format version 2" in tavae.run_expecting_error("results")
    database_file.write_text("not a database" * 20)
    assert "You can delete it" in tavae.run_expecting_error("results")


def test_missing_output_directory_lists_no_runs_and_creates_no_files(tavae, tmp_path):
    assert tavae("results")["runs"] == tavae("status")["runs"] == []
    assert not list(tmp_path.iterdir())
