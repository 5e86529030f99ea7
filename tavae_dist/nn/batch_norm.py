"""Batch normalization whose evaluation statistics are calibrated at the current weights.

Running averages are not used, because they lag: the loss does not constrain the input's mean, which
drifts by more than the input's standard deviation during training.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


def build_batch_norm(feature_count: int) -> nn.BatchNorm1d:
    """Return a layer whose running statistics change only in `calibrate_batch_norm`."""
    return nn.BatchNorm1d(feature_count, momentum=0.0)


@contextmanager
def calibrate_batch_norm(model: nn.Module) -> Iterator[None]:
    """Set the running statistics of each `BatchNorm1d` in `model` from its input in this context.

    Gradients are disabled in the context.
    """
    with ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d):
                hooks.enter_context(module.register_forward_pre_hook(_set_running_statistics))
        yield


def _set_running_statistics(norm: nn.BatchNorm1d, inputs: tuple[Tensor]) -> None:
    assert norm.running_var is not None and norm.running_mean is not None
    variance, mean = torch.var_mean(inputs[0], 0, correction=0)
    norm.running_var.copy_(variance)
    norm.running_mean.copy_(mean)
