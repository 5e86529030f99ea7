"""The linear layer's kernels against autograd."""

import pytest
import torch

from tavae_dist.nn import linear


@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("row_count", [3, 250])
def test_all_kernels_match_autograd(row_count, has_avx512, monkeypatch):
    monkeypatch.setattr(linear, "_HAS_AVX512", has_avx512)
    torch.manual_seed(0)
    x = torch.randn(row_count, 7, requires_grad=True)
    weight = torch.randn(40, 7, requires_grad=True)
    bias = torch.randn(40, requires_grad=True)
    columns, grad_values = torch.randint(40, (row_count, 5)), torch.randn(row_count, 5)
    grad_output = torch.zeros(row_count, 40).scatter_add_(1, columns, grad_values)
    expected_output = x @ weight.T + bias
    expected_gradients = torch.autograd.grad(expected_output, [x, weight, bias], grad_output)

    for output in (
        linear.apply_linear(x, weight, bias),
        linear.LinearWithCachedOutput.apply(x, weight, bias, expected_output.detach()),
    ):
        gradients = torch.autograd.grad(output, [x, weight, bias], grad_output)
        torch.testing.assert_close(output, expected_output, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-4)
    sparse_gradients = linear.compute_sparse_gradients(grad_values, columns, x, weight)
    torch.testing.assert_close(sparse_gradients, expected_gradients, rtol=1e-4, atol=1e-4)
