"""Counters, for any device, of what limits a step on a GPU: kernel launches and host reads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_SYNCHRONIZING_FUNCTIONS = {
    "item",
    "tolist",
    "numpy",
    "nonzero",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}


class OperatorCounts(TypedDict):
    operator_calls: int  # ATen operators, except views, which launch no kernel
    host_reads: int  # calls that need a device-to-host synchronization on a GPU


@contextmanager
def count_operators() -> Iterator[OperatorCounts]:
    """Yield counts that every torch call inside the context updates."""
    counts = OperatorCounts(operator_calls=0, host_reads=0)

    class OperatorCounter(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if not func.is_view:
                counts["operator_calls"] += 1
            return func(*args, **kwargs or {})

    class HostReadCounter(TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func.__name__ in _SYNCHRONIZING_FUNCTIONS:
                counts["host_reads"] += 1
            return func(*args, **kwargs or {})

    with OperatorCounter(), HostReadCounter():
        yield counts
