"""SLURM job arrays, configured from a cluster config and submitted through submitit."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import submitit
from submitit.core.utils import FailedJobError

from tavae_dist.config.schema import SlurmClusterConfig
from tavae_dist.errors import InputError, TavaeError
from tavae_dist.launch.run_group import check_runs_per_gpu
from tavae_dist.launch.slurm.supervisor import TIME_LIMIT_WARNING_SECONDS
from tavae_dist.launch.snapshot import build_snapshot_exports, get_snapshot_directory

# submitit's clean_env() removes these along with the variables of the submitting job. They
# describe the site, so they are restored.
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SBATCH_ACCOUNT")
# The submitit parameter for each value of cluster.memory_per.
_MEMORY_PARAMETERS = {"node": "mem", "cpu": "mem_per_cpu", "gpu": "mem_per_gpu"}


class SubmittedJob(NamedTuple):
    id: str
    log_file: Path


class _DryRunCapableExecutor(submitit.SlurmExecutor):
    """A SlurmExecutor that can render its sbatch script, even on a machine without SLURM."""

    @classmethod
    def affinity(cls) -> int:
        return 1  # the base class returns -1 without srun, and its constructor then raises

    def render_script(self, job_count: int) -> str:
        self.parameters["map_count"] = job_count if job_count > 1 else None
        try:
            return self._make_submission_file_text(self._submitit_command_str, "")
        finally:
            del self.parameters["map_count"]


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise InputError("sbatch is not on the PATH. To run without SLURM, add cluster=local.")


class JobArray:
    """An array of SLURM jobs with identical resources.

    Each job has `world_size` tasks (default: one for each node), and each task gets the cores and
    GPUs of `ranks_per_task` ranks. The jobs import the code from `snapshot_directory`, which the
    caller must create with `snapshot_code` before it submits them.
    """

    def __init__(
        self,
        name: str,
        cluster: SlurmClusterConfig,
        output_directory: Path,
        world_size: int | None,
        device_name: str,
        ranks_per_task: int = 1,
    ) -> None:
        self.snapshot_directory = get_snapshot_directory(output_directory)
        check_runs_per_gpu(cluster.runs_per_gpu, world_size)
        world_size = world_size or cluster.nodes
        if world_size % cluster.nodes:
            raise InputError(
                f"ranks={world_size} must be a multiple of cluster.nodes={cluster.nodes}."
            )
        if {"%", "\\", "\n"} & set(str(output_directory)):
            raise InputError(
                f"output={output_directory} contains %, \\ or a newline, which SLURM does not "
                "treat literally in a log path. Choose another output directory."
            )
        tasks_per_node = world_size // cluster.nodes
        cpus_per_task = cluster.cpus_per_rank * cluster.runs_per_gpu * ranks_per_task
        gpus_per_node = cluster.gpus_per_rank * tasks_per_node * ranks_per_task
        gres = None
        if gpus_per_node and device_name != "cpu":
            gres = ":".join(filter(None, ["gpu", cluster.gpu_type, str(gpus_per_node)]))
        # Without this, a job would inherit the thread count of the job that submitted it.
        thread_export = f"export OMP_NUM_THREADS={cluster.cpus_per_rank}"
        # A value from the command line is a string, and a value from a YAML file can be a bool.
        sbatch_options = {
            key: True if value in ("true", "True") else value
            for key, value in {"requeue": True, **cluster.sbatch}.items()
            if value not in (False, "false", "False")
        }
        self._executor = _DryRunCapableExecutor(output_directory / "slurm")
        self._executor.update_parameters(
            job_name=name,
            partition=cluster.partition,
            account=cluster.account,
            qos=cluster.qos,
            time=cluster.minutes,
            signal_delay_s=TIME_LIMIT_WARNING_SECONDS,
            nodes=cluster.nodes,
            ntasks_per_node=tasks_per_node,
            cpus_per_task=cpus_per_task,
            gres=gres,
            array_parallelism=cluster.array_limit,
            setup=[*cluster.setup, thread_export, build_snapshot_exports(self.snapshot_directory)],
            wckey=None,
            stderr_to_stdout=True,
            # SLURM 22.05 does not propagate --cpus-per-task from sbatch to srun.
            srun_args=["--kill-on-bad-exit=1", f"--cpus-per-task={cpus_per_task}"],
            additional_parameters=sbatch_options,
            **{_MEMORY_PARAMETERS[cluster.memory_per]: cluster.memory},
        )

    def render_script(self, job_count: int) -> str:
        """Return the sbatch script of an array of `job_count` jobs, without submitting it."""
        return self._executor.render_script(job_count)

    def submit_jobs[Argument](
        self, function: Callable[[Argument], None], arguments: Sequence[Argument]
    ) -> list[SubmittedJob]:
        """Submit one job for each of `arguments`. Every task of a job calls `function` with it."""
        site_environment = {key: os.environ[key] for key in _SITE_VARIABLES if key in os.environ}
        try:
            with submitit.helpers.clean_env():
                os.environ.update(site_environment)
                jobs = self._executor.map_array(function, arguments)
        except FailedJobError as error:
            raise TavaeError(
                f"SLURM rejected the jobs: {error}\nCheck the site's config file in cluster/. "
                "A site without GPUs needs cluster.gpus_per_rank=0."
            ) from None
        return [SubmittedJob(job.job_id, job.paths.stdout) for job in jobs]
