"""The state of a run or sweep, combined from its directory and the SLURM queue."""

import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tavae_dist.launch.slurm.scheduler import is_active, query_job_states, read_job_exit_status
from tavae_dist.storage.base_directory import KILLED_MESSAGE, RunOrSweepDirectory, RunState


class JobStatusResolver:
    """A cached view of the SLURM queue.

    It calls `squeue` at most once, and only if an unfinished run has a job.
    """

    @cached_property
    def _job_states(self) -> dict[str, str] | None:
        """The SLURM state by job id, or None on a machine without SLURM."""
        return query_job_states() if shutil.which("squeue") else None

    def find_active_job(self, directory: RunOrSweepDirectory) -> str | None:
        """Return the id of the directory's job, if that job is pending or running."""
        job = directory.read_job()
        if job and self._job_states and is_active(self._job_states.get(job["id"])):
            return job["id"]
        return None

    def resolve_state(self, directory: RunOrSweepDirectory) -> RunState:
        """Return the stored state, corrected if the directory's job is pending or has ended."""
        state = directory.read_state()
        if state.status in ("done", "running", "cancelled"):
            return state
        job = directory.read_job()
        if job is None or self._job_states is None:
            return state
        job_state = self._job_states.get(job["id"])
        if job_state in ("RUNNING", "COMPLETING"):
            return state
        if is_active(job_state):
            return replace(state, status="queued", error=None)

        state = directory.read_state()  # the run may have ended since the first read
        if state.status in ("done", "running") or state.error not in (None, KILLED_MESSAGE):
            return state
        exit_status = read_job_exit_status(job_state, Path(job["log"]))
        if exit_status.cancelled:
            return replace(state, status="cancelled", error=None)
        if state.status == "stopped":
            return state
        error = state.error or f"Job {job['id']} ended before training began."
        return replace(state, status="failed", error=f"{error} {exit_status.reason}".strip())
