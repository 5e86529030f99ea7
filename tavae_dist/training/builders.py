"""Functions that build the components of a `TrainingPlan` from the `train.*` settings."""

import logging
import math
from typing import Any

import torch

from tavae_dist.config.schema import TrainConfig
from tavae_dist.data.corpus import Split
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.nn.fusion import use_fusion
from tavae_dist.nn.precision import use_precision
from tavae_dist.training.plan import LEARNING_RATE_SCALE_KEY, LossFunction, OptimizerGroup
from tavae_dist.training.pretrained import list_pretrained_decoders
from tavae_dist.training.schedules import compute_linear_decay

log = logging.getLogger(__name__)


def build_adam_group(
    module: torch.nn.Module,
    learning_rate: float,
    train_config: TrainConfig,
    step_count: int = 1,
    cooldown_fraction: float = 0,
) -> OptimizerGroup:
    """Return an optimizer group that trains the unfrozen parameters of `module` with Adam.

    The learning rate decays linearly to 0 over the last `cooldown_fraction` of `step_count` steps.
    """
    optimizer = torch.optim.Adam(
        _build_param_groups(module),
        learning_rate,
        weight_decay=train_config.weight_decay,
        decoupled_weight_decay=train_config.decoupled_decay,
        fused=True,
    )
    return OptimizerGroup(
        module,
        optimizer,
        train_config.clip_norm,
        lambda step: learning_rate * compute_linear_decay(step, step_count, cooldown_fraction),
    )


def _build_param_groups(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Return one of an optimizer's `param_groups` for each learning rate scale in `module`."""
    scales = {
        parameter: decoder.learning_rate_scale
        for decoder in list_pretrained_decoders(module)
        for parameter in decoder.list_finetuned_parameters()
    }
    parameters_by_scale: dict[float, list[torch.nn.Parameter]] = {}
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameters_by_scale.setdefault(scales.get(parameter, 1.0), []).append(parameter)
    return [
        {"params": parameters, LEARNING_RATE_SCALE_KEY: scale}
        for scale, parameters in parameters_by_scale.items()
    ]


def wrap_with_precision_and_fusion(
    compute_losses: LossFunction,
    train_config: TrainConfig,
    dist_context: DistributedContext,
    should_compile: bool,
) -> LossFunction:
    """Wrap `compute_losses` to use `train.precision` and, if `should_compile`, fused GPU kernels.

    `should_compile` must depend only on the settings, because fused kernels round differently.
    """
    if should_compile and dist_context.device.type == "cuda":
        compute_losses = use_fusion()(compute_losses)
    return use_precision(train_config.precision)(compute_losses)


def limit_step_count(
    phase_name: str, step_count: int, train_config: TrainConfig, split: Split
) -> int:
    """Return `step_count`, limited by `train.max_steps` and `train.max_tokens`."""
    step_limits = {"max_steps": train_config.max_steps}
    if train_config.max_tokens:
        tokens_per_sentence = len(split.tokens) / len(split) + 1  # including END
        tokens_per_step = min(train_config.batch_size, len(split)) * tokens_per_sentence
        step_limits["max_tokens"] = math.ceil(train_config.max_tokens / tokens_per_step)
    for key, limit in step_limits.items():
        if limit and limit < step_count:
            log.info(
                "train.%s limits the %s phase to %d of %d steps", key, phase_name, limit, step_count
            )
            step_count = limit
    return step_count
