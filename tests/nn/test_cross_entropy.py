"""The hand-written backward pass of the cross-entropy against autograd."""

import pytest
import torch
import torch.nn.functional as F

from tavae_dist.nn.cross_entropy import (
    SoftmaxInputs,
    attach_gradients,
    compute_linear_cross_entropy,
)


def build_inputs(has_target_logits):
    torch.manual_seed(0)
    hidden, weight, bias, target_logits = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(9, 4), (13, 4), (13,), (9,)]
    )
    targets = torch.randint(13, (9,))
    return SoftmaxInputs(
        hidden, weight, bias, targets, target_logits if has_target_logits else None
    )


@pytest.mark.parametrize("has_target_logits", [False, True])
@pytest.mark.parametrize("used_outputs", [["nll"], ["deltas"], ["nll", "deltas"]])
def test_outputs_and_gradients_match_autograd(used_outputs, has_target_logits):
    inputs = build_inputs(has_target_logits)
    sampled_columns = torch.randint(13, (9, 5))
    sampled_columns[:4, 0] = inputs.targets[:4]
    grad_outputs = {"nll": torch.randn(9).double(), "deltas": torch.randn(9, 5).double()}
    leaves = [x for x in inputs if x is not None and x.requires_grad]

    def compute_results(nll, deltas):
        outputs = {"nll": nll, "deltas": deltas}
        loss = sum((outputs[name] * grad_outputs[name]).sum() for name in used_outputs)
        return outputs, torch.autograd.grad(loss, leaves)

    logits = F.linear(inputs.hidden, inputs.weight, inputs.bias)
    if has_target_logits:
        logits = logits.scatter(1, inputs.targets[:, None], inputs.target_logits[:, None])
    expected = compute_results(
        F.cross_entropy(logits, inputs.targets, reduction="none"),
        (logits - logits.detach()).gather(1, sampled_columns),
    )
    actual = compute_results(
        *attach_gradients(inputs, compute_linear_cross_entropy(inputs), sampled_columns)
    )
    torch.testing.assert_close(actual, expected)


def test_logits_probabilities_and_gradient_use_one_buffer():
    inputs = build_inputs(has_target_logits=False)
    buffer = F.linear(inputs.hidden, inputs.weight, inputs.bias).detach()
    probs = buffer.softmax(1)
    nll, _ = attach_gradients(inputs, compute_linear_cross_entropy(inputs, buffer))
    torch.testing.assert_close(buffer, probs)
    nll.sum().backward()
    torch.testing.assert_close(buffer, probs - F.one_hot(inputs.targets, 13))
