"""A full disk and a failed allocation give a message that says what to do."""

import resource
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import TAVAE_COMMAND, assert_same_model

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.errors import AllocationError, translate_allocation_failures
from tavae_dist.integrity import write_npy
from tavae_dist.nn import memory
from tavae_dist.runner.define import define_run
from tavae_dist.runner.interleaved import train_interleaved
from tavae_dist.training.logger import MetricsLogger


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def raise_gpu_out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0 has ...")


def test_failed_array_write_names_file_and_keeps_previous_content(tmp_path):
    path = tmp_path / "tokens.npy"
    write_npy(path, np.arange(3))
    with pytest.raises(OSError, match=f"File too large: '{path}'"), limit_file_size(1000):
        write_npy(path, np.arange(10_000))
    assert np.load(path).tolist() == [0, 1, 2]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("hyperparameters", "name"), [({}, "metrics.jsonl"), ({"a": "x" * 2000}, "tfevents")]
)
def test_failed_log_write_names_file(hyperparameters, name, tmp_path):
    logger = MetricsLogger(tmp_path / "metrics.jsonl", tmp_path / "events", 0, hyperparameters)
    lines = [] if hyperparameters else ["x" * 2000]
    with limit_file_size(1000):
        with pytest.raises(OSError, match=name):
            logger.write_event(1, {"loss": 1.0}, {"samples": lines})
        with pytest.raises(OSError, match=name):
            logger.close()


def test_failed_export_can_be_repeated(tavae, trained_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "tavae_dist.models.stored.write_json", lambda *_: Path("/dev/full").write_text("x")
        )
        message = tavae.run_expecting_error("export", trained_run["run_dir"], "model")
    assert "No space left on device. Free some space" in message
    assert tavae("export", trained_run["run_dir"], "model")["folder"] == str(tmp_path / "model")


# Trains on a tmpfs of $1 KiB, and resumes after enlarging it. The arguments are `tavae train`.
FULL_DISK_SCRIPT = """
size=$1; shift
mount -t tmpfs -o size=${size}k tmpfs disk
"$@" output=disk 2> error.txt && exit 1
cp -r disk failed
mount -o remount,size=20m disk
"$@" output=disk
cp -r disk resumed
"""


@pytest.mark.slow
@pytest.mark.parametrize("size", [16, 200, 600])
def test_run_resumes_after_full_disk(size, tavae, tiny_settings, trained_run, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("A private tmpfs needs a mount namespace.")
    (tmp_path / "disk").mkdir()
    command = [*unshare, "sh", "-ec", FULL_DISK_SCRIPT, "sh", str(size), *TAVAE_COMMAND]
    subprocess.run([*command, "train", *tiny_settings], check=True, timeout=300)
    message = (tmp_path / "error.txt").read_text()
    assert f"Cannot write {tmp_path / 'disk'}/" in message
    assert "Traceback" not in message
    assert all(run["error"] in message for run in tavae("status", "output=failed")["runs"])
    assert_same_model(tavae("train", *tiny_settings, "output=resumed"), trained_run, exact=True)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: torch.empty(2**40, 2**40),
        lambda: torch.empty(10**20),
        lambda: np.empty(2**60, np.uint8),
        lambda: np.empty((2**40, 2**40)),
        lambda: np.empty(10**20),
        raise_gpu_out_of_memory,
    ],
)
def test_allocation_failures_are_translated(allocate):
    with (
        pytest.raises(AllocationError, match=r"^Out of memory \(.+\)\. Lower it\.$"),
        translate_allocation_failures("Lower it."),
    ):
        allocate()


def test_other_runtime_errors_are_not_translated():
    with pytest.raises(RuntimeError, match="size"), translate_allocation_failures("Lower it."):
        torch.ones(2) @ torch.ones(3)


def test_model_beyond_available_memory_is_rejected(tavae, tiny_settings, monkeypatch):
    monkeypatch.setattr(memory, "measure_available_memory", lambda: 2**26)
    message = tavae.run_expecting_error("train", *tiny_settings, "model.hidden_size=2000")
    assert "0.1 GiB are available). Lower one of model.hidden_size=2000," in message
    (run,) = tavae("status")["runs"]
    assert run["status"] == "failed"
    assert run["error"] in message


def test_run_without_memory_leaves_shared_process(tiny_settings, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(memory, "measure_available_memory", lambda: 0)
    run = define_run(parse_overrides([*tiny_settings, f"output={tmp_path}"]))
    run.save()
    statuses = []
    train_interleaved([run], lambda index, status: statuses.append(status))
    assert statuses == ["queued"]
    assert "are available). The run continues in its own process." in caplog.text
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_available_memory_is_within_cgroup_limit(membership, limit_file, tmp_path, monkeypatch):
    (tmp_path / "membership").write_text(f"5:cpu:/other\n{membership}\n")
    path = tmp_path / limit_file
    (path.parent / "step").mkdir(parents=True)
    (path.parent / "step" / path.name).write_text("max\n")
    path.write_text("4096\n")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=1))
    assert memory.measure_available_memory() == 4097


@pytest.mark.parametrize(
    ("command", "function", "advice"),
    [
        ("evaluate", "models.tavae.task.TavaeTask.evaluate", "Lower eval.samples=2"),
        ("generate", "models.tavae.model.Tavae.to", "Load the model on another device"),
        ("generate", "models.tavae.model.Tavae.generate_tokens", "--device cpu"),
    ],
)
def test_gpu_out_of_memory_gives_advice(
    command, function, advice, tavae, trained_run, tmp_path, monkeypatch
):
    shutil.copytree(Path(trained_run["run_dir"]).parent, tmp_path / "runs")
    monkeypatch.setattr(f"tavae_dist.{function}", raise_gpu_out_of_memory)
    message = tavae.run_expecting_error(command, trained_run["id"])
    assert "Out of memory (CUDA out of memory. Tried to allocate 20.00 GiB). " in message
    assert advice in message


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "deepspeed"])
def test_allocation_failure_on_ranks_gives_one_message(strategy, tavae, tiny_settings):
    settings = ["model.hidden_size=1000000", "ranks=2", f"strategy={strategy}"]
    process = subprocess.run(
        [*TAVAE_COMMAND, "train", *tiny_settings, *settings],
        capture_output=True,
        text=True,
        timeout=300,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33)),
    )
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    assert process.stderr.count("Lower one of model.hidden_size=1000000") == 1
    assert tavae("status")["runs"][0]["error"].startswith("Out of memory")
