"""A check that a model fits in this machine's memory, made while the model is built.

Linux grants allocations that it cannot back, and kills the process when it writes to them.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

import psutil
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The name of the limit file by controller list, which is empty in cgroup v2.
_CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


@contextmanager
def limit_parameter_memory(copy_count: int) -> Iterator[None]:
    """Raise `MemoryError` if the parameters that are created in this context exceed the memory.

    Each counts once when it is registered, which precedes the first write to its pages. On exit,
    when it is known which ones are frozen, the others count `copy_count` times.
    """
    available_bytes = measure_available_memory()
    # By module id and name, so that a parameter that is replaced or deleted no longer counts.
    parameters: WeakValueDictionary[tuple[int, str], nn.Parameter] = WeakValueDictionary()

    def check_memory(trainable_copy_count: int) -> None:
        required_bytes = sum(
            parameter.nbytes * (trainable_copy_count if parameter.requires_grad else 1)
            for parameter in set(parameters.values())  # a tied parameter is registered twice
            if not parameter.is_meta
        )
        if required_bytes > available_bytes:
            raise MemoryError(
                f"the model needs at least {required_bytes / 2**30:.1f} GiB, but "
                f"{available_bytes / 2**30:.1f} GiB are available"
            )

    def add_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        parameters[id(module), name] = parameter
        check_memory(1)

    with register_module_parameter_registration_hook(add_parameter):
        yield
    check_memory(copy_count)


def measure_available_memory() -> int:
    """Return the available bytes of RAM and swap, within the limit of a SLURM job or container."""
    ram_bytes: int = min([psutil.virtual_memory().available, *_read_cgroup_limits()])
    return ram_bytes + psutil.swap_memory().free


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits of this process's cgroup and its ancestors, in bytes."""
    limits = []
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, group_path = line.split(":", 2)
            if file_name := _CGROUP_LIMIT_FILES.get(controllers):
                group = Path(group_path.lstrip("/"))
                for ancestor in (group, *group.parents):
                    limit_file = _CGROUP_ROOT / controllers / ancestor / file_name
                    with suppress(OSError, ValueError):  # "max" means no limit
                        limits.append(int(limit_file.read_text()))
    return limits
