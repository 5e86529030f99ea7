"""The Makefile, its scripts and tavae_dist.install, without network access."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from support import ROOT

from tavae_dist.errors import TavaeError
from tavae_dist.install import __main__ as installer
from tavae_dist.install import gensim_wheel

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LOCK = (ROOT / "requirements.lock").read_text()
# Logs its calls. `uv venv` creates an interpreter that is a copy of this script.
MOCK_UV = """#!/bin/sh
echo "${0##*/} $* backend=$UV_TORCH_BACKEND index=$UV_DEFAULT_INDEX" >>"$CALL_LOG"
if [ "$1" = venv ]; then rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python; fi
[ "$1" != -m ] || exit "${INSTALLER_EXIT_CODE:-0}"
"""
# Fails in a directory with .python-version, like a pyenv shim for a version that is not installed.
MOCK_PYENV_SHIM = """#!/bin/sh
[ ! -e .python-version ] || exit 127
case "$*" in
*"config list") echo "global.index-url='file:///global'"; echo ":env:.index-url='file:///env'" ;;
*" install "*) mkdir -p "$CHECKOUT/.uv/bin"; cp "$MOCK_UV" "$CHECKOUT/.uv/bin/uv" ;;
esac
"""


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)


class MockCheckout:
    """A copy of the install files, with a PATH that has a mock uv and no Python."""

    def __init__(self, directory):
        self.root = directory / "a checkout"  # the scripts must handle a space in the path
        self.bin_directory = directory / "bin"
        self.call_log = directory / "calls.log"
        shutil.copytree(ROOT / "scripts", self.root / "scripts")
        for name in ("Makefile", "pyproject.toml", "requirements.lock", ".python-version"):
            shutil.copy(ROOT / name, self.root)
        self.bin_directory.mkdir()
        for name in "bash cat cksum cp dirname grep head make mkdir rm sed touch".split():  # noqa: SIM905
            (self.bin_directory / name).symlink_to(shutil.which(name))
        for path in (directory / "mock-uv", self.bin_directory / "uv"):
            write_script(path, MOCK_UV)
        self.environment = {
            "PATH": str(self.bin_directory),
            "CALL_LOG": str(self.call_log),
            "CHECKOUT": str(self.root),
            "MOCK_UV": str(directory / "mock-uv"),
        }

    def run_make(self, *arguments, **variables):
        """Run make with the environment `variables`, and return the log of the mocks' calls."""
        self.call_log.write_text("")
        options = {"cwd": self.root, "env": self.environment | variables, "text": True}
        subprocess.run(["make", *arguments], check=True, capture_output=True, **options)
        return self.call_log.read_text()


@pytest.fixture
def checkout(tmp_path):
    return MockCheckout(tmp_path)


def test_lock_satisfies_pyproject_and_has_no_url_or_path():
    lines = [line for line in LOCK.splitlines() if not line.startswith("#")]
    assert "/" not in LOCK
    versions = dict(re.match(r"(\S+)==(\S+)", line).groups() for line in lines)
    for group in [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]:
        for requirement in map(Requirement, group):
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier
    assert versions["gensim"] == gensim_wheel.VERSION


def test_install_replaces_unrecognized_venv_once(checkout):
    venv = checkout.root / ".venv"
    venv.mkdir()
    (venv / ".installed").touch()
    calls = checkout.run_make("install", PYTHON="python2")  # an exported PYTHON is ignored
    assert "uv venv --clear --python 3.14 " in calls
    assert "-m tavae_dist.install --extra dev " in calls
    assert checkout.run_make("install") == ""


def test_install_options_persist_across_lock_updates(checkout):
    checkout.run_make("install", "PYTHON=3.13", "TORCH_BACKEND=cu126")
    constraints = (checkout.root / ".venv" / "constraints.txt").read_text()
    assert "numpy==" in constraints and not re.search("^(torch==|nvidia)", constraints, re.M)
    (checkout.root / "requirements.lock").write_text(f"{LOCK}six==1.17.0\n")
    calls = checkout.run_make("install")
    assert "uv venv" not in calls and "--extra dev backend=cu126" in calls
    calls = checkout.run_make("install", "TORCH_BACKEND=default")
    assert "uv venv --clear --python 3.13 " in calls and "cu126" not in calls


