"""A wrapper around uv, which applies the user's index, proxy and cache settings."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tavae_dist.errors import TavaeError


def find_uv() -> str:
    """Return the path of uv from $UV, this Python environment or PATH, in that order.

    uv sets $UV for its child processes.
    """
    scripts_directory = sysconfig.get_path("scripts")
    uv = os.getenv("UV") or shutil.which("uv", path=scripts_directory) or shutil.which("uv")
    if not uv:
        raise TavaeError("uv is not installed. Run `pip install uv`, then repeat this command.")
    return uv


def run_uv(*arguments: str | Path, capture_output: bool = False) -> bool:
    """Run a uv command for this interpreter, and return whether it succeeded."""
    command = [find_uv(), *arguments, "--python", sys.executable]
    return subprocess.run(command, capture_output=capture_output).returncode == 0
