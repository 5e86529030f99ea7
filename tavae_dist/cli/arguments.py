"""Arguments that commands in several modules share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterable
from pathlib import Path

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.errors import InputError
from tavae_dist.files import make_absolute

OUTPUT_HELP = "the directory that contains the runs (default: runs)"


def add_overrides_argument(
    parser: ArgumentParser, help_text: str, metavar: str = "key=value"
) -> None:
    """Add `overrides`, a list of `key=value` arguments."""
    # Without a default, argparse reports it as required when a preceding RUN is missing.
    parser.add_argument("overrides", nargs="*", default=[], metavar=metavar, help=help_text)


def add_output_argument(parser: ArgumentParser) -> None:
    """Add `overrides` for a command whose only override is `output=DIR`."""
    add_overrides_argument(parser, OUTPUT_HELP, metavar="output=DIR")


def add_device_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="auto selects a GPU if one is available (default: auto)",
    )


def add_force_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--force",
        action="store_true",
        help="also overwrite files that tavae did not write, or that were edited since",
    )


def pop_output_directory(overrides: dict[str, object]) -> Path:
    """Remove `output` from `overrides`, and return its value as an absolute path."""
    return make_absolute(str(overrides.pop("output", "runs")))


def parse_output_directory(arguments: Iterable[str]) -> Path:
    """Return the directory of `output=DIR` in `arguments`, and reject any other override."""
    overrides = parse_overrides(arguments)
    output_directory = pop_output_directory(overrides)
    if overrides:
        raise InputError(f"Unknown setting {min(overrides)}: this command accepts only output=DIR.")
    return output_directory


def parse_positive_integer(text: str) -> int:
    try:
        value = int(text)
    except ValueError:
        raise ArgumentTypeError(f"must be an integer, not {text!r}") from None
    if value < 1:
        raise ArgumentTypeError(f"must be at least 1, not {value}")
    return value
