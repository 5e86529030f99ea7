"""TA-VAE's training plan, validation and evaluation."""

import math

import pytest
import torch
from support import compute_losses

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.evaluation.likelihood import resolve_sample_count
from tavae_dist.evaluation.result import EvaluationResult
from tavae_dist.models.tavae.evaluation import collect_quality_warnings
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.runner.define import define_run
from tavae_dist.runner.train import build_task
from tavae_dist.training.schedules import compute_cyclical_weight


@pytest.fixture
def build_tiny_task(tiny_settings, tmp_path):
    def build_with_overrides(*overrides):
        run = define_run(parse_overrides([*tiny_settings, f"output={tmp_path}", *overrides]))
        return build_task(run, DistributedContext(torch.device("cpu")))

    return build_with_overrides


def ignore_progress(description, fraction):
    pass


def get_update(task):
    (phase,) = task.build_plan().phases
    (update,) = phase.updates
    return update


def test_kl_weight_rises_in_each_cycle():
    expected_cycle = [0, 0.25, 0.5, 0.75, 1, 1, 1, 1]
    assert [compute_cyclical_weight(step, 16, 2, 0.5) for step in range(16)] == 2 * expected_cycle
    assert compute_cyclical_weight(0, 16, 0, 0.5) == 1


def test_loss_uses_the_scheduled_kl_weight(build_tiny_task):
    task = build_tiny_task("model.kl_cycles=2", "model.lambda_d=0", "model.lambda_info=0")
    update = get_update(task)
    for step, kl_weight in [(0, 0), (1, 1 / 3), (5, 1), (6, 0)]:
        terms = {name: x.item() for name, x in compute_losses(update, step).items()}
        expected = terms["nll"] + terms["bow"] + kl_weight * (terms["kl_s"] + 3 * terms["kl_t"])
        assert terms["loss"] == pytest.approx(expected, rel=1e-5)


def test_perplexity_of_uniform_decoder_equals_vocabulary_size(build_tiny_task):
    task = build_tiny_task()
    for parameter in task.model.eval().decoder.output.parameters():
        parameter.data.zero_()
    evaluation = task.evaluate(ignore_progress)
    assert evaluation.metrics["ppl_reconstruction"] == pytest.approx(len(task.corpus.vocabulary))
    assert "2 samples a sentence; test split" in evaluation.protocols["ppl"]


def test_validation_calibrates_batch_norm_for_the_current_weights(build_tiny_task):
    task = build_tiny_task("model.posterior_uses_z_s=false")
    topic_model = task.model.topics
    topic_model.posterior.layers[2].bias.data += 5
    task.model.eval()
    with torch.no_grad():
        task.build_plan().phases[0].validate()

    split, device = task.corpus.splits["train"], task.dist_context.device
    batch = TokenBatch.from_padded_array(split.to_padded_array(range(len(split))), device)
    bag_of_words = topic_model.compute_bag_of_words(batch)
    z_s = torch.zeros(len(batch), 0)
    rng = BatchRng(len(batch), [0], device)
    eval_alpha = topic_model.posterior(bag_of_words, z_s, rng).alpha
    train_alpha = topic_model.train().posterior(bag_of_words, z_s, rng).alpha
    torch.testing.assert_close(eval_alpha, train_alpha, atol=0, rtol=1e-3)

    # A forward pass in training mode does not update the statistics.
    topic_model.posterior(2 * bag_of_words, z_s, rng)
    assert torch.equal(topic_model.eval().posterior(bag_of_words, z_s, rng).alpha, eval_alpha)


def test_max_tokens_and_max_sentences_limit_training_and_evaluation(build_tiny_task):
    task = build_tiny_task("train.max_tokens=500", "eval.max_sentences=7")
    tokens_per_step = 11 * (task.corpus.splits["train"].lengths.mean() + 1)
    assert task.build_plan().step_count == math.ceil(500 / tokens_per_step) < 12
    task.model.eval()
    evaluation = task.evaluate(ignore_progress)
    assert "a random 7 of its 50 sentences" in evaluation.protocols["ppl"]
    assert any("too few" in warning for warning in evaluation.details["warnings"])


