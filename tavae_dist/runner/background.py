"""Worker processes for optional jobs. They exit with their parent, even if it gets SIGKILL."""

import _thread
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from tavae_dist.processes import block_stop_signals

_CLEANUP_TIMEOUT_SECONDS = 2.0

BackgroundJob = Callable[[], object]


@contextmanager
def run_in_background(jobs: Sequence[BackgroundJob], worker_count: int) -> Iterator[None]:
    """Distribute the picklable `jobs` over at most `worker_count` workers until the block exits.

    Results, output and errors are discarded, so the caller must not rely on a job's completion.
    """
    # Pass `sys.path` as PYTHONPATH. `-P` stops Python from prepending the working directory.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:
        for index in range(min(worker_count, len(jobs))):
            # Workers keep stop signals blocked. They exit when their stdin reaches EOF.
            with suppress(OSError), block_stop_signals():
                worker = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    env=environment,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
                stack.callback(_stop_worker, worker)
                assert worker.stdin
                pickle.dump(jobs[index::worker_count], worker.stdin)
        yield


def _stop_worker(worker: subprocess.Popen[bytes]) -> None:
    try:
        worker.communicate(timeout=_CLEANUP_TIMEOUT_SECONDS)  # closes its standard input
    except subprocess.TimeoutExpired:
        worker.kill()
        worker.wait()


def _exit_on_stdin_eof() -> None:
    os.read(sys.stdin.fileno(), 1)
    _thread.interrupt_main()  # KeyboardInterrupt lets a job delete its temporary file
    time.sleep(_CLEANUP_TIMEOUT_SECONDS)
    os._exit(1)


def _run_worker() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # SIG_IGN may have been inherited
    jobs = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_on_stdin_eof, daemon=True).start()
    for job in jobs:
        with suppress(Exception):
            job()


if __name__ == "__main__":
    _run_worker()
