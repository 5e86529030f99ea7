"""Files written by commit 9d50819 (format version 1) open, resume and give the same results.

`write_fixtures.py` wrote `version_1/` with that commit's code. Do not regenerate it to make a test
pass. These tests use only the `tavae` command, `tavae_dist.load` and the stored files.
"""

import csv
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import tavae_dist
from tavae_dist.cli.main import main

FIXTURE_DIRECTORY = Path(__file__).parent / "version_1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
RUN_DIRECTORIES = EXPECTED["run_directories"]
DATABASE_PATH = Path("runs/results.sqlite")

# Covers float32 rounding on another CPU or torch version.
ROUNDING_TOLERANCE = {"rel": 1e-4, "abs": 1e-5}
# Rounding can change a sampled token or a classifier's argmax, which moves a metric by one sentence
# in 30 to 100.
DISCRETE_TOLERANCE = {"rel": 0.05, "abs": 0.01}
# Training the latent probe amplifies rounding: other CPU kernels moved its accuracy by 0.013.
PROBE_TOLERANCE = {"abs": 0.05}
CONTINUOUS_METRICS = re.compile(r"(valid_)?(ppl|kl_|mi_|npmi|c_v|topic_entropy|real_.*bleu)")
# Relative L2 error of a tensor. Other CPU kernels give up to 2e-5; lost optimizer state, over 0.2.
WEIGHT_TOLERANCE = 1e-3
# The defaults of recipe=tuned at 9d50819 that have changed since, as listed in CHANGELOG.md.
FORMER_DEFAULTS = {
    "tavae": ["train.drop_last=true", "train.max_tokens=2400000"],
    "ctermgan": ["train.drop_last=true", "train.max_steps=3000"],
}
FORMER_PREPARATION = "data.preparation_version=1"  # also listed in CHANGELOG.md


