"""A CPU emulation of a CUDA graph, to test without a GPU that an update can be captured."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CpuGraph(TorchDispatchMode):
    """Records ATen calls with their tensors and scalars, and replays them in the same memory.

    As in a CUDA graph, a replay runs no Python, so a scalar, shape or branch that should have
    changed makes it differ from eager execution. Unlike CUDA capture, recording also executes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Callable[..., Any], Any, Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.index.Tensor:  # its tags apply only to boolean indices
            is_synchronizing = any(
                index is not None and index.dtype == torch.bool for index in args[1]
            )
        else:
            is_synchronizing = bool(_SYNCHRONIZING_TAGS.intersection(op.tags))
        if is_synchronizing:
            raise RuntimeError(f"{op} is_synchronizing with the host, which graph capture forbids")
        result = op(*args, **(kwargs or {}))
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self._calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self) -> None:
        for op, args, kwargs, recorded_result in self._calls:
            result = op(*args, **kwargs)
            for target, source in zip(
                tree_leaves(recorded_result), tree_leaves(result), strict=True
            ):
                if isinstance(target, Tensor) and target.data_ptr() != source.data_ptr():
                    target.copy_(source)
