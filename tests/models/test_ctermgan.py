"""CTERM-GAN's losses and gradients, compared with the reference implementation."""

import pytest
import torch
import torch.nn.functional as F
from reference_ctermgan import (
    LABELS,
    TOPICS,
    build_small_ctermgan,
    compute_reference_features,
    compute_reference_log_probs,
    compute_reference_semantic_logit,
)
from reference_tavae import CPU, VOCABULARY, RecordingRng, build_small_batch
from support import compute_flat_gradient

from tavae_dist.benchmark.counting import count_operators
from tavae_dist.benchmark.fixed_length import FixedLengthCtermgan, FixedLengthGenerator
from tavae_dist.data.vocabulary import END
from tavae_dist.models.ctermgan.model import RealBatch
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.sampling import sample_token_ids

BATCH = build_small_batch()
ONE_HOT_SENTENCES = F.one_hot(BATCH.targets, len(VOCABULARY)).double().split(BATCH.host_lengths)
MIXTURES = {
    "topics": torch.tensor(TOPICS.example_mixtures),
    "labels": torch.eye(3).double()[[0, 1, 2, 0, 0, 1, 2, 0]],
}


def build_real_batch(conditions, has_condition=None, use_padded_layout=False):
    if has_condition is None:
        has_condition = torch.ones(8, dtype=torch.bool)
    rng = BatchRng(8, [0], CPU, use_padded_layout=use_padded_layout)
    return RealBatch(BATCH, rng, MIXTURES[conditions.kind], has_condition, len(BATCH.targets))


def assert_same_loss_and_gradient(actual, expected, module):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-7)
    expected_gradient = compute_flat_gradient(expected, module)
    assert expected_gradient.norm() > 1e-4
    actual_gradient = compute_flat_gradient(actual, module)
    torch.testing.assert_close(actual_gradient, expected_gradient, rtol=1e-4, atol=1e-6)


def compute_bce(logits, target):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target))


@pytest.mark.parametrize(
    ("conditions", "settings"),
    [
        (TOPICS, {}),
        (LABELS, {}),
        (TOPICS, {"heads": 2, "slots": 3}),
        (TOPICS, {"condition_layer": "affine"}),
        (TOPICS, {"condition": "none"}),
        (LABELS, {"core": "lstm"}),
    ],
    ids=lambda value: getattr(value, "kind", None) or str(value),
)
def test_likelihood_loss_matches_reference(conditions, settings):
    model = build_small_ctermgan(conditions, **settings)
    real_batch = build_real_batch(conditions)
    log_probs = compute_reference_log_probs(model.generator, BATCH, real_batch.mixtures)
    expected = F.nll_loss(log_probs, BATCH.targets)
    actual = model.compute_likelihood_loss(real_batch)["loss"]
    assert_same_loss_and_gradient(actual, expected, model.generator)


def compute_reference_real_pair_losses(discriminator, mixtures, rows=range(8)):
    """Return the losses of the matched and the mismatched pairs among the sentences in `rows`."""

    def compute_pair_loss(i, j):
        logit = compute_reference_semantic_logit(discriminator, ONE_HOT_SENTENCES[i], mixtures[j])
        return compute_bce(logit, i == j)

    matched = sum(compute_pair_loss(i, i) for i in rows)
    mismatched = 0
    for i in rows:
        losses = [compute_pair_loss(i, j) for j in rows if not mixtures[i].equal(mixtures[j])]
        mismatched += sum(losses) / len(losses)
    return matched / 8, mismatched / 8


@pytest.mark.parametrize("conditions", [TOPICS, LABELS], ids=["topics", "labels"])
def test_semantic_loss_excludes_equal_conditions_and_missing_labels(conditions):
    model = build_small_ctermgan(conditions)
    real_batch = build_real_batch(conditions, has_condition=torch.arange(8) != 5)
    discriminator = model.discriminators.semantic
    matched, mismatched = compute_reference_real_pair_losses(
        discriminator, real_batch.mixtures, rows=[0, 1, 2, 3, 4, 6, 7]
    )
    actual = model.compute_semantic_pretraining_loss(real_batch)["loss"]
    assert_same_loss_and_gradient(actual, matched + mismatched, discriminator)


def sample_reference_soft_sentences(model, mixtures, inverse_temperature):
    """Return eq. 4 over the whole vocabulary, with noise whose argmax is the sampled token."""
    rng = RecordingRng(8)
    with torch.no_grad():
        batch, _ = model.generator.sample_gumbel_softmax(mixtures, rng, inverse_temperature)
    log_p = compute_reference_log_probs(model.generator, batch, mixtures)
    p = log_p.detach().exp()
    uniform = rng.draws[1].double()
    argmax_ids = batch.targets[:, None]
    # Each word's arrival time in a Poisson process, as in `compute_reference_gumbel_softmax`.
    if uniform.dim() == 2:
        first_time = -uniform.log().gather(1, argmax_ids)
        times = (first_time - uniform.log() / p).scatter(1, argmax_ids, first_time)
    else:
        uniform = batch.remove_padding(uniform)
        arrival_times = (-uniform[..., 0].log()).cumsum(1)
        arrival_ids = sample_token_ids(p, uniform[..., 1:])
        arrival_ids[:, :1] = argmax_ids
        later_times = arrival_times[:, -1:] + torch.empty_like(p).exponential_() / p
        times = later_times.scatter_reduce(1, arrival_ids, arrival_times, "amin")
    soft_tokens = ((log_p - times.log() - p.log()) * inverse_temperature).softmax(1)
    assert soft_tokens.argmax(1).equal(batch.targets)
    return soft_tokens.split(batch.host_lengths)


