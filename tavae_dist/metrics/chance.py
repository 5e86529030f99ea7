"""A test of whether a classifier's predictions are better than chance."""

from typing import NamedTuple

import numpy as np

from tavae_dist.data.corpus import FloatArray, IntArray

MAX_SENTENCE_COUNT = 2000  # callers subsample to this size, which gives the test enough power
_PERMUTATION_COUNT = 999
_SIGNIFICANCE_LEVEL = 0.01
# On many sentences, a useless classifier can be significantly better than chance.
_MIN_ADJUSTED_ACCURACY = 0.1


class ChanceComparison(NamedTuple):
    sentence_count: int
    balanced_accuracy: float
    chance_accuracy: float  # the expected `balanced_accuracy` of the predictions in random order
    p_value: float

    @property
    def adjusted_accuracy(self) -> float:
        """The balanced accuracy, rescaled so that chance is 0 and no errors is 1."""
        if self.chance_accuracy >= 1:
            return 0.0
        return (self.balanced_accuracy - self.chance_accuracy) / (1 - self.chance_accuracy)

    @property
    def is_above_chance(self) -> bool:
        return (
            self.p_value <= _SIGNIFICANCE_LEVEL and self.adjusted_accuracy >= _MIN_ADJUSTED_ACCURACY
        )

    def __str__(self) -> str:
        if not self.sentence_count:
            return "no held-out sentence has a label"
        return (
            f"balanced accuracy {self.balanced_accuracy:.2f} on {self.sentence_count} sentences, "
            f"chance {self.chance_accuracy:.2f}"
        )


def compute_balanced_accuracy(labels: IntArray, predicted_labels: IntArray) -> FloatArray:
    """Return the mean recall of the labels that occur, over the last axis of `predicted_labels`."""
    counts = np.bincount(labels)
    return (predicted_labels == labels) @ (1 / counts[labels]) / np.count_nonzero(counts)


def compare_with_chance(labels: IntArray, predicted_labels: IntArray) -> ChanceComparison:
    """Run a one-sided permutation test of the balanced accuracy. Both are (sentence_count,).

    Always predicting the most frequent label is at chance level, however imbalanced `labels` are.
    """
    if not len(labels):
        return ChanceComparison(0, 0.0, 0.0, 1.0)
    # scipy.stats.permutation_test would take far longer to import than this takes to run.
    copies = np.tile(predicted_labels, (_PERMUTATION_COUNT, 1))
    null_accuracies = compute_balanced_accuracy(
        labels, np.random.default_rng(0).permuted(copies, axis=1)
    )
    accuracy = float(compute_balanced_accuracy(labels, predicted_labels))
    at_least_as_accurate_count = np.sum(null_accuracies >= accuracy - 1e-9)  # ties, up to rounding
    return ChanceComparison(
        sentence_count=len(labels),
        balanced_accuracy=accuracy,
        chance_accuracy=float(np.isin(predicted_labels, labels).mean() / len(np.unique(labels))),
        p_value=float((1 + at_least_as_accurate_count) / (1 + _PERMUTATION_COUNT)),
    )
