"""Background workers, and the per-corpus artifacts that they fit."""

import logging
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import psutil
import pytest
from filelock import FileLock
from support import TINY_GAN, TINY_TUNED, wait_until
from threadpoolctl import threadpool_limits

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.data.corpus import Corpus
from tavae_dist.processes import STOP_SIGNALS
from tavae_dist.runner import artifacts
from tavae_dist.runner.background import run_in_background
from tavae_dist.runner.define import define_run
from tavae_dist.runner.execute import execute_run

INFINITE_WRITE_PROGRAM = """
import pathlib, time
from tavae_dist.files import open_atomic
with open_atomic(pathlib.Path({directory!r}, "artifact")):
    while True:
        time.sleep(0.01)
"""
PARENT_PROGRAM = """
import functools, sys
from tavae_dist.runner.background import run_in_background
with run_in_background([functools.partial(exec, sys.argv[1], {}, {})], 1):
    sys.stdin.read()
"""
LIMIT_VARIABLES = ("OMP_NUM_THREADS", "SLURM_CPUS_ON_NODE", "SLURM_CPUS_PER_TASK")
RANK_1_ENVIRONMENT = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}


@pytest.fixture
def create_run(requests_csv, tmp_path):
    def define_test_run(*overrides, output="runs"):
        paths = [f"data.path={requests_csv}", f"output={tmp_path / output}"]
        return define_run(parse_overrides([*paths, *overrides]))

    return define_test_run


@pytest.fixture
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    for variable in LIMIT_VARIABLES:
        monkeypatch.delenv(variable, raising=False)


def read_artifacts(run):
    paths = [*run.corpus_directory.glob("*.npz"), *run.corpus_directory.glob("*.safetensors")]
    return {path.name: path.read_bytes() for path in paths}


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kill_parent", [False, True])
def test_worker_exits_with_parent_and_deletes_partial_file(tmp_path, kill_parent):
    command = [
        sys.executable,
        "-c",
        PARENT_PROGRAM,
        INFINITE_WRITE_PROGRAM.format(directory=str(tmp_path)),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as parent:
        wait_until(lambda: list(tmp_path.iterdir()))
        (worker,) = psutil.Process(parent.pid).children()
        for signal_number in STOP_SIGNALS:  # SLURM and terminals send these to every process
            worker.send_signal(signal_number)
        if kill_parent:
            parent.kill()
    assert parent.returncode == (-signal.SIGKILL if kill_parent else 0)
    wait_until(lambda: has_exited(worker))
    assert not list(tmp_path.iterdir())


def test_failed_job_is_silent_and_next_job_runs(tmp_path, capfd):
    with run_in_background([partial(int, "invalid"), (tmp_path / "completed").touch], 1):
        wait_until((tmp_path / "completed").exists)
    assert capfd.readouterr() == ("", "")


def test_worker_ignores_modules_in_working_directory(tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    with run_in_background([(tmp_path / "completed").touch], 1):
        assert wait_until((tmp_path / "completed").exists)


def test_block_runs_when_worker_cannot_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with run_in_background([(tmp_path / "job").touch], 1):
        (tmp_path / "block").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["block"]


def test_workers_fit_the_same_artifacts_as_a_run(create_run, sixteen_cores, monkeypatch):
    background_run = create_run(*TINY_TUNED, output="one")
    foreground_run = create_run(*TINY_TUNED, output="two")
    with artifacts.fit_artifacts_in_background(background_run):
        wait_until(lambda: len(read_artifacts(background_run)) == 3)
    assert not artifacts.list_artifact_jobs(background_run)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # no workers
    with threadpool_limits(3, "blas"):
        execute_run(foreground_run)
    expected = read_artifacts(foreground_run)
    del expected["judge-lstm.safetensors"]
    assert read_artifacts(background_run) == expected


ENCODER_GUIDE = ["model.guide=encoder", "model.guide_encoder=owner/encoder"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([*TINY_TUNED, *ENCODER_GUIDE], {"lda-10.npz", "judge-bag.safetensors"}),
        ([*TINY_TUNED, "model.guide=none", "data.label=null"], {"lda-10.npz"}),
        (TINY_GAN, {"judge-bag.safetensors"}),
        ([*TINY_GAN, "data.label=null", "model.topics=3"], {"lda-3.npz"}),
        (["model=lda"], set()),
    ],
)
def test_jobs_depend_on_model_and_labels(create_run, mock_hub, overrides, expected):
    mock_hub.publish("owner/encoder")
    run = create_run(*overrides)
    for job in artifacts.list_artifact_jobs(run):
        job()
    assert read_artifacts(run).keys() == expected


@pytest.mark.parametrize(
    ("environment", "rank_count", "expected"),
    [
        ({}, 1, [14]),
        ({}, 4, [2]),
        ({"SLURM_CPUS_PER_TASK": "3"}, 1, [1]),
        ({"SLURM_CPUS_ON_NODE": "2"}, 1, []),
        ({"OMP_NUM_THREADS": "1"}, 1, []),
        ({"OMP_NUM_THREADS": "4,2"}, 1, [14]),
        (RANK_1_ENVIRONMENT, 2, []),
    ],
)
def test_worker_count_respects_allocation(
    create_run, sixteen_cores, monkeypatch, environment, rank_count, expected
):
    run = create_run(*TINY_TUNED, f"ranks={rank_count}")
    worker_counts = []
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr(
        artifacts, "run_in_background", lambda jobs, count: worker_counts.append(count)
    )
    artifacts.fit_artifacts_in_background(run)
    assert worker_counts == expected


def test_waiter_logs_and_fits_artifact_after_lock_holder_fails(create_run, caplog):
    caplog.set_level(logging.INFO, "tavae_dist")
    corpus = Corpus.open(create_run(*TINY_TUNED).corpus_directory)
    waiting_thread = threading.Thread(
        target=corpus.get_or_create_artifact, args=("artifact", lambda path: path.touch())
    )
    with FileLock(corpus.directory / ".artifact.lock"):
        waiting_thread.start()
        wait_until(lambda: "Waiting for another process to fit artifact" in caplog.text)
        assert not (corpus.directory / "artifact").exists()
    waiting_thread.join()
    assert (corpus.directory / "artifact").exists()
