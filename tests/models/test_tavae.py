"""TA-VAE's loss, gradients and sampling, compared with the reference implementation."""

import pytest
import torch
import torch.nn.functional as F
from reference_tavae import (
    CPU,
    RecordingRng,
    build_reference_posterior,
    build_small_batch,
    build_small_tavae,
    compute_reference_encoding,
    compute_reference_terms,
)
from support import compute_flat_gradient

from tavae_dist.data.vocabulary import END, PAD, START
from tavae_dist.models.tavae.dirichlet import Dirichlet
from tavae_dist.models.tavae.likelihood import sample_importance_weights
from tavae_dist.nn.controlled_decoding import generate_tokens
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.nn.rng import BatchRng

BATCH = build_small_batch()
KL_WEIGHT = 0.4


def compute_terms(model, rng=None):
    return model(BATCH, rng or BatchRng(len(BATCH), [0], CPU), KL_WEIGHT)


def assert_same_gradient(actual_loss, expected_loss, model):
    expected = compute_flat_gradient(expected_loss, model)
    actual = compute_flat_gradient(actual_loss, model)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.1},
        {"temperature": 1.0},
        {"flow_depth": 0},
        {"flow_depth": 1},
        {"flow_depth": 20},
        {"topics": 6},
        {"posterior_uses_z_s": False},
        {"mmd_bandwidth": 0.2},
        {"lambda_s": 0.7, "lambda_t": 1.3, "lambda_bow": 3, "lambda_d": 2, "lambda_info": 11},
    ],
    ids=str,
)
def test_loss_and_gradient_match_equation_8(settings):
    model = build_small_tavae(**settings)
    config = model.config
    rng = RecordingRng(len(BATCH))
    actual = compute_terms(model, rng)
    expected = compute_reference_terms(model, BATCH, rng.draws)
    expected["loss"] = (
        expected["nll"]
        + config.lambda_bow * expected["bow"]
        + KL_WEIGHT * (config.lambda_s * expected["kl_s"] + config.lambda_t * expected["kl_t"])
        + config.lambda_d * expected["discriminator"]
        + config.lambda_info * expected["mmd"]
    )
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-8)
    assert_same_gradient(actual["loss"], expected["loss"], model)
    if settings:
        assert actual["loss"] != compute_terms(build_small_tavae())["loss"]


@pytest.mark.parametrize(
    "settings",
    [
        {"free_nats": 100},
        {"free_nats": 0.01},
        {"temperature": 1.0, "lambda_guide": 2, "guide_counts": 0},
        {"conjugate_topics": False, "posterior_uses_z_s": True},
        {"tied_embeddings": False},
        {"topic_bias": False, "encoder_size": 3},
    ],
    ids=str,
)
def test_tuned_recipe_terms_and_gradient_match_reference(settings):
    model = build_small_tavae("tuned", **settings)
    config = model.config
    rng = RecordingRng(len(BATCH))
    has_guide = torch.arange(len(BATCH)) % 3 > 0
    guide = torch.randn(len(BATCH), 3).double().softmax(1) * has_guide[:, None]
    actual = model(BATCH, rng, KL_WEIGHT, guide)
    expected = compute_reference_terms(model, BATCH, rng.draws, guide)
    clamped_kl_s = expected["kl_s"].clamp_min(config.free_nats)
    expected_loss = (
        expected["nll"]
        + config.lambda_bow * expected["bow"]
        + KL_WEIGHT * (config.lambda_s * clamped_kl_s + config.lambda_t * expected["kl_t"])
        + config.lambda_d * expected["discriminator"]
        + config.lambda_info * expected["mmd"]
        + config.lambda_guide * expected["guide"]
    )
    # Below `free_nats` the two losses differ by a constant, so only their gradients are compared.
    assert_same_gradient(actual.pop("loss"), expected_loss, model)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("setting", "term", "factor"),
    [
        ("lambda_s", "kl_s", KL_WEIGHT),
        ("lambda_t", "kl_t", KL_WEIGHT),
        ("lambda_bow", "bow", 1),
        ("lambda_d", "discriminator", 1),
        ("lambda_info", "mmd", 1),
    ],
)
def test_each_weight_scales_only_its_term(setting, term, factor):
    def compute_gradient(weight, term_name):
        model = build_small_tavae(**{setting: weight})
        return compute_flat_gradient(compute_terms(model)[term_name], model)

    gradient_change = compute_gradient(4, "loss") - compute_gradient(1, "loss")
    expected = 3 * factor * compute_gradient(1, term)
    assert expected.norm() > 1e-2
    torch.testing.assert_close(gradient_change, expected)


