"""The SLURM supervisor's requeue decisions, in cases that take minutes on a real cluster."""

import signal
import subprocess
import sys

import pytest

from tavae_dist.cli.cluster import RESUME_COMMAND
from tavae_dist.launch.slurm import supervisor
from tavae_dist.launch.slurm.scheduler import read_job_exit_status
from tavae_dist.processes import block_stop_signals
from tavae_dist.storage.run_directory import RunDirectory


def build_busy_program(sleep_seconds):
    """Return a program that sends the time limit signal to its parent, and then sleeps."""
    return (
        "import os, signal, time; "
        f"os.kill(os.getppid(), signal.SIGUSR2); time.sleep({sleep_seconds})"
    )


@pytest.fixture
def supervise_program(tmp_path, monkeypatch):
    """A function that calls `supervise_job` with a Python program as the run's process.

    It returns one boolean for each requeue: whether the program was still running at that time.
    """
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setattr(supervisor, "_SAVE_TIMEOUT_SECONDS", 0.1)

    def run_supervisor(program, time_limit_minutes):
        original_popen = subprocess.Popen
        children = []
        was_running_at_requeue = []

        def start_program(command, **options):
            children.append(original_popen([sys.executable, "-c", program], **options))
            return children[0]

        def record_requeue():
            was_running_at_requeue.append(children[0].poll() is None)
            children[0].send_signal(signal.SIGKILL)

        monkeypatch.setattr(subprocess, "Popen", start_program)
        monkeypatch.setattr(supervisor, "requeue_current_job", record_requeue)
        supervisor.supervise_job(RESUME_COMMAND, [tmp_path], time_limit_minutes)
        return was_running_at_requeue

    return run_supervisor


def test_job_is_requeued_after_the_save_timeout(supervise_program):
    assert supervise_program(build_busy_program(60), 720) == [True]


def test_run_that_finishes_after_the_time_limit_signal_is_not_requeued(
    supervise_program, tmp_path, monkeypatch
):
    monkeypatch.setattr(supervisor, "_SAVE_TIMEOUT_SECONDS", 60)
    program = f"{build_busy_program(0.2)}; open({str(tmp_path / 'result.json')!r}, 'w')"
    assert supervise_program(program, 720) == []


def test_run_with_a_failed_rank_is_not_requeued(supervise_program, tmp_path):
    write_failure = f"open({str(tmp_path / 'cause.txt')!r}, 'w').write('dead')"
    with pytest.raises(SystemExit):
        supervise_program(f"{write_failure}; {build_busy_program(0.05)}", 720)


def test_evaluation_longer_than_the_time_limit_fails_without_requeue(supervise_program, tmp_path):
    RunDirectory(tmp_path).write_state("stopped", step=9, steps=9)
    with pytest.raises(SystemExit):
        supervise_program(build_busy_program(1), 3)
    assert "Set cluster.minutes above 3" in RunDirectory(tmp_path).read_state().error


@pytest.mark.parametrize(
    ("reason", "expected_cancelled"),
    [("", True), ("DUE TO TIME LIMIT ", False), ("DUE TO PREEMPTION ", False)],
)
def test_exit_status_of_an_unlisted_job_is_read_from_its_log(reason, expected_cancelled, tmp_path):
    notice = (
        f"slurmstepd-node1: error: *** JOB 7 ON node1 CANCELLED AT 2027-01-04T10:00:00 {reason}***"
    )
    log_file = tmp_path / "log"
    log_file.write_text(f"Starting with JobEnvironment\n{notice}\nStopped\n")
    assert read_job_exit_status(None, log_file).cancelled == expected_cancelled
    assert notice in read_job_exit_status(None, log_file).reason
    log_file.write_text(f"{notice}\nStarting with JobEnvironment\n")
    assert not read_job_exit_status(None, log_file).cancelled


def test_second_stop_signal_does_not_kill_an_exiting_child():
    program = """import os
from tavae_dist.processes import STOP_SIGNALS, handle_stop_signals
with handle_stop_signals():
    pass
for signal_number in STOP_SIGNALS:
    os.kill(os.getpid(), signal_number)"""
    with block_stop_signals():
        child = subprocess.Popen([sys.executable, "-c", program])
    assert child.wait() == 0
