"""Training CTERM-GAN and its baselines through the CLI."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import (
    TAVAE_COMMAND,
    TINY_GAN,
    assert_same_model,
    load_tensorboard_events,
    read_clinc_rows,
    run_json,
    write_csv,
)

from tavae_dist.distributed.context import DistributedContext
from tavae_dist.training.step import StepExecutor

TOPIC_SETTINGS = ["model.condition=topics", "model.topics=3"]


@pytest.fixture(scope="module")
def gan_settings(requests_csv):
    return [f"data.path={requests_csv}", *TINY_GAN]


@pytest.fixture(scope="module")
def label_run(gan_settings, tmp_path_factory):
    return run_json(
        [*TAVAE_COMMAND, "train", *gan_settings, f"output={tmp_path_factory.mktemp('labels')}"]
    )


@pytest.fixture(scope="module")
def topic_run(gan_settings, tmp_path_factory):
    return run_json(
        [
            *TAVAE_COMMAND,
            "train",
            *gan_settings,
            *TOPIC_SETTINGS,
            f"output={tmp_path_factory.mktemp('topics')}",
        ]
    )


def test_training_learns_label_conditioning(tavae):
    result = tavae(
        "train",
        "model=ctermgan",
        "data=clinc150",
        "recipe=quick",
        "train.max_steps=400",
        "train.validate_every=200",
        "eval.max_sentences=300",
    )
    metrics = result["metrics"]
    assert metrics.keys() == result["protocols"].keys()
    assert metrics["semantic_auc"] > 0.9
    assert metrics["real_label_accuracy"] > 0.9
    assert metrics["label_accuracy"] > 0.7
    assert metrics["ppl_conditional"] < metrics["ppl"] < 60
    lowest_temperature, *_, highest_temperature = result["curve"]
    assert lowest_temperature["bleu_4"] > highest_temperature["bleu_4"]
    assert lowest_temperature["self_bleu_4"] > highest_temperature["self_bleu_4"]

    def count_car_sentences(*arguments):
        samples = tavae("generate", result["run_dir"], "-n", 100, "--seed=0", *arguments)["samples"]
        return sum(bool({"car", "tires", "oil", "gas"} & set(text.split())) for text in samples)

    assert count_car_sentences("--label", "Auto_and_commute") > 20
    assert 4 * count_car_sentences("--label", "banking") < 20
    assert count_car_sentences("--like", "When should I change my car's oil?") > 20
    assert set(load_tensorboard_events(result["run_dir"]).Tags()["scalars"]) >= {
        *("generator/loss", "semantic/loss", "schedule/inverse_temperature", "valid/merit"),
        *("adversarial/generator/semantic", "adversarial/discriminators/syntax"),
    }


def test_topics_and_generate_need_only_run_directory(tavae, topic_run, label_run, tmp_path):
    run_directory = shutil.copytree(topic_run["run_dir"], tmp_path / "run")
    assert {"topic_kl", "topic_kl_shuffled", "valid_ppl"} <= topic_run["metrics"].keys()
    assert [topic["id"] for topic in tavae("topics", run_directory)["topics"]] == [0, 1, 2]
    assert tavae("topics", label_run["run_dir"])["topics"][1]["name"] == "banking"

    def generate_samples(*arguments):
        return tuple(tavae("generate", run_directory, "--seed=0", *arguments)["samples"])

    assert generate_samples() == generate_samples(
        "--temperature", topic_run["metrics"]["temperature"]
    )
    assert (
        generate_samples("--top-k", 1)
        == generate_samples("--temperature", 0)
        == generate_samples("--top-p", 1e-9)
    )
    conditions = [(), ("--topic", 0), ("--topic", 1), ("--like", "my card")]
    assert len({generate_samples(*arguments) for arguments in conditions}) == 4
    assert "only numbers" in tavae.run_expecting_error(
        "generate", run_directory, "--label", "banking"
    )
    assert tavae("generate", label_run["run_dir"], "--like", "what is it")["samples"]
    assert "Choose from: auto_and" in tavae.run_expecting_error(
        "generate", label_run["run_dir"], "--label", "x"
    )


def test_two_ranks_match_single_process(gan_settings, topic_run, tmp_path):
    result = run_json(
        [*TAVAE_COMMAND, "train", *gan_settings, *TOPIC_SETTINGS, "ranks=2", f"output={tmp_path}"]
    )
    assert_same_model(result, topic_run)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ctermgan", "relgan", "conditioned_lstm"])
def test_three_ranks_match_single_process_with_labels(model, tavae, gan_settings, tmp_path):
    result = run_json(
        [
            *TAVAE_COMMAND,
            "train",
            *gan_settings,
            f"model={model}",
            "ranks=3",
            f"output={tmp_path}/3",
        ]
    )
    assert_same_model(result, tavae("train", *gan_settings, f"model={model}"))


@pytest.mark.parametrize("stop_step", [3, 6, 8, 12, 15])
def test_resume_is_exact_in_every_phase(stop_step, tavae, gan_settings, label_run, monkeypatch):
    step_count = 0
    train_step = StepExecutor.train_step

    def count_and_train_step(executor, phase_step):
        nonlocal step_count
        step_count += 1
        return train_step(executor, phase_step)

    def get_stop_signal(dist_context, stop_flag):
        return signal.SIGTERM if step_count == stop_step else 0

    with monkeypatch.context() as patch:
        patch.setattr(StepExecutor, "train_step", count_and_train_step)
        patch.setattr(DistributedContext, "synchronize_signal", get_stop_signal)
        assert f"saved at step {stop_step}" in tavae.run_expecting_error("train", *gan_settings)
    result = tavae("train", *gan_settings)
    assert result["resumed_from_step"] == stop_step
    assert_same_model(result, label_run, exact=True)
    assert len(list(Path("runs/pretraining").glob("*/step-*"))) == 1


def test_pretraining_cache_ignores_adversarial_settings(tavae, gan_settings, label_run):
    assert tavae("train", *gan_settings, "model.beta=5")["resumed_from_step"] == 0
    cached_result = tavae("train", *gan_settings)
    assert cached_result["resumed_from_step"] == 12
    assert_same_model(cached_result, label_run, exact=True)
    events = load_tensorboard_events(cached_result["run_dir"]).Scalars("generator/loss")
    assert [event.step for event in events] == [2, 3, 4, 6]
    assert tavae("train", *gan_settings, "model=ctermgan_mle")["resumed_from_step"] == 12
    assert tavae("train", *gan_settings, "train.learning_rate=0.02")["resumed_from_step"] == 0


@pytest.mark.slow
def test_concurrent_runs_pretrain_once(gan_settings, tmp_path):
    commands = [
        [*TAVAE_COMMAND, "train", *gan_settings, f"model.beta={beta}", "--json"] for beta in (1, 2)
    ]
    processes = [
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for command in commands
    ]
    results = [json.loads(process.communicate(timeout=200)[0]) for process in processes]
    assert sorted(result["resumed_from_step"] for result in results) == [0, 12]


@pytest.fixture
def ignore_divergence(monkeypatch):
    """The learning rates that cause a collapse also diverge, which would be reported instead."""
    monkeypatch.setattr("tavae_dist.evaluation.divergence._MAX_PERPLEXITY_RATIO", float("inf"))


@pytest.mark.usefixtures("ignore_divergence")
def test_collapsed_weights_are_reported_and_not_selected(tavae, gan_settings):
    collapse_settings = [
        "model.generator_learning_rate=1",
        "model.likelihood_weight=0",
        "train.validation_samples=500",
    ]
    result = tavae("train", *gan_settings, *collapse_settings)
    assert "collapsed" in result["warnings"][0]
    assert result["best_step"] <= 6
    assert len(set(tavae("generate", result["run_dir"], "-n", 100, "--seed=0")["samples"])) > 90
    assert "Warning. Step" in tavae.run_text("train", *gan_settings, *collapse_settings)


@pytest.mark.usefixtures("ignore_divergence")
def test_run_fails_if_every_validation_detects_collapse(tavae, gan_settings):
    message = tavae.run_expecting_error(
        "train",
        *gan_settings,
        "train.learning_rate=10",
        "model.rounds=0",
        "train.validation_samples=500",
    )
    assert "No weights passed validation" in message
    assert "see model." in message
    (run,) = tavae("status")["runs"]
    assert not (Path(run["run_dir"]) / "model.safetensors").exists()


def test_baselines_train_and_relgan_rejects_conditions(tavae, gan_settings):
    assert "semantic_auc" not in tavae("train", *gan_settings, "model=conditioned_lstm")["metrics"]
    relgan = tavae("train", *gan_settings, "model=relgan")
    assert relgan["metrics"]["ppl"] == relgan["metrics"]["ppl_conditional"]
    assert "no condition" in tavae.run_expecting_error(
        "generate", relgan["run_dir"], "--label", "banking"
    )
    assert [run["model"] for run in tavae("results")["runs"]] == ["conditioned_lstm", "relgan"]


def test_label_conditioning_requires_labels(tavae, gan_settings):
    message = tavae.run_expecting_error(
        "train", *gan_settings, "data.label=null", "model.condition=labels"
    )
    assert "fewer than two labels" in message


def test_training_supports_many_labels_and_unlabeled_rows(
    tavae, gan_settings, requests_csv, tmp_path
):
    texts = [line.split(",")[0].strip('"') for line in requests_csv.read_text().splitlines()[1:]]
    rows = [
        {"text": text, "label": None if index % 3 == 0 else index // 8}
        for index, text in enumerate(texts)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = tavae("train", *gan_settings, "data.path=rows.jsonl")
    assert "upper bound" in result["protocols"]["ppl"]
    assert len(tavae("topics", result["run_dir"])["topics"]) == 63
    assert len(tavae("generate", result["run_dir"], "--label", 17)["samples"]) == 10


def test_label_missing_from_train_split_is_not_a_topic(tavae, gan_settings, tmp_path):
    (tmp_path / "splits").mkdir()
    rows = [("text", "label"), *read_clinc_rows(every=60)]
    write_csv(tmp_path / "splits" / "train.csv", [row for row in rows if row[1] != "banking"])
    write_csv(tmp_path / "splits" / "test.csv", [rows[0], *read_clinc_rows(every=211)])
    result = tavae("train", *gan_settings, "data.path=splits")
    names = [topic["name"] for topic in tavae("topics", result["run_dir"])["topics"]]
    assert names == sorted({label for _, label in rows[1:]} - {"banking"})


def test_unique_labels_are_rejected_as_ids(tavae, gan_settings):
    rows = [(text, index) for index, (text, _) in enumerate(read_clinc_rows(every=60))]
    write_csv(Path("ids.csv"), [("text", "label"), *rows])
    assert "fewer than 2 sentences per label" in tavae.run_expecting_error(
        "train", *gan_settings, "data.path=ids.csv"
    )
