"""Training cases that compare every strategy with a single process, for both models.

As a script, it trains the cases on a launcher's ranks:

    strategy_cases.py REFERENCE_DIRECTORY OUTPUT_DIRECTORY

All cases share those processes, because starting them takes longer than training.
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import torch
from support import TINY_GAN, TINY_TUNED, load_last_checkpoint

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.config.schema import StrategyConfig
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.distributed.process_group import open_process_group
from tavae_dist.files import read_json_lines
from tavae_dist.processes import StopFlag, detect_rank_info
from tavae_dist.runner.define import define_run
from tavae_dist.runner.run import Run
from tavae_dist.runner.train import build_task
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.training.plan import ValidationResult
from tavae_dist.training.scheduler import run_to_completion
from tavae_dist.training.trainer import Trainer, TrainerOutputConfig

CPU = torch.device("cpu")
SINGLE_PROCESS = DistributedContext(CPU)
SINGLE_STRATEGY = StrategyConfig(name="single")
MODELS = {
    "tavae": [*TINY_TUNED, "model.softmax_words=60", "train.max_steps=6"],
    "gan": [
        *TINY_GAN,
        "train.max_steps=3",
        "model.generator_updates=1",
        "model.discriminator_updates=2",
    ],
}
RESUME_STEPS = {"tavae": [3], "gan": [1, 4, 7]}  # one step inside each phase
VARIANTS = {
    "default": [],
    "accumulated": ["train.accumulation=2"],
    "bf16": ["train.precision=bf16"],
}
STRATEGIES = {
    "ddp": StrategyConfig(name="ddp"),
    **{f"zero{stage}": StrategyConfig(name="deepspeed", zero=stage) for stage in range(3)},
}


def train_case(
    run,
    directory,
    dist_context=SINGLE_PROCESS,
    strategy_config=SINGLE_STRATEGY,
    zero_lr=False,
    initial_checkpoint=None,
    observe_plan=lambda plan: plan,
):
    """Train `run` without validation, and return `directory`, which gets a copy of each checkpoint.

    With `zero_lr`, the weights never change, so Adam's first moment is a weighted sum of gradients
    at the initial weights. `observe_plan` may return the plan with instrumentation.
    """
    plan = build_task(run, dist_context).build_plan()
    phases = [replace(phase, validate=lambda: ValidationResult({})) for phase in plan.phases]
    plan = observe_plan(replace(plan, phases=phases))
    if zero_lr:
        groups = {
            name: replace(group, get_learning_rate=lambda step: 0.0)
            for name, group in plan.optimizer_groups.items()
        }
        plan = replace(plan, optimizer_groups=groups)

    def copy_checkpoint(step, *_):
        for path in directory.glob(f"checkpoints/*0{step}.safetensors"):
            shutil.copy(path, directory / path.name)

    if dist_context.is_rank_zero:
        (directory / "checkpoints").mkdir(parents=True)
        if initial_checkpoint:
            shutil.copy(initial_checkpoint, directory / "checkpoints")
    output_config = TrainerOutputConfig(
        checkpoint_directory=directory / "checkpoints",
        best_weights_file=directory / "best.safetensors",
        metrics_file=directory / "log.jsonl",
        tensorboard_directory=directory / "tensorboard",
        checkpoint_every=99 if zero_lr else 1,
        log_every=1,
        on_progress=copy_checkpoint,
    )
    trainer = Trainer(plan, dist_context, strategy_config, output_config, StopFlag())
    run_to_completion(trainer.iterate_steps())
    return directory


def get_checkpoint_path(directory, step):
    return directory / f"step-{step:09d}.safetensors"


def train_references(reference_root, corpus_path):
    """Train every model and variant in a single process, and return `reference_root`."""
    common = [f"data.path={corpus_path}", f"output={reference_root}", "data.max_length=8"]
    for model, model_overrides in MODELS.items():
        for variant, variant_overrides in VARIANTS.items():
            run = define_run(parse_overrides([*common, *model_overrides, *variant_overrides]))
            run = replace(run, directory=RunDirectory(reference_root / f"{model}-{variant}"))
            run.save()
            train_case(run, run.directory.path / "zero-lr", zero_lr=True)
            if variant == "default":
                train_case(run, run.directory.path / "uninterrupted")
    return reference_root


def train_on_ranks(reference_root, output_root, dist_context):
    for strategy_name, strategy_config in STRATEGIES.items():
        options = {"dist_context": dist_context, "strategy_config": strategy_config}
        for model, resume_steps in RESUME_STEPS.items():
            directory = output_root / f"{model}-{strategy_name}"
            for variant in VARIANTS:
                run = Run.open(RunDirectory(reference_root / f"{model}-{variant}"))
                train_case(run, directory / f"zero-lr-{variant}", zero_lr=True, **options)
            run = Run.open(RunDirectory(reference_root / f"{model}-default"))
            train_case(run, directory / "uninterrupted", **options)
            for step in resume_steps:
                path = get_checkpoint_path(directory / "uninterrupted", step)
                train_case(run, directory / f"from-{step}", initial_checkpoint=path, **options)
            path = get_checkpoint_path(run.directory.path / "uninterrupted", resume_steps[-1])
            train_case(run, directory / "from-single", initial_checkpoint=path, **options)


def compute_gradient_errors(directory, reference_directory):
    """Return the relative L2 error of Adam's first moment for each optimizer group."""
    actual = load_last_checkpoint(directory)
    expected = load_last_checkpoint(reference_directory)
    assert actual.keys() == expected.keys()
    moment_keys = [key for key in actual if key.endswith("/exp_avg")]
    errors = {}
    for group_name in {key.split("/")[0] for key in moment_keys}:
        group_keys = [key for key in moment_keys if key.startswith(f"{group_name}/")]
        actual_moment = torch.cat([actual[key].flatten() for key in group_keys])
        expected_moment = torch.cat([expected[key].flatten() for key in group_keys])
        errors[group_name] = float(
            (actual_moment - expected_moment).norm() / expected_moment.norm()
        )
    return errors


