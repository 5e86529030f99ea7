"""Metrics of how much samples differ from each other and from the training sentences."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import pairwise

import numpy as np

from tavae_dist.data.bags import count_words
from tavae_dist.data.corpus import Split

DISTINCT_GROUP_SIZE = 100  # duplicates are counted within groups of this many samples
NOVELTY_PROTOCOL = "1 - the Jaccard similarity of word sets with the nearest training sentence"
_PAIRS_PER_CHUNK = 2**23  # bounds the memory of `compute_jaccard_distance`


def build_sentence_keys(split: Split) -> list[bytes]:
    """Return a hashable key for each sentence. Keys are equal exactly if the sentences are.

    Texts are compared without case and spacing, so that different unknown words are not equal.
    """
    if split.texts is not None:
        return ["".join(text.lower().split()).encode() for text in split.texts]
    return [split.get_sentence(index).astype(np.int32).tobytes() for index in range(len(split))]


def compute_distinct_fraction(keys: Collection[Hashable]) -> float:
    return len(set(keys)) / len(keys)


def compute_distinct_bigram_fraction(sentences: Iterable[Sequence[Hashable]]) -> float | None:
    """Return distinct-2 over all `sentences`, or None if none of them has two words."""
    bigrams = [bigram for words in sentences for bigram in pairwise(words)]
    return compute_distinct_fraction(bigrams) if bigrams else None


def compute_copied_fraction(
    keys: Collection[bytes], training_sentence_keys: Collection[bytes]
) -> float:
    """Return the fraction of `keys` that are in `training_sentence_keys`."""
    return sum(key in training_sentence_keys for key in keys) / len(keys)


def compute_worst_label_diversity(
    samples: Split, training_sentence_keys: Collection[bytes]
) -> dict[str, float]:
    """Return the lowest "distinct" and the highest "copied" fraction over the samples' labels.

    A mean over labels would hide a mode collapse of one label.
    """
    keys = build_sentence_keys(samples)
    distinct_fractions, copied_fractions = [], []
    for label in np.unique(samples.labels):
        label_keys = [keys[index] for index in np.flatnonzero(samples.labels == label)]
        # An incomplete group is used only if it is the only one.
        group_count = max(1, len(label_keys) // DISTINCT_GROUP_SIZE)
        group_starts = range(0, group_count * DISTINCT_GROUP_SIZE, DISTINCT_GROUP_SIZE)
        groups = [label_keys[start : start + DISTINCT_GROUP_SIZE] for start in group_starts]
        distinct_fractions.append(np.mean([compute_distinct_fraction(group) for group in groups]))
        copied_fractions.append(compute_copied_fraction(label_keys, training_sentence_keys))
    return {"distinct": float(min(distinct_fractions)), "copied": max(copied_fractions)}


def compute_jaccard_distance(samples: Split, references: Split | None = None) -> float:
    """Return the mean Jaccard distance from each sample's word set to the nearest reference's.

    With the training sentences as `references` this is novelty (CTERM-GAN, eq. 5). By default each
    sample's references are the other samples, which gives diversity (eq. 6).
    """
    excludes_self = references is None
    if references is None:
        references = samples
    vocabulary_size = int(max(samples.tokens.max(initial=0), references.tokens.max(initial=0))) + 1
    # The word sets are binary CSR matrices, (sentence_count, vocabulary_size).
    sample_sets = count_words(samples, vocabulary_size).sign().astype(np.float32)
    reference_sets = count_words(references, vocabulary_size).sign().astype(np.float32)
    sample_sizes = np.diff(sample_sets.indptr)
    reference_sizes = np.diff(reference_sets.indptr)

    # Group the references by set size. Within a group, the nearest has the largest intersection.
    permutation = np.argsort(reference_sizes)
    inverse_permutation = np.argsort(permutation)
    reference_sets = reference_sets[permutation]
    group_set_sizes, group_starts = np.unique(reference_sizes[permutation], return_index=True)

    chunk_size = max(1, _PAIRS_PER_CHUNK // max(len(references), vocabulary_size))
    max_similarities = []
    for start in range(0, len(samples), chunk_size):
        chunk = slice(start, start + chunk_size)
        # (reference_count, chunk_size)
        intersections = reference_sets @ sample_sets[chunk].T.toarray("C")
        if excludes_self:
            intersections[inverse_permutation[chunk], np.arange(intersections.shape[1])] = -1
        groups = np.split(intersections, group_starts[1:])
        max_intersections = np.array([group.max(0) for group in groups], np.float64)
        unions = group_set_sizes[:, None] + sample_sizes[chunk] - max_intersections
        # Two empty sets have a similarity of 1.
        similarities = np.divide(
            max_intersections, unions, out=np.ones_like(unions), where=unions > 0
        )
        max_similarities.append(similarities.max(0, initial=0))
    return float(1 - np.concatenate(max_similarities).mean())
