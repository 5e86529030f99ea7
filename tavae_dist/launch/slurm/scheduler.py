"""Wrappers of `squeue`, `scancel` and `scontrol`. None of them needs SLURM accounting."""

import getpass
import os
import re
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tavae_dist.errors import TavaeError

_TERMINAL_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_LOG_TAIL_BYTES = 2**14
# submitit logs this at each start of a job. A requeued job appends to the same log.
_JOB_START_MARKER = "Starting with JobEnv"
_CANCELLATION_NOTICE = re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT .*")
# A cancellation notice with none of these reasons means that a user cancelled the job.
_SYSTEM_CANCELLATION_REASON = re.compile("DUE TO (TIME LIMIT|PREEMPTION|JOB REQUEUE|NODE FAILURE)")
_SLURM_ERROR_LINE = re.compile(r"^(?:srun|slurmstepd\S*): error: .*", re.MULTILINE)


def _run_slurm_command(*command: str) -> str:
    # Variables such as SQUEUE_PARTITION would filter out jobs.
    environment = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("SQUEUE_", "SCANCEL_"))
    }
    process = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    if process.returncode:
        raise TavaeError(f"{command[0]} failed: {process.stderr.strip()}")
    return process.stdout


def query_job_states() -> dict[str, str]:
    """Return the state by id of this user's jobs, including those that ended minutes ago."""
    options = ["--noheader", "--array", "--all", "--states=all", "--format=%i %T"]
    lines = _run_slurm_command("squeue", *options, f"--user={getpass.getuser()}").splitlines()
    return dict(line.split() for line in lines)


def is_active(job_state: str | None) -> bool:
    """Return whether a job has not ended. `job_state` is None if SLURM no longer lists the job."""
    return job_state is not None and job_state not in _TERMINAL_STATES


def cancel_jobs(job_ids: Collection[str]) -> None:
    if job_ids:
        _run_slurm_command("scancel", "--quiet", *job_ids)


def requeue_current_job() -> bool:
    """Requeue the job of this process, and return whether it was requeued.

    A job that SLURM is already terminating is not, because that would undo a cancellation.
    """
    job_id = os.environ["SLURM_JOB_ID"]
    # The SLURM_JOB_ID of an array's last job also identifies the entire array.
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if query_job_states().get(job_id) != "RUNNING":
        return False
    _run_slurm_command("scontrol", "requeue", job_id)
    return True


@dataclass(frozen=True)
class JobExitStatus:
    cancelled: bool  # by a user
    reason: str  # complete sentences for an error message; empty if nothing is known


def read_job_exit_status(job_state: str | None, log_file: Path) -> JobExitStatus:
    """Determine why a job ended, from `job_state` and the end of `log_file`.

    The log is needed because SLURM lists a job only for a few minutes after it ends. After that,
    `job_state` is None.
    """
    try:
        with log_file.open("rb") as file:
            file.seek(max(0, log_file.stat().st_size - _LOG_TAIL_BYTES))
            log_tail = file.read().decode(errors="replace")
    except OSError:
        reason = (
            "The job has no log: it was cancelled while pending, or its node cannot write to the "
            "output directory."
        )
        return JobExitStatus(job_state == "CANCELLED", reason)
    log_text = log_tail.rpartition(_JOB_START_MARKER)[2]

    sentences = []
    if job_state is None:
        notices = _CANCELLATION_NOTICE.findall(log_text)
        cancelled = bool(notices) and not _SYSTEM_CANCELLATION_REASON.search(notices[-1])
    else:
        cancelled = job_state == "CANCELLED"
        sentences.append(f"SLURM reports {job_state}.")
    if lines := _SLURM_ERROR_LINE.findall(log_text) or log_text.strip().splitlines():
        sentences.append(f"From the job log: {lines[-1]}")
    return JobExitStatus(cancelled, " ".join(sentences))
