"""Filters, grouping and CSV export of `tavae results`, on SQLite and on a PostgreSQL server."""

import csv
import json
import os
import shutil
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from simulated_sweep import create_sweep, simulate_sweep
from support import TAVAE_COMMAND, run_json

# The perplexity by seed and flow depth; None is an unfinished run. A run's id is "<seed><depth>".
PPL_BY_RUN = {(0, 2): 20.0, (1, 2): 23.0, (2, 2): 29.0, (0, 5): 10.0, (3, 2): None}


@pytest.fixture(scope="module")
def create_postgres_database():
    """A function that creates a database and returns its URL. The server has only a Unix socket."""
    bin_directory = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if os.geteuid() != 0 or not bin_directory:
        pytest.skip("needs root and Debian's postgresql package")
    with tempfile.TemporaryDirectory(dir="/tmp") as server_directory:
        shutil.chown(server_directory, "postgres")

        def run_program(program, *arguments):
            subprocess.run(
                [bin_directory / program, *arguments],
                check=True,
                user="postgres",
                stdout=subprocess.DEVNULL,
                cwd=server_directory,
            )

        def create_database(name):
            run_program("createdb", "--host", server_directory, name)
            return f"postgresql://postgres@/{name}?host={server_directory}"

        run_program("initdb", "--no-sync", "--encoding=UTF8", "data")
        server_options = f"-k {server_directory} -c listen_addresses="
        run_program("pg_ctl", "-D", "data", "-o", server_options, "start")
        yield create_database
        run_program("pg_ctl", "-D", "data", "-m", "immediate", "stop")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.server)])
def query_results(request, tavae, trained_run, tmp_path, monkeypatch):
    """A function that runs `tavae results` on the runs of `PPL_BY_RUN`, with each backend."""
    if request.param == "postgres":
        url = request.getfixturevalue("create_postgres_database")(tmp_path.name)
        monkeypatch.setenv("TAVAE_DATABASE", url)
    write_runs(trained_run, tmp_path / "runs")
    return partial(tavae, "results")


def write_runs(trained_run, output_directory):
    """Write an edited copy of `trained_run` for each entry of `PPL_BY_RUN`."""
    ignore = shutil.ignore_patterns("*.safetensors", "events*")
    for (seed, flow_depth), ppl in PPL_BY_RUN.items():
        run_id = f"{seed}{flow_depth}"
        run_directory = output_directory / f"tavae-requests-{run_id}"
        shutil.copytree(trained_run["run_dir"], run_directory, ignore=ignore)
        record_file, result_file = run_directory / "run.json", run_directory / "result.json"

        record = json.loads(record_file.read_text())
        # The corpus name starts like a spreadsheet formula, which the CSV export must escape.
        record |= {"id": run_id, "variant": str(flow_depth), "data": "=requests"}
        record["config"]["seed"] = seed
        record["config"]["model"]["flow_depth"] = flow_depth
        record_file.write_text(json.dumps(record))

        if ppl is None:
            result_file.unlink()
            (run_directory / "state.json").write_text('{"status": "stopped"}')
        else:
            result = json.loads(result_file.read_text())
            result["metrics"]["ppl"] = ppl
            result_file.write_text(json.dumps(result))


def test_filters_select_matching_runs(query_results, tavae):
    def query_ids(*arguments):
        return [run["id"] for run in query_results(*arguments)["runs"]]

    assert query_ids("model.flow_depth=5") == ["05"]
    assert query_ids("model.flow_depth=5.0", "model=tavae") == ["05"]
    assert query_ids("seed=1,2", "model.lambda_s=1", "recipe=quick") == ["12", "22"]
    assert query_ids("status=stopped", "model.seed_words=null", "model.topic_bias=False") == ["32"]
    assert query_ids("data=' OR 1=1 --") == query_ids("id=%") == []
    assert query_ids("--sort", "ppl") == ["32", "05", "02", "12", "22"]
    message = tavae.run_expecting_error("results", "model.flowdepth=5")
    assert "No run has a setting model.flowdepth" in message
    assert "has a metric pp" in tavae.run_expecting_error("results", "--sort", "pp")


