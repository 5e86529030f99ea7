"""Mixed precision: bf16 for the large matrix products of a training step.

All other operators use the parameters' dtype. `torch.autocast` is used only inside a pretrained
model. Elsewhere it would also round the inputs of the Dirichlet distribution and of the flow.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor, nn

_BF16_ENABLED = ContextVar("bf16_enabled", default=False)

LstmState = tuple[Tensor, Tensor]  # hidden and cell state, each (1, batch_size, hidden_size)


@contextmanager
def use_precision(precision: str) -> Iterator[None]:
    """Make bfloat16 the compute dtype in this context if `precision` is "bf16".

    Only the forward pass needs the context: the backward pass uses the saved tensors' dtype.
    """
    token = _BF16_ENABLED.set(precision == "bf16")
    try:
        yield
    finally:
        _BF16_ENABLED.reset(token)


def cast_to_compute_dtype(x: Tensor) -> Tensor:
    """Return `x` as bfloat16 inside `use_precision("bf16")`, and unchanged otherwise."""
    return x.bfloat16() if _BF16_ENABLED.get() else x


def use_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context that applies the compute dtype to a library's model."""
    if not _BF16_ENABLED.get():
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)  # for CUDA graphs


def run_lstm(lstm: nn.LSTM, x: Tensor, state: LstmState | None = None) -> tuple[Tensor, LstmState]:
    """Return `lstm(x, state)`, computed in the compute dtype and cast to the dtype of `x`.

    `lstm` must have one layer, one direction and `batch_first=True`. `x` is
    (batch_size, sequence_length, input_size), and the output (batch_size, sequence_length,
    hidden_size).
    """
    if not _BF16_ENABLED.get():
        return lstm(x, state)
    # cuDNN expects the weights to be views of one buffer. They are passed to `torch.lstm` directly:
    # assigning them to `lstm` would make it reallocate its parameters afterwards, and a CUDA graph
    # would continue to update the old memory.
    parameters = list(lstm.parameters())
    buffer = cast_to_compute_dtype(torch.cat([parameter.flatten() for parameter in parameters]))
    views = buffer.split([parameter.numel() for parameter in parameters])
    weights = [view.view_as(parameter) for view, parameter in zip(views, parameters, strict=True)]
    if state is None:
        zeros = x.new_zeros(1, len(x), lstm.hidden_size)
        state = zeros, zeros
    initial_state = [cast_to_compute_dtype(tensor) for tensor in state]
    outputs, hidden, cell = torch.lstm(
        cast_to_compute_dtype(x),
        initial_state,
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=lstm.training,
        bidirectional=False,
        batch_first=True,
    )
    return outputs.to(x.dtype), (hidden.to(x.dtype), cell.to(x.dtype))