@pytest.mark.parametrize("inverse_temperature", [1.0, 10.0, 100.0])
@pytest.mark.parametrize("beta", [0.1, 2.0])
def test_adversarial_losses_match_reference(beta, inverse_temperature):
    model = build_small_ctermgan(beta=beta)
    model.generator.output.bias.data[END] += 2  # so that the samples' lengths vary
    discriminators = model.discriminators
    mixtures = MIXTURES["topics"]

    def compute_syntax_loss(sentences, target):
        logits = [compute_reference_features(discriminators.syntax, x) for x in sentences]
        return compute_bce(torch.cat(logits), target)

    def compute_fake_losses(target):
        sentences = sample_reference_soft_sentences(model, mixtures, inverse_temperature)
        assert len({len(sentence) for sentence in sentences}) > 2
        semantic_logits = [
            compute_reference_semantic_logit(discriminators.semantic, sentence, mixture)
            for sentence, mixture in zip(sentences, mixtures, strict=True)
        ]
        return compute_syntax_loss(sentences, target), compute_bce(
            torch.stack(semantic_logits), target
        )

    syntax, semantic = compute_fake_losses(target=1)
    actual = model.compute_generator_loss(build_real_batch(TOPICS), inverse_temperature)["loss"]
    assert_same_loss_and_gradient(actual, syntax + beta * semantic, model.generator)

    syntax, semantic = compute_fake_losses(target=0)
    syntax = syntax + compute_syntax_loss(ONE_HOT_SENTENCES, target=1)
    matched, mismatched = compute_reference_real_pair_losses(discriminators.semantic, mixtures)
    expected = syntax + beta * (matched + (semantic + mismatched) / 2)
    actual = model.compute_discriminator_loss(build_real_batch(TOPICS), inverse_temperature)["loss"]
    assert_same_loss_and_gradient(actual, expected, discriminators)


def test_generator_loss_applies_syntax_and_likelihood_weights():
    model = build_small_ctermgan(beta=2, syntax_weight=0.25, likelihood_weight=3)
    terms = model.compute_generator_loss(build_real_batch(TOPICS), 5.0)
    assert terms["nll"] == model.compute_likelihood_loss(build_real_batch(TOPICS))["loss"]
    torch.testing.assert_close(
        terms["loss"], terms["syntax"] / 4 + 2 * terms["semantic"] + 3 * terms["nll"]
    )


def test_float32_kernels_match_float64_gradient():
    def compute_gradient(dtype):
        generator = build_small_ctermgan().generator.to(dtype)
        nll = generator.compute_nll(BATCH, MIXTURES["topics"].to(dtype))
        return compute_flat_gradient(nll.sum(), generator).double()

    actual, expected = compute_gradient(torch.float32), compute_gradient(torch.float64)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("use_padded_layout", [False, True], ids=["packed", "use_padded_layout"])
@pytest.mark.parametrize("end_bias", [-20, 0, 20])
@pytest.mark.parametrize("inverse_temperature", [1.0, 100.0])
def test_benchmark_model_generates_sentences_of_the_real_lengths(
    use_padded_layout, end_bias, inverse_temperature
):
    model = build_small_ctermgan(
        model_class=FixedLengthCtermgan, generator_class=FixedLengthGenerator
    )
    model.generator.output.bias.data[END] += end_bias
    real_batch = build_real_batch(TOPICS, use_padded_layout=use_padded_layout)
    with count_operators() as counts:
        fake_sentences, soft_tokens = model.generate_fake_batch(real_batch, inverse_temperature)
    assert fake_sentences.lengths.tolist() == BATCH.host_lengths
    assert len(soft_tokens.weights) == (
        8 * fake_sentences.sequence_length if use_padded_layout else sum(BATCH.host_lengths)
    )
    assert soft_tokens.weights.isfinite().all()
    assert (counts["host_reads"] == 0) == use_padded_layout


@pytest.mark.parametrize(
    ("sampling_config", "expected_weights"),
    [
        (SamplingConfig(), [0.1, 0.4, 0.2, 0.3]),
        (SamplingConfig(temperature=0.5), [1, 16, 4, 9]),
        (SamplingConfig(temperature=0), [0, 1, 0, 0]),
        (SamplingConfig(top_k=2), [0, 4, 0, 3]),
        (SamplingConfig(top_k=99), [1, 4, 2, 3]),
        (SamplingConfig(top_p=0.75), [0, 4, 2, 3]),
        (SamplingConfig(top_p=0.01), [0, 1, 0, 0]),
        (SamplingConfig(temperature=0.5, top_p=0.75), [0, 16, 0, 9]),
    ],
    ids=str,
)
def test_token_frequencies_follow_temperature_top_k_and_top_p(sampling_config, expected_weights):
    sample_count = 40_000
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().repeat(sample_count, 1)
    uniform = BatchRng(sample_count, [0], CPU).sample_uniform(1, 2)
    token_ids = sampling_config.select_tokens(logits, uniform, is_first_position=False)
    frequencies = token_ids.bincount(minlength=4) / sample_count
    expected = torch.tensor(expected_weights) / sum(expected_weights)
    assert (frequencies == 0).equal(expected == 0)
    torch.testing.assert_close(frequencies, expected, atol=0.01, rtol=0)
