"""ZeRO-3 and the other strategies with a pretrained decoder, compared with a single process."""

import functools
import json
import signal
import subprocess

import pretrained_strategy_cases
import pytest
import torch
from pretrained_strategy_cases import CASES, train_reference
from strategy_cases import (
    assert_checkpoints_close,
    compute_gradient_errors,
    get_checkpoint_path,
    read_loss_curves,
    train_case,
)
from support import (
    TAVAE_COMMAND,
    TINY_PRETRAINED,
    TINY_PRETRAINED_GAN,
    TORCHRUN_COMMAND,
    assert_same_model,
    load_last_checkpoint,
    run_json,
    wait_until,
)

from tavae_dist.runner.run import Run
from tavae_dist.storage.run_directory import RunDirectory

# The cases of one launch share its processes, because starting them takes longer than training.
LAUNCHES = {
    "default": (2, ["lora"]),
    "two_ranks": (2, [name for name in CASES if name != "lora"]),
    "one_rank": (1, ["finetuned_llama"]),
    "three_ranks": (3, ["finetuned_llama", "gan"]),
}


@pytest.fixture(scope="module")
def run_launch(requests_csv, decoder_settings, tmp_path_factory):
    """A function that trains the cases of a launch once, and returns their directory."""

    @functools.cache
    def train_cases(launch):
        rank_count, names = LAUNCHES[launch]
        root = tmp_path_factory.mktemp(launch)
        for name in names:
            train_reference(name, root, requests_csv, decoder_settings)
        launcher = [*TORCHRUN_COMMAND[:-1], f"--nproc-per-node={rank_count}"]
        command = [*launcher, pretrained_strategy_cases.__file__, root, *names]
        return root, subprocess.run(command, capture_output=True, text=True, timeout=900)

    def get_directory(launch):
        root, process = train_cases(launch)
        assert process.returncode == 0, process.stderr[-6000:]
        return root

    return get_directory


def parametrize_cases(is_included=lambda case: True):
    parameters = [
        pytest.param(launch, name, marks=() if launch == "default" else pytest.mark.slow)
        for launch, (_, names) in LAUNCHES.items()
        for name in names
        if is_included(CASES[name])
    ]
    return pytest.mark.parametrize(("launch", "name"), parameters)


@parametrize_cases()
def test_training_and_resumes_match_single_process(launch, name, run_launch):
    case, directory = CASES[name], run_launch(launch) / name
    reference, uninterrupted = directory / "single", directory / "uninterrupted"
    expected = load_last_checkpoint(uninterrupted)
    for step in case.resume_steps:
        resumed = directory / f"from-{step}"
        assert min(read_loss_curves(resumed))[0] == step + 1
        torch.testing.assert_close(load_last_checkpoint(resumed), expected, rtol=0, atol=0)

    if name == "bf16":  # each rank rounds its own gradients
        assert max(compute_gradient_errors(uninterrupted, reference).values()) < 2e-2
        return
    torch.testing.assert_close(
        read_loss_curves(uninterrupted), read_loss_curves(reference), rtol=1e-4, atol=0
    )
    path = get_checkpoint_path(uninterrupted, case.resume_steps[-1])
    train_case(Run.open(RunDirectory(directory)), directory / "to-single", initial_checkpoint=path)
    for actual in (uninterrupted, directory / "from-single", directory / "to-single"):
        assert_checkpoints_close(actual, reference)


@parametrize_cases(lambda case: case.strategy.get("zero") == 3)
def test_zero3_rank_holds_only_its_shard_of_the_blocks(launch, name, run_launch):
    rank_count, _ = LAUNCHES[launch]
    for rank in range(rank_count):
        path = run_launch(launch) / name / f"memory-{rank}.json"
        before_updates, after_forward_passes = json.loads(path.read_text())
        assert len(before_updates) >= 4
        assert before_updates == pytest.approx([1 / rank_count] * len(before_updates), abs=0.01)
        if rank_count > 1:  # otherwise the gathered weights are the shard
            assert set(after_forward_passes) == {0}


@pytest.mark.slow
@pytest.mark.parametrize("model", [TINY_PRETRAINED, TINY_PRETRAINED_GAN], ids=["tavae", "gan"])
def test_interrupted_zero3_run_resumes_and_evaluates_like_single_process(
    model, requests_csv, decoder_settings, tavae, tmp_path
):
    settings = [f"data.path={requests_csv}", "data.max_length=8", *model, decoder_settings["llama"]]
    zero3 = "strategy=deepspeed", "strategy.zero=3", "ranks=2"
    command = [*TAVAE_COMMAND, "train", *settings, *zero3, "output=sharded"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(
            lambda: (
                process.poll() is not None or any(tmp_path.glob("sharded/*/checkpoints/step-*"))
            ),
            timeout=300,
        )
        process.send_signal(signal.SIGTERM)
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 128 + signal.SIGTERM, errors

    resumed = run_json([*command, "strategy.gradient_checkpointing=true"])
    assert resumed["resumed_from_step"] > 0
    assert_same_model(resumed, tavae("train", *settings, "output=single"))
