"""Cancellation of runs and sweeps, on this machine or on SLURM."""

from collections.abc import Sequence

from tavae_dist.launch.slurm.scheduler import cancel_jobs
from tavae_dist.launch.status import JobStatusResolver
from tavae_dist.storage.base_directory import RunOrSweepDirectory
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.storage.sweep_directory import SweepDirectory


def cancel_runs(
    directories: Sequence[RunOrSweepDirectory], status_resolver: JobStatusResolver
) -> list[RunOrSweepDirectory]:
    """Cancel the unfinished runs and sweeps in `directories`, and return them.

    A running process detects its cancellation file, saves a checkpoint and exits. A SLURM job is
    cancelled only if no other run still needs it.
    """
    unfinished = [directory for directory in directories if directory.read_state().status != "done"]
    # A sweep stops its runs itself. They get no cancellation file, so that they resume with it.
    sweep_run_names = {
        run.folder
        for directory in unfinished
        if isinstance(directory, SweepDirectory)
        for trial in directory.read_trials()
        for run in trial.runs
    }
    cancelled = [
        directory for directory in unfinished if directory.path.name not in sweep_run_names
    ]
    for directory in cancelled:
        directory.cancellation_file.touch()

    job_ids = {status_resolver.find_active_job(directory) for directory in cancelled}
    for output_directory in {directory.path.parent for directory in cancelled}:
        # With cluster.runs_per_gpu > 1, other runs can be in the same job.
        for other_run in RunDirectory.list_all(output_directory):
            is_unfinished = other_run.read_state().status in ("queued", "running", "stopped")
            if is_unfinished and not other_run.cancellation_file.exists():
                job_ids.discard(status_resolver.find_active_job(other_run))
    cancel_jobs([job_id for job_id in job_ids if job_id])
    return cancelled


def clear_cancellation(directory: RunDirectory) -> None:
    """Undo the cancellation of a run that the user starts with `tavae train` or `tavae resume`."""
    if directory.is_locked():
        return
    if JobStatusResolver().resolve_state(directory).status == "cancelled":
        directory.clear_job()
        directory.cancellation_file.unlink(missing_ok=True)
