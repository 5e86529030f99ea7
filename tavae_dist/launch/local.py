"""Execution of a study's runs on this machine (cluster=local)."""

import logging
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

from tavae_dist.config.schema import LocalClusterConfig
from tavae_dist.distributed.gpus import list_available_gpus
from tavae_dist.launch.process import ModuleCommand
from tavae_dist.launch.run_group import RunGroupSupervisor
from tavae_dist.launch.snapshot import build_snapshot_environment
from tavae_dist.processes import count_available_cores, handle_stop_signals
from tavae_dist.runner.run import Run

log = logging.getLogger(__name__)


def run_locally(
    command: ModuleCommand,
    cluster: LocalClusterConfig,
    runs: Sequence[Run],
    snapshot_directory: Path,
) -> None:
    """Execute `command` for each of `runs`, and return when all processes have exited.

    There are up to `cluster.parallel` slots. Each executes one run group at a time: up to
    `cluster.runs_per_gpu` runs that share a GPU. After a stop signal, the active runs save a
    checkpoint and KeyboardInterrupt is raised.
    """
    group_size = min(cluster.runs_per_gpu, len(runs))
    slot_count = min(cluster.parallel, math.ceil(len(runs) / group_size))
    pending_runs = list(runs)
    supervisors: dict[int, RunGroupSupervisor] = {}  # by slot index
    try:
        with handle_stop_signals() as stop_flag:
            while pending_runs or supervisors:
                if stop_flag.signal_number:
                    raise KeyboardInterrupt
                while len(supervisors) < slot_count:
                    run_group = _pop_next_run_group(pending_runs, group_size, len(runs))
                    if not run_group:
                        break
                    slot_index = min(set(range(slot_count)) - supervisors.keys())
                    environment = build_snapshot_environment(snapshot_directory)
                    environment |= _build_slot_environment(
                        slot_index, slot_count, group_size, run_group[0].config.ranks or 1
                    )
                    supervisors[slot_index] = RunGroupSupervisor(
                        command,
                        [run.directory for run in run_group],
                        environment,
                        has_gpu=bool(list_available_gpus()),
                        separate_logs=group_size > 1,
                    )
                time.sleep(0.1)
                supervisors = {
                    index: supervisor
                    for index, supervisor in supervisors.items()
                    if not supervisor.poll_for_exit()
                }
    finally:
        _stop_runs(list(supervisors.values()), pending_runs)


def _stop_runs(supervisors: Sequence[RunGroupSupervisor], pending_runs: Sequence[Run]) -> None:
    """Stop the active runs, and change the status of every run still queued to "stopped"."""
    for supervisor in supervisors:
        supervisor.send_stop_signal()
    for supervisor in supervisors:
        supervisor.wait_until_stopped()
    directories = [directory for supervisor in supervisors for directory in supervisor.directories]
    directories += [run.directory for run in pending_runs]
    for directory in directories:
        if directory.read_state().status == "queued":
            directory.write_state("stopped")


def _pop_next_run_group(
    pending_runs: list[Run], group_size: int, total_run_count: int
) -> list[Run]:
    """Remove and return the next `group_size` runs of `pending_runs`.

    Runs that another command has started, finished or cancelled in the meantime are discarded.
    """
    run_group: list[Run] = []
    while pending_runs and len(run_group) < group_size:
        run = pending_runs.pop(0)
        if run.directory.read_state().status not in ("done", "running", "cancelled"):
            run_number = total_run_count - len(pending_runs)
            log_file_note = f", logging to {run.directory.log_file}" if group_size > 1 else ""
            log.info("Run %d of %d%s", run_number, total_run_count, log_file_note)
            run_group.append(run)
    return run_group


def _build_slot_environment(
    slot_index: int, slot_count: int, group_size: int, world_size: int
) -> dict[str, str]:
    """Return the variables that assign GPUs to a slot and divide the cores among all processes."""
    if slot_count * group_size == 1:
        return {}
    thread_count = max(1, count_available_cores() // (slot_count * group_size * world_size))
    environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(thread_count))}
    if gpu_ids := list_available_gpus():
        # A run uses the first `world_size` visible GPUs, so each slot gets a rotated list.
        first_index = slot_index * world_size % len(gpu_ids)
        rotated_gpu_ids = gpu_ids[first_index:] + gpu_ids[:first_index]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(rotated_gpu_ids)
    return environment
