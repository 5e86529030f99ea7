"""The pretrained decoder's speed, against a plain transformers loop on the same model.

python -m benchmarks.pretrained_speed RUN [--rounds 3]

RUN is a TA-VAE run with recipe=pretrained and model.guide=labels. The plain loop is the usual one:
a label's name as the prompt, shuffled and padded batches, the model's own loss, AdamW, and
`generate`. It is timed with all weights trained, and with the same LoRA adapters as ours.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import tavae_dist
from benchmarks.harness import print_table, time_call
from tavae_dist.cli.tables import TableRow
from tavae_dist.config.validation import apply_overrides
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.distributed.devices import configure_cpu_runtime, select_inference_device
from tavae_dist.models.registry import FAMILIES
from tavae_dist.runner.run import Run
from tavae_dist.storage.language_models import locate_language_model
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.training.step import StepExecutor

STEP_COUNT = 3  # in each round
SAMPLE_COUNT = 128
PLAIN_GENERATION_BATCH_SIZE = 64

# Takes the round's index, and returns the number of words that it trained on or generated.
Workload = Callable[[int], int]


def build_product_training(run: Run, device: torch.device, lora_rank: int) -> Workload:
    config = apply_overrides(run.config, {"model.lora_rank": lora_rank})
    context = DistributedContext(device)
    task = FAMILIES["tavae"].build_task(config, run.open_corpus(), run.directory, context)
    plan = task.build_plan()
    executor = StepExecutor(
        plan, plan.phases[0], context, config.strategy.resolve_for_world_size(1)
    )
    lengths = task.corpus.splits["train"].lengths

    def train(round_index: int) -> int:
        steps = range(round_index * STEP_COUNT, (round_index + 1) * STEP_COUNT)
        for step in steps:
            losses = executor.train_step(step)
        losses.values.cpu()
        return sum(lengths[task.batch_sampler(step)].sum() for step in steps)

    return train


def build_plain_training(run: Run, device: torch.device, lora_rank: int) -> Workload:
    directory = locate_language_model(run.directory, run.config.model)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    if lora_rank:
        model = get_peft_model(model, LoraConfig(r=lora_rank, target_modules="all-linear"))
    model.to(device).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], fused=True)
    corpus = run.open_corpus()
    split = corpus.splits["train"]

    def train(round_index: int) -> int:
        shape = (STEP_COUNT, run.config.train.batch_size)
        batches = np.random.default_rng(round_index).integers(len(split), size=shape)
        for indices in batches:
            texts = [
                f"{corpus.labels[split.labels[index]]}: {split.texts[index]}{tokenizer.eos_token}"
                for index in indices
            ]
            batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
            labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
            loss = model(**batch, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        return split.lengths[batches].sum()

    return train


def build_product_generation(model: tavae_dist.Model, strength: float) -> Workload:
    def generate(round_index: int) -> int:
        texts = model.generate(SAMPLE_COUNT, topic=round_index % 2, strength=strength, seed=0)
        return sum(len(text.split()) for text in texts)

    return generate


def build_plain_generation(run: Run, model: tavae_dist.Model, strength: float) -> Workload:
    """Call `generate` on the base model, with the sentence lengths of the run's own samples.

    The base model would not end its sentences. A fine-tuned one would, at about these lengths.
    """
    text_generator = model._text_generator
    directory = locate_language_model(run.directory, run.config.model)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    plain_model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    plain_model.to(text_generator.device)
    samples = [model.generate(SAMPLE_COUNT, topic=i, strength=strength, seed=0) for i in range(2)]

    def generate(round_index: int) -> int:
        texts = samples[round_index % 2]
        prompt = f"{text_generator.topic_names[round_index % 2]}:"
        for start in range(0, SAMPLE_COUNT, PLAIN_GENERATION_BATCH_SIZE):
            batch_texts = texts[start : start + PLAIN_GENERATION_BATCH_SIZE]
            length = 1 + max(map(len, text_generator.codec.encode_texts(batch_texts)))
            inputs = tokenizer([prompt] * len(batch_texts), return_tensors="pt")
            token_ids = plain_model.generate(
                **inputs.to(plain_model.device),
                do_sample=True,
                temperature=text_generator.temperature,
                guidance_scale=2.0 if strength else None,  # also two passes for each token
                min_new_tokens=length,
                max_new_tokens=length,
                pad_token_id=tokenizer.eos_token_id,
            )
            tokenizer.decode(token_ids)
        return sum(len(text.split()) for text in texts)

    return generate


def compare_workloads(
    name: str, product_workload: Workload, plain_workload: Workload, round_count: int
) -> TableRow:
    """Alternate between the two, and return their median words per second."""
    speeds = defaultdict(list)
    for round_index in range(round_count):
        for workload in (product_workload, plain_workload):
            seconds, word_count = time_call(workload, round_index)
            speeds[workload].append(word_count / seconds)
    product_speed, plain_speed = (
        statistics.median(speeds[workload]) for workload in (product_workload, plain_workload)
    )
    return {
        "workload": name,
        "tavae": product_speed,
        "plain": plain_speed,
        "ratio": product_speed / plain_speed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    configure_cpu_runtime()
    run = Run.open(RunDirectory(args.run))
    device = select_inference_device("auto")
    rows = []
    for name, lora_rank in (("train, LoRA", run.config.model.lora_rank), ("train, all weights", 0)):
        product_workload = build_product_training(run, device, lora_rank)
        plain_workload = build_plain_training(run, device, lora_rank)
        rows.append(compare_workloads(name, product_workload, plain_workload, args.rounds))
    model = tavae_dist.load(args.run)
    for strength in sorted({0, run.config.model.sampling_strength}):
        product_workload = build_product_generation(model, strength)
        plain_workload = build_plain_generation(run, model, strength)
        rows.append(
            compare_workloads(
                f"generate, strength {strength}", product_workload, plain_workload, args.rounds
            )
        )
    print("Words per second")
    print_table(rows)


if __name__ == "__main__":
    main()
