"""Gradient checkpointing: a block's activations are recomputed in `backward`, not stored."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tavae_dist.training.pretrained import list_decoder_blocks, wrap_forward


@contextmanager
def use_gradient_checkpointing(model: nn.Module) -> Iterator[None]:
    """Checkpoint each block of the pretrained decoders in `model`.

    transformers' own switch is not used, because it also disables the attention cache of the
    sampling inside a training step.
    """
    with ExitStack() as stack:
        for block in list_decoder_blocks(model):
            stack.enter_context(wrap_forward(block, _call_with_checkpoint))
        yield


def _call_with_checkpoint(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The blocks have no dropout, so they draw no random numbers.
    return checkpoint(
        partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False
    )