def read_loss_curves(directory):
    return {
        (event["step"], tag): value
        for event in read_json_lines(directory / "log.jsonl")
        for tag, value in event["scalars"].items()
        if tag.endswith(("loss", "gradient_norm"))
    }


def assert_checkpoints_close(directory, reference_directory):
    actual = load_last_checkpoint(directory)
    expected = load_last_checkpoint(reference_directory)
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert tensor.dtype == expected[name].dtype
        assert (tensor - expected[name]).double().norm() <= 1e-3 * tensor.double().norm(), name


def assert_matches_single_process(reference_root, output_root, model, strategy_name):
    directory = output_root / f"{model}-{strategy_name}"
    for variant in VARIANTS:
        errors = compute_gradient_errors(
            directory / f"zero-lr-{variant}", reference_root / f"{model}-{variant}" / "zero-lr"
        )
        assert max(errors.values()) < (2e-2 if variant == "bf16" else 1e-5), (variant, errors)

    reference_run = Run.open(RunDirectory(reference_root / f"{model}-default"))
    reference = reference_root / f"{model}-default" / "uninterrupted"
    uninterrupted = directory / "uninterrupted"
    torch.testing.assert_close(
        read_loss_curves(uninterrupted), read_loss_curves(reference), rtol=1e-4, atol=0
    )
    assert_checkpoints_close(uninterrupted, reference)

    # Resuming with the same strategy is exact.
    expected = load_last_checkpoint(uninterrupted)
    for step in RESUME_STEPS[model]:
        resumed = directory / f"from-{step}"
        first_logged_step, _ = min(read_loss_curves(resumed))
        assert first_logged_step == step + 1
        torch.testing.assert_close(load_last_checkpoint(resumed), expected, rtol=0, atol=0)

    # Checkpoints are portable between this strategy and a single process, in both directions.
    assert_checkpoints_close(directory / "from-single", reference)
    path = get_checkpoint_path(uninterrupted, RESUME_STEPS[model][-1])
    resumed = train_case(reference_run, directory / "to-single", initial_checkpoint=path)
    assert_checkpoints_close(resumed, reference)


def main():
    reference_root, output_root = map(Path, sys.argv[1:])
    with open_process_group(detect_rank_info(), CPU, output_root) as dist_context:
        train_on_ranks(reference_root, output_root, dist_context)


if __name__ == "__main__":
    main()
