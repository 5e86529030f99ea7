"""Sparse bag-of-words matrices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy  # loads submodules on first use, so that `tavae prepare` starts without them

from tavae_dist.data.corpus import NO_LABEL, FloatArray, Split
from tavae_dist.data.vocabulary import Vocabulary


def count_words(
    split: Split, vocabulary_size: int, word_ids: Sequence[int] | None = None
) -> scipy.sparse.csr_array:
    """Return the word counts of each sentence, of shape (sentence_count, vocabulary_size).

    If `word_ids` is given, count only those words. The shape is (sentence_count, len(word_ids)).
    """
    counted_ids = np.arange(vocabulary_size) if word_ids is None else np.asarray(word_ids)
    column_by_word_id = np.full(vocabulary_size, -1, np.int32)
    column_by_word_id[counted_ids] = np.arange(len(counted_ids))
    token_indices = np.flatnonzero((column_by_word_id >= 0)[split.tokens])
    columns = column_by_word_id[split.tokens[token_indices]]
    row_offsets = token_indices.searchsorted(split.offsets)
    counts = scipy.sparse.csr_array(
        (np.ones(len(token_indices)), columns, row_offsets), shape=(len(split), len(counted_ids))
    )
    counts.sum_duplicates()
    return counts


def count_topic_words(split: Split, vocabulary: Vocabulary) -> scipy.sparse.csr_array:
    """Return the counts of the topic words, of shape (sentence_count, topic_vocabulary_size)."""
    return count_words(split, len(vocabulary), vocabulary.topic_word_ids)


def sum_by_label(split: Split, bags: scipy.sparse.csr_array, label_count: int) -> FloatArray:
    """Sum the rows of `bags` (sentence_count, word_count) by label: (label_count, word_count)."""
    labeled_indices = np.flatnonzero(split.labels != NO_LABEL)
    label_indicator = scipy.sparse.csr_array(
        (np.ones(len(labeled_indices)), (split.labels[labeled_indices], labeled_indices)),
        shape=(label_count, len(split)),
    )
    return (label_indicator @ bags).toarray()
