"""A process that trains several runs round-robin, each on its own CUDA stream.

    python -m tavae_dist.runner.interleaved PIPE_DESCRIPTOR RUN_DIRECTORY...

After it releases a run's lock, it sends the run's index and status to its parent process, which
runs a `RunGroupSupervisor`.
The status is "stopped", "failed", or "queued" for a run that must continue in a separate process.
This process does not evaluate, because evaluation is CPU-bound and would block the other runs.
"""

import gc
import logging
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import redirect_stderr, suppress
from functools import partial
from itertools import zip_longest
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from tavae_dist.distributed.context import DistributedContext
from tavae_dist.distributed.devices import configure_cpu_runtime, select_device
from tavae_dist.distributed.numerics import use_reproducible_numerics
from tavae_dist.errors import (
    EXPECTED_ERRORS,
    AllocationError,
    RunLockedError,
    StoppedError,
    describe_error,
    translate_allocation_failures,
)
from tavae_dist.files import open_text_log
from tavae_dist.processes import StopFlag, build_stopped_error, handle_stop_signals
from tavae_dist.runner.artifacts import list_artifact_jobs
from tavae_dist.runner.background import run_in_background
from tavae_dist.runner.run import Run
from tavae_dist.runner.train import iterate_training_without_evaluation
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.training.scheduler import StepIterator, interleave_runs

log = logging.getLogger("tavae_dist")


class _CurrentStderrHandler(logging.Handler):
    """A handler that writes to the current `sys.stderr`, so that `redirect_stderr` applies."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            print(self.format(record), file=sys.stderr)


def train_interleaved(runs: Sequence[Run], report_status: Callable[[int, str], None]) -> None:
    """Train `runs`, and call `report_status` with each one's index and status when it ends."""
    # Fitting an artifact in this process would block all runs, so `len(runs) - 1` workers fit them.
    # Every run's first artifact comes first, then every run's second, and so on.
    jobs_by_run = [list_artifact_jobs(run) for run in runs]
    jobs = [job for nth_jobs in zip_longest(*jobs_by_run) for job in nth_jobs if job]
    with handle_stop_signals() as process_stop_flag, run_in_background(jobs, len(runs) - 1):
        device = select_device(runs[0].config.device)
        configure_cpu_runtime()
        iterators = [
            _iterate_isolated_run(run, device, process_stop_flag, partial(report_status, index))
            for index, run in enumerate(runs)
        ]
        with use_reproducible_numerics(device):
            interleave_runs(iterators, device)


def _iterate_isolated_run(
    run: Run,
    device: torch.device,
    process_stop_flag: StopFlag,
    report_status: Callable[[str], None],
) -> StepIterator:
    """Train `run` with its own stop flag and stderr, then free its memory and report its status."""
    stop_flag = StopFlag()
    steps = _iterate_and_catch_errors(run, device, stop_flag)
    log_file = open_text_log(run.directory.log_file)
    try:
        while True:
            stop_flag.signal_number = stop_flag.signal_number or process_stop_flag.signal_number
            try:
                with redirect_stderr(log_file):
                    delay = next(steps)
            except StopIteration as stop_iteration:
                status = stop_iteration.value
                break
            yield delay
    finally:
        with suppress(OSError):  # a full disk must not end the other runs
            log_file.close()
    # Collect now: an automatic collection could destroy this run's CUDA graphs during another
    # run's capture.
    gc.collect()
    torch.cuda.empty_cache()
    report_status(status)


def _iterate_and_catch_errors(
    run: Run, device: torch.device, stop_flag: StopFlag
) -> Generator[float, None, str]:
    """Train `run`, and return its status instead of raising its errors."""
    try:
        if stop_flag.signal_number:
            run.directory.write_state("stopped")
            raise build_stopped_error(stop_flag.signal_number, "before training")
        with translate_allocation_failures("The run continues in its own process."):
            yield from iterate_training_without_evaluation(
                run, DistributedContext(device), stop_flag
            )
    except AllocationError as error:  # the other runs may have taken the memory
        log.warning("%s", error)
    except StoppedError as error:
        log.info("%s", error)
        return "stopped"
    except EXPECTED_ERRORS as error:
        log.error("%s", describe_error(error))
        if not isinstance(error, RunLockedError):
            run.directory.record_failure(describe_error(error))
        return "failed"
    except Exception:
        # CUDA errors are asynchronous and persist in the context, so the cause may be another run.
        log.exception("Error in the shared process. The run continues in its own process.")
    return "queued"


def main() -> None:
    logging.basicConfig(format="%(message)s", handlers=[_CurrentStderrHandler()])
    log.setLevel(logging.INFO)
    pipe_descriptor, *paths = sys.argv[1:]
    with Connection(int(pipe_descriptor), readable=False) as connection:

        def report_status(index: int, status: str) -> None:
            with suppress(BrokenPipeError):  # training continues if the parent was killed
                connection.send((index, status))

        train_interleaved([Run.open(RunDirectory(Path(path))) for path in paths], report_status)


if __name__ == "__main__":
    main()
