"""A batch of sentences, with two layouts for its per-token tensors.

A per-token tensor has the shape (token_count, ...):

- In the packed layout it has one row for each predicted token, and none for padding.
- In the padded layout it has batch_size * sequence_length rows. Its shape does not depend on the
  sentence lengths, as a CUDA graph requires. The rows for padding hold arbitrary finite values,
  which `mask_padding`, `sum_per_sentence` and `to_padded` mask.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tavae_dist.data.corpus import IntArray
from tavae_dist.data.vocabulary import PAD
from tavae_dist.nn.transfer import copy_to_device


class TimeMajorLayout(NamedTuple):
    """A batch's layout for a loop over time steps, like that of a `PackedSequence`.

    Time step t processes the first `row_counts[t]` rows, and `row_counts` is non-increasing.
    """

    # Permutes a (batch_size, ...) tensor into the loop's row order.
    sort_rows: Callable[[Tensor], Tensor]
    # Maps (batch_size, sequence_length, ...) to (token_count, ...), ordered by time step.
    flatten_time_major: Callable[[Tensor], Tensor]
    row_counts: list[int]
    # Combines the (row_counts[t], ...) outputs of all time steps into a per-token tensor.
    collect_positions: Callable[[Sequence[Tensor]], Tensor]


@dataclass(frozen=True)
class TokenBatch(ABC):
    """Token ids, and conversions between per-sentence, padded and per-token tensors."""

    tokens: Tensor  # (batch_size, sequence_length + 1): START, the words, END, then PAD
    lengths: Tensor  # (batch_size,): the number of predicted tokens, which are the words and END

    @staticmethod
    def from_padded_array(padded_tokens: IntArray, device: torch.device) -> "PackedTokenBatch":
        """Build a batch from `padded_tokens`, which has the shape and content of `tokens`."""
        lengths = (padded_tokens[:, 1:] != PAD).sum(1)
        return PackedTokenBatch.from_host_lengths(copy_to_device(padded_tokens, device), lengths)

    @staticmethod
    def from_tensors(tokens: Tensor, lengths: Tensor, device: torch.device) -> "PackedTokenBatch":
        """Build a batch from `tokens` and `lengths`. Reading `lengths` synchronizes its device."""
        return PackedTokenBatch.from_host_lengths(tokens.to(device), lengths.cpu().numpy())

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def sequence_length(self) -> int:
        """The number of target positions per row, including padding: `tokens.size(1) - 1`."""
        return self.tokens.size(1) - 1

    @cached_property
    def targets(self) -> Tensor:
        """The ids of the tokens to predict, (token_count,)."""
        return self.remove_padding(self.tokens[:, 1:])

    def trim_padding(self) -> "TokenBatch":
        """Return the batch without the columns that hold only padding, if its layout allows it."""
        return self

    @property
    @abstractmethod
    def sequence_indices(self) -> Tensor:
        """The batch row of each token's sentence (not its position in it), (token_count,)."""

    @abstractmethod
    def remove_padding(self, x: Tensor) -> Tensor:
        """Convert (batch_size, sequence_length, ...) to a per-token tensor (token_count, ...).

        Only the packed layout drops the padding. The padded layout only flattens `x`, and retains
        the rows for padding until `mask_padding`, `sum_per_sentence` or `to_padded` masks them.
        """

    @abstractmethod
    def repeat_per_token(self, x: Tensor) -> Tensor:
        """Expand (batch_size, feature_count) to (token_count, feature_count)."""

    @abstractmethod
    def mask_padding(self, x: Tensor) -> Tensor:
        """Return `x` (token_count, ...) with zeros in the rows for padding."""

    @abstractmethod
    def sum_per_sentence(self, x: Tensor) -> Tensor:
        """Sum (token_count, ...) over the tokens of each sentence, to (batch_size, ...)."""

    @abstractmethod
    def to_padded(self, x: Tensor, length_multiple: int) -> Tensor:
        """Convert (token_count, feature_count) to (batch_size, padded_length, feature_count).

        Padding is zero, and padded_length is a multiple of `length_multiple`.
        """

    @abstractmethod
    def to_time_major(self) -> TimeMajorLayout:
        """Return the layout for a recurrent loop over this batch."""


