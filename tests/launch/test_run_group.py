"""Supervision of run groups, which share a GPU, with the shared process forced onto the CPU."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    LONG_TRAINING,
    TINY_GAN,
    UNBOUNDED_TRAINING,
    assert_same_model,
    list_checkpoint_steps,
    wait_until,
)

from tavae_dist.cli.cluster import RESUME_COMMAND
from tavae_dist.config.overrides import parse_overrides
from tavae_dist.launch import run_group
from tavae_dist.launch.run_group import RunGroupSupervisor
from tavae_dist.launch.slurm import supervisor as slurm_supervisor
from tavae_dist.runner.define import define_run
from tavae_dist.runner.execute import execute_run
from tavae_dist.storage.run_directory import RunDirectory

LOCAL_SUBMIT = ["submit", "study=tavae_all", "only=full", "cluster=local"]


@pytest.fixture
def create_run(tmp_path):
    def define_and_save_run(*settings, output="runs"):
        run = define_run(parse_overrides([*settings, f"output={tmp_path / output}"]))
        run.save()
        return run

    return define_and_save_run


@pytest.fixture
def force_interleaving(monkeypatch):
    monkeypatch.setattr(run_group, "can_interleave", lambda *_: True)


@pytest.fixture
def start_run_group(force_interleaving):
    supervisors = []

    def start_supervisor(runs):
        directories = [run.directory for run in runs]
        supervisors.append(
            RunGroupSupervisor(RESUME_COMMAND, directories, {}, has_gpu=False, separate_logs=True)
        )
        return supervisors[-1]

    yield start_supervisor
    for supervisor in supervisors:
        supervisor.send_stop_signal()
        supervisor.wait_until_stopped()


def read_outcome(run):
    return {"run_dir": run.directory.path, **run.directory.read_result()}


def get_statuses(runs):
    return [run.directory.read_state().status for run in runs]


def get_start_steps(run):
    return [start["from_step"] for start in run.directory.read_provenance()]


def get_shared_pid(supervisor):
    (process,) = supervisor._shared_processes
    return process._child.pid


def supervise_until(supervisor, condition):
    wait_until(lambda: supervisor.poll_for_exit() or condition(), 300)
    assert condition()


def wait_for_checkpoints(supervisor, runs):
    supervise_until(
        supervisor, lambda: all(list_checkpoint_steps(run.directory.path) for run in runs)
    )


def test_interleaved_runs_equal_separate_runs(
    create_run, start_run_group, tiny_settings, trained_run, requests_csv
):
    gan_settings = [f"data.path={requests_csv}", *TINY_GAN]
    settings_by_run = [
        tiny_settings,
        [*tiny_settings, "model.lambda_info=1e300"],
        gan_settings,
        [*gan_settings, "model.beta=5"],
    ]
    runs = [create_run(*settings) for settings in settings_by_run]
    # The second GAN run reuses the pretraining of the first.
    tavae_run, diverging_run, first_gan_run, second_gan_run = runs
    supervisor = start_run_group(runs)
    wait_until(supervisor.poll_for_exit, 300)

    assert get_statuses(runs) == ["done", "failed", "done", "done"]
    assert [supervisor.has_failed(run.directory) for run in runs] == [False, True, False, False]
    assert "Training diverged" in diverging_run.directory.read_state().error
    assert "Training diverged" in diverging_run.directory.log_file.read_text()
    assert [get_start_steps(run) for run in runs] == [[0, 12], [0], [0, 18], [12, 18]]
    assert len({tuple(run.directory.read_provenance()[0]["command"]) for run in runs}) == 1
    assert "Waiting for the run" in second_gan_run.directory.log_file.read_text()
    for run in (tavae_run, first_gan_run, second_gan_run):
        log_text = run.directory.log_file.read_text()
        assert log_text.count("Training /") == 1
        assert log_text.count(f"Training {run.directory.path} ") == 1
        assert f"{run.directory.path} has trained all" in log_text
    assert "train 12/12  valid" in tavae_run.directory.log_file.read_text()
    assert "train 12/12  valid" not in first_gan_run.directory.log_file.read_text()

    assert_same_model(read_outcome(tavae_run), trained_run, exact=True)
    for index in (2, 3):
        expected = execute_run(create_run(*settings_by_run[index], output=f"separate-{index}"))
        assert_same_model(read_outcome(runs[index]), expected, exact=True)


def test_runs_end_independently(create_run, start_run_group, tiny_settings):
    cancelled_run = create_run(*tiny_settings, *UNBOUNDED_TRAINING, "seed=1")
    remaining_run = create_run(*tiny_settings, *UNBOUNDED_TRAINING, "seed=2")
    short_run = create_run(*tiny_settings)
    runs = [cancelled_run, remaining_run, short_run]
    supervisor = start_run_group(runs)
    wait_for_checkpoints(supervisor, [cancelled_run, remaining_run])
    environment = Path(f"/proc/{get_shared_pid(supervisor)}/environ").read_bytes().split(b"\0")
    assert b"CUDA_DEVICE_MAX_CONNECTIONS=32" in environment

    cancelled_run.directory.cancellation_file.touch()
    supervise_until(supervisor, lambda: get_statuses(runs) == ["cancelled", "running", "done"])
    saved_step = list_checkpoint_steps(cancelled_run.directory.path)[-1]
    assert f"saved at step {saved_step}" in cancelled_run.directory.log_file.read_text()
    assert get_start_steps(remaining_run) == [0]
    assert not any(supervisor.has_failed(run.directory) for run in runs)


def test_runs_resume_exactly_after_sigterm_and_sigkill(create_run, start_run_group, tiny_settings):
    settings_by_run = [
        [*tiny_settings, *LONG_TRAINING, "train.max_steps=160", f"seed={seed}"] for seed in (1, 2)
    ]
    runs = [create_run(*settings) for settings in settings_by_run]
    supervisor = start_run_group(runs)
    wait_for_checkpoints(supervisor, runs)
    supervisor.send_stop_signal()
    wait_until(supervisor.poll_for_exit)
    assert get_statuses(runs) == ["stopped"] * 2
    assert supervisor.has_stopped_run()
    stop_steps = [run.directory.read_state().step for run in runs]

    supervisor = start_run_group(runs)
    supervise_until(
        supervisor, lambda: list_checkpoint_steps(runs[1].directory.path)[-1] > max(stop_steps)
    )
    os.kill(get_shared_pid(supervisor), signal.SIGKILL)
    wait_until(supervisor.poll_for_exit, 300)
    assert get_statuses(runs) == ["done"] * 2
    for run, stop_step in zip(runs, stop_steps, strict=True):
        first_start, second_start, third_start = get_start_steps(run)
        assert 0 == first_start < second_start == stop_step <= third_start < 160
        assert "The shared training process ended" in run.directory.log_file.read_text()
        assert not supervisor.has_failed(run.directory)
    expected = execute_run(create_run(*settings_by_run[1], output="separate"))
    assert_same_model(read_outcome(runs[1]), expected, exact=True)


# Simulates a device-side assert, which corrupts the CUDA context of a process: the run with seed 1
# raises first, and after that every run in the same process raises.
STICKY_CUDA_ERROR_PATCH = """
from tavae_dist.training.trainer import Trainer

