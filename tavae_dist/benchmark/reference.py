"""The comparison of `tavae bench` with a reference implementation (`--yardstick`)."""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, TypedDict

from tavae_dist.benchmark.step import BenchmarkReport
from tavae_dist.distributed.devices import select_device
from tavae_dist.errors import InputError, TavaeError


class ReferenceReport(TypedDict):
    """The keys that a reference script's JSON output must have."""

    vocab: int
    sentences_per_second: float


class ComparisonReport(BenchmarkReport):
    """The report of the round with the median throughput, and the reference script's figures."""

    yardstick_vocab: int
    yardstick_sentences_per_second: float  # the median over the rounds
    ratios: list[float]  # this package's throughput divided by the reference's, in each round
    ratio: float  # the median of `ratios`


def compare_with_reference(
    script: Path, arguments: list[str], device: str, repetition_count: int, run_count: int = 1
) -> ComparisonReport:
    """Run `script` and `tavae bench` alternately, `repetition_count` times, each in a new process.

    Both programs get the command-line `arguments`. Only `tavae bench` gets `run_count`.
    """
    if not script.is_file():
        raise InputError(f"--yardstick: {script} is not a file. Pass the reference script's path.")
    arguments = [*arguments, "--device", select_device(device).type]
    bench_arguments = ["bench", *arguments, "--runs", str(run_count), "--json"]
    reference_reports: list[ReferenceReport] = []
    reports: list[BenchmarkReport] = []
    for _ in range(repetition_count):
        reference_reports.append(_run_python(["-B", str(script), *arguments]))
        reports.append(_run_python(["-m", "tavae_dist", *bench_arguments]))

    reference_rates = [report["sentences_per_second"] for report in reference_reports]
    ratios = [
        round(report["sentences_per_second"] / reference_rate, 2)
        for report, reference_rate in zip(reports, reference_rates, strict=True)
    ]
    reports.sort(key=lambda report: report["sentences_per_second"])
    return {
        **reports[repetition_count // 2],
        "yardstick_vocab": reference_reports[0]["vocab"],
        "yardstick_sentences_per_second": statistics.median(reference_rates),
        "ratios": ratios,
        "ratio": statistics.median(ratios),
    }


def _run_python(arguments: list[str]) -> Any:
    """Run the Python interpreter with `arguments`, and parse its standard output as JSON."""
    process = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=False
    )
    if process.returncode != 0:
        raise TavaeError(
            f"python {' '.join(arguments)} failed with exit code {process.returncode}:\n"
            f"{process.stderr.strip()}"
        )
    return json.loads(process.stdout)
