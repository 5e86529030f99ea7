"""The store of pretrained models, as runs, studies, sweeps and exports use it."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import yaml
from corruption import CORRUPTIONS, truncate_file
from huggingface_hub import errors
from mock_hub import MockHub, write_mock_model
from safetensors.numpy import load_file, save_file

from tavae_dist.errors import CorruptFileError, InputError
from tavae_dist.models.registry import FAMILIES
from tavae_dist.models.stored import StoredModel
from tavae_dist.runner.define import define_run
from tavae_dist.storage.language_models import LanguageModelStore, locate_language_model
from tavae_dist.sweep.define import define_sweep
from tavae_dist.training.checkpoints import Checkpoint

STORED_FILES = ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.fixture
def define(requests_csv, tmp_path, monkeypatch, mock_hub):
    monkeypatch.chdir(tmp_path)

    def define_with_model(name, overrides=()):
        return define_run({"data.path": requests_csv, "model.pretrained": name, **dict(overrides)})

    return define_with_model


def locate(run):
    return locate_language_model(run.directory, run.config.model)


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*.*"))


def test_run_id_depends_on_the_files_and_not_on_their_path(define, tmp_path):
    write_mock_model(tmp_path / "first")
    (write_mock_model(tmp_path / "copy") / "vocab.json").unlink()
    run = define("first")
    assert run.config.model.pretrained == str(tmp_path / "first")
    assert run.record["changes"] == {"model.pretrained": "first"}
    assert define("copy").record["id"] == run.record["id"]
    write_mock_model(tmp_path / "first", seed=1)
    assert define("first").record["id"] != run.record["id"]


def test_stored_copy_has_only_safe_files_and_outlives_its_source(define, tmp_path, tavae):
    write_mock_model(tmp_path / "model")
    run = define("model")
    run.save()
    shutil.rmtree(tmp_path / "model")
    assert (
        locate(run) == tmp_path / "runs/language_models" / run.config.model.pretrained_fingerprint
    )
    assert list_files(locate(run)) == STORED_FILES
    assert define(run.config.model.pretrained).record["id"] == run.record["id"]
    assert [row["id"] for row in tavae("status")["runs"]] == [run.record["id"]]


def test_hub_model_is_downloaded_once(define, mock_hub):
    revision = mock_hub.publish("owner/model")
    run = define("owner/model")
    assert run.record["changes"] == {"model.pretrained": "owner/model"}
    assert run.record["pretrained_revision"] == revision
    assert not list(mock_hub.cache_directory.rglob("*.bin"))
    assert define("owner/model", {"output": "other"}).record["id"] == run.record["id"]
    mock_hub.clear_cache()
    mock_hub.publish("owner/model", seed=1)
    assert define("owner/model").record["id"] == run.record["id"]
    assert list_files(locate(run)) == STORED_FILES
    assert mock_hub.requests == [("owner/model", None)]


def test_incomplete_cached_snapshot_is_completed(define, mock_hub):
    mock_hub.publish("owner/model")
    expected_id = define("owner/model").record["id"]
    next(mock_hub.cache_directory.rglob("model.safetensors")).unlink()
    assert define("owner/model", {"output": "other"}).record["id"] == expected_id
    assert len(mock_hub.requests) == 2


def test_deleted_store_is_fetched_at_the_recorded_revision(define, mock_hub):
    revision = mock_hub.publish("owner/model")
    run = define("owner/model")
    run.save()
    shutil.rmtree("runs/language_models")
    mock_hub.clear_cache()
    mock_hub.publish("owner/model", seed=1)
    assert list_files(locate(run)) == STORED_FILES
    assert mock_hub.requests[1:] == [("owner/model", revision)]


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_corrupt_copy_is_replaced_only_by_the_same_files(define, tmp_path, corrupt):
    source_file = write_mock_model(tmp_path / "model") / "model.safetensors"
    run = define("model")
    corrupt(locate(run) / source_file.name)
    assert (locate(run) / source_file.name).read_bytes() == source_file.read_bytes()
    corrupt(locate(run) / source_file.name)
    write_mock_model(tmp_path / "model", seed=1)
    with pytest.raises(CorruptFileError, match=r"is corrupt .* now has other files"):
        locate(run)


def test_concurrent_processes_store_one_copy(tmp_path):
    name = str(write_mock_model(tmp_path / "model"))
    store = LanguageModelStore(tmp_path)
    with ProcessPoolExecutor(3, get_context("spawn")) as executor:
        (model,) = set(executor.map(store.fetch, ["model.pretrained"] * 9, [name] * 9))
    assert list_files(model.directory) == STORED_FILES
    assert {path.name for path in store.path.iterdir() if path.is_dir()} == {
        model.fingerprint,
        "names",
    }


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("owner/typo", None, "neither a directory nor a model on the Hugging Face Hub"),
        ("a/b/c", None, "neither a directory nor a valid Hub id"),
        ("./missing", None, "missing is not a directory"),
        ("owner/model", MockHub.build_http_error(errors.GatedRepoError), "gated.*HF_TOKEN"),
        ("owner/model", errors.LocalEntryNotFoundError("no route"), "unreachable.*no route"),
        ("owner/model", MockHub.build_http_error(errors.HfHubHTTPError), "download failed"),
    ],
)
def test_unavailable_model_is_reported(define, mock_hub, name, error, message):
    mock_hub.error = error
    with pytest.raises(InputError, match=rf"Cannot use model\.pretrained=.*{message}"):
        define(name)


@pytest.mark.parametrize(
    ("file_names", "message"),
    [
        (["config.json"], "has no config.json"),
        (["model.safetensors"], "has no model.safetensors. Pickled weights"),
        (["tokenizer.json", "vocab.json"], "has no tokenizer.json"),
    ],
)
def test_directory_with_missing_files_is_rejected(define, tmp_path, file_names, message):
    write_mock_model(tmp_path / "model")
    for name in file_names:
        (tmp_path / "model" / name).unlink()
    with pytest.raises(InputError, match=message):
        define("model")
    assert not Path("runs/language_models").exists()


def test_truncated_weights_encoders_and_user_fingerprints_are_rejected(define, tmp_path):
    truncate_file(write_mock_model(tmp_path / "truncated") / "model.safetensors")
    with pytest.raises(InputError, match="not a safetensors file"):
        define("truncated")
    write_mock_model(tmp_path / "bert", architecture="BertForMaskedLM")
    with pytest.raises(InputError, match="BertForMaskedLM, is not a causal language model"):
        define("bert")
    for key in ("model.pretrained_fingerprint", "eval.fluency_fingerprint"):
        with pytest.raises(InputError, match=f"{key} cannot be set"):
            define(None, {key: "abc"})


def write_sharded_model(directory):
    """Write the weights of `write_mock_model` as one shard per tensor, under other names."""
    weights_file = write_mock_model(directory) / "model.safetensors"
    weight_map = {}
    for number, (name, tensor) in enumerate(load_file(weights_file).items(), 1):
        weight_map[f"base.{name}"] = f"model-{number:05}-of-00002.safetensors"
        save_file({f"base.{name}": tensor}, directory / weight_map[f"base.{name}"])
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    weights_file.unlink()


def test_sharded_model_needs_all_shards(define, tmp_path):
    write_sharded_model(tmp_path / "model")
    assert len(list(locate(define("model")).glob("model*"))) == 3
    (tmp_path / "model/model-00002-of-00002.safetensors").unlink()
    with pytest.raises(InputError, match="lacks the weights file model-00002"):
        define("model")


def test_fluency_model_with_the_weights_of_the_decoder_is_rejected(define, tmp_path):
    write_mock_model(tmp_path / "decoder")
    write_sharded_model(tmp_path / "sharded")
    for name in ("decoder", "sharded"):
        with pytest.raises(InputError, match=r"same weights as model\.pretrained"):
            define("decoder", {"eval.fluency": name})
    write_mock_model(tmp_path / "other", seed=1)
    run = define("decoder", {"eval.fluency": "other"})
    assert run.record["changes"] == {"model.pretrained": "decoder", "eval.fluency": "other"}
    assert run.record["id"] == define("decoder").record["id"]


def test_dry_run_downloads_and_stores_nothing(tavae, mock_hub, requests_csv):
    mock_hub.publish("owner/model")
    arguments = "study=tavae_all", "only=full", "seeds=2", f"data.path={requests_csv}"
    models = "model.pretrained=owner/model", "model.guide=encoder", "eval.fluency=owner/other"
    assert tavae("submit", *arguments, *models, "--dry-run")["would_submit"] == 2
    assert not mock_hub.requests and not Path("runs/language_models").exists()


def test_sweep_stores_the_models_of_all_trials(
    tavae, mock_hub, requests_csv, tmp_path, monkeypatch
):
    mock_hub.publish("owner/model", seed=1)
    mock_hub.publish("owner/encoder", seed=2)
    write_mock_model(tmp_path / "local")
    write_mock_model(tmp_path / "fluency", seed=3)
    search = {"model.pretrained": ["owner/model", "local"], "model.guide": ["clusters", "encoder"]}
    Path("space.yaml").write_text(yaml.safe_dump({"search": search}))
    settings = {"model.guide_encoder": "owner/encoder", "eval.fluency": "fluency"}
    _, record = define_sweep({"space": "space.yaml", "data.path": requests_csv, **settings})

    for name in ("local", "fluency", "hub"):
        shutil.rmtree(name)
    monkeypatch.chdir("runs")
    run_ids = set()
    for name in record["search"]["model.pretrained"]["choices"]:
        trial_settings = {"model.pretrained": name, "model.guide": "encoder"}
        run_ids.add(define_run(record["corpora"]["requests"] | trial_settings).record["id"])
    assert len(run_ids) == len(mock_hub.requests) == 2


def test_export_has_the_model_and_is_rolled_back_on_failure(define, tmp_path, monkeypatch):
    write_mock_model(tmp_path / "model")
    run = define("model")
    run.save()
    FAMILIES["tavae"].ensure_fitted_files(run.config, run.open_corpus(), run.directory)
    Checkpoint({}, {"step": 1}).save(run.directory.weights_file)
    stored_model = StoredModel.from_name(run.record["id"], run.config.output)

    def fail(*arguments):
        raise OSError("disk full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr("tavae_dist.models.stored.write_json", fail)
        stored_model.export(tmp_path / "export")
    assert not any((tmp_path / "export").iterdir())

    stored_model.export(tmp_path / "export")
    assert str(tmp_path) not in Path("export/config.json").read_text()
    shutil.rmtree("runs")
    export = StoredModel.from_name("export", Path("runs"))
    directory = locate_language_model(export.directory, export.metadata.model)
    assert directory == tmp_path / "export/language_model" and list_files(directory) == STORED_FILES
    truncate_file(directory / "tokenizer.json")
    with pytest.raises(CorruptFileError, match="language_model is corrupt"):
        locate_language_model(export.directory, export.metadata.model)


def test_defining_a_run_without_a_hub_id_imports_no_hub_client_or_torch(requests_csv, tmp_path):
    write_mock_model(tmp_path / "model")
    script = f"""
import sys
from tavae_dist.runner.define import define_run
for name in (None, "model"):
    define_run({{"data.path": "{requests_csv}", "model.pretrained": name}})
print(sorted(sys.modules.keys() & {{"huggingface_hub", "torch", "transformers"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"[]\n"
