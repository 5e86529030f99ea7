"""Generation from any decoder, with a prompt, guidance, length limits and repetition control."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tavae_dist.data.vocabulary import END, START
from tavae_dist.nn.decoding import (
    DecoderState,
    DecoderStep,
    SamplingConfig,
    append_output_layer,
    decode_sequences,
)
from tavae_dist.nn.guidance import append_complements, apply_guidance
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch


class Decoder(Protocol):
    """An LSTM, a relational memory or a pretrained language model, as generation uses it."""

    @property
    def topic_count(self) -> int:
        """The number of columns at the end of a condition that are its mixture."""

    @property
    def max_sequence_length(self) -> int:
        """The default limit on the generated tokens of a sentence, including END."""

    @property
    def output(self) -> Callable[[Tensor], Tensor]:
        """The map from features (batch_size, feature_size) to logits."""

    def start_decoding(self, condition: Tensor, /) -> tuple[DecoderStep, DecoderState]:
        """Return the step function, whose outputs are features, and its initial state."""


@torch.no_grad()
def generate_tokens(
    decoder: Decoder, condition: Tensor, rng: BatchRng, config: SamplingConfig
) -> TokenBatch:
    """Sample a sentence for each row of `condition`. The result does not include the prompt."""
    # (batch_size, 1 + prompt_length), and one more column after each step
    initial_history = torch.full((len(condition), 1), START, device=condition.device)
    for token_id in config.prompt:
        initial_history = F.pad(initial_history, (0, 1), value=token_id)
    decode_step, state = _start_decoding(decoder, condition, initial_history, config.strength)
    needs_history = config.repetition_penalty != 1 or bool(config.no_repeat_ngram)
    generated_count = 0

    def compute_logits(token_ids: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
        nonlocal generated_count
        history = state[0]
        if generated_count == 0:
            token_ids = history[:, -1]
        elif needs_history:
            history = torch.cat([history, token_ids[:, None]], 1)
        logits, decoder_state = decode_step(token_ids, state[1:])
        if needs_history:
            _penalize_repetition(logits, history, config)
        if generated_count < config.min_tokens:
            logits[:, END].fill_(-math.inf)
        generated_count += 1
        return logits, (history, *decoder_state)

    max_length = config.resolve_max_tokens(decoder.max_sequence_length)
    batch, _ = decode_sequences(compute_logits, (initial_history, *state), rng, max_length, config)
    return batch


def _start_decoding(
    decoder: Decoder, condition: Tensor, history: Tensor, strength: float | None
) -> tuple[DecoderStep, DecoderState]:
    """Return a step function that outputs logits, and its state before the last of `history`."""
    is_guided = strength and decoder.topic_count > 1
    if is_guided:
        condition = append_complements(condition, decoder.topic_count)
    compute_features, state = decoder.start_decoding(condition)
    for token_ids in history[:, :-1].unbind(1):
        _, state = compute_features(token_ids.repeat(2) if is_guided else token_ids, state)
    compute_logits = append_output_layer(compute_features, decoder.output)
    if strength and is_guided:
        return apply_guidance(compute_logits, state, len(history), strength)
    return compute_logits, state


def _penalize_repetition(logits: Tensor, history: Tensor, config: SamplingConfig) -> None:
    """Lower `logits` in place, given the previous token ids `history` (batch_size, length)."""
    if config.repetition_penalty != 1:
        logits.scatter_(1, history, logits.gather(1, history) - math.log(config.repetition_penalty))
    size = config.no_repeat_ngram
    if size and history.size(1) >= size:
        ngrams = history.unfold(1, size, 1)  # (batch_size, ngram_count, size)
        is_match = (ngrams[..., :-1] == history[:, None, history.size(1) - size + 1 :]).all(2)
        # The penalty is finite, so that sampling is defined even if it applies to every token.
        penalties = is_match.to(logits.dtype) * -1e12
        logits.scatter_add_(1, ngrams[..., -1], penalties)
