"""The main process of each SLURM task. It starts the job's runs or sweep, and requeues the job.

    python -m tavae_dist.launch.slurm.supervisor MODULE [ARGUMENT...] DIRECTORY

It does not train, so it can respond to signals while a run is busy or after a run has crashed.
"""

import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tavae_dist.distributed.gpus import list_available_gpus
from tavae_dist.errors import TavaeError
from tavae_dist.launch.process import ModuleCommand
from tavae_dist.launch.run_group import RunGroupSupervisor
from tavae_dist.launch.slurm.scheduler import requeue_current_job
from tavae_dist.processes import StopFlag, handle_stop_signals
from tavae_dist.storage.base_directory import RunOrSweepDirectory
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.storage.sweep_directory import SweepDirectory

# SLURM sends SIGUSR2 this long before the time limit, or up to 60 seconds earlier than that.
TIME_LIMIT_WARNING_SECONDS = 90
# After SIGUSR2, rank 0 waits this long for the runs to save before it requeues the job.
_SAVE_TIMEOUT_SECONDS = 60


def supervise_job(
    command: ModuleCommand, paths: Sequence[Path], time_limit_minutes: float = math.inf
) -> None:
    """Execute `command` for each unfinished run or sweep in `paths`.

    If a stop signal interrupts them, rank 0 requeues the job. Otherwise the process exits with
    code 1 if any of them failed.
    """
    rank = int(os.environ["SLURM_PROCID"])
    start_time = time.monotonic()
    signal.signal(signal.SIGCONT, signal.SIG_DFL)  # submitit's handler logs a warning for each
    with handle_stop_signals() as stop_flag:
        directories = _filter_unfinished([_open_directory(path) for path in paths])
        evaluation_only = [directory for directory in directories if _is_trained_run(directory)]
        if rank == 0:
            for directory in directories:
                if not directory.is_locked():
                    directory.write_state("queued")
        supervisor = RunGroupSupervisor(
            command,
            directories,
            environment={},
            has_gpu=bool(list_available_gpus()),
            rank=rank,
            separate_logs=len(paths) > 1,
        )
        _wait_and_forward_signals(supervisor, stop_flag, use_save_timeout=rank == 0)

        # srun also sends SIGTERM when another rank dies, and a failed run must not be requeued.
        failed = [directory for directory in directories if supervisor.has_failed(directory)]
        resumable = _filter_unfinished(
            [directory for directory in directories if directory not in failed]
        )
        was_interrupted = stop_flag.signal_number or supervisor.has_stopped_run()
        if rank == 0 and was_interrupted and resumable:
            remaining_seconds = 60 * time_limit_minutes - (time.monotonic() - start_time)
            is_at_time_limit = remaining_seconds < 2 * TIME_LIMIT_WARNING_SECONDS
            if is_at_time_limit and all(directory in evaluation_only for directory in resumable):
                # Evaluation has no checkpoints, so every requeue would restart it.
                for directory in resumable:
                    directory.record_failure(
                        "The final evaluation exceeded the time limit. "
                        f"Set cluster.minutes above {time_limit_minutes:g}."
                    )
                sys.exit(1)
            try:
                requeue_current_job()
            except TavaeError as error:
                sys.exit(f"Cannot requeue the job. {error} Submit it again to continue.")
            supervisor.wait_until_stopped()
        elif failed:
            sys.exit(1)  # srun then terminates the other ranks


def _open_directory(path: Path) -> RunOrSweepDirectory:
    return SweepDirectory(path) if SweepDirectory.exists_at(path) else RunDirectory(path)


def _filter_unfinished(directories: Sequence[RunOrSweepDirectory]) -> list[RunOrSweepDirectory]:
    return [
        directory
        for directory in directories
        if not (directory.result_file.exists() or directory.cancellation_file.exists())
    ]


def _is_trained_run(directory: RunOrSweepDirectory) -> bool:
    """Return whether `directory` is a run that has completed all of its training steps."""
    if not isinstance(directory, RunDirectory):
        return False
    state = directory.read_state()
    return state.step == state.steps


def _wait_and_forward_signals(
    supervisor: RunGroupSupervisor, stop_flag: StopFlag, use_save_timeout: bool
) -> None:
    """Wait until all child processes have exited, and forward stop signals to them.

    With `use_save_timeout`, return at most `_SAVE_TIMEOUT_SECONDS` after SIGUSR2. A run that has
    not saved by then resumes from its last checkpoint.
    """
    forwarded_signal = 0
    deadline = math.inf
    while not supervisor.poll_for_exit() and time.monotonic() < deadline:
        if stop_flag.signal_number != forwarded_signal:
            forwarded_signal = stop_flag.signal_number
            supervisor.send_stop_signal(forwarded_signal)
            if use_save_timeout and forwarded_signal == signal.SIGUSR2:
                deadline = time.monotonic() + _SAVE_TIMEOUT_SECONDS
        time.sleep(0.05)


if __name__ == "__main__":
    supervise_job(command=sys.argv[1:-1], paths=[Path(sys.argv[-1])])
