"""The metrics of generated sentences against NLTK, SciPy and their definitions."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from scipy import stats

from tavae_dist.data.corpus import NO_LABEL, Split
from tavae_dist.data.vocabulary import UNKNOWN
from tavae_dist.metrics.bleu import ORDERS, compute_bleu, compute_self_bleu
from tavae_dist.metrics.control import NaiveBayes, compute_auc, compute_topic_kl
from tavae_dist.metrics.diversity import (
    build_sentence_keys,
    compute_copied_fraction,
    compute_distinct_fraction,
    compute_jaccard_distance,
)

SCORE_LISTS = st.lists(st.integers(0, 5), min_size=1, max_size=20)


def build_sentences_strategy(min_length=0):
    sentence = st.lists(st.integers(4, 7), min_size=min_length, max_size=9)
    return st.lists(sentence, min_size=2, max_size=7)


def build_split(sentences, labels=None):
    return Split.from_sentences([np.array(sentence, np.int64) for sentence in sentences], labels)


def pair_with_other_sentences(sentences):
    """Return (sentence, all other sentences) for each sentence."""
    return [
        (sentence, sentences[:index] + sentences[index + 1 :])
        for index, sentence in enumerate(sentences)
    ]


def compute_nltk_bleu(pairs):
    """Return the mean BLEU by order, for `pairs` of a sample and its references."""
    smoothing = SmoothingFunction().method1
    scores = {}
    for order in ORDERS:
        weights = [1 / order] * order
        scores[order] = np.mean(
            [sentence_bleu(references, sample, weights, smoothing) for sample, references in pairs]
        )
    return scores


@given(build_sentences_strategy(), build_sentences_strategy())
def test_bleu_matches_nltk(samples, references):
    expected = compute_nltk_bleu([(sample, references) for sample in samples])
    actual = compute_bleu(build_split(samples), build_split(references))
    assert actual == pytest.approx(expected, abs=1e-12)


@given(build_sentences_strategy())
def test_self_bleu_matches_nltk(samples):
    expected = compute_nltk_bleu(pair_with_other_sentences(samples))
    assert compute_self_bleu(build_split(samples)) == pytest.approx(expected, abs=1e-12)


def test_distinct_unknown_tokens_never_match():
    split = build_split([[UNKNOWN] * 5] * 2)
    samples, references = split.make_unknowns_distinct(0), split.make_unknowns_distinct(10)
    assert compute_self_bleu(samples)[2] == compute_bleu(samples, references)[2] == 0


@given(build_sentences_strategy(min_length=1), build_sentences_strategy(min_length=1))
def test_novelty_and_diversity_match_equations_5_and_6(samples, train):
    def compute_nearest_distance(sample, references):
        return 1 - max(
            len(set(sample) & set(reference)) / len(set(sample) | set(reference))
            for reference in references
        )

    novelty = np.mean([compute_nearest_distance(sample, train) for sample in samples])
    diversity = np.mean(
        [compute_nearest_distance(*pair) for pair in pair_with_other_sentences(samples)]
    )
    split = build_split(samples)
    assert compute_jaccard_distance(split, build_split(train)) == pytest.approx(novelty)
    assert compute_jaccard_distance(split) == pytest.approx(diversity)
    with mock.patch("tavae_dist.metrics.diversity._PAIRS_PER_CHUNK", 16):  # several chunks
        assert compute_jaccard_distance(split) == pytest.approx(diversity)


def test_distinct_and_copied_fractions_count_exact_matches():
    keys = build_sentence_keys(build_split([[4, 5], [4, 5], [4], [5, 4]]))
    training_sentence_keys = build_sentence_keys(build_split([[4, 5], [6]]))
    assert compute_distinct_fraction(keys) == 0.75
    assert compute_copied_fraction(keys, training_sentence_keys) == 0.5


@given(SCORE_LISTS, SCORE_LISTS)
def test_auc_matches_pairwise_comparison(positives, negatives):
    expected = np.mean(
        [
            (positive > negative) + (positive == negative) / 2
            for positive in positives
            for negative in negatives
        ]
    )
    assert compute_auc(np.array(positives), np.array(negatives)) == pytest.approx(expected)


def test_topic_kl_compares_word_distributions_of_source_and_sample():
    rng = np.random.default_rng(0)
    word_distributions = rng.dirichlet(np.ones(9), 3)
    source_mixtures, sample_mixtures = rng.dirichlet(np.ones(3), (2, 600))
    expected = stats.entropy(
        source_mixtures @ word_distributions, sample_mixtures @ word_distributions, axis=1
    ).mean()
    actual = compute_topic_kl(source_mixtures, sample_mixtures, word_distributions)
    assert actual == pytest.approx(expected)


def test_naive_bayes_ignores_unlabeled_sentences():
    sentences = [[4, 4, 5], [6, 6, 5]] + [[4]] * 9
    labels = np.array([0, 1] + [NO_LABEL] * 9)
    classifier = NaiveBayes(build_split(sentences, labels), vocabulary_size=7, label_count=2)
    assert classifier(build_split([[4, 5], [6], [4, 6, 6]])).tolist() == [0, 1, 1]
