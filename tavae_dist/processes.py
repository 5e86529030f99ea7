"""Rank detection and stop signals. Importing this module does not import torch."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Literal

from tavae_dist.errors import StoppedError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)

# Each poll checks for a file, possibly on a network file system.
_CANCELLATION_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class RankInfo:
    """The rank of a process, and the program that started the ranks."""

    launcher: Literal["tavae", "torchrun", "srun"] = "tavae"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    # The number of ranks that divide this process's cores and GPUs among them. It is 1 under srun,
    # which allocates them to each rank separately.
    local_world_size: int = 1


def get_slurm_step_id() -> str:
    """Return an id that all tasks of a SLURM step share, and that changes at each restart."""
    variables = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    return "-".join(os.environ.get(variable, "0") for variable in variables)


def detect_rank_info() -> RankInfo | None:
    """Return the rank that torchrun or a multi-task srun assigned to this process, if any."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env and "MASTER_ADDR" in env:
        return RankInfo(
            launcher="torchrun",
            rank=int(env["RANK"]),
            world_size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_world_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
        )
    # SLURM_NTASKS is unsuitable: it is also set for a batch script, which is a single process.
    task_count = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    # A command in the shell of `srun --pty` is a single process too. Only that task has a terminal.
    if task_count > 1 and not os.isatty(0):
        return RankInfo(
            launcher="srun",
            rank=int(env["SLURM_PROCID"]),
            world_size=task_count,
            local_rank=int(env["SLURM_LOCALID"]),
        )
    return None


def count_available_cores() -> int:
    """Return the number of cores in the affinity mask, limited by the SLURM allocation.

    The limit is needed because some clusters do not bind a job to its allocated cores.
    """
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(core_count, int(os.environ.get("SLURM_CPUS_ON_NODE", core_count)))


@dataclass
class StopFlag:
    """A request to stop, which the main loop polls.

    The signal handler only sets this flag, because all ranks must save at the same step.
    """

    signal_number: int = 0  # 0 until a stop is requested
    is_cancelled: Callable[[], bool] = lambda: False  # a cancellation is treated as SIGTERM
    _last_poll_time: float = 0.0

    def poll_cancellation(self) -> None:
        """Set `signal_number` if `is_cancelled` returns true. The calls to it are rate-limited."""
        if time.monotonic() - self._last_poll_time > _CANCELLATION_POLL_SECONDS:
            self._last_poll_time = time.monotonic()
            if self.is_cancelled() and not self.signal_number:
                self.signal_number = signal.SIGTERM


def build_stopped_error(signal_number: int, detail: str) -> StoppedError:
    """Return the error "Stopped by <signal> <detail>", with `detail` such as "before training"."""
    signal_name = signal.Signals(signal_number).name
    return StoppedError(
        f"Stopped by {signal_name} {detail}. Repeat the command to resume the run.", signal_number
    )


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Block `STOP_SIGNALS` in this thread.

    A process started in this context inherits the signal mask, so it receives no stop signal until
    it enters `handle_stop_signals`.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def handle_stop_signals() -> Iterator[StopFlag]:
    """Unblock `STOP_SIGNALS`, and yield a flag that records them instead of ending the process."""
    stop_flag = StopFlag()

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        stop_flag.signal_number = signal_number

    previous_handlers = {number: signal.signal(number, record_signal) for number in STOP_SIGNALS}
    previously_blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield stop_flag
    finally:
        for number, handler in previous_handlers.items():
            # A child process may receive a signal from both SLURM and its parent. It ignores the
            # second one, which would otherwise kill it while it exits.
            signal.signal(number, signal.SIG_IGN if number in previously_blocked else handler)
