"""The per-node subreaper of a sweep.

    python -m tavae_dist.sweep.ray_cluster.subreaper SWEEP_DIRECTORY

It starts the Ray node process, and kills all descendant processes when the sweep or the parent
process exits.
"""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tavae_dist.processes import STOP_SIGNALS, block_stop_signals, handle_stop_signals
from tavae_dist.storage.sweep_directory import SweepDirectory
from tavae_dist.sweep.ray_cluster.rendezvous import RendezvousDirectory

_PR_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h
_NODE_MODULE = "tavae_dist.sweep.ray_cluster.node"


def run_subreaper(sweep: SweepDirectory) -> int:
    """Run the node process, forward stop signals to it, and return the exit code to report."""
    parent_pid = os.getppid()
    os.setsid()  # survive a signal to the parent's process group
    if sys.platform == "linux":
        # Orphaned descendants, such as Ray's agents, are then reparented to this process.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with (
        handle_stop_signals() as stop_flag,
        # TMPDIR is ignored, because the paths of Ray's Unix sockets must be short.
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as temporary_path,
    ):
        rendezvous = RendezvousDirectory.from_sweep(sweep, Path(temporary_path))
        is_head = rendezvous.rank == 0
        with block_stop_signals():
            node_process = subprocess.Popen(
                [sys.executable, "-m", _NODE_MODULE, sweep.path, temporary_path]
            )
        try:
            while (
                node_process.poll() is None
                and os.getppid() == parent_pid
                and not rendezvous.shutdown_file.exists()
            ):
                if stop_flag.signal_number:
                    node_process.send_signal(stop_flag.signal_number)
                    stop_flag.signal_number = 0
                time.sleep(0.1)
            exit_code = node_process.poll() or 0
            if exit_code and not is_head and rendezvous.shutdown_file.exists():
                exit_code = 0  # this worker lost the head node, which reports the actual cause
        finally:
            if is_head:
                rendezvous.announce_shutdown()
            kill_descendants()

    process_name = "The sweep's driver" if is_head else f"Ray on node {rendezvous.rank}"
    if exit_code < 0:
        sweep.record_failure(f"{process_name} was killed by {signal.Signals(-exit_code).name}.")
        return 1
    was_stopped = exit_code - 128 in STOP_SIGNALS
    if exit_code and not was_stopped and not is_head:  # the head node records its own errors
        sweep.record_failure(f"{process_name} exited with code {exit_code}.")
    return exit_code


def kill_descendants() -> None:
    """Kill all descendants by pid. `ray stop` matches names, so it would kill other jobs' Ray."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)


if __name__ == "__main__":
    sys.exit(run_subreaper(SweepDirectory(Path(sys.argv[1]))))