@dataclass(frozen=True)
class PackedTokenBatch(TokenBatch):
    """A batch whose per-token tensors have no rows for padding."""

    # (token_count,): each token's index in a flattened (batch_size, sequence_length) tensor
    flat_indices: Tensor
    host_lengths: list[int]  # a copy of `lengths` that can be read without a device synchronization

    @classmethod
    def from_host_lengths(cls, tokens: Tensor, lengths: IntArray) -> "PackedTokenBatch":
        """Build a batch on the device of `tokens`, from (batch_size,) `lengths` on the host."""
        batch_size = len(lengths)
        flat_indices = np.flatnonzero(np.arange(tokens.size(1) - 1) < lengths[:, None])
        # Both arrays are transferred in one copy.
        buffer = copy_to_device(np.concatenate([lengths, flat_indices]), tokens.device)
        return cls(tokens, buffer[:batch_size], buffer[batch_size:], lengths.tolist())

    def trim_padding(self) -> "PackedTokenBatch":
        lengths = np.array(self.host_lengths)
        return self.from_host_lengths(self.tokens[:, : lengths.max() + 1], lengths)

    @cached_property
    def sequence_indices(self) -> Tensor:
        return self.flat_indices // self.sequence_length

    def remove_padding(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.flat_indices)

    def repeat_per_token(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sequence_indices)

    def mask_padding(self, x: Tensor) -> Tensor:
        return x

    def sum_per_sentence(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(self), *x.shape[1:]).index_add(0, self.sequence_indices, x)

    def to_padded(self, x: Tensor, length_multiple: int) -> Tensor:
        max_length = max(self.host_lengths)
        padded_length = math.ceil(max_length / length_multiple) * length_multiple
        indices = self.sequence_indices * padded_length + self.flat_indices % self.sequence_length
        padded = x.new_zeros(len(self) * padded_length, x.size(1)).index_copy(0, indices, x)
        return padded.view(len(self), padded_length, -1)

    def to_time_major(self) -> TimeMajorLayout:
        """Sort the sentences by descending length, so that the loop drops each after its end."""
        lengths = np.array(self.host_lengths)
        row_order = np.argsort(-lengths, kind="stable")
        is_token = np.arange(lengths.max())[:, None] < lengths[row_order]
        time_steps, sorted_rows = np.nonzero(is_token)
        time_major_indices = row_order[sorted_rows] * self.sequence_length + time_steps
        device = self.tokens.device
        sort_indices = copy_to_device(row_order, device)
        flatten_indices = copy_to_device(time_major_indices, device)
        collect_indices = copy_to_device(time_major_indices.argsort(), device)
        return TimeMajorLayout(
            sort_rows=lambda x: x[sort_indices],
            flatten_time_major=lambda x: x.flatten(0, 1).index_select(0, flatten_indices),
            row_counts=np.bincount(time_steps).tolist(),
            collect_positions=lambda outputs: torch.cat(list(outputs)).index_select(
                0, collect_indices
            ),
        )


@dataclass(frozen=True)
class PaddedTokenBatch(TokenBatch):
    """A batch whose per-token tensors have a row for every position, including padding."""

    @cached_property
    def mask(self) -> Tensor:
        """True for a predicted token and false for padding, (token_count,)."""
        return (
            torch.arange(self.sequence_length, device=self.tokens.device) < self.lengths[:, None]
        ).ravel()

    @cached_property
    def sequence_indices(self) -> Tensor:
        return (
            torch.arange(len(self) * self.sequence_length, device=self.tokens.device)
            // self.sequence_length
        )

    def remove_padding(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)

    def repeat_per_token(self, x: Tensor) -> Tensor:
        return self.remove_padding(x[:, None].expand(-1, self.sequence_length, -1))

    def mask_padding(self, x: Tensor) -> Tensor:
        mask_shape = [-1] + [1] * (x.dim() - 1)
        return x * self.mask.view(mask_shape)

    def sum_per_sentence(self, x: Tensor) -> Tensor:
        return self.mask_padding(x).unflatten(0, (len(self), self.sequence_length)).sum(1)

    def to_padded(self, x: Tensor, length_multiple: int) -> Tensor:
        padded = self.mask_padding(x).unflatten(0, (len(self), self.sequence_length))
        extra_length = -self.sequence_length % length_multiple
        return F.pad(padded, (0, 0, 0, extra_length)) if extra_length else padded

    def to_time_major(self) -> TimeMajorLayout:
        return TimeMajorLayout(
            sort_rows=lambda x: x,
            flatten_time_major=lambda x: x.transpose(0, 1).flatten(0, 1),
            row_counts=[len(self)] * self.sequence_length,
            collect_positions=stack_positions,
        )


def stack_positions(outputs: Sequence[Tensor]) -> Tensor:
    """Combine one (batch_size, ...) tensor per position into a padded (token_count, ...) tensor."""
    return torch.stack(list(outputs), 1).flatten(0, 1)
