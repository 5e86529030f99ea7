"""The Ray actor that trains a run to its next rung, with the same code as `tavae train`."""

import json
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from ray import tune

from tavae_dist.errors import (
    EXPECTED_ERRORS,
    DivergedError,
    PausedError,
    RunLockedError,
    StoppedError,
    describe_error,
)
from tavae_dist.files import open_text_log
from tavae_dist.processes import STOP_SIGNALS
from tavae_dist.runner.run import Run
from tavae_dist.storage.run_directory import RunDirectory


class TrainableConfig(TypedDict):
    """The config that the driver passes to a `RunTrainable` through Ray Tune."""

    run_directory: str
    rung: int  # the index of the rung to train to
    stop_file: str
    command: list[str]  # the sweep's command line
    working_directory: str


class RungOutcome(TypedDict, total=False):
    """Either `score`, or `fault` and `error`. It is empty if a stop request ended the training."""

    score: dict[str, float]  # the step, the objective and the objective's factors
    fault: str  # "cancelled", "diverged" or "failed"
    error: str


class RunTrainable(tune.Trainable):
    """A Ray Tune trainable whose only step trains one run to one rung.

    It is a class because Ray calls a function trainable in a secondary thread, where a run could
    not install signal handlers.
    """

    def setup(self, config: dict[str, Any]) -> None:
        os.chdir(config["working_directory"])
        sys.argv = config["command"]  # each run records this in its provenance
        # A run installs its own handlers. Between runs, only the driver responds to signals.
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)
        logging.getLogger("tavae_dist").setLevel(logging.INFO)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True  # allows Ray to reuse the actor

    def step(self) -> dict[str, Any]:
        directory = RunDirectory(Path(self.config["run_directory"]))
        start_time = time.monotonic()
        outcome = train_to_rung(directory, self.config["rung"], Path(self.config["stop_file"]))
        elapsed_seconds = time.monotonic() - start_time
        return {"done": True, "outcome": json.dumps(outcome), "seconds": elapsed_seconds}


def train_to_rung(directory: RunDirectory, rung: int, stop_file: Path) -> RungOutcome:
    """Train the run until it has a score at the index `rung`, or until `stop_file` exists."""
    # Imported here because the driver imports this module and does not need torch.
    from tavae_dist.runner.ranks import run_on_ranks
    from tavae_dist.runner.train import train_run

    rank_function = partial(train_run, pause_rung_index=rung, stop_files=[stop_file])
    with _redirect_logging(directory.log_file):
        try:
            while not (str(rung) in directory.read_rungs() and _is_paused_or_done(directory)):
                if stop_file.exists():
                    return {}
                # Retry while another sweep that contains the same run holds its lock.
                with suppress(RunLockedError):
                    with suppress(PausedError):
                        run_on_ranks(rank_function, Run.open(directory))
                    break
            rung_record = directory.read_rungs()[str(rung)]
        except StoppedError:
            if directory.cancellation_file.exists() and not stop_file.exists():
                return {"fault": "cancelled", "error": "The run was cancelled."}
            return {}
        except DivergedError as error:
            return {"fault": "diverged", "error": str(error)}
        except Exception as error:
            if not isinstance(error, EXPECTED_ERRORS):
                traceback.print_exc()
            return {"fault": "failed", "error": describe_error(error)}
    metrics = {
        name.removeprefix("valid_").removeprefix("objective_"): value
        for name, value in rung_record["metrics"].items()
    }
    return {"score": {"step": rung_record["step"], **metrics}}


def _is_paused_or_done(directory: RunDirectory) -> bool:
    return directory.result_file.exists() or directory.read_state().status == "paused"


@contextmanager
def _redirect_logging(log_file: Path) -> Iterator[None]:
    """Append stderr and the package's log records to `log_file`."""
    with open_text_log(log_file) as file, redirect_stderr(file):
        handler = logging.StreamHandler(file)
        package_logger = logging.getLogger("tavae_dist")
        package_logger.addHandler(handler)
        try:
            yield
        finally:
            package_logger.removeHandler(handler)
