"""Install tavae-dist's dependencies into this environment, and compile gensim if necessary."""

import argparse
import platform
import sys
from collections.abc import Collection
from importlib import metadata

from tavae_dist.errors import EXPECTED_ERRORS, TavaeError
from tavae_dist.install.gensim_wheel import get_or_build_wheel
from tavae_dist.install.uv import run_uv

FIRST_UNSUPPORTED_PYTHON = (3, 15)


def check_python_version() -> None:
    """Enforce the upper bound of the package's requires-python, which uv ignores."""
    if sys.version_info >= FIRST_UNSUPPORTED_PYTHON:
        raise TavaeError(
            f"tavae-dist does not support Python {platform.python_version()}, because Ray has no "
            "build for it. Create the environment with `uv venv --python 3.14`."
        )


def select_requirements(requirements: list[str], extras: Collection[str]) -> list[str]:
    """Return the unconditional `requirements` and those of `extras`, without their markers.

    `requirements` are Requires-Dist values. The only marker that this package uses is `extra`.
    """
    selected = []
    for line in requirements:
        requirement, _, extra = line.partition("; extra == ")
        if not extra or extra.strip("'\"") in extras:
            selected.append(requirement.rstrip())
    return selected


def install_requirements(requirements: list[str]) -> None:
    """Install `requirements`, with a locally built gensim wheel if the index has none."""
    gensim = next(line for line in requirements if line.startswith("gensim"))
    # Succeeds if gensim is already installed, or if the index has a wheel for this interpreter.
    dry_run = ("pip", "install", "--dry-run", "--no-deps", "--only-binary", "gensim", gensim)
    wheels = [] if run_uv(*dry_run, capture_output=True) else [get_or_build_wheel()]
    if not run_uv("pip", "install", *requirements, *wheels):
        raise TavaeError("Could not install the dependencies; see uv's error above.")


def main() -> None:
    try:
        package_metadata = metadata.metadata("tavae-dist")
    except metadata.PackageNotFoundError:
        sys.exit(f"error: tavae-dist is not installed for {sys.executable}. See docs/install.md.")
    parser = argparse.ArgumentParser("python -m tavae_dist.install", description=__doc__)
    parser.add_argument(
        "--extra",
        action="append",
        default=[],
        choices=package_metadata.get_all("Provides-Extra"),
        help="also install this group of optional dependencies; may be repeated",
    )
    extras = parser.parse_args().extra
    try:
        check_python_version()
        requirements = package_metadata.get_all("Requires-Dist", [])
        install_requirements(select_requirements(requirements, extras))
    except EXPECTED_ERRORS as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
