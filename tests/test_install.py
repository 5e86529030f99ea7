"""The installed package outside its checkout, and config files in the working directory."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, TINY, run_json
from sweep_support import TAVAE_SWEEP

from tavae_dist.install.uv import find_uv
from tavae_dist.launch.snapshot import (
    build_snapshot_environment,
    get_snapshot_directory,
    snapshot_code,
)
from tavae_dist.runner.compose import compose_run

USER_RECIPE = "# @package _global_\ndefaults: [tavae/quick, _self_]\ntrain: {epochs: 77}\n"


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_init_copies_missing_files_and_keeps_existing_ones(tavae, tmp_path):
    write_file(tmp_path / "cluster" / "slurm.yaml", "kind: local\nparallel: 3")
    result = tavae("init")
    copied_directories = {path.split("/")[0] for path in result["copied"]}
    assert copied_directories == {"configs", "cluster", "tune", "slurm"}
    assert result["differing"] == ["cluster/slurm.yaml"]
    assert tavae("init") == result | {"copied": []}

    config_file = tmp_path / "configs" / "config.yaml"
    config_file.write_text(config_file.read_text().replace("seed: 0\noutput", "seed: 5\noutput"))
    assert compose_run({}).seed == 5


def test_user_configs_override_bundled_ones_and_are_in_the_code_snapshot(tavae, tmp_path):
    write_file(tmp_path / "configs" / "config.yaml", "another: project")
    write_file(tmp_path / "configs" / "data" / "mine.yaml", "max_length: 7")
    assert compose_run({"data": "mine"}).data.max_length == 7
    (tmp_path / "configs" / "config.yaml").unlink()
    recipe_file = tmp_path / "configs" / "recipe" / "tavae" / "mine.yaml"
    write_file(recipe_file, USER_RECIPE)
    assert compose_run({"recipe": "mine"}).train.epochs == 77

    snapshot_directory = get_snapshot_directory(tmp_path / "runs")
    snapshot_code(snapshot_directory)
    recipe_file.write_text("train: [")
    assert "configs/recipe/tavae/mine.yaml" in tavae.run_expecting_error("train", "recipe=mine")
    program = """from tavae_dist.runner.compose import compose_run
assert compose_run({"recipe": "mine"}).train.epochs == 77"""
    subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | build_snapshot_environment(snapshot_directory),
        check=True,
    )


@pytest.mark.download
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_package_works_in_an_empty_directory(source, requests_csv, tmp_path):
    uv = find_uv()
    package = f"git+{ROOT.as_uri()}"
    venv = tmp_path / "venv"
    working_directory = tmp_path / "work"
    if source == "wheel":
        subprocess.run([uv, "build", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([uv, "venv", "--python", sys.executable, venv], check=True)
    working_directory.mkdir()
    environment = os.environ | {
        "PATH": os.pathsep.join([str(venv / "bin"), str(Path(uv).parent), os.environ["PATH"]]),
        "PYTHONPATH": "",
        "VIRTUAL_ENV": str(venv),
        "UV_CONSTRAINT": str(shutil.copy(ROOT / "requirements.lock", tmp_path)),
    }
    options = {"cwd": working_directory, "env": environment}
    (command,) = re.findall(r"^pip .* SOURCE [^#]*", (ROOT / "README.md").read_text(), re.M)
    command = command.replace("SOURCE", shlex.quote(str(package)))
    subprocess.run(f"uv {command}", shell=True, check=True, **options)
    subprocess.run([uv, "pip", "check"], check=True, **options)
    assert list(venv.glob("lib/*/site-packages/tavae_dist-*.dist-info/licenses/LICENSE"))
    program = """import gensim._matutils, gensim.models.doc2vec_corpusfile, tavae_dist
print(tavae_dist.__file__)"""
    package_file = subprocess.check_output(["python", "-c", program], text=True, **options)
    assert package_file.startswith(str(venv))

    def run_tavae(*arguments):
        return run_json([venv / "bin" / "tavae", *arguments], **options)

    data_overrides = (f"data.path={requests_csv}", "data.label=null")
    assert run_tavae("prepare", "data=cr")["labels"] == ["negative", "positive"]
    study_overrides = ("study=tavae_all", "cluster=local", "only=full", "seeds=1")
    (run,) = run_tavae("submit", *study_overrides, *data_overrides, *TINY)["runs"]
    assert run_tavae("train", *data_overrides, *TINY)["run_dir"] == run["run_dir"]
    assert run_tavae("report")["runs"] == {"done": 1}
    assert "slurm/tune.sh" in run_tavae("init")["copied"]
    if source == "git":
        write_file(working_directory / "tune" / "mine.yaml", "search: {model.dropout: [0.1]}")
        result = run_tavae("tune", *TAVAE_SWEEP, *data_overrides, "space=mine")
        assert result["best"][0]["settings"] == {"model.dropout": 0.1}
