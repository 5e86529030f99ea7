"""Copies of the runs in tests/release, for tests that need results but no training."""

import json
import shutil
import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).parent / "release" / "version_1" / "files.tar.xz"
FINISHED_RUN = "tavae-requests-3f400c9d30b8"


def extract_release_output(directory):
    """Extract the stored files to `directory`, and return their output directory."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory / "runs"


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def write_seed_run(release_output, output_directory, seed, warnings=(), missing_metric=None):
    """Write the finished run with `seed`, and without curves. Its id is "seed<seed>"."""
    run_directory = output_directory / f"tavae-requests-seed{seed}"
    run_directory.mkdir(parents=True)
    for name in ("run.json", "result.json", "state.json"):
        shutil.copy(release_output / FINISHED_RUN / name, run_directory)
    config = json.loads((run_directory / "run.json").read_text())["config"]
    update_json(run_directory / "run.json", id=f"seed{seed}", config=config | {"seed": seed})
    result = json.loads((run_directory / "result.json").read_text())
    result["warnings"] = list(warnings)
    result.pop("curve", None)
    for key in ("metrics", "protocols"):
        result[key].pop(missing_metric, None)
    (run_directory / "result.json").write_text(json.dumps(result))
    return run_directory
