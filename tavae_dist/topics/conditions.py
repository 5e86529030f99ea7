"""The conditions of a conditional generator: LDA topics or the labels of a corpus."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np

from tavae_dist.data.bags import count_topic_words, sum_by_label
from tavae_dist.data.corpus import NO_LABEL, Corpus, FloatArray, IntArray, Split
from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.errors import check_format_version
from tavae_dist.files import open_atomic
from tavae_dist.integrity import read_npz
from tavae_dist.topics.lda import fit_lda, infer_topics

FORMAT_VERSION = 1
EVALUATION_TOPIC_COUNT = 10  # of the LDA model that scores samples, as in the CTERM-GAN paper
_MAX_EXAMPLE_COUNT = 1000
_LABEL_WORD_SMOOTHING = 0.1  # added to the count of each word for each label


class _ConditionsMetadata(TypedDict):
    """The JSON document under the key `facts` of a stored Conditions .npz file."""

    format: int
    kind: Literal["topics", "labels"]
    names: list[str]
    coherence: dict[str, float]


@dataclass(frozen=True)
class Conditions:
    """A topic-word model: the word distributions of LDA topics, or of labels.

    CTERM-GAN's generator is conditioned on these topics or labels. The LDA baseline and the
    evaluation's LDA use the same class, without a generator. Labels are called topics in shapes.

    The condition of one sentence is a mixture: a probability vector of shape (topic_count,).
    """

    kind: Literal["topics", "labels"]
    word_counts: FloatArray  # (topic_count, topic_vocabulary_size), smoothed
    # These two fields define the distribution of the training sentences' mixtures.
    example_mixtures: FloatArray  # (example_count, topic_count); the identity matrix for labels
    example_probabilities: FloatArray  # (example_count,) the probability of each example
    names: list[str] = field(default_factory=list)  # the label names; empty for LDA topics
    coherence: dict[str, float] = field(default_factory=dict)  # C_v, by candidate topic count

    @property
    def topic_count(self) -> int:
        """The number of topics or labels."""
        return len(self.word_counts)

    @cached_property
    def word_distributions(self) -> FloatArray:
        """p(word | topic), of shape (topic_count, topic_vocabulary_size)."""
        return self.word_counts / self.word_counts.sum(1, keepdims=True)

    def get_top_word_ids(self, word_count: int, vocabulary: Vocabulary) -> IntArray:
        """Return the ids of each topic's top words, of shape (topic_count, word_count).

        LDA topics rank words by probability. Labels rank them by their contribution to the KL
        divergence from the mean distribution of all labels, which favors distinctive words.
        """
        scores = self.word_distributions
        if self.kind == "labels":
            scores = scores * np.log(scores / scores.mean(0))
        top_columns = np.argsort(-scores, kind="stable")[:, :word_count]
        return np.asarray(vocabulary.topic_word_ids)[top_columns]

    def infer_topics(self, split: Split, vocabulary: Vocabulary) -> FloatArray:
        """Return the LDA mixture of each sentence, of shape (sentence_count, topic_count)."""
        return infer_topics(self.word_counts, count_topic_words(split, vocabulary))

    def convert_labels_to_mixtures(self, labels: IntArray) -> FloatArray:
        """Convert `labels` (sentence_count,) to one-hot mixtures (sentence_count, topic_count).

        The mixture for NO_LABEL is the label distribution of the training split.
        """
        return np.where(
            (labels == NO_LABEL)[:, None], self.example_probabilities, self.example_mixtures[labels]
        )

    def save(self, path: Path) -> None:
        metadata = _ConditionsMetadata(
            format=FORMAT_VERSION, kind=self.kind, names=self.names, coherence=self.coherence
        )
        with open_atomic(path) as file:
            np.savez_compressed(
                file,
                facts=json.dumps(metadata),
                word_counts=self.word_counts,
                examples=self.example_mixtures,
                shares=self.example_probabilities,
            )

    @classmethod
    def load(cls, path: Path) -> "Conditions":
        metadata_json, word_counts, examples, probabilities = read_npz(
            path, "facts", "word_counts", "examples", "shares"
        )
        metadata: _ConditionsMetadata = json.loads(metadata_json.item())
        check_format_version(metadata["format"], FORMAT_VERSION, path)
        return cls(
            kind=metadata["kind"],
            word_counts=word_counts,
            example_mixtures=examples,
            example_probabilities=probabilities,
            names=metadata["names"],
            coherence=metadata["coherence"],
        )


def build_label_conditions(corpus: Corpus) -> Conditions:
    train_split = corpus.splits["train"]
    label_count = len(corpus.labels)
    bags = count_topic_words(train_split, corpus.vocabulary)
    sentence_counts = np.bincount(
        train_split.labels[train_split.labels != NO_LABEL], minlength=label_count
    )
    return Conditions(
        kind="labels",
        word_counts=sum_by_label(train_split, bags, label_count) + _LABEL_WORD_SMOOTHING,
        example_mixtures=np.eye(label_count),
        example_probabilities=sentence_counts / sentence_counts.sum(),
        names=corpus.labels,
    )


def fit_topic_conditions(
    train_split: Split,
    vocabulary: Vocabulary,
    topic_count: int,
    passes: int | None = None,
    seed: int = 0,
) -> Conditions:
    """Fit LDA to the documents of `train`. The examples are the mixtures of random sentences."""
    document_bags = count_topic_words(
        train_split.merge_into_documents(join_texts=False), vocabulary
    )
    word_counts = fit_lda(document_bags, topic_count, passes, seed)
    example_bags = count_topic_words(train_split.subsample(_MAX_EXAMPLE_COUNT), vocabulary)
    examples = infer_topics(word_counts, example_bags)
    return Conditions("topics", word_counts, examples, np.full(len(examples), 1 / len(examples)))


def get_lda_file_name(topic_count: int) -> str:
    return f"lda-{topic_count}.npz"


def get_or_fit_topic_conditions(corpus: Corpus, topic_count: int) -> Conditions:
    """Return the LDA model with `topic_count` topics, which is cached beside the corpus."""

    def fit_and_save(path: Path) -> None:
        fit_topic_conditions(corpus.splits["train"], corpus.vocabulary, topic_count).save(path)

    path = corpus.get_or_create_artifact(get_lda_file_name(topic_count), fit_and_save)
    return Conditions.load(path)
