"""BLEU and self-BLEU as defined by Texygen, vectorized over all sentences.

The score is the mean of NLTK's sentence BLEU with smoothing method 1, where each sample is compared
with all references. An order n is the maximum n-gram length, as in BLEU-4.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tavae_dist.data.corpus import FloatArray, IntArray, Split

ORDERS = (2, 3, 4, 5)
BLEU_PROTOCOL = "mean sentence BLEU, NLTK smoothing method 1"
_SMOOTHING_EPSILON = 0.1  # replaces a match count of zero


def compute_bleu(samples: Split, references: Split) -> dict[int, float]:
    """Return the BLEU of `samples` against `references`, by order."""
    sample_count = len(samples)
    combined = Split.concatenate(samples, references)
    match_counts = []
    for sentence_indices, ngram_ids, counts in _iterate_ngram_counts(combined):
        is_sample = sentence_indices < sample_count
        max_reference_counts = np.zeros(ngram_ids.max(initial=0) + 1, np.int64)
        np.maximum.at(max_reference_counts, ngram_ids[~is_sample], counts[~is_sample])
        clipped_counts = np.minimum(counts, max_reference_counts[ngram_ids])
        match_counts.append(
            np.bincount(sentence_indices[is_sample], clipped_counts[is_sample], sample_count)
        )
    reference_lengths = _find_closest_lengths(samples.lengths, np.unique(references.lengths), False)
    return _compute_mean_scores(match_counts, samples.lengths, reference_lengths)


def compute_self_bleu(samples: Split) -> dict[int, float]:
    """Return the BLEU of each sample against all other samples, averaged, by order."""
    match_counts = []
    for sentence_indices, ngram_ids, counts in _iterate_ngram_counts(samples):
        permutation = np.lexsort((-counts, ngram_ids))  # by n-gram, then by descending count
        ngram_ids, counts = ngram_ids[permutation], counts[permutation]
        # Clipping affects only the sentence with the highest count of an n-gram, which is clipped
        # to the second-highest count. Every other sentence has a reference with as many.
        is_highest = np.diff(ngram_ids, prepend=-1) != 0
        next_counts = np.where(np.diff(ngram_ids, append=-1) == 0, np.roll(counts, -1), 0)
        clipped_counts = np.where(is_highest, next_counts, counts)
        match_counts.append(
            np.bincount(sentence_indices[permutation], clipped_counts, len(samples))
        )
    lengths = samples.lengths
    has_unique_length = np.bincount(lengths)[lengths] == 1
    reference_lengths = _find_closest_lengths(lengths, np.unique(lengths), has_unique_length)
    return _compute_mean_scores(match_counts, lengths, reference_lengths)


def compute_bleu_f1(bleu: float, self_bleu: float) -> float:
    """Return the harmonic mean of `bleu` and `1 - self_bleu` (TA-VAE, eq. 9)."""
    return 2 * bleu * (1 - self_bleu) / (bleu + 1 - self_bleu) if bleu else 0.0


def compute_bleu_scores(
    samples: Split, references: Split, self_bleu_samples: Split | None = None
) -> dict[str, float]:
    """Return the metrics `bleu_N`, `self_bleu_N` and `bleu_f1_N` for each order N.

    Self-BLEU is computed on `self_bleu_samples`, which defaults to `samples`.
    """
    bleu = compute_bleu(samples, references)
    self_bleu = compute_self_bleu(samples if self_bleu_samples is None else self_bleu_samples)
    f1 = {order: compute_bleu_f1(bleu[order], self_bleu[order]) for order in ORDERS}
    scores = {"bleu": bleu, "self_bleu": self_bleu, "bleu_f1": f1}
    return {f"{name}_{order}": scores[name][order] for name in scores for order in ORDERS}


def _iterate_ngram_counts(split: Split) -> Iterator[tuple[IntArray, IntArray, IntArray]]:
    """Yield (sentence_indices, ngram_ids, counts) for each n-gram length from 1 to max(ORDERS).

    The arrays have one entry for each distinct pair of a sentence and an n-gram in it.
    """
    token_to_sentence = np.repeat(np.arange(len(split)), split.lengths)
    token_count = len(token_to_sentence)
    radix = token_count + 1  # exceeds every id, so `a * radix + b` encodes the pair (a, b)
    _, unigram_ids = np.unique(split.tokens, return_inverse=True)
    ngram_ids = unigram_ids
    ngram_starts = np.arange(token_count)
    sentence_ends = split.offsets[1:][token_to_sentence]
    for order in range(1, max(ORDERS) + 1):
        if order > 1:  # extend each n-gram by the next token of its sentence
            can_extend = ngram_starts + order <= sentence_ends[ngram_starts]
            ngram_starts = ngram_starts[can_extend]
            extended_ngrams = ngram_ids[can_extend] * radix + unigram_ids[ngram_starts + order - 1]
            _, ngram_ids = np.unique(extended_ngrams, return_inverse=True)
        pairs = token_to_sentence[ngram_starts] * radix + ngram_ids
        distinct_pairs, counts = np.unique(pairs, return_counts=True)
        yield distinct_pairs // radix, distinct_pairs % radix, counts


def _find_closest_lengths(
    lengths: IntArray, reference_lengths: IntArray, exclude_equal: NDArray[np.bool] | bool
) -> IntArray:
    """Return the closest of the ascending `reference_lengths` to each of `lengths`.

    A tie selects the shorter one. Where `exclude_equal` is true, an equal length is not eligible.
    """
    distances = np.abs(lengths[:, None] - reference_lengths).astype(float)
    distances[(distances == 0) & np.reshape(exclude_equal, (-1, 1))] = np.inf
    return reference_lengths[distances.argmin(1)]


def _compute_mean_scores(
    match_counts: list[FloatArray], lengths: IntArray, reference_lengths: IntArray
) -> dict[int, float]:
    """Return the mean sentence BLEU by order, from the clipped match counts by n-gram length."""
    matches = np.array(match_counts)  # (max_order, sentence_count)
    ngram_counts = np.maximum(1, lengths - np.arange(len(matches))[:, None])
    log_precisions = np.log(np.where(matches > 0, matches, _SMOOTHING_EPSILON) / ngram_counts)
    brevity_penalty = np.exp(np.minimum(0, 1 - reference_lengths / np.maximum(lengths, 1)))
    brevity_penalty *= matches[0] > 0  # NLTK scores a sentence without a unigram match as 0
    return {
        order: float(np.mean(brevity_penalty * np.exp(log_precisions[:order].mean(0))))
        for order in ORDERS
    }
