"""Runs the commands in the manual's code blocks and in each command's --help.

No printed argument is ever removed. To make the commands fast, they run in a directory whose
configs/ overlay makes the recipes tiny and the named corpora small, and which has a small file for
each file that a command names. Placeholders such as RUN are replaced with real paths.

The commands in DEVIATIONS cannot run exactly as printed. Each entry gives the reason, and what is
checked instead. Training commands in inline code are validated with `tavae prepare`, which composes
the same settings.
"""

import argparse
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from email.message import Message
from importlib.metadata import metadata as read_metadata
from pathlib import Path

import pytest
import sqlalchemy
import yaml
from support import (
    ROOT,
    TAVAE_COMMAND,
    TINY,
    TINY_GAN,
    TORCHRUN_COMMAND,
    read_clinc_rows,
    run_json,
    write_csv,
)
from tiny_language_model import write_tiny_language_model

from tavae_dist.cli.main import COMMANDS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FAST_PAGES = ("README", "tutorial", "using")
ROWS = [(text, label.replace("home", "positive")) for text, label in read_clinc_rows(every=25)]
CLINC_PATH = "tavae_dist/data/shipped/clinc150/train.csv"
RUN_PLACEHOLDER = re.compile(r"runs/tavae-coco-3f9c\w+|\b(RUN|3f9c|71ab)\b")
SBATCH_STUB_MESSAGE = "The sbatch stub rejects every job."

# A command's pattern, and the DocCommandRunner method that handles it. The first match applies.
DEVIATIONS = {
    # They install software or need a GPU. `make --dry-run` checks the target.
    r"make ": "check_make_target",
    # They change the user's environment, so only the shell syntax is checked. test_install.py runs
    # the README's pip command.
    r"(source|pip) ": "check_shell_syntax",
    # The installer and the benchmarks take minutes to an hour. Their arguments are parsed.
    r"python -m ": "check_module_arguments",
    # They need SLURM. The tavae command that they start is run in this process, with all of its
    # arguments. SLURM's own options are not checked.
    r"sbatch ": "run_batch_script_command",
    r"srun ": "run_srun_command",
    # --standalone and --local-addr are added, so that it uses a free port on the loopback address.
    r"torchrun ": "run_torchrun",
    # A study has up to hundreds of runs. --dry-run is added, which composes every one of them.
    r"tavae submit ": "run_submit_dry_run",
    # They need SLURM or Ray. They run until they call sbatch, which is a stub. cluster=slurm is
    # added to a sweep that has no cluster setting, so that it does not start Ray here.
    r"tavae (doctor|tune)\b": "run_until_sbatch",
    # It downloads an encoder. `tavae prepare` composes the same settings.
    r"tavae train .*guide=encoder": "check_train_settings",
    # It downloads a language model. A tiny random model replaces that.
    r"tavae evaluate .*eval\.fluency=": "run_with_tiny_fluency_model",
    # So does this, and its default guide and `augment` download an encoder, which is turned off.
    r"tavae train .*recipe=pretrained": "run_with_tiny_decoder",
    r"tavae augment ": "run_without_encoder",
    # The reference implementation has the paper's sizes. --steps 1 and --rounds 1 are added.
    r"tavae bench .*--yardstick": "run_one_benchmark_step",
    # The example server does not exist, so with a PostgreSQL URL this stops before it connects.
    # Without one, it runs as printed.
    r"tavae results\b": "run_results",
}


class StoppedEarlyError(Exception):
    """Raised by a patched function, to stop a command before it has an external effect."""


