"""Runs whose loss is finite, but worse than that of a uniform guess."""

import pytest
from support import SMALL_OBJECTIVE, TINY, TINY_GAN

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.data.corpus import Corpus
from tavae_dist.data.prepare.cache import prepare_corpus
from tavae_dist.evaluation.divergence import DivergenceDetector
from tavae_dist.evaluation.result import EvaluationResult
from tavae_dist.evaluation.result_warnings import collect_result_warnings
from tavae_dist.models.tavae.task import TavaeTask
from tavae_dist.runner.compose import compose_run
from tavae_dist.runner.define import define_run
from tavae_dist.sweep.trainable import train_to_rung

DIVERGING_SETTINGS = {
    "tavae": [*TINY, "train.learning_rate=1", "model.lambda_d=0", "model.topics=0"],
    "language_model": [*TINY, "model.latent_size=0", "model.topics=0", "train.learning_rate=3"],
    "ctermgan": [*TINY_GAN, "train.learning_rate=3", "model.rounds=2", "model.semantic_epochs=0"],
}


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("corpora")


@pytest.fixture(scope="module")
def data_settings(requests_csv, cache_directory):
    return [f"data.path={requests_csv}", f"data.cache={cache_directory}", "data.max_length=10"]


@pytest.fixture(scope="module")
def corpus(data_settings, cache_directory):
    config = compose_run(parse_overrides(data_settings)).data
    return Corpus.open_for_training(prepare_corpus(config, cache_directory).directory)


@pytest.mark.parametrize(
    ("valid_ratio", "train_ratio", "expected"),
    [(1.1, 1.1, False), (3, 0.5, True), (1e16, 1e16, True), (30, 0.01, False)],
    ids=["untrained", "diverged", "far_diverged", "overfitted"],
)
def test_divergence_is_relative_to_vocabulary_size(valid_ratio, train_ratio, expected, corpus):
    vocabulary_size = len(corpus.vocabulary)
    detector = DivergenceDetector(
        corpus, "ppl", lambda split: train_ratio * vocabulary_size, vocabulary_size
    )
    assert bool(detector.describe_divergence(valid_ratio * vocabulary_size)) == expected


def test_ppl_above_uniform_is_the_only_warning_on_adequate_splits(corpus):
    def collect_warnings(ppl):
        return collect_result_warnings(EvaluationResult({"ppl": ppl, "valid_ppl": ppl}), corpus)

    assert collect_warnings(len(corpus.vocabulary) - 1) == []
    (warning,) = collect_warnings(4.6e18)
    assert f"ppl is 4.6e+18, worse than a uniform guess ({len(corpus.vocabulary)})" in warning


@pytest.mark.parametrize("name", DIVERGING_SETTINGS)
def test_finite_divergence_fails_run(name, tavae, data_settings, corpus):
    message = tavae.run_expecting_error("train", *data_settings, *DIVERGING_SETTINGS[name])
    error = message.splitlines()[-1]
    assert "Training diverged: ppl" in error
    assert f"scores {len(corpus.vocabulary)}. Lower train.learning_rate." in error
    (run,) = tavae("status")["runs"]
    assert run["status"] == "failed"


@pytest.mark.parametrize("name", ["tavae", "ctermgan"])
def test_sweep_records_finite_divergence_at_rung(name, data_settings, tmp_path):
    settings = [*data_settings, *DIVERGING_SETTINGS[name], SMALL_OBJECTIVE, f"output={tmp_path}"]
    run = define_run(parse_overrides([*settings, "objective.rungs=0.6,1"]))
    run.save()
    outcome = train_to_rung(run.directory, 0, tmp_path / "stop")
    assert outcome["fault"] == "diverged"
    assert "uniform guess" in outcome["error"]


def test_divergence_after_selected_weights_is_one_warning(tavae, data_settings):
    result = tavae("train", *data_settings, *TINY_GAN, "model.generator_learning_rate=1")
    assert result["best_step"] <= 6
    (warning,) = (text for text in result["warnings"] if "diverged" in text)
    assert warning.startswith("Step 15 (and 1 more): Training diverged")
    assert warning.endswith("Lower model.generator_learning_rate.")


def test_run_without_kl_weight_is_result_despite_huge_ppl(tavae, data_settings, corpus):
    settings = ["model.lambda_s=0", "model.topics=0", "model.keep_last=true"]
    settings += ["model.latent_size=256", "train.learning_rate=0.03", "train.max_steps=30"]
    result = tavae("train", *data_settings, *TINY, *settings)
    metrics = result["metrics"]
    assert metrics["ppl_reconstruction"] < len(corpus.vocabulary) < metrics["ppl"] / 10
    assert "expected if model.lambda_s" in result["warnings"][0]


def test_huge_ppl_is_divergence_only_with_full_kl_weight(tavae, data_settings, monkeypatch):
    compute_perplexities = TavaeTask.compute_perplexities
    monkeypatch.setattr(
        TavaeTask,
        "compute_perplexities",
        lambda *args, **kwargs: compute_perplexities(*args, **kwargs) | {"ppl": 1.4e17},
    )
    command = ("train", *data_settings, *TINY, "train.max_steps=2", "model.lambda_t=1")
    assert "diverged: with the KL terms, ppl is 1.4e+17" in tavae.run_expecting_error(*command)
    assert tavae(*command, "model.lambda_s=0")["metrics"]["ppl"] == 1.4e17
