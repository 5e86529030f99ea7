"""DDP throughput over an epoch of CLINC150, with one thread and a fixed batch size per rank."""

import tempfile
from pathlib import Path

from benchmarks.harness import BenchmarkInputs, TableRows, sum_step_seconds, train_until_validation

LOCAL_BATCH_SIZE = 64


def run_benchmark(inputs: BenchmarkInputs) -> TableRows:
    for world_size in (1, 2):
        batch_size = world_size * LOCAL_BATCH_SIZE
        overrides = [
            "data=clinc150",
            f"ranks={world_size}",
            f"train.batch_size={batch_size}",
            "device=cpu",
        ]
        with tempfile.TemporaryDirectory() as directory:
            events, _ = train_until_validation(overrides, Path(directory), OMP_NUM_THREADS="1")
        throughput = events[-1]["step"] * batch_size / sum_step_seconds(events, batch_size)
        yield {"ranks": world_size, "sentences per second": throughput}
