"""A bidirectional LSTM that encodes each sentence as one vector."""

from typing import Any

import torch
from torch import Tensor, nn

from tavae_dist.nn.precision import run_lstm


class BiLstm(nn.Module):
    """A bidirectional LSTM, implemented as two unidirectional LSTMs over padded input.

    `nn.LSTM(bidirectional=True)` would require a `PackedSequence`, which cannot use oneDNN and
    needs the lengths on the host.
    """

    def __init__(self, embedding_size: int, hidden_size: int) -> None:
        super().__init__()
        # The left-to-right and the right-to-left LSTM. The names are `state_dict` keys.
        self.forwards = nn.LSTM(embedding_size, hidden_size, batch_first=True)
        self.backwards = nn.LSTM(embedding_size, hidden_size, batch_first=True)

    def forward(self, embedded: Tensor, lengths: Tensor) -> Tensor:
        """Return the final hidden states of both directions, (batch_size, 2 * hidden_size).

        `embedded` is (batch_size, sequence_length, embedding_size), padded on the right, and
        `lengths` is (batch_size,).
        """
        positions = torch.arange(embedded.size(1), device=lengths.device)
        distance_to_end = lengths[:, None] - 1 - positions  # negative for padding
        reversed_positions = torch.where(distance_to_end >= 0, distance_to_end, positions)
        reversed_embedded = _ReverseSequences.apply(embedded, reversed_positions)
        left_to_right, _ = run_lstm(self.forwards, embedded)
        right_to_left, _ = run_lstm(self.backwards, reversed_embedded)
        outputs = torch.cat([left_to_right, right_to_left], 2)
        # Select the last position with a mask. The gradient of indexing is a scatter, which is slow
        # with deterministic algorithms.
        return (outputs * (distance_to_end == 0)[..., None]).sum(1)


class _ReverseSequences(torch.autograd.Function):
    """A gather along dimension 1 by `reversed_positions`, (batch_size, sequence_length).

    The permutation is its own inverse, so the backward pass is the same gather, not a scatter.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, reversed_positions: Tensor) -> Tensor:
        ctx.index = reversed_positions[..., None].expand_as(x)
        return x.gather(1, ctx.index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output.gather(1, ctx.index), None
