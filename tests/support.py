"""Helpers shared by the tests."""

import csv
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tavae_dist.config.schema import ReaderConfig
from tavae_dist.data.prepare.locate import SHIPPED_DIRECTORY
from tavae_dist.data.readers.documents import read_documents
from tavae_dist.data.readers.summary import create_summary
from tavae_dist.training.strategies import copy_batch_to_device

ROOT = Path(__file__).parents[1]
TAVAE_COMMAND = [sys.executable, "-m", "tavae_dist"]
TORCHRUN_COMMAND = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
TORCHRUN_COMMAND += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
# Config overrides for runs that train in seconds: TA-VAE, its default recipe, and CTERM-GAN.
TINY = [
    "recipe=quick",
    "device=cpu",
    "model.embedding_size=12",
    "model.hidden_size=12",
    "model.topic_hidden_size=8",
    "model.latent_size=4",
    "model.topics=4",
    "train.batch_size=11",  # not divisible by 2 or 3 ranks
    "train.max_steps=12",
    "train.validate_every=6",
    "train.checkpoint_every=4",
    "train.log_every=2",
    "eval.samples=2",
    "eval.sentences=30",
]
TINY_TUNED = [*TINY, "recipe=tuned", "model.encoder_size=6", "model.free_nats=0.05"]
TINY_GAN = [
    "model=ctermgan",
    "recipe=quick",
    "device=cpu",
    "model.embedding_size=8",
    "model.head_size=8",
    "model.discriminator_size=4",
    "model.dropout=0.1",
    "model.likelihood_weight=0.5",
    "train.batch_size=11",
    "train.max_steps=6",
    "train.validate_every=3",
    "train.validation_samples=30",
    "train.checkpoint_every=4",
    "train.log_every=2",
    "eval.sentences=30",
]
# With `model.pretrained` set to a directory from `write_tiny_language_model`.
TINY_PRETRAINED = [
    *TINY,
    "recipe=pretrained",
    "model.encoder_size=6",
    "model.guide=clusters",
    "model.lora_rank=2",
    "model.softmax_words=200",
]
TINY_PRETRAINED_GAN = [*TINY_GAN, "recipe=pretrained", "model.lora_rank=2"]
SMALL_OBJECTIVE = "objective.sentences=40"
LONG_TRAINING = ["train.max_steps=300", "train.validate_every=50", "train.checkpoint_every=20"]
UNBOUNDED_TRAINING = [
    *LONG_TRAINING,
    "train.epochs=9999",
    "train.max_steps=null",
    "train.validate_every=9999",
]
ABLATIONS = "only=full,no_discriminator,no_info,flow_0"


def read_clinc_rows(every):
    """Return (text, domain) of CLINC150's training rows, with a stride of `every`."""
    with (SHIPPED_DIRECTORY / "clinc150" / "train.csv").open(encoding="utf-8", newline="") as file:
        return [(row["text"], row["domain"]) for row in csv.DictReader(file)][::every]


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def read_examples(path, config=None):
    """Return the (text, label) of each document, as `data.path` reads it."""
    documents = read_documents(path, config or ReaderConfig(), create_summary())
    return [(" ".join(texts), label) for texts, label, _ in documents]


def run_json(command, **subprocess_options):
    """Run `command` with `--json` in a subprocess, assert success and return the parsed output."""
    process = subprocess.run(
        [*command, "--json"], capture_output=True, text=True, timeout=300, **subprocess_options
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def wait_until(condition, timeout=120, poll_interval=0.05):
    """Poll `condition()` until it is truthy, and return its value. Times are in seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(poll_interval)
    return value


def list_checkpoint_steps(run_directory):
    paths = Path(run_directory).glob("checkpoints/*.safetensors")
    return sorted(int(path.stem.removeprefix("step-")) for path in paths)


def find_run_processes(run_directory):
    """Return the ids of the processes that `tavae submit` started for `run_directory`."""
    process_ids = []
    for process_directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            command_line = (process_directory / "cmdline").read_bytes().decode(errors="replace")
            arguments = command_line.split("\0")[:-1]  # each argument ends with a NUL
            if arguments[-2:] == ["--unless-cancelled", str(run_directory)]:
                process_ids.append(int(process_directory.name))
    return process_ids


def load_last_checkpoint(run_directory):
    return load_file(max(Path(run_directory).glob("checkpoints/*.safetensors")))


def assert_same_model(actual, expected, exact=False):
    """Assert that two `tavae train` results have equal weights, optimizer state and metrics."""
    actual_tensors = load_last_checkpoint(actual["run_dir"])
    expected_tensors = load_last_checkpoint(expected["run_dir"])
    assert actual_tensors.keys() == expected_tensors.keys()
    for name, tensor in actual_tensors.items():
        error = (tensor.double() - expected_tensors[name].double()).norm()
        assert error <= (0 if exact else 1e-3 * tensor.double().norm()), name
    assert actual["metrics"].keys() == expected["metrics"].keys()
    for name, value in actual["metrics"].items():
        if exact:
            assert value == expected["metrics"][name], name
        # Training the probe classifier amplifies rounding errors without bound, so its accuracy is
        # comparable only between identical weights.
        elif not name.startswith("latent_accuracy"):
            assert value == pytest.approx(expected["metrics"][name], rel=1e-4, abs=1e-6), name


def compute_losses(update, step, micro_batch_index=0):
    """Load one micro-batch of `step` on the CPU, and return the loss terms of `update`."""
    host_batch = update.load_batch(step, micro_batch_index)
    batch = copy_batch_to_device(host_batch, micro_batch_index, torch.device("cpu"))
    return update.compute_losses(batch)


def compute_flat_gradient(loss, module):
    """Return the gradient of `loss` for all parameters of `module`, as (parameter_count,)."""
    parameters = list(module.parameters())
    gradients = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def load_tensorboard_events(run_directory):
    # Purging would hide duplicate events that a reader without that feature shows.
    directory = Path(run_directory) / "tensorboard"
    return EventAccumulator(str(directory), purge_orphaned_data=False).Reload()
