"""The choice between labels and LDA topics as conditions, and each sentence's mixture."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tavae_dist.data.corpus import NO_LABEL, Corpus, FloatArray, IntArray, Split
from tavae_dist.errors import InputError
from tavae_dist.metrics.coherence import C_V_WORD_COUNT, compute_c_v
from tavae_dist.models.ctermgan.config import CtermganConfig
from tavae_dist.topics.conditions import (
    Conditions,
    build_label_conditions,
    get_or_fit_topic_conditions,
)

_CANDIDATE_TOPIC_COUNTS = (5, 10, 15, 20, 30)  # for model.topics=auto


def fit_conditions(config: CtermganConfig, corpus: Corpus) -> Conditions:
    """Return the corpus's labels or LDA topics, as `model.condition` selects.

    A model with `model.condition=none` needs them too, for the evaluation of its samples.
    """
    label_count = len(corpus.labels)
    train_split = corpus.splits["train"]
    if config.condition == "labels" and label_count < 2:
        raise InputError(
            "model.condition=labels, but the training split has fewer than two labels. "
            "Set data.label to the label column, or use model.condition=topics."
        )
    if config.condition != "topics" and label_count > 1:
        if not corpus.has_categorical_labels:
            raise InputError(
                f"data.label has {label_count} distinct values in "
                f"{len(train_split.filter_labeled())} labeled training sentences, which is fewer "
                "than 2 sentences per label. Set data.label to another column, or to null."
            )
        return build_label_conditions(corpus)
    if config.topics != "auto":
        return get_or_fit_topic_conditions(corpus, config.topics)

    # Select the topic count with the highest C_v coherence. The keys are stored as JSON strings.
    candidates = {
        str(topic_count): get_or_fit_topic_conditions(corpus, topic_count)
        for topic_count in _CANDIDATE_TOPIC_COUNTS
    }
    documents = train_split.merge_into_documents()
    coherence = {
        topic_count: compute_c_v(lda.get_top_word_ids(C_V_WORD_COUNT, corpus.vocabulary), documents)
        for topic_count, lda in candidates.items()
    }
    best_topic_count = max(coherence, key=lambda topic_count: coherence[topic_count])
    return replace(candidates[best_topic_count], coherence=coherence)


class ConditionProvider:
    """The mixture of each sentence of a corpus: its one-hot label, or its LDA topic weights."""

    def __init__(self, corpus: Corpus, conditions: Conditions) -> None:
        self.corpus = corpus
        self.conditions = conditions
        self.uses_labels = conditions.kind == "labels"
        self._mixtures_by_split: dict[str, FloatArray] = {}

    def compute_mixtures(self, sentences: Split) -> FloatArray:
        """Return the mixtures of any `sentences`, (sentence_count, topic_count)."""
        if self.uses_labels:
            return self.conditions.convert_labels_to_mixtures(sentences.labels)
        return self.conditions.infer_topics(sentences, self.corpus.vocabulary)

    def get_mixtures(self, split_name: str, indices: IntArray) -> FloatArray:
        """Return the mixtures (len(indices), topic_count) of these sentences of a split.

        LDA inference runs once for the whole split, and is cached.
        """
        split = self.corpus.splits[split_name]
        if self.uses_labels:
            return self.compute_mixtures(split.take(indices))
        if split_name not in self._mixtures_by_split:
            self._mixtures_by_split[split_name] = self.compute_mixtures(split)
        return self._mixtures_by_split[split_name][indices]

    def has_condition(self, split_name: str, indices: IntArray) -> NDArray[np.bool]:
        """Return a mask (len(indices),) that is false where a required label is missing."""
        if not self.uses_labels:
            return np.ones(len(indices), dtype=bool)
        return self.corpus.splits[split_name].labels[indices] != NO_LABEL
