"""The training plan: how a model's task describes its training to the `Trainer`.

A `TrainingPlan` is a sequence of phases. A `Phase` repeats a step, and a step runs the phase's
updates in order. An `Update` accumulates gradients over the micro-batches of one batch, and then
takes one optimizer step on one `OptimizerGroup`.

For example, TA-VAE has one phase with one update per step. CTERM-GAN has two pretraining phases,
then an adversarial phase whose step has generator updates and discriminator updates.

A *phase step* counts from 0 in each phase. A *global step* counts over all phases.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

# Scalar loss terms by name. The term "loss" is minimized, and the others are only logged.
LossTerms = Mapping[str, Tensor]
# An optional key of an optimizer's `param_groups`: the factor on the scheduled learning rate.
LEARNING_RATE_SCALE_KEY = "learning_rate_scale"


@dataclass(frozen=True)
class OptimizerGroup:
    """A module of the model, with the optimizer that trains its parameters.

    Two groups may have the same module, such as a generator in pretraining and in adversarial
    training. This is unrelated to an optimizer's `param_groups`.
    """

    module: nn.Module
    optimizer: torch.optim.Optimizer
    clip_norm: float  # the maximum L2 norm of the module's gradient
    get_learning_rate: Callable[[int], float]  # takes the phase step

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The trained parameters, in the order of their indices in the optimizer's `state_dict`."""
        return [x for param_group in self.optimizer.param_groups for x in param_group["params"]]


@dataclass(frozen=True)
class HostBatch:
    """This rank's inputs for one micro-batch, in host memory.

    The *global batch* is all sentences of one update, over all ranks. It is processed in
    `TrainingPlan.micro_batch_count` *micro-batches*, one forward and backward pass each, and every
    rank has some rows of each micro-batch.
    """

    arrays: Mapping[str, NDArray[Any]]  # all inputs that change between steps, scalars included
    seed: int  # for the random noise of the forward pass


@dataclass(frozen=True)
class DeviceBatch:
    """A `HostBatch` that has been copied to the device."""

    tensors: Mapping[str, Tensor]  # `HostBatch.arrays`
    torch_rng: torch.Generator  # seeded with `HostBatch.seed`
    micro_batch_index: int


LossFunction = Callable[[DeviceBatch], LossTerms]


@dataclass(frozen=True)
class Update:
    """One optimizer step on one optimizer group, while all other parameters are frozen.

    `load_batch(phase_step, micro_batch_index)` runs on the host. Its result must depend only on
    its arguments and the run's seed, because checkpoints store no RNG state.

    `compute_losses(batch)` runs on the device, and returns the *local contribution* to each loss
    term: the part that comes from this rank's rows of this micro-batch, normalized by the global
    batch. The sum of the local contributions over all ranks and micro-batches is the loss term.

    A CUDA graph replays `compute_losses` without running its Python code, so every value that
    changes between steps must come from `batch`. Updates with the same `group_name` and
    `compute_losses` share their graphs.
    """

    group_name: str  # a key of `TrainingPlan.optimizer_groups`
    load_batch: Callable[[int, int], HostBatch]
    compute_losses: LossFunction


@dataclass(frozen=True)
class ValidationResult:
    metrics: Mapping[str, float]
    texts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # lines by TensorBoard tag
    # The weights with the lowest score are the best model. With None, they are not a candidate.
    score: float | None = None
    # Printed immediately. The text before its first colon is its kind, and the run's result
    # includes the first warning of each kind.
    warning: str | None = None


@dataclass(frozen=True)
class Phase:
    """A stage of training: `step_count` steps, each of which runs all `updates` in order."""

    name: str
    step_count: int
    updates: Sequence[Update]
    batch_size: int  # sentences in the global batch
    validate: Callable[[], ValidationResult]
    validate_every: int  # in steps; the last step is always validated
    # Takes the phase step, and returns scheduled values to log, such as the KL weight.
    get_schedule_values: Callable[[int], Mapping[str, float]] = lambda phase_step: {}
    # Whether the result of this phase is cached, and reused by runs with the same pretraining id.
    # Cached phases must precede all other phases.
    is_cached_pretraining: bool = False
    # Takes the number of completed steps of this phase, and returns whether a sweep may evaluate
    # its objective at that point. None if it may not do so anywhere in this phase.
    can_evaluate_objective_at: Callable[[int], bool] | None = None
    # Keyed by the number of completed steps of this phase. At each key, the trainer validates, adds
    # the function's metrics to the validation metrics, and saves a checkpoint.
    extra_validations: Mapping[int, Callable[[], Mapping[str, float]]] = field(default_factory=dict)
    # The approximate duration of a step, relative to the steps of other phases. For time estimates.
    relative_step_duration: float = 1.0


@dataclass(frozen=True)
class TrainingPlan:
    model: nn.Module  # all trained modules; checkpoints store its `state_dict`
    inference_model: nn.Module  # `model`, or the submodule of it that is saved as the best model
    optimizer_groups: Mapping[str, OptimizerGroup]  # by the name that checkpoints store
    phases: Sequence[Phase]
    keep_last: bool = False  # if true, every scored validation replaces the best weights
    micro_batch_count: int = 1  # gradient accumulation steps per update
    # The global step at which training raises `PausedError`. It must correspond to a key of a
    # phase's `extra_validations`, so that a checkpoint is saved.
    pause_step: float = math.inf

    @property
    def step_count(self) -> int:
        return sum(phase.step_count for phase in self.phases)

    @property
    def trained_parameters(self) -> list[nn.Parameter]:
        """The parameters of all optimizer groups, each once."""
        groups = self.optimizer_groups.values()
        return list(dict.fromkeys(x for group in groups for x in group.parameters))

    @property
    def pretraining_step_count(self) -> int:
        return sum(phase.step_count for phase in self.phases if phase.is_cached_pretraining)

    def compute_remaining_relative_duration(self, global_step: int) -> float:
        """Return the sum of `relative_step_duration` over the steps after `global_step`."""
        remaining_relative_duration = 0.0
        phase_start = 0
        for phase in self.phases:
            completed_step_count = min(max(global_step - phase_start, 0), phase.step_count)
            remaining_relative_duration += (
                phase.step_count - completed_step_count
            ) * phase.relative_step_duration
            phase_start += phase.step_count
        return remaining_relative_duration
