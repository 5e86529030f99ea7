"""Guidance at decoding time, with the decoder as its own classifier (as GeDi, Krause et al. 2021).

Each sentence is also decoded under the *complement* of its mixture, (1 - mixture) / (topic_count -
1). If L is the log-likelihood ratio of its generated tokens under the two, then sigmoid(L / 4)
estimates the probability that it has the requested topics. A candidate token's probability is
multiplied by that estimate, for the sentence with that token, to the power `strength`.

The factor is at most 1, so guidance fades once a sentence is clearly on topic. A factor that is
linear in the ratio, as in classifier-free guidance, keeps adding topic words, and stutters.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tavae_dist.nn.decoding import DecoderState, DecoderStep

# A likelihood ratio is overconfident. Without this, guidance would fade after a few tokens.
_RATIO_TEMPERATURE = 4


@dataclass(frozen=True)
class _PairedState:
    """The decoder's state for `row_count` sentences, and then for their complements."""

    state: DecoderState
    row_count: int

    def index_select(self, dim: int, rows: Tensor) -> "_PairedState":
        paired_rows = torch.cat([rows, rows + self.row_count])
        return _PairedState(tuple(x.index_select(dim, paired_rows) for x in self.state), len(rows))


def append_complements(condition: Tensor, topic_count: int) -> Tensor:
    """Return the rows of `condition`, and then copies with the complement of each mixture."""
    complement = condition.clone()
    complement[:, -topic_count:] = (1 - condition[:, -topic_count:]) / (topic_count - 1)
    return torch.cat([condition, complement])


def apply_guidance(
    decode_step: DecoderStep,
    paired_state: DecoderState,
    row_count: int,
    strength: float,
) -> tuple[DecoderStep, DecoderState]:
    """Return a step function whose outputs are guided logits, and its initial state.

    `decode_step` outputs logits, and `paired_state` has the rows of `append_complements`.
    """

    def decode_guided_step(token_ids: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
        paired_logits, next_state = decode_step(token_ids.repeat(2), state[0].state)
        log_probs, complement_log_probs = paired_logits.log_softmax(1).chunk(2)
        log_ratios = log_probs - complement_log_probs  # (batch_size, vocabulary_size)
        if len(state) > 1:  # add the ratio of the sentence so far, which ends with `token_ids`
            log_ratios += state[1].gather(1, token_ids[:, None])
        logits = log_probs.add_(F.logsigmoid(log_ratios / _RATIO_TEMPERATURE), alpha=strength)
        return logits, (_PairedState(next_state, len(token_ids)), log_ratios)

    return decode_guided_step, (_PairedState(paired_state, row_count),)
