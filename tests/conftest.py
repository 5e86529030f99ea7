"""Hooks and fixtures shared by the tests."""

import json
import os

import pytest
import strategy_cases
import torch
from hypothesis import settings
from mock_hub import MockHub
from support import TAVAE_COMMAND, TINY, read_clinc_rows, run_json, write_csv

from tavae_dist.cli.main import main
from tavae_dist.data.prepare.locate import SHIPPED_DIRECTORY

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
# The models here are tiny, and exact comparisons need the same thread count in every process.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ.pop("TAVAE_DATABASE", None)  # the tests must not write to the user's database
# A larger HF_HUB_ETAG_TIMEOUT overflows poll() in httpcore2, which raises OverflowError.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.getenv("HF_HUB_ETAG_TIMEOUT", "10")), 86400))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Fail, instead of skipping, the slurm and server tests if TAVAE_REQUIRE_SERVERS is set."""
    report = yield
    needs_server = any(map(item.get_closest_marker, ("slurm", "server")))
    if report.skipped and needs_server and os.getenv("TAVAE_REQUIRE_SERVERS"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def requests_csv(tmp_path_factory):
    """A CSV file with a labeled subset of CLINC150."""
    path = tmp_path_factory.mktemp("corpus") / "requests.csv"
    return write_csv(path, [("text", "label"), *read_clinc_rows(every=30)])


@pytest.fixture(scope="session")
def two_corpora(tmp_path_factory):
    """A `tune.data` override with small subsets of CLINC150 and COCO."""
    directory = tmp_path_factory.mktemp("corpora")
    rows = [(text,) for text, _ in read_clinc_rows(every=40)]
    write_csv(directory / "requests.csv", [("text",), *rows])
    captions = (SHIPPED_DIRECTORY / "coco" / "train.txt").read_text().splitlines()[::30]
    (directory / "captions.txt").write_text("\n".join(captions))
    return f"tune.data={directory / 'requests.csv'},{directory / 'captions.txt'}"


@pytest.fixture(scope="session")
def tiny_settings(requests_csv):
    """The config overrides of a TA-VAE run that trains in seconds."""
    return [f"data.path={requests_csv}", *TINY]


@pytest.fixture(scope="session")
def decoder_settings(tmp_path_factory):
    """A `model.pretrained` override with a tiny random model, by architecture."""
    from tiny_language_model import write_tiny_language_model  # transformers is slow to import

    root = tmp_path_factory.mktemp("decoders")
    return {
        name: f"model.pretrained={write_tiny_language_model(root / name, name)}"
        for name in ("gpt2", "llama")
    }


@pytest.fixture(scope="session")
def trained_run(tiny_settings, tmp_path_factory):
    """The output of `tavae train` for `tiny_settings`, on one rank and without interruption."""
    output_directory = tmp_path_factory.mktemp("trained")
    return run_json([*TAVAE_COMMAND, "train", *tiny_settings, f"output={output_directory}"])


@pytest.fixture(scope="session")
def single_process_references(requests_csv, tmp_path_factory):
    """The single-process results that each strategy and rank count must reproduce."""
    return strategy_cases.train_references(tmp_path_factory.mktemp("layouts"), requests_csv)


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """A `MockHub`, which replaces the Hugging Face Hub and its cache in the test's process."""
    return MockHub(tmp_path / "hub", monkeypatch)


class CommandRunner:
    """Runs `tavae` commands in the test's process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        """Assert that the command succeeds, and return its parsed `--json` output."""
        return json.loads(self.run_text(*arguments, "--json"))

    def run_text(self, *arguments):
        """Assert that the command succeeds, and return its standard output."""
        exit_code = main([str(argument) for argument in arguments])
        captured = self._capsys.readouterr()
        assert exit_code == 0, captured.err
        return captured.out

    def run_expecting_error(self, *arguments):
        """Assert that the command fails without standard output, and return its standard error."""
        exit_code = main([str(argument) for argument in arguments])
        captured = self._capsys.readouterr()
        assert exit_code != 0
        assert not captured.out
        return captured.err


@pytest.fixture
def tavae(capsys, tmp_path, monkeypatch):
    """A `CommandRunner`, with an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return CommandRunner(capsys)
