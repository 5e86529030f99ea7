"""Steering metrics, classifiers and the latent probe, on inputs whose correct score is known."""

from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from tavae_dist.data.bags import count_words
from tavae_dist.data.corpus import NO_LABEL, Corpus, Split
from tavae_dist.data.prepare.cache import prepare_corpus
from tavae_dist.evaluation.classifiers import BagOfWordsClassifier, LstmClassifier
from tavae_dist.evaluation.probe import compute_probe_accuracies, evaluate_latent_classification
from tavae_dist.evaluation.sample_evaluator import SampleEvaluator
from tavae_dist.evaluation.steering import SteeringEvaluator
from tavae_dist.generation.text_generator import TextGenerator, encode_one_hot
from tavae_dist.runner.compose import compose_run
from tavae_dist.topics.conditions import Conditions


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    config = compose_run({"data": "cr"}).data
    corpus = Corpus.open(prepare_corpus(config, tmp_path_factory.mktemp("corpora")).directory)
    # Cache the Bi-LSTM's final weights. Selection on this small validation split can choose an
    # early step, so the accuracy on training sentences would be 0.85 or 0.95, depending on noise.
    with mock.patch("tavae_dist.evaluation.classifiers._VALIDATION_COUNT", 1):
        LstmClassifier(corpus, torch.device("cpu"))
    return corpus


class TrainingSentenceGenerator(TextGenerator):
    """A fake model that returns random training sentences.

    For topic k they have the label `topic_labels[k]`, or any label if that is None.
    """

    def __init__(self, corpus, topic_labels):
        self.vocabulary = corpus.vocabulary
        self.train = corpus.splits["train"]
        self.topic_labels = topic_labels
        self.topic_count = len(topic_labels)
        self.topic_names = []

    def get_top_word_ids(self, word_count):
        return np.full((self.topic_count, word_count), 9)

    def infer_mixtures(self, split):
        topic_ids = [
            self.topic_labels.index(label) if label in self.topic_labels else 0
            for label in split.labels
        ]
        return encode_one_hot(np.array(topic_ids), self.topic_count)

    def generate_from_mixtures(self, mixtures, seed, sampling_config):
        rng = np.random.default_rng(seed)
        indices_by_topic = [
            np.flatnonzero((self.train.labels == label) | (label is None))
            for label in self.topic_labels
        ]
        indices = [rng.choice(indices_by_topic[topic_id]) for topic_id in mixtures.argmax(1)]
        sentences = self.train.take(np.array(indices))
        return Split(sentences.tokens, sentences.offsets, np.full(len(sentences), NO_LABEL))

    def generate_from_prior(self, sample_count, seed, sampling_config):
        raise NotImplementedError


def evaluate_steering(corpus, topic_labels):
    lda = Conditions("topics", np.ones((2, 2)), np.eye(2), np.ones(2) / 2)
    text_generator = TrainingSentenceGenerator(corpus, topic_labels)
    sample_evaluator = SampleEvaluator(text_generator, corpus, lda, "test", 1000)
    return SteeringEvaluator(sample_evaluator, torch.device("cpu"))()


def test_steering_matches_topics_with_labels_in_any_order(corpus):
    result = evaluate_steering(corpus, [1, None, 0])
    assert [topic["label"] for topic in result.details["topics"]] == ["positive", None, "negative"]
    assert result.metrics["steering"] > 0.9
    assert result.metrics["label_accuracy"] > 0.85
    assert result.metrics["topic_copied"] == 1
    assert "over the 2 topics matched" in result.protocols["steering"]


def test_many_topics_without_effect_score_at_chance_level(corpus):
    """If matching used the scored samples, the best 2 of 200 topics would score 0.63 by chance."""
    metrics = evaluate_steering(corpus, [None] * 200).metrics
    assert metrics["steering"] == pytest.approx(0.5, abs=0.07)
    assert metrics["topic_recovery"] == pytest.approx(1 / 200, abs=0.002)


def test_topic_recovery_uses_inferred_topics_instead_of_corpus_labels(corpus):
    assert evaluate_steering(corpus, [1, 0]).metrics["topic_recovery"] > 0.85


def test_stored_bag_of_words_classifier_matches_scikit_learn(corpus):
    train, test = corpus.splits["train"], corpus.splits["test"]
    vocabulary_size = len(corpus.vocabulary)
    model = LogisticRegression(class_weight="balanced")
    model.fit(count_words(train, vocabulary_size), train.labels)
    expected = model.predict(count_words(test, vocabulary_size))
    assert (BagOfWordsClassifier(corpus)(test) == expected).all()


def test_probe_approaches_bayes_accuracy():
    """The label is the XOR of two signs, flipped for 20% of the examples."""
    rng = np.random.default_rng(0)

    def generate_examples(example_count):
        features = rng.normal(size=(example_count, 3)) * [1e-3, 50, 1]
        is_flipped = rng.random(example_count) < 0.2
        return features, ((features[:, 0] * features[:, 1] > 0) ^ is_flipped).astype(int)

    accuracies = compute_probe_accuracies(
        generate_examples(5000), generate_examples(1000), generate_examples(5000)
    )
    assert len(set(accuracies)) > 1
    assert 0.76 < accuracies.mean() < 0.81


def test_constant_latents_score_majority_label_accuracy(corpus):
    def compute_features(split):
        return {"one_hot": encode_one_hot(split.labels, 2), "constant": np.zeros((len(split), 2))}

    metrics = evaluate_latent_classification(corpus, compute_features).metrics
    assert metrics["one_hot"] == 1
    assert metrics["constant"] == pytest.approx(metrics["latent_accuracy_majority"])
