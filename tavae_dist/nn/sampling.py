"""Categorical sampling and top-p filtering of token probabilities."""

import math

import numpy as np
import torch
from torch import Tensor


def sample_token_ids(probs: Tensor, uniform: Tensor) -> Tensor:
    """Return independent samples from each row of `probs`, (row_count, sample_count).

    `probs` is (row_count, vocabulary_size), and need not be normalized. The noise `uniform` is
    (row_count, sample_count, 2).

    Sampling has two stages: a block of sqrt(vocabulary_size) tokens, then a token in that block.
    One cumulative sum over the vocabulary is slower, rounds the probabilities of rare tokens to
    zero, and lets a rounding error change far more of the samples.
    """
    row_count, vocabulary_size = probs.shape
    block_size = math.isqrt(vocabulary_size)
    last_block_start = vocabulary_size // block_size * block_size  # that block is partial or empty
    full_block_probs = probs[:, :last_block_start].unflatten(1, (-1, block_size)).sum(2)
    last_block_probs = probs[:, last_block_start:].sum(1, keepdim=True)
    block_probs = torch.cat([full_block_probs, last_block_probs], 1)
    block_starts = _invert_cdf(block_probs, uniform[..., 0]) * block_size

    # (row_count, sample_count, block_size): the tokens of each sampled block
    token_ids = block_starts[..., None] + torch.arange(block_size, device=probs.device)
    clamped_ids = token_ids.clamp_max(vocabulary_size - 1)
    token_probs = probs.gather(1, clamped_ids.view(row_count, -1)).view(token_ids.shape)
    token_probs.masked_fill_(token_ids >= vocabulary_size, 0)
    offsets = _invert_cdf(token_probs, uniform[..., 1:])
    return (block_starts + offsets[..., 0]).clamp_max_(vocabulary_size - 1)


def apply_top_p(probs: Tensor, top_p: float) -> Tensor:
    """Keep the smallest set of most probable tokens with a total probability of at least `top_p`.

    `probs` is (row_count, vocabulary_size). The other tokens are zeroed in place, without
    renormalizing. Tokens with equal probability are all retained or all removed.
    """
    # NumPy's vectorized sort halves the CPU time of top-p generation, compared with torch's.
    sorted_probs = torch.from_numpy(np.sort(probs.numpy())) if probs.is_cpu else probs.sort().values
    threshold_indices = _invert_cdf(sorted_probs, sorted_probs.new_full((len(probs), 1), top_p))
    return probs.masked_fill_(probs < sorted_probs.gather(1, threshold_indices), 0)


def _invert_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    """Return the first index at which the normalized cumulative `weights` reach `1 - uniform`."""
    cumulative = weights.cumsum(-1)
    total = cumulative[..., -1:]
    # The threshold is in (0, total], so an entry of weight zero is never the first to reach it.
    threshold = (1 - uniform.to(weights.dtype)) * total
    return torch.searchsorted(cumulative, threshold.contiguous()).clamp_max_(weights.size(-1) - 1)
