"""Selection of new, distinct examples for every label, by rejection sampling in rounds."""

import logging
from collections.abc import Callable
from itertools import compress, count

import numpy as np
from numpy.typing import NDArray

from tavae_dist.data.corpus import IntArray
from tavae_dist.data.prepare.text_alignment import clean_text
from tavae_dist.data.sentence_hashes import HashArray, hash_texts
from tavae_dist.nn.rng import derive_seed

log = logging.getLogger(__name__)

# Maps label ids (candidate_count,) and a seed to one text for each id.
CandidateGenerator = Callable[[IntArray, int], list[str]]
# Maps texts and their label ids (candidate_count,) to whether to keep each, (candidate_count,).
CandidateFilter = Callable[[list[str], IntArray], NDArray[np.bool]]

_ATTEMPTS_PER_EXAMPLE = 20
_EXTRA_ATTEMPTS = 100
_OVERSAMPLING_FACTOR = 1.1  # so that most labels need no further round
_MAX_ROUND_SIZE = 8192  # limits memory, unless there are more labels than this


def compute_attempt_limit(example_count: int) -> int:
    """Return the most candidates that are generated for one label."""
    return _ATTEMPTS_PER_EXAMPLE * example_count + _EXTRA_ATTEMPTS


def select_examples(
    generate_candidates: CandidateGenerator,
    label_count: int,
    example_count: int,
    training_hashes: HashArray,
    seed: int,
    accept: CandidateFilter | None = None,
) -> list[list[str]]:
    """Return `example_count` texts for each label id, or fewer if it reaches the attempt limit.

    Each text has a word. No two have the same `hash_texts`, and none has one of `training_hashes`.
    `accept` is called at most once per round, with the candidates that equal neither a training
    sentence nor an example of an earlier round.
    """
    texts_by_label: list[list[str]] = [[] for _ in range(label_count)]
    excluded_hashes = {*training_hashes.tolist(), *hash_texts([""]).tolist()}
    attempt_counts = np.zeros(label_count, np.int64)
    for round_index in count():
        selected_counts = np.array(list(map(len, texts_by_label)))
        candidate_counts = _plan_round(example_count, selected_counts, attempt_counts)
        if not candidate_counts.any():
            break
        if round_index:
            log.info("%d of %d examples", selected_counts.sum(), label_count * example_count)
        attempt_counts += candidate_counts
        round_seed = derive_seed([seed, round_index])
        # In random order, a text that several labels generate does not always go to the first.
        label_ids = np.random.default_rng(round_seed).permutation(
            np.arange(label_count).repeat(candidate_counts)
        )
        texts = list(map(clean_text, generate_candidates(label_ids, round_seed)))
        hashes = hash_texts(texts).tolist()
        is_eligible = np.array([text_hash not in excluded_hashes for text_hash in hashes])
        is_eligible &= ["\ufffd" not in text for text in texts]  # subwords that are invalid UTF-8
        if accept and is_eligible.any():
            is_accepted = accept(list(compress(texts, is_eligible)), label_ids[is_eligible])
            is_eligible[np.flatnonzero(is_eligible)] = is_accepted
        for index in np.flatnonzero(is_eligible).tolist():
            label_texts = texts_by_label[label_ids[index]]
            if len(label_texts) < example_count and hashes[index] not in excluded_hashes:
                label_texts.append(texts[index])
                excluded_hashes.add(hashes[index])
    return texts_by_label


def _plan_round(
    example_count: int, selected_counts: IntArray, attempt_counts: IntArray
) -> IntArray:
    """Return each label's number of candidates, from its acceptance rate so far.

    All arrays are (label_count,).
    """
    acceptance_rates = (selected_counts + 1) / (attempt_counts + 1)
    expected_counts = (example_count - selected_counts) / acceptance_rates
    candidate_counts = np.minimum(
        np.ceil(_OVERSAMPLING_FACTOR * expected_counts),
        compute_attempt_limit(example_count) - attempt_counts,
    )
    scale = _MAX_ROUND_SIZE / max(_MAX_ROUND_SIZE, candidate_counts.sum())
    return np.ceil(scale * candidate_counts).astype(np.int64)
