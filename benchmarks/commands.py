"""Seconds of each command, on a small and on a large input."""

import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.harness import TAVAE_COMMAND, BenchmarkInputs, TableRows, run_tavae, time_command
from tavae_dist.data.readers.text import read_lines

SENTENCE_COUNTS = {"small": 10, "large": 10_000}
# A single timing of these is mostly noise, so the median of five is reported.
FAST_COMMANDS = ("--help", "status", "results")


def run_benchmark(inputs: BenchmarkInputs) -> TableRows:
    yield {
        "command": "python -c 'import torch'",
        "small": time_command(sys.executable, "-c", "import torch"),
    }
    with tempfile.TemporaryDirectory() as directory:
        commands_by_size = {
            size: _build_commands(inputs, size, Path(directory, size)) for size in SENTENCE_COUNTS
        }
        # Index the runs beforehand. The `results` benchmark times indexing.
        run_tavae("results", f"output={inputs.output_directory}")
        for name in commands_by_size["small"]:
            repeat_count = 5 if name in FAST_COMMANDS else 1
            seconds_by_size = {
                size: median(
                    time_command(*TAVAE_COMMAND, *commands[name]) for _ in range(repeat_count)
                )
                for size, commands in commands_by_size.items()
                if name in commands
            }
            yield {"command": name, **seconds_by_size}


def _build_commands(inputs: BenchmarkInputs, size: str, directory: Path) -> dict[str, list[object]]:
    """Return the arguments of `tavae` by row name, and write their input files to `directory`."""
    sentence_count = SENTENCE_COUNTS[size]
    tavae_run = inputs.get_or_train_run("tavae", size)
    ctermgan_run = inputs.get_or_train_run("ctermgan", size)
    lines = list(read_lines(inputs.ptb_file))
    directory.mkdir()
    texts_file = directory / "texts.txt"
    texts_file.write_text("".join(lines[:sentence_count]), encoding="utf-8")
    references_file = directory / "references.txt"
    references_file.write_text("".join(lines[-sentence_count:]), encoding="utf-8")

    shared_output = f"output={inputs.output_directory}"
    empty_output = f"output={directory}"
    corpus = "data=cr" if size == "small" else f"data.path={inputs.ptb_file}"
    generate_options = ["-n", sentence_count, "--topic", 1]
    path_options = ["--steps", sentence_count // 10 + 5]
    size_dependent_commands: dict[str, list[object]] = {
        "prepare": ["prepare", corpus, empty_output],
        "submit --dry-run": ["submit", "study=tavae_all", corpus, empty_output, "--dry-run"],
        "train, finished run": ["train", *inputs.run_overrides["tavae", size]],
        "resume, finished run": ["resume", tavae_run],
        "topics": ["topics", tavae_run],
        "generate, TA-VAE": ["generate", tavae_run, *generate_options],
        "generate --top-p 0.9": ["generate", tavae_run, *generate_options, "--top-p", 0.9],
        "generate, CTERM-GAN": ["generate", ctermgan_run, *generate_options],
        "infer": ["infer", tavae_run, "--file", texts_file],
        "reconstruct": ["reconstruct", tavae_run, "--file", texts_file],
        "transfer": ["transfer", tavae_run, "--file", texts_file, "--topic", 1],
        "interpolate": ["interpolate", tavae_run, *lines[:2], *path_options],
        "traverse": ["traverse", tavae_run, lines[1], "--topic", 1, *path_options],
        "export": ["export", tavae_run, directory / "exported"],
        "score": ["score", texts_file, "--references", references_file],
    }
    if size == "large":
        return size_dependent_commands
    return {
        "--help": ["--help"],
        "init": ["init", directory / "project"],
        **{name: [name, shared_output] for name in ("status", "results", "report")},
        "cancel": ["cancel", "--all", shared_output],
        "evaluate": ["evaluate", tavae_run],
        **size_dependent_commands,
    }
