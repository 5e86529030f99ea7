"""A linear layer and a softmax cross-entropy that share one (token_count, class_count) buffer.

The buffer holds the logits, then the probabilities, then the gradient of the logits. Autograd
cannot record these in-place operations, so the computation has two steps:

1. `compute_linear_cross_entropy` runs the forward pass without autograd. The caller may
   sample from its result.
2. `attach_gradients` adds the result to the autograd graph, with a hand-written backward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tavae_dist.nn.linear import (
    apply_linear,
    compute_input_gradient,
    compute_sparse_gradients,
    compute_weight_gradients,
)
from tavae_dist.nn.precision import cast_to_compute_dtype


class SoftmaxInputs(NamedTuple):
    """The arguments of `F.cross_entropy(F.linear(hidden, weight, bias), targets)`."""

    hidden: Tensor  # (token_count, hidden_size)
    weight: Tensor  # (class_count, hidden_size)
    bias: Tensor  # (class_count,)
    targets: Tensor  # (token_count,): class indices
    # (token_count,): replaces the logit in each token's target column, for the sampled softmax
    target_logits: Tensor | None = None


class SoftmaxResult(NamedTuple):
    """The results of the forward pass, and the tensors that the backward pass needs."""

    nll: Tensor  # (token_count,), without a gradient
    probs: Tensor  # (token_count, class_count): the shared buffer
    hidden: Tensor  # in the compute dtype
    weight: Tensor  # in the compute dtype
    target_columns: Tensor  # (token_count, 1)


@torch.no_grad()
def compute_linear_cross_entropy(
    inputs: SoftmaxInputs, logits: Tensor | None = None
) -> SoftmaxResult:
    """Return the class probabilities and the negative log-likelihood of each target.

    `logits` (token_count, class_count) is the linear layer's output, if the caller already has it.
    It is overwritten with the probabilities.
    """
    hidden = cast_to_compute_dtype(inputs.hidden)
    weight = cast_to_compute_dtype(inputs.weight)
    target_columns = inputs.targets[:, None]
    if logits is None:
        logits = apply_linear(hidden, weight, inputs.bias)
    if inputs.target_logits is not None:
        logits.scatter_(1, target_columns, inputs.target_logits[:, None])
    # The target's probability may underflow, so its logarithm is computed from the largest one:
    # log p(target) = log max(p) - (max(logits) - logits[target]).
    distance_to_max = logits.amax(1) - logits.gather(1, target_columns)[:, 0]
    probs = torch.softmax(logits, 1, out=logits)
    nll = distance_to_max - probs.amax(1).log()
    return SoftmaxResult(nll, probs, hidden, weight, target_columns)


def attach_gradients(
    inputs: SoftmaxInputs, result: SoftmaxResult, sampled_columns: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `nll` and `straight_through_logits`, both differentiable with respect to `inputs`.

    `nll` (token_count,) equals `result.nll`. `straight_through_logits` (token_count, sample_count)
    equals `(logits - logits.detach()).gather(1, sampled_columns)`: it is zero, and passes its
    gradient to the logits of the sampled classes.

    The backward pass overwrites `result.probs`, so it can run only once.
    """
    if sampled_columns is None:
        sampled_columns = result.target_columns[:, :0]
    return _LinearCrossEntropyGradient.apply(
        inputs.hidden, inputs.weight, inputs.bias, inputs.target_logits, result, sampled_columns
    )


class _LinearCrossEntropyGradient(torch.autograd.Function):
    """The backward pass of `compute_linear_cross_entropy`.

    `forward` computes nothing. Its first four arguments are the tensors that receive gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        target_logits: Tensor | None,
        result: SoftmaxResult,
        sampled_columns: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)  # the gradient of an unused output is None, not zeros
        ctx.has_target_logits = target_logits is not None
        ctx.save_for_backward(
            result.hidden, result.weight, result.probs, result.target_columns, sampled_columns
        )
        return result.nll.detach(), result.probs.new_zeros(sampled_columns.shape)

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_nll: Tensor | None, grad_sampled_logits: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, probs, target_columns, sampled_columns = ctx.saved_tensors
        if grad_nll is None and grad_sampled_logits is not None and not ctx.has_target_logits:
            # The loss does not use `nll`, so only the sampled columns have a gradient.
            gradients = compute_sparse_gradients(
                grad_sampled_logits, sampled_columns, hidden, weight
            )
            return *gradients, None, None, None

        grad_logits = _convert_probs_to_gradient(
            probs, target_columns, grad_nll, sampled_columns, grad_sampled_logits
        )
        grad_target_logits = None
        if ctx.has_target_logits:  # the target columns did not come from the linear layer
            grad_target_logits = grad_logits.gather(1, target_columns)[:, 0]
            grad_logits.scatter_(1, target_columns, 0)
        grad_hidden = compute_input_gradient(grad_logits, hidden, weight)
        grad_weight = grad_bias = None
        if any(ctx.needs_input_grad[1:3]):  # LoRA training freezes the output layer
            grad_weight, grad_bias = compute_weight_gradients(grad_logits, hidden, weight)
        return grad_hidden, grad_weight, grad_bias, grad_target_logits, None, None


def _convert_probs_to_gradient(
    probs: Tensor,
    target_columns: Tensor,
    grad_nll: Tensor | None,
    sampled_columns: Tensor,
    grad_sampled_logits: Tensor | None,
) -> Tensor:
    """Overwrite `probs` with the gradient of the logits, and return it.

    The gradient is `grad_nll * (probs - one_hot(targets))` plus `grad_sampled_logits` at
    `sampled_columns`.
    """
    grad_nll = probs.new_zeros(len(probs), 1) if grad_nll is None else grad_nll[:, None]
    columns, values = target_columns, -grad_nll
    if grad_sampled_logits is not None:
        columns = torch.cat([columns, sampled_columns], 1)
        values = torch.cat([values, grad_sampled_logits], 1)
    grad_logits = probs.mul_(grad_nll)
    # Use flat indices: a deterministic scatter on a GPU sorts its indices once per dimension.
    row_starts = torch.arange(0, probs.numel(), probs.size(1), device=probs.device)
    grad_logits.view(-1).index_add_(0, (row_starts[:, None] + columns).ravel(), values.ravel())
    return grad_logits
