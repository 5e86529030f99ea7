"""Starting or resuming a sweep: on this machine, in the current SLURM allocation or in a new job.

Each node has this process tree, in which only a SLURM node has the supervisor:

    launch.slurm.supervisor -> ray_cluster.subreaper -> ray_cluster.node -> Ray's processes
"""

import logging
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from filelock import FileLock

from tavae_dist.config.compose import pop_cluster_config
from tavae_dist.config.overrides import Overrides
from tavae_dist.config.schema import LocalClusterConfig, SlurmClusterConfig
from tavae_dist.errors import InputError, RunLockedError, StoppedError, TavaeError
from tavae_dist.files import make_absolute
from tavae_dist.launch.process import ChildProcess, ModuleCommand
from tavae_dist.launch.slurm import supervisor
from tavae_dist.launch.slurm.job_array import JobArray, require_slurm
from tavae_dist.launch.snapshot import (
    build_snapshot_environment,
    get_snapshot_directory,
    snapshot_code,
)
from tavae_dist.launch.status import JobStatusResolver
from tavae_dist.launch.submit import submit_jobs
from tavae_dist.processes import detect_rank_info, handle_stop_signals
from tavae_dist.storage.records import SweepRecord
from tavae_dist.storage.sweep_directory import SweepDirectory
from tavae_dist.sweep.define import define_sweep
from tavae_dist.sweep.ray_cluster import subreaper
from tavae_dist.sweep.ray_cluster.rendezvous import RENDEZVOUS_DIRECTORY_PREFIX
from tavae_dist.sweep.ray_cluster.resources import NodeResources, count_runs_per_gpu

log = logging.getLogger(__name__)

_NODE_COMMAND: ModuleCommand = (subreaper.__name__,)
# Prefixes of the variables through which srun inherits the job's task count and CPUs per task.
_PER_TASK_VARIABLE_PREFIXES = ("SLURM_NTASKS", "SLURM_CPUS_PER_TASK", "SLURM_CPU_BIND", "SRUN_CPU")


def start_sweep(overrides: Overrides) -> SweepDirectory:
    """Start, resume or extend a sweep. Return when it is done, or has been submitted to SLURM."""
    if detect_rank_info():
        raise InputError(
            "`tavae tune` was started as several ranks. Start it once, without srun or torchrun: "
            "it uses all nodes of the job."
        )
    sweep_overrides = dict(overrides)
    has_cluster_override = any(key.partition(".")[0] == "cluster" for key in overrides)
    cluster = pop_cluster_config(sweep_overrides) if has_cluster_override else None
    if isinstance(cluster, LocalClusterConfig):
        if "cluster.parallel" in overrides:
            sweep_overrides.setdefault("tune.parallel", cluster.parallel * cluster.runs_per_gpu)
        if cluster.runs_per_gpu > 1:
            sweep_overrides.setdefault("tune.gpus", 1 / cluster.runs_per_gpu)
    current_job_id = os.environ.get("SLURM_JOB_ID")
    in_allocation = bool(current_job_id) and "SLURM_JOB_NUM_NODES" in os.environ and cluster is None

    sweep = _find_requeued_sweep(overrides) if in_allocation else None
    if sweep is None:
        sweep, record = define_sweep(sweep_overrides)
        if isinstance(cluster, SlurmClusterConfig):
            job_array = _build_job_array(cluster, sweep, record)
            snapshot_directory = job_array.snapshot_directory
        else:
            if not in_allocation:
                NodeResources.detect(record)  # raises for too few GPUs, before anything is stored
            snapshot_directory = get_snapshot_directory(sweep.output_directory)
        record["command"] = dict(overrides)
        record["code"] = snapshot_directory.name
        # The lock ensures that concurrent starts of the sweep see each other.
        with FileLock(sweep.output_directory / ".submit.lock"):
            if _is_complete(sweep, record):
                log.info("%s is already done. Raise tune.trials to extend it.", sweep.path)
                return sweep
            _enqueue_sweep(sweep, record, current_job_id)
            snapshot_code(snapshot_directory)
            if isinstance(cluster, SlurmClusterConfig):
                submit_jobs(_NODE_COMMAND, job_array, cluster.minutes, [[sweep]])
                return sweep
            # If stderr is a file, this is a batch job, which `tavae cancel` is allowed to end.
            if in_allocation and (stderr_path := Path("/proc/self/fd/2").resolve()).is_file():
                sweep.write_job(str(current_job_id), stderr_path)

    snapshot_directory = sweep.output_directory / "code" / sweep.read_record()["code"]
    environment = build_snapshot_environment(snapshot_directory)
    if in_allocation:
        exit_code = _run_in_allocation(sweep, environment)
    else:
        exit_code = _run_on_this_machine(sweep, environment)
    _raise_if_unfinished(sweep, exit_code)
    return sweep