@pytest.mark.parametrize("tied_embeddings", ["false", "true"])
def test_glove_vectors_initialize_the_embedding(tied_embeddings, build_tiny_task, tmp_path):
    (tmp_path / "glove.txt").write_text("my 1 2 3\n")
    task = build_tiny_task(
        f"data.glove={tmp_path / 'glove.txt'}",
        "model.embedding_size=3",
        f"model.tied_embeddings={tied_embeddings}",
    )
    assert task.model.embedding.weight[task.corpus.vocabulary.ids["my"]].tolist() == [1, 2, 3]
    assert task.model.embedding.weight.std().item() == pytest.approx((2 / 3) ** 0.5, rel=0.1)


@pytest.mark.parametrize(
    ("metrics", "second_topic_words", "expected_message"),
    [
        ({}, "abxy", None),
        ({"kl_s": 0.1}, "abxy", "z_s has collapsed"),
        ({"mi_s": 0.1}, "abxy", "z_s has collapsed"),
        ({"kl_t": 0.1}, "abxy", None),
        ({"kl_t": 0.1, "topic_recovery": 0.55}, "abxy", "z_t has collapsed"),
        ({"topic_recovery": 0.55}, "abxy", "Topic steering is weak"),
        ({}, "abcx", "top words in common: 0 and 1"),
    ],
)
def test_quality_warnings_report_each_defect(metrics, second_topic_words, expected_message):
    topics = [{"id": 0, "words": list("abcd")}, {"id": 1, "words": list(second_topic_words)}]
    passing_metrics = {"kl_s": 2, "mi_s": 2, "kl_t": 2, "topic_recovery": 0.9}
    evaluation = EvaluationResult(passing_metrics | metrics, {}, {"topics": topics})
    warnings = collect_quality_warnings(evaluation, training_sentence_count=5000)
    if expected_message is None:
        assert warnings == []
    else:
        (warning,) = warnings
        assert expected_message in warning


def test_micro_batch_losses_sum_to_the_batch_loss(build_tiny_task):
    """A language model has no batch statistics and, without dropout, no noise."""
    overrides = ["model.latent_size=0", "model.topics=0", "model.dropout=0"]
    single_update = get_update(build_tiny_task(*overrides, "train.accumulation=1"))
    accumulated_update = get_update(build_tiny_task(*overrides, "train.accumulation=3"))
    step = 2
    losses = [compute_losses(accumulated_update, step, index)["loss"].item() for index in range(3)]
    expected = compute_losses(single_update, step)["loss"].item()
    assert sum(losses) == pytest.approx(expected, rel=1e-6)


def test_logit_limit_applies_only_to_automatic_sample_count(build_tiny_task, monkeypatch):
    automatic_task = build_tiny_task("eval.samples=auto")
    explicit_task = build_tiny_task("eval.samples=9")
    corpus = explicit_task.corpus
    split = corpus.splits["test"]
    logits_per_pass = (split.lengths + 1).sum() * len(corpus.vocabulary)
    for pass_count, expected in [(0.5, 2), (7.5, 7), (900, 50)]:
        max_logit_count = pass_count * logits_per_pass
        monkeypatch.setattr("tavae_dist.evaluation.likelihood._AUTO_LOGIT_BUDGET", max_logit_count)
        assert resolve_sample_count(split, corpus, automatic_task.config) == expected
        assert resolve_sample_count(split, corpus, explicit_task.config) == 9


def test_validation_logits_limits_the_validation_split(build_tiny_task, monkeypatch):
    split_sizes = []

    def record_split_size(split, sample_count):
        split_sizes.append(len(split))
        return {"ppl": math.inf}

    for max_logit_count in ("null", 10**9, 200_000):
        task = build_tiny_task(f"train.validation_logits={max_logit_count}")
        monkeypatch.setattr(task, "compute_perplexities", record_split_size)
        task.model.eval()
        task.build_plan().phases[0].validate()
    full_size = len(task.corpus.splits["valid"])
    assert full_size == split_sizes[0] == split_sizes[1] > split_sizes[2] >= 2
