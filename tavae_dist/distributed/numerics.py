"""CUDA's process-wide numerical settings. Each context manager restores them on exit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def use_tf32(enabled: bool) -> Iterator[None]:
    """Allow or forbid TF32 in cuBLAS and cuDNN. By default torch allows it in cuDNN's LSTM."""
    matmul = torch.backends.cuda.matmul
    rnn: Any = torch.backends.cudnn.rnn  # its attributes are not annotated
    previous = matmul.fp32_precision, rnn.fp32_precision
    if (
        enabled
    ):  # torch.compile reads this legacy flag, and raises if it and fp32_precision disagree
        matmul.allow_tf32 = True
    matmul.fp32_precision = rnn.fp32_precision = "tf32" if enabled else "ieee"
    try:
        yield
    finally:
        if enabled:
            matmul.allow_tf32 = previous[0] == "tf32"
        matmul.fp32_precision, rnn.fp32_precision = previous


@contextmanager
def use_reproducible_numerics(device: torch.device) -> Iterator[None]:
    """On a GPU, use deterministic kernels and IEEE fp32. The CPU kernels in use need no setting."""
    if device.type != "cuda":
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic  # its attributes are not annotated
    previous = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    # Equivalent to use_deterministic_algorithms(True), which would import the compiler.
    torch.set_deterministic_debug_mode("error")
    settings.fill_uninitialized_memory = False  # filling would add a kernel to each allocation
    try:
        with use_tf32(False):
            yield
    finally:
        torch.set_deterministic_debug_mode(previous[0])
        settings.fill_uninitialized_memory = previous[1]
