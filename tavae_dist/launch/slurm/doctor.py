"""`tavae doctor`: a short SLURM job that checks a site, with the resource layout of a run's job."""

import logging
import os
import socket
import time
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypedDict

from tavae_dist.config.schema import SlurmClusterConfig
from tavae_dist.errors import TavaeError
from tavae_dist.files import read_json, write_json
from tavae_dist.launch.slurm.job_array import JobArray, require_slurm
from tavae_dist.launch.slurm.scheduler import (
    cancel_jobs,
    is_active,
    query_job_states,
    read_job_exit_status,
    requeue_current_job,
)
from tavae_dist.launch.snapshot import snapshot_code
from tavae_dist.processes import RankInfo, detect_rank_info
from tavae_dist.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)

_CHECK_NAMES = ("storage", "devices", "rendezvous", "locks", "requeue")
_OUTCOMES_WORST_FIRST = ("failed", "not reached", "ok")
_TIME_LIMIT_MINUTES = 10


class CheckResult(TypedDict):
    check: str
    outcome: str  # the worst outcome over all ranks
    detail: str


class SiteReport(TypedDict):
    """The document that `tavae doctor --json` prints."""

    job: str
    log: str
    checks: list[CheckResult]
    failed: int  # the number of checks whose outcome is not "ok"


def check_site(
    cluster: SlurmClusterConfig,
    output_directory: Path,
    world_size: int | None,
    device_name: str,
    timeout_seconds: float,
) -> SiteReport:
    """Submit the check job, wait up to `timeout_seconds` for it, and collect its results."""
    require_slurm()
    job_cluster = cluster.model_copy(update={"minutes": min(cluster.minutes, _TIME_LIMIT_MINUTES)})
    job_array = JobArray("tavae_doctor", job_cluster, output_directory, world_size, device_name)
    result_directory = output_directory / "slurm" / f"doctor-{uuid.uuid4().hex[:8]}"
    result_directory.mkdir(parents=True)
    snapshot_code(job_array.snapshot_directory)
    expects_gpu = device_name != "cpu" and cluster.gpus_per_rank > 0
    job_function = partial(_run_checks, "cuda" if expects_gpu else device_name)
    (job,) = job_array.submit_jobs(job_function, [result_directory])

    log.info("Waiting for job %s. It requeues itself once, which can take a few minutes.", job.id)
    deadline = time.monotonic() + timeout_seconds
    try:
        while is_active(job_state := query_job_states().get(job.id)):
            if time.monotonic() >= deadline:
                break
            time.sleep(2)
    finally:
        cancel_jobs([job.id])

    if is_active(job_state):
        not_reached_detail = f"The job was still {job_state} after {timeout_seconds:g} s."
    else:
        not_reached_detail = read_job_exit_status(job_state, job.log_file).reason
    checks = []
    for check_name in _CHECK_NAMES:
        # Only rank 0 reports the requeue.
        rank_count = 1 if check_name == "requeue" else world_size or cluster.nodes
        checks.append(_collect_result(result_directory, check_name, rank_count, not_reached_detail))
    failed_count = sum(check["outcome"] != "ok" for check in checks)
    return {"job": job.id, "log": str(job.log_file), "checks": checks, "failed": failed_count}


def _collect_result(
    result_directory: Path, check_name: str, rank_count: int, not_reached_detail: str
) -> CheckResult:
    """Combine the [outcome, detail] files that `rank_count` ranks should have written."""
    paths = sorted(result_directory.glob(f"{check_name}-*.json"))
    rank_results = [read_json(path) for path in paths]
    if len(rank_results) < rank_count:
        rank_results.append(["not reached", not_reached_detail])
    worst_outcome = min((outcome for outcome, _ in rank_results), key=_OUTCOMES_WORST_FIRST.index)
    details = dict.fromkeys(detail for outcome, detail in rank_results if outcome == worst_outcome)
    return {"check": check_name, "outcome": worst_outcome, "detail": "; ".join(details)}


def _run_checks(device_name: str, result_directory: Path) -> None:
    """Run the checks on this rank of the job, and write one result file for each."""
    rank_info = detect_rank_info() or RankInfo("srun")
    hostname = socket.gethostname()

    def write_result(check_name: str, outcome: str, detail: str) -> None:
        write_json(result_directory / f"{check_name}-{rank_info.rank}.json", [outcome, detail])

    if (result_directory / "locks-0.json").exists() and os.environ.get("SLURM_RESTART_COUNT"):
        if rank_info.rank == 0:
            write_result("requeue", "ok", f"restarted on {hostname}")
        return
    write_result("storage", "ok", f"{hostname} can read and write the output directory")

    # Imported here because the submitting process does not need torch.
    import torch

    from tavae_dist.distributed.devices import select_device
    from tavae_dist.distributed.process_group import open_process_group

    current_check = "devices"
    try:
        device = select_device(device_name, rank_info.local_rank)
        lstm_output, _ = torch.nn.LSTM(4, 4).to(device)(torch.ones(2, 4, device=device))
        lstm_output.sum().backward()
        hardware_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        write_result(current_check, "ok", f"{hostname}: {hardware_name}")

        current_check = "rendezvous"
        with (
            open_process_group(rank_info, device, result_directory) as dist_context,
            ExitStack() as stack,
        ):
            joined_count = int(dist_context.all_reduce_sum(torch.ones((), device=device)))
            if rank_info.world_size > 1:
                detail = f"{joined_count} of {rank_info.world_size} ranks joined"
            else:
                detail = "only one rank; set cluster.nodes=2 to check two nodes"
            all_joined = joined_count == rank_info.world_size
            write_result(current_check, "ok" if all_joined else "failed", detail)

            current_check = "locks"
            dist_context.run_on_rank_zero_and_broadcast(
                lambda: stack.enter_context(RunDirectory(result_directory).acquire_lock())
            )
            if RunDirectory(result_directory).is_locked():
                write_result(current_check, "ok", f"{hostname} detects rank 0's file lock")
            else:
                write_result(current_check, "failed", f"{hostname} cannot see rank 0's file lock")
            dist_context.all_reduce_max(0)  # a barrier: rank 0 holds the lock until all have tested

        current_check = "requeue"
        if rank_info.rank == 0:
            requeue_current_job()
    except (TavaeError, OSError, RuntimeError) as error:
        write_result(current_check, "failed", f"{hostname}: {error}")
        raise SystemExit(1) from error
