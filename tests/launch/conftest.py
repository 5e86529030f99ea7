import os
import shutil
import subprocess
import tempfile

import pytest
from sandbox import SANDBOX_SCRIPT, LoginNodeClient


@pytest.fixture(scope="session")
def slurm_cluster():
    if os.geteuid() != 0 or not shutil.which("slurmctld"):
        pytest.skip("the sandbox needs root and SLURM's packages")
    # The path of pytest's temporary directory is too long for the sandbox's Unix sockets.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as state_directory,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        monkeypatch.setenv("SLURM_SANDBOX_DIR", f"{state_directory}/s")
        subprocess.run([SANDBOX_SCRIPT, "up"], check=True)
        yield
        subprocess.run([SANDBOX_SCRIPT, "down"], check=True)


@pytest.fixture
def login_node(slurm_cluster, tmp_path):
    directory = tmp_path / "my runs"  # the space tests the quoting of paths
    directory.mkdir()
    client = LoginNodeClient(directory)
    yield client
    client("scancel", "--user=root")