original_iterate_steps = Trainer.iterate_steps
is_context_corrupt = False

def iterate_steps_until_error(trainer, *arguments, **options):
    global is_context_corrupt
    for delay in original_iterate_steps(trainer, *arguments, **options):
        seed = trainer.output_config.hyperparameters["seed"]
        is_context_corrupt |= seed == 1 and trainer.global_step > 6
        if is_context_corrupt:
            raise RuntimeError("CUDA error: device-side assert triggered")
        yield delay

Trainer.iterate_steps = iterate_steps_until_error
"""


def test_sticky_cuda_error_fails_only_the_run_that_caused_it(
    create_run, start_run_group, tiny_settings, trained_run, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(STICKY_CUDA_ERROR_PATCH)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    faulty_run = create_run(*tiny_settings, "seed=1")
    healthy_run = create_run(*tiny_settings)
    runs = [faulty_run, healthy_run]
    wait_until(start_run_group(runs).poll_for_exit, 300)
    assert get_statuses(runs) == ["failed", "done"]
    assert "device-side assert" in faulty_run.directory.read_state().error
    assert get_start_steps(healthy_run) == [0, 4]
    assert_same_model(read_outcome(healthy_run), trained_run, exact=True)


def test_time_limit_requeues_the_run_group(
    create_run, force_interleaving, tiny_settings, monkeypatch
):
    runs = [create_run(*tiny_settings, *UNBOUNDED_TRAINING, f"seed={seed}") for seed in (1, 2)]
    original_poll_for_exit = RunGroupSupervisor.poll_for_exit
    statuses_at_requeue = []

    def send_signal_after_checkpoints(supervisor):
        if all(list_checkpoint_steps(run.directory.path) for run in runs):
            os.kill(os.getpid(), signal.SIGUSR2)
        return original_poll_for_exit(supervisor)

    def record_statuses():
        statuses_at_requeue.append(get_statuses(runs))

    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setattr(RunGroupSupervisor, "poll_for_exit", send_signal_after_checkpoints)
    monkeypatch.setattr(slurm_supervisor, "requeue_current_job", record_statuses)
    slurm_supervisor.supervise_job(RESUME_COMMAND, [run.directory.path for run in runs])
    assert statuses_at_requeue == [["stopped", "stopped"]]
    assert all("Stopped by SIGUSR2" in run.directory.log_file.read_text() for run in runs)


@pytest.mark.slurm
def test_slurm_requeues_and_cancels_a_run_group(login_node, tiny_settings, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from tavae_dist.launch import run_group; run_group.can_interleave = lambda *_: True"
    )
    cluster_settings = ["cluster.runs_per_gpu=2", f"cluster.setup=export PYTHONPATH={tmp_path}"]
    rows = login_node.submit_study(
        *tiny_settings, *UNBOUNDED_TRAINING, "only=full", "seeds=2", *cluster_settings
    )["runs"]
    directories = [RunDirectory(Path(row["run_dir"])) for row in rows]
    cancelled_directory, remaining_directory = directories
    wait_until(lambda: all(list_checkpoint_steps(directory.path) for directory in directories), 300)

    login_node("scancel", "--signal=USR2", rows[0]["job"])
    wait_until(
        lambda: all(len(directory.read_provenance()) == 2 for directory in directories),
        300,
        poll_interval=0.5,
    )
    for directory in directories:
        restart = directory.read_provenance()[1]
        assert restart["command"][0].endswith("interleaved.py")
        log_text = directory.log_file.read_text()
        assert f"SIGUSR2 and saved at step {restart['from_step']}." in log_text

    login_node.run_tavae("cancel", rows[0]["id"])
    wait_until(lambda: cancelled_directory.read_state().status == "cancelled")
    assert remaining_directory.read_state().status == "running"
    login_node("scancel", rows[1]["job"])
    assert [row["status"] for row in login_node.wait_for_results()] == ["cancelled"] * 2
    assert "SIGTERM and saved at step" in remaining_directory.log_file.read_text()


def test_local_submit_stops_active_and_pending_run_groups(
    tavae, force_interleaving, tiny_settings, monkeypatch
):
    original_poll_for_exit = RunGroupSupervisor.poll_for_exit

    def send_signal_after_checkpoints(supervisor):
        if all(list_checkpoint_steps(directory.path) for directory in supervisor.directories):
            os.kill(os.getpid(), signal.SIGTERM)
        return original_poll_for_exit(supervisor)

    monkeypatch.setattr(RunGroupSupervisor, "poll_for_exit", send_signal_after_checkpoints)
    error = tavae.run_expecting_error(
        *LOCAL_SUBMIT, *tiny_settings, *UNBOUNDED_TRAINING, "seeds=3", "cluster.runs_per_gpu=2"
    )
    assert "Interrupted" in error
    rows = tavae("status")["runs"]
    assert [row["status"] for row in rows] == ["stopped"] * 3
    assert [row["step"] > 0 for row in rows] == [True, True, False]


def test_local_submit_trains_a_run_group(
    tavae, force_interleaving, tiny_settings, trained_run, monkeypatch
):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2))
    rows = tavae(*LOCAL_SUBMIT, *tiny_settings, "seeds=2", "cluster.runs_per_gpu=8")["runs"]
    assert [row["status"] for row in rows] == ["done"] * 2
    for row in rows:
        starts = json.loads((Path(row["run_dir"]) / "provenance.json").read_text())
        assert [(start["from_step"], start["threads"]) for start in starts] == [(0, 1), (12, 1)]
        assert row["log"] == f"{row['run_dir']}/output.log"
    assert tavae("results")["runs"][0]["metrics"] == trained_run["metrics"]


def test_local_submit_rejects_run_groups_with_several_ranks(tavae, tiny_settings):
    for flags in ([], ["--dry-run"]):
        error = tavae.run_expecting_error(
            *LOCAL_SUBMIT, *tiny_settings, "ranks=2", "cluster.runs_per_gpu=2", *flags
        )
        assert "only single-rank runs can share a GPU" in error
    assert tavae("status")["runs"] == []


def test_runs_per_gpu_is_optional_in_local_cluster_file(tavae, tiny_settings, tmp_path):
    tavae("init")
    (tmp_path / "cluster" / "local.yaml").write_text("kind: local\nparallel: 1\n")
    assert tavae(*LOCAL_SUBMIT, *tiny_settings, "seeds=1", "--dry-run")["would_submit"] == 1


@pytest.mark.parametrize(
    ("settings", "has_gpu", "expected"),
    [
        (["device=auto"], True, True),
        (["device=cuda", "strategy=single"], False, True),
        (["device=auto"], False, False),
        (["device=cpu"], True, False),
        (["device=auto", "strategy=ddp"], True, False),
        (["device=auto", "strategy=deepspeed"], True, False),
        (["device=auto", "model=lda"], True, False),
    ],
)
def test_only_unfinished_single_gpu_runs_can_interleave(
    settings, has_gpu, expected, create_run, requests_csv
):
    directory = create_run(f"data.path={requests_csv}", "recipe=quick", *settings).directory
    assert run_group.can_interleave(directory, has_gpu) == expected
    directory.write_state("stopped", step=9, steps=9)
    assert not run_group.can_interleave(directory, has_gpu)


@pytest.mark.parametrize(("run_count", "expected"), [(1, []), (16, [16]), (17, [9, 8])])
def test_runs_per_process_are_limited(run_count, expected, force_interleaving, monkeypatch):
    runs_per_process = []
    monkeypatch.setattr(
        run_group, "SharedProcess", lambda runs, _: runs_per_process.append(len(runs))
    )
    monkeypatch.setattr(run_group, "ChildProcess", lambda *_: None)
    directories = [RunDirectory(Path(str(index))) for index in range(run_count)]
    RunGroupSupervisor(RESUME_COMMAND, directories, {}, has_gpu=True)
    assert runs_per_process == expected


def test_supervisor_does_not_import_torch():
    program = "import sys, tavae_dist.launch.slurm.supervisor; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
