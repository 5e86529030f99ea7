"""Scheduling of a sweep's runs by asynchronous successive halving (ASHA; Li et al., 2020).

A rung is a training step at which a run is scored. The run pauses there, and is promoted to the
next rung once it ranks in the best 1 / tune.reduction. Ray Tune's ASHA scheduler can only
terminate runs, and pickles its state. Here every decision is a function of the sweep directory.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tavae_dist.storage.records import Settings
from tavae_dist.storage.sweep_directory import (
    SweepDirectory,
    Trial,
    TrialRun,
    get_ranking_groups,
    rank_trials,
)
from tavae_dist.sweep.sampling import suggest_settings


class TrialTask(NamedTuple):
    """A unit of work: training `run`, one of the runs of `trial`, to its next rung."""

    trial: Trial
    run: TrialRun


class AshaPlanner:
    """The scheduler of a sweep. It creates, promotes and retrains trials, and stores each change.

    Runs that failed in an earlier start of the sweep are retried.
    """

    def __init__(self, sweep: SweepDirectory) -> None:
        self.sweep = sweep
        self.record = sweep.read_record()
        self.trials = sweep.read_trials()
        self.tune_settings = self.record["tune"]
        self.corpora = list(self.record["corpora"])
        self._is_space_exhausted = False
        for run in self._iterate_runs():
            if run.fault == "failed":
                run.fault = run.error = None

    def get_next_task(self, active_tasks: Collection[TrialTask]) -> TrialTask | None:
        """Return a pending task that is not in `active_tasks`, scheduling new work if necessary.

        None means that nothing can start now. If no task is active either, the sweep is complete.
        """
        if task := self._find_pending_task(active_tasks):
            return task
        for schedule_work in (
            self._promote_trial,
            self._create_trial,
            partial(self._promote_trial, round_up=True),
            self._schedule_retraining,
        ):
            schedule_work()
            if task := self._find_pending_task(active_tasks):
                return task
        return None

    def get_overrides(self, task: TrialTask) -> Settings:
        """Return the overrides that define the task's run."""
        overrides = self.record["corpora"][task.run.corpus] | task.trial.settings
        if task.run.seed is not None:  # a retraining run is scored only at the end
            overrides |= {"seed": task.run.seed, "objective.rungs": [1]}
        return overrides

    def find_best_trials(self) -> list[tuple[Sequence[str], Trial]]:
        """Return each group of corpora with its best trial at the last rung, if it has one."""
        last_rung = self.tune_settings["rungs"] - 1
        return [
            (corpora, trial)
            for corpora in get_ranking_groups(self.corpora)
            for trial in rank_trials(self.trials, corpora, last_rung)[:1]
        ]

    def _iterate_runs(self) -> Iterator[TrialRun]:
        return (run for trial in self.trials for run in trial.runs)

    def _find_pending_task(self, active_tasks: Collection[TrialTask]) -> TrialTask | None:
        for trial in self.trials:
            for run in trial.runs:
                # Compare by identity, because runs of different trials can be equal.
                if run.is_pending and not any(run is task.run for task in active_tasks):
                    return TrialTask(trial, run)
        return None

    def _promote_trial(self, round_up: bool = False) -> None:
        """Promote at most one trial to its next rung, starting from the highest rung.

        `round_up` rounds the number of promotions up at rungs that no pending run can still reach,
        so that a sweep with fewer than tune.reduction trials also has a best trial.
        """
        for rung in reversed(range(self.tune_settings["rungs"] - 1)):
            # `run.asked` is the number of rungs that the run is scheduled to complete.
            if round_up and any(
                run.is_pending and run.asked <= rung + 1 for run in self._iterate_runs()
            ):
                continue
            for corpora in get_ranking_groups(self.corpora):
                trial_count = sum(_has_rung_outcome(trial, corpora, rung) for trial in self.trials)
                quota = trial_count / self.tune_settings["reduction"]
                promotion_count = math.ceil(quota) if round_up else math.floor(quota)
                for trial in rank_trials(self.trials, corpora, rung)[:promotion_count]:
                    paused_runs = [
                        run for run in trial.get_search_runs(corpora) if run.asked == rung + 1
                    ]
                    if paused_runs:
                        for run in paused_runs:
                            run.asked += 1
                        self.sweep.write_trial(trial)
                        return

    def _create_trial(self) -> None:
        if self._is_space_exhausted or len(self.trials) >= self.tune_settings["trials"]:
            return
        settings = suggest_settings(self.record, self.trials)
        if settings is None:
            self._is_space_exhausted = True
            return
        trial = Trial(len(self.trials), settings, [TrialRun(corpus) for corpus in self.corpora])
        self.trials.append(trial)
        self.sweep.write_trial(trial)

    def _schedule_retraining(self) -> None:
        """Add runs with tune.seeds new seeds to each best trial, once the search is complete."""
        if any(run.is_pending and run.seed is None for run in self._iterate_runs()):
            return
        first_seed = self.record["seed"] + 1
        seeds = range(first_seed, first_seed + self.tune_settings["seeds"])
        for corpora, trial in self.find_best_trials():
            existing = {(run.corpus, run.seed) for run in trial.runs}
            new_runs = [
                TrialRun(corpus, seed)
                for corpus in corpora
                for seed in seeds
                if (corpus, seed) not in existing
            ]
            if new_runs:
                trial.runs += new_runs
                self.sweep.write_trial(trial)


def _has_rung_outcome(trial: Trial, corpora: Sequence[str], rung: int) -> bool:
    """Return whether each search run of `trial` on `corpora` has an outcome for `rung`.

    The outcome is a score at `rung`, or a failure after training to `rung` was scheduled.
    """
    return all(
        len(run.scores) > rung or (run.fault and run.asked > rung)
        for run in trial.get_search_runs(corpora)
    )
