"""Background fitting of corpus artifacts on spare cores, while the run imports torch and trains.

An artifact is a file that is fitted to a prepared corpus and cached in its directory, such as an
LDA model. `Corpus.get_or_create_artifact` locks each one. A rank that needs an artifact waits for
the worker that holds the lock, and fits it itself if that worker failed or never started.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from tavae_dist.data.corpus import Corpus
from tavae_dist.errors import EXPECTED_ERRORS
from tavae_dist.models.registry import FAMILIES
from tavae_dist.processes import RankInfo, count_available_cores, detect_rank_info
from tavae_dist.runner.background import BackgroundJob, run_in_background
from tavae_dist.runner.run import Run

_RESERVED_CORE_COUNT = 2  # not available to background workers


def fit_artifacts_in_background(run: Run) -> AbstractContextManager[None]:
    """Return a context manager in which rank 0's workers fit the missing artifacts of `run`."""
    rank_info = detect_rank_info() or RankInfo(local_world_size=run.config.ranks or 1)
    worker_count = count_cores_per_rank(rank_info.local_world_size) - _RESERVED_CORE_COUNT
    if rank_info.rank != 0 or worker_count < 1:
        return nullcontext()
    return run_in_background(list_artifact_jobs(run), worker_count)


def count_cores_per_rank(local_world_size: int) -> int:
    """Return the cores per rank, within the affinity mask, SLURM's limits and OMP_NUM_THREADS."""
    core_count = count_available_cores()

    def read_limit(variable: str) -> int:
        value = os.environ.get(variable, "")
        return int(value) if value.isdecimal() else core_count

    allocated_count = min(core_count, read_limit("SLURM_CPUS_PER_TASK"))
    return min(allocated_count // local_world_size, read_limit("OMP_NUM_THREADS"))


def list_artifact_jobs(run: Run) -> list[BackgroundJob]:
    """Return one job for each missing artifact, in the order in which the run needs them."""
    family = FAMILIES[run.config.model.family]
    try:
        corpus = Corpus.open_for_training(run.corpus_directory)
    except EXPECTED_ERRORS:  # the run rebuilds the corpus, or records the failure
        return []
    fit_functions = family.list_artifacts(run.config, corpus, run.directory)
    return [
        partial(_fit_artifact, fit_function, run.corpus_directory)
        for file_name, fit_function in fit_functions.items()
        if not (run.corpus_directory / file_name).exists()
    ]


def _fit_artifact(fit_function: Callable[[Corpus], object], corpus_directory: Path) -> None:
    fit_function(Corpus.open_for_training(corpus_directory))
