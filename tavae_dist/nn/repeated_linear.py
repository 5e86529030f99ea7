"""A linear layer for use inside a loop over time steps."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tavae_dist.nn.linear import compute_weight_gradients
from tavae_dist.nn.precision import cast_to_compute_dtype

# The (grad_output, input) pair of each call, appended during the backward pass.
CallRecords = list[tuple[Tensor, Tensor]]


class RepeatedLinear:
    """A wrapper of `layer` for one forward pass that calls it many times.

    It computes the weight gradient of all calls in one matmul. Autograd would compute and
    accumulate a full weight gradient for the few rows of each call.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self._weight = cast_to_compute_dtype(layer.weight.detach())
        self._bias = None if layer.bias is None else cast_to_compute_dtype(layer.bias.detach())
        self._records: CallRecords = []
        self._autograd_dependency: Tensor | None = None
        if torch.is_grad_enabled() and layer.weight.requires_grad:
            self._autograd_dependency = WeightGradientAccumulator.apply(
                layer.weight, layer.bias, self._records
            )

    def __call__(self, x: Tensor) -> Tensor:
        """Map `x` (row_count, in_features) to (row_count, out_features)."""
        inputs = cast_to_compute_dtype(x)
        if self._autograd_dependency is None:
            return F.linear(inputs, self._weight, self._bias).to(x.dtype)
        return _LinearWithDeferredWeightGradient.apply(
            inputs, self._autograd_dependency, self._weight, self._bias, self._records
        ).to(x.dtype)


class _LinearWithDeferredWeightGradient(torch.autograd.Function):
    """One call of the layer. Its backward pass computes only the gradient of the input."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        autograd_dependency: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        records: CallRecords,
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.records = weight, records
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        ctx.records.append((grad_output, x))
        grad_x = grad_output @ ctx.weight if ctx.needs_input_grad[0] else None
        return grad_x, None, None, None, None


class WeightGradientAccumulator(torch.autograd.Function):
    """The autograd node that computes the weight gradient of all calls in one matmul.

    Each call depends on this node's empty output, so this node's backward runs after theirs.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, records: CallRecords) -> Tensor:
        ctx.weight, ctx.records = weight, records
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_outputs = torch.cat([grad_output for grad_output, _ in ctx.records])
        inputs = torch.cat([x for _, x in ctx.records])
        ctx.records.clear()
        grad_weight, grad_bias = compute_weight_gradients(
            grad_outputs.to(ctx.weight.dtype), inputs, ctx.weight
        )
        return grad_weight, grad_bias if ctx.needs_input_grad[1] else None, None
