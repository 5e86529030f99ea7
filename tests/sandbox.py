"""A client for the login node of the temporary SLURM cluster that `slurm-sandbox` starts."""

import json
import subprocess

from support import ROOT, TAVAE_COMMAND, wait_until

SANDBOX_SCRIPT = ROOT / "tests" / "slurm-sandbox"


class LoginNodeClient:
    """A runner of commands on the sandbox's login node, with `directory` as working directory."""

    def __init__(self, directory):
        self.directory = directory

    def __call__(self, *command):
        """Run `command`, assert that it succeeds, and return its stdout."""
        process = subprocess.run(
            [SANDBOX_SCRIPT, "run", *command],
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    def run_expecting_failure(self, *command):
        """Run `command`, assert that its exit code is not 0, and return its stdout."""
        return self("bash", "-c", '! "$@"', "-", *command)

    def run_tavae(self, *arguments):
        """Run `tavae ARGUMENTS --json`, and return the parsed output."""
        return json.loads(self(*TAVAE_COMMAND, *arguments, "--json"))

    def submit_study(self, *arguments):
        return self.run_tavae("submit", "study=tavae_all", *arguments)

    def is_queue_empty(self):
        return not self("squeue", "--noheader")

    def wait_for_results(self):
        """Wait until all jobs have ended, and return the runs that `tavae results` lists."""
        wait_until(self.is_queue_empty, 900, poll_interval=1)
        return self.run_tavae("results")["runs"]
