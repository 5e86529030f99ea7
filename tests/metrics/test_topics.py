"""The topic and latent metrics against gensim, brute force and closed-form values."""

import itertools

import numpy as np
import pytest
from gensim.corpora import Dictionary
from gensim.models import CoherenceModel
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, sparse, stats

from tavae_dist.data.corpus import Split
from tavae_dist.metrics.coherence import (
    WindowCounts,
    compute_c_v,
    compute_npmi,
    compute_topic_diversity,
    compute_topic_entropy,
)
from tavae_dist.metrics.control import match_topics
from tavae_dist.metrics.information import compute_mutual_information, count_active_units
from tavae_dist.metrics.perplexity import compute_lda_elbo
from tavae_dist.topics.lda import infer_topics

DOCUMENTS = st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=12), min_size=1, max_size=6)


def build_split(documents):
    return Split.from_sentences([np.array(document) for document in documents])


@given(DOCUMENTS, st.integers(1, 14))
def test_window_counts_match_explicit_sliding_window(documents, window_size):
    windows = [
        set(document[start : start + window_size])
        for document in documents
        for start in range(max(1, len(document) - window_size + 1))
    ]
    counts = WindowCounts(build_split(documents), np.arange(6), window_size)
    assert counts.num_docs == len(windows)
    for a, b in itertools.product(range(6), repeat=2):
        assert counts[a, b] == sum(a in window and b in window for window in windows)


@given(DOCUMENTS)
def test_coherence_is_finite_for_words_in_no_or_all_documents(documents):
    top_word_ids = np.array([[0, 1, 2], [3, 6, 7]])
    npmi, coverage = compute_npmi(top_word_ids, build_split(documents))
    assert np.isfinite([npmi, compute_c_v(top_word_ids, build_split(documents))]).all()
    assert 0 <= coverage <= 0.5


def test_npmi_and_c_v_match_gensim():
    rng = np.random.default_rng(0)
    word_distributions = rng.dirichlet(np.full(60, 0.2), 4)
    documents = [
        rng.choice(60, rng.integers(3, 40), p=word_distributions[index % 4]) for index in range(200)
    ]
    top_word_ids = np.argsort(-word_distributions)[:, :20]
    texts = [[str(word_id) for word_id in document] for document in documents]

    def compute_gensim_coherence(measure, word_count):
        return CoherenceModel(
            topics=top_word_ids[:, :word_count].astype(str).tolist(),
            texts=texts,
            dictionary=Dictionary(texts),
            coherence=measure,
            window_size=110,
            topn=word_count,
            processes=1,
        ).get_coherence()

    npmi, coverage = compute_npmi(top_word_ids, build_split(documents))
    gensim_npmis = [compute_gensim_coherence("c_npmi", count) for count in (5, 10, 15, 20)]
    assert npmi == pytest.approx(np.mean(gensim_npmis))
    c_v = compute_c_v(top_word_ids, build_split(documents))
    assert c_v == pytest.approx(compute_gensim_coherence("c_v", 10))
    pairs = [pair for word_ids in top_word_ids for pair in itertools.combinations(word_ids, 2)]
    cooccurs = [any(a in document and b in document for document in documents) for a, b in pairs]
    assert coverage == np.mean(cooccurs) < 1


def test_topic_diversity_uses_top_25_words():
    assert compute_topic_diversity(np.array([range(30), range(20, 50)])) == 45 / 50


def test_topic_entropy_averages_mixtures_within_documents():
    mixtures = np.array([[1.0, 0.0], [0.0, 1.0], [0.9, 0.1]])
    sentences = build_split([[4], [4, 4, 4], [4]])
    assert compute_topic_entropy(mixtures, sentences) == pytest.approx(stats.entropy([9, 1]) / 3)
    documents = Split(
        sentences.tokens, sentences.offsets, sentences.labels, document_offsets=np.array([0, 2, 3])
    )
    expected = (stats.entropy([1, 3]) + stats.entropy([9, 1])) / 2
    assert compute_topic_entropy(mixtures, documents) == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), max_size=30))
def test_topic_matching_is_optimal_one_to_one_assignment(pairs):
    pairs = pairs + [(topic_id, 0) for topic_id in range(4)]
    topic_ids, labels = np.array(pairs).T
    matches = match_topics(topic_ids, labels, label_count=3)
    assert sorted(matches.values()) == [0, 1, 2]
    max_agreement = max(
        sum(label_to_topic[label] == topic_id for topic_id, label in pairs)
        for label_to_topic in itertools.permutations(range(4), 3)
    )
    assert sum(matches.get(topic_id) == label for topic_id, label in pairs) == max_agreement


@pytest.mark.parametrize("noise_std", [0.5, 2.0])
def test_mutual_information_matches_gaussian_channel_formula(noise_std):
    rng = np.random.default_rng(0)
    means = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    samples = means + noise_std * rng.normal(size=len(means))
    actual = compute_mutual_information(stats.norm.logpdf(samples[:, None], means, noise_std))
    assert actual == pytest.approx(np.log(1 + noise_std**-2) / 2, abs=0.03)


def test_active_units_require_variance_above_threshold():
    assert count_active_units(np.array([[5.0, 0.11, 0.09], [5.0, -0.11, -0.09]])) == 1


def test_lda_elbo_is_tight_lower_bound_on_log_likelihood():
    word_counts = 1e6 * np.array([[0.7, 0.2, 0.1], [0.05, 0.15, 0.8]])
    word_distributions = word_counts / 1e6
    bags = np.array([[4.0, 1, 0], [2, 1, 3], [0, 0, 0]])

    def integrate_log_likelihood(bag):
        def compute_likelihood(proportion):
            return np.prod((np.array([proportion, 1 - proportion]) @ word_distributions) ** bag)

        # The weight function, divided by pi, is the density of the Dirichlet(1/2, 1/2) prior.
        integral, _ = integrate.quad(compute_likelihood, 0, 1, weight="alg", wvar=(-0.5, -0.5))
        return np.log(integral / np.pi)

    mixtures = infer_topics(word_counts, sparse.csr_array(bags))
    elbo = compute_lda_elbo(word_distributions, sparse.csr_array(bags), mixtures)
    gaps = np.array([integrate_log_likelihood(bag) for bag in bags]) - elbo
    assert gaps[2] == pytest.approx(0, abs=1e-9)
    assert ((gaps[:2] > 0) & (gaps[:2] < 0.6)).all()
