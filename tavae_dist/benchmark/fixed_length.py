"""A CTERM-GAN whose generated sentences are exactly as long as those of the real batch.

An untrained generator rarely emits END, so it would decode every sentence to the length limit. A
trained generator produces sentences of realistic lengths, and so does the reference script.
"""

from typing import override

import torch
from torch import Tensor

from tavae_dist.data.vocabulary import END
from tavae_dist.models.ctermgan.generator import RecurrentGenerator
from tavae_dist.models.ctermgan.model import Ctermgan, RealBatch
from tavae_dist.nn.decoding import DecoderState, DecoderStep, PositionCollector
from tavae_dist.nn.gumbel_softmax import GumbelSoftmaxSample
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch

# With this logit a token has probability 1, and with its negative 0. It is finite, because the
# softmax of an infinite logit is NaN.
_SATURATING_LOGIT = 1e4


class FixedLengthGenerator(RecurrentGenerator):
    """A generator that emits END as token number `lengths[i]` of sentence i, and never earlier."""

    lengths: Tensor  # (batch_size,), including END; set before each generation

    @override
    def _decode_sequences(
        self, decode_step: DecoderStep, initial_state: DecoderState, rng: BatchRng
    ) -> tuple[TokenBatch, PositionCollector]:
        def decode_step_with_forced_end(
            token_ids: Tensor, state: DecoderState
        ) -> tuple[Tensor, DecoderState]:
            remaining_end_logits = state[-1]
            logits, next_state = decode_step(token_ids, state[:-1])
            logits[:, END] = remaining_end_logits[:, 0]
            return logits, (*next_state, remaining_end_logits[:, 1:])

        # END's logits (batch_size, max_sequence_length) are in the state, so that the packed
        # layout removes their rows together with the finished sentences.
        token_numbers = torch.arange(1, self.max_sequence_length + 1, device=self.lengths.device)
        is_last_token = token_numbers == self.lengths[:, None]
        end_logits = (2 * is_last_token - 1) * _SATURATING_LOGIT
        return super()._decode_sequences(
            decode_step_with_forced_end, (*initial_state, end_logits), rng
        )


class FixedLengthCtermgan(Ctermgan):
    generator: FixedLengthGenerator

    @override
    def generate_fake_batch(
        self, real_batch: RealBatch, inverse_temperature: float | Tensor
    ) -> tuple[TokenBatch, GumbelSoftmaxSample]:
        self.generator.lengths = real_batch.sentences.lengths
        return super().generate_fake_batch(real_batch, inverse_temperature)
