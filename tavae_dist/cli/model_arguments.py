"""The arguments that name a trained model and its input texts.

Imports inside functions are slow ones; see the package's docstring.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

import tavae_dist
from tavae_dist.cli.arguments import OUTPUT_HELP, add_device_argument, parse_output_directory
from tavae_dist.errors import InputError
from tavae_dist.files import make_absolute

if TYPE_CHECKING:
    from tavae_dist.api import Model


def add_model_arguments(
    parser: ArgumentParser, metavar: str = "output=DIR", help_text: str | None = None
) -> None:
    """Add RUN, `--device` and `positionals`, which holds `output=DIR` and the command's inputs.

    `metavar` and `help_text` describe those inputs, if the command has any.
    """
    parser.add_argument(
        "run", metavar="RUN", help="a run's directory, a prefix of its id, or an exported model"
    )
    parser.add_argument(
        "positionals",
        nargs="*",
        default=[],
        metavar=metavar,
        help=f"{help_text}; output=DIR sets {OUTPUT_HELP}" if help_text else OUTPUT_HELP,
    )
    add_device_argument(parser)


def add_model_and_text_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser, "TEXT", "the input texts")
    parser.add_argument(
        "--file",
        type=make_absolute,
        help="more input texts, in any format that data.path accepts; settings such as "
        "data.text=COLUMN apply to it",
    )


def get_positional_arguments(args: Namespace, expected_count: int | None = None) -> list[str]:
    """Return the arguments after RUN other than `output=DIR`, and check their number."""
    arguments = [argument for argument in args.positionals if not argument.startswith("output=")]
    if expected_count is not None and len(arguments) != expected_count:
        raise InputError(
            f"Expected {expected_count} arguments after RUN, not counting output=DIR, "
            f"but got {arguments}. Quote any text that contains spaces."
        )
    return arguments


def read_texts(args: Namespace) -> list[str]:
    """Return the TEXT arguments, followed by the texts of `--file`."""
    texts = get_positional_arguments(args)
    if args.file:
        from tavae_dist.cli.input_file import is_reader_setting, read_input_file

        settings = list(filter(is_reader_setting, texts))
        texts = [text for text in texts if text not in settings]
        texts += read_input_file(args.file, settings)
    if not texts:
        raise InputError("No input texts. Pass TEXT arguments, or --file.")
    return texts


def load_model(args: Namespace) -> Model:
    from tavae_dist.distributed.devices import configure_cpu_runtime

    configure_cpu_runtime()  # affects the whole process, so `tavae_dist.load` does not call it
    output_directory = parse_output_directory(
        argument for argument in args.positionals if argument.startswith("output=")
    )
    return tavae_dist.load(args.run, output_directory, args.device)
