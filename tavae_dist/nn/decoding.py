"""Autoregressive sampling of token sequences from any decoder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tavae_dist.data.vocabulary import END, PAD, START, UNKNOWN
from tavae_dist.nn.fusion import fusible
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.sampling import apply_top_p, sample_token_ids
from tavae_dist.nn.token_batch import PaddedTokenBatch, TokenBatch, stack_positions

# Tensors whose first dimension is the batch, or other objects with `index_select(0, rows)`, so that
# finished sentences can be removed.
DecoderState = tuple[Any, ...]
# Maps the previous token ids (batch_size,) and the state to one row of outputs for each sentence,
# and the next state. The outputs are features for a `Decoder`, and logits for `decode_sequences`.
DecoderStep = Callable[[Tensor, DecoderState], tuple[Tensor, DecoderState]]
# Merges one (batch_size, ...) tensor from each call of a `DecoderStep` into (token_count, ...).
PositionCollector = Callable[[Sequence[Tensor]], Tensor]

# Lower temperatures select the argmax, because dividing the logits by them could overflow.
_MIN_SAMPLING_TEMPERATURE = 1e-8
# The number of positions between checks for the end-of-sequence (EOS) token, `END`, by device type
# (default: 1). On a GPU, each check is a device-to-host synchronization.
EOS_CHECK_INTERVAL = {"cuda": 8}


@dataclass(frozen=True)
class SamplingConfig:
    """How the next token is selected. The defaults sample from the unmodified softmax."""

    temperature: float = 1.0  # 0 selects the argmax
    top_k: int | None = None
    top_p: float = 1.0
    # Never select PAD, START or UNKNOWN, nor END as the first token (an empty sentence).
    suppress_special_tokens: bool = False

    # `controlled_decoding.generate_tokens` applies these. Tokens are the decoder's.
    # The guidance strength. None is the model's default for a requested mixture, and otherwise 0.
    strength: float | None = None
    prompt: tuple[int, ...] = ()  # the tokens that every sentence starts with
    min_tokens: int = 0  # after the prompt, without END
    max_tokens: int | None = None  # the same; `resolve_max_tokens` gives the default
    repetition_penalty: float = 1.0  # divides the probability of each token that has occurred
    # No sequence of this many tokens may occur twice. 0 is off, and None is the model's default.
    no_repeat_ngram: int | None = None

    @property
    def is_greedy(self) -> bool:
        """Whether tokens are selected without noise."""
        return self.temperature < _MIN_SAMPLING_TEMPERATURE

    def resolve_max_tokens(self, max_sequence_length: int) -> int:
        """Return `max_tokens`. The default leaves room for a whole sentence after `min_tokens`."""
        return self.max_tokens or self.min_tokens + max_sequence_length

    def select_tokens(self, logits: Tensor, uniform: Tensor, is_first_position: bool) -> Tensor:
        """Return the next token id of each sentence, (batch_size,).

        `logits` is (batch_size, vocabulary_size), and non-default settings modify it in place.
        `uniform` is (batch_size, 1, 2) noise for `sample_token_ids`.
        """
        if self.suppress_special_tokens:
            suppressed_ids = [PAD, START, UNKNOWN]
            if is_first_position:
                suppressed_ids.append(END)
            for token_id in suppressed_ids:
                logits[:, token_id].fill_(-math.inf)
        if self.is_greedy:
            return logits.max(1).indices
        top_k_ids = None
        if self.top_k is not None and self.top_k < logits.size(1):
            logits, top_k_ids = logits.topk(self.top_k)
        if self.temperature != 1:
            logits /= self.temperature
        columns = _sample_from_logits(logits, uniform, self.top_p)
        token_ids = columns if top_k_ids is None else top_k_ids.gather(1, columns)
        return token_ids[:, 0]


@fusible
def _sample_from_logits(logits: Tensor, uniform: Tensor, top_p: float) -> Tensor:
    probs = logits.softmax(1)
    return sample_token_ids(probs if top_p == 1 else apply_top_p(probs, top_p), uniform)


def append_output_layer(
    decode_step: DecoderStep, output_layer: Callable[[Tensor], Tensor]
) -> DecoderStep:
    """Convert a step function that outputs features to one that outputs logits."""

    def compute_logits(token_ids: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
        features, state = decode_step(token_ids, state)
        return output_layer(features), state

    return compute_logits


def decode_sequences(
    decode_step: DecoderStep,
    initial_state: DecoderState,
    rng: BatchRng,
    max_sequence_length: int,
    sampling_config: SamplingConfig = SamplingConfig(),
) -> tuple[TokenBatch, PositionCollector]:
    """Sample one sentence per row of `initial_state`, until END or `max_sequence_length` tokens.

    Return the sentences, in the padded layout if `rng.use_padded_layout` and otherwise in the
    packed one, and a function that arranges values recorded inside `decode_step` in that layout.
    """
    # (max_sequence_length, batch_size, 1, 2)
    noise = rng.sample_uniform(max_sequence_length, 1, 2).transpose(0, 1).contiguous()
    if rng.use_padded_layout:
        return _decode_padded(decode_step, initial_state, noise, sampling_config)
    return _decode_packed(decode_step, initial_state, noise, sampling_config)


def _decode_padded(
    decode_step: DecoderStep, state: DecoderState, noise: Tensor, sampling_config: SamplingConfig
) -> tuple[TokenBatch, PositionCollector]:
    """Decode all positions of all rows, which needs no device-to-host synchronization."""
    max_sequence_length, batch_size = noise.shape[:2]
    token_ids_by_position = [torch.full((batch_size,), START, device=noise.device)]
    for position in range(max_sequence_length):
        logits, state = decode_step(token_ids_by_position[-1], state)
        token_ids_by_position.append(
            sampling_config.select_tokens(logits, noise[position], position == 0)
        )
    tokens = torch.stack(token_ids_by_position, 1)
    column_indices = torch.arange(max_sequence_length + 1, device=noise.device)
    lengths = torch.where(tokens == END, column_indices, max_sequence_length).amin(1)
    tokens = tokens.where(column_indices <= lengths[:, None], PAD)
    return PaddedTokenBatch(tokens, lengths), stack_positions


def _decode_packed(
    decode_step: DecoderStep, state: DecoderState, noise: Tensor, sampling_config: SamplingConfig
) -> tuple[TokenBatch, PositionCollector]:
    """Decode with a shrinking batch: finished sentences are removed from `state`."""
    max_sequence_length, batch_size = noise.shape[:2]
    device = noise.device
    check_interval = EOS_CHECK_INTERVAL.get(device.type, 1)

    # These have one entry for each row of `state`. A finished row stays until the next check.
    token_ids = torch.full((batch_size,), START, device=device)
    active_rows = torch.arange(batch_size, device=device)
    is_unfinished = torch.ones(batch_size, dtype=torch.bool, device=device)
    step_outputs = []
    for position in range(max_sequence_length):
        logits, state = decode_step(token_ids, state)
        uniform = noise[position].index_select(0, active_rows)
        token_ids = sampling_config.select_tokens(logits, uniform, position == 0)
        step_outputs.append(
            (active_rows * max_sequence_length + position, token_ids, is_unfinished)
        )
        is_unfinished = is_unfinished & (token_ids != END)
        if (position + 1) % check_interval != 0:
            continue
        unfinished_indices = is_unfinished.nonzero()[:, 0]
        if len(unfinished_indices) == 0:
            break
        if len(unfinished_indices) < len(active_rows):
            active_rows = active_rows.index_select(0, unfinished_indices)
            token_ids = token_ids.index_select(0, unfinished_indices)
            is_unfinished = is_unfinished.index_select(0, unfinished_indices)
            state = tuple(tensor.index_select(0, unfinished_indices) for tensor in state)

    # For each decoded token, in decoding order: its index in a flattened
    # (batch_size, max_sequence_length) tensor, its id, and whether its sentence had not yet ended.
    flat_indices, token_ids, is_valid = map(torch.cat, zip(*step_outputs, strict=True))

    def scatter_to_padded(values: Tensor) -> Tensor:
        flat = values.new_zeros(batch_size * max_sequence_length).index_copy_(
            0, flat_indices, values
        )
        return flat.view(batch_size, max_sequence_length)

    mask = scatter_to_padded(is_valid)
    tokens = F.pad(scatter_to_padded(token_ids).where(mask, PAD), (1, 0), value=START)
    batch = TokenBatch.from_tensors(tokens, mask.sum(1), device)
    decoding_order = torch.arange(len(flat_indices), device=device)
    packed_order = batch.remove_padding(scatter_to_padded(decoding_order))

    def collect_positions(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([*tensors]).index_select(0, packed_order)

    return batch, collect_positions
