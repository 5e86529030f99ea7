"""LDA fitting and inference, bag-of-words counts, and the cache of LDA models."""

import logging

import numpy as np
from gensim.models import LdaModel
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from tavae_dist.data.bags import count_words
from tavae_dist.data.corpus import Corpus, Split
from tavae_dist.data.prepare.cache import prepare_corpus
from tavae_dist.runner.compose import compose_run
from tavae_dist.topics.conditions import get_or_fit_topic_conditions
from tavae_dist.topics.lda import fit_lda, infer_topics


def generate_synthetic_bags(topic_count=3, words_per_topic=10, sentence_count=300):
    """Return bags of 8 words, each from one of several disjoint topics, and the topic indices."""
    rng = np.random.default_rng(0)
    topics = np.arange(sentence_count) % topic_count
    word_probabilities = np.full(words_per_topic, 1 / words_per_topic)
    bags = np.zeros((sentence_count, topic_count, words_per_topic))
    bags[np.arange(sentence_count), topics] = rng.multinomial(8, word_probabilities, sentence_count)
    return sparse.csr_array(bags.reshape(sentence_count, -1)), topics


def test_lda_recovers_synthetic_topics():
    bags, true_topics = generate_synthetic_bags()
    predicted_topics = infer_topics(fit_lda(bags, 3), bags).argmax(1)
    topic_pairs = set(zip(true_topics, predicted_topics, strict=True))
    assert len(set(predicted_topics)) == len(topic_pairs) == 3


def test_lda_subsamples_large_sorted_corpus_uniformly(monkeypatch):
    bags, topics = generate_synthetic_bags(sentence_count=3000)
    monkeypatch.setattr("tavae_dist.topics.lda._MAX_PROCESSED_DOCUMENT_COUNT", 600)
    word_counts = fit_lda(bags[np.argsort(topics)], 3).sum(0) - 1  # the prior adds 1 to each word
    np.testing.assert_allclose(word_counts.reshape(3, -1).sum(1), 8 * 200, rtol=0.2)


@given(st.lists(st.lists(st.integers(0, 5)), min_size=1), st.lists(st.integers(0, 5), unique=True))
def test_count_words_counts_only_selected_word_ids(sentences, word_ids):
    split = Split.from_sentences([np.array(sentence, int) for sentence in sentences])
    bags = count_words(split, 6, np.array(word_ids, int))
    expected = [[sentence.count(word_id) for word_id in word_ids] for sentence in sentences]
    assert bags.toarray().tolist() == expected
    assert bags.has_canonical_format


def test_topic_inference_matches_gensim():
    rng = np.random.default_rng(1)
    bags = np.vstack([rng.poisson(0.5, (40, 30)), np.zeros((1, 30))])
    model = LdaModel(
        num_topics=3,
        id2word={word_id: str(word_id) for word_id in range(30)},
        iterations=500,
        gamma_threshold=1e-9,
        random_state=0,
        dtype=np.float64,
    )
    model.state.sstats = 50 * np.kron(np.eye(3), np.ones(10)) + rng.gamma(1, size=(3, 30))
    model.sync_state()
    documents = [[(word_id, count) for word_id, count in enumerate(bag) if count] for bag in bags]
    gamma, _ = model.inference(documents)
    actual = infer_topics(model.state.get_lambda(), sparse.csr_array(bags))
    np.testing.assert_allclose(actual, gamma / gamma.sum(1, keepdims=True), atol=1e-4)


def test_lda_is_fitted_once_per_corpus(requests_csv, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tavae_dist")
    directory = prepare_corpus(compose_run({"data.path": requests_csv}).data, tmp_path).directory
    first, second = (get_or_fit_topic_conditions(Corpus.open(directory), 4) for _ in range(2))
    assert caplog.text.count("Fitting LDA") == 1
    np.testing.assert_array_equal(first.word_counts, second.word_counts)
