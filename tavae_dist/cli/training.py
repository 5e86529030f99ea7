"""The commands that set up, train, evaluate and benchmark a run on this machine.

Imports inside functions are slow ones; see the package's docstring.
"""

from __future__ import annotations

import logging
import shutil
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from tavae_dist.cli.arguments import (
    add_device_argument,
    add_overrides_argument,
    parse_positive_integer,
    pop_output_directory,
)
from tavae_dist.cli.command import Command, JsonObject
from tavae_dist.cli.corpus_summary import format_reading_summary, format_statistics
from tavae_dist.cli.tables import METRIC_COLUMNS, format_metric_table, format_table
from tavae_dist.config.directories import BUNDLED_ROOT, EDITABLE_DIRECTORIES
from tavae_dist.config.overrides import parse_overrides
from tavae_dist.files import make_absolute

if TYPE_CHECKING:
    from tavae_dist.data.prepare.cache import PreparedCorpus
    from tavae_dist.storage.records import TopicRecord
    from tavae_dist.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)

_MAX_PRINTED_WARNINGS = 4
_MAX_TOPICS_WITH_SAMPLES = 12
_SAMPLES_PER_TOPIC = 2


class InitResult(TypedDict):
    folder: str  # the target directory
    copied: list[str]
    differing: list[str]  # existing files that differ from the bundled ones


class InitCommand(Command[InitResult]):
    """Copy the editable configs/, cluster/, tune/ and slurm/ directories to a project.

    Existing files are never overwritten.

    tavae init
    tavae init my_project
    """

    name = "init"
    summary = "copy the editable configs and job scripts to a directory"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "directory",
            nargs="?",
            type=make_absolute,
            default=".",
            metavar="DIR",
            help="the target directory (default: the working directory)",
        )

    def run(self, args: Namespace) -> InitResult:
        source_files = [
            path
            for name in EDITABLE_DIRECTORIES
            for path in (BUNDLED_ROOT / name).rglob("*")
            if path.is_file()
        ]
        copied, differing = [], []
        for source in sorted(source_files):
            relative_path = source.relative_to(BUNDLED_ROOT)
            target = args.directory / relative_path
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                # The permissions are not copied, because an installed package may be read-only.
                shutil.copyfile(source, target)
                copied.append(str(relative_path))
            elif target.read_bytes() != source.read_bytes():
                differing.append(str(relative_path))
        return {"folder": str(args.directory), "copied": copied, "differing": differing}

    def render(self, result: InitResult) -> str:
        lines = [f"Copied {len(result['copied'])} files to {result['folder']}."]
        lines += [f"Kept {path}, which differs from the default." for path in result["differing"]]
        lines.append("Commands that you run in that directory use its files.")
        return "\n".join(lines)


class PrepareCommand(Command[JsonObject]):
    """Tokenize a corpus, build its vocabularies, cache it and print its statistics.

    `tavae train` does this automatically if the corpus is not cached.

    tavae prepare data=clinc150
    tavae prepare data.path=reviews.csv data.text=review data.label=stars
    """

    name = "prepare"
    summary = "tokenize and cache a corpus, and print its statistics"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_overrides_argument(parser, "data.* overrides and output=DIR; see configs/config.yaml")

    def run(self, args: Namespace) -> JsonObject:
        from tavae_dist.data.prepare.cache import prepare_corpus
        from tavae_dist.runner.compose import compose_run

        config = compose_run(parse_overrides(args.overrides))
        corpus = prepare_corpus(config.data, config.corpus_cache)
        return {
            "name": corpus.name,
            "folder": str(corpus.directory),
            **corpus.manifest,
            "reading": corpus.summary,
        }

    def render(self, result: JsonObject) -> str:
        manifest: Any = result
        return (
            f"{result['name']}, fingerprint {result['fingerprint']}, in {result['folder']}\n\n"
            f"{format_reading_summary(result['reading'], manifest)}\n\n"
            f"{format_statistics(manifest)}"
        )