def read_code_blocks(page):
    """Return the (language, code) of each shell and Python block, in order."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def read_help(*command):
    return subprocess.check_output([*TAVAE_COMMAND, *command, "--help"], text=True)


def build_package_metadata():
    project_table = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    message = Message()
    for extra in project_table["optional-dependencies"]:
        message["Provides-Extra"] = extra
    return message


def override_recipe(recipe_path, settings):
    recipe = yaml.safe_load(recipe_path.read_text())
    for key, value in (setting.split("=") for setting in settings):
        if "." in key:
            section, name = key.split(".")
            recipe.setdefault(section, {})[name] = yaml.safe_load(value)
    recipe_path.write_text(f"# @package _global_\n{yaml.safe_dump(recipe)}")


def write_config_overlay(directory):
    run_json([*TAVAE_COMMAND, "init", directory])
    short_run = ["train.max_steps=4", "train.validate_every=4", "eval.sentences=20"]
    for recipe_path in directory.glob("configs/recipe/tavae/*"):
        override_recipe(recipe_path, [*TINY, *short_run, "model.topics=auto"])
    for recipe_path in directory.glob("configs/recipe/ctermgan/*"):
        override_recipe(recipe_path, [*TINY_GAN, *short_run])
    for config_path in directory.glob("configs/data/*"):
        if (name := config_path.stem) != "custom":
            corpus_path = directory / ("jets.csv" if name == "coco" else "reviews.csv")
            config = {"name": name, "path": str(corpus_path), "min_count": 1}
            config_path.write_text(yaml.safe_dump(config))


def write_example_files(directory):
    reviews = [("review", "label", "stars"), *((*row, len(row[0]) % 5) for row in ROWS)]
    write_csv(directory / "reviews.csv", reviews)
    write_csv(directory / "news.csv", [(label, "title", text) for text, label in ROWS])
    write_csv(directory / "jets.csv", [("text",), *((f"{text} jet",) for text, _ in ROWS)])
    sentences = "\n".join(text for text, _ in ROWS)
    clinc_lines = (ROOT / CLINC_PATH).read_text().splitlines(keepends=True)
    names = ("more", "requests", "samples", "test", "train", "rewritten", "originals", "ptb.train")
    contents = {
        **{f"{name}.txt": sentences for name in names},
        f"CHECKOUT/{CLINC_PATH}": "".join(clinc_lines[::25]),
        "ag_news/test.csv": (directory / "news.csv").read_text(),
        "cluster/my_site.yaml": (directory / "cluster/slurm.yaml").read_text(),
        "my_space.yaml": "search:\n  model.dropout: [0.1, 0.2]\n",
        "runs/sweeps/tavae-ID/best.yaml": "model.dropout: 0.1\n",
        "bin/sbatch": f"#!/bin/sh\necho '{SBATCH_STUB_MESSAGE}' >&2\nexit 1\n",
        "bin/squeue": "#!/bin/sh\n",
        "bin/srun": "#!/bin/sh\nexit 1\n",
    }
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    for stub_path in directory.glob("bin/*"):
        stub_path.chmod(0o755)
    shutil.copytree(ROOT / "benchmarks/yardstick", directory / "benchmarks/yardstick")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A working directory, and the name of a run in it whose topics are labels."""
    directory = tmp_path_factory.mktemp("project")
    write_config_overlay(directory)
    write_example_files(directory)
    result = run_json(
        [*TAVAE_COMMAND, "train", "data=clinc150", "model.guide=labels"], cwd=directory
    )
    return directory, Path(result["run_dir"]).name


