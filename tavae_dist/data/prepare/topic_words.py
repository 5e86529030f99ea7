"""Selection of the topic words: the part of the vocabulary that topic models use."""

from collections.abc import Collection
from itertools import pairwise

import numpy as np

from tavae_dist.config.schema import DataConfig
from tavae_dist.data.corpus import IntArray, Split
from tavae_dist.data.prepare.splitting import find_unique_values
from tavae_dist.data.tokenizer import is_address
from tavae_dist.data.vocabulary import SPECIAL_TOKENS, Vocabulary
from tavae_dist.errors import InputError

_DOCUMENTS_PER_CHUNK = 5_000
_NEGATION = "n't"
_NEGATION_STEMS = ("ca", "wo", "ai", "sha")  # what remains of can't, won't, ain't and shan't


def _count_document_frequencies(train: Split, vocabulary_size: int) -> IntArray:
    """Return the number of documents that contain each word, of shape (vocabulary_size,)."""
    offsets = train.merge_into_documents(join_texts=False).offsets
    document_count = len(offsets) - 1
    frequencies = np.zeros(vocabulary_size, np.int64)
    for start, end in pairwise([*range(0, document_count, _DOCUMENTS_PER_CHUNK), document_count]):
        document_indices = np.repeat(np.arange(end - start), np.diff(offsets[start : end + 1]))
        word_ids = train.tokens[offsets[start] : offsets[end]]
        # Each (document, word) pair is encoded as one integer.
        pairs = find_unique_values(document_indices * vocabulary_size + word_ids)
        frequencies += np.bincount(pairs % vocabulary_size, minlength=vocabulary_size)
    return frequencies


def select_topic_word_ids(
    train: Split, vocabulary: Vocabulary, config: DataConfig, stop_words: Collection[str]
) -> list[int]:
    """Apply the frequency filter of the TA-VAE paper (A.3.1) to select the topic vocabulary.

    By default, the paper's minimum of 100 documents per word is scaled down for a small corpus.
    """
    document_frequencies = _count_document_frequencies(train, len(vocabulary))
    min_document_count = config.topic_min_documents or min(100, max(2, round(len(train) / 3000)))
    # Word ids are in order of descending frequency, so this skips the most frequent words.
    first_id = len(SPECIAL_TOKENS) + round(config.topic_drop_top * len(vocabulary))
    is_version_2 = config.preparation_version > 1
    excluded_ids = _find_non_words(train, vocabulary) if is_version_2 else set()
    topic_word_ids = [
        word_id
        for word_id, word in enumerate(vocabulary.words[first_id:], first_id)
        if document_frequencies[word_id] >= min_document_count
        and (word[0].isalpha() or (is_version_2 and word[0] == "#" and word[1:2].isalpha()))
        and word.lower() not in stop_words
        and word.lower() != _NEGATION
        and word_id not in excluded_ids
    ]
    if len(topic_word_ids) < 2:
        raise InputError(
            f"The corpus has {len(topic_word_ids)} topic words, but needs at least 2. A topic word "
            f"is not a stop word and occurs in {min_document_count} or more training documents. "
            "Add text, or lower data.topic_min_documents and data.min_count."
        )
    return topic_word_ids


def _find_non_words(train: Split, vocabulary: Vocabulary) -> set[int]:
    """Return the ids of addresses, and of stems such as "ca" that mostly come from "can't"."""
    word_ids = {word_id for word_id, word in enumerate(vocabulary.words) if is_address(word)}
    is_negation = np.array([word.lower() == _NEGATION for word in vocabulary.words])
    for word_id, word in enumerate(vocabulary.words):
        if word.lower() in _NEGATION_STEMS:
            next_tokens = train.tokens[1:][train.tokens[:-1] == word_id]
            if 2 * is_negation[next_tokens].sum() >= len(next_tokens):
                word_ids.add(word_id)
    return word_ids
