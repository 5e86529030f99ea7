"""Label classifiers on small corpora, and the metrics that are withheld if one is near chance."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from support import SMALL_OBJECTIVE, TINY, TINY_GAN, write_csv

from tavae_dist.data.corpus import NO_LABEL, Corpus
from tavae_dist.data.prepare.cache import prepare_corpus
from tavae_dist.evaluation.bilstm_model import BiLstmClassifierModel
from tavae_dist.evaluation.classifiers import BagOfWordsClassifier, LstmClassifier
from tavae_dist.evaluation.naive_bayes import compare_naive_bayes_with_chance
from tavae_dist.metrics.chance import compare_with_chance
from tavae_dist.runner.compose import compose_run
from tavae_dist.training.checkpoints import Checkpoint

CPU = torch.device("cpu")
WORDS_BY_LABEL = {
    "garden": ("plants picks waters prunes", "roses tulips beans herbs trees"),
    "harbor": ("moors rows sails steers", "boats barges yachts ferries rafts"),
    "kitchen": ("bakes tastes stirs fries", "soups pies stews cakes eggs"),
}
ROWS = [
    (f"{subject} {verb} the {noun}", label)
    for label, (verbs, nouns) in WORDS_BY_LABEL.items()
    for subject, verb, noun in itertools.product(("he", "she"), verbs.split(), nouns.split())
]


@pytest.fixture
def small_corpus(tmp_path):
    path = write_csv(tmp_path / "small.csv", [("text", "label"), *ROWS])
    config = compose_run({"data.path": str(path)}).data
    return Corpus.open_for_training(prepare_corpus(config, tmp_path / "corpora").directory)


@pytest.fixture(scope="module")
def random_label_settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("random_labels")
    labels = np.random.default_rng(0).permutation([label for _, label in ROWS])
    rows = [(text, label) for (text, _), label in zip(ROWS, labels, strict=True)]
    path = write_csv(directory / "random.csv", [("text", "label"), *rows])
    return [f"data.path={path}", f"data.cache={directory / 'corpora'}"]


@pytest.mark.parametrize(
    ("labels", "predictions", "expected"),
    [
        ([0, 1, 2] * 4, [0, 1, 2] * 4, True),
        ([0] * 95 + [1] * 5, [0] * 100, False),  # 95% accuracy from the majority label
        ([0] * 95 + [1] * 5, [0] * 80 + [1] * 20, True),  # less accurate, but informative
        ([0, 1], [0, 1], False),  # too few sentences
        ([0] * 50, [0] * 50, False),  # only one label
        ([0] * 1000 + [1] * 1000, [0] * 540 + [1] * 1000 + [0] * 460, False),  # significant, at 54%
        ([], [], False),
    ],
)
def test_chance_test_accounts_for_imbalance_and_size(labels, predictions, expected):
    comparison = compare_with_chance(np.array(labels, int), np.array(predictions, int))
    assert comparison.is_above_chance == expected


def test_random_predictions_rarely_pass_chance_test():
    rng = np.random.default_rng(0)
    label_pairs = rng.choice(3, (200, 2, 40), p=[0.6, 0.25, 0.15])
    comparisons = [compare_with_chance(*pair) for pair in label_pairs]
    assert sum(comparison.is_above_chance for comparison in comparisons) <= 6
    assert comparisons[0].balanced_accuracy == pytest.approx(
        balanced_accuracy_score(*label_pairs[0])
    )


def test_lstm_learns_small_corpus_and_good_cache_of_first_release_is_reused(small_corpus):
    classifier = LstmClassifier(small_corpus, CPU)
    assert classifier.compute_accuracy(small_corpus.splits["test"]) > 0.9
    assert classifier.chance_comparison.is_above_chance
    assert classifier.description.endswith("for 120 steps")

    path = small_corpus.directory / "judge-lstm.safetensors"
    Checkpoint(Checkpoint.load(path).tensors, {}).save(path)
    assert "steps" not in LstmClassifier(small_corpus, CPU).description
    assert list(small_corpus.directory.glob("judge-lstm*")) == [path]


def test_undertrained_cache_of_first_release_is_replaced(small_corpus):
    model = BiLstmClassifierModel(len(small_corpus.vocabulary), len(small_corpus.labels))
    path = small_corpus.directory / "judge-lstm.safetensors"
    Checkpoint.from_tensors(model.state_dict(), {}).save(path)
    assert LstmClassifier(small_corpus, CPU).compute_accuracy(small_corpus.splits["test"]) > 0.9


def test_only_naive_bayes_is_verified_without_held_out_labels(small_corpus):
    splits = dict(small_corpus.splits)
    for name in ("valid", "test"):
        splits[name] = dataclasses.replace(
            splits[name], labels=np.full(len(splits[name]), NO_LABEL)
        )
    corpus = dataclasses.replace(small_corpus, splits=splits)
    assert compare_naive_bayes_with_chance(corpus).is_above_chance
    comparison = BagOfWordsClassifier(corpus).chance_comparison
    assert not comparison.is_above_chance
    assert "no held-out sentence has a label" in str(comparison)


@pytest.mark.parametrize(
    ("settings", "withheld_names"),
    [
        (TINY, ["label_accuracy", "steering", "transfer_accuracy"]),
        (TINY_GAN, ["label_accuracy", "label_accuracy_bow", "steering"]),
    ],
    ids=["tavae", "ctermgan"],
)
def test_metrics_of_near_chance_classifiers_are_withheld(
    settings, withheld_names, tavae, random_label_settings
):
    result = tavae("train", *random_label_settings, *settings)
    for metrics in (result["metrics"], result["protocols"], *result["curve"]):
        assert not metrics.keys() & set(withheld_names)
    assert {"real_steering", "real_label_accuracy"} <= result["metrics"].keys()
    assert all(topic["label"] is None for topic in result["topics"])
    assert "label_accuracy_bow" not in Path(result["run_dir"], "metrics.jsonl").read_text()
    (warning,) = (text for text in result["warnings"] if "near chance" in text)
    assert warning.startswith(f"Withheld {', '.join(withheld_names)}, because")
    assert "on 24 sentences, chance 0.33" in warning
    assert any("12 in the test split and 12 in the validation" in x for x in result["warnings"])


def test_objective_rejects_near_chance_classifier(tavae, random_label_settings):
    message = tavae.run_expecting_error(
        "train", *random_label_settings, *TINY_GAN, "objective.rungs=0.5,1", SMALL_OBJECTIVE
    )
    assert "naive Bayes is near chance" in message
    assert "objective.judge=topics" in message
    assert not list(Path().glob("runs/ctermgan-*"))  # refused before training
