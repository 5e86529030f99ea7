"""Training cases that compare strategies with a single process, for a pretrained decoder.

As a script, it trains the named cases on a launcher's ranks:

    pretrained_strategy_cases.py DIRECTORY CASE...
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from strategy_cases import CPU, get_checkpoint_path, train_case
from support import TINY_PRETRAINED, TINY_PRETRAINED_GAN
from torch.multiprocessing.reductions import StorageWeakRef

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.config.schema import StrategyConfig
from tavae_dist.distributed.process_group import open_process_group
from tavae_dist.files import write_json
from tavae_dist.processes import detect_rank_info
from tavae_dist.runner.define import define_run
from tavae_dist.runner.run import Run
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.training.pretrained import list_decoder_blocks

LORA = [*TINY_PRETRAINED, "train.max_steps=4"]
FINETUNED = [*LORA, "model.lora_rank=0"]
GAN = [*TINY_PRETRAINED_GAN, "train.max_steps=3", "model.discriminator_updates=2"]
GAN_RESUME_STEPS = (1, 4, 7)  # one step inside each phase


class Case(NamedTuple):
    architecture: str
    overrides: list[str]
    strategy: dict = {"name": "deepspeed", "zero": 3}  # noqa: RUF012
    gradient_checkpointing: bool = False
    resume_steps: tuple[int, ...] = (2,)


CASES = {
    "lora": Case("gpt2", LORA),
    "lora_llama": Case("llama", LORA),
    "finetuned": Case("gpt2", [*FINETUNED, "train.accumulation=2"], gradient_checkpointing=True),
    "finetuned_llama": Case("llama", FINETUNED),
    "bf16": Case("llama", [*LORA, "train.precision=bf16"], gradient_checkpointing=True),
    "prior": Case("llama", [*FINETUNED, "model.discriminator_input=prior"]),
    "gan": Case("gpt2", GAN, resume_steps=GAN_RESUME_STEPS),
    "gan_finetuned": Case(
        "llama", [*GAN, "model.lora_rank=0"], gradient_checkpointing=True, resume_steps=(7,)
    ),
    # Only adapters are trained, and the first block's input has no gradient.
    "gan_unconditional": Case("llama", [*GAN, "model.condition=none"], resume_steps=(1, 4)),
    "ddp": Case("gpt2", LORA, {"name": "ddp"}, gradient_checkpointing=True),
    "ddp_gan": Case("llama", [*GAN, "model.lora_rank=0"], {"name": "ddp"}, resume_steps=(7,)),
    "zero0": Case("gpt2", FINETUNED, {"name": "deepspeed", "zero": 0}),
    "zero1": Case("llama", FINETUNED, {"name": "deepspeed", "zero": 1}),
    "zero2": Case("gpt2", FINETUNED, {"name": "deepspeed", "zero": 2}),
    "zero2_lora": Case("llama", LORA, {"name": "deepspeed", "zero": 2}),
}


class MemoryObserver:
    """Measures the fraction of the blocks' weights that are in this rank's memory."""

    def __init__(self):
        self.before_updates = []
        self.after_forward_passes = []

    def observe_plan(self, plan):
        blocks = list_decoder_blocks(plan.model)
        self._parameters = [parameter for block in blocks for parameter in block.parameters()]
        self._element_count = sum(parameter.numel() for parameter in self._parameters)
        self._gathered_storages = {}
        for block in blocks:
            next(block.children()).register_forward_hook(self._record_storages)
        phases = [
            replace(phase, updates=[self._observe_update(phase.updates[0]), *phase.updates[1:]])
            if phase.name != "semantic"  # it does not train the generator, and shards no weights
            else phase
            for phase in plan.phases
        ]
        return replace(plan, phases=phases)

    def _record_storages(self, *_):
        for parameter in self._parameters:
            if parameter.numel():
                storage = StorageWeakRef(parameter.untyped_storage())
                self._gathered_storages[storage, id(parameter)] = parameter.numel()

    def _observe_update(self, update):
        def load_batch(*arguments):
            shards = [x.ds_tensor for x in self._parameters if hasattr(x, "ds_tensor")]
            element_count = sum(tensor.numel() for tensor in (*self._parameters, *shards))
            self.before_updates.append(element_count / self._element_count)
            return update.load_batch(*arguments)

        def compute_losses(batch):
            losses = update.compute_losses(batch)
            # This includes the weights that only the autograd graph still refers to.
            element_count = sum(
                count
                for (storage, _), count in self._gathered_storages.items()
                if not storage.expired()
            )
            self.after_forward_passes.append(element_count / self._element_count)
            return losses

        return replace(update, load_batch=load_batch, compute_losses=compute_losses)


def train_reference(name, root, corpus_path, decoder_settings):
    """Save the run of case `name` in `root / name`, and train it in this process."""
    case = CASES[name]
    common = [f"data.path={corpus_path}", f"output={root}", "data.max_length=8"]
    run = define_run(
        parse_overrides([*common, *case.overrides, decoder_settings[case.architecture]])
    )
    run = replace(run, directory=RunDirectory(root / name))
    run.save()
    train_case(run, root / name / "single")


def train_on_ranks(name, root, dist_context):
    case, directory = CASES[name], root / name
    run = Run.open(RunDirectory(directory))
    config = StrategyConfig(**case.strategy, gradient_checkpointing=case.gradient_checkpointing)
    options = {"dist_context": dist_context, "strategy_config": config}
    observer = MemoryObserver()
    train_case(run, directory / "uninterrupted", observe_plan=observer.observe_plan, **options)
    write_json(
        directory / f"memory-{dist_context.rank}.json",
        [observer.before_updates, observer.after_forward_passes],
    )
    for step in case.resume_steps:
        path = get_checkpoint_path(directory / "uninterrupted", step)
        train_case(run, directory / f"from-{step}", initial_checkpoint=path, **options)
    path = get_checkpoint_path(directory / "single", case.resume_steps[-1])
    train_case(run, directory / "from-single", initial_checkpoint=path, **options)


def main():
    root = Path(sys.argv[1])
    with open_process_group(detect_rank_info(), CPU, root) as dist_context:
        for name in sys.argv[2:]:
            train_on_ranks(name, root, dist_context)


if __name__ == "__main__":
    main()
