"""The execution of one training step: the updates of a phase, in order."""

from collections.abc import Iterable
from contextlib import ExitStack, closing

import torch
from torch import Tensor

from tavae_dist.config.schema import StrategyConfig
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.distributed.numerics import use_tf32
from tavae_dist.training import cuda_graphs
from tavae_dist.training.deepspeed_strategy import DeepSpeedStrategy
from tavae_dist.training.gradient_checkpointing import use_gradient_checkpointing
from tavae_dist.training.plan import OptimizerGroup, Phase, TrainingPlan, Update
from tavae_dist.training.pretrained import list_decoder_blocks
from tavae_dist.training.strategies import DDPStrategy, SingleDeviceStrategy, StackedLossTerms
from tavae_dist.training.streams import use_capturable_stream
from tavae_dist.training.zero3_strategy import Zero3Strategy


class StepExecutor:
    """Runs the steps of one phase, with one strategy for each optimizer group that it updates.

    Call `close` at the end of the phase, because the next one may train the same parameters. It
    restores every parameter's `requires_grad`.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        phase: Phase,
        dist_context: DistributedContext,
        strategy_config: StrategyConfig,
    ) -> None:
        self.plan = plan
        self.phase = phase
        self.dist_context = dist_context
        self._trainable_group_name: str | None = None
        self._strategies: dict[str, SingleDeviceStrategy] = {}  # by optimizer group name
        self._unfrozen_parameters = [x for x in plan.model.parameters() if x.requires_grad]

        with ExitStack() as stack:
            stack.callback(_set_requires_grad, self._unfrozen_parameters, True)
            if strategy_config.name == "single":
                stack.enter_context(use_capturable_stream(dist_context.device))
            if strategy_config.gradient_checkpointing:
                # Before ZeRO-3 wraps the blocks, so that recomputing one does not gather it again.
                stack.enter_context(use_gradient_checkpointing(plan.model))
            for name in dict.fromkeys(update.group_name for update in phase.updates):
                strategy = self._build_strategy(plan.optimizer_groups[name], strategy_config)
                self._strategies[name] = stack.enter_context(closing(strategy))
            self._exit_stack = stack.pop_all()

    def train_step(self, phase_step: int) -> StackedLossTerms:
        """Run the phase's updates, and return their concatenated loss terms.

        If the phase has several optimizer groups, the terms are named "<group>/<term>". A name
        occurs once for each update of its group.
        """
        names: list[str] = []
        values: list[Tensor] = []
        self._release_weights()
        for update in self.phase.updates:
            losses = self._run_update(update, phase_step)
            prefix = f"{update.group_name}/" if len(self._strategies) > 1 else ""
            names += [prefix + name for name in losses.names]
            values.append(losses.values)
        self._release_weights()
        return StackedLossTerms(tuple(names), torch.cat(values) if len(values) > 1 else values[0])

    def _run_update(self, update: Update, phase_step: int) -> StackedLossTerms:
        self._set_trainable_group(update.group_name)
        micro_batches = [
            update.load_batch(phase_step, micro_batch_index)
            for micro_batch_index in range(self.plan.micro_batch_count)
        ]
        strategy = self._strategies[update.group_name]
        learning_rate = strategy.group.get_learning_rate(phase_step)
        with use_tf32(True):
            return strategy.run_update(update.compute_losses, micro_batches, learning_rate)

    def _set_trainable_group(self, group_name: str) -> None:
        """Freeze all parameters outside the optimizer group `group_name`.

        Their gradients would take time to compute, and would trigger the gradient hooks of their
        own group's DDP or DeepSpeed wrapper.
        """
        if group_name != self._trainable_group_name:
            _set_requires_grad(self._unfrozen_parameters, False)
            _set_requires_grad(self._strategies[group_name].parameters, True)
            self._trainable_group_name = group_name

    def _build_strategy(
        self, group: OptimizerGroup, config: StrategyConfig
    ) -> SingleDeviceStrategy:
        micro_batch_count = self.plan.micro_batch_count
        if config.shards_weights and list_decoder_blocks(group.module):
            return Zero3Strategy(group, self.dist_context, micro_batch_count)
        if config.name == "deepspeed":
            zero_stage = min(config.zero, 2)  # for a group without blocks, such as a discriminator
            return DeepSpeedStrategy(group, self.dist_context, zero_stage, micro_batch_count)
        if config.name == "ddp":
            return DDPStrategy(group, self.dist_context)
        device = self.dist_context.device
        # A graph's memory pool would take the memory that gradient checkpointing saves.
        if (
            cuda_graphs.supports_graphs(device)
            and not config.gradient_checkpointing
            and cuda_graphs.can_capture_decoders(self.plan.model, device)
        ):
            return cuda_graphs.CudaGraphStrategy(group, self.dist_context, micro_batch_count)
        return SingleDeviceStrategy(group, self.dist_context)

    @property
    def graphed_strategies(self) -> list[cuda_graphs.CudaGraphStrategy]:
        return [
            strategy
            for strategy in self._strategies.values()
            if isinstance(strategy, cuda_graphs.CudaGraphStrategy)
        ]

    @property
    def capture_or_verify_count(self) -> int:
        """The number of updates that have captured or verified a CUDA graph."""
        return sum(strategy.capture_or_verify_count for strategy in self.graphed_strategies)

    def get_schedule_values(self, phase_step: int) -> dict[str, float]:
        """Return the phase's scheduled values and each optimizer group's learning rate."""
        learning_rates = {
            f"learning_rate/{name}": strategy.group.get_learning_rate(phase_step)
            for name, strategy in self._strategies.items()
        }
        return {**self.phase.get_schedule_values(phase_step), **learning_rates}

    def gather_optimizer_state(self) -> None:
        """Gather any sharded optimizer state on rank 0. All ranks must call this method."""
        for group_name, strategy in self._strategies.items():
            self._set_trainable_group(group_name)  # ZeRO-3 returns no state of a frozen parameter
            strategy.gather_optimizer_state()

    def gather_weights(self) -> None:
        """Give every rank all weights until the next step. All ranks must call this method.

        Call it before using the model between steps, and before `close` to use it afterwards.
        """
        for strategy in self._strategies.values():
            strategy.gather_weights()

    def _release_weights(self) -> None:
        for strategy in self._strategies.values():
            strategy.release_weights()

    def close(self) -> None:
        self._exit_stack.close()


def _set_requires_grad(parameters: Iterable[Tensor], requires_grad: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(requires_grad)
