"""Seconds of the Python API and of importance-weighted perplexity, against reference loops."""

from pathlib import Path

import numpy as np
import torch

import tavae_dist
from benchmarks import reference_loops
from benchmarks.harness import BenchmarkInputs, TableRows, time_call
from tavae_dist.data.corpus import Corpus
from tavae_dist.data.readers.text import read_lines
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.models.tavae.task import TavaeTask
from tavae_dist.runner.run import Run
from tavae_dist.runner.train import build_task
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.training.checkpoints import Checkpoint

SENTENCE_COUNT = 10_000
# Every batch of the reference loop has the same cost, so one is timed and the time is scaled.
REFERENCE_BATCH_SIZE = 500
PERPLEXITY_SENTENCE_COUNT = 256
IMPORTANCE_SAMPLE_COUNT = 8


def run_benchmark(inputs: BenchmarkInputs) -> TableRows:
    texts = list(read_lines(inputs.ptb_file))[:SENTENCE_COUNT]
    for model, size in inputs.run_overrides:
        run_directory = inputs.get_or_train_run(model, size)
        rows = list(_time_inference(run_directory, texts))
        if model == "tavae":
            rows += _time_perplexity(run_directory)
        for row in rows:
            speedup = {"ratio": row["reference"] / row["seconds"]} if "reference" in row else {}
            yield {"model": model, "run": size, **row, **speedup}


def _time_inference(run_directory: Path, texts: list[str]) -> TableRows:
    model = tavae_dist.load(run_directory, device="cpu")
    yield {"call": "generate(10)", "seconds": time_call(model.generate, 10, topic=1)[0]}
    reference_batch_seconds, _ = time_call(
        reference_loops.generate_sentences, model._text_generator, REFERENCE_BATCH_SIZE
    )
    yield {
        "call": f"generate({SENTENCE_COUNT})",
        "seconds": time_call(model.generate, SENTENCE_COUNT, topic=1)[0],
        "reference": reference_batch_seconds * SENTENCE_COUNT / REFERENCE_BATCH_SIZE,
    }
    yield {"call": f"infer, {len(texts)} texts", "seconds": time_call(model.infer, texts)[0]}


def _time_perplexity(run_directory: Path) -> TableRows:
    run = Run.open(RunDirectory(run_directory))
    task = build_task(run, DistributedContext(reference_loops.CPU))
    assert isinstance(task, TavaeTask)
    task.model.eval().load_state_dict(Checkpoint.load(run.directory.weights_file).tensors)
    split = Corpus.open(run.corpus_directory).splits["test"].subsample(PERPLEXITY_SENTENCE_COUNT)
    with torch.no_grad():
        seconds, metrics = time_call(task.compute_perplexities, split, IMPORTANCE_SAMPLE_COUNT)
    orders = {"corpus": np.arange(len(split)), "length": np.argsort(split.lengths)}
    for order_name, order in orders.items():
        reference_seconds, reference_perplexity = time_call(
            reference_loops.compute_perplexity, task.model, split, order, IMPORTANCE_SAMPLE_COUNT
        )
        yield {
            "call": f"ppl, against batches in {order_name} order",
            "seconds": seconds,
            "reference": reference_seconds,
            "ppl": metrics["ppl"],
            "reference ppl": reference_perplexity,
        }
