"""Sentence embeddings from word co-occurrence, and spherical k-means. No model is pretrained."""

import warnings

import numpy as np
import scipy  # loads submodules on first use, so that `tavae prepare` starts without them
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from tavae_dist.data.bags import count_topic_words
from tavae_dist.data.corpus import FloatArray, Split
from tavae_dist.data.vocabulary import Vocabulary

_MAX_WORD_PAIR_COUNT = 30_000_000  # limits the time and memory of counting co-occurrences
# The exponent of the context counts, which reduces PMI's bias to rare words (Levy et al., 2015).
_CONTEXT_SMOOTHING = 0.75
_KMEANS_MAX_POINT_COUNT = 30_000
_KMEANS_RESTART_COUNT = 10
_KMEANS_ITERATION_COUNT = 30


def compute_cooccurrence_embeddings(
    train: Split, vocabulary: Vocabulary, embedding_size: int
) -> FloatArray:
    """Return sentence embeddings of shape (sentence_count, embedding_size).

    The word vectors are a truncated SVD of the topic words' positive pointwise mutual information
    (PMI) within documents, so `embedding_size` is limited to the number of topic words. A sentence
    embedding is the L2-normalized mean of its topic words' vectors, or zero if it has none.
    """
    from sklearn.utils.extmath import randomized_svd  # slow to import

    documents = train.merge_into_documents(join_texts=False)
    has_word = count_topic_words(documents, vocabulary).sign()  # by document
    order = np.random.default_rng(0).permutation(has_word.shape[0])
    cumulative_pair_counts = np.cumsum(has_word.sum(1)[order] ** 2)
    document_count = np.searchsorted(cumulative_pair_counts, _MAX_WORD_PAIR_COUNT) + 1
    has_word = has_word[order[:document_count]]

    cooccurrences = scipy.sparse.coo_array(has_word.T @ has_word)
    topic_vocabulary_size = cooccurrences.shape[0]
    is_off_diagonal = cooccurrences.row != cooccurrences.col
    word_ids = cooccurrences.row[is_off_diagonal]
    context_ids = cooccurrences.col[is_off_diagonal]
    pair_counts = cooccurrences.data[is_off_diagonal]
    word_counts = np.bincount(word_ids, pair_counts, topic_vocabulary_size)
    context_counts = word_counts**_CONTEXT_SMOOTHING
    pmi = np.log(
        pair_counts / word_counts[word_ids] / context_counts[context_ids] * context_counts.sum()
    )
    positive_pmi = scipy.sparse.csr_array(
        (pmi.clip(0), (word_ids, context_ids)), cooccurrences.shape
    )

    with threadpool_limits(1, "blas"):  # makes the result independent of the core count
        singular_vectors, singular_values, _ = randomized_svd(
            positive_pmi, min(embedding_size, topic_vocabulary_size), random_state=0
        )
    word_vectors = normalize_rows(singular_vectors * np.sqrt(singular_values))
    return normalize_rows(count_topic_words(train, vocabulary).sign() @ word_vectors)


def normalize_rows(points: FloatArray) -> FloatArray:
    """Scale each row of `points` (point_count, embedding_size) to L2 norm 1, unless it is zero."""
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-9)


def fit_cluster_centers(
    points: FloatArray, fixed_centers: FloatArray, cluster_count: int, seed: int
) -> FloatArray:
    """Run spherical k-means on the nonzero rows of `points` (point_count, embedding_size).

    Return the centers (cluster_count, embedding_size) of the restart with the highest total cosine
    similarity. The first rows are `fixed_centers` (fixed_count, embedding_size), unchanged.
    """
    from sklearn.cluster import kmeans_plusplus  # slow to import

    rng = np.random.default_rng(seed)
    free_count = cluster_count - len(fixed_centers)
    points = rng.permutation(points[points.any(1)])[:_KMEANS_MAX_POINT_COUNT]
    if not free_count or not len(points):
        return np.vstack([fixed_centers, np.zeros((free_count, fixed_centers.shape[1]))])
    # k-means++ needs at least one point per cluster, so a smaller set is repeated.
    point_count = max(cluster_count, len(points))
    points = np.resize(points, (point_count, points.shape[1]))

    def run_kmeans() -> FloatArray:
        with warnings.catch_warnings(action="ignore"):
            free_centers, _ = kmeans_plusplus(points, free_count, random_state=rng.integers(2**32))
        centers = np.vstack([fixed_centers, free_centers])
        for _ in range(_KMEANS_ITERATION_COUNT):
            assignments = (points @ centers.T).argmax(1)
            cluster_indicator = scipy.sparse.csr_array(
                (np.ones(point_count), (assignments, np.arange(point_count))),
                shape=(cluster_count, point_count),
            )
            # The small multiple of `centers` keeps the center of an empty cluster unchanged.
            updated_centers = normalize_rows(cluster_indicator @ points + 1e-6 * centers)
            centers[-free_count:] = updated_centers[-free_count:]
        return centers

    with threadpool_limits(1, "blas"):
        restarts = (run_kmeans() for _ in range(_KMEANS_RESTART_COUNT))
        return max(restarts, key=lambda centers: (points @ centers.T).max(1).sum())


def compute_memberships(points: FloatArray, centers: FloatArray, sharpness: float) -> FloatArray:
    """Return soft cluster assignments of shape (point_count, cluster_count).

    `points` is (point_count, embedding_size) and `centers` is (cluster_count, embedding_size). Each
    row is softmax(sharpness * cosine similarity), or all zeros for a zero point.
    """
    return scipy.special.softmax(sharpness * points @ centers.T, 1) * points.any(1, keepdims=True)
