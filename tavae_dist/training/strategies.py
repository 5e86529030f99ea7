"""Strategies, which compute and apply the gradients of one optimizer group.

`SingleDeviceStrategy` defines the update. Its subclasses compute the same result: `DDPStrategy` and
`DeepSpeedStrategy` (deepspeed_strategy.py, zero3_strategy.py) on several ranks, and
`CudaGraphStrategy` (cuda_graphs.py) by replaying a CUDA graph.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tavae_dist.distributed.context import DistributedContext
from tavae_dist.nn.transfer import copy_to_device
from tavae_dist.training.plan import (
    LEARNING_RATE_SCALE_KEY,
    DeviceBatch,
    HostBatch,
    LossFunction,
    OptimizerGroup,
)

# Runs the forward pass of one micro-batch, and returns its local contribution to the "loss" term.
LossClosure = Callable[[], Tensor]


class StackedLossTerms(NamedTuple):
    """This rank's contribution to each loss term, so that the sum over ranks is the term.

    The values are stacked, so that a single device-to-host copy transfers all of them.
    """

    names: tuple[str, ...]
    values: Tensor  # (term_count,)


def copy_batch_to_device(
    batch: HostBatch, micro_batch_index: int, device: torch.device
) -> DeviceBatch:
    tensors = {name: copy_to_device(array, device) for name, array in batch.arrays.items()}
    return DeviceBatch(tensors, torch.Generator(device).manual_seed(batch.seed), micro_batch_index)


class SingleDeviceStrategy:
    """Eager execution of an update on one device, without communication.

    It is also the base class of the CUDA graph, DDP and DeepSpeed strategies, which add to this
    per-device update. A value that is annotated with this class may be any of them.
    """

    def __init__(self, group: OptimizerGroup, dist_context: DistributedContext) -> None:
        self.group = group
        self.dist_context = dist_context
        self.parameters = group.parameters
        self.optimizer = self._prepare_optimizer()

    def run_update(
        self, compute_losses: LossFunction, micro_batches: Sequence[HostBatch], learning_rate: float
    ) -> StackedLossTerms:
        """Take one optimizer step on the sum of the gradients of `micro_batches`.

        Return the loss terms, summed over `micro_batches`, and `gradient_norm` before clipping.
        """
        self._set_learning_rate(learning_rate)
        device_batches = [
            copy_batch_to_device(micro_batch, index, self.dist_context.device)
            for index, micro_batch in enumerate(micro_batches)
        ]
        return self._update_on_device(compute_losses, device_batches)

    def gather_optimizer_state(self) -> None:
        """Make `group.optimizer` on rank 0 hold the complete optimizer state.

        All ranks must call this method. Only a strategy that shards the state overrides this.
        """

    def gather_weights(self) -> None:
        """Make the group's module usable on one rank alone, until `release_weights` is called.

        All ranks must call this method. Only a strategy that shards the weights overrides this.
        """

    def release_weights(self) -> None:
        """Free the gathered weights, and keep only this rank's shard."""

    def close(self) -> None:
        """Undo this strategy's changes to the group, so that another strategy can train it."""

    def _prepare_optimizer(self) -> torch.optim.Optimizer:
        """Return the optimizer to step. The state of `group.optimizer` may be in host memory."""
        optimizer = self.group.optimizer
        if optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())  # moves it to the parameters' device
        return optimizer

    def _set_learning_rate(self, learning_rate: float) -> None:
        for param_group in self.optimizer.param_groups:
            scaled_rate = learning_rate * param_group.get(LEARNING_RATE_SCALE_KEY, 1.0)
            if isinstance(param_group["lr"], Tensor):
                param_group["lr"].fill_(scaled_rate)
            else:
                param_group["lr"] = scaled_rate

    def _update_on_device(
        self, compute_losses: LossFunction, micro_batches: Sequence[DeviceBatch]
    ) -> StackedLossTerms:
        term_sums: dict[str, Tensor] = {}

        def compute_loss(micro_batch: DeviceBatch) -> Tensor:
            """Return the term to minimize, and add all terms to `term_sums` for logging."""
            losses = compute_losses(micro_batch)
            for name, term in losses.items():
                value = term.detach()
                term_sums[name] = term_sums[name] + value if name in term_sums else value
            return losses["loss"]

        # Closures, because DDP and DeepSpeed must run each forward pass inside their wrapper.
        loss_closures = [partial(compute_loss, micro_batch) for micro_batch in micro_batches]
        gradient_norm = self._step_optimizer(loss_closures)
        # Every rank has the norm of the global gradient, and the trainer sums values over ranks.
        term_sums["gradient_norm"] = gradient_norm / self.dist_context.world_size
        return StackedLossTerms(tuple(term_sums), torch.stack(list(term_sums.values())))

    def _step_optimizer(self, loss_closures: Sequence[LossClosure]) -> Tensor:
        """Accumulate, clip and apply the gradients. Return their norm before clipping."""
        self.optimizer.zero_grad()
        for index, compute_loss in enumerate(loss_closures):
            self._accumulate_gradients(compute_loss, should_sync=index == len(loss_closures) - 1)
        gradient_norm = nn.utils.clip_grad_norm_(
            self.parameters, self.group.clip_norm, foreach=True
        )
        self.optimizer.step()
        return gradient_norm

    def _accumulate_gradients(self, compute_loss: LossClosure, should_sync: bool) -> None:
        """Run a forward and backward pass. If `should_sync`, also sum the gradients over ranks."""
        compute_loss().backward()

    def _compute_zero_loss(self) -> Tensor:
        """Return a loss with zero gradients, for the initial pass of DDP or DeepSpeed."""
        return torch.stack([parameter.sum() for parameter in self.parameters]).sum() * 0


class DDPStrategy(SingleDeviceStrategy):
    """Data parallelism with `DistributedDataParallel`."""

    def __init__(self, group: OptimizerGroup, dist_context: DistributedContext) -> None:
        super().__init__(group, dist_context)
        self.ddp_module = DistributedDataParallel(
            LossModule(self.parameters), gradient_as_bucket_view=True
        )
        # DDP rebuilds its gradient buckets after its first pass. If that pass were a training step,
        # three or more ranks would sum in a different order after a resume, and round differently.
        self._accumulate_gradients(self._compute_zero_loss, should_sync=True)

    def _accumulate_gradients(self, compute_loss: LossClosure, should_sync: bool) -> None:
        with nullcontext() if should_sync else self.ddp_module.no_sync():
            # DDP averages gradients over ranks, but local contributions must be summed.
            (self.ddp_module(compute_loss) * self.dist_context.world_size).backward()


class LossModule(nn.Module):
    """A module with `parameters`, and a `forward` that calls a loss closure.

    DDP and DeepSpeed only reduce the gradients of what ran inside their own `forward` call, while a
    loss may call any method of any module. It has no buffers or frozen parameters: they are
    equal on all ranks, and DDP would broadcast them.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self, compute_loss: LossClosure) -> Tensor:
        return compute_loss()
