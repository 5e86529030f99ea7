"""Opt-in kernel fusion: `torch.compile` for functions that consist of many small operators."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

log = logging.getLogger(__name__)

COMPILE_FAILURE_MESSAGE = "torch.compile failed, so training uses unfused kernels"
_FUSION_ENABLED = ContextVar("fusion_enabled", default=False)
# Tolerances for the norm of the difference between a compiled and an eager result.
_RELATIVE_TOLERANCE = 1e-2
_ABSOLUTE_TOLERANCE = 1e-5
_RECOMPILE_LIMIT = 10_000  # a process may train many model sizes, and each compiles separately
_failed_functions: set[Callable[..., Any]] = set()
_verified_calls: set[Hashable] = set()


def fusible[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` so that it runs compiled inside `use_fusion`, and eagerly elsewhere.

    Each combination of input shapes compiles separately, so the shapes must not depend on the
    batch's sequence length. Dynamic shapes are disabled: their kernels depend on the first shape
    that the process sees, so a resumed run would round differently.

    `function` must be pure. Its arguments may be tensors, constants, modules and containers of
    them. If compilation fails, or the compiled results differ from the eager ones, it runs eagerly.
    """

    @wraps(function)
    def call_compiled_or_eager(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_fusing() and function not in _failed_functions:
            try:
                _verify_compiled_function(function, args, kwargs)
                return _compile_function(function)(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # Triton needs a C compiler and a recent GPU
                log.warning("%s for %s: %s", COMPILE_FAILURE_MESSAGE, function.__qualname__, error)
                _failed_functions.add(function)
        return function(*args, **kwargs)

    return call_compiled_or_eager


def is_fusing() -> bool:
    """Return whether the caller is inside `use_fusion` and not being traced by the compiler."""
    return not torch.compiler.is_compiling() and _FUSION_ENABLED.get()


@contextmanager
def use_fusion() -> Iterator[None]:
    """Run `fusible` functions compiled in this context."""
    token = _FUSION_ENABLED.set(True)
    try:
        yield
    finally:
        _FUSION_ENABLED.reset(token)


def _verify_compiled_function(function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Raise `RuntimeError` if compiled and eager results differ. Check once per set of shapes.

    `torch.compile` can silently generate wrong code, as torch 2.11 and 2.16 do in some backward
    passes of `diagonal`.
    """
    leaves = tree_leaves((args, kwargs))
    shapes = [(x.shape, x.requires_grad) for x in leaves if isinstance(x, Tensor)]
    call_signature = (function, torch.is_grad_enabled(), *shapes)
    if call_signature in _verified_calls:
        return
    args, kwargs = tree_map_only(
        Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), (args, kwargs)
    )
    compiled_results = _compute_outputs_and_gradients(_compile_function(function), args, kwargs)
    eager_results = _compute_outputs_and_gradients(function, args, kwargs)
    if not all(_is_close(*pair) for pair in zip(compiled_results, eager_results, strict=True)):
        raise RuntimeError("the compiled function's outputs or gradients differ from eager ones")
    _verified_calls.add(call_signature)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if expected.is_floating_point():
        tolerance = _RELATIVE_TOLERANCE * expected.norm() + _ABSOLUTE_TOLERANCE
        return bool((actual - expected).norm() <= tolerance)
    # Integer results are sampled token ids, and a rounding error can change a few of them.
    return bool((actual != expected).sum() <= 1 + _RELATIVE_TOLERANCE * expected.numel())


def _compute_outputs_and_gradients(
    function: Callable[..., Any], args: Any, kwargs: Any
) -> list[Tensor]:
    """Return the outputs, followed by the gradients of a fixed weighted sum of their elements."""
    outputs = tree_leaves(function(*args, **kwargs))
    differentiable_outputs = [x for x in outputs if x.requires_grad]
    if not differentiable_outputs:
        return outputs
    inputs: list[Any] = []
    for leaf in tree_leaves((args, kwargs)):
        inputs += leaf.parameters() if isinstance(leaf, nn.Module) else [leaf]
    inputs = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    grad_outputs = [
        torch.arange(x.numel()).cos().to(x).view(x.shape) for x in differentiable_outputs
    ]
    gradients = torch.autograd.grad(
        differentiable_outputs, inputs, grad_outputs, materialize_grads=True
    )
    return [*outputs, *gradients]


@cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    _configure_compiler()
    return torch.compile(function, dynamic=False, fullgraph=True)


@cache
def _configure_compiler() -> None:
    # The compiler is slow to import, and runs without fusion do not need it.
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    log.info("Compiling kernels. They are cached for later runs.")
    dynamo_config.recompile_limit = _RECOMPILE_LIMIT
    dynamo_config.accumulated_recompile_limit = _RECOMPILE_LIMIT
    # Compile the backward pass with the forward pass, so that `fusible` catches its errors.
    autograd_config.force_non_lazy_backward_lowering = True
    inductor_config.deterministic = True  # disables the autotuning of reduction kernels
