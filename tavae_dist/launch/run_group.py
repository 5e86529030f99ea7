"""Supervision of the processes of a run group.

A run group is up to `cluster.runs_per_gpu` runs that are started together and share one GPU, in one
SLURM job or on this machine. A sweep's job has a group with one member, the sweep.

Runs that can be interleaved train in one shared process. Each then continues in a separate
`tavae resume` process: for its final evaluation, or from its last checkpoint after a crash.
"""

import logging
import math
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tavae_dist.errors import InputError
from tavae_dist.launch.process import ChildProcess, ModuleCommand, SharedProcess
from tavae_dist.models.registry import FAMILIES
from tavae_dist.storage.base_directory import RunOrSweepDirectory
from tavae_dist.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)

# torch assigns CUDA streams round-robin from a pool of 32, and two runs must never share a stream.
MAX_RUNS_PER_PROCESS = 16


def check_runs_per_gpu(runs_per_gpu: int, world_size: int | None) -> None:
    if (world_size or 1) > 1 and runs_per_gpu > 1:
        raise InputError(
            f"cluster.runs_per_gpu={runs_per_gpu} conflicts with ranks={world_size}: only "
            "single-rank runs can share a GPU. Set cluster.runs_per_gpu=1."
        )


def can_interleave(directory: RunDirectory, has_gpu: bool) -> bool:
    """Return whether the run has training steps remaining, on one GPU and without collectives."""
    try:
        config = directory.read_record()["config"]
        state = directory.read_state()
    except (InputError, OSError):
        return False  # the run gets a separate process, which reports the error
    return (
        (config["device"] == "cuda" or (config["device"] == "auto" and has_gpu))
        and FAMILIES[config["model"]["family"]].config_class.uses_trainer
        and config["strategy"]["name"] in ("auto", "single")
        and config["ranks"] in (None, 1)
        and state.step != state.steps
    )


class RunGroupSupervisor:
    """The parent of the processes of one run group: the runs in `directories`, which share a GPU.

    The constructor starts the processes. The caller must repeatedly call `poll_for_exit`, which
    starts `command` for each run that a shared process has released. With `separate_logs`, each
    run's stderr goes to its log file.
    """

    def __init__(
        self,
        command: ModuleCommand,
        directories: Sequence[RunOrSweepDirectory],
        environment: Mapping[str, str],
        has_gpu: bool,
        rank: int = 0,
        separate_logs: bool = False,
    ) -> None:
        self.directories = directories
        self._command = command
        self._environment = environment
        self._rank = rank
        self._separate_logs = separate_logs
        self._stop_requested = False
        # The status that a shared process reported when it released each run.
        self._reported_statuses: dict[RunOrSweepDirectory, str] = {}

        interleaved_runs = _select_interleaved_runs(directories, has_gpu)
        process_count = math.ceil(len(interleaved_runs) / MAX_RUNS_PER_PROCESS)
        self._shared_processes = [
            SharedProcess(interleaved_runs[index::process_count], environment)
            for index in range(process_count)
        ]
        self._separate_processes: list[ChildProcess] = []
        for directory in directories:
            if directory not in interleaved_runs:
                self._start_separate_process(directory)

    def has_failed(self, directory: RunOrSweepDirectory) -> bool:
        return (
            self._reported_statuses.get(directory) == "failed"
            or any(
                process.has_failed
                for process in self._separate_processes
                if process.directory is directory
            )
            or bool(directory.read_failure())
        )

    def has_stopped_run(self) -> bool:
        """Return whether a stop signal or a cancellation has interrupted any run."""
        return "stopped" in self._reported_statuses.values() or any(
            process.was_stopped for process in self._separate_processes
        )

    def poll_for_exit(self) -> bool:
        """Poll every process, continue released runs, and return whether all have exited."""
        self._poll_shared_processes()
        running = [process for process in self._separate_processes if not process.poll_for_exit()]
        return not (running or self._shared_processes)

    def send_stop_signal(self, signal_number: int = signal.SIGTERM) -> None:
        """Signal every run to save a checkpoint and exit. No further process is started."""
        self._stop_requested = True
        for shared_process in self._shared_processes:
            shared_process.send_signal(signal_number)
        for process in self._separate_processes:
            process.send_stop_signal(signal_number)

    def wait_until_stopped(self) -> None:
        """Block until every process has exited. No further process is started."""
        self._stop_requested = True
        for shared_process in self._shared_processes:
            shared_process.wait()
        for process in self._separate_processes:
            process.wait()
        self._poll_shared_processes()

    def _start_separate_process(self, directory: RunOrSweepDirectory) -> None:
        process = ChildProcess(
            self._command, directory, self._environment, self._rank, self._separate_logs
        )
        self._separate_processes.append(process)

    def _poll_shared_processes(self) -> None:
        for process in list(self._shared_processes):
            # Poll before reading: if the process has exited, no status can arrive after the read.
            exit_code = process.poll()
            for directory, status in process.read_statuses():
                self._reported_statuses[directory] = status
                if status == "queued":
                    self._continue_run(directory)
            if exit_code is None:
                continue
            self._shared_processes.remove(process)
            for directory in process.directories:
                if directory not in self._reported_statuses:
                    _log_crash(directory, exit_code)
                    self._continue_run(directory)

    def _continue_run(self, directory: RunOrSweepDirectory) -> None:
        if directory.is_locked() or directory.result_file.exists():
            return  # another command has started or finished the run
        should_stop = self._stop_requested or directory.cancellation_file.exists()
        with suppress(OSError):  # one run's full disk must not end the supervision of the others
            directory.write_state("stopped" if should_stop else "queued")
        if not should_stop:
            self._start_separate_process(directory)


def _select_interleaved_runs(
    directories: Sequence[RunOrSweepDirectory], has_gpu: bool
) -> list[RunDirectory]:
    """Return the runs to train in shared processes: either none, or at least two."""
    runs = [directory for directory in directories if isinstance(directory, RunDirectory)]
    if len(runs) < 2:
        return []
    eligible_runs = [run for run in runs if can_interleave(run, has_gpu)]
    return eligible_runs if len(eligible_runs) >= 2 else []


def _log_crash(directory: RunOrSweepDirectory, exit_code: int) -> None:
    reason = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
    message = (
        f"The shared training process ended ({reason}). "
        f"{directory.path} continues from its last checkpoint."
    )
    log.warning(message)
    with suppress(OSError), directory.log_file.open("a", encoding="utf-8") as log_file:
        print(message, file=log_file)
