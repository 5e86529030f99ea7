"""Data parallelism with DeepSpeed, at ZeRO stage 0, 1 or 2. zero3_strategy.py adds stage 3.

DeepSpeed's own checkpoints only load with the same number of ranks, so they are not used. With
sharding, DeepSpeed steps a second instance of the group's optimizer. Its state is gathered into
`group.optimizer` to save a checkpoint, and sharded from `group.optimizer` to resume.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any, ClassVar

import torch
from torch import Tensor

from tavae_dist.distributed.context import DistributedContext
from tavae_dist.training.plan import OptimizerGroup
from tavae_dist.training.strategies import LossClosure, LossModule, SingleDeviceStrategy

_ADAM_MOMENT_KEYS = ("exp_avg", "exp_avg_sq")
_MIN_BUCKET_SIZE, _MAX_BUCKET_SIZE = 2**16, 2**26  # in elements


class DeepSpeedStrategy(SingleDeviceStrategy):
    _stage_options: ClassVar[Mapping[str, int]] = {}  # more keys of "zero_optimization"

    def __init__(
        self,
        group: OptimizerGroup,
        dist_context: DistributedContext,
        zero_stage: int,
        micro_batch_count: int,
    ) -> None:
        self.is_sharded = zero_stage > 0
        super().__init__(group, dist_context)
        # The default bucket sizes allocate gigabytes.
        element_count = sum(parameter.numel() for parameter in self.parameters)
        bucket_size = min(max(_MIN_BUCKET_SIZE, element_count), _MAX_BUCKET_SIZE)
        config = {
            "train_micro_batch_size_per_gpu": 1,  # only used for DeepSpeed's throughput log
            "gradient_accumulation_steps": micro_batch_count,
            "gradient_clipping": group.clip_norm,
            "zero_optimization": {
                "stage": zero_stage,
                "reduce_bucket_size": bucket_size,
                "allgather_bucket_size": bucket_size + bucket_size % 2,  # must be even
                **self._stage_options,
            },
        }
        with redirect_stdout(sys.stderr):  # DeepSpeed logs to stdout, which is reserved for results
            self._deepspeed = _import_deepspeed(dist_context.device)
            self.engine = self._deepspeed.initialize(
                model=self._build_loss_module(),
                optimizer=self.optimizer,
                config=config,
                dist_init_required=False,
            )[0]
        if zero_stage in (1, 2):
            self._create_shard_states()
        if self.is_sharded and group.optimizer.state:
            self._shard_optimizer_state(micro_batch_count)

    def _prepare_optimizer(self) -> torch.optim.Optimizer:
        if not self.is_sharded:
            return super()._prepare_optimizer()
        optimizer = self.group.optimizer
        # Copies, because DeepSpeed replaces each "params" with a flat shard.
        param_groups = [{**x, "params": [*x["params"]]} for x in optimizer.param_groups]
        return type(optimizer)(param_groups, **optimizer.defaults)

    def _build_loss_module(self) -> LossModule:
        return LossModule(self.parameters)

    def _step_optimizer(self, loss_closures: Sequence[LossClosure]) -> Tensor:
        for compute_loss in loss_closures:
            # DeepSpeed averages over ranks and, with `scale_wrt_gas`, over micro-batches, but local
            # contributions must be summed.
            loss = self.engine(compute_loss) * self.dist_context.world_size
            self.engine.backward(loss, scale_wrt_gas=False)
            self.engine.step()  # steps the optimizer only after the last micro-batch
        gradient_norm = self.engine.get_global_grad_norm()
        return torch.as_tensor(gradient_norm, device=self.dist_context.device).reshape(())

    def gather_optimizer_state(self) -> None:
        if not self.is_sharded:
            return
        shard_state = next(iter(self.optimizer.state.values()))  # all have the same "step"
        gather_moment = self._deepspeed.utils.safe_get_full_optimizer_state  # a collective call
        for parameter in self.parameters:
            moments = {key: gather_moment(parameter, key) for key in _ADAM_MOMENT_KEYS}
            if self.dist_context.is_rank_zero:
                state = {key: moment.cpu() for key, moment in moments.items()}
                state["step"] = shard_state["step"].clone()
                self.group.optimizer.state[parameter] = state

    def close(self) -> None:
        self.engine.destroy()
        for parameter in self.parameters:  # they are views of ZeRO's flat buffer
            parameter.data = parameter.data.clone()

    def _create_shard_states(self) -> None:
        """Create Adam's initial state, which Adam itself would create at each shard's first step.

        DeepSpeed maps parameters to that state only once, after it steps the first of the
        `param_groups`. The state of the others could then never be gathered.
        """
        for param_group in self.optimizer.param_groups:
            for shard in param_group["params"]:
                moments = {key: torch.zeros_like(shard) for key in _ADAM_MOMENT_KEYS}
                self.optimizer.state[shard] = {"step": shard.new_zeros(()), **moments}

    def _shard_optimizer_state(self, micro_batch_count: int) -> None:
        """Move the state of `group.optimizer` into DeepSpeed's shards."""
        # The shards can be set only after the first step. At learning rate 0, it changes no weight.
        self._set_learning_rate(0.0)
        self._step_optimizer([self._compute_zero_loss] * micro_batch_count)
        step = next(iter(self.group.optimizer.state.values()))["step"]
        for shard_state in self.optimizer.state.values():
            shard_state["step"].copy_(step)
        for parameter, state in self.group.optimizer.state.items():
            for key in _ADAM_MOMENT_KEYS:
                self._set_moment(parameter, key, state[key])
        self.group.optimizer.state.clear()

    def _set_moment(self, parameter: Tensor, key: str, moment: Tensor) -> None:
        """Store this rank's shard of `moment`, which has the complete parameter's shape."""
        self._deepspeed.utils.safe_set_full_optimizer_state(parameter, moment, key)


def _import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(device.index or 0)  # DeepSpeed uses it as the GPU index
    import deepspeed  # optional and slow to import, and it reads the variables above

    # Otherwise DeepSpeed probes for and compiles its custom kernels, none of which is used here.
    deepspeed.ops.__compatible_ops__ = {}
    return deepspeed
