"""The CUDA streams on which runs train."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


@contextmanager
def use_capturable_stream(device: torch.device) -> Iterator[None]:
    """Switch to a side stream if the default stream, which CUDA cannot capture, is current."""
    if device.type != "cuda" or torch.cuda.current_stream() != torch.cuda.default_stream():
        yield
        return
    stream = get_stream(device, 0)
    stream.wait_stream(torch.cuda.default_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.default_stream().wait_stream(stream)


@cache
def get_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    """Return a cached stream, because each one holds allocator memory and a cuBLAS workspace."""
    return torch.cuda.Stream(device)
