"""The output layer over the vocabulary, which takes most of a training step's time."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tavae_dist.nn.cross_entropy import (
    SoftmaxInputs,
    attach_gradients,
    compute_linear_cross_entropy,
)
from tavae_dist.nn.gumbel_softmax import (
    MAX_SPARSE_TEMPERATURE,
    GumbelSoftmaxSample,
    build_dense_sample,
    build_sparse_sample,
    count_required_arrivals,
)
from tavae_dist.nn.linear import LinearWithCachedOutput, apply_linear
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.sampled_softmax import CandidateSet
from tavae_dist.nn.sampling import sample_token_ids
from tavae_dist.nn.token_batch import TokenBatch

# Without gradients, `compute_nll` works in chunks of this many logits, to bound its memory.
_CHUNK_LOGIT_COUNT = {"cpu": 2**22, "cuda": 2**26}


class OutputLayer(nn.Linear):
    """A linear layer from hidden states to logits, with a cross-entropy and a Gumbel-softmax."""

    def forward(self, hidden: Tensor) -> Tensor:
        """Map `hidden` (token_count, hidden_size) to logits (token_count, vocabulary_size)."""
        return apply_linear(hidden, self.weight, self.bias)

    def compute_nll(
        self, hidden: Tensor, targets: Tensor, candidates: CandidateSet | None = None
    ) -> Tensor:
        """Return the negative log-likelihood of each of the `targets`, (token_count,).

        `hidden` is (token_count, hidden_size). With `candidates`, the softmax is a sampled softmax.
        """
        if candidates is None and not torch.is_grad_enabled():
            return self._compute_nll_in_chunks(hidden, targets)
        inputs = self._build_softmax_inputs(hidden, targets, candidates)
        nll, _ = attach_gradients(inputs, compute_linear_cross_entropy(inputs))
        return nll

    def sample_gumbel_softmax(
        self,
        hidden: Tensor,
        batch: TokenBatch,
        temperature: float | Tensor,
        rng: BatchRng,
        condition_on_argmax: bool = False,
        candidates: CandidateSet | None = None,
        logits: Tensor | None = None,
    ) -> tuple[Tensor, GumbelSoftmaxSample]:
        """Return the NLL of `batch.targets`, (token_count,), and a Gumbel-softmax sample per token.

        `hidden` is (token_count, hidden_size).

        The sample is sparse if `temperature` is a float of at most `MAX_SPARSE_TEMPERATURE`, and
        dense otherwise. A tensor's value cannot determine a shape in a CUDA graph, so a tensor
        always gives a dense sample. A dense sample needs every logit, and ignores `candidates`.

        Set `condition_on_argmax` if `batch` was sampled from this layer's distribution. The noise
        is then drawn from its conditional distribution given that each sample's argmax is its token
        in `batch.targets`. This is unrelated to CTERM-GAN's input condition.

        `logits` (token_count, vocabulary_size) is `self(hidden)` without a gradient, if decoding
        has already computed it. It may be overwritten.
        """
        if isinstance(temperature, Tensor) or temperature > MAX_SPARSE_TEMPERATURE:
            return self._sample_dense(hidden, batch, temperature, rng, condition_on_argmax, logits)
        return self._sample_sparse(
            hidden, batch, temperature, rng, condition_on_argmax, candidates, logits
        )

    def _sample_dense(
        self,
        hidden: Tensor,
        batch: TokenBatch,
        temperature: float | Tensor,
        rng: BatchRng,
        condition_on_argmax: bool,
        cached_logits: Tensor | None,
    ) -> tuple[Tensor, GumbelSoftmaxSample]:
        if cached_logits is None:
            logits = self(hidden)
        else:
            logits = LinearWithCachedOutput.apply(hidden, self.weight, self.bias, cached_logits)
        log_probs = logits.log_softmax(1)
        uniform = rng.sample_uniform_per_token(batch, self.out_features)
        argmax_ids = batch.targets if condition_on_argmax else None
        sample = build_dense_sample(logits, log_probs, uniform, temperature, argmax_ids)
        return F.nll_loss(log_probs, batch.targets, reduction="none"), sample

    def _sample_sparse(
        self,
        hidden: Tensor,
        batch: TokenBatch,
        temperature: float,
        rng: BatchRng,
        condition_on_argmax: bool,
        candidates: CandidateSet | None,
        cached_logits: Tensor | None,
    ) -> tuple[Tensor, GumbelSoftmaxSample]:
        # Each arrival needs three uniform variables: one for its time, and two for its word.
        arrival_count = count_required_arrivals(temperature)
        uniform = batch.remove_padding(rng.sample_uniform(batch.sequence_length, arrival_count, 3))
        time_noise, word_noise = uniform[..., 0].to(hidden.dtype), uniform[..., 1:]

        inputs = self._build_softmax_inputs(hidden, batch.targets, candidates)
        softmax_result = compute_linear_cross_entropy(
            inputs, cached_logits if candidates is None else None
        )
        columns = sample_token_ids(softmax_result.probs, word_noise)
        if condition_on_argmax:  # the argmax is the first arrival
            columns[:, :1] = softmax_result.target_columns
        nll, straight_through_logits = attach_gradients(inputs, softmax_result, columns)

        token_ids = columns
        if candidates is not None:
            token_ids = candidates.to_token_ids(
                columns, batch.targets, softmax_result.target_columns
            )
        return nll, build_sparse_sample(token_ids, straight_through_logits, time_noise, temperature)

    def _build_softmax_inputs(
        self, hidden: Tensor, targets: Tensor, candidates: CandidateSet | None
    ) -> SoftmaxInputs:
        inputs = SoftmaxInputs(hidden, self.weight, self.bias, targets)
        return inputs if candidates is None else candidates.restrict_softmax(inputs)

    def _compute_nll_in_chunks(self, hidden: Tensor, targets: Tensor) -> Tensor:
        chunk_size = max(1, _CHUNK_LOGIT_COUNT[hidden.device.type] // self.out_features)
        chunks = zip(hidden.split(chunk_size), targets.split(chunk_size), strict=True)
        return torch.cat(
            [
                F.cross_entropy(self(chunk_hidden), chunk_targets, reduction="none")
                for chunk_hidden, chunk_targets in chunks
            ]
        )
