"""Train topic-controllable text generators. `load` returns a trained model."""

import importlib
from typing import TYPE_CHECKING, Any

from tavae_dist.errors import InputError

if TYPE_CHECKING:
    from tavae_dist.api import (
        Example,
        Examples,
        Inference,
        Model,
        Samples,
        SampleStream,
        Topic,
        load,
    )

__version__ = "0.1.0"
__all__ = [
    "Example",
    "Examples",
    "Inference",
    "InputError",
    "Model",
    "SampleStream",
    "Samples",
    "Topic",
    "load",
]


def __getattr__(name: str) -> Any:
    """Import `tavae_dist.api` on first use, because it loads torch and many commands do not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("tavae_dist.api"), name)
