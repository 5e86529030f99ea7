"""Asynchronous host-to-device copies."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def copy_to_device(
    array: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Return a copy of `array` on `device`, without synchronizing the host with the device."""
    tensor = torch.from_numpy(array.copy()).to(dtype=dtype)  # `array` may be read-only
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # a copy from pageable memory may wait for queued kernels
    return tensor.to(device, non_blocking=True)
