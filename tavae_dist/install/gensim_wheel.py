"""A local build of gensim, for an interpreter that has no published wheel.

gensim 4.4.0's sdist does not compile on Python 3.12 or later: its C files are from Cython 0.29, and
fastss.pyx is missing. Its CPython 3.13 wheel contains the whole package, including portable C files
from Cython 3.1, so that wheel is the source of this build.
"""

import os
import platform
import shlex
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from tavae_dist.errors import TavaeError
from tavae_dist.install.uv import run_uv

VERSION = "4.4.0"
# The same file is downloaded on every platform. Its binaries are discarded.
_SOURCE_PLATFORM_OPTIONS = (
    "--python-version",
    "3.13",
    "--python-platform",
    "x86_64-manylinux_2_28",
)
SOURCE_SHA256 = "9033b18920b7774e68eafacdbd87252ffa29382ec465ddb88bd036e00fc86365"

_PYPROJECT_TOML = f"""
[build-system]
requires = ["numpy>=2", "setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "gensim"
version = "{VERSION}"
license = "LGPL-2.1-only"
license-files = ["COPYING"]
dependencies = ["numpy>=1.18.5", "scipy>=1.7.0", "smart_open>=1.8.1"]
"""
_SETUP_PY = """
from pathlib import Path

import numpy
from setuptools import Extension, find_packages, setup

setup(
    packages=find_packages(),
    package_data={"gensim.test": ["test_data/**"]},
    ext_modules=[
        Extension(
            ".".join(source.with_suffix("").parts),
            [str(source)],
            include_dirs=[numpy.get_include()],
            extra_compile_args=["-O1", "-g0", "-w", *flags],
        )
        for pattern, flags in [("*.c", []), ("*.cpp", ["-std=c++11"])]
        for source in sorted(Path("gensim").rglob(pattern))
    ],
    options={"build_ext": {"parallel": 4}},
)
"""
_TOOLCHAIN_HINT = (
    "Install C and C++ compilers and Python's headers (Debian: build-essential and python3-dev; "
    "macOS: xcode-select --install), or use Python 3.13, for which gensim has wheels "
    "(in a checkout: make install PYTHON=3.13)."
)


def get_cache_directory() -> Path:
    """Return the wheel cache for this ABI and C library; hosts may share a home directory."""
    cache_root = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache")
    tags = [sysconfig.get_config_var("SOABI"), platform.machine(), *platform.libc_ver()]
    return cache_root / "tavae-dist" / f"gensim-{VERSION}" / "-".join(filter(None, tags))


def get_or_build_wheel() -> Path:
    cache_directory = get_cache_directory()
    if cached_wheel := next(cache_directory.glob("*.whl"), None):
        return cached_wheel
    cache_directory.mkdir(parents=True, exist_ok=True)
    # On the cache's file system, so that the final rename is atomic.
    with tempfile.TemporaryDirectory(dir=cache_directory) as build_directory:
        source_directory = _download_source(Path(build_directory))
        check_toolchain()
        print(f"Compiling gensim {VERSION} into {cache_directory}", file=sys.stderr)
        wheel = _compile_wheel(source_directory)
        return wheel.replace(cache_directory / wheel.name)


def check_toolchain() -> None:
    """Raise `TavaeError` if the C compiler, the C++ compiler or Python.h is missing."""
    missing = []
    for variable in ("CC", "CXX"):
        compiler, *_ = shlex.split(os.getenv(variable) or sysconfig.get_config_var(variable))
        if not shutil.which(compiler):
            missing.append(f"{compiler} ({variable})")
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        missing.append(str(header))
    if missing:
        raise TavaeError(
            f"gensim {VERSION} must be compiled for Python {platform.python_version()}. "
            f"Not found: {', '.join(missing)}. {_TOOLCHAIN_HINT}"
        )


def _download_source(build_directory: Path) -> Path:
    """Unpack the hash-checked CPython 3.13 wheel in `build_directory`, and return its root."""
    source_directory = build_directory / "source"
    requirements_file = build_directory / "source.txt"
    requirements_file.write_text(f"gensim=={VERSION} --hash=sha256:{SOURCE_SHA256}\n")
    if not run_uv(
        *("pip", "install", "--quiet", "--no-deps", "--only-binary", "gensim"),
        *_SOURCE_PLATFORM_OPTIONS,
        *("--require-hashes", "--requirements", requirements_file, "--target", source_directory),
        "--link-mode=copy",
    ):
        raise TavaeError(f"Could not download and verify gensim {VERSION}; see uv's error above.")
    return source_directory


def _compile_wheel(source_directory: Path) -> Path:
    """Turn the unpacked wheel into a source tree, build it, and return the new wheel's path."""
    metadata_directory = source_directory / f"gensim-{VERSION}.dist-info"
    (metadata_directory / "licenses" / "COPYING").rename(source_directory / "COPYING")
    shutil.rmtree(metadata_directory)
    for binary in list(source_directory.rglob("*.so")):
        binary.unlink()
    (source_directory / "pyproject.toml").write_text(_PYPROJECT_TOML)
    (source_directory / "setup.py").write_text(_SETUP_PY)
    if not run_uv("build", "--wheel", "--no-build-logs", source_directory):
        raise TavaeError(f"Could not build gensim; see uv's error above. {_TOOLCHAIN_HINT}")
    (wheel,) = source_directory.glob("dist/*.whl")
    return wheel
