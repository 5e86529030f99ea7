"""Help texts, startup imports, and the commands that no other test file covers."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path

import pytest

import tavae_dist
from tavae_dist.cli.main import COMMANDS, main
from tavae_dist.data.prepare.locate import SHIPPED_DIRECTORY
from tavae_dist.generation.text_generator import TextGenerator
from tavae_dist.training.step import StepExecutor


@pytest.fixture
def run_directory(trained_run, tmp_path):
    """A copy of a trained run, without its prepared corpus and its checkpoints."""
    source = Path(trained_run["run_dir"])
    ignore = shutil.ignore_patterns("checkpoints")
    return shutil.copytree(source, tmp_path / "runs" / source.name, ignore=ignore)


@pytest.fixture
def step_outputs(monkeypatch):
    """A list that receives the return value of each `StepExecutor.train_step` call."""
    outputs = []
    train_step = StepExecutor.train_step
    monkeypatch.setattr(StepExecutor, "train_step", lambda *args: outputs.append(train_step(*args)))
    return outputs


def test_main_help_lists_every_command(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    for name, command in COMMANDS.items():
        assert [name, command.summary] in lines


@pytest.mark.parametrize("name", COMMANDS)
def test_command_help_ends_with_examples(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    help_lines = capsys.readouterr().out.splitlines()
    for example in COMMANDS[name].description.split("\n\n")[-1].splitlines():
        assert shlex.split(example)[:2] == ["tavae", name]
        assert example in help_lines


@pytest.mark.parametrize("name", COMMANDS)
def test_every_argument_has_help_text(name):
    parser = ArgumentParser()
    COMMANDS[name].add_arguments(parser)
    assert [action.dest for action in parser._actions if not action.help] == []


@pytest.mark.parametrize("name", ["topics", "generate", "infer", "resume", "evaluate"])
def test_only_run_is_reported_as_missing(name, capsys):
    with pytest.raises(SystemExit):
        main([name])
    assert capsys.readouterr().err.endswith("required: RUN\n")


def test_topics_lists_top_words_without_stop_words(tavae, run_directory, trained_run):
    topics = tavae("topics", run_directory)["topics"]
    assert [topic["id"] for topic in topics] == [0, 1, 2, 3]
    stop_words = set((SHIPPED_DIRECTORY / "stopwords" / "en.txt").read_text().split())
    assert all(len(set(topic["words"]) - stop_words) == 10 for topic in topics)
    expected_text = (run_directory / "topics.txt").read_text()
    assert tavae.run_text("topics", trained_run["id"][:5]) == expected_text


def test_generate_with_seed_is_deterministic_and_applies_its_options(tavae, run_directory):
    def generate_samples(*arguments):
        return tavae("generate", run_directory, "-n", 300, "--seed", 0, *arguments)["samples"]

    default_samples = generate_samples()
    assert len(set(default_samples)) > 280
    assert all(sample and "<" not in sample for sample in default_samples)
    assert generate_samples() == default_samples != generate_samples("--seed", 1)
    assert generate_samples("--topic", 0) != generate_samples("--topic", 1)
    assert generate_samples("--like", "Pay my bill.") != default_samples
    greedy_samples = generate_samples("--temperature", 0)
    assert greedy_samples == generate_samples("--temperature", 1e-60) != default_samples


def test_command_reports_drawn_seed(tavae, run_directory, caplog):
    first, second = (tavae("generate", run_directory) for _ in range(2))
    assert first["samples"] != second["samples"]
    assert caplog.messages == [f"Sampling with --seed {x['seed']}" for x in (first, second)]
    caplog.clear()
    assert tavae("generate", run_directory, "--seed", first["seed"]) == first
    assert tavae("reconstruct", run_directory, "my card")["seed"] is None
    assert caplog.messages == []


def test_streamed_output_matches_api_and_reports_progress(run_directory, capsys, monkeypatch):
    monkeypatch.setattr("tavae_dist.cli.sampling._PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr("tavae_dist.training.progress._LINE_INTERVAL_SECONDS", 0)
    expected = tavae_dist.load(run_directory).generate(1100, seed=5)
    arguments = ["generate", str(run_directory), "-n", "1100", "--seed", "5"]
    assert main(arguments) == 0
    captured = capsys.readouterr()
    assert captured.out == "\n".join(expected) + "\n"
    assert "generate 1024/1100" in captured.err
    assert main([*arguments, "--json"]) == 0
    assert capsys.readouterr().out == json.dumps({"seed": 5, "samples": expected}) + "\n"


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_generate_stops_when_stdout_is_closed(options, run_directory, monkeypatch):
    batch_sizes = []
    decode_to_text = TextGenerator.decode_to_text

    def record_batch(self, split):
        batch_sizes.append(len(split))
        return decode_to_text(self, split)

    monkeypatch.setattr(TextGenerator, "decode_to_text", record_batch)
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as pipe, redirect_stdout(pipe):
        exit_code = main(["generate", str(run_directory), "-n5000", "--device=cpu", *options])
    assert (exit_code, batch_sizes) == (128 + signal.SIGPIPE, [512])


@pytest.mark.parametrize("name", ["infer", "reconstruct"])
def test_output_has_one_line_per_text(name, tavae, run_directory):
    texts = ["my\tcard\r\nis\u2028lost\n", "pay my bill.\n\n" * 40]
    lines = tavae.run_text(name, run_directory, *texts).splitlines()
    assert [line.count("\t") for line in lines] == [int(name == "infer")] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--topic", "4"], "0 to 3"),
        (["--topic", "-1"], "0 to 3"),
        (["--like", "the xyzzy"], "none of the model's topic words"),
        (["--like", ""], "has no words"),
        (["--label", "banking"], "model.guide=labels"),
        (["seed=3"], "but got ['seed=3']"),
        (["-n", "0"], "n must be"),
        (["--seed", "-1"], "seed must be"),
        (["--temperature", "nan"], "temperature must be"),
        (["--top-p", "0"], "top_p must be"),
        (["--top-k", "0"], "top_k must be"),
        (["--mix", "0:2,1:-1"], "not negative"),
        (["--mix", "0:0"], "not all 0"),
    ],
)
def test_generate_rejects_invalid_arguments(arguments, message, tavae, run_directory):
    assert message in tavae.run_expecting_error("generate", run_directory, *arguments)


def test_unknown_run_is_reported(tavae):
    assert "No run in" in tavae.run_expecting_error("topics", "nothing")


def test_bench_times_tavae_step_with_reference_tokenization(tavae, tmp_path, step_outputs):
    lines = [f"Word{i % 9} isn't <unk>, friend{i % 7}\tgood day{i % 5}" for i in range(40)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    report = tavae("bench", "tavae", "a.txt", "--steps", 2, "--device", "cpu")
    # Special tokens, the three numbered words, and "isn't", "<unk>", "," and "good".
    assert report["vocab"] == 4 + 9 + 7 + 5 + 4
    assert report["sentences_per_second"] > 0
    # One warm-up step, two timed steps, and one in which operators are counted.
    expected_terms = {"discriminator", "mmd", "gradient_norm"}
    assert [expected_terms <= set(output.names) for output in step_outputs] == [True] * 4
    assert report["operator_calls"] > 100
    assert report["host_reads"] == 0
    step_outputs.clear()
    report = tavae("bench", "tavae", "a.txt", "--steps", 1, "--vocab", 99, "--runs", 2)
    assert (report["vocab"], report["runs"], len(step_outputs)) == (99, 2, 3)


@pytest.mark.parametrize(
    ("workload", "expected_term"),
    [("ctermgan-mle", "loss"), ("ctermgan-adversarial", "discriminators/semantic")],
)
def test_bench_times_ctermgan_steps(workload, expected_term, tavae, step_outputs):
    corpus_file = SHIPPED_DIRECTORY / "cr" / "negative.txt"
    report = tavae("bench", workload, corpus_file, "--steps", 1, "--device", "cpu")
    expected_throughput = 64 / report["seconds_per_step"]
    assert report["sentences_per_second"] == pytest.approx(expected_throughput, rel=0.01)
    assert [expected_term in output.names for output in step_outputs] == [True] * 2
    assert report["host_reads"] == 0


def test_commands_without_a_model_do_not_import_slow_libraries(run_directory, tmp_path):
    program = """
import sys
from tavae_dist.cli.main import main

assert not {"filelock", "sqlalchemy"} & sys.modules.keys()
for command in ("status", "results", "cancel --all"):
    assert main(command.split()) == 0
assert not {"hydra", "numpy", "pydantic", "scipy"} & sys.modules.keys()
assert main(["prepare"]) == 0
assert not {"scipy.sparse", "scipy.special"} & sys.modules.keys()
assert main("submit study=tavae_all --dry-run data=cr only=lda".split()) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_output_is_utf_8_in_an_ascii_locale(run_directory):
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    texts_file = run_directory / "texts.txt"
    texts_file.write_text("my caf\N{LATIN SMALL LETTER E WITH ACUTE} bill", "utf-8")
    command = [sys.executable, "-m", "tavae_dist", "infer", run_directory, "--file", texts_file]
    output = subprocess.check_output(command, env=os.environ | ascii_locale)
    assert texts_file.read_bytes() in output
