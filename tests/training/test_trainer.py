"""The `Trainer`'s phases, checkpoints and failure handling, on a toy GAN."""

import json
import math
import signal
import subprocess

import pytest
import torch
import toy_gan
from support import TORCHRUN_COMMAND, load_last_checkpoint, load_tensorboard_events

from tavae_dist.errors import DivergedError, InputError, StoppedError
from tavae_dist.training.checkpoints import Checkpoint


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory):
    """The outputs of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("toy")
    toy_gan.train_gan(directory)
    return directory


def read_scalars(directory, tag):
    """Return the (step, value) pairs that were logged for `tag`."""
    events = map(json.loads, (directory / "log.jsonl").read_text().splitlines())
    return [(event["step"], event["scalars"][tag]) for event in events if tag in event["scalars"]]


def read_checkpoint_bytes(directory):
    return {path: path.read_bytes() for path in directory.glob("checkpoints/*")}


def assert_outputs_equal(directory, reference_directory):
    torch.testing.assert_close(
        load_last_checkpoint(directory), load_last_checkpoint(reference_directory), rtol=0, atol=0
    )
    expected_best_weights = (reference_directory / "best.safetensors").read_bytes()
    assert (directory / "best.safetensors").read_bytes() == expected_best_weights
    for tag in ("a/loss", "b/loss", "c/critic/loss", "valid/distance"):
        expected = read_scalars(reference_directory, tag)
        assert read_scalars(directory, tag) == expected
        steps = [event.step for event in load_tensorboard_events(directory).Scalars(tag)]
        assert steps == [step for step, _ in expected]


def train_until_crash(directory, crash_step):
    def crash_at_step(trainer):
        if trainer.global_step == crash_step:
            raise ZeroDivisionError
        return 1.0

    with pytest.raises(ZeroDivisionError):
        toy_gan.train_gan(directory, get_loss_scale=crash_at_step)


def test_trainer_matches_plain_pytorch_loop(reference_directory):
    model, groups = toy_gan.build_model_and_groups()
    for _, step_count, group_names in toy_gan.PHASES:
        for step in range(step_count):
            for group_name in group_names:
                group = groups[group_name]
                model.zero_grad()
                toy_gan.compute_loss(model, group_name, step).backward()
                torch.nn.utils.clip_grad_norm_(group.module.parameters(), toy_gan.CLIP_NORM)
                group.optimizer.param_groups[0]["lr"] = toy_gan.compute_learning_rate(step)
                group.optimizer.step()
    checkpoint = load_last_checkpoint(reference_directory)
    expected = dict(model.state_dict())
    torch.testing.assert_close({name: checkpoint[f"model/{name}"] for name in expected}, expected)


def test_torchrun_matches_single_process(reference_directory, tmp_path):
    subprocess.run([*TORCHRUN_COMMAND, toy_gan.__file__, tmp_path], check=True, timeout=200)
    torch.testing.assert_close(
        load_last_checkpoint(tmp_path), load_last_checkpoint(reference_directory)
    )


def test_best_weights_have_lowest_validation_score(reference_directory):
    scores = dict(read_scalars(reference_directory, "valid/distance"))
    best_step = min(scores, key=scores.get)
    assert best_step < toy_gan.STEP_COUNT
    assert toy_gan.build_trainer(reference_directory).restore_best_weights() == best_step


@pytest.mark.parametrize("signal_step", range(toy_gan.STEP_COUNT))
def test_signal_saves_checkpoint_and_resume_is_exact(signal_step, reference_directory, tmp_path):
    def set_stop_flag(trainer):
        if trainer.global_step == signal_step:
            trainer.stop_flag.signal_number = signal.SIGTERM
        return 1.0

    with pytest.raises(StoppedError, match=f"SIGTERM and saved at step {signal_step + 1}"):
        toy_gan.train_gan(tmp_path, get_loss_scale=set_stop_flag)
    assert toy_gan.train_gan(tmp_path).initial_step == signal_step + 1
    assert_outputs_equal(tmp_path, reference_directory)


@pytest.mark.parametrize("crash_step", range(toy_gan.STEP_COUNT))
def test_resume_after_crash_is_exact(crash_step, reference_directory, tmp_path):
    train_until_crash(tmp_path, crash_step)
    with (tmp_path / "log.jsonl").open("a") as metrics_file:
        metrics_file.write('{"step": 1, "truncated')
    toy_gan.train_gan(tmp_path)
    assert_outputs_equal(tmp_path, reference_directory)


def test_corrupt_checkpoint_falls_back_to_previous(reference_directory, tmp_path):
    train_until_crash(tmp_path, 11)
    previous_path, latest_path = sorted(tmp_path.glob("checkpoints/*"))
    latest_path.write_bytes(latest_path.read_bytes()[:-9])
    expected_step = Checkpoint.load(previous_path).metadata["step"]
    assert toy_gan.train_gan(tmp_path).initial_step == expected_step
    assert_outputs_equal(tmp_path, reference_directory)


def test_failed_write_preserves_existing_checkpoints(tmp_path, monkeypatch):
    train_until_crash(tmp_path, 5)
    expected = read_checkpoint_bytes(tmp_path)
    trainer = toy_gan.build_trainer(tmp_path)

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        trainer.checkpoints.save(5)
    assert read_checkpoint_bytes(tmp_path) == expected


@pytest.mark.parametrize("loss_scale", [math.nan, math.inf])
def test_non_finite_loss_raises_before_checkpoint_is_saved(loss_scale, tmp_path):
    def get_loss_scale(trainer):
        return loss_scale if trainer.global_step == 5 else 1.0

    message = r"non-finite loss.* at step 6\. The last checkpoint is from step 4\."
    with pytest.raises(DivergedError, match=message):
        toy_gan.train_gan(tmp_path, get_loss_scale=get_loss_scale)
    assert toy_gan.build_trainer(tmp_path).initial_step == 4
    assert all(tensor.isfinite().all() for tensor in load_last_checkpoint(tmp_path).values())


def test_newer_checkpoint_format_is_rejected_and_not_renamed(tmp_path):
    path = tmp_path / "checkpoints" / "step-000000001.safetensors"
    Checkpoint({}, {"format": 2}).save(path)
    with pytest.raises(InputError, match="format version 2"):
        toy_gan.build_trainer(tmp_path)
    assert path.exists()
