"""The process exit of `tavae`, which skips the interpreter's teardown."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys
from tavae_dist.cli.main import COMMANDS, main

def run_mock_command(args):
    import torch._dynamo  # as every optimizer does; it loads Triton where that is installed
    atexit.register(print, "exit handler", end="")
    return {{"failed": {failed}}}

COMMANDS["status"].run = run_mock_command
COMMANDS["status"].render = lambda result: "result"
sys.exit(main())
"""


@pytest.mark.parametrize("failed", [False, True])
def test_exit_runs_handlers_flushes_output_and_keeps_stderr_empty(failed, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-c", PROGRAM.format(failed=failed), "status"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("result\nexit handler", "")
    assert process.returncode == int(failed)
