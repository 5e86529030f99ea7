"""Child processes that execute one rank of a run, one node of a sweep, or interleaved runs."""

import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from tavae_dist.processes import STOP_SIGNALS, block_stop_signals
from tavae_dist.storage.base_directory import RunOrSweepDirectory
from tavae_dist.storage.run_directory import RunDirectory

# The arguments of `python -m` that continue a run or sweep. Its directory is appended to them.
ModuleCommand = Sequence[str]


def _start_module(
    arguments: Sequence[object], environment: Mapping[str, str], **popen_options: Any
) -> subprocess.Popen[bytes]:
    # The child inherits the signal mask, so it receives no stop signal before it has handlers.
    with block_stop_signals():
        return subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env={**os.environ, **environment},
            **popen_options,
        )


class ChildProcess:
    """The process `python -m COMMAND DIRECTORY`, for one run or sweep.

    If the process fails without recording the cause in `directory`, `poll_for_exit` records it.
    With `separate_log`, its stderr goes to the directory's log file.
    """

    def __init__(
        self,
        command: ModuleCommand,
        directory: RunOrSweepDirectory,
        environment: Mapping[str, str],
        rank: int = 0,
        separate_log: bool = False,
    ) -> None:
        self.directory = directory
        self._rank = rank
        with ExitStack() as stack:
            stderr = stack.enter_context(directory.log_file.open("ab")) if separate_log else None
            self._child = _start_module([*command, directory.path], environment, stderr=stderr)

    @property
    def was_stopped(self) -> bool:
        """Whether a stop signal N ended the process: handled (128 + N) or unhandled (-N)."""
        return any(
            self._child.returncode in (128 + signal_number, -signal_number)
            for signal_number in STOP_SIGNALS
        )

    @property
    def has_failed(self) -> bool:
        return bool(self._child.returncode) and not self.was_stopped

    def poll_for_exit(self) -> bool:
        if self._child.returncode is not None:
            return True
        exit_code = self._child.poll()
        if exit_code and self.has_failed:
            self._record_failure(exit_code)
        return exit_code is not None

    def send_stop_signal(self, signal_number: int = signal.SIGTERM) -> None:
        if not self.poll_for_exit():
            self._child.send_signal(signal_number)

    def wait(self) -> int:
        return self._child.wait()

    def _record_failure(self, exit_code: int) -> None:
        if exit_code < 0:
            self.directory.record_killed_rank(self._rank, -exit_code)
        elif self.directory.read_state().status == "queued":
            self.directory.record_failure(
                f"The process exited with code {exit_code} before training started."
            )


class SharedProcess:
    """The process `tavae_dist.runner.interleaved`, which trains all runs in `directories`."""

    def __init__(self, directories: Sequence[RunDirectory], environment: Mapping[str, str]) -> None:
        self.directories = directories
        self._receiver, sender = multiprocessing.Pipe(duplex=False)
        # CUDA maps streams onto 8 hardware queues by default. Streams in one queue run serially.
        queue_count = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        paths = [directory.path for directory in directories]
        with sender:
            self._child = _start_module(
                ["tavae_dist.runner.interleaved", sender.fileno(), *paths],
                {"CUDA_DEVICE_MAX_CONNECTIONS": queue_count, **environment},
                pass_fds=[sender.fileno()],
            )

    def read_statuses(self) -> Iterator[tuple[RunDirectory, str]]:
        """Yield each run released since the last call, with its status. Does not block."""
        with suppress(EOFError):
            while self._receiver.poll():
                index, status = self._receiver.recv()
                yield self.directories[index], status

    def poll(self) -> int | None:
        return self._child.poll()

    def send_signal(self, signal_number: int) -> None:
        self._child.send_signal(signal_number)

    def wait(self) -> int:
        return self._child.wait()
