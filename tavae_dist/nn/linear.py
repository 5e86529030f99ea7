"""Forward and backward kernels for a linear layer with many output features.

On the CPU the matrix products run as 1x1 convolutions, which torch dispatches to oneDNN. oneDNN
uses AVX-512 on AMD processors too, and is then twice as fast as MKL, which `torch.mm` uses. With
AVX2 it is faster only in the forward pass.

In this module `x` is (row_count, in_features), `weight` is (out_features, in_features), `bias` is
(out_features,), and the output and `grad_output` are (row_count, out_features).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tavae_dist.nn.precision import cast_to_compute_dtype

# Dilation does not change the result of a 1x1 convolution. It is set because torch does not
# dispatch an undilated 1x1 convolution to oneDNN when it has one thread.
_DILATION = (2, 2)
_SMALL_INPUT_ROW_COUNT = 200
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `F.linear(x, weight, bias)`, with the matrix product in the compute dtype."""
    x, weight = cast_to_compute_dtype(x), cast_to_compute_dtype(weight)
    if x.dtype != bias.dtype:
        return F.linear(x, weight).to(bias.dtype).add_(bias)
    if not _can_use_onednn(x):
        return F.linear(x, weight, bias)
    if len(x) < _SMALL_INPUT_ROW_COUNT:
        # oneDNN repacks the convolution kernel on every call, so use the smaller matrix as kernel.
        return _apply_convolution(weight, x, None).T.contiguous().add_(bias)
    return _apply_convolution(x, weight, bias)


def compute_input_gradient(grad_output: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Return the gradient with respect to `x`."""
    if not (_HAS_AVX512 and _can_use_onednn(x)):
        return (grad_output.to(weight.dtype) @ weight).to(grad_output.dtype)
    grad_image, _, _ = _compute_convolution_gradients(grad_output, x, weight, [True, False, False])
    return _from_image(grad_image)


def compute_weight_gradients(
    grad_output: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients with respect to the weight and the bias."""
    if not (_HAS_AVX512 and _can_use_onednn(x)):
        return (grad_output.T.to(x.dtype) @ x).to(grad_output.dtype), grad_output.sum(0)
    _, grad_kernel, grad_bias = _compute_convolution_gradients(
        grad_output, x, weight, [False, True, True]
    )
    return grad_kernel.flatten(1), grad_bias


# Saves 7% of the CPU time of `tavae bench ctermgan-adversarial`, compared with dense products.
def compute_sparse_gradients(
    grad_values: Tensor, columns: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients with respect to `x`, the weight and the bias, for a sparse gradient.

    The output's gradient is `grad_values` at the indices `columns`, and zero elsewhere. Both are
    (row_count, entries_per_row).
    """
    x = x.to(grad_values.dtype)
    weight = weight.to(grad_values.dtype).detach().requires_grad_()
    # With the sparse gradient as G, `embedding_bag` computes G @ weight, and its backward G.T @ x.
    with torch.enable_grad():
        grad_x = F.embedding_bag(columns, weight, per_sample_weights=grad_values, mode="sum")
    (grad_weight,) = torch.autograd.grad(grad_x, weight, x)
    grad_bias = grad_values.new_zeros(len(weight))
    grad_bias.index_add_(0, columns.flatten(), grad_values.flatten())
    return grad_x.detach(), grad_weight, grad_bias


# Saves 4% of the CPU time of `tavae bench ctermgan-adversarial`, compared with recomputing.
class LinearWithCachedOutput(torch.autograd.Function):
    """A linear layer that returns `output`, its precomputed result, and has the usual gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, output: Tensor) -> Tensor:
        ctx.save_for_backward(cast_to_compute_dtype(x), cast_to_compute_dtype(weight))
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        grad_x = compute_input_gradient(grad_output, x, weight)
        grad_weight, grad_bias = compute_weight_gradients(grad_output, x, weight)
        return grad_x, grad_weight, grad_bias, None


def _can_use_onednn(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _to_image(x: Tensor) -> Tensor:
    """View (row_count, channel_count) as a channels-last (1, channel_count, 1, row_count) image."""
    return x.contiguous()[None, None].permute(0, 3, 1, 2)


def _from_image(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(0, 2)


def _apply_convolution(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    return _from_image(F.conv2d(_to_image(x), kernel[:, :, None, None], bias, dilation=_DILATION))


def _compute_convolution_gradients(
    grad_output: Tensor, x: Tensor, weight: Tensor, output_mask: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return those gradients of the image, the kernel and the bias that `output_mask` selects."""
    return torch.ops.aten.convolution_backward(
        _to_image(grad_output),
        _to_image(x),
        weight[:, :, None, None],
        bias_sizes=[len(weight)],
        stride=[1, 1],
        padding=[0, 0],
        dilation=_DILATION,
        transposed=False,
        output_padding=[0, 0],
        groups=1,
        output_mask=output_mask,
    )
