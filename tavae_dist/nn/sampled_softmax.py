"""A sampled softmax with stratified candidates, which replaces the full softmax in training.

The vocabulary, sorted by descending frequency, is divided into contiguous strata, and one candidate
is drawn uniformly from each. For each token, the target replaces the candidate of the target's
stratum. The logarithm of each stratum's size is added to its logit. The softmax over the candidates
is then the model's exact probability of the target given the candidates, so the loss has the same
optimum as with the full softmax.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tavae_dist.data.corpus import IntArray
from tavae_dist.data.vocabulary import SPECIAL_TOKENS
from tavae_dist.nn.cross_entropy import SoftmaxInputs
from tavae_dist.nn.rng import BatchRng


@dataclass(frozen=True)
class CandidateSet:
    """The candidates of one training step. Column i of the sampled softmax is stratum i."""

    token_ids: Tensor  # (stratum_count,): the candidate of each stratum
    log_stratum_sizes: Tensor  # (stratum_count,)
    token_to_stratum: Tensor  # (vocabulary_size,)

    def restrict_softmax(self, inputs: SoftmaxInputs) -> SoftmaxInputs:
        """Convert `inputs` over the vocabulary to the inputs of a softmax over the strata."""
        stratum_count = len(self.token_ids)
        target_strata = self.token_to_stratum[inputs.targets]
        # One lookup serves the candidates and the targets, so the weight gets one dense gradient.
        token_ids = torch.cat([self.token_ids, inputs.targets])
        log_sizes = torch.cat([self.log_stratum_sizes, self.log_stratum_sizes[target_strata]])
        weight = inputs.weight.index_select(0, token_ids)
        bias = inputs.bias.index_select(0, token_ids) + log_sizes.to(inputs.bias.dtype)
        target_logits = (inputs.hidden * weight[stratum_count:]).sum(1) + bias[stratum_count:]
        return SoftmaxInputs(
            inputs.hidden,
            weight[:stratum_count],
            bias[:stratum_count],
            target_strata,
            target_logits,
        )

    def to_token_ids(self, columns: Tensor, targets: Tensor, target_columns: Tensor) -> Tensor:
        """Convert `columns` (token_count, sample_count) of the sampled softmax to vocabulary ids.

        `targets` (token_count,) are vocabulary ids, and `target_columns` (token_count, 1) are their
        strata.
        """
        return torch.where(columns == target_columns, targets[:, None], self.token_ids[columns])


def compute_stratum_edges(vocabulary_size: int, stratum_count: int) -> IntArray:
    """Return the first token id of each stratum, then `vocabulary_size`: (stratum_count + 1,).

    Each of the most frequent words is a stratum of size 1. The other strata grow geometrically, so
    that they have equal probability under Zipf's law.
    """
    # Choose the fewest singleton strata for which the first geometric stratum has a size of >= 1.
    singleton_counts = np.arange(1, stratum_count)
    growth_ratios = (vocabulary_size / singleton_counts) ** (1 / (stratum_count - singleton_counts))
    is_feasible = singleton_counts * growth_ratios >= singleton_counts + 1
    singleton_count = int(singleton_counts[np.argmax(is_feasible)])
    edges = np.geomspace(singleton_count, vocabulary_size, stratum_count - singleton_count + 1)
    return np.concatenate([np.arange(singleton_count), np.floor(edges + 0.5).astype(np.int64)])


class StratifiedCandidateSampler(nn.Module):
    """A sampler of `CandidateSet`s. It is a module so that its buffers move with the model."""

    stratum_starts: Tensor  # (stratum_count,)
    stratum_sizes: Tensor  # (stratum_count,)
    sorted_token_ids: Tensor  # (vocabulary_size,), by descending frequency
    token_to_stratum: Tensor  # (vocabulary_size,)

    def __init__(self, vocabulary_size: int, stratum_count: int) -> None:
        super().__init__()
        edges = torch.from_numpy(compute_stratum_edges(vocabulary_size, stratum_count))
        sizes = edges.diff()
        self.register_buffer("stratum_starts", edges[:-1], persistent=False)
        self.register_buffer("stratum_sizes", sizes, persistent=False)
        self.register_buffer("sorted_token_ids", torch.arange(vocabulary_size), persistent=False)
        self.register_buffer("token_to_stratum", torch.repeat_interleave(sizes), persistent=False)

    def sort_by_frequency(self, tokens: IntArray) -> None:
        """Order the vocabulary by its counts in `tokens`, for ids that are not in that order."""
        counts = np.bincount(tokens, minlength=len(self.sorted_token_ids))
        counts[: len(SPECIAL_TOKENS)] = len(tokens)  # END is frequent, but not among `tokens`
        self.sorted_token_ids.copy_(torch.from_numpy(np.argsort(-counts, kind="stable")))
        self.token_to_stratum[self.sorted_token_ids] = torch.repeat_interleave(self.stratum_sizes)

    def sample_candidates(self, rng: BatchRng) -> CandidateSet:
        """Draw one candidate from each stratum. All ranks draw the same candidates."""
        sizes = self.stratum_sizes
        offsets = (rng.sample_replicated_uniform(len(sizes)).double() * sizes).long()
        token_ids = self.sorted_token_ids[self.stratum_starts + offsets]
        return CandidateSet(token_ids, sizes.double().log(), self.token_to_stratum)