def test_groups_aggregate_finished_seeds_and_export_to_csv(
    query_results, trained_run, tavae, tmp_path
):
    output = query_results("--group", "--sort=ppl", "--metrics=ppl", "--csv=groups.csv")
    depth_5_group, depth_2_group = output["groups"]
    assert depth_5_group["metrics"] == {"ppl": {"mean": 10, "sd": None, "n": 1}}
    expected_std = pytest.approx(statistics.stdev([20, 23, 29]))
    assert depth_2_group["metrics"] == {"ppl": {"mean": 24, "sd": expected_std, "n": 3}}
    assert (depth_2_group["seeds"], depth_2_group["unfinished"]) == ([0, 1, 2], 1)
    assert "24.00 ± 4.58" in tavae.run_text("results", "--group")
    with (tmp_path / "groups.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [
            (row["data"], row["value"], row["n"], row["protocol"]) for row in csv.DictReader(file)
        ]
    protocol = trained_run["protocols"]["ppl"]
    assert rows == [("'=requests", "10.0", "1", protocol), ("'=requests", "24.0", "3", protocol)]


def test_index_tracks_state_changes_and_sweep_trials(query_results, tmp_path):
    assert query_results("id=32")["runs"][0]["status"] == "stopped"
    (tmp_path / "runs" / "tavae-requests-32" / "cause.txt").write_text("Disk full.")
    (run,) = query_results("id=32")["runs"]
    assert (run["status"], run["error"]) == ("failed", "Disk full.")

    sweep = create_sweep(tmp_path / "runs", trials=2)
    assert query_results("sweep=toy")["runs"] == []
    planner, _ = simulate_sweep(sweep)
    trial = planner.trials[1]
    trial.runs[0].folder = "tavae-requests-12"
    sweep.write_trial(trial)
    for name_or_id_prefix in ("0123", "toy"):
        output = query_results(f"sweep={name_or_id_prefix}")
        assert [run["id"] for run in output["runs"]] == ["12"]
        assert output["sweeps"][0]["name"] == "toy"


@pytest.mark.server
def test_output_directories_share_postgres_database(
    create_postgres_database, trained_run, tavae, tmp_path
):
    database_argument = f"database={create_postgres_database('lab')}"
    for name in ("first", "second"):
        write_runs(trained_run, tmp_path / name)
    commands = [
        [*TAVAE_COMMAND, "results", database_argument, f"output={name}"]
        for name in ("first", "second", "first")
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_json, commands))
    assert len(tavae("results", database_argument)["runs"]) == 10
    groups = tavae("results", database_argument, "--group")["groups"]
    assert sorted(len(group["seeds"]) for group in groups) == [1, 3]

    shutil.rmtree(tmp_path / "first" / "tavae-requests-05")
    (tmp_path / "first").rename("moved")
    runs = tavae("results", database_argument, "output=moved")["runs"]
    output_names = sorted(Path(run["run_dir"]).parent.name for run in runs)
    assert output_names == ["moved"] * 4 + ["second"] * 5
    assert not list(tmp_path.glob("*/*.sqlite"))


def test_invalid_database_url_reports_error_without_password(tavae, tmp_path):
    expected_messages = {
        f"postgresql://me:secret@/x?host={tmp_path}": "Cannot use the database postgresql://me",
        "mysql://me:secret@/x": "must be a PostgreSQL URL, such as postgresql://",
        "secret": "must be a PostgreSQL URL, such as postgresql://",
    }
    for url, expected_message in expected_messages.items():
        message = tavae.run_expecting_error("results", f"database={url}")
        assert expected_message in message
        assert "secret" not in message
