"""The entry points of `tavae train`, `tavae resume` and `tavae evaluate`."""

import logging

from tavae_dist.errors import InputError
from tavae_dist.processes import detect_rank_info
from tavae_dist.runner.artifacts import fit_artifacts_in_background
from tavae_dist.runner.repair import quarantine_corrupt_result, repair_finished_run
from tavae_dist.runner.run import Run
from tavae_dist.storage.records import RunResult

log = logging.getLogger(__name__)


class RunOutput(RunResult):
    """The `--json` output of `tavae train`, `resume` and `evaluate`: a result and its run."""

    id: str
    run_dir: str
    resumed_from_step: int


def execute_run(run: Run) -> RunOutput:
    """Train or resume `run` and evaluate it. If it has a current result, only return that."""
    quarantine_corrupt_result(run)
    if result := run.read_result_if_eval_settings_match():
        if not (rank_info := detect_rank_info()) or rank_info.rank == 0:
            repair_finished_run(run)
        log.info("%s is already trained.", run.directory.path)
        return _build_output(run, result, result["steps"])
    with fit_artifacts_in_background(run):
        # These import torch, which a finished run does not need. The workers run in the meantime.
        from tavae_dist.runner.ranks import run_on_ranks
        from tavae_dist.runner.train import train_run

        result, initial_step = run_on_ranks(train_run, run)
        return _build_output(run, result, initial_step)


def reevaluate_run(run: Run) -> RunOutput:
    """Evaluate a finished or paused run with the `eval.*` settings of `run.config`."""
    if not run.directory.read_result() and run.directory.read_state().status != "paused":
        raise InputError(f"{run.directory.path} is not finished. Continue it with `tavae resume`.")
    # These import torch, which `execute_run` does not need for a finished run.
    from tavae_dist.runner.ranks import run_on_ranks
    from tavae_dist.runner.train import evaluate_run

    result, initial_step = run_on_ranks(evaluate_run, run)
    return _build_output(run, result, initial_step)


def _build_output(run: Run, result: RunResult, initial_step: int) -> RunOutput:
    return {
        "id": run.record["id"],
        "run_dir": str(run.directory.path),
        "resumed_from_step": initial_step,
        **result,
    }