def test_failed_install_is_retried(checkout):
    with pytest.raises(subprocess.CalledProcessError):
        checkout.run_make("install", INSTALLER_EXIT_CODE="1")
    assert "tavae_dist.install" in checkout.run_make("install")


@pytest.mark.parametrize(
    ("variables", "expected_index"),
    [({}, "file:///env"), ({"UV_DEFAULT_INDEX": "file:///uv"}, "file:///uv")],
)
def test_unusable_uv_is_bootstrapped_through_pyenv_shim(checkout, variables, expected_index):
    write_script(checkout.bin_directory / "uv", "#!/bin/sh\nexit 2")
    write_script(checkout.bin_directory / "python3", MOCK_PYENV_SHIM)
    assert f"dev backend= index={expected_index}" in checkout.run_make("install", **variables)


def test_missing_uv_and_pip_are_reported(checkout):
    (checkout.bin_directory / "uv").unlink()
    with pytest.raises(subprocess.CalledProcessError) as error:
        checkout.run_make("install")
    assert "Install uv or pip" in error.value.stderr


def test_gpu_check_installs_only_without_explicit_python(checkout):
    write_script(checkout.bin_directory / "python3", MOCK_UV)
    calls = checkout.run_make("gpu-check", "PYTHON=python3", "PTB=p", "ARGS=-v")
    assert calls == "python3 -m benchmarks.gpu_check --ptb p -v backend= index=\n"
    calls = checkout.run_make("gpu-check")
    assert "uv venv" in calls and "python -m benchmarks.gpu_check backend" in calls


def test_installer_imports_only_the_standard_library():
    program = "import tavae_dist.install.__main__"
    subprocess.run([sys.executable, "-S", "-E", "-c", program], cwd=ROOT, check=True)


def test_python_version_check_matches_requires_python(monkeypatch):
    supported = SpecifierSet(PROJECT["requires-python"])
    major, minor = installer.FIRST_UNSUPPORTED_PYTHON
    assert f"{major}.{minor}" not in supported
    assert f"{major}.{minor - 1}" in supported and "3.12" in supported
    monkeypatch.setattr(sys, "version_info", (major, minor, 0))
    with pytest.raises(TavaeError, match="Ray has no build"):
        installer.check_python_version()


def test_select_requirements_filters_by_extra():
    requirements = ["ray[tune]<3,>=2", "ruff; extra == 'dev'", 'psycopg>=3; extra == "postgres"']
    assert installer.select_requirements(requirements, []) == ["ray[tune]<3,>=2"]
    assert installer.select_requirements(requirements, ["postgres"])[1:] == ["psycopg>=3"]


@pytest.mark.parametrize("variable", ["CC", "CXX"])
def test_missing_compiler_is_reported(variable, monkeypatch):
    monkeypatch.setenv(variable, "missing-compiler -pthread")
    with pytest.raises(TavaeError, match=rf"missing-compiler \({variable}\).*PYTHON=3.13"):
        gensim_wheel.check_toolchain()


def test_cached_wheel_is_reused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache_directory = gensim_wheel.get_cache_directory()
    cache_directory.mkdir(parents=True)
    wheel = cache_directory / "gensim.whl"
    wheel.touch()
    assert gensim_wheel.get_or_build_wheel() == wheel and wheel.is_relative_to(tmp_path)


def test_source_with_wrong_hash_is_rejected(tmp_path, monkeypatch, capfd):
    name = f"gensim-{gensim_wheel.VERSION}"
    project_directory = tmp_path / "index" / "gensim"
    project_directory.mkdir(parents=True)
    wheel_name = f"{name}-cp313-cp313-manylinux_2_28_x86_64.whl"
    (project_directory / "index.html").write_text(f'<a href="{wheel_name}">{wheel_name}</a>')
    with zipfile.ZipFile(project_directory / wheel_name, "w") as wheel:
        fields = f"Metadata-Version: 2.1\nName: gensim\nVersion: {gensim_wheel.VERSION}\n"
        wheel.writestr(f"{name}.dist-info/METADATA", fields)
        wheel.writestr(f"{name}.dist-info/RECORD", "")
    monkeypatch.setenv("UV_DEFAULT_INDEX", project_directory.parent.as_uri())
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(TavaeError, match="Could not download and verify"):
        gensim_wheel.get_or_build_wheel()
    assert "Hash mismatch" in capfd.readouterr().err
    assert not list(gensim_wheel.get_cache_directory().iterdir())
