"""The ranks of a run: spawned on this machine, or already started by torchrun or srun."""

import multiprocessing
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from pathlib import Path

from tavae_dist.distributed.context import DistributedContext
from tavae_dist.distributed.devices import configure_cpu_runtime, select_device
from tavae_dist.distributed.numerics import use_reproducible_numerics
from tavae_dist.distributed.process_group import open_process_group
from tavae_dist.errors import (
    EXPECTED_ERRORS,
    InputError,
    PausedError,
    RankLostError,
    RunLockedError,
    StoppedError,
    describe_error,
    translate_allocation_failures,
)
from tavae_dist.processes import (
    RankInfo,
    StopFlag,
    block_stop_signals,
    detect_rank_info,
    handle_stop_signals,
)
from tavae_dist.runner.memory import build_training_memory_advice
from tavae_dist.runner.run import Run, check_world_size
from tavae_dist.runner.train import RankFunction, RankResult

_JOIN_TIMEOUT_SECONDS = 10


def run_on_ranks(rank_function: RankFunction, run: Run) -> RankResult:
    """Call `rank_function` on every rank of `run`, and return the result of this process's rank.

    Without an external launcher, this process is rank 0 and spawns the other ranks.
    """
    requested_world_size = run.config.ranks
    with handle_stop_signals() as stop_flag:
        if rank_info := detect_rank_info():
            if requested_world_size not in (None, rank_info.world_size):
                raise InputError(
                    f"ranks={requested_world_size}, but {rank_info.launcher} started "
                    f"{rank_info.world_size} processes. "
                    f"Omit ranks, or set ranks={rank_info.world_size}."
                )
            check_world_size(run.config, rank_info.world_size)
            return _run_rank(rank_function, run, rank_info, run.directory.path.parent, stop_flag)
        with tempfile.TemporaryDirectory(prefix="tavae-") as rendezvous_directory:
            return _run_local_ranks(
                rank_function, run, requested_world_size or 1, Path(rendezvous_directory), stop_flag
            )


def _run_local_ranks(
    rank_function: RankFunction,
    run: Run,
    world_size: int,
    rendezvous_directory: Path,
    stop_flag: StopFlag,
) -> RankResult:
    """Run rank 0 in this process, and the other ranks in worker processes.

    If this process dies, the workers' next collective operation fails, and they exit.
    """
    try:
        select_device(run.config.device, 0, world_size)  # fail before any worker is spawned
    except InputError as error:
        if not run.directory.is_locked():
            run.directory.record_failure(str(error))
        raise
    rank_infos = [
        RankInfo(rank=rank, world_size=world_size, local_rank=rank, local_world_size=world_size)
        for rank in range(world_size)
    ]
    spawn_context = multiprocessing.get_context("spawn")
    workers = [
        spawn_context.Process(
            target=_run_worker_rank, args=(rank_function, run, rank_info, rendezvous_directory)
        )
        for rank_info in rank_infos[1:]
    ]
    if workers:
        # Starting the tracker unblocks signals, so it must not happen in `block_stop_signals`.
        resource_tracker.ensure_running()
    with block_stop_signals():
        for worker in workers:
            worker.start()
    try:
        return _run_rank(rank_function, run, rank_infos[0], rendezvous_directory, stop_flag)
    except RankLostError as error:
        for rank, worker in enumerate(workers, 1):
            worker.join(_JOIN_TIMEOUT_SECONDS)
            if worker.exitcode is not None and worker.exitcode < 0:  # the negated signal number
                run.directory.record_killed_rank(rank, -worker.exitcode)
        raise RankLostError(run.directory.read_failure() or str(error)) from None
    finally:
        for worker in workers:
            worker.join(_JOIN_TIMEOUT_SECONDS)
            worker.kill()


def _run_worker_rank(
    rank_function: RankFunction, run: Run, rank_info: RankInfo, rendezvous_directory: Path
) -> None:
    with handle_stop_signals() as stop_flag, suppress(*EXPECTED_ERRORS):  # rank 0 reports these
        _run_rank(rank_function, run, rank_info, rendezvous_directory, stop_flag)


def _run_rank(
    rank_function: RankFunction,
    run: Run,
    rank_info: RankInfo,
    rendezvous_directory: Path,
    stop_flag: StopFlag,
) -> RankResult:
    strategy_config = run.config.strategy.resolve_for_world_size(rank_info.world_size)
    with (
        _record_rank_failure(run, rank_info.rank),
        translate_allocation_failures(build_training_memory_advice(run.config)),
    ):
        device = select_device(run.config.device, rank_info.local_rank, rank_info.local_world_size)
        configure_cpu_runtime(rank_info.local_world_size)
        with use_reproducible_numerics(device):
            if strategy_config.name == "single":
                return rank_function(run, DistributedContext(device), strategy_config, stop_flag)
            with open_process_group(rank_info, device, rendezvous_directory) as dist_context:
                return rank_function(run, dist_context, strategy_config, stop_flag)


@contextmanager
def _record_rank_failure(run: Run, rank: int) -> Iterator[None]:
    """Write an error that originates on this rank to the run directory, and re-raise it."""
    try:
        yield
    except (RunLockedError, PausedError, RankLostError, StoppedError):
        raise
    except Exception as error:
        prefix = "" if isinstance(error, EXPECTED_ERRORS) else f"Rank {rank}: "
        run.directory.record_failure(prefix + describe_error(error))
        raise