def _find_requeued_sweep(overrides: Overrides) -> SweepDirectory | None:
    """Return the unfinished sweep that the current job started before it was requeued.

    Defining the sweep again could give another id, if the config files were edited since.
    """
    for sweep in SweepDirectory.list_all(make_absolute(str(overrides.get("output", "runs")))):
        job = sweep.read_job()
        if (
            job
            and job["id"] == os.environ["SLURM_JOB_ID"]
            and not sweep.read_result()
            and sweep.read_record()["command"] == overrides
        ):
            return sweep
    return None


def _is_complete(sweep: SweepDirectory, record: SweepRecord) -> bool:
    """Return whether the stored result has the trials and seeds of `record`, and no failed run."""
    result = sweep.read_result()
    return bool(
        result
        and "failed" not in result["runs"]
        and result["tune"]["trials"] >= record["tune"]["trials"]
        and result["tune"]["seeds"] >= record["tune"]["seeds"]
    )


def _enqueue_sweep(sweep: SweepDirectory, record: SweepRecord, current_job_id: str | None) -> None:
    """Store `record`, remove the transient files of earlier starts, and set the status "queued"."""
    allowed_job_ids = (None, current_job_id)
    if sweep.is_locked() or JobStatusResolver().find_active_job(sweep) not in allowed_job_ids:
        raise RunLockedError(f"{sweep.path} is already running or queued. See `tavae status`.")
    for path in sweep.path.glob(f"{RENDEZVOUS_DIRECTORY_PREFIX}*"):
        shutil.rmtree(path)
    sweep.write_record(record)
    sweep.clear_job()
    sweep.result_file.unlink(missing_ok=True)
    sweep.cancellation_file.unlink(missing_ok=True)
    sweep.write_state("queued")


def _build_job_array(
    cluster: SlurmClusterConfig, sweep: SweepDirectory, record: SweepRecord
) -> JobArray:
    """Return a job with one task on each node, which has the resources for tune.parallel runs.

    This updates tune.gpus and tune.parallel in `record`. The default of tune.parallel is the
    number of runs that share one GPU.
    """
    require_slurm()
    tune_settings = record["tune"]
    tune_settings["gpus"] = min(tune_settings["gpus"], 1 / cluster.runs_per_gpu)
    runs_per_gpu = count_runs_per_gpu(tune_settings["gpus"])
    runs_per_node = tune_settings["parallel"] or runs_per_gpu
    tune_settings["parallel"] = runs_per_node
    return JobArray(
        f"tune_{record['id']}",
        cluster.model_copy(update={"runs_per_gpu": runs_per_gpu}),
        sweep.output_directory,
        world_size=None,
        device_name=record["device"],
        ranks_per_task=record["ranks"] * math.ceil(runs_per_node / runs_per_gpu),
    )


def _run_on_this_machine(sweep: SweepDirectory, environment: dict[str, str]) -> int:
    """Run the sweep in a child process, forward stop signals to it, and return its exit code."""
    with handle_stop_signals() as stop_flag:
        process = ChildProcess(_NODE_COMMAND, sweep, environment)
        while not process.poll_for_exit():
            if stop_flag.signal_number:
                process.send_stop_signal(stop_flag.signal_number)
                stop_flag.signal_number = 0
            time.sleep(0.05)
    return process.wait()


def _run_in_allocation(sweep: SweepDirectory, environment: dict[str, str]) -> int:
    """Run the sweep as a job step with one task on each node, and return srun's exit code."""
    node_count = os.environ["SLURM_JOB_NUM_NODES"]
    # Each task of this step must get all of the job's resources on its node.
    inherited_environment = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(_PER_TASK_VARIABLE_PREFIXES)
    }
    srun_command = [
        "srun",
        f"--nodes={node_count}",
        f"--ntasks={node_count}",
        "--ntasks-per-node=1",
        "--whole",
        "--overlap",
        "--cpu-bind=none",
        "--kill-on-bad-exit=1",
        "--export=ALL",
    ]
    task_command = [sys.executable, "-m", supervisor.__name__, *_NODE_COMMAND, str(sweep.path)]
    with handle_stop_signals() as stop_flag:
        srun_process = subprocess.Popen(
            [*srun_command, *task_command],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            env=inherited_environment | environment,
            start_new_session=True,  # srun would kill its tasks on a second Ctrl-C
        )
        while srun_process.poll() is None:
            if stop_flag.signal_number:
                sweep.stop_file.touch()
            time.sleep(0.1)
    return srun_process.returncode


def _raise_if_unfinished(sweep: SweepDirectory, exit_code: int) -> None:
    if sweep.read_result():
        return
    if failure := sweep.read_failure():
        raise TavaeError(f"{failure} The same command continues the sweep.")
    if exit_code > 128 or sweep.read_state().status in ("stopped", "cancelled"):
        signal_number = exit_code - 128 if exit_code > 128 else signal.SIGTERM.value
        raise StoppedError("The sweep was stopped before it finished.", signal_number)
    raise TavaeError(f"The sweep's process exited with code {exit_code}.")
