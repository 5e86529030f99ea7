"""A missing or corrupt file is rebuilt or named, and never gives a traceback or another result."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from corruption import CORRUPTIONS, delete_file, truncate_file, zero_file_range
from support import TAVAE_COMMAND, TINY_GAN, assert_same_model, read_clinc_rows, run_json, write_csv

import tavae_dist
from tavae_dist.cli.main import main
from tavae_dist.topics.guide import Guide


def copy_run(result, output_directory):
    """Copy the output directory of a `tavae train` result, and return the new run directory."""
    run_directory = Path(result["run_dir"])
    return shutil.copytree(run_directory.parent, output_directory) / run_directory.name


def find_corpus(run_directory):
    (manifest_file,) = run_directory.parent.glob("corpora/*/corpus.json")
    return manifest_file.parent


def edit_json(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))


@pytest.fixture
def run_directory(trained_run, tmp_path):
    return copy_run(trained_run, tmp_path / "runs")


def test_zeroed_checkpoint_and_weights_resume_exactly(tavae, trained_run, run_directory, caplog):
    (run_directory / "result.json").unlink()
    checkpoint_file = max(run_directory.glob("checkpoints/*"))
    zero_file_range(checkpoint_file)
    zero_file_range(run_directory / "model.safetensors")
    result = tavae("resume", run_directory)
    assert result["resumed_from_step"] == 8
    assert f"{checkpoint_file} is corrupt (its checksum does not match)" in caplog.text
    assert_same_model(result, trained_run, exact=True)
    expected_weights = Path(trained_run["run_dir"], "model.safetensors").read_bytes()
    assert (run_directory / "model.safetensors").read_bytes() == expected_weights


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "deepspeed"])
def test_all_ranks_fall_back_and_rebuild(strategy, tiny_settings, tmp_path):
    command = [*TAVAE_COMMAND, "train", *tiny_settings, f"strategy={strategy}", "ranks=2"]
    expected = run_json([*command, f"output={tmp_path / 'expected'}"])
    run_directory = copy_run(expected, tmp_path / "actual")
    (run_directory / "result.json").unlink()
    zero_file_range(max(run_directory.glob("checkpoints/*")))
    zero_file_range(run_directory / "guide.npz")
    zero_file_range(find_corpus(run_directory) / "train.tokens.npy")
    actual = run_json([*TAVAE_COMMAND, "resume", run_directory])
    assert actual["resumed_from_step"] == 8
    assert_same_model(actual, expected, exact=True)


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
@pytest.mark.parametrize("name", ["model.safetensors", "guide.npz", "vocabulary.json", "run.json"])
def test_train_repairs_finished_run(
    name, corrupt_file, tavae, tiny_settings, run_directory, caplog
):
    path = run_directory / name
    expected = tavae("generate", run_directory, "--seed", 0)
    corrupt_file(path)
    assert name in tavae.run_expecting_error("generate", run_directory)
    assert tavae("train", *tiny_settings)["resumed_from_step"] == 12
    assert str(path) in caplog.text
    assert tavae("generate", run_directory, "--seed", 0) == expected


def test_other_weights_of_earlier_checkpoint_are_not_used(tavae, trained_run, run_directory):
    assert trained_run["best_step"] == 12
    weights_file = run_directory / "model.safetensors"
    truncate_file(weights_file)
    truncate_file(max(run_directory.glob("checkpoints/*")))
    for command in ("resume", "evaluate"):
        message = tavae.run_expecting_error(command, run_directory)
        assert f"{weights_file} is corrupt" in message
        assert "delete result.json" in message
    assert weights_file.exists()
    assert len(list(run_directory.glob("checkpoints/*.safetensors"))) == 2


def test_guide_with_other_values_is_rejected(tavae, run_directory):
    (cached_file,) = find_corpus(run_directory).glob("guide-*.npz")
    guide = Guide.load(cached_file)
    Guide(["other"], guide.weights).save(cached_file)
    truncate_file(run_directory / "guide.npz")
    content = (run_directory / "guide.npz").read_bytes()
    assert "gives other values" in tavae.run_expecting_error("resume", run_directory)
    assert (run_directory / "guide.npz").read_bytes() == content


def test_guide_without_recorded_checksum_is_rebuilt_with_warning(tavae, run_directory, caplog):
    (run_directory / "checksums.json").unlink()
    truncate_file(run_directory / "guide.npz")
    tavae("resume", run_directory)
    assert "may differ from the original" in caplog.text
    assert (run_directory / "guide.damaged").exists()


def test_corpus_artifacts_and_result_are_rebuilt(tavae, trained_run, run_directory, caplog):
    corpus_directory = find_corpus(run_directory)
    paths = [*corpus_directory.glob("*.npz"), *corpus_directory.glob("*.safetensors")]
    paths += [run_directory / name for name in ("guide.npz", "result.json", "provenance.json")]
    paths.append(corpus_directory / "train.tokens.npy")
    for path in paths:
        zero_file_range(path)
    assert tavae("resume", run_directory)["metrics"] == trained_run["metrics"]
    assert [path for path in paths if f"{path} is corrupt" not in caplog.text] == []


@pytest.mark.parametrize("has_array_hashes", [True, False])
@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
def test_prepare_rebuilds_corpus(corrupt_file, has_array_hashes, tavae, requests_csv):
    expected = tavae("prepare", f"data.path={requests_csv}")
    directory = Path(expected["folder"])
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    for name in ("train.tokens.npy", "vocabulary.json", "corpus.json"):
        if not has_array_hashes:
            edit_json(directory / "corpus.json", lambda manifest: manifest.pop("array_hashes"))
        corrupt_file(directory / name)
        tavae("prepare", f"data.path={requests_csv}")
        assert {path: path.read_bytes() for path in directory.iterdir()} == contents


@pytest.mark.parametrize(
    ("change_source", "message"),
    [
        (delete_file, "cannot be prepared again"),
        (lambda path: write_csv(path, [("text", "label"), *read_clinc_rows(every=31)]), "now give"),
    ],
    ids=["deleted", "edited"],
)
def test_corpus_is_not_rebuilt_from_other_source(
    change_source, message, tavae, requests_csv, run_directory, tmp_path
):
    source_file = Path(shutil.copy(requests_csv, tmp_path))
    edit_json(
        run_directory / "run.json", lambda run: run["config"]["data"].update(path=str(source_file))
    )
    change_source(source_file)
    corpus_directory = find_corpus(run_directory)
    truncate_file(corpus_directory / "test.tokens.npy")
    contents = {path: path.read_bytes() for path in corpus_directory.iterdir()}
    error = tavae.run_expecting_error("evaluate", run_directory)
    assert "test.tokens.npy is corrupt" in error
    assert message in error
    assert {path: path.read_bytes() for path in corpus_directory.iterdir()} == contents


def test_corpus_with_former_cache_key_is_rebuilt(tavae, run_directory):
    corpus_directory = find_corpus(run_directory)
    former_directory = corpus_directory.rename(corpus_directory.with_name("former"))
    edit_json(run_directory / "run.json", lambda run: run.update(corpus="../corpora/former"))
    path = former_directory / "valid.tokens.npy"
    expected = path.read_bytes()
    path.unlink()
    (run_directory / "vocabulary.json").unlink()
    tavae("resume", run_directory)
    assert path.read_bytes() == expected


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "vocabulary.json"])
def test_corrupt_export_names_file(name, corrupt_file, tavae, trained_run, tmp_path):
    tavae("export", trained_run["run_dir"], "model")
    corrupt_file(tmp_path / "model" / name)
    assert name in tavae.run_expecting_error("generate", "model")


@pytest.mark.parametrize(
    ("state", "description"),
    [
        ({"status": "stopped"}, "is stopped at step 8 of 12, with the weights of step 12."),
        ({"status": "failed", "error": "Training diverged."}, "step 12. Training diverged."),
    ],
)
def test_unfinished_run_and_its_exports_warn(state, description, tavae, run_directory, caplog):
    tavae("export", run_directory, "finished")
    tavae_dist.load("finished")
    assert "unfinished" not in caplog.text
    (run_directory / "result.json").unlink()
    edit_json(run_directory / "state.json", lambda stored: stored.update(state, step=8))
    for arguments in (("export", run_directory, "a"), ("export", "a", "b"), ("generate", "b")):
        caplog.clear()
        tavae(*arguments)
        assert caplog.text.count(description) == 1


@pytest.mark.slow
def test_corrupt_pretraining_cache_is_replaced(tavae, requests_csv, caplog):
    command = "train", f"data.path={requests_csv}", *TINY_GAN
    expected = tavae(*command)
    expected["run_dir"] = shutil.move(expected["run_dir"], "expected")
    (cached_file,) = Path("runs").glob("pretraining/*/step-*")
    content = cached_file.read_bytes()
    zero_file_range(cached_file)
    assert_same_model(tavae(*command), expected, exact=True)
    assert f"{cached_file} is corrupt" in caplog.text
    assert cached_file.read_bytes() == content


@dataclass
class CommandChecker:
    """Runs a command on a fresh copy of an output directory, with one file corrupted."""

    capsys: pytest.CaptureFixture

    def run_command(self, arguments, relative_path=None, corrupt_file=None):
        """Return the values of the output that must not change, or the error message."""
        for directory in ("runs", "model"):
            shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree("original", "runs")
        if corrupt_file:
            corrupt_file("runs" / relative_path)
        exit_code = main([*map(str, arguments), "--json"])
        captured = self.capsys.readouterr()
        if exit_code:
            return captured.err
        output = json.loads(captured.out)
        if arguments[0] == "export":
            return {path.name: path.read_bytes() for path in Path("model").iterdir()}
        return {key: output.get(key) for key in ("metrics", "samples", "topics", "fingerprint")}


@pytest.mark.slow
@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
@pytest.mark.parametrize("model", ["tavae", "ctermgan", "lda"])
def test_every_command_with_every_corrupt_file(model, corrupt_file, tavae, tiny_settings, capsys):
    source = tiny_settings[0]
    settings = {
        "tavae": tiny_settings,
        "ctermgan": [source, *TINY_GAN],
        "lda": [source, "model=lda", "model.topics=4"],
    }[model]
    run_directory = Path(tavae("train", *settings)["run_dir"])
    original_directory = Path("runs").rename("original")
    commands = [
        ["train", *settings],
        ["resume", run_directory],
        ["evaluate", run_directory],
        ["topics", run_directory] if model == "lda" else ["generate", run_directory, "--seed", 0],
        ["export", run_directory, "model"],
        ["prepare", source],
    ]
    paths = [path for path in sorted(original_directory.rglob("[!.]*")) if path.is_file()]
    checker = CommandChecker(capsys)
    for arguments in commands:
        expected = checker.run_command(arguments)
        assert isinstance(expected, dict), expected
        for path in paths:
            relative_path = path.relative_to(original_directory)
            actual = checker.run_command(arguments, relative_path, corrupt_file)
            if isinstance(actual, str):
                assert path.name in actual or run_directory.name in actual, (arguments, path)
            elif (arguments[0], path.name) != ("export", "result.json"):  # it then has a warning
                assert actual == expected, (arguments, path)
