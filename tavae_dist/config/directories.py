"""Lookup of YAML files. Those in the working directory override the bundled ones."""

from pathlib import Path

EDITABLE_DIRECTORIES = ("configs", "cluster", "tune", "slurm")
# The name of a file that exists in BUNDLED_ROOT only if the code is a snapshot for queued jobs.
SNAPSHOT_MARKER = "frozen"

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_WHEEL_ROOT = _PACKAGE_DIRECTORY / "bundled"
# The parent of EDITABLE_DIRECTORIES: inside the package in a wheel, and beside it in a checkout.
BUNDLED_ROOT = _WHEEL_ROOT if _WHEEL_ROOT.is_dir() else _PACKAGE_DIRECTORY.parent

# Limited, because `tune/` in the working directory could be another program's large output tree.
_MAX_SEARCH_DEPTH = 3


def find_yaml_files(directory: str) -> dict[str, Path]:
    """Return the bundled and the user's YAML files in `directory`, such as "configs".

    Each key is the file's path relative to `directory`, without the suffix: "model/tavae".
    """
    bundled_files = _scan_directory(BUNDLED_ROOT / directory)
    if (BUNDLED_ROOT / SNAPSHOT_MARKER).exists():  # a snapshot already includes the user's files
        return bundled_files
    user_files = _scan_directory(Path(directory).absolute())
    if directory == "configs" and not any(name.startswith("recipe/") for name in user_files):
        # Without recipes beside it, configs/config.yaml probably belongs to another project.
        user_files.pop("config", None)
    return dict(sorted((bundled_files | user_files).items()))


def _scan_directory(directory: Path) -> dict[str, Path]:
    patterns = ["*/" * depth + "[!.]*.yaml" for depth in range(_MAX_SEARCH_DEPTH)]
    paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
    return {path.relative_to(directory).with_suffix("").as_posix(): path for path in paths}
