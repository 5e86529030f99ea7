"""The sweep driver: a Ray Tune loop that executes the tasks of an `AshaPlanner`.

A Ray Tune trial is not a trial of the sweep. It is one task: training one run to its next rung.
"""

import json
import logging
import os
import signal
import time
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from tavae_dist.data.prepare.cache import PreparedCorpus
from tavae_dist.errors import InputError, StoppedError, TavaeError
from tavae_dist.processes import StopFlag
from tavae_dist.runner.define import define_run
from tavae_dist.runner.run import Run
from tavae_dist.sweep.planner import AshaPlanner, TrialTask
from tavae_dist.sweep.result import write_sweep_result
from tavae_dist.sweep.trainable import RungOutcome, RunTrainable, TrainableConfig

log = logging.getLogger(__name__)

# This many failures indicate a problem of the site, such as a full disk, and stop the sweep.
_MAX_CONSECUTIVE_FAILURES = 5


def run_tuner(
    planner: AshaPlanner,
    stop_flag: StopFlag,
    slot_count: int,
    gpus_per_run: float,
    ray_storage_directory: Path,
) -> None:
    """Execute the planner's tasks, up to `slot_count` at a time, and write the sweep's result."""
    os.environ.update(
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",  # the runs log their metrics themselves
        TUNE_DISABLE_SIGINT_HANDLER="1",
        TUNE_GLOBAL_CHECKPOINT_S="1000000000",  # all state is in the sweep directory
        # With one more than the slots, Tune keeps calling `suggest`, which detects stop requests.
        TUNE_MAX_PENDING_TRIALS_PG=str(slot_count + 1),
    )
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    searcher = _PlannerSearcher(planner, stop_flag, slot_count)
    tune.Tuner(
        tune.with_resources(RunTrainable, {"cpu": 1, "gpu": gpus_per_run}),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            num_samples=-1,
            # DeepSpeed keeps a reference to a process group after the group is destroyed.
            reuse_actors=planner.record["strategy"] != "deepspeed",
        ),
        run_config=tune.RunConfig(
            "tune",
            str(ray_storage_directory),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()
    if searcher.has_reached_failure_limit:
        raise TavaeError(
            f"{_MAX_CONSECUTIVE_FAILURES} consecutive runs failed. "
            f"The last error: {searcher.consecutive_errors[-1]}"
        )
    if signal_number := stop_flag.signal_number:
        signal_name = signal.Signals(signal_number).name
        raise StoppedError(
            f"Stopped by {signal_name}. The same command continues the sweep.", signal_number
        )
    write_sweep_result(planner)


class _PlannerSearcher(Searcher):
    """A Ray Tune searcher that suggests the planner's tasks and records their outcomes."""

    def __init__(self, planner: AshaPlanner, stop_flag: StopFlag, slot_count: int) -> None:
        super().__init__()
        self.consecutive_errors: list[str] = []
        self._planner = planner
        self._stop_flag = stop_flag
        self._slot_count = slot_count
        self._active_tasks: dict[str, TrialTask] = {}  # by Ray Tune's trial id
        self._prepared_corpora: dict[str, PreparedCorpus] = {}
        self._is_planner_blocked = False  # it has no further task until an active one ends

    @property
    def has_reached_failure_limit(self) -> bool:
        return len(self.consecutive_errors) >= _MAX_CONSECUTIVE_FAILURES

    def suggest(self, trial_id: str) -> Any:
        """Return the config of the next task, None if Tune must wait, or FINISHED."""
        while (
            not self._poll_stop_request()
            and not self._is_planner_blocked
            and len(self._active_tasks) < self._slot_count
        ):
            task = self._planner.get_next_task(self._active_tasks.values())
            if task is None:
                self._is_planner_blocked = True
            elif run := self._create_run(task):
                self._active_tasks[trial_id] = task
                return self._build_trainable_config(task, run)
        return None if self._active_tasks else Searcher.FINISHED

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        task = self._active_tasks.pop(trial_id)
        self._is_planner_blocked = False
        if error or not result:
            if not self._poll_stop_request():
                message = "The worker process died, possibly because it ran out of memory."
                self._record_outcome(task, "failed", message)
            return
        outcome: RungOutcome = json.loads(result["outcome"])
        if not outcome:  # the stop signal reached the run before the driver
            self._stop_flag.signal_number = self._stop_flag.signal_number or signal.SIGTERM
            return
        if score := outcome.get("score"):
            task.run.scores.append(score | {"time": time.time(), "seconds": result["seconds"]})
        self._record_outcome(task, outcome.get("fault"), outcome.get("error"))

    def _poll_stop_request(self) -> bool:
        """Return whether the sweep must stop. If so, create the stop file that the runs poll."""
        self._stop_flag.poll_cancellation()
        must_stop = bool(self._stop_flag.signal_number) or self.has_reached_failure_limit
        if must_stop:
            self._planner.sweep.stop_file.touch()
        return must_stop

    def _create_run(self, task: TrialTask) -> Run | None:
        """Define and save the task's run. If its settings are invalid, record that instead."""
        try:
            run = define_run(self._planner.get_overrides(task), self._prepared_corpora)
        except InputError as error:
            self._record_outcome(task, "refused", str(error))
            return None
        run.save()
        task.run.folder = run.directory.path.name
        self._planner.sweep.write_trial(task.trial)
        return run

    def _build_trainable_config(self, task: TrialTask, run: Run) -> TrainableConfig:
        overrides = self._planner.record["command"]
        return {
            "run_directory": str(run.directory.path),
            "rung": len(task.run.scores),
            "stop_file": str(self._planner.sweep.stop_file),
            "command": ["tavae", "tune", *(f"{key}={value}" for key, value in overrides.items())],
            "working_directory": str(Path.cwd()),
        }

    def _record_outcome(self, task: TrialTask, fault: str | None, error: str | None) -> None:
        """Store and log the end of `task`. `fault` and `error` are None if it reached its rung."""
        trial, run = task
        sweep = self._planner.sweep
        tune_settings = self._planner.tune_settings
        run.fault = fault
        run.error = error
        sweep.write_trial(trial)
        trial_count = len(self._planner.trials)
        total_trial_count = max(trial_count, tune_settings["trials"])
        sweep.write_state("running", step=trial_count, steps=total_trial_count)

        if not self.has_reached_failure_limit:
            if fault == "failed":
                self.consecutive_errors.append(str(error))
            else:
                self.consecutive_errors.clear()

        if run.seed is None:
            rung_number = len(run.scores) + 1 if fault else len(run.scores)
            stage = f"rung {rung_number} of {tune_settings['rungs']}"
        else:
            stage = f"retraining with seed {run.seed}"
        summary = f"{fault}. {error}" if fault else f"objective {run.scores[-1]['objective']:.4g}"
        log.info("Trial %d on %s, %s: %s", trial.number, run.corpus, stage, summary)
