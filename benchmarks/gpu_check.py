"""Run the checks that need a GPU: step timings, a default training run and the GPU tests.

python -m benchmarks.gpu_check [--ptb ptb.train.txt] [PART ...]

It fails if a test fails, or if an update falls back from its CUDA graph to eager execution.
Speeds are reported, but a missed target is not a failure.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.harness import REFERENCE_SCRIPT, TAVAE_COMMAND, TableRows, print_table, time_call
from benchmarks.steps import COCO_FILE
from tavae_dist.cli.tables import TableRow
from tavae_dist.nn.fusion import COMPILE_FAILURE_MESSAGE
from tavae_dist.processes import count_available_cores
from tavae_dist.training.cuda_graphs import FALLBACK_MESSAGE

CHECK_NAMES = ("steps", "run", "tests")
_PTB_SENTENCE_COUNT = 42_068
_PTB_VOCABULARY_SIZE = 10_000


class StepTarget(NamedTuple):
    name: str
    run_count: int  # the value of `tavae bench --runs`
    speedup: int  # over the reference implementation


def run_json(failures: list[str], *command: object) -> Any:
    """Run `command` and return its JSON output, or None if it fails.

    A failure, or a fallback to eager execution, is appended to `failures`.
    """
    arguments = list(map(str, command))
    process = subprocess.run(arguments, capture_output=True, text=True)
    has_fallback = any(
        message in process.stderr for message in (FALLBACK_MESSAGE, COMPILE_FAILURE_MESSAGE)
    )
    if process.returncode or has_fallback:
        failures.append(f"{' '.join(arguments)}\n{process.stderr}")
    return None if process.returncode else json.loads(process.stdout)


def write_synthetic_ptb(path: Path) -> Path:
    """Write Zipf-distributed text with PTB's sentence count, vocabulary size and mean length."""
    rng = np.random.default_rng(0)
    lengths = rng.gamma(4.3, 21.1 / 4.3, _PTB_SENTENCE_COUNT).round().clip(1, 80).astype(int)
    frequencies = 1 / np.arange(1, _PTB_VOCABULARY_SIZE + 1)
    token_ids = rng.choice(_PTB_VOCABULARY_SIZE, lengths.sum(), p=frequencies / frequencies.sum())
    digits_to_letters = str.maketrans("0123456789", "bcdfghjklm")
    vocabulary = np.array(
        [f"{index:04d}".translate(digits_to_letters) for index in range(_PTB_VOCABULARY_SIZE)]
    )
    sentences = np.split(vocabulary[token_ids], lengths.cumsum()[:-1])
    path.write_text("\n".join(" ".join(sentence) for sentence in sentences))
    return path


def measure_steps(ptb_file: Path, ptb_name: str, failures: list[str]) -> TableRows:
    tavae_targets = [StepTarget(f"TA-VAE, {ptb_name}", 1, 6), StepTarget("TA-VAE, 8 runs", 8, 20)]
    for workload, path, step_count, targets in [
        ("tavae", ptb_file, 100, tavae_targets),
        ("ctermgan-mle", COCO_FILE, 30, [StepTarget("CTERM-GAN likelihood step, COCO", 1, 15)]),
        ("ctermgan-adversarial", COCO_FILE, 10, [StepTarget("CTERM-GAN adversarial round", 1, 10)]),
    ]:
        arguments = (workload, path, "--steps", step_count, "--device", "cuda")
        reference = run_json(failures, sys.executable, "-B", REFERENCE_SCRIPT, *arguments)
        for target in targets:
            report = run_json(
                failures, *TAVAE_COMMAND, "bench", *arguments, "--runs", target.run_count, "--json"
            )
            if not (reference and report):
                continue
            speedup = report["sentences_per_second"] / reference["sentences_per_second"]
            yield {
                "workload": target.name,
                "result": f"{speedup:.1f} x",
                "target": f"{target.speedup} x",
                "ms": 1000 * report["seconds_per_step"],
                "reference ms": 1000 * reference["seconds_per_step"],
                "graphs": report["graphs"],
                "setup s": report["setup_seconds"],
            }


def measure_default_run(output_directory: Path, failures: list[str]) -> TableRows:
    command = (*TAVAE_COMMAND, "train", "data=clinc150", f"output={output_directory}", "--json")
    seconds, result = time_call(run_json, failures, *command)
    if result:
        yield {
            "workload": "Default CLINC150 run",
            "result": f"{seconds:.1f} s",
            "target": "25 s",
            **{name: result["metrics"][name] for name in ("ppl", "steering")},
        }


def run_gpu_tests(failures: list[str]) -> None:
    # Collecting all test files would import packages that a GPU image may lack.
    paths = [path for path in Path("tests").rglob("test_*.py") if "mark.gpu" in path.read_text()]
    worker_count = min(12, count_available_cores())
    command = [sys.executable, "-m", "pytest", f"--numprocesses={worker_count}", "-qm", "gpu"]
    if subprocess.call([*command, *paths]):
        failures.append("the GPU tests")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="PART",
        help=f"the checks to run (default: all): {', '.join(CHECK_NAMES)}",
    )
    parser.add_argument(
        "--ptb",
        type=Path,
        help="the training sentences of Penn Treebank (default: random text with its statistics)",
    )
    args = parser.parse_args()
    if unknown_names := set(args.names) - set(CHECK_NAMES):
        parser.error(f"unknown PART {min(unknown_names)}; choose from {', '.join(CHECK_NAMES)}")
    names = args.names or CHECK_NAMES
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU.")
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path.cwd()), os.getenv("PYTHONPATH", "")])
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}", flush=True)
    rows: list[TableRow] = []
    failures: list[str] = []
    with tempfile.TemporaryDirectory() as directory:
        if "steps" in names:
            ptb_file = args.ptb or write_synthetic_ptb(Path(directory, "synthetic.txt"))
            rows += measure_steps(ptb_file, "PTB" if args.ptb else "random text like PTB", failures)
        if "run" in names:
            rows += measure_default_run(Path(directory, "runs"), failures)
    if rows:
        print_table(rows)
    if "tests" in names:
        run_gpu_tests(failures)
    if failures:
        sys.exit("\n".join(f"Failed: {failure}" for failure in failures))


if __name__ == "__main__":
    main()
