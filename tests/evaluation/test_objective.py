"""The sweep objective: a degenerate model can score well on one metric, but not on the product."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score
from support import compute_losses, read_clinc_rows, write_csv

from tavae_dist.data.corpus import Split
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.generation.text_generator import encode_one_hot
from tavae_dist.metrics.bleu import compute_bleu
from tavae_dist.metrics.control import compute_kappa
from tavae_dist.models.tavae.task import TavaeTask
from tavae_dist.runner.define import define_run
from tavae_dist.runner.train import build_task

SMALL_MODEL_SETTINGS = {
    "model.embedding_size": 48,
    "model.hidden_size": 48,
    "model.topic_hidden_size": 48,
    "model.encoder_size": 24,
    "model.topics": 3,
    "model.lambda_d": 0,
    "model.lambda_info": 0,
    "train.max_steps": 260,
    "train.epochs": 99,
    "train.batch_size": 32,
    "train.learning_rate": 0.015,
    "data.max_length": 10,
    "data.min_count": 5,
    "objective.sentences": 200,
    "device": "cpu",
}


class TrainedModel(NamedTuple):
    task: TavaeTask
    metrics: dict[str, float]  # the validation metrics, the objective and its factors


@pytest.fixture(scope="module")
def train_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("objective")
    rows = [row for row in read_clinc_rows(every=2) if row[1] in ("banking", "travel", "home")]
    corpus_path = write_csv(directory / "requests.csv", [("text", "label"), *rows])

    def train_model(**model_settings):
        overrides = {f"model.{key}": value for key, value in model_settings.items()}
        settings = SMALL_MODEL_SETTINGS | overrides
        run = define_run({"data.path": corpus_path, "output": directory, **settings})
        task = build_task(run, DistributedContext(torch.device("cpu")))
        plan = task.build_plan()
        (phase,) = plan.phases
        (group,) = plan.optimizer_groups.values()
        for step in range(phase.step_count):
            group.optimizer.zero_grad()
            compute_losses(phase.updates[0], step)["loss"].backward()
            group.optimizer.param_groups[0]["lr"] = group.get_learning_rate(step)
            group.optimizer.step()
        plan.model.eval()
        with torch.no_grad():
            return TrainedModel(task, phase.validate().metrics | task.evaluate_objective().metrics)

    return train_model


@pytest.fixture(scope="module")
def baseline(train_model):
    return train_model()


def test_objective_penalizes_autoencoder_without_kl_term(baseline, train_model):
    metrics = train_model(lambda_s=0).metrics
    assert metrics["ppl_reconstruction"] < baseline.metrics["ppl_reconstruction"]
    assert metrics["objective"] < 0.7 * baseline.metrics["objective"]


def test_objective_penalizes_posterior_collapse(baseline, train_model):
    metrics = train_model(free_nats=0, guide="none", lambda_bow=0, lambda_s=10, lambda_t=10).metrics
    # The perplexity alone does not detect the collapse: it equals the baseline's within noise.
    assert metrics["objective_ppl"] < 1.05 * baseline.metrics["objective_ppl"]
    assert metrics["objective_latent"] < 0.5
    assert metrics["objective_control"] < baseline.metrics["objective_control"] / 2
    assert metrics["objective"] < 0.5 * baseline.metrics["objective"]


@pytest.mark.parametrize("exponents", [{}, {"likelihood": 0, "bleu": 1}])
def test_objective_penalizes_one_repeated_sentence(exponents, baseline, monkeypatch):
    task = baseline.task
    objective_config = task.config.objective.model_copy(update=exponents)
    config = task.config.model_copy(update={"objective": objective_config})
    monkeypatch.setattr(task, "config", config)
    with torch.no_grad():
        baseline_metrics = task.evaluate_objective().metrics
        train = task.corpus.splits["train"].resample(50)
        valid = task.corpus.splits["valid"].make_unknowns_distinct()
        bleu_scores = [compute_bleu(train.take(np.array([index])), valid)[4] for index in range(50)]
        best_sentence = train.get_sentence(int(np.argmax(bleu_scores)))
        monkeypatch.setattr(
            task.text_generator,
            "generate_from_mixtures",
            lambda mixtures, *_: Split.from_sentences([best_sentence] * len(mixtures)),
        )
        metrics = task.evaluate_objective().metrics
    assert metrics["objective_bleu"] > baseline_metrics["objective_bleu"]
    assert metrics["objective"] < 0.01 * baseline_metrics["objective"]


def test_objective_is_independent_of_test_split(baseline, monkeypatch):
    monkeypatch.delitem(baseline.task.corpus.splits, "test")
    with torch.no_grad():
        metrics = baseline.task.evaluate_objective().metrics
    assert metrics["objective"] == baseline.metrics["objective"]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1))
def test_kappa_matches_scikit_learn(label_pairs):
    true_labels, predicted_labels = np.array([(0, 1), *label_pairs]).T
    actual = compute_kappa(encode_one_hot(true_labels, 4), encode_one_hot(predicted_labels, 4))
    assert actual == pytest.approx(cohen_kappa_score(true_labels, predicted_labels), abs=1e-12)
