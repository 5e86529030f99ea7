"""Access to the pretrained decoders inside a model, and to the calls of their blocks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from tavae_dist.errors import InputError
from tavae_dist.nn.pretrained_decoder import PretrainedDecoder


def list_pretrained_decoders(model: nn.Module) -> list[PretrainedDecoder]:
    return [module for module in model.modules() if isinstance(module, PretrainedDecoder)]


def list_decoder_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the transformer blocks of the pretrained decoders in `model`, if it has any."""
    decoders = list_pretrained_decoders(model)
    blocks = [block for decoder in decoders for block in decoder.blocks]
    if decoders and not blocks:
        raise InputError(
            "strategy.gradient_checkpointing and strategy.zero=3 do not support the architecture "
            "of model.pretrained, because transformers does not mark its blocks."
        )
    return blocks


@contextmanager
def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make `module(*args, **kwargs)` call `wrapper(forward, *args, **kwargs)` in this context.

    In nested contexts, the wrapper of the innermost one is called first.
    """
    forward = module.forward
    module.forward = partial(wrapper, forward)
    try:
        yield
    finally:
        module.forward = forward
