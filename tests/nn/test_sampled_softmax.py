"""The sampled softmax against the full softmax."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tavae_dist.nn.output import OutputLayer
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.sampled_softmax import (
    CandidateSet,
    StratifiedCandidateSampler,
    compute_stratum_edges,
)
from tavae_dist.nn.token_batch import TokenBatch

CPU = torch.device("cpu")


@given(st.integers(2, 4000), st.integers(1, 100_000))
def test_strata_partition_the_vocabulary(stratum_count, extra_word_count):
    vocabulary_size = stratum_count + extra_word_count
    edges = compute_stratum_edges(vocabulary_size, stratum_count)
    assert (edges[0], edges[-1], len(edges)) == (0, vocabulary_size, stratum_count + 1)
    assert np.diff(edges).min() >= 1


def test_candidates_are_uniform_within_stratum_and_equal_on_all_ranks():
    sampler = StratifiedCandidateSampler(30, 8)
    token_ids = torch.stack(
        [sampler.sample_candidates(BatchRng(4, [seed], CPU)).token_ids for seed in range(3000)]
    )
    frequencies = torch.bincount(token_ids.flatten(), minlength=30) / len(token_ids)
    expected = 1 / sampler.stratum_sizes[sampler.token_to_stratum]
    torch.testing.assert_close(frequencies, expected, atol=0.03, rtol=0)
    second_rank_rng = BatchRng(4, [7], CPU, slice(2, 4))
    assert sampler.sample_candidates(second_rank_rng).token_ids.equal(token_ids[7])


def test_expected_gradient_is_zero_when_model_equals_target_distribution():
    """The expectation is exact: it enumerates all candidate sets and all targets."""
    torch.manual_seed(0)
    layer, sampler = OutputLayer(3, 11).double(), StratifiedCandidateSampler(11, 4)
    hidden, targets = torch.randn(1, 3).double().expand(11, 3), torch.arange(11)
    model_probs = layer(hidden)[0].softmax(0).detach()
    strata = [
        range(start, start + size)
        for start, size in zip(sampler.stratum_starts, sampler.stratum_sizes, strict=True)
    ]
    log_sizes = sampler.stratum_sizes.double().log()
    candidate_sets = [
        CandidateSet(torch.tensor(token_ids), log_sizes, sampler.token_to_stratum)
        for token_ids in itertools.product(*strata)
    ]

    def compute_max_gradient(target_probs):
        losses = [
            layer.compute_nll(hidden, targets, candidates) @ target_probs
            for candidates in candidate_sets
        ]
        return torch.autograd.grad(sum(losses) / len(losses), layer.bias)[0].abs().max()

    assert compute_max_gradient(model_probs) < 1e-12
    assert compute_max_gradient(model_probs.flip(0)) > 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nll_and_gradients_match_reference(dtype):
    torch.manual_seed(0)
    layer, sampler = OutputLayer(16, 203).to(dtype), StratifiedCandidateSampler(203, 20)
    hidden = (3 * torch.randn(60, 16, dtype=dtype)).requires_grad_()
    tokens = F.pad(torch.randint(203, (6, 10)), (1, 0))
    batch = TokenBatch.from_tensors(tokens, torch.full((6,), 10), CPU)
    rng, grad_by_word = BatchRng(6, [0], CPU), torch.randn(203, dtype=dtype)
    candidates = sampler.sample_candidates(rng)
    nll, sample = layer.sample_gumbel_softmax(hidden, batch, 0.1, rng, candidates=candidates)

    target_strata = sampler.token_to_stratum[batch.targets]
    candidate_ids = candidates.token_ids.repeat(60, 1)
    candidate_ids[range(60), target_strata] = batch.targets
    logits = F.linear(hidden, layer.weight, layer.bias)
    candidate_logits = logits.gather(1, candidate_ids) + sampler.stratum_sizes.log()
    expected_nll = F.cross_entropy(candidate_logits, target_strata, reduction="none")
    assert (sample.token_ids[:, :, None] == candidate_ids[:, None]).any(2).all()
    sampled_logits = logits.gather(1, sample.token_ids)
    straight_through_logits = sampled_logits - sampled_logits.detach()
    expected_weights = (sample.weights.detach().log() + straight_through_logits / 0.1).softmax(1)

    def compute_results(nll, weights):
        loss = nll.sum() + (weights * grad_by_word[sample.token_ids]).sum()
        return nll, torch.autograd.grad(loss, [hidden, layer.weight, layer.bias])

    actual = compute_results(nll, sample.weights)
    expected = compute_results(expected_nll, expected_weights)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-4)
