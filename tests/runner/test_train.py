"""`tavae train` and `tavae resume`: results, ranks, signals and failures."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import (
    LONG_TRAINING,
    TAVAE_COMMAND,
    TINY_GAN,
    TINY_TUNED,
    TORCHRUN_COMMAND,
    UNBOUNDED_TRAINING,
    assert_same_model,
    list_checkpoint_steps,
    load_last_checkpoint,
    load_tensorboard_events,
    read_clinc_rows,
    run_json,
    wait_until,
)

from tavae_dist.launch.cancel import clear_cancellation
from tavae_dist.storage.run_directory import RunDirectory


def test_training_reduces_loss_and_logs_metrics(tavae):
    result = tavae(
        "train",
        "data=clinc150",
        "recipe=quick",
        "train.max_steps=200",
        "eval.samples=2",
        "data.label=null",
        "eval.max_sentences=500",
    )
    metrics = result["metrics"]
    assert result["resumed_from_step"] == 0
    assert metrics["ppl_reconstruction"] < metrics["ppl"] < metrics["ppl_elbo"] < 150
    assert metrics.keys() == result["protocols"].keys() >= {"kl_s", "kl_t", "valid_ppl"}

    events = load_tensorboard_events(result["run_dir"])
    terms = ["loss", "nll", "bow", "kl_s", "kl_t", "discriminator", "mmd", "gradient_norm"]
    assert set(events.Tags()["scalars"]) >= {
        *(f"train/{term}" for term in terms),
        *("schedule/kl_weight", "schedule/temperature", "throughput/sentences_per_second"),
        *("valid/ppl", "valid/ppl_elbo", "valid/kl_s", "valid/kl_t", "valid/discriminator"),
    }
    nll = events.Scalars("train/nll")
    assert nll[-1].value < 0.7 * nll[0].value
    for tag in ("topics", "samples"):
        lines = events.Tensors(f"{tag}/text_summary")[-1].tensor_proto.string_val[0].splitlines()
        assert len(lines) == 10
        # TensorBoard does not parse an indented code block as markup.
        assert all(line.startswith(b"    ") for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tavae", "ctermgan"])
def test_default_recipe_trains_on_200_lines(model, tavae, tmp_path):
    (tmp_path / "few.txt").write_text("\n".join(text for text, _ in read_clinc_rows(every=75)))
    result = tavae("train", "data.path=few.txt", f"model={model}")
    vocabulary_size = tavae("prepare", "data.path=few.txt")["vocabulary"]
    assert result["metrics"]["ppl"] < vocabulary_size / 2
    assert len(set(tavae("generate", result["run_dir"], "--topic", 0, "--seed=0")["samples"])) > 5


def test_finished_run_is_reused_and_new_eval_settings_only_reevaluate(
    tavae, tiny_settings, trained_run
):
    initial_result = tavae("train", *tiny_settings)
    assert_same_model(initial_result, trained_run, exact=True)
    assert tavae("train", *tiny_settings) == initial_result | {"resumed_from_step": 12}
    reevaluated = tavae("train", *tiny_settings, "eval.samples=7")
    assert (reevaluated["run_dir"], reevaluated["resumed_from_step"]) == (
        initial_result["run_dir"],
        12,
    )
    assert "7 samples" in reevaluated["protocols"]["ppl"]
    (run,) = tavae("results")["runs"]
    assert run["metrics"] == reevaluated["metrics"] != initial_result["metrics"]
    assert "eval.samples=7" in run["changes"]
    directory = Path(initial_result["run_dir"])
    archived = json.loads((directory / "result-2-samples-30-sentences.json").read_text())
    assert archived["metrics"] == initial_result["metrics"]
    shutil.rmtree(directory / "checkpoints")
    assert "has no checkpoint" in tavae.run_expecting_error("train", *tiny_settings)
    assert tavae("results")["runs"] == [run]


def test_best_weights_are_selected_unless_keep_last_is_set(tavae, tiny_settings):
    overfitting_settings = [
        *tiny_settings,
        "train.max_steps=120",
        "train.validate_every=30",
        "train.learning_rate=0.02",
        "model.hidden_size=64",
        "model.embedding_size=64",
        "model.dropout=0",
        "data.test_share=0.4",
        "data.valid_share=0.4",
        "train.epochs=99",
    ]
    assert tavae("train", *overfitting_settings)["best_step"] < 120
    assert tavae("train", *overfitting_settings, "model.keep_last=true")["best_step"] == 120


def test_weights_are_independent_of_log_and_checkpoint_intervals(tavae, tiny_settings, trained_run):
    result = tavae("train", *tiny_settings, "train.log_every=5", "train.checkpoint_every=1")
    assert_same_model(result, trained_run, exact=True)


@pytest.mark.parametrize("model_settings", [TINY_TUNED, TINY_GAN], ids=["tavae", "ctermgan"])
def test_weights_are_independent_of_validation_interval(model_settings, tavae, requests_csv):
    settings = [f"data.path={requests_csv}", "data.max_length=8", *model_settings]

    def train_and_load_state(validate_every):
        result = tavae("train", *settings, f"train.validate_every={validate_every}")
        checkpoint = load_last_checkpoint(result["run_dir"])
        return {key: tensor.tolist() for key, tensor in checkpoint.items() if "best/" not in key}

    assert train_and_load_state(2) == train_and_load_state(99)


def test_weights_are_independent_of_test_split(tavae, tiny_settings, tmp_path):
    corpus_file = Path(tiny_settings[0].removeprefix("data.path="))
    lines = [line.split(",")[0] for line in corpus_file.read_text().splitlines()]
    weights = set()
    for test_lines in (lines[:20], lines[20:40]):
        (tmp_path / "splits").mkdir(exist_ok=True)
        splits = {"train": lines[90:], "valid": lines[40:90], "test": test_lines}
        for name, split_lines in splits.items():
            (tmp_path / "splits" / f"{name}.txt").write_text("\n".join(split_lines))
        run_directory = Path(tavae("train", *tiny_settings, "data.path=splits")["run_dir"])
        weights.add((run_directory / "model.safetensors").read_bytes())
    assert len(weights) == 1
    assert len(tavae("status")["runs"]) == 2


@pytest.mark.parametrize(
    ("rank_count", "settings"),
    [
        pytest.param(2, [], marks=pytest.mark.slow),
        (2, [*TINY_TUNED[-3:], "eval.samples=4", "model.softmax_words=60"]),
        pytest.param(
            3, ["model.discriminator_input=prior", "model.temperature=0.5"], marks=pytest.mark.slow
        ),
        pytest.param(1, ["strategy=ddp"], marks=pytest.mark.slow),
        pytest.param(3, ["model.discriminator_input=prior"], marks=pytest.mark.slow),
        pytest.param(2, ["model.lambda_d=0", "model.lambda_info=0"], marks=pytest.mark.slow),
    ],
)
def test_ddp_matches_single_process(rank_count, settings, tavae, tiny_settings, tmp_path):
    command = [
        *TAVAE_COMMAND,
        "train",
        *tiny_settings,
        *settings,
        f"ranks={rank_count}",
        f"output={tmp_path / 'ddp'}",
    ]
    result = run_json(command)
    assert_same_model(result, tavae("train", *tiny_settings, *settings, "strategy=single"))
    (provenance,) = json.loads((Path(result["run_dir"]) / "provenance.json").read_text())
    assert (provenance["ranks"], provenance["strategy"]) == (rank_count, "ddp")


def test_torchrun_matches_single_process(tiny_settings, trained_run, tmp_path):
    command = [*TORCHRUN_COMMAND, *TAVAE_COMMAND[1:], "train", *tiny_settings, f"output={tmp_path}"]
    assert_same_model(run_json(command), trained_run)


@pytest.fixture(scope="module")
def long_run(tiny_settings, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("long")
    return run_json(
        [*TAVAE_COMMAND, "train", *tiny_settings, *LONG_TRAINING, f"output={output_directory}"]
    )


def start_training(tiny_settings, directory, *settings):
    """Start `tavae train`, and return its process once it has saved a checkpoint."""
    command = [*TAVAE_COMMAND, "train", *tiny_settings, *LONG_TRAINING, *settings]
    process = subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: list(directory.glob("runs/*/checkpoints/step-*")))
    return process


@pytest.mark.parametrize(
    ("stop_signal", "status"), [(signal.SIGINT, "stopped"), (signal.SIGKILL, "failed")]
)
def test_repeated_command_resumes_exactly_after_signal(
    stop_signal, status, tavae, tiny_settings, long_run, tmp_path
):
    process = start_training(tiny_settings, tmp_path)
    process.send_signal(stop_signal)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert [run["status"] for run in tavae("status")["runs"]] == [status]
    result = tavae("train", *tiny_settings, *LONG_TRAINING)
    assert 0 < result["resumed_from_step"] < 300
    assert_same_model(result, long_run, exact=True)
    steps = [
        event.step for event in load_tensorboard_events(result["run_dir"]).Scalars("train/loss")
    ]
    assert steps == sorted(set(steps))


def test_signal_to_one_rank_stops_all_ranks_and_single_process_resumes(
    tavae, tiny_settings, tmp_path
):
    process = start_training(tiny_settings, tmp_path, "ranks=2")
    process.terminate()
    stderr = process.communicate(timeout=60)[1]  # returns once every rank has closed the pipe
    assert stderr.count("Stopped by SIGTERM") == 1
    assert "Traceback" not in stderr
    assert 0 < tavae("train", *tiny_settings, *LONG_TRAINING)["resumed_from_step"] < 300


def test_killed_rank_fails_run_and_reports_signal(tavae, tiny_settings, tmp_path):
    process = start_training(tiny_settings, tmp_path, "ranks=2", *UNBOUNDED_TRAINING)
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    (worker_pid,) = [
        pid for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    os.kill(int(worker_pid), signal.SIGKILL)
    stderr = process.communicate(timeout=60)[1]
    assert "Rank 1 was killed by SIGKILL" in stderr
    assert "Traceback" not in stderr
    assert tavae("status")["runs"][0]["error"].startswith("Rank 1 was killed by SIGKILL")


def test_cancelled_run_saves_checkpoint_and_stays_cancelled_until_cleared(
    tavae, tiny_settings, tmp_path
):
    process = start_training(tiny_settings, tmp_path, *UNBOUNDED_TRAINING)

    def get_run_with_time_estimate():
        run = tavae("status")["runs"][0]
        return run if run["seconds_left"] else None

    run = wait_until(get_run_with_time_estimate)
    assert re.search(r"running +\d+/\d+ +\d+:\d\d:\d\d", tavae.run_text("status"))
    assert tavae("cancel", "--all")["cancelled"] == [run["run_dir"]]
    assert "cancelled" in process.communicate(timeout=60)[1]
    (cancelled_run,) = tavae("status")["runs"]
    assert cancelled_run["status"] == "cancelled"
    assert cancelled_run["step"] == list_checkpoint_steps(run["run_dir"])[-1]
    assert "Stopped" in tavae.run_expecting_error("resume", "--unless-cancelled", run["id"])
    clear_cancellation(RunDirectory(Path(run["run_dir"])))
    assert tavae("status")["runs"][0]["status"] == "stopped"


@pytest.fixture
def crashed_directory(trained_run, tmp_path):
    """A copy of the directory of `trained_run`, as if it had crashed after step 8."""
    output_directory = shutil.copytree(Path(trained_run["run_dir"]).parent, tmp_path / "runs")
    directory = output_directory / Path(trained_run["run_dir"]).name
    (directory / "result.json").unlink()
    max(directory.glob("checkpoints/*")).unlink()
    return directory


@pytest.mark.parametrize("file_name", ["model.safetensors", "state.json", "metrics.jsonl"])
def test_resume_recovers_from_truncated_file(file_name, tavae, trained_run, crashed_directory):
    os.truncate(crashed_directory / file_name, (crashed_directory / file_name).stat().st_size // 2)
    result = tavae("resume", crashed_directory)
    assert result["resumed_from_step"] == 8
    assert_same_model(result, trained_run, exact=True)


def test_failed_checkpoint_write_leaves_run_resumable(tavae, trained_run, crashed_directory):
    (checkpoint_file,) = crashed_directory.glob("checkpoints/*")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (checkpoint_file.stat().st_size - 999, limits[1]))
    try:
        message = tavae.run_expecting_error("resume", crashed_directory)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tavae("status")["runs"][0]["error"] in message
    assert "File too large" in message
    assert list(crashed_directory.glob("checkpoints/*")) == [checkpoint_file]
    assert_same_model(tavae("resume", crashed_directory), trained_run, exact=True)


def test_locked_run_rejects_second_process(tavae, tiny_settings, tmp_path):
    process = start_training(tiny_settings, tmp_path)
    process.send_signal(signal.SIGSTOP)
    try:
        assert "Another process is training" in tavae.run_expecting_error(
            "train", *tiny_settings, *LONG_TRAINING
        )
        assert [run["status"] for run in tavae("status")["runs"]] == ["running"]
    finally:
        process.kill()
        process.communicate()


def test_divergence_fails_run_and_records_error(tavae, tiny_settings):
    message = tavae.run_expecting_error("train", *tiny_settings, "train.learning_rate=1e30")
    assert "Training diverged: non-finite" in message
    (run,) = tavae("results")["runs"]
    assert (run["status"], run["metrics"]) == ("failed", {})
    assert run["error"] in message


def test_moved_output_directory_resumes_exactly(tavae, tiny_settings, trained_run, tmp_path):
    moved_directory = shutil.copytree(Path(trained_run["run_dir"]).parent, tmp_path / "moved")
    directory = moved_directory / Path(trained_run["run_dir"]).name
    (directory / "result.json").unlink()
    max(directory.glob("checkpoints/*")).unlink()
    result = tavae("resume", directory, "ranks=1", "device=cpu")
    assert (result["run_dir"], result["resumed_from_step"]) == (str(directory), 8)
    assert_same_model(result, trained_run, exact=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["ranks=2", "strategy=single"], "strategy=single cannot run on 2 ranks"),
        (["ranks=12"], "too small for ranks=12"),
        (["data.path=~nobodys/nowhere.txt"], "nowhere.txt is not a file"),
    ],
)
def test_invalid_run_creates_no_files(settings, message, tavae, tiny_settings, tmp_path):
    assert message in tavae.run_expecting_error("train", *tiny_settings, *settings)
    assert not list(tmp_path.iterdir())
