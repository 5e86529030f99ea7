"""The entry point of `tavae`: selects a command, runs it and maps errors to exit codes."""

import argparse
import atexit
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tavae_dist import __version__
from tavae_dist.cli import augment, cluster, inference, results, training, tune
from tavae_dist.cli.command import Command
from tavae_dist.errors import (
    EXPECTED_ERRORS,
    TavaeError,
    describe_error,
    translate_allocation_failures,
)
from tavae_dist.files import name_path_in_errors
from tavae_dist.processes import detect_rank_info

_COMMANDS_BY_HEADING: dict[str, list[Command[Any]]] = {
    "training": [
        training.InitCommand(),
        training.PrepareCommand(),
        training.TrainCommand(),
        training.ResumeCommand(),
    ],
    "inference": [
        inference.TopicsCommand(),
        inference.GenerateCommand(),
        augment.AugmentCommand(),
        inference.InferCommand(),
        inference.ReconstructCommand(),
        inference.TransferCommand(),
        inference.InterpolateCommand(),
        inference.TraverseCommand(),
        inference.ExportCommand(),
    ],
    "evaluation": [training.EvaluateCommand(), results.ScoreCommand()],
    "studies and sweeps": [
        cluster.SubmitCommand(),
        tune.TuneCommand(),
        cluster.StatusCommand(),
        cluster.CancelCommand(),
        cluster.DoctorCommand(),
    ],
    "results and benchmarks": [
        results.ResultsCommand(),
        results.ReportCommand(),
        training.BenchCommand(),
    ],
}
COMMANDS = {command.name: command for group in _COMMANDS_BY_HEADING.values() for command in group}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code.

    If `arguments` is None, they are read from `sys.argv`, and the process later exits with the
    returned code, without the interpreter's teardown.
    """
    if arguments is not None:
        return _run_command(list(arguments))
    exit_code: int | None = None

    @atexit.register  # before the command's imports register handlers, so it runs after theirs
    def skip_interpreter_teardown() -> None:
        """Exit immediately, because freeing torch's objects takes a second.

        `gc.freeze` also avoids that cost, but Triton then reports the objects as leaks.
        """
        if exit_code is not None:
            logging.shutdown()
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(OSError):  # the command has reported a failed write
                    stream.flush()
            os._exit(exit_code)

    exit_code = _run_command(sys.argv[1:])
    return exit_code


def _run_command(arguments: list[str]) -> int:
    command = COMMANDS[_build_main_parser().parse_args(arguments[:1]).command]
    args = _build_command_parser(command).parse_intermixed_args(arguments[1:])

    if isinstance(sys.stdout, io.TextIOWrapper):  # a SLURM job's locale may be ASCII
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    rank_info = detect_rank_info()
    is_rank_zero = rank_info is None or rank_info.rank == 0
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tavae_dist").setLevel(logging.INFO if is_rank_zero else logging.ERROR)
    try:
        with translate_allocation_failures(_get_memory_advice(command)):
            result = command.run(args)
            if is_rank_zero:
                with name_path_in_errors("standard output"):
                    command.print_result(result, args.json)
    except BrokenPipeError:  # as in `tavae results | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except EXPECTED_ERRORS as error:
        print(f"tavae {command.name}: {describe_error(error)}", file=sys.stderr)
        return error.exit_code if isinstance(error, TavaeError) else 1
    except KeyboardInterrupt:
        is_resumable = command not in _COMMANDS_BY_HEADING["inference"]
        advice = " Repeat the command to resume." if is_resumable else ""
        print(f"tavae {command.name}: Interrupted.{advice}", file=sys.stderr)
        return 128 + signal.SIGINT
    return 1 if result.get("failed") else 0


def _get_memory_advice(command: Command[Any]) -> str:
    """Return what to lower after a failed allocation. A run names its own settings instead."""
    if command in _COMMANDS_BY_HEADING["inference"]:
        return (
            "Pass fewer or shorter texts, or lower -n or --steps. "
            "If the GPU is full, use --device cpu."
        )
    return "Use a smaller input, or a machine with more memory."


def _build_main_parser() -> argparse.ArgumentParser:
    """Return the parser of the first argument, which is a command's name or a global option."""
    sections = []
    for heading, commands in _COMMANDS_BY_HEADING.items():
        lines = [f"  {command.name:<13}{command.summary}" for command in commands]
        sections.append("\n".join([f"{heading}:", *lines]))
    parser = argparse.ArgumentParser(
        "tavae",
        usage="%(prog)s [-h] [--version] COMMAND ...",
        description="Train topic-controllable text generators.",
        epilog="\n\n".join([*sections, "`tavae COMMAND --help` shows its options and examples."]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "command", choices=COMMANDS, metavar="COMMAND", help="one of the commands below"
    )
    return parser


def _build_command_parser(command: Command[Any]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"tavae {command.name}",
        description=command.description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    return parser
