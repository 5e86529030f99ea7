"""`tavae evaluate`, and the metrics of the baselines."""

import json
import shutil
from pathlib import Path

import pytest
from support import TAVAE_COMMAND, TINY_GAN, run_json


@pytest.fixture
def run_directory(trained_run, tmp_path):
    """A modifiable duplicate of the directory of `trained_run`."""
    directory = Path(trained_run["run_dir"])
    shutil.copytree(directory.parent, tmp_path / "runs")
    return tmp_path / "runs" / directory.name


def test_evaluate_needs_only_best_weights_and_archives_previous_result(
    tavae, tiny_settings, trained_run, run_directory
):
    shutil.rmtree(run_directory / "checkpoints")
    weights = (run_directory / "model.safetensors").read_bytes()
    reevaluated = tavae("evaluate", run_directory)
    assert (reevaluated["metrics"], reevaluated["topics"]) == (
        trained_run["metrics"],
        trained_run["topics"],
    )
    assert reevaluated["protocols"].keys() == reevaluated["metrics"].keys()

    with_more_sentences = tavae("evaluate", run_directory, "eval.sentences=60")
    assert "60 samples" in with_more_sentences["protocols"]["bleu_4"]
    assert (
        tavae("results")["runs"][0]["metrics"]
        == with_more_sentences["metrics"]
        != trained_run["metrics"]
    )
    archived = json.loads((run_directory / "result-2-samples-30-sentences.json").read_text())
    assert archived["metrics"] == trained_run["metrics"]
    assert (run_directory / "model.safetensors").read_bytes() == weights

    training_settings = [setting for setting in tiny_settings if not setting.startswith("eval.")]
    assert tavae("train", *training_settings)["metrics"] == with_more_sentences["metrics"]
    submit_arguments = "submit", "study=tavae_all", "cluster=local", "only=full"
    assert tavae(*submit_arguments, "seeds=1", *training_settings)["submitted"] == 0
    assert "has no checkpoint" in tavae.run_expecting_error(
        *submit_arguments, "seeds=2", *tiny_settings
    )
    assert [run["status"] for run in tavae("status")["runs"]] == ["done"]


@pytest.mark.parametrize("rank_count", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_result_is_independent_of_rank_count(rank_count, trained_run, run_directory):
    result = run_json([*TAVAE_COMMAND, "evaluate", run_directory, f"ranks={rank_count}"])
    for key in ("metrics", "curve", "topics"):
        assert result[key] == trained_run[key]


def test_rejected_evaluation_preserves_result(tavae, run_directory):
    result_bytes = (run_directory / "result.json").read_bytes()
    assert "model.topics cannot change" in tavae.run_expecting_error(
        "evaluate", run_directory, "model.topics=3"
    )
    assert "eval.sentences=1" in tavae.run_expecting_error(
        "evaluate", run_directory, "eval.sentences=1"
    )
    (run_directory / "model.safetensors").unlink()
    shutil.rmtree(run_directory / "checkpoints")  # checkpoints also contain those weights
    assert "model.safetensors" in tavae.run_expecting_error(
        "evaluate", run_directory, "eval.samples=3"
    )
    assert (run_directory / "result.json").read_bytes() == result_bytes
    (run_directory / "result.json").unlink()
    assert "not finished" in tavae.run_expecting_error("evaluate", run_directory)


def test_ctermgan_evaluation_requires_last_checkpoint(tavae, requests_csv):
    trained = tavae("train", f"data.path={requests_csv}", *TINY_GAN)
    reevaluated = run_json([*TAVAE_COMMAND, "evaluate", trained["run_dir"], "ranks=2"])
    assert reevaluated["metrics"] == trained["metrics"]
    assert {"steering", "label_accuracy", "bleu_f1_5"} < reevaluated["metrics"].keys()
    shutil.rmtree(Path(trained["run_dir"]) / "checkpoints")
    assert "needs its last checkpoint" in tavae.run_expecting_error("evaluate", trained["run_dir"])


@pytest.mark.parametrize(
    ("model", "present_metric", "absent_metric"),
    [
        ("lstm_lm", "bleu_4", "kl_s"),
        ("lstm_vae", "mi_s", "kl_t"),
        ("flow_vae", "reconstruction_chrf", "npmi"),
    ],
)
def test_baseline_reports_only_metrics_of_its_components(
    model, present_metric, absent_metric, tavae, tiny_settings
):
    overrides = ["model.topics=0"]
    if model == "lstm_lm":
        overrides.append("model.latent_size=0")
    run = tavae("train", *tiny_settings, f"model={model}", *overrides)
    assert {"ppl", "valid_ppl", present_metric} <= run["metrics"].keys()
    assert absent_metric not in run["metrics"]
    assert len(tavae("generate", run["id"])["samples"]) == 10
    assert "no topics" in tavae.run_expecting_error("generate", run["id"], "--topic", "0")


def test_lda_supports_train_evaluate_and_topics(tavae, requests_csv, trained_run):
    arguments = "train", "model=lda", f"data.path={requests_csv}", "model.topics=4"
    run = tavae(*arguments)
    other_seed_run = tavae(*arguments, "seed=1")
    assert tavae(*arguments, "train.epochs=3")["id"] == run["id"]
    assert run["topics"] != other_seed_run["topics"]
    assert run["protocols"]["npmi"] == trained_run["protocols"]["npmi"]
    assert 30 < run["metrics"]["ppl"] < 200  # a unigram model has a perplexity of about 90
    assert tavae("evaluate", run["id"])["metrics"] == run["metrics"]
    assert tavae("topics", run["id"])["topics"] == run["topics"]
    assert "cannot generate sentences" in tavae.run_expecting_error("generate", run["id"])
