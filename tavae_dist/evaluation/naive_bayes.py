"""The naive Bayes label classifier of validation and the sweep objective. It imports no torch."""

import numpy as np

from tavae_dist.config.schema import ObjectiveConfig
from tavae_dist.data.corpus import Corpus, Split
from tavae_dist.errors import InputError
from tavae_dist.metrics.chance import MAX_SENTENCE_COUNT, ChanceComparison, compare_with_chance
from tavae_dist.metrics.control import NaiveBayes

_MIN_VALIDATION_SENTENCE_COUNT = 500  # with fewer, cross-validation adds training sentences
_FOLD_COUNT = 5


def fit_naive_bayes(corpus: Corpus, train_split: Split | None = None) -> NaiveBayes:
    """Fit the classifier to `train_split`, by default the corpus's whole training split."""
    if train_split is None:
        train_split = corpus.splits["train"]
    return NaiveBayes(train_split, len(corpus.vocabulary), len(corpus.labels))


def compare_naive_bayes_with_chance(corpus: Corpus) -> ChanceComparison:
    """Test the classifier without the test split, because the result affects model selection."""
    valid_split = corpus.splits["valid"].filter_labeled().subsample(MAX_SENTENCE_COUNT)
    labels = [valid_split.labels]
    predictions = [fit_naive_bayes(corpus)(valid_split)]
    if len(valid_split) < _MIN_VALIDATION_SENTENCE_COUNT:
        train_split = corpus.splits["train"].filter_labeled()
        indices = np.random.default_rng(0).permutation(len(train_split))
        for fold in np.array_split(indices[: MAX_SENTENCE_COUNT - len(valid_split)], _FOLD_COUNT):
            classifier = fit_naive_bayes(corpus, train_split.take(np.setdiff1d(indices, fold)))
            labels.append(train_split.labels[fold])
            predictions.append(classifier(train_split.take(fold)))
    return compare_with_chance(np.concatenate(labels), np.concatenate(predictions))


def objective_uses_labels(config: ObjectiveConfig, trained_with_labels: bool) -> bool:
    """Return whether the objective's control factor compares labels, and not LDA topics."""
    return trained_with_labels if config.judge == "auto" else config.judge == "labels"


def check_objective_classifier(corpus: Corpus) -> None:
    """Raise `InputError` if the objective's control factor cannot be measured with labels."""
    comparison = compare_naive_bayes_with_chance(corpus)
    if not comparison.is_above_chance:
        raise InputError(
            "The objective's control factor needs a label classifier, but naive Bayes is near "
            f"chance on real held-out text ({comparison}). Set objective.judge=topics, or check "
            "data.label."
        )
