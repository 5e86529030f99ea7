"""A strategy that runs a complete update as one CUDA graph per set of input shapes.

An update has a thousand or more small kernels, and launching them individually from Python leaves
the GPU idle. For each set of input shapes:

1. The first update runs eagerly, which also serves as the warm-up, and is then captured.
2. The second is both replayed and run eagerly from the same state. The results must be bitwise
   equal, so that the weights do not depend on which steps were replayed.
3. Later updates are replayed.

If capture or verification fails, the strategy logs a warning and runs all further updates eagerly.
"""

import logging
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tavae_dist.distributed.context import DistributedContext
from tavae_dist.nn.language_model import CAPTURABLE_MODEL_TYPES
from tavae_dist.training.plan import DeviceBatch, HostBatch, LossFunction, OptimizerGroup
from tavae_dist.training.pretrained import list_pretrained_decoders
from tavae_dist.training.strategies import SingleDeviceStrategy, StackedLossTerms

log = logging.getLogger(__name__)

FALLBACK_MESSAGE = "Training continues without CUDA graphs"
_ALIGNMENT_BYTES = 16  # required by vectorized kernels
# Verification holds 13 copies of the trained weights, and the graphs' pool a second set of
# activations. A pretrained decoder is captured only if the GPU can hold this many copies of it.
_MIN_DECODER_COPY_COUNT = 32

ReplayFunction = Callable[[], StackedLossTerms]


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def can_capture_decoders(model: nn.Module, device: torch.device) -> bool:
    """Return whether the architecture and size of each pretrained decoder allow graphs."""
    return all(
        decoder.body.config.model_type in CAPTURABLE_MODEL_TYPES
        and _MIN_DECODER_COPY_COUNT * sum(parameter.nbytes for parameter in decoder.parameters())
        <= get_device_memory(device)
        for decoder in list_pretrained_decoders(model)
    )


def get_device_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


class CudaGraphRecorder:
    """Captures graphs on the current stream.

    The graphs share one memory pool, so a graph's outputs are valid only until another is replayed.
    """

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators, self._pool = generators, torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, run_update: Callable[[], StackedLossTerms]) -> ReplayFunction:
        """Record `run_update` without executing it, and return a function that replays it."""
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(register_generator_state|Synchronization debug)")
            for generator in self._generators:  # torch 2.11 requires it, and 2.16 ignores it
                graph.register_generator_state(generator)
            # Thread-local, or NCCL's watchdog thread could invalidate the capture.
            stream = torch.cuda.current_stream()
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                # A device-to-host synchronization then raises before it reaches CUDA, so that the
                # capture can end cleanly.
                torch.cuda.set_sync_debug_mode("error")
                try:
                    outputs = run_update()
                finally:
                    torch.cuda.set_sync_debug_mode(previous_mode)

        def replay_graph() -> StackedLossTerms:
            graph.replay()
            return outputs

        return replay_graph


