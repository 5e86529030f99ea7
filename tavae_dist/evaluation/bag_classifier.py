"""The logistic regression behind `BagOfWordsClassifier`. Fitting it does not import torch."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from tavae_dist.data.bags import count_words
from tavae_dist.data.corpus import Corpus, Split
from tavae_dist.integrity import write_safetensors

FORMAT_VERSION = 1
BAG_CLASSIFIER_FILE = "judge-bag.safetensors"  # "judge" in a file name: an evaluation classifier
_MAX_SENTENCE_COUNT = 50_000
_MAX_LABEL_COUNT = 500


def supports_label_classifiers(corpus: Corpus) -> bool:
    return corpus.has_categorical_labels and len(corpus.labels) <= _MAX_LABEL_COUNT


def get_or_fit_bag_classifier(corpus: Corpus) -> Path:
    """Return the path of a safetensors file with the tensors `weight` and `bias`."""
    return corpus.get_or_create_artifact(BAG_CLASSIFIER_FILE, partial(_fit_classifier, corpus))


def _fit_classifier(corpus: Corpus, path: Path) -> None:
    # scikit-learn is slow to import, and is not needed once the file exists.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    train_split = corpus.splits["train"].filter_labeled()
    if len(train_split) > _MAX_SENTENCE_COUNT:
        # The subsample could omit a rare label, so add the first sentence of every label.
        _, first_indices = np.unique(train_split.labels, return_index=True)
        train_split = Split.concatenate(
            train_split.subsample(_MAX_SENTENCE_COUNT), train_split.take(first_indices)
        )
    # Class weights are balanced because evaluation generates equally many samples for each label.
    model = LogisticRegression(class_weight="balanced")
    with (
        threadpool_limits(1, "blas"),  # so that the weights do not depend on the core count
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        model.fit(count_words(train_split, len(corpus.vocabulary)), train_split.labels)
    # safetensors stores an array's buffer as is, and coef_ can be in Fortran order.
    arrays = {"weight": np.ascontiguousarray(model.coef_), "bias": model.intercept_}
    write_safetensors(path, partial(save, arrays), {"format": FORMAT_VERSION})