class DocCommandRunner:
    """Runs documented command lines in order. RUN stands for the most recently trained run."""

    def __init__(self, tavae, monkeypatch, run_directory):
        self.tavae, self.monkeypatch, self.run_directory = tavae, monkeypatch, run_directory

    def run_line(self, line):
        line = RUN_PLACEHOLDER.sub(lambda _: shlex.quote(self.run_directory), line)
        if not (arguments := shlex.split(line, comments=True)):
            return
        command = shlex.join(arguments)
        for pattern, method_name in DEVIATIONS.items():
            if re.match(pattern, command):
                getattr(self, method_name)(arguments)
                return
        match arguments:
            case ["tavae", "train", *settings]:
                self.run_directory = self.tavae("train", *settings)["run_dir"]
            case ["tavae", *_]:
                self.run_tavae(arguments)
            case ["export", assignment]:
                self.monkeypatch.setenv(*assignment.split("=", 1))
            case ["grep" | "head", *_]:
                subprocess.run(["bash", "-c", line], check=True, stdout=subprocess.DEVNULL)
            case _:
                pytest.fail(f"DocCommandRunner has no rule for: {line}")

    def run_tavae(self, arguments):
        assert self.tavae.run_text(*arguments[1:]).strip(), arguments

    def check_make_target(self, arguments):
        subprocess.run([*arguments, "--dry-run"], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)

    def check_shell_syntax(self, arguments):
        subprocess.run(["bash", "-n", "-c", " ".join(arguments)], check=True)
        if "&&" in arguments:
            self.run_line(shlex.join(arguments[arguments.index("&&") + 1 :]))

    def check_module_arguments(self, arguments):
        parse_args = argparse.ArgumentParser.parse_args

        def parse_args_and_stop(parser):
            parse_args(parser)
            raise StoppedEarlyError

        def get_metadata(name):  # the installer lists its extras from the installed package
            return build_package_metadata() if name == "tavae-dist" else read_metadata(name)

        _, _, module_name, *module_arguments = arguments
        with self.monkeypatch.context() as patch:
            patch.syspath_prepend(ROOT)
            patch.setattr(sys, "argv", [module_name, *module_arguments])
            patch.setattr(argparse.ArgumentParser, "parse_args", parse_args_and_stop)
            patch.setattr("importlib.metadata.metadata", get_metadata)
            patch.delitem(sys.modules, f"{module_name}.__main__", raising=False)
            with pytest.raises(StoppedEarlyError):
                runpy.run_module(module_name, run_name="__main__")

    def run_batch_script_command(self, arguments):
        index = next(i for i, argument in enumerate(arguments) if argument.endswith(".sh"))
        command = re.search(r'^exec (.*) "\$@"', Path(arguments[index]).read_text(), re.M)[1]
        self.run_line(shlex.join([*command.split(), *arguments[index + 1 :]]))

    def run_srun_command(self, arguments):
        self.run_line(shlex.join(arguments[arguments.index("tavae") :]))

    def run_torchrun(self, arguments):
        launcher = [
            option for option in TORCHRUN_COMMAND if not option.startswith("--nproc-per-node")
        ]
        subprocess.run([*launcher, *arguments[1:]], check=True)

    def run_submit_dry_run(self, arguments):
        assert self.tavae(*arguments[1:], "--dry-run")["would_submit"]

    def run_until_sbatch(self, arguments):
        if arguments[1] == "tune" and not any(x.startswith("cluster=") for x in arguments):
            arguments = [*arguments, "cluster=slurm"]
        assert SBATCH_STUB_MESSAGE in self.tavae.run_expecting_error(*arguments[1:])

    def check_train_settings(self, arguments):
        assert self.tavae("prepare", *arguments[2:])["fingerprint"]

    def run_with_tiny_fluency_model(self, arguments):
        directory = write_tiny_language_model(Path("fluency_model"))
        assert self.tavae(*arguments[1:], f"eval.fluency={directory}")["metrics"]["fluency"] > 1

    def run_with_tiny_decoder(self, arguments):
        settings = [x for x in arguments[2:] if not x.startswith("model.pretrained=")]
        directory = write_tiny_language_model(Path("decoder"))
        if "model=ctermgan" not in settings and "model.guide=labels" not in settings:
            settings.append("model.guide=clusters")
        result = self.tavae("train", *settings, f"model.pretrained={directory}")
        self.run_directory = result["run_dir"]

    def run_without_encoder(self, arguments):
        # A longer sample of a random byte-level model is rarely valid UTF-8, which augment needs.
        self.run_tavae([*arguments, "--encoder", "none", "--max-tokens", "4"])

    def run_one_benchmark_step(self, arguments):
        assert self.tavae(*arguments[1:], "--steps", "1", "--rounds", "1")["ratio"] > 0

    def run_results(self, arguments):
        if "postgresql://" not in " ".join([*arguments, os.getenv("TAVAE_DATABASE", "")]):
            self.run_tavae(arguments)
            return

        def check_url_and_stop(url, **_):
            assert url.get_backend_name() == "postgresql"
            raise StoppedEarlyError

        with self.monkeypatch.context() as patch:
            patch.setattr(sqlalchemy, "create_engine", check_url_and_stop)
            with pytest.raises(StoppedEarlyError):
                self.run_tavae(arguments)


@pytest.fixture
def runner(project, tavae, tmp_path, monkeypatch):
    project_directory, run_name = project
    shutil.copytree(project_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return DocCommandRunner(tavae, monkeypatch, str(tmp_path / "runs" / run_name))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=() if page.stem in FAST_PAGES else pytest.mark.slow)
        for page in PAGES
        if read_code_blocks(page)
    ],
)
def test_page_code_blocks_run(page, runner):
    for language, code in read_code_blocks(page):
        if language == "python":
            exec(code, {})
        else:
            for line in code.splitlines():
                runner.run_line(line)


@pytest.mark.slow
def test_inline_train_commands_have_valid_settings(runner):
    text = "\n".join(page.read_text() for page in PAGES)
    commands = re.findall(r"`(tavae train [^`]+)`", text)
    assert commands
    for command in commands:
        runner.check_train_settings(shlex.split(command))


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_help_examples_run(command, runner):
    examples = re.findall(rf"^\s*(tavae {command}\b.*)", read_help(command), re.MULTILINE)
    assert examples
    for line in examples:
        runner.run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], link
