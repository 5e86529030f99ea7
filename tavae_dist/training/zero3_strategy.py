"""DeepSpeed's ZeRO stage 3, for an optimizer group that has a pretrained decoder.

The gradients and optimizer state of all trained parameters are sharded, and so are the weights of
the decoder's blocks, frozen ones included. All other weights stay gathered, because losses use
them outside of their module's `forward`.

Gathering is a collective operation, so the ranks must do it equally often:

- With gradients, a block is gathered for its forward pass, and again for its backward pass. These
  calls are teacher-forced, so every rank makes the same ones.
- Calls without gradients sample sentences, whose lengths differ between ranks. The first such call
  gathers all blocks, until the next call with gradients or the end of the step.
- After `gather_weights`, no call communicates.
"""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tavae_dist.distributed.context import DistributedContext
from tavae_dist.training.deepspeed_strategy import DeepSpeedStrategy
from tavae_dist.training.plan import OptimizerGroup
from tavae_dist.training.pretrained import list_decoder_blocks, wrap_forward
from tavae_dist.training.strategies import LossClosure, LossModule


class _BlockProxy(nn.Module):
    """The parameters of a block, with a `forward` that calls a function.

    DeepSpeed gathers a module's direct parameters around its calls, so it gathers the block as one
    unit. It also modifies the modules that it is given, which leaves the block itself unchanged.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        for index, parameter in enumerate(block.parameters()):
            self.register_parameter(f"weight_{index}", parameter)

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


class Zero3Strategy(DeepSpeedStrategy):
    _stage_options: ClassVar[Mapping[str, int]] = {
        # With DeepSpeed's defaults, up to 10**9 elements would stay gathered after their use.
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 0,
        "stage3_param_persistence_threshold": 0,
        "sub_group_size": 2**26,  # the optimizer step copies this many gradient elements at a time
    }

    def __init__(
        self, group: OptimizerGroup, dist_context: DistributedContext, micro_batch_count: int
    ) -> None:
        self._proxies = {block: _BlockProxy(block) for block in list_decoder_blocks(group.module)}
        # DeepSpeed adds `all_gather` and `partition` to the parameters in these lists.
        self._block_parameters: list[Any] = [
            parameter for block in self._proxies for parameter in block.parameters()
        ]
        block_parameters = set(self._block_parameters)
        self._other_parameters: list[Any] = [
            parameter for parameter in group.parameters if parameter not in block_parameters
        ]
        self._are_blocks_gathered = False
        self._is_between_steps = False  # from `gather_weights` to `release_weights`

        with ExitStack() as stack:
            # DeepSpeed replaces `F.linear` in the whole process, with a version whose autograd node
            # does not keep the gathered weight in memory.
            stack.callback(setattr, F, "linear", F.linear)
            for parameter in (*self._block_parameters, *self._other_parameters):
                stack.callback(setattr, parameter, "__dict__", vars(parameter).copy())
            super().__init__(group, dist_context, 3, micro_batch_count)
            for block, proxy in self._proxies.items():
                stack.enter_context(wrap_forward(block, partial(self._call_block, proxy)))
            self._exit_stack = stack.pop_all()
        _gather_parameters(self._other_parameters)

    def gather_weights(self) -> None:
        self._gather_blocks()
        self._is_between_steps = True

    def release_weights(self) -> None:
        self._is_between_steps = False
        if self._are_blocks_gathered:
            self._are_blocks_gathered = False
            for parameter in self._block_parameters:
                parameter.partition()

    def close(self) -> None:
        """Unless `gather_weights` preceded this call, the blocks are left without weights.

        It cannot gather them, because after an error only one rank may call it.
        """
        super().close()
        self._exit_stack.close()
        del self.engine, self.optimizer, self._proxies
        gc.collect()  # the shards are in reference cycles, and the next phase needs their memory

    def _build_loss_module(self) -> LossModule:
        # Its parameter list is never called, so DeepSpeed releases it only in the optimizer step.
        module = LossModule(self._other_parameters)
        module.blocks = nn.ModuleList(self._proxies.values())
        return module

    def _call_block(
        self, proxy: _BlockProxy, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_between_steps or not torch.is_grad_enabled():
            self._gather_blocks()
            return forward(*args, **kwargs)
        self.release_weights()
        return proxy(partial(forward, **kwargs), *args)

    def _gather_blocks(self) -> None:
        if not self._are_blocks_gathered:
            _gather_parameters(self._block_parameters)
            self._are_blocks_gathered = True

    def _step_optimizer(self, loss_closures: Sequence[LossClosure]) -> Tensor:
        _gather_parameters(self._other_parameters)  # for the step that shards the optimizer state
        gradient_norm = super()._step_optimizer(loss_closures)
        self._are_blocks_gathered = False  # the optimizer step releases all parameters
        _gather_parameters(self._other_parameters)
        return gradient_norm

    def _compute_zero_loss(self) -> Tensor:
        def add_zero_term(proxy: _BlockProxy, loss: Tensor) -> Tensor:
            return loss + sum(parameter.sum() for parameter in proxy.parameters()) * 0

        loss = torch.zeros((), device=self.dist_context.device)
        loss = loss + sum(parameter.sum() for parameter in self._other_parameters) * 0
        for proxy in self._proxies.values():
            loss = proxy(partial(add_zero_term, proxy), loss)
        return loss

    def _set_moment(self, parameter: Tensor, key: str, moment: Tensor) -> None:
        # `safe_set_full_optimizer_state` fails unless the rank count divides the element count.
        rank, world_size = self.dist_context.rank, self.dist_context.world_size
        shards = F.pad(moment.flatten(), (0, -moment.numel() % world_size)).view(world_size, -1)
        self._deepspeed.utils.safe_set_local_optimizer_state(parameter, shards[rank], key)


def _gather_parameters(parameters: list[Any]) -> None:
    """Gather those of `parameters` that are sharded. All ranks must call this function."""
    if parameters:
        parameters[0].all_gather(param_list=parameters)
