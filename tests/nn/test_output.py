"""The output layer's NLL and Gumbel-softmax against reference implementations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference_tavae import RecordingRng, compute_reference_gumbel_softmax
from scipy import stats

from tavae_dist.nn.gumbel_softmax import count_required_arrivals
from tavae_dist.nn.output import OutputLayer
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch

CPU = torch.device("cpu")
TEMPERATURES = [0.001, 0.02, 0.1, 0.5, 2.0]


def build_batch(targets):
    """Return a batch without padding whose targets are `targets`, (batch_size, sequence_length)."""
    tokens = F.pad(targets, (1, 0))
    return TokenBatch.from_tensors(tokens, torch.full((len(tokens),), targets.size(1)), CPU)


def to_dense_weights(sample, vocabulary_size):
    if sample.token_ids is None:
        return sample.weights
    zeros = sample.weights.new_zeros(len(sample.token_ids), vocabulary_size)
    return zeros.scatter_add(1, sample.token_ids, sample.weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("temperature", TEMPERATURES[1:])
def test_outputs_and_gradients_match_reference(temperature, dtype):
    torch.manual_seed(0)
    layer = OutputLayer(16, 203).to(dtype)
    hidden = (3 * torch.randn(60, 16, dtype=dtype)).requires_grad_()
    batch = build_batch(torch.randint(203, (6, 10)))
    grad_nll, grad_weights = torch.randn(60, dtype=dtype), torch.randn(60, 203, dtype=dtype)

    def compute_results(nll, weights):
        loss = (nll * grad_nll).sum() + (weights * grad_weights).sum()
        return nll, weights, torch.autograd.grad(loss, [hidden, layer.weight, layer.bias])

    rng = RecordingRng(6)
    nll, sample = layer.sample_gumbel_softmax(hidden, batch, temperature, rng)
    actual = compute_results(nll, to_dense_weights(sample, 203))
    log_probs = F.linear(hidden, layer.weight, layer.bias).log_softmax(1)
    expected = compute_results(
        F.nll_loss(log_probs, batch.targets, reduction="none"),
        compute_reference_gumbel_softmax(log_probs, rng.draws[0], temperature, batch),
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("condition_on_argmax", [False, True])
@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_sample_distribution_matches_torch_gumbel_softmax(temperature, condition_on_argmax):
    torch.manual_seed(1)
    token_count, vocabulary_size = 20_000, 11
    layer = OutputLayer(1, vocabulary_size).double()
    layer.bias.data = torch.randn(vocabulary_size).double() * 1.5
    probs = layer.bias.detach().softmax(0)
    batch = build_batch(torch.multinomial(probs, token_count, replacement=True).view(20, -1))
    hidden = torch.zeros(token_count, 1).double()
    rng = BatchRng(20, [1], CPU)
    _, sample = layer.sample_gumbel_softmax(hidden, batch, temperature, rng, condition_on_argmax)
    actual = to_dense_weights(sample, vocabulary_size).detach()
    expected = F.gumbel_softmax(layer.bias.expand(token_count, -1), tau=temperature).detach()

    argmax_ids = actual.argmax(1)
    argmax_counts = argmax_ids.bincount(minlength=vocabulary_size)
    assert stats.chisquare(argmax_counts, probs * token_count).pvalue > 1e-3
    assert (argmax_ids == batch.targets).all() == condition_on_argmax
    for compute_statistic in (
        lambda weights: weights.amax(1),
        lambda weights: weights[:, probs.argmax()],
        lambda weights: weights[:, probs.argmin()],
    ):
        actual_values = compute_statistic(actual).round(decimals=5)
        expected_values = compute_statistic(expected).round(decimals=5)
        assert stats.ks_2samp(actual_values, expected_values).pvalue > 1e-3


@pytest.mark.parametrize("temperature", [0.02, 0.1, 0.15])
def test_omitted_arrivals_have_negligible_weight(temperature):
    rng = np.random.default_rng(0)
    first_times = rng.exponential(size=2_000_000)
    arrival_count = count_required_arrivals(temperature)
    first_omitted_times = first_times + rng.gamma(arrival_count, size=first_times.size)
    relative_weights = (first_times / first_omitted_times) ** (1 / temperature)
    assert np.mean(relative_weights > 1e-6) < 2.5e-5


def test_nll_is_finite_when_target_probability_underflows():
    layer = OutputLayer(1, 3)
    layer.bias.data = torch.tensor([0.0, -500.0, 0.0])
    hidden, targets = torch.zeros(1, 1), torch.tensor([1])
    assert layer.compute_nll(hidden, targets).item() == pytest.approx(500 + np.log(2))
    with torch.no_grad():
        assert layer.compute_nll(hidden, targets).item() == pytest.approx(500 + np.log(2))
