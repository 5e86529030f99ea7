"""Creation of the validation and test splits, and detection of duplicates across splits.

Duplicates are judged on the tokens that a model sees, in which all unknown words are equal.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tavae_dist.config.schema import DataConfig
from tavae_dist.data.corpus import SPLITS, IntArray
from tavae_dist.data.prepare.stream import TokenStream
from tavae_dist.errors import InputError

TRAIN_INDEX = SPLITS.index("train")
_MIN_COUNT_FACTORS = (1, 2, 4)
_MAX_DUPLICATE_FRACTION = 0.02  # of the held-out documents; duplicates return to train

# Maps the counts of a stream's words (word_count,) to whether each is in the vocabulary.
WordSelector = Callable[[IntArray], NDArray[np.bool]]


def assign_missing_splits(
    stream: TokenStream, config: DataConfig, select_words: WordSelector
) -> IntArray:
    """Move training documents of `stream` to any empty split, and return train's word counts.

    The hashes of `stream` are replaced with those of the tokens that a model sees.
    """
    starts = np.flatnonzero(stream.is_document_start)
    sentence_counts = np.diff(starts, append=len(stream.lengths))
    given_splits = stream.splits[starts]
    document_hashes = np.add.reduceat(stream.hashes, starts)
    was_train = stream.splits == TRAIN_INDEX
    all_counts = stream.count_words(was_train)

    def apply_splits(splits: IntArray) -> IntArray:
        """Update `stream` for the split of each document, and return train's word counts."""
        stream.splits = np.repeat(splits, sentence_counts)
        counts = all_counts - stream.count_words(was_train & (stream.splits != TRAIN_INDEX))
        stream.hashes = _hash_encoded_sentences(stream, select_words(counts))
        return counts

    def find_duplicates(splits: IntArray) -> IntArray:
        """Return the indices of the moved documents that equal a training document."""
        hashes = np.add.reduceat(stream.hashes, starts)
        moved = np.flatnonzero(splits != given_splits)
        return moved[compute_membership(hashes[moved], hashes[splits == TRAIN_INDEX])]

    if config.preparation_version == 1 or len(np.unique(given_splits)) == len(SPLITS):
        return apply_splits(_select_held_out_documents(document_hashes, given_splits, config))

    # The vocabulary depends on the splits, so duplicates are first grouped by an estimate of it.
    # If too many of its rare words turn out to be unknown, the next estimate omits them.
    is_known = select_words(all_counts)
    min_count = all_counts[is_known].min(initial=all_counts.max())
    for factor in _MIN_COUNT_FACTORS:
        is_known &= all_counts >= factor * min_count
        group_keys = np.add.reduceat(_hash_encoded_sentences(stream, is_known), starts)
        group_hashes = _merge_hashes(document_hashes, group_keys)
        splits = _select_held_out_documents(group_hashes, given_splits, config)
        del group_keys, group_hashes
        train_counts = apply_splits(splits)
        duplicates = find_duplicates(splits)
        if len(duplicates) <= 2 + _MAX_DUPLICATE_FRACTION * np.sum(splits != given_splits):
            break
    while len(duplicates):  # returning them to train can change the vocabulary again
        splits[duplicates] = TRAIN_INDEX
        for split_index, name in enumerate(SPLITS):
            if split_index not in splits:
                raise _build_too_few_documents_error(name, config)
        train_counts = apply_splits(splits)
        duplicates = find_duplicates(splits)
    return train_counts


def _hash_encoded_sentences(stream: TokenStream, is_known: NDArray[np.bool]) -> IntArray:
    """Return a 64-bit hash of each sentence in which all words without `is_known` are equal."""
    # A multilinear hash: the sum of the products of a word's and a position's random odd number.
    rng = np.random.default_rng(0)
    word_keys = np.where(is_known, rng.integers(2**63, size=len(is_known)), rng.integers(2**63)) | 1
    position_keys = rng.integers(2**63, size=stream.lengths.max()) | 1
    hashes = np.empty(len(stream.lengths), np.int64)
    for sentences, tokens in stream.iterate_chunks():
        lengths = stream.lengths[sentences]
        starts = lengths.cumsum(dtype=np.int64) - lengths
        products = position_keys[np.arange(len(tokens)) - starts.repeat(lengths)]
        products *= word_keys[tokens]
        hashes[sentences] = np.add.reduceat(products, starts)
    # Documents are hashed by summing these, so they must not be linear in the tokens.
    return (hashes ^ (hashes >> 31)) * position_keys[0]


def _merge_hashes(hashes: IntArray, group_keys: IntArray) -> IntArray:
    """Replace each of `hashes` with the sum of the distinct hashes that have the same group key."""
    distinct_hashes, first_indices, inverse = np.unique(
        hashes, return_index=True, return_inverse=True
    )
    group_indices = np.unique(group_keys[first_indices], return_inverse=True)[1]
    sums = np.zeros_like(distinct_hashes)
    np.add.at(sums, group_indices, distinct_hashes)
    return sums[group_indices][inverse]


def _select_held_out_documents(hashes: IntArray, splits: IntArray, config: DataConfig) -> IntArray:
    """Return each document's split index. Documents with equal `hashes` get the same split."""
    splits = splits.copy()
    train_hashes = find_unique_values(hashes[splits == TRAIN_INDEX])
    # A document that is also in an existing held-out split would leak into the new split.
    candidate_hashes = train_hashes[
        ~compute_membership(train_hashes, hashes[splits != TRAIN_INDEX])
    ]
    for name, fraction in (("test", config.test_share), ("valid", config.valid_share)):
        split_index = SPLITS.index(name)
        if split_index in splits:
            continue
        document_count = max(1, round(fraction * len(train_hashes)))
        selected_hashes, candidate_hashes = np.split(candidate_hashes, [document_count])
        if not len(candidate_hashes):
            raise _build_too_few_documents_error(name, config)
        splits[compute_membership(hashes, selected_hashes)] = split_index
    return splits


def _build_too_few_documents_error(split_name: str, config: DataConfig) -> InputError:
    return InputError(
        f"Cannot create a {split_name} split: too few documents differ from all others, once the "
        f"words with fewer than data.min_count={config.min_count} occurrences are <unk>. Add text."
    )


def find_unique_values(values: IntArray) -> IntArray:
    # return_counts selects NumPy's sort instead of its hash table: 0.1 s, not 6 s, for 5 million.
    return np.unique(values, return_counts=True)[0]


def compute_membership(values: IntArray, members: IntArray) -> NDArray[np.bool]:
    """Return `np.isin(values, members)`, computed by binary search."""
    # On 102 million words, np.isin adds 11 s (11%) and 113 MiB (8%) to `tavae prepare`.
    if not len(members):
        return np.zeros(len(values), bool)
    members = np.sort(members)
    return members.take(np.searchsorted(members, values), mode="clip") == values
