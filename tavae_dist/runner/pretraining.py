"""The pretraining cache, which runs share if their settings differ only in later phases.

The first run to lock a pretraining id trains the cached phases, and copies the resulting files to
`<output>/pretraining/<id>`. The other runs wait for the lock, and then resume from those files.
"""

import logging
from collections.abc import Callable, Generator
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout

from tavae_dist.config.identity import combine_fingerprints, compute_pretraining_id
from tavae_dist.files import copy_file, read_json_lines
from tavae_dist.integrity import find_corruption
from tavae_dist.processes import build_stopped_error
from tavae_dist.runner.run import Run
from tavae_dist.training.scheduler import StepIterator
from tavae_dist.training.trainer import Trainer

log = logging.getLogger(__name__)

_LOCK_POLL_SECONDS = 0.2


def iterate_shared_pretraining(
    run: Run, build_trainer: Callable[[], Trainer], on_start: Callable[[Trainer], None]
) -> Generator[float, None, Trainer]:
    """Train the cached phases or copy them from the cache, and return a trainer that is past them.

    `on_start` is called with that trainer before its first step. While another run trains the
    shared phases, this generator yields instead of blocking, as that run may be in this process.
    """
    trainer = build_trainer()
    if _is_past_pretraining(run, trainer):
        on_start(trainer)
        return trainer

    dist_context = trainer.dist_context
    pretraining_step_count = trainer.plan.pretraining_step_count
    fingerprint = combine_fingerprints(
        run.record["fingerprint"], run.record.get("text_fingerprint")
    )
    pretraining_id = compute_pretraining_id(run.config, fingerprint)
    cache_directory = run.directory.path.parent / "pretraining" / pretraining_id
    checkpoint_file = trainer.checkpoints.get_path(pretraining_step_count)
    cached_checkpoint_file = cache_directory / checkpoint_file.name
    # The checkpoint is copied last in both directions, so its existence marks a complete copy.
    run_files = [run.directory.metrics_file, run.directory.weights_file, checkpoint_file]
    cached_files = [cache_directory / path.name for path in run_files]

    with ExitStack() as stack:
        lock = FileLock(cache_directory.with_name(f".{pretraining_id}.lock"))
        yield from _wait_for_lock(lock, stack, trainer)
        is_cached = dist_context.run_on_rank_zero_and_broadcast(
            lambda: _verify_cached_checkpoint(cached_checkpoint_file)
        )
        if is_cached and trainer.global_step < pretraining_step_count:
            log.info("Reusing the pretraining in %s", cache_directory)
            dist_context.run_on_rank_zero_and_broadcast(
                lambda: _copy_existing_files(cached_files, run_files)
            )
            trainer = build_trainer()  # restores the copied checkpoint
        on_start(trainer)
        yield from trainer.iterate_steps(end_step=pretraining_step_count)
        if dist_context.is_rank_zero and not is_cached:
            _copy_existing_files(run_files, cached_files)
    return trainer


def _verify_cached_checkpoint(path: Path) -> bool:
    """Return whether the cache has an intact checkpoint. A corrupt one is deleted."""
    error = find_corruption(path)
    if error and path.exists():
        log.warning("%s This run's pretraining replaces it.", error)
        path.unlink()
    return not error


def _is_past_pretraining(run: Run, trainer: Trainer) -> bool:
    """Return whether the run has no shared phases, or has already trained beyond them."""
    pretraining_step_count = trainer.plan.pretraining_step_count
    if pretraining_step_count == 0 or trainer.global_step > pretraining_step_count:
        return True

    def has_logged_later_step() -> bool:
        events = read_json_lines(run.directory.metrics_file)
        return any(event["step"] > pretraining_step_count for event in events)

    # A run that stopped exactly at the end of pretraining may not have filled the cache yet.
    return trainer.dist_context.run_on_rank_zero_and_broadcast(
        lambda: trainer.global_step == pretraining_step_count and has_logged_later_step()
    )


def _wait_for_lock(lock: FileLock, stack: ExitStack, trainer: Trainer) -> StepIterator:
    """Yield until rank 0 has acquired `lock`. `stack` releases it."""

    def try_acquire_lock() -> bool:
        try:
            stack.enter_context(lock.acquire(timeout=0))
        except Timeout:
            return False
        return True

    is_first_attempt = True
    while not trainer.dist_context.run_on_rank_zero_and_broadcast(try_acquire_lock):
        if is_first_attempt:
            log.info("Waiting for the run that is doing the same pretraining")
            is_first_attempt = False
        if stop_signal := trainer.dist_context.synchronize_signal(trainer.stop_flag):
            raise build_stopped_error(stop_signal, "while waiting for the pretraining")
        yield _LOCK_POLL_SECONDS


def _copy_existing_files(sources: list[Path], targets: list[Path]) -> None:
    for source, target in zip(sources, targets, strict=True):
        if source.exists():  # there is no weights file if every validation detected mode collapse
            copy_file(source, target)
