"""The token arrays of a training batch on the host, and their `TokenBatch` on the device."""

import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from tavae_dist.data.corpus import IntArray, Split
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.nn.token_batch import PaddedTokenBatch, TokenBatch


def round_to_bucket(sequence_length: int) -> int:
    """Round `sequence_length` up to a multiple of 4 if it is at most 32, of 8 if at most 64, etc.

    Each length needs its own CUDA graph. Sentences of up to 95 words need 14 graphs.
    """
    spacing = max(4, 2 ** ((sequence_length - 1).bit_length() - 3))
    return math.ceil(sequence_length / spacing) * spacing


def count_tokens(split: Split, indices: IntArray) -> IntArray:
    """Return the (sentence_count,) numbers of predicted tokens: each sentence's words and END."""
    return split.offsets[indices + 1] - split.offsets[indices] + 1


def select_sequence_length(
    split: Split, indices: IntArray, dist_context: DistributedContext
) -> int:
    """Return the padded length. `indices` is the global batch, so it is equal on all ranks."""
    sequence_length = int(count_tokens(split, indices).max())
    return round_to_bucket(sequence_length) if dist_context.pads_batches else sequence_length


def load_token_arrays(
    split: Split, indices: IntArray, sequence_length: int, key_prefix: str = ""
) -> dict[str, IntArray]:
    """Return `tokens` (batch_size, sequence_length + 1) and `lengths` (batch_size,)."""
    return {
        f"{key_prefix}tokens": split.to_padded_array(indices, sequence_length),
        f"{key_prefix}lengths": count_tokens(split, indices).astype(np.int64),
    }


def build_token_batch(
    tensors: Mapping[str, Tensor], dist_context: DistributedContext, key_prefix: str = ""
) -> TokenBatch:
    """Wrap the device copies of `load_token_arrays`'s result in the layout of `dist_context`."""
    tokens, lengths = tensors[f"{key_prefix}tokens"], tensors[f"{key_prefix}lengths"]
    if dist_context.pads_batches:
        return PaddedTokenBatch(tokens, lengths)
    return TokenBatch.from_tensors(tokens, lengths, dist_context.device)
