"""Metrics of control: whether generated sentences have the requested topic or label."""

import numpy as np

from tavae_dist.data.bags import count_words, sum_by_label
from tavae_dist.data.corpus import FloatArray, IntArray, Split

_KL_CHUNK_SIZE = 256  # sentences, to bound the size of the (sentence_count, word_count) arrays


def compute_topic_kl(
    source_mixtures: FloatArray, sample_mixtures: FloatArray, word_distributions: FloatArray
) -> float:
    """Return the mean KL(source || sample) between the word distributions of paired mixtures.

    The mixtures are (sentence_count, topic_count), and `word_distributions` is
    (topic_count, word_count).
    """
    chunk_count = len(source_mixtures) // _KL_CHUNK_SIZE + 1
    source_chunks = np.array_split(source_mixtures, chunk_count)
    sample_chunks = np.array_split(sample_mixtures, chunk_count)
    total = 0.0
    for source_chunk, sample_chunk in zip(source_chunks, sample_chunks, strict=True):
        p, q = source_chunk @ word_distributions, sample_chunk @ word_distributions
        # This equals scipy.special.rel_entr, but uses NumPy's faster SIMD logarithm.
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = np.divide(p, q, out=q)
        ratio[p == 0] = 1
        total += np.einsum("ij,ij->", p, np.log(ratio, out=ratio))
    return float(total / len(source_mixtures))


def compute_kappa(expected_probs: FloatArray, predicted_probs: FloatArray) -> float:
    """Return Cohen's kappa, which is 0 at chance level and 1 for full agreement.

    Both arguments are class probabilities, (sentence_count, class_count).
    """
    agreement = np.mean(np.sum(expected_probs * predicted_probs, 1))
    chance_agreement = expected_probs.mean(0) @ predicted_probs.mean(0)
    if chance_agreement < 1:
        return float((agreement - chance_agreement) / (1 - chance_agreement))
    return 0.0


def compute_auc(positive_scores: FloatArray, negative_scores: FloatArray) -> float:
    """Return the ROC AUC of two 1-D arrays: P(positive > negative), with ties counted as 1/2."""
    negative_scores = np.sort(negative_scores)
    lower_counts = np.searchsorted(negative_scores, positive_scores)
    lower_or_equal_counts = np.searchsorted(negative_scores, positive_scores, "right")
    return float((lower_counts + lower_or_equal_counts).mean() / 2 / len(negative_scores))


def match_topics(
    topic_ids: IntArray, predicted_labels: IntArray, label_count: int
) -> dict[int, int]:
    """Return the one-to-one map from topic id to label that maximizes the agreement.

    `topic_ids` and `predicted_labels` are (sentence_count,). If there are more topics than labels,
    the unmatched topics are omitted.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    distinct_topic_ids, topic_indices = np.unique(topic_ids, return_inverse=True)
    contingency = np.zeros((len(distinct_topic_ids), label_count))
    np.add.at(contingency, (topic_indices, predicted_labels), 1)
    rows, labels = linear_sum_assignment(contingency, maximize=True)
    return dict(zip(distinct_topic_ids[rows].tolist(), labels.tolist(), strict=True))


class NaiveBayes:
    """A multinomial naive Bayes classifier over bags of words.

    Its class prior is uniform, because evaluation generates equally many samples for each label.
    """

    def __init__(self, train: Split, vocabulary_size: int, label_count: int) -> None:
        counts = sum_by_label(train, count_words(train, vocabulary_size), label_count) + 0.5
        self._vocabulary_size = vocabulary_size
        self._log_probs = np.log(counts / counts.sum(1, keepdims=True))

    def __call__(self, split: Split) -> IntArray:
        """Return the predicted label of each sentence, (sentence_count,)."""
        return (count_words(split, self._vocabulary_size) @ self._log_probs.T).argmax(1)
