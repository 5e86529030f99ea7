"""Time the commands and the Python API, against a reference implementation where one exists.

python -m benchmarks --ptb ptb.train.txt --news test_emnlp.txt --large ag_news.csv [PART ...]
"""

import argparse
import importlib
from itertools import groupby
from pathlib import Path

from benchmarks.harness import BenchmarkInputs, print_table
from tavae_dist.files import make_absolute

# Each name is a module of this package with a `run_benchmark` function.
BENCHMARK_NAMES = (
    *("training", "steps", "sizing", "commands", "api"),
    *("corpora", "ranks", "results", "sweeps", "bleu"),
)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="PART",
        help=f"the benchmarks to run (default: all): {', '.join(BENCHMARK_NAMES)}",
    )
    for option, help_text in {
        "--ptb": "the training sentences of Penn Treebank",
        "--news": "the sentences of EMNLP News",
        "--large": "any corpus of several thousand texts, for a TA-VAE run with default settings",
    }.items():
        parser.add_argument(option, type=make_absolute, required=True, help=help_text)
    parser.add_argument(
        "--rounds",
        type=int,
        default=3,
        help="how many times `steps` alternates with the reference implementation (default: 3)",
    )
    parser.add_argument(
        "--output",
        type=make_absolute,
        default=Path("runs/benchmarks").absolute(),
        help="the directory for the runs that the benchmarks share (default: runs/benchmarks)",
    )
    args = parser.parse_args()
    if unknown_names := set(args.names) - set(BENCHMARK_NAMES):
        parser.error(f"unknown PART {min(unknown_names)}; choose from {', '.join(BENCHMARK_NAMES)}")
    inputs = BenchmarkInputs(args.ptb, args.news, args.large, args.rounds, args.output)
    for name in args.names or BENCHMARK_NAMES:
        module = importlib.import_module(f"benchmarks.{name}")  # `bleu` has an optional dependency
        print(f"{module.__doc__}\n", flush=True)
        # Consecutive rows with the same first column form one table.
        for _, rows in groupby(module.run_benchmark(inputs), key=lambda row: next(iter(row))):
            print_table(list(rows))
            print(flush=True)


if __name__ == "__main__":
    main()
