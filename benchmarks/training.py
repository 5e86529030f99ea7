"""Seconds of `tavae train`, against the seconds of its training steps alone."""

import sys
import time
from pathlib import Path

from benchmarks.harness import (
    MINIMAL_EVALUATION,
    BenchmarkInputs,
    TableRows,
    estimate_first_step_time,
    run_tavae,
    sum_step_seconds,
)
from tavae_dist.files import read_json_lines
from tavae_dist.storage.run_directory import RunDirectory

# These give a run of about ten minutes. A TA-VAE run with default settings is much shorter.
LONG_RUN_OVERRIDES = ("train.max_tokens=5000000", *MINIMAL_EVALUATION)


def run_benchmark(inputs: BenchmarkInputs) -> TableRows:
    overrides_by_run = inputs.run_overrides | {
        ("tavae", "long"): [
            f"data.path={inputs.ptb_file}",
            *LONG_RUN_OVERRIDES,
            f"output={inputs.output_directory}",
        ]
    }
    for (model, size), overrides in overrides_by_run.items():
        start_time = time.time()
        result = run_tavae("train", *overrides)
        end_time = time.time()
        if result["resumed_from_step"]:
            print(f"Skipped {result['run_dir']}, which existed already.", file=sys.stderr)
            continue
        run_directory = RunDirectory(Path(result["run_dir"]))
        events = list(read_json_lines(run_directory.metrics_file))
        batch_size = run_directory.read_record()["config"]["train"]["batch_size"]
        step_seconds = sum_step_seconds(events, batch_size)
        last_checkpoint_time = max(run_directory.checkpoint_directory.iterdir()).stat().st_mtime
        yield {
            "model": model,
            "run": size,
            "startup": estimate_first_step_time(events, batch_size) - start_time,
            "steps": step_seconds,
            "until the last checkpoint": last_checkpoint_time - start_time,
            "ratio": (last_checkpoint_time - start_time) / step_seconds,
            "final evaluation": end_time - last_checkpoint_time,
        }
