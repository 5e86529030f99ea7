"""Evaluation results, and the jobs that compute them in parallel on the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tavae_dist.data.corpus import Split
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.evaluation.classifiers import LabelClassifier

# Called on all ranks together, with the name of the evaluation stage and its completed fraction.
ProgressCallback = Callable[[str, float], None]


class GeneratedSamples(NamedTuple):
    split: Split
    description: str  # how they were generated, for a protocol


@dataclass
class EvaluationResult:
    metrics: dict[str, float] = field(default_factory=dict)
    protocols: dict[str, str] = field(default_factory=dict)  # by metric name
    # The list-valued entries of `RunResult`, by key: "topics", "curve", "journeys" and "warnings".
    details: dict[str, list[Any]] = field(default_factory=dict)
    # Pairs of a metric name and the description of a near-chance classifier that it depends on.
    withheld_metrics: set[tuple[str, str]] = field(default_factory=set)
    # For `TextEvaluator`: the samples for each topic, and the ordinary samples.
    topic_samples: GeneratedSamples | None = None
    default_samples: GeneratedSamples | None = None

    def add_metric(self, name: str, value: float, protocol: str) -> None:
        self.metrics[name] = float(value)
        self.protocols[name] = protocol

    def withhold_if_near_chance(self, name: str, *classifiers: LabelClassifier) -> bool:
        """Return whether the metric `name` is withheld because of any of `classifiers`."""
        withheld = {
            (name, f"{classifier.name} ({classifier.chance_comparison})")
            for classifier in classifiers
            if not classifier.chance_comparison.is_above_chance
        }
        self.withheld_metrics |= withheld
        return bool(withheld)

    def run_jobs(
        self,
        jobs: Sequence["EvaluationJob"],
        dist_context: DistributedContext,
        on_progress: ProgressCallback,
    ) -> "EvaluationResult":
        """Run each job on one rank, merge all results into `self`, and return `self`."""
        for job_result in dist_context.map_across_ranks(jobs, partial(on_progress, "scores")):
            self.metrics |= job_result.metrics
            self.protocols |= job_result.protocols
            self.withheld_metrics |= job_result.withheld_metrics
            self.topic_samples = self.topic_samples or job_result.topic_samples
            self.default_samples = self.default_samples or job_result.default_samples
            for name, entries in job_result.details.items():
                self.details.setdefault(name, []).extend(entries)
        return self


# A job must return the same result on any rank, and must not use collective operations.
EvaluationJob = Callable[[], EvaluationResult]