class StaticInputs:
    """The micro-batches of an update as views of one device buffer, which has a fixed address."""

    def __init__(
        self,
        micro_batches: Sequence[HostBatch],
        generators: Sequence[torch.Generator],
        device: torch.device,
    ) -> None:
        sizes = [
            -(-array.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES  # rounded up
            for micro_batch in micro_batches
            for array in micro_batch.arrays.values()
        ]
        self._offsets = np.cumsum([0, *sizes]).tolist()
        self._buffer = torch.empty(self._offsets[-1], dtype=torch.uint8, device=device)
        regions = iter(self._buffer.split(sizes))
        self.batches = []
        for index, micro_batch in enumerate(micro_batches):
            tensors = {
                name: next(regions)[: array.nbytes]
                .view(torch.tensor(array).dtype)
                .view(array.shape)
                for name, array in micro_batch.arrays.items()
            }
            self.batches.append(DeviceBatch(tensors, generators[index], index))

    def load(self, micro_batches: Sequence[HostBatch]) -> None:
        """Fill `batches` with a single host-to-device copy, and reseed their generators."""
        # Allocate a new pinned tensor each time, because the previous copy may still be queued.
        staging = torch.empty(len(self._buffer), dtype=torch.uint8, pin_memory=self._buffer.is_cuda)
        staging_bytes, offsets = staging.numpy(), iter(self._offsets)
        for micro_batch, batch in zip(micro_batches, self.batches, strict=True):
            batch.torch_rng.manual_seed(micro_batch.seed)
            for array in micro_batch.arrays.values():
                np.ndarray(array.shape, array.dtype, staging_bytes, next(offsets))[...] = array
        self._buffer.copy_(staging, non_blocking=True)


@dataclass
class _GraphCacheEntry:
    """The inputs and the graph for one loss function and one set of input shapes."""

    inputs: StaticInputs
    replay: ReplayFunction | None = None  # None until the graph is captured
    is_verified: bool = False


class CudaGraphStrategy(SingleDeviceStrategy):
    def __init__(
        self, group: OptimizerGroup, dist_context: DistributedContext, micro_batch_count: int
    ) -> None:
        super().__init__(group, dist_context)
        self.uses_graphs = os.environ.get("TAVAE_CUDA_GRAPHS") != "0"
        self.capture_or_verify_count = 0  # updates that captured or verified a graph
        self._generators = [torch.Generator(dist_context.device) for _ in range(micro_batch_count)]
        self._recorder = CudaGraphRecorder(self._generators)
        self._graph_cache: dict[Hashable, _GraphCacheEntry] = {}
        for param_group in self.optimizer.param_groups:
            # A tensor, because a graph would record a Python float as a constant.
            param_group["lr"] = torch.zeros((), device=dist_context.device)

    @property
    def graph_count(self) -> int:
        return sum(entry.replay is not None for entry in self._graph_cache.values())

    def run_update(
        self, compute_losses: LossFunction, micro_batches: Sequence[HostBatch], learning_rate: float
    ) -> StackedLossTerms:
        shapes = [array.shape for batch in micro_batches for array in batch.arrays.values()]
        key = compute_losses, *shapes
        if (entry := self._graph_cache.get(key)) is None:
            inputs = StaticInputs(micro_batches, self._generators, self.dist_context.device)
            entry = self._graph_cache[key] = _GraphCacheEntry(inputs)
        entry.inputs.load(micro_batches)
        self._set_learning_rate(learning_rate)

        def run_eagerly() -> StackedLossTerms:
            return self._update_on_device(compute_losses, entry.inputs.batches)

        if not self.uses_graphs:
            return run_eagerly()
        if entry.replay and entry.is_verified:
            names, values = entry.replay()
            return StackedLossTerms(names, values.clone())
        self.capture_or_verify_count += 1
        if entry.replay is None:
            result = run_eagerly()
            self._set_capturable(True)
            try:
                entry.replay = self._recorder.capture(run_eagerly)
            except RuntimeError as error:
                self._disable_graphs(f"capture failed: {error}")
            self._set_capturable(False)
            return result

        # Verify the graph: replay it, restore the state, and repeat the update eagerly.
        state = self._list_mutable_tensors()
        initial_state = [tensor.clone() for tensor in state]
        replayed_bytes = _concatenate_bytes([entry.replay().values, *state])
        torch._foreach_copy_(state, initial_state)
        entry.inputs.load(micro_batches)
        result = run_eagerly()
        entry.is_verified = replayed_bytes.equal(_concatenate_bytes([result.values, *state]))
        if not entry.is_verified:
            self._disable_graphs("a replay differed from the eager update")
        return result

    def close(self) -> None:
        self.optimizer.zero_grad()  # the gradients may be in the graphs' memory pool
        for param_group in self.optimizer.param_groups:
            param_group["lr"] = float(param_group["lr"])  # this also waits for the last replay
        self._graph_cache.clear()
        del self._recorder

    def _set_capturable(self, capturable: bool) -> None:
        """Set `capturable`, which changes no result. Adam warns if it is set outside a capture."""
        for param_group in self.optimizer.param_groups:
            param_group["capturable"] = capturable

    def _list_mutable_tensors(self) -> list[Tensor]:
        """Return every tensor that an update modifies."""
        optimizer_state_tensors = [
            x for state in self.optimizer.state.values() for x in state.values()
        ]
        return [
            x.detach()
            for x in (*self.parameters, *self.group.module.buffers(), *optimizer_state_tensors)
        ]

    def _disable_graphs(self, reason: str) -> None:
        log.warning("%s, which is slower. Cause: %s", FALLBACK_MESSAGE, reason)
        self.uses_graphs = False
        # An aborted capture can leave its generators unusable outside a graph.
        self._generators = [torch.Generator(self.dist_context.device) for _ in self._generators]
        self._graph_cache.clear()


def _concatenate_bytes(tensors: Sequence[Tensor]) -> Tensor:
    """Return the bytes of `tensors`, for a bitwise comparison in which NaN equals NaN."""
    return torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])
