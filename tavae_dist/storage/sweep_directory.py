"""The sweep directory, which holds all of a sweep's state. docs/sweeps.md lists its files."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tavae_dist.files import read_json, write_json
from tavae_dist.storage.base_directory import BaseDirectory
from tavae_dist.storage.records import Settings, SweepRecord, SweepResult

# The metrics that tables show for a best trial after it is retrained with new seeds.
BEST_TRIAL_METRICS = (
    "valid_objective",
    "ppl",
    "bleu_4",
    "self_bleu_4",
    "steering",
    "label_accuracy",
)


@dataclass
class TrialRun:
    """The run of one trial on one corpus. The field names are stored as JSON keys."""

    corpus: str
    seed: int | None = None  # None for a search run; the new seed for a best trial's retraining run
    folder: str | None = None  # the name of the run directory, once it exists
    asked: int = 1  # the number of rungs that the run is scheduled to complete
    # One entry per completed rung: "step", "objective", the objective's factors, "time" (the Unix
    # time of completion) and "seconds" (the run time since the previous rung or restart).
    scores: list[dict[str, float]] = field(default_factory=list)
    # Why the run ended early: "diverged", "refused" (invalid settings), "cancelled" or "failed"
    # (any other error). Only "failed" is retried when the sweep resumes.
    fault: str | None = None
    error: str | None = None  # the error message of `fault`

    @property
    def is_pending(self) -> bool:
        """Whether the run has a scheduled rung that it has not completed."""
        return not self.fault and len(self.scores) < self.asked

    def get_status(self, rung_count: int) -> str:
        """Return `fault`, "open" (queued or running), "paused" (not promoted) or "done"."""
        if self.fault:
            return self.fault
        if self.is_pending:
            return "open"
        # A retraining run has only one rung, at the end of training.
        final_score_count = rung_count if self.seed is None else 1
        return "done" if len(self.scores) == final_score_count else "paused"


@dataclass
class Trial:
    """One point of the search space and its runs. The field names are stored as JSON keys."""

    number: int  # the index in the sweep's list of trials
    settings: Settings  # the values of the searched settings
    runs: list[TrialRun]

    def get_search_runs(self, corpora: Sequence[str]) -> list[TrialRun]:
        """Return the runs on `corpora`, without the retraining runs."""
        return [run for run in self.runs if run.seed is None and run.corpus in corpora]

    def compute_objective(self, corpora: Sequence[str], rung_index: int) -> float | None:
        """Return the geometric mean over `corpora` of the objective at rung `rung_index`.

        Return None unless the runs on all of `corpora` have completed that rung.
        """
        runs = self.get_search_runs(corpora)
        if any(len(run.scores) <= rung_index for run in runs):
            return None
        return statistics.geometric_mean(run.scores[rung_index]["objective"] for run in runs)


def get_ranking_groups(corpora: Iterable[str]) -> list[list[str]]:
    """Return the sets of corpora that trials are ranked on: each corpus, then all if several."""
    corpora = list(corpora)
    groups = [[corpus] for corpus in corpora]
    if len(corpora) > 1:
        groups.append(corpora)
    return groups


def rank_trials(trials: Iterable[Trial], corpora: Sequence[str], rung_index: int) -> list[Trial]:
    """Return the trials that completed rung `rung_index` on `corpora`, highest objective first.

    A trial with a fault on any of `corpora` is excluded, even if the fault came after that rung.
    """
    ranking = [
        (-objective, trial.number, trial)
        for trial in trials
        if (objective := trial.compute_objective(corpora, rung_index)) is not None
        and not any(run.fault for run in trial.get_search_runs(corpora))
    ]
    return [trial for _, _, trial in sorted(ranking)]


def count_runs_by_status(trials: Iterable[Trial], rung_count: int) -> dict[str, int]:
    return dict(Counter(run.get_status(rung_count) for trial in trials for run in trial.runs))


class SweepDirectory(BaseDirectory[SweepRecord, SweepResult]):
    KIND = "sweep"
    FORMAT_VERSION = 1
    PARENT_NAME = "sweeps"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.output_directory = path.parents[1]
        self.stop_file = path / "stopping"  # tells the sweep's runs to save a checkpoint and exit

    def read_trials(self) -> list[Trial]:
        trials = []
        for path in sorted(self.path.glob("trials/*.json")):
            document = read_json(path)
            document["runs"] = [TrialRun(**run) for run in document["runs"]]
            trials.append(Trial(**document))
        return trials

    def write_trial(self, trial: Trial) -> None:
        write_json(self.path / "trials" / f"{trial.number:05d}.json", asdict(trial))
