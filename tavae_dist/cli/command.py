"""The base class of the subcommands."""

import inspect
import json
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any, ClassVar

# A result that is built outside this package, and that `--json` prints unchanged.
JsonObject = Mapping[str, Any]


class Command[Result: JsonObject](ABC):
    """A subcommand of `tavae`. A subclass's docstring is its help text, and ends with examples."""

    name: ClassVar[str]
    summary: ClassVar[str]  # its line in `tavae --help`

    @property
    def description(self) -> str:
        """The text of `tavae NAME --help`."""
        return inspect.getdoc(type(self)) or ""

    @abstractmethod
    def add_arguments(self, parser: ArgumentParser) -> None:
        """Declare the command's arguments. `main` adds `--json`."""

    @abstractmethod
    def run(self, args: Namespace) -> Result:
        """Execute the command. If the result has a true "failed" value, the exit code is 1."""

    @abstractmethod
    def render(self, result: Result) -> str:
        """Return the text that is printed without `--json`."""

    def to_json(self, result: Result) -> str:
        """Return the text that is printed with `--json`."""
        return json.dumps(result)

    def print_result(self, result: Result, as_json: bool) -> None:
        """Write the result to stdout. A command overrides this to stream its output."""
        print(self.to_json(result) if as_json else self.render(result), flush=True)