@pytest.fixture(autouse=True)
def unpack_fixtures(tmp_path, monkeypatch):
    """Give each test its own copy of the stored files, as its working directory."""
    directory = tmp_path / "moved files"
    with tarfile.open(FIXTURE_DIRECTORY / "files.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    monkeypatch.chdir(directory)
    monkeypatch.delenv("TAVAE_DATABASE", raising=False)


@pytest.fixture
def run_command(capsys):
    """Run `tavae` in this process and return its JSON output, with relative paths."""

    def run(*arguments):
        exit_code = main([*arguments, "--json"])
        captured = capsys.readouterr()
        assert exit_code == 0, captured.err
        return json.loads(captured.out.replace(json.dumps(f"{Path.cwd()}/")[1:-1], ""))

    return run


def assert_matches(actual, expected, path="output"):
    """Compare JSON values up to rounding. An object in `actual` may have additional keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_matches(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, **ROUNDING_TOLERANCE), path
    else:
        assert actual == expected, path


def get_tolerance(metric_name):
    if metric_name.startswith("latent_accuracy"):
        return PROBE_TOLERANCE
    return ROUNDING_TOLERANCE if CONTINUOUS_METRICS.match(metric_name) else DISCRETE_TOLERANCE


def assert_scores_match(actual, expected):
    """Compare outputs of `evaluate` or `resume`, whose metrics are computed anew."""
    assert_matches(actual, expected | {"metrics": {}})
    for name, value in expected["metrics"].items():
        assert actual["metrics"][name] == pytest.approx(value, **get_tolerance(name)), name


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def get_modification_times(directory):
    paths = (path for path in Path(directory).rglob("*") if path.suffix != ".lock")
    return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}


def read_report_rows():
    with Path("runs/report/report.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_database_rows():
    with closing(sqlite3.connect(DATABASE_PATH)) as connection:
        connection.row_factory = sqlite3.Row
        tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        return {
            name: [dict(row) for row in connection.execute(f'SELECT * FROM "{name}"')]
            for (name,) in tables.fetchall()
        }


@pytest.mark.parametrize("name", ["status", "results"])
def test_runs_and_sweep_are_listed(name, run_command):
    assert_matches(run_command(name), EXPECTED[name]["output"])


@pytest.mark.parametrize("source", ["run", "export"])
@pytest.mark.parametrize("name", EXPECTED["inference"])
def test_inference_commands_give_same_outputs(name, source, run_command):
    shutil.rmtree("runs" if source == "export" else "runs/corpora")
    for record in EXPECTED["inference"][name]:
        command, run_directory, *options = record["arguments"]
        if command == "generate":  # 0 was the default seed; a later --seed overrides it
            options.insert(0, "--seed=0")
        directory = f"exports/{name}" if source == "export" else run_directory
        assert_matches(run_command(command, directory, *options), record["output"], command)


@pytest.mark.parametrize("name", EXPECTED["inference"])
def test_api_loads_run_and_both_exports(name):
    (record,) = (x for x in EXPECTED["inference"][name] if x["arguments"][0] == "infer")
    rows = record["output"]["texts"]
    tavae_dist.load(RUN_DIRECTORIES[name], device="cpu").export("new-export")
    for directory in (RUN_DIRECTORIES[name], f"exports/{name}", "new-export"):
        inference = tavae_dist.load(directory, device="cpu").infer([row["text"] for row in rows])
        assert_matches(inference.topics.tolist(), [row["topics"] for row in rows], directory)
        assert_matches(inference.z_s.tolist(), [row["z_s"] for row in rows], directory)


@pytest.mark.parametrize("name", EXPECTED["evaluate"])
def test_evaluate_gives_same_metrics(name, run_command):
    record = EXPECTED["evaluate"][name]
    result_path = Path(RUN_DIRECTORIES[name], "result.json")
    # Without stored metrics, the command cannot pass by returning them.
    result_path.write_text(json.dumps(read_json(result_path) | {"metrics": {}}))
    assert_scores_match(run_command(*record["arguments"]), record["output"])


@pytest.mark.parametrize("name", EXPECTED["train_overrides"])
def test_train_command_finds_finished_run(name, run_command):
    before = get_modification_times(RUN_DIRECTORIES[name])
    overrides = [*EXPECTED["train_overrides"][name], *FORMER_DEFAULTS[name], FORMER_PREPARATION]
    result = run_command("train", *overrides)
    assert_matches(result, EXPECTED["evaluate"][name]["output"])
    assert get_modification_times(RUN_DIRECTORIES[name]) == before


@pytest.mark.parametrize("name", EXPECTED["resume"])
def test_stopped_run_resumes_to_same_weights(name, run_command):
    record, directory = EXPECTED["resume"][name], Path(RUN_DIRECTORIES[name])
    stored_step = read_json(directory / "state.json")["step"]
    stored_log = (directory / "metrics.jsonl").read_text().splitlines()

    result = run_command(*record["arguments"])

    assert 0 < stored_step == result["resumed_from_step"] < result["steps"]
    log = (directory / "metrics.jsonl").read_text().splitlines()
    assert [*map(json.loads, log[: len(stored_log)])] == [*map(json.loads, stored_log)]
    weights = load_file(max(directory.glob("checkpoints/*.safetensors")))
    for key, expected in load_file(f"resumed_weights/{name}.safetensors").items():
        error = np.linalg.norm(weights[key] - expected)
        assert error <= WEIGHT_TOLERANCE * np.linalg.norm(expected), key
    assert_scores_match(result, record["output"])


def test_corpus_is_prepared_identically_and_stored_one_is_kept(run_command):
    """The stored corpus, which the runs use, lacks the summary that `prepare` prints."""
    record = EXPECTED["prepare"]
    before = get_modification_times(record["output"]["folder"])
    result = run_command(*record["arguments"], FORMER_PREPARATION)
    # `in_train` has since counted the sentences that differ only in unknown words.
    assert_matches(result, record["output"] | {"folder": result["folder"], "in_train": {}})
    assert get_modification_times(record["output"]["folder"]) == before


def test_report_has_same_values(run_command):
    report, expected = run_command("report"), EXPECTED["report"]["output"]
    assert (report["runs"], report["sweeps"]) == (expected["runs"], expected["sweeps"])
    rows = read_report_rows()
    cells = {",".join([row["runs"], row["mean"], row["sd"]]) for row in rows}
    assert cells >= set(EXPECTED["report_cells"])
    (manifest_path,) = Path("runs/studies").glob("*.json")
    study_title = read_json(manifest_path)["config"]["title"]
    assert any(row["section"] == study_title and row["n"] == "2" for row in rows)
    assert any(EXPECTED["sweep"]["output"]["id"] in row["section"] for row in rows)


def test_study_is_complete_and_keeps_its_manifest_entries(run_command):
    record = EXPECTED["study"]
    assert_matches(run_command(*record["arguments"], FORMER_PREPARATION), record["output"])
    (manifest_path,) = Path("runs/studies").glob("*.json")
    entries = read_json(manifest_path)["entries"]
    arguments = [x for x in record["arguments"] if x != "--dry-run"]
    # The entry of the second seed can then come only from the stored manifest.
    assert run_command(*arguments, "seeds=1", FORMER_PREPARATION)["submitted"] == 0
    assert list(Path("runs/studies").glob("*.json")) == [manifest_path]
    assert_matches(read_json(manifest_path)["entries"], entries)


def test_tune_command_finds_finished_sweep(run_command):
    record = EXPECTED["sweep"]
    before = get_modification_times("runs/sweeps")
    assert_matches(run_command(*record["arguments"], FORMER_PREPARATION), record["output"])
    assert get_modification_times("runs/sweeps") == before


@pytest.mark.slow
@pytest.mark.server
def test_sweep_is_extended(run_command):
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "unshare"))):
        pytest.skip("A network namespace needs root, iproute2 and unshare.")
    record = EXPECTED["sweep"]
    stored_runs = run_command("results", "sweep=space", "status=done")["runs"]
    before = get_modification_times(stored_runs[0]["run_dir"])
    loopback_only = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
    command = [sys.executable, "-m", "tavae_dist", *record["arguments"], "tune.trials=3", "--json"]
    command.append(FORMER_PREPARATION)

    process = subprocess.run(
        [*loopback_only, *command], capture_output=True, text=True, timeout=600
    )

    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert (result["id"], result["trials"]) == (record["output"]["id"], 3)
    assert result["runs"].keys() <= {"done", "paused"}
    assert result["best"][0]["objective"] >= record["output"]["best"][0]["objective"]
    assert len(run_command("results", "sweep=space")["runs"]) == 3
    assert get_modification_times(stored_runs[0]["run_dir"]) == before


def test_database_keeps_its_rows(run_command):
    before = read_database_rows()
    run_command("results")
    after = read_database_rows()
    del before["schema_version"]  # a migration may raise it
    for table, rows in before.items():
        # `path` and `stamp` (inode and modification time) change when the files are moved.
        columns = [name for name in rows[0] if name not in ("path", "stamp")]
        actual, expected = (
            Counter(tuple(row[name] for name in columns) for row in x) for x in (after[table], rows)
        )
        assert actual == expected, table


def test_database_is_read_without_its_run_directories(run_command):
    """Rows of another output directory cannot be indexed again, so they must be read as stored."""
    Path("other").mkdir()
    shutil.copy(DATABASE_PATH, "other")
    (stored_output,) = read_database_rows()["outputs"]
    listing = json.dumps(run_command("results", "output=other"))
    actual = json.loads(listing.replace(stored_output["path"], "runs"))
    assert_matches(actual, EXPECTED["results"]["output"])
