"""The auxiliary models that evaluation fits once per corpus. Fitting them does not import torch."""

from collections.abc import Callable
from functools import partial

from tavae_dist.data.corpus import Corpus
from tavae_dist.evaluation.bag_classifier import (
    BAG_CLASSIFIER_FILE,
    get_or_fit_bag_classifier,
    supports_label_classifiers,
)
from tavae_dist.topics.conditions import get_lda_file_name, get_or_fit_topic_conditions


def list_evaluation_artifacts(
    corpus: Corpus, lda_topic_count: int | None, has_topics: bool
) -> dict[str, Callable[[Corpus], object]]:
    """Return the function that fits each artifact, by file name.

    Only a model that `has_topics` is evaluated for steering, which needs the label classifier.
    """
    artifacts: dict[str, Callable[[Corpus], object]] = {}
    if lda_topic_count:
        artifacts[get_lda_file_name(lda_topic_count)] = partial(
            get_or_fit_topic_conditions, topic_count=lda_topic_count
        )
    if has_topics and supports_label_classifiers(corpus):
        artifacts[BAG_CLASSIFIER_FILE] = get_or_fit_bag_classifier
    return artifacts
