"""Guides from clusters, labels, seed words and a pretrained encoder."""

import dataclasses

import numpy as np
import pytest

from tavae_dist.data.prepare.build import build_corpus
from tavae_dist.errors import InputError
from tavae_dist.runner.compose import compose_run
from tavae_dist.storage.language_models import LanguageModelStore
from tavae_dist.topics.clustering import (
    compute_cooccurrence_embeddings,
    fit_cluster_centers,
    normalize_rows,
)
from tavae_dist.topics.guide import fit_guide

WORDS_BY_TOPIC = {
    "food": "bread cheese soup rice apple pasta salad butter",
    "money": "bank loan cash credit debt wage coin tax",
    "sport": "goal ball team coach match league tennis golf",
}
TRUE_TOPICS = np.arange(300) % 3


@pytest.fixture(scope="module")
def corpus():
    """300 sentences with the words of one topic each. 20 of food and 20 of money are labeled."""
    rng = np.random.default_rng(0)
    topic_names = list(WORDS_BY_TOPIC)
    documents = []
    for index, topic in enumerate(TRUE_TOPICS):
        name = topic_names[topic]
        text = " ".join(rng.choice(WORDS_BY_TOPIC[name].split(), 4))
        documents.append(([text], name if index < 60 and topic < 2 else None, "train"))
    documents += [(["bread"], None, split) for split in ("valid", "test")]
    return build_corpus(documents, compose_run({"data.pretokenized": True}).data)


def fit_test_guide(corpus, store=None, **model_settings):
    config = compose_run({f"model.{key}": value for key, value in model_settings.items()})
    return fit_guide(config.model.guide_settings, corpus, config.data, 0, store)


def matches_true_topics(weights):
    """Return whether the argmax of `weights` equals TRUE_TOPICS up to a renumbering."""
    predicted_topics = weights.argmax(1)
    topic_pairs = set(zip(TRUE_TOPICS, predicted_topics, strict=True))
    return len(set(predicted_topics)) == len(topic_pairs) == 3


def test_cluster_guide_recovers_topics_and_ignores_labels(corpus):
    guide = fit_test_guide(corpus, topics=3)
    assert matches_true_topics(guide.weights)
    assert (guide.names, guide.warnings) == ([], [])
    train = dataclasses.replace(corpus.splits["train"], labels=np.zeros(300, int))
    relabeled_corpus = dataclasses.replace(corpus, splits={"train": train}, labels=["x"])
    assert (fit_test_guide(relabeled_corpus, topics=3).weights == guide.weights).all()


def test_cooccurrence_embeddings_match_dense_svd_of_positive_pmi(corpus):
    train, vocabulary = corpus.splits["train"], corpus.vocabulary
    has_word = np.array(
        [np.isin(vocabulary.topic_word_ids, train.get_sentence(index)) for index in range(300)],
        float,
    )
    counts = (has_word.T @ has_word) * (1 - np.eye(has_word.shape[1]))
    context_probabilities = counts.sum(0) ** 0.75 / (counts.sum(0) ** 0.75).sum()
    positive_pmi = np.log((counts / counts.sum(1)[:, None] / context_probabilities).clip(1))
    singular_vectors, singular_values, _ = np.linalg.svd(positive_pmi)
    word_vectors = normalize_rows(singular_vectors[:, :5] * singular_values[:5] ** 0.5)
    expected = normalize_rows(has_word @ word_vectors)
    actual = compute_cooccurrence_embeddings(train, vocabulary, 5)
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-2)


def test_kmeans_converges_to_cluster_means_and_keeps_fixed_centers():
    points = normalize_rows(np.random.default_rng(0).normal(size=(60, 3)))
    centers = fit_cluster_centers(points, np.eye(3)[:1], 4, 0)
    assignments = (points @ centers.T).argmax(1)
    sums = np.array([points[assignments == cluster].sum(0) for cluster in (1, 2, 3)])
    np.testing.assert_allclose(centers, [[1, 0, 0], *normalize_rows(sums)], atol=1e-5)


def test_label_guide_names_topics_and_gives_unlabeled_sentences_zero_weight(corpus):
    guide = fit_test_guide(corpus, guide="labels")
    assert guide.names == ["food", "money"]
    assert guide.weights.sum(0).tolist() == [20, 20]


def test_label_guide_clusters_unlabeled_sentences_into_extra_topics(corpus):
    guide = fit_test_guide(corpus, guide="labels", topics=3)
    assert (guide.weights.argmax(1) == TRUE_TOPICS).all()


def test_guide_warns_about_topics_without_sentences(corpus):
    train = corpus.splits["train"].filter_labeled()
    labeled_corpus = dataclasses.replace(corpus, splits={"train": train})
    guide = fit_test_guide(labeled_corpus, guide="labels", topics=4)
    assert "no sentence for 2 topics" in guide.warnings[0]


def test_seed_word_guide_assigns_sentences_without_seed_words(corpus):
    seed_words = "Sport: goal, ball; food: soup;"
    guide = fit_test_guide(corpus, guide="words", seed_words=seed_words, topics=3)
    assert guide.names == ["sport", "food"]
    assert (guide.weights.argmax(1) == (TRUE_TOPICS + 1) % 3).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"guide": "words"}, "model.guide=words and model.seed_words"),
        ({"seed_words": "a: goal"}, "model.guide=words and model.seed_words"),
        ({"guide": "words", "seed_words": "goal ball"}, "'goal ball' needs a unique name"),
        ({"guide": "words", "seed_words": "a: goal; a: soup"}, "'a: soup' needs a unique name"),
        ({"guide": "words", "seed_words": "a: goal zebra"}, "lacks zebra"),
        ({"guide": "words", "seed_words": "a: goal; b: goal"}, "no sentence has more"),
        (
            {"guide": "words", "seed_words": "a: goal; b: tax; c: soup", "topics": 2},
            r"Use model\.topics=auto",
        ),
        ({"topics": 5000}, "limit is 1000"),
    ],
)
def test_invalid_guide_settings_are_rejected(settings, message, corpus):
    with pytest.raises(InputError, match=message):
        fit_test_guide(corpus, **settings)


def test_label_guide_without_labels_is_rejected_before_submission(tavae):
    arguments = "submit", "study=tavae_all", "cluster=local", "data=coco", "model.guide=labels"
    assert "two or more labels" in tavae.run_expecting_error(*arguments)
    assert tavae("status")["runs"] == []


@pytest.mark.download
def test_encoder_guide_recovers_topics(corpus, tmp_path):
    stored_corpus = dataclasses.replace(corpus, directory=tmp_path)
    store = LanguageModelStore(tmp_path)
    guide = fit_test_guide(stored_corpus, store, guide="encoder", topics=3)
    assert matches_true_topics(guide.weights)
    (model_directory,) = (path.parent for path in store.path.glob("*/modules.json"))
    assert (model_directory / "1_Pooling" / "config.json").is_file()
    assert {path.suffix for path in model_directory.rglob("*.*")} == {".json", ".safetensors"}
