"""`status`, `results` and `report` in a process that cannot write to the output directory."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from stored_runs import extract_release_output, update_json, write_seed_run

from tavae_dist.storage.run_directory import RunDirectory

# Runs the commands in its argument, and prints the exit code and output of each.
SCRIPT = """
import contextlib, io, json, os, sys
from tavae_dist.cli.main import main
assert not os.access("outputs/missing", os.W_OK)
for arguments in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exit_code = main([*arguments, "--json"])
    print(json.dumps([exit_code, json.loads(output.getvalue() or "null")]))
"""
DATABASE_STATES = ("missing", "stale", "current", "corrupt", "without_id", "released")


@pytest.fixture(scope="module")
def release_output(tmp_path_factory):
    return extract_release_output(tmp_path_factory.mktemp("release"))


def run_read_only(method, commands):
    """Run `commands` while `outputs` is read-only. Return the exit code and output of each."""
    if method == "mount":
        script = 'mount --bind -o ro outputs outputs; exec "$@"'
        prefix = ["unshare", "--mount", "sh", "-ec", script, "sh"]
    else:
        subprocess.run(["chmod", "-R", "a-w", "outputs"], check=True)
        prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else ["env"]
    try:
        if not shutil.which(prefix[0]) or subprocess.run([*prefix, "true"]).returncode:
            pytest.skip(f"{prefix[0]} is missing or not permitted")
        command = [*prefix, sys.executable, "-c", SCRIPT, json.dumps(commands)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    finally:
        subprocess.run(["chmod", "-R", "u+w", "outputs"], check=True)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.mark.parametrize("method", ["permissions", pytest.param("mount", marks=pytest.mark.slow)])
def test_commands_give_current_results(method, tavae, release_output):
    for state in DATABASE_STATES[:-1]:
        output_directory = Path("outputs", state)
        runs = [write_seed_run(release_output, output_directory, seed) for seed in range(4)]
        for run in runs[2:]:  # one is killed, and the other is locked below
            (run / "result.json").unlink()
            update_json(run / "state.json", status="running")
            (run / ".lock").touch()
        if state != "missing":
            tavae("results", f"output={output_directory}")
    shutil.copytree(release_output, "outputs/released")
    shutil.rmtree("outputs/stale/tavae-requests-seed0")
    update_json(Path("outputs/stale/tavae-requests-seed1/result.json"), warnings=["New."])
    write_seed_run(release_output, Path("outputs/stale"), 9)
    Path("outputs/corrupt/results.sqlite").write_text("not a database" * 20)
    Path("outputs/without_id/.output-id").unlink()
    commands = [
        [command, f"output=outputs/{state}"]
        for state in DATABASE_STATES
        for command in ("status", "results")
    ]
    commands.append(["results", "output=outputs/current", "seed=1"])
    commands.append(["report", "output=outputs/current", "--to=report"])

    with RunDirectory(Path("outputs/current/tavae-requests-seed3")).acquire_lock():
        *actual, default_report = run_read_only(
            method, [*commands, ["report", "output=outputs/current"]]
        )
        for path in Path("outputs").glob("*/results.sqlite"):
            path.unlink()
        expected = [[0, tavae(*command)] for command in commands]

    assert actual == expected
    assert actual[-1][1]["runs"] == {"done": 2, "failed": 1, "running": 1}
    assert default_report == [2, None]
