"""Samples of softmax((log p + Gumbel noise) / temperature) over a vocabulary (TA-VAE, A.3.3).

The dense sampler draws one Gumbel variable for each word. The sparse sampler needs no such noise.
Consider a unit-rate Poisson process in which each arrival is a word drawn from p. The first arrival
time of a word has the distribution of exp(-(log p + Gumbel noise)), so the word's softmax weight is
proportional to time ** (-1 / temperature). At a low temperature only the first few arrivals have a
significant weight, and the sparse sampler draws only those.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# The highest temperature for the sparse sampler. It needs 85 arrivals, which cost as much as dense
# noise.
MAX_SPARSE_TEMPERATURE = 0.15
# The probability that the sparse sampler omits a weight above _NEGLIGIBLE_WEIGHT is at most
# _OMISSION_PROBABILITY.
_NEGLIGIBLE_WEIGHT = 1e-6
_OMISSION_PROBABILITY = 1.2e-5


@dataclass(frozen=True)
class GumbelSoftmaxSample:
    """One Gumbel-softmax sample for each token of a batch, in dense or sparse form."""

    # Dense: (token_count, vocabulary_size). Sparse: (token_count, arrival_count). Rows sum to 1.
    weights: Tensor
    # Dense: None. Sparse: the vocabulary id of each weight, (token_count, arrival_count).
    token_ids: Tensor | None

    def compute_embeddings(self, embedding_weight: Tensor) -> Tensor:
        """Return each token's weighted mean of the rows of `embedding_weight`.

        `embedding_weight` is (vocabulary_size, embedding_size), and the result is
        (token_count, embedding_size).
        """
        if self.token_ids is None:
            return self.weights @ embedding_weight
        return F.embedding_bag(
            self.token_ids, embedding_weight, per_sample_weights=self.weights, mode="sum"
        )


def build_dense_sample(
    logits: Tensor,
    log_probs: Tensor,
    uniform: Tensor,
    temperature: float | Tensor,
    argmax_ids: Tensor | None,
) -> GumbelSoftmaxSample:
    """Return a sample with a weight for every word. It is differentiable with respect to `logits`.

    `logits`, their `log_probs` and the `uniform` noise are (token_count, vocabulary_size), and
    `uniform` is overwritten. If `argmax_ids` (token_count,) is given, the sample is conditioned on
    `weights.argmax(1) == argmax_ids`.
    """
    gumbel = _convert_to_gumbel(uniform.to(log_probs.dtype), log_probs, argmax_ids)
    return GumbelSoftmaxSample(gumbel.add_(logits).div_(temperature).softmax(1), None)


@torch.no_grad()
def _convert_to_gumbel(uniform: Tensor, log_probs: Tensor, argmax_ids: Tensor | None) -> Tensor:
    """Convert `uniform` to Gumbel noise in place.

    If `argmax_ids` is given, condition the noise so that `argmax(log_probs + noise) == argmax_ids`.
    """
    exponential = uniform.log_().neg_()  # a word's first arrival time is exponential / p
    if argmax_ids is not None:
        # The argmax word is the first arrival of the unit-rate process. The process is memoryless,
        # so the waiting time of every other word starts at that arrival.
        first_arrival_time = exponential.gather(1, argmax_ids[:, None])
        exponential.scatter_(1, argmax_ids[:, None], 0)
        exponential.addcmul_(log_probs.exp(), first_arrival_time)
    return exponential.clamp_min_(torch.finfo(exponential.dtype).tiny).log_().neg_()


def count_required_arrivals(temperature: float) -> int:
    """Return the number of arrivals n that the sparse sampler needs at `temperature`.

    The ratio of the first to the (n + 1)th arrival time is Beta(1, n), which bounds the probability
    that an omitted arrival has a weight above `_NEGLIGIBLE_WEIGHT`.
    """
    time_ratio = _NEGLIGIBLE_WEIGHT**temperature
    return max(2, math.ceil(math.log(_OMISSION_PROBABILITY) / math.log1p(-time_ratio)))


def build_sparse_sample(
    token_ids: Tensor, straight_through_logits: Tensor, uniform: Tensor, temperature: float
) -> GumbelSoftmaxSample:
    """Return a sample with a weight for each arrival. All tensors are (token_count, arrival_count).

    `token_ids` are independent draws from p, in order of arrival, and `uniform` is the noise for
    the intervals between them. `straight_through_logits` is `logits - logits.detach()` at
    `token_ids`, which makes the sample differentiable with respect to the logits.
    """
    log_arrival_times = uniform.log().neg().cumsum(1).log()
    # Only the first arrival of each word has a weight.
    is_repeat = (token_ids[:, :, None] == token_ids[:, None, :]).tril(-1).any(2)
    scores = ((straight_through_logits - log_arrival_times) / temperature).masked_fill(
        is_repeat, -math.inf
    )
    return GumbelSoftmaxSample(scores.softmax(1), token_ids)
