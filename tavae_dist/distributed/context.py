"""A rank's identity and device, and the collective operations between the ranks of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tavae_dist.errors import EXPECTED_ERRORS
from tavae_dist.processes import StopFlag


@dataclass(frozen=True)
class DistributedContext:
    """One rank of a run. With `world_size` 1, no method needs a process group.

    Every method except `get_local_rows` is a collective operation: all ranks must call it.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1
    force_padding: bool = False  # use the GPU's padded batch layout on the CPU too

    @property
    def pads_batches(self) -> bool:
        """Whether training batches have the padded layout, whose shapes a CUDA graph can fix."""
        return self.force_padding or self.device.type == "cuda"

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is rank 0, the only rank that writes the run's outputs."""
        return self.rank == 0

    def get_local_rows(
        self, row_count: int, micro_batch_index: int = 0, micro_batch_count: int = 1
    ) -> slice:
        """Return this rank's slice of a global batch of `row_count` rows, for one micro-batch.

        The slices of all ranks and micro-batches partition the rows. Their sizes differ by at
        most 1.
        """
        slice_index = self.rank * micro_batch_count + micro_batch_index
        slice_count = self.world_size * micro_batch_count
        start = row_count * slice_index // slice_count
        end = row_count * (slice_index + 1) // slice_count
        return slice(start, end)

    def all_reduce_sum(self, x: Tensor) -> Tensor:
        """Return the differentiable elementwise sum over ranks, in the shape of `x`."""
        return x if self.world_size == 1 else AllReduceSum.apply(x)

    def all_reduce_max(self, value: int) -> int:
        if self.world_size == 1:
            return value
        maximum = torch.tensor(value)  # on the CPU, so that no rank waits for its GPU
        dist.all_reduce(maximum, dist.ReduceOp.MAX)
        return int(maximum)

    def synchronize_signal(self, stop_flag: StopFlag) -> int:
        """Return the number of a stop signal that any rank has received, or 0 if none has."""
        if self.is_rank_zero:
            stop_flag.poll_cancellation()
        return self.all_reduce_max(stop_flag.signal_number)

    def run_on_rank_zero_and_broadcast[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result on every rank.

        If it raises one of `EXPECTED_ERRORS`, every rank raises that error.
        """
        result_or_error = [_call_and_catch_error(function) if self.is_rank_zero else None]
        if self.world_size > 1:
            dist.broadcast_object_list(result_or_error, device=torch.device("cpu"))
        return _unwrap_result(result_or_error[0])

    def map_across_ranks[T](
        self,
        jobs: Sequence[Callable[[], T]],
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> list[T]:
        """Run each job on one rank, and return all results in order on every rank.

        After each round of `world_size` jobs, all ranks call `on_progress` with the fraction of
        completed jobs, so it may use collective operations.
        """
        results: list[T] = []
        for start in range(0, len(jobs), self.world_size):
            round_jobs = jobs[start : start + self.world_size]
            local_result = None
            if self.rank < len(round_jobs):
                local_result = _call_and_catch_error(round_jobs[self.rank])
            results_by_rank = [local_result] * self.world_size
            if self.world_size > 1:
                dist.all_gather_object(results_by_rank, local_result)
            results += [_unwrap_result(result) for result in results_by_rank[: len(round_jobs)]]
            on_progress(len(results) / len(jobs))
        return results


def _call_and_catch_error[T](function: Callable[[], T]) -> T | Exception:
    """Return an expected error instead of raising it, so that it can be sent to other ranks."""
    try:
        return function()
    except EXPECTED_ERRORS as error:
        return error


def _unwrap_result(result_or_error: Any) -> Any:
    if isinstance(result_or_error, EXPECTED_ERRORS):
        raise result_or_error
    return result_or_error


def _sum_over_ranks(x: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class AllReduceSum(torch.autograd.Function):
    """The sum over ranks. Every rank's loss depends on it, so the gradient is also summed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _sum_over_ranks(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _sum_over_ranks(grad)