class TrainCommand(Command[JsonObject]):
    """Train and evaluate a model.

    Repeating the command resumes an interrupted run, or prints the result of a finished one.

    tavae train data=clinc150 recipe=quick
    tavae train model=ctermgan data=cr
    tavae train data.path=reviews.csv model.topics=20 train.epochs=10 ranks=2
    """

    name = "train"
    summary = "train a model, or resume its training"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_overrides_argument(parser, "config overrides; see configs/config.yaml")

    def run(self, args: Namespace) -> JsonObject:
        from tavae_dist.launch.cancel import clear_cancellation
        from tavae_dist.runner.define import define_run
        from tavae_dist.runner.execute import execute_run

        prepared_corpora: dict[str, PreparedCorpus] = {}
        run = define_run(parse_overrides(args.overrides), prepared_corpora)
        (corpus,) = prepared_corpora.values()
        log.info("%s\n", format_reading_summary(corpus.summary, corpus.manifest))
        clear_cancellation(run.directory)
        return execute_run(run)

    def render(self, result: JsonObject) -> str:
        return _format_training_result(result)


class ResumeCommand(Command[JsonObject]):
    """Resume a run with the config that is stored in its directory.

    tavae resume runs/tavae-coco-3f9c2d1ab042 ranks=1 device=cpu
    """

    name = "resume"
    summary = "resume a run from its directory"

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_run_arguments(parser, "overrides of ranks, device or strategy")
        parser.add_argument(
            "--unless-cancelled",
            action="store_true",
            help="stop immediately if the run is cancelled, instead of clearing the cancellation",
        )

    def run(self, args: Namespace) -> JsonObject:
        from tavae_dist.launch.cancel import clear_cancellation
        from tavae_dist.runner.execute import execute_run
        from tavae_dist.runner.run import Run

        run_directory, overrides = _parse_run_arguments(args)
        run = Run.open(run_directory).apply_overrides(overrides)
        if not args.unless_cancelled:
            clear_cancellation(run_directory)
        return execute_run(run)

    def render(self, result: JsonObject) -> str:
        return _format_training_result(result)


class EvaluateCommand(Command[JsonObject]):
    """Evaluate a finished or paused run again, without training.

    tavae evaluate 3f9c eval.samples=200 eval.sentences=5000 ranks=2
    tavae evaluate 3f9c eval.fluency=openai-community/gpt2
    """

    name = "evaluate"
    summary = "evaluate a finished run again"

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_run_arguments(parser, "overrides of eval.*, ranks, device or strategy")

    def run(self, args: Namespace) -> JsonObject:
        run_directory, overrides = _parse_run_arguments(args)  # fails before the slow imports
        from tavae_dist.config.model_names import make_model_paths_absolute
        from tavae_dist.runner.execute import reevaluate_run
        from tavae_dist.runner.language_models import update_fluency_model
        from tavae_dist.runner.run import RESUME_OVERRIDE_KEYS, Run

        # Evaluation needs neither the rank count nor the device that the run was trained with.
        runtime_defaults = {"ranks": None, "device": "auto", "strategy": "auto"}
        allowed_keys = (
            "eval.samples",
            "eval.sentences",
            "eval.max_sentences",
            "eval.fluency",
            *RESUME_OVERRIDE_KEYS,
        )
        overrides = runtime_defaults | make_model_paths_absolute(overrides)
        run = Run.open(run_directory).apply_overrides(overrides, allowed_keys)
        if "eval.fluency" in overrides:
            run = update_fluency_model(run)
        return reevaluate_run(run)

    def render(self, result: JsonObject) -> str:
        lines = [format_metric_table(result["metrics"]), ""]
        # For a paused run, the first warning gives the step that was evaluated.
        if result["warnings"] and "paused" in result["warnings"][0]:
            lines.append(result["warnings"][0])
        lines.append(f"Each metric's protocol is in the result files of {result['run_dir']}")
        return "\n".join(lines)


