"""Submission of a study's missing runs, to SLURM or on this machine."""

from collections.abc import Sequence
from functools import partial
from itertools import batched, chain

from filelock import FileLock

from tavae_dist.config.schema import SlurmClusterConfig
from tavae_dist.errors import InputError
from tavae_dist.launch.local import run_locally
from tavae_dist.launch.process import ModuleCommand
from tavae_dist.launch.run_group import check_runs_per_gpu
from tavae_dist.launch.slurm.job_array import JobArray, require_slurm
from tavae_dist.launch.slurm.supervisor import supervise_job
from tavae_dist.launch.snapshot import get_snapshot_directory, snapshot_code
from tavae_dist.launch.status import JobStatusResolver
from tavae_dist.launch.study import Study
from tavae_dist.runner.run import Run
from tavae_dist.storage.base_directory import RunOrSweepDirectory
from tavae_dist.storage.run_directory import RunDirectory


def plan_submission(study: Study, include_cancelled: bool) -> tuple[list[Run], str | None]:
    """Return the runs that `submit_study` would start, and its sbatch script if it has one."""
    _check_gpu_sharing(study)
    missing_runs = _find_missing_runs(study, include_cancelled)
    cluster = study.cluster
    if not (missing_runs and isinstance(cluster, SlurmClusterConfig)):
        return missing_runs, None
    job_count = len(_split_into_run_groups(missing_runs, cluster.runs_per_gpu))
    return missing_runs, _build_job_array(study, cluster).render_script(job_count)


def submit_study(command: ModuleCommand, study: Study, include_cancelled: bool) -> list[Run]:
    """Start `command` for each run that is not done, running or queued, and return those runs.

    On SLURM this returns after submission. With cluster=local it returns when the runs have ended.
    """
    _check_gpu_sharing(study)
    cluster = study.cluster
    output_directory = study.runs[0].config.output
    if isinstance(cluster, SlurmClusterConfig):
        require_slurm()
        job_array = _build_job_array(study, cluster)
        snapshot_directory = job_array.snapshot_directory
    else:
        snapshot_directory = get_snapshot_directory(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    # The lock ensures that concurrent submissions see each other's jobs.
    with FileLock(output_directory / ".submit.lock"):
        study.record.save(output_directory)
        missing_runs = _find_missing_runs(study, include_cancelled)
        if not missing_runs:
            return []
        snapshot_code(snapshot_directory)
        for run in missing_runs:
            run.save()
            run.directory.clear_job()
            run.directory.cancellation_file.unlink(missing_ok=True)
            run.directory.write_state("queued")
        if isinstance(cluster, SlurmClusterConfig):
            run_groups = _split_into_run_groups(missing_runs, cluster.runs_per_gpu)
            submit_jobs(command, job_array, cluster.minutes, run_groups)
            return missing_runs
    run_locally(command, cluster, missing_runs, snapshot_directory)
    return missing_runs


def submit_jobs(
    command: ModuleCommand,
    job_array: JobArray,
    time_limit_minutes: int,
    run_groups: Sequence[Sequence[RunOrSweepDirectory]],
) -> None:
    """Submit one job for each run group, and record the job id in the group's directories."""
    job_function = partial(supervise_job, command, time_limit_minutes=time_limit_minutes)
    paths_by_job = [[directory.path for directory in run_group] for run_group in run_groups]
    try:
        jobs = job_array.submit_jobs(job_function, paths_by_job)
    except BaseException:
        for directory in chain.from_iterable(run_groups):
            directory.write_state("failed", error="The SLURM job was not submitted.")
        raise
    for run_group, job in zip(run_groups, jobs, strict=True):
        for directory in run_group:
            directory.write_job(job.id, job.log_file)


def _check_gpu_sharing(study: Study) -> None:
    for run in study.runs:
        check_runs_per_gpu(study.cluster.runs_per_gpu, run.config.ranks)


def _find_missing_runs(study: Study, include_cancelled: bool) -> list[Run]:
    """Return the runs that are not done, running or queued. Raise if one cannot be resumed."""
    status_resolver = JobStatusResolver()

    def is_missing(run: Run) -> bool:
        if (
            status_resolver.find_active_job(run.directory)
            or run.directory.is_locked()
            or run.read_result_if_eval_settings_match()
        ):
            return False
        return (
            include_cancelled or status_resolver.resolve_state(run.directory).status != "cancelled"
        )

    missing_runs = [run for run in study.runs if is_missing(run)]
    for run in missing_runs:
        run.check_resumable()
    return missing_runs


def _build_job_array(study: Study, cluster: SlurmClusterConfig) -> JobArray:
    world_sizes = {run.config.ranks or cluster.nodes for run in study.runs}
    if len(world_sizes) > 1:
        raise InputError(
            f"All runs of a job array need the same number of ranks, but these have "
            f"{sorted(world_sizes)}. Submit them separately with only=."
        )
    config = study.runs[0].config
    return JobArray(study.record.name, cluster, config.output, world_sizes.pop(), config.device)


def _split_into_run_groups(runs: Sequence[Run], group_size: int) -> list[tuple[RunDirectory, ...]]:
    return list(batched((run.directory for run in runs), group_size))
