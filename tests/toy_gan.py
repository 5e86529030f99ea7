"""A three-phase toy GAN for the real `Trainer`. As a script, it trains on torchrun's ranks."""

import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from tavae_dist.config.schema import StrategyConfig
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.distributed.process_group import open_process_group
from tavae_dist.processes import StopFlag, detect_rank_info
from tavae_dist.training.plan import (
    HostBatch,
    OptimizerGroup,
    Phase,
    TrainingPlan,
    Update,
    ValidationResult,
)
from tavae_dist.training.scheduler import run_to_completion
from tavae_dist.training.trainer import Trainer, TrainerOutputConfig

CPU = torch.device("cpu")
SINGLE_PROCESS = DistributedContext(CPU)
BATCH_SIZE = 7
CLIP_NORM = 0.5
# Each phase's name, step count, and the optimizer group of each update in a step.
PHASES = [
    ("a", 4, ["pretraining"]),
    ("b", 3, ["critic"]),
    ("c", 5, ["generator", "generator", "critic"]),
]
STEP_COUNT = sum(step_count for _, step_count, _ in PHASES)


def compute_learning_rate(step):
    return 0.05 - 0.002 * step


def build_model_and_groups():
    torch.manual_seed(0)
    model = nn.ModuleDict({"generator": nn.Linear(3, 2), "critic": nn.Linear(2, 1)})
    modules = {
        "pretraining": model["generator"],
        "generator": model["generator"],
        "critic": model["critic"],
    }
    groups = {
        name: OptimizerGroup(
            module, torch.optim.Adam(module.parameters()), CLIP_NORM, compute_learning_rate
        )
        for name, module in modules.items()
    }
    return model, groups


def compute_loss(model, group_name, step, rows=slice(None)):
    """Return the local contribution of `rows` to the loss of the optimizer group `group_name`."""
    noise = torch.randn(BATCH_SIZE, 5, generator=torch.Generator().manual_seed(step))[rows]
    fake = model["generator"](noise[:, :3])
    real = noise[:, 3:] + 2
    if group_name == "pretraining":
        losses = (fake - real).square()
    elif group_name == "generator":
        losses = F.softplus(-model["critic"](fake))
    else:
        losses = F.softplus(model["critic"](fake)) + F.softplus(-model["critic"](real))
    return losses.sum() / BATCH_SIZE


def build_trainer(
    directory,
    dist_context=SINGLE_PROCESS,
    strategy_name="single",
    get_loss_scale=lambda trainer: 1.0,
):
    """Return the GAN's trainer. Each update calls `get_loss_scale`, which can inject faults."""
    model, groups = build_model_and_groups()
    local_rows = dist_context.get_local_rows(BATCH_SIZE)

    def load_batch(step, micro_batch_index):
        return HostBatch(arrays={}, seed=step)

    def build_update(group_name):
        def compute_losses(batch):
            step = batch.torch_rng.initial_seed()
            scale = get_loss_scale(trainer)
            return {"loss": scale * compute_loss(model, group_name, step, local_rows)}

        return Update(group_name, load_batch, compute_losses)

    def validate_model():
        distance = (model["generator"].bias - 0.2).abs().sum().item()
        return ValidationResult({"distance": distance}, score=distance)

    phases = [
        Phase(
            name=name,
            step_count=step_count,
            updates=[build_update(group_name) for group_name in group_names],
            batch_size=BATCH_SIZE,
            validate=validate_model,
            validate_every=2,
        )
        for name, step_count, group_names in PHASES
    ]
    output_config = TrainerOutputConfig(
        checkpoint_directory=directory / "checkpoints",
        best_weights_file=directory / "best.safetensors",
        metrics_file=directory / "log.jsonl",
        tensorboard_directory=directory / "tensorboard",
        checkpoint_every=3,
        log_every=1,
    )
    plan = TrainingPlan(model, model, groups, phases)
    trainer = Trainer(
        plan, dist_context, StrategyConfig(name=strategy_name), output_config, StopFlag()
    )
    return trainer


def train_gan(directory, **trainer_options):
    """Train from the latest checkpoint in `directory` to the last step, and return the trainer."""
    trainer = build_trainer(directory, **trainer_options)
    run_to_completion(trainer.iterate_steps())
    return trainer


if __name__ == "__main__":
    with open_process_group(detect_rank_info(), CPU, Path(os.devnull)) as dist_context:
        train_gan(Path(sys.argv[1]), dist_context=dist_context, strategy_name="ddp")
