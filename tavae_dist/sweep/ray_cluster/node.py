"""The process that starts Ray on one node of a sweep. On the head node it also runs the driver.

    python -m tavae_dist.sweep.ray_cluster.node SWEEP_DIRECTORY TEMPORARY_DIRECTORY

Its parent is the subreaper. Ray reads environment variables at import, so the modules that import
it are imported only after `run_node` has set them.
"""

import logging
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from tavae_dist.errors import (
    EXPECTED_ERRORS,
    RunLockedError,
    StoppedError,
    TavaeError,
    describe_error,
)
from tavae_dist.files import read_json, write_json
from tavae_dist.processes import StopFlag, handle_stop_signals
from tavae_dist.storage.sweep_directory import SweepDirectory
from tavae_dist.sweep.ray_cluster.rendezvous import RendezvousDirectory
from tavae_dist.sweep.ray_cluster.resources import NodeResources
from tavae_dist.sweep.ray_cluster.subreaper import kill_descendants

log = logging.getLogger("tavae_dist.sweep")  # __name__ is "__main__" in this process

_RENDEZVOUS_TIMEOUT_SECONDS = 300


def run_node(sweep: SweepDirectory, temporary_directory: Path) -> None:
    """Run the sweep if this is the head node (rank 0), and otherwise join as a worker node."""
    rendezvous = RendezvousDirectory.from_sweep(sweep, temporary_directory)
    resources = NodeResources.detect(sweep.read_record())
    os.environ.update(
        resources.build_environment(),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN_PATH=str(rendezvous.token_file),
        RAY_memory_monitor_refresh_ms="0",  # the monitor would count the memory of other jobs too
        RAY_worker_niceness="0",  # by default, Ray's workers have a lower CPU priority
    )
    os.environ.pop("RAY_AUTH_TOKEN", None)  # it would take precedence over the token file
    # With these, `detect_rank_info` would treat each run's process as one rank of several.
    os.environ.pop("SLURM_STEP_NUM_TASKS", None)
    os.environ.pop("WORLD_SIZE", None)
    if rendezvous.rank > 0:
        _run_worker_node(rendezvous, resources, temporary_directory)
        return
    with sweep.acquire_lock():
        sweep.write_state("running")
        sweep.stop_file.unlink(missing_ok=True)
        try:
            _run_head_node(sweep, rendezvous, resources, temporary_directory)
        except StoppedError:
            sweep.write_state("stopped")
            raise
        sweep.write_state("done")


def _run_worker_node(
    rendezvous: RendezvousDirectory, resources: NodeResources, temporary_directory: Path
) -> None:
    _wait_until(rendezvous.head_address_file.exists, "the head node to start", StopFlag())
    from tavae_dist.sweep.ray_cluster import startup  # imports Ray

    head_address = read_json(rendezvous.head_address_file)
    startup.join_cluster(
        head_address, resources.slot_count, len(resources.gpu_ids), temporary_directory
    )


def _run_head_node(
    sweep: SweepDirectory,
    rendezvous: RendezvousDirectory,
    resources: NodeResources,
    temporary_directory: Path,
) -> None:
    subreaper_pid = os.getppid()
    rendezvous.create_with_token()
    from tavae_dist.sweep.ray_cluster import startup  # imports Ray

    # Stop signals are still blocked here. Ray's processes inherit the mask, and therefore keep
    # running while the runs save their checkpoints.
    head_address = startup.start_head(
        resources.slot_count,
        len(resources.gpu_ids),
        loopback_only=rendezvous.node_count == 1,
        temporary_directory=temporary_directory,
    )
    write_json(rendezvous.head_address_file, head_address)
    # Ray Tune and Optuna are slow to import, so the worker nodes join in the meantime.
    from tavae_dist.sweep.driver import run_tuner
    from tavae_dist.sweep.planner import AshaPlanner

    with handle_stop_signals() as stop_flag:
        stop_flag.is_cancelled = lambda: (
            sweep.cancellation_file.exists()
            or sweep.stop_file.exists()
            or os.getppid() != subreaper_pid
        )
        _wait_until(
            lambda: startup.count_joined_nodes() == rendezvous.node_count,
            "the worker nodes to join",
            stop_flag,
        )
        slot_count = startup.count_total_slots()
        log.info(
            "Sweep %s: %d run(s) at a time, on %d node(s), %s GPUs",
            sweep.path,
            slot_count,
            rendezvous.node_count,
            "with" if resources.gpu_ids else "without",
        )
        planner = AshaPlanner(sweep)
        run_tuner(planner, stop_flag, slot_count, resources.gpus_per_run, rendezvous.path)


def _wait_until(condition: Callable[[], bool], description: str, stop_flag: StopFlag) -> None:
    """Block until `condition` holds or a stop signal arrives. Raise on a timeout."""
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT_SECONDS
    while not (condition() or stop_flag.signal_number):
        if time.monotonic() > deadline:
            raise TavaeError(
                f"Timed out after {_RENDEZVOUS_TIMEOUT_SECONDS} s waiting for {description}. "
                "Check the nodes with `tavae doctor`."
            )
        time.sleep(0.1)


def main(sweep_path: str, temporary_path: str) -> int:
    sweep = SweepDirectory(Path(sweep_path))
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tavae_dist").setLevel(logging.INFO)
    try:
        with Path(os.devnull).open("w") as null_file, redirect_stdout(null_file):
            run_node(sweep, Path(temporary_path))
    except (RunLockedError, StoppedError) as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except Exception as error:
        if not isinstance(error, EXPECTED_ERRORS):
            traceback.print_exc()
        sweep.record_failure(describe_error(error))
        return 1
    return 0


if __name__ == "__main__":
    exit_code = main(*sys.argv[1:])
    kill_descendants()
    # Skip Ray's exit handlers: they send signals that its processes have blocked, and then wait.
    os._exit(exit_code)
