"""Training of both models on a real SLURM cluster, with a seeded sequence of injected faults."""

import json
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import (
    TAVAE_COMMAND,
    TINY,
    TINY_GAN,
    assert_same_model,
    find_run_processes,
    list_checkpoint_steps,
    load_tensorboard_events,
    run_json,
    wait_until,
)

pytestmark = pytest.mark.slurm
FAULT_KINDS = ["preemption", "time limit signal", "rank killed", "killed while saving"]
COMMON_SETTINGS = ["data.max_length=8", "train.checkpoint_every=2", "train.validate_every=30"]
TAVAE_SETTINGS = [*TINY, *COMMON_SETTINGS, "train.max_steps=240", "ranks=2"]
GAN_SETTINGS = [*TINY_GAN, *COMMON_SETTINGS, "train.max_steps=50", "model.rounds=50"]


def send_signal(pids, signal_number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def has_received_signal(pid):
    """Return whether a suspended process has a pending signal, has been resumed or has exited."""
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        return int(status["ShdPnd"], 16) or "stopped" not in status["State"]
    return True


class FaultInjector:
    """A submitter of one run, which it then interrupts with faults at random steps."""

    def __init__(self, login_node, submit_arguments, seed):
        self.login_node = login_node
        self.submit_arguments = submit_arguments
        self.rng = random.Random(seed)
        self.stale_partial_files = set()  # from saves that earlier faults interrupted
        self.submit_run()

    def submit_run(self):
        submission = self.login_node.run_tavae("submit", *self.submit_arguments)
        assert submission["submitted"] == 1
        (run,) = submission["runs"]
        self.directory = Path(run["run_dir"])
        self.job_id = run["job"]

    def read_provenance(self):
        path = self.directory / "provenance.json"
        return json.loads(path.read_text()) if path.exists() else []

    def list_partial_files(self):
        return set(self.directory.glob("checkpoints/.*.partial"))

    def is_saving(self):
        return bool(self.list_partial_files() - self.stale_partial_files)

    def wait_for_new_start(self, start_count):
        wait_until(lambda: len(self.read_provenance()) > start_count, 400, poll_interval=0.1)

    def suspend_ranks(self, while_saving):
        """Send SIGSTOP to all ranks a few steps after the latest start, and return their pids."""
        target_step = self.read_provenance()[-1]["from_step"] + self.rng.randint(2, 12)
        while not (self.directory / "result.json").exists():
            pids = find_run_processes(self.directory)
            wait_until(
                lambda: max(list_checkpoint_steps(self.directory), default=0) >= target_step,
                400,
                poll_interval=0.005,
            )
            if while_saving:
                wait_until(self.is_saving, 400, poll_interval=0.0005)
            send_signal(pids, signal.SIGSTOP)
            time.sleep(0.05)
            if (
                pids
                and pids == find_run_processes(self.directory)
                and (self.is_saving() or not while_saving)
            ):
                return pids
            send_signal(pids, signal.SIGCONT)
        raise AssertionError("The run finished before all faults were injected.")

    def inject_faults(self, faults):
        """Inject each fault, and assert that the run then resumes from its last checkpoint."""
        start_count = 0
        for fault in faults:
            self.stale_partial_files = self.list_partial_files()
            self.wait_for_new_start(start_count)
            pids = self.suspend_ranks(while_saving=fault == "killed while saving")
            start_count = len(self.read_provenance())
            saved_step = list_checkpoint_steps(self.directory)[-1]
            if fault == "killed while saving":
                self.kill_and_resubmit(pids, pids)
            elif fault == "rank killed":
                self.kill_and_resubmit([self.rng.choice(pids)], pids)
            else:
                self.interrupt_job(fault, pids)
            self.wait_for_new_start(start_count)
            assert self.read_provenance()[start_count]["from_step"] >= saved_step

    def kill_and_resubmit(self, pids_to_kill, all_pids):
        send_signal(pids_to_kill, signal.SIGKILL)
        send_signal(all_pids, signal.SIGCONT)
        wait_until(
            lambda: self.job_id not in self.login_node("squeue", "-h", "-o%i").split(),
            60,
            poll_interval=0.5,
        )
        runs = self.login_node.run_tavae("status")["runs"]
        (run,) = [run for run in runs if run["job"] == self.job_id]
        assert run["status"] == "failed"
        assert "was killed by SIGKILL" in run["error"]
        self.submit_run()

    def interrupt_job(self, fault, pids):
        if fault == "preemption":
            hostname = self.read_provenance()[-1]["host"]
            self.login_node(
                "sbatch",
                "--partition=urgent",
                f"--nodelist={hostname}",
                "--cpus-per-task=8",
                "--output=/dev/null",
                "--wrap=true",
            )
        elif fault == "time limit signal":
            self.login_node("scancel", "--signal=USR2", self.job_id)
        else:
            self.login_node("scontrol", "update", f"job={self.job_id}", "timelimit=2")
        wait_until(lambda: all(map(has_received_signal, pids)))
        if fault == "time limit":
            self.login_node("scontrol", "update", f"job={self.job_id}", "timelimit=720")
        for pid in pids:  # the ranks then handle the signal at different times
            send_signal([pid], signal.SIGCONT)
            time.sleep(0.2)


@pytest.mark.parametrize("fault_count", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_runs_with_injected_faults_equal_uninterrupted_runs(fault_count, login_node, requests_csv):
    corpus_setting = f"data.path={requests_csv}"
    rng = random.Random(fault_count)
    shuffled_kinds = rng.sample(FAULT_KINDS, 4)
    faults_by_run = [shuffled_kinds[:2], shuffled_kinds[2:]]
    if fault_count > 2:
        all_faults = [*FAULT_KINDS * 2, "time limit", "time limit signal"]
        faults_by_run = [rng.sample(all_faults, fault_count) for _ in faults_by_run]
    studies = (
        ["study=tavae_all", "only=full", *TAVAE_SETTINGS, "cluster.nodes=2"],
        ["study=ctermgan_all", "only=full", *GAN_SETTINGS],
    )
    injectors = []
    # The runs are sequential, so that each preemption affects the intended run.
    for study_arguments, faults in zip(studies, faults_by_run, strict=True):
        arguments = [*study_arguments, corpus_setting, "seeds=1"]
        injector = FaultInjector(login_node, arguments, seed=fault_count)
        injector.inject_faults(faults)
        injectors.append(injector)
        wait_until(login_node.is_queue_empty, 400, poll_interval=1)

    runs_by_directory = {run["run_dir"]: run for run in login_node.wait_for_results()}
    assert len(runs_by_directory) == len(login_node.run_tavae("results")["runs"]) == 2
    for injector, settings in zip(injectors, (TAVAE_SETTINGS, GAN_SETTINGS), strict=True):
        assert len(injector.read_provenance()) == fault_count + 1
        expected = run_json(
            [*TAVAE_COMMAND, "train", corpus_setting, *settings, "output=uninterrupted"],
            cwd=login_node.directory,
        )
        assert_same_model(runs_by_directory[str(injector.directory)], expected, exact=True)
        actual_events = load_tensorboard_events(injector.directory)
        expected_events = load_tensorboard_events(expected["run_dir"])
        for tag in expected_events.Tags()["scalars"]:
            steps = [event.step for event in actual_events.Scalars(tag)]
            assert steps == sorted(set(steps))
            assert {event.step for event in expected_events.Scalars(tag)} <= set(steps)
