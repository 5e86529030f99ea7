"""Throughput and memory of preparing and training on large corpora, made by repeating real text."""

import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from benchmarks.harness import (
    TAVAE_COMMAND,
    BenchmarkInputs,
    TableRows,
    estimate_first_step_time,
    run_tavae,
    sum_step_seconds,
    time_call,
    train_until_validation,
)
from benchmarks.steps import COCO_FILE
from tavae_dist.data.batches import TrainingBatchSampler
from tavae_dist.data.corpus import Corpus
from tavae_dist.data.readers.text import read_lines

STEP_COUNT = 80
BATCH_SIZE = 64
# Runs its arguments as a command, and prints the peak resident memory in KiB. A child's peak starts
# at its parent's size, so the command needs this small intermediate process as its parent.
PEAK_MEMORY_PROGRAM = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_benchmark(inputs: BenchmarkInputs) -> TableRows:
    for source_file, word_count in ((inputs.ptb_file, 100_000_000), (COCO_FILE, 10_000_000)):
        with tempfile.TemporaryDirectory() as directory:
            measurements = _measure_preparation(source_file, word_count, Path(directory))
        yield {"workload": f"prepare {source_file.name}", **measurements}
    for copy_count in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            measurements = _measure_training(inputs.ptb_file, copy_count, Path(directory))
        yield {"workload": f"train {inputs.ptb_file.name}", **measurements}


def _write_repeated_corpus(source_file: Path, word_count: int, path: Path) -> None:
    """Repeat the lines of `source_file` until `path` has `word_count` words."""
    lines = [(line.strip(), len(line.split())) for line in read_lines(source_file) if line.strip()]
    written_word_count = 0
    with path.open("w", encoding="utf-8") as file:
        for index, (line, line_length) in enumerate(cycle(lines)):
            # The added rare word makes the sentences distinct, and the vocabulary a million words.
            file.write(f"{line} x{index % 1_000_003}\n")
            written_word_count += line_length + 1
            if written_word_count >= word_count:
                break


def _measure_preparation(source_file: Path, word_count: int, directory: Path) -> dict[str, float]:
    corpus_file = directory / "large.txt"
    _write_repeated_corpus(source_file, word_count, corpus_file)
    arguments = ("prepare", f"data.path={corpus_file}", f"output={directory}/runs")
    command = [sys.executable, "-c", PEAK_MEMORY_PROGRAM, *TAVAE_COMMAND, *arguments]
    seconds, peak_kib = time_call(subprocess.check_output, command)
    token_count = sum(run_tavae(*arguments)["words"].values())
    return {
        "words": token_count,
        "words per second": round(token_count / seconds),
        "MiB": round(int(peak_kib) / 2**10),
    }


def _measure_training(source_file: Path, copy_count: int, directory: Path) -> dict[str, float]:
    corpus_file = directory / "copies.txt"
    corpus_file.write_bytes(source_file.read_bytes() * copy_count)
    # A step's cost depends on the vocabularies, so keep them the same for every `copy_count`.
    data_overrides = [
        f"data.path={corpus_file}",
        "data.min_count=1",
        f"data.topic_min_documents={10 * copy_count}",
    ]
    corpus = run_tavae("prepare", *data_overrides, f"output={directory}/runs")
    overrides = [
        *data_overrides,
        f"train.batch_size={BATCH_SIZE}",
        f"train.validate_every={STEP_COUNT}",
    ]
    start_time = time.time()
    events, resident_mib = train_until_validation(overrides, directory / "runs")
    train_split = Corpus.open(Path(corpus["folder"])).splits["train"]
    batch_sampler = TrainingBatchSampler(train_split, BATCH_SIZE, 0)
    lengths = train_split.lengths
    trained_word_count = sum(lengths[batch_sampler(step)].sum() for step in range(STEP_COUNT))
    return {
        "words": sum(corpus["words"].values()),
        "words per second": round(trained_word_count / sum_step_seconds(events, BATCH_SIZE)),
        "MiB": round(resident_mib),
        "startup": estimate_first_step_time(events, BATCH_SIZE) - start_time,
    }
