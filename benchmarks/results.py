"""Seconds of `tavae results` on 10,000 copies of a finished run, with five seeds per variant."""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.harness import TAVAE_COMMAND, BenchmarkInputs, TableRows, time_command
from tavae_dist.files import read_json

RUN_COUNT = 10_000
SEED_COUNT = 5


def write_run_copies(output_directory: Path, source_directory: Path) -> None:
    """Write `RUN_COUNT` runs that differ from the source in their id, settings and metrics."""
    record = read_json(source_directory / "run.json")
    result = read_json(source_directory / "result.json")
    for index in range(RUN_COUNT):
        variant, seed = divmod(index, SEED_COUNT)
        run_id = f"{index:012x}"
        record |= {"id": run_id, "variant": str(variant), "changes": {"model.lambda_s": variant}}
        record["config"]["seed"] = seed
        result["metrics"] = {name: value * 1.00001 for name, value in result["metrics"].items()}
        run_directory = output_directory / f"run-{run_id}"
        run_directory.mkdir()
        (run_directory / "run.json").write_text(json.dumps(record))
        (run_directory / "result.json").write_text(json.dumps(result))
        for name in ("metrics.jsonl", "provenance.json", "state.json"):
            (run_directory / name).symlink_to(source_directory / name)


def run_benchmark(inputs: BenchmarkInputs) -> TableRows:
    with tempfile.TemporaryDirectory() as directory:
        write_run_copies(Path(directory), inputs.get_or_train_run("tavae", "large"))
        os.sync()
        for name, arguments in {
            "first call, which indexes the runs": [],
            "table": [],
            "--json": ["--json"],
            "--group": ["--group"],
            "one filter": ["seed=0"],
        }.items():
            seconds = time_command(*TAVAE_COMMAND, "results", f"output={directory}", *arguments)
            yield {"call": name, "seconds": seconds}
