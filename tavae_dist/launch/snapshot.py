"""Code snapshots: copies of the package and its configs, so that edits do not reach queued runs."""

import os
import shlex
import shutil
from pathlib import Path

from filelock import FileLock

from tavae_dist.config.directories import SNAPSHOT_MARKER, find_yaml_files
from tavae_dist.errors import InputError
from tavae_dist.files import compute_source_hash, copy_file, hash_file, hash_json

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def get_snapshot_directory(output_directory: Path) -> Path:
    """Return the path of the current code's snapshot, named by the hash of source and configs."""
    if os.pathsep in str(output_directory):
        raise InputError(
            f"output={output_directory} contains {os.pathsep!r}, so Python cannot import the code "
            "snapshot from it. Choose another output directory."
        )
    config_hashes = {name: hash_file(path) for name, path in find_yaml_files("configs").items()}
    return output_directory / "code" / hash_json([compute_source_hash(), config_hashes])[:16]


def build_snapshot_environment(snapshot_directory: Path) -> dict[str, str]:
    """Return the environment variables that make a child process import the snapshot.

    Without PYTHONSAFEPATH, `python -m` would prefer a checkout in the working directory.
    """
    paths = filter(None, [str(snapshot_directory), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}


def build_snapshot_exports(snapshot_directory: Path) -> str:
    """Return the shell equivalent of `build_snapshot_environment`, for a job script.

    PYTHONPATH is expanded in the job, because the `cluster.setup` lines can extend it.
    """
    python_path = shlex.quote(str(snapshot_directory)) + '"${PYTHONPATH:+:$PYTHONPATH}"'
    return f"export PYTHONPATH={python_path} PYTHONSAFEPATH=1"


def snapshot_code(snapshot_directory: Path) -> None:
    """Copy the package and the configs to `snapshot_directory` atomically, unless it has them."""
    package_copy = snapshot_directory / _PACKAGE_DIRECTORY.name
    partial_copy = snapshot_directory / "partial"
    with FileLock(snapshot_directory / ".lock"):
        if package_copy.exists():
            return
        shutil.copytree(_PACKAGE_DIRECTORY, partial_copy, dirs_exist_ok=True)
        # A sweep composes the config of each trial from these files while it runs.
        for name, path in find_yaml_files("configs").items():
            copy_file(path, partial_copy / "bundled" / "configs" / f"{name}.yaml")
        (partial_copy / "bundled" / SNAPSHOT_MARKER).touch()
        partial_copy.rename(package_copy)