@pytest.mark.parametrize("discriminator_input", ["reconstruction", "prior"])
@pytest.mark.parametrize("temperature", [0.1, 1.0])
def test_discriminator_gradient_reaches_decoder_and_topic_encoder(discriminator_input, temperature):
    model = build_small_tavae(discriminator_input=discriminator_input, temperature=temperature)
    for module in (model.decoder.lstm, model.decoder.output, model.topics.posterior):
        assert compute_flat_gradient(compute_terms(model)["discriminator"], module).norm() > 1e-4
    encoder_gradient = compute_flat_gradient(compute_terms(model)["discriminator"], model.encoder)
    assert encoder_gradient.any() == (discriminator_input == "reconstruction")


def test_prior_discriminator_scores_the_generated_tokens():
    """At a temperature near 0, the Gumbel-softmax samples equal the generated tokens."""
    model = build_small_tavae(discriminator_input="prior", temperature=1e-5)
    rng = BatchRng(8, [3], CPU)
    z_s, log_z_t = model.sample_prior(rng)
    z = torch.cat([z_s, log_z_t.exp()], 1)
    samples = generate_tokens(model, z, rng, SamplingConfig(max_tokens=10))
    q_t = model.topics.posterior(model.topics.compute_bag_of_words(samples), z_s, rng)
    actual = model._compute_prior_discriminator_loss(model.topics, BatchRng(8, [3], CPU))
    torch.testing.assert_close(actual, -q_t.log_prob(log_z_t))


@pytest.mark.parametrize(
    "disabled_setting",
    ["lambda_d", "lambda_info", "lambda_t", "lambda_bow", "flow_depth", "topics"],
)
@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_every_parameter_has_a_gradient_in_each_ablation(disabled_setting, recipe):
    """DDP waits for the gradient of every parameter."""
    model = build_small_tavae(recipe, **{disabled_setting: 0})
    compute_terms(model)["loss"].backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_sample_frequencies_match_teacher_forced_probabilities(recipe):
    model = build_small_tavae(recipe).eval()
    model.decoder.output.weight.data *= 8
    model.decoder.output.bias.data[END] += 2
    sample_count = 20_000
    z = torch.randn(1, 7).double().expand(sample_count, -1)
    rng = BatchRng(sample_count, [0], CPU)
    batch = generate_tokens(model, z, rng, SamplingConfig(max_tokens=3))
    assert (batch.tokens[:, 0] == START).all()

    _, sentence_ids, counts = batch.tokens.unique(dim=0, return_inverse=True, return_counts=True)
    frequencies = counts[sentence_ids] / sample_count
    with torch.no_grad():
        features = model.compute_output_features(batch, model.embedding(batch.tokens[:, :-1]), z)
        nll = model.decoder.output.compute_nll(features, batch.targets)
    probs = batch.sum_per_sentence(-nll).exp()
    is_frequent = probs > 0.003
    assert len(batch.lengths[is_frequent].unique()) > 1
    standard_errors = (probs / sample_count).sqrt()
    assert ((frequencies - probs).abs() < 4.5 * standard_errors)[is_frequent].all()


def test_model_without_latents_is_an_lstm_language_model():
    model = build_small_tavae(latent_size=0, topics=0, dropout=0)
    hidden, _ = model.decoder.lstm(model.embedding(BATCH.tokens[:, :-1]))
    logits = model.decoder.output(hidden.flatten(0, 1))
    nll = F.cross_entropy(logits, BATCH.tokens[:, 1:].flatten(), ignore_index=PAD, reduction="sum")
    terms = compute_terms(model)
    assert terms.keys() == {"loss", "nll"}
    torch.testing.assert_close(terms["loss"], nll / len(BATCH))
    log_weights = sample_importance_weights(model.eval(), BATCH, 5, [0])["log_weight"]
    torch.testing.assert_close(log_weights.sum(), -nll)


def test_pairwise_log_probs_match_torch_distributions():
    model = build_small_tavae().eval()
    points = torch.randn(5, 4).double()
    embedded = model.embedding(BATCH.tokens[:, 1:])
    expected_q_s = build_reference_posterior(
        *compute_reference_encoding(model, embedded, BATCH.lengths)
    )
    q_s = model.encode(BATCH)
    torch.testing.assert_close(
        q_s.compute_pairwise_log_prob(points), expected_q_s.log_prob(points[:, None])
    )
    torch.testing.assert_close(q_s.flow_mean, expected_q_s.mean)

    alpha = torch.rand(8, 4).double() + 0.1
    log_z = points.log_softmax(1)
    expected = torch.distributions.Dirichlet(alpha).log_prob(log_z.exp()[:, None])
    torch.testing.assert_close(Dirichlet(alpha).compute_pairwise_log_prob(log_z), expected)


def test_dropout_has_the_requested_rate_and_preserves_the_mean():
    output = BatchRng(50, [0], CPU).apply_dropout(torch.ones(50, 101, 33), 0.2)
    assert (output == 0).float().mean() == pytest.approx(0.2, abs=0.004)
    assert output.mean() == pytest.approx(1, abs=0.005)