class BenchCommand(Command[JsonObject]):
    """Time the training step of recipe=paper on a text file.

    tavae bench tavae ptb.train.txt --vocab 28000
    """

    name = "bench"
    summary = "time the training step"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "workload",
            choices=["tavae", "ctermgan-mle", "ctermgan-adversarial"],
            help="the training step to time",
        )
        parser.add_argument("file", type=Path, help="a text file with one sentence per line")
        parser.add_argument(
            "--vocab",
            type=parse_positive_integer,
            metavar="SIZE",
            help="pad the file's vocabulary to this size with unused words",
        )
        parser.add_argument(
            "--steps",
            type=parse_positive_integer,
            default=20,
            metavar="N",
            help="the number of timed steps (default: 20)",
        )
        add_device_argument(parser)
        parser.add_argument(
            "--runs",
            type=parse_positive_integer,
            default=1,
            metavar="N",
            help="the number of independent runs to interleave in the process (default: 1)",
        )
        parser.add_argument(
            "--yardstick",
            type=Path,
            metavar="SCRIPT",
            help="also time this reference implementation, and report the speedup over it",
        )
        parser.add_argument(
            "--rounds",
            type=parse_positive_integer,
            default=3,
            metavar="N",
            help="with --yardstick, time both programs alternately N times (default: 3)",
        )

    def run(self, args: Namespace) -> JsonObject:
        from tavae_dist.benchmark.reference import compare_with_reference
        from tavae_dist.benchmark.step import benchmark_step

        if not args.yardstick:
            return benchmark_step(
                args.workload, args.file, args.vocab, args.steps, args.device, args.runs
            )
        shared_arguments = [args.workload, str(args.file.absolute()), "--steps", str(args.steps)]
        if args.vocab:
            shared_arguments += ["--vocab", str(args.vocab)]
        return compare_with_reference(
            args.yardstick, shared_arguments, args.device, args.rounds, args.runs
        )

    def render(self, result: JsonObject) -> str:
        return "\n".join(f"{key}: {value}" for key, value in result.items())


def _add_run_arguments(parser: ArgumentParser, overrides_help: str) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's directory, or a prefix of its id")
    add_overrides_argument(
        parser, f"{overrides_help}; output=DIR is where RUN is looked up (default: runs)"
    )


def _parse_run_arguments(args: Namespace) -> tuple[RunDirectory, dict[str, object]]:
    """Return the directory of RUN, and the overrides other than `output`."""
    from tavae_dist.storage.run_directory import RunDirectory

    overrides = parse_overrides(args.overrides)
    output_directory = pop_output_directory(overrides)
    return RunDirectory.find(args.run, output_directory), overrides


def _format_training_result(result: JsonObject) -> str:
    run_directory = Path(result["run_dir"])
    sections = []
    if topics := result.get("topics"):
        sections.append(f"Topics\n{_format_topics(topics)}")
    if (samples_file := run_directory / "samples.txt").exists():
        samples = samples_file.read_text(encoding="utf-8", errors="replace").removesuffix("\n")
        sections.append(f"Samples from the prior\n{samples}")
    if curve := result.get("curve"):
        sections.append(f"By sampling temperature\n{format_table(curve, METRIC_COLUMNS)}")

    warnings = result["warnings"]
    sections += [f"Warning. {warning}" for warning in warnings[:_MAX_PRINTED_WARNINGS]]
    if omitted_warnings := warnings[_MAX_PRINTED_WARNINGS:]:
        sections.append(f"{len(omitted_warnings)} more warnings are in result.json.")

    heading = "Test split"
    if result["steps"]:
        heading += f", with the weights of step {result['best_step']} of {result['steps']}"
    metrics = result["metrics"]
    main_metrics = {name: metrics[name] for name in METRIC_COLUMNS if name in metrics}
    sections.append(f"{heading}\n{format_metric_table(main_metrics)}")
    sections.append(f"Run: {run_directory}")
    return "\n\n".join(sections)


def _format_topics(topics: Sequence[TopicRecord]) -> str:
    lines = []
    for index, topic in enumerate(topics):
        title = f"{topic['id']} {topic['name'] or ''}".strip()
        lines.append(f"{title}: {' '.join(topic['words'])}")
        if index < _MAX_TOPICS_WITH_SAMPLES:
            lines += [f"    > {sample}" for sample in topic.get("samples", [])[:_SAMPLES_PER_TOPIC]]
    return "\n".join(lines)
