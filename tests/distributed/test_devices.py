"""Device selection, with a mock nvidia-smi and the errors that torch raises."""

import os
from unittest.mock import Mock

import pytest
import torch

import tavae_dist
from tavae_dist.distributed import devices, gpus
from tavae_dist.distributed.devices import UnusableGpuError, select_device
from tavae_dist.errors import InputError

OLD_DRIVER_ERROR = RuntimeError(
    "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU "
    "driver by downloading and installing a new version"
)
NO_CUDA_ERROR = AssertionError("Torch not compiled with CUDA enabled")
NO_KERNELS_ERROR = RuntimeError(
    "CUDA error: no kernel image is available for execution on the device\nSearch for the error."
)
BUSY_ERROR = RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
CPU = torch.device("cpu")


class MockMachine:
    """A machine that initially has no GPU, no driver and a CUDA 13 build of torch."""

    def __init__(self, directory, monkeypatch):
        self.directory = directory
        self.monkeypatch = monkeypatch
        for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PATH", str(directory))
        monkeypatch.setattr(gpus, "_DEVICE_DIRECTORY", directory)
        monkeypatch.setattr(gpus, "_DRIVER_VERSION_FILE", directory / "version")
        self.install_torch("cu132", "13.2")
        self.fail_initialization(RuntimeError("Found no NVIDIA driver on your system. Please"))

    def install_torch(self, tag, cuda_version):
        self.monkeypatch.setattr(torch, "__version__", f"2.16.0+{tag}")
        self.monkeypatch.setattr(torch.version, "cuda", cuda_version)

    def install_gpu(self, driver_version, capability):
        fields = {"name": "Test GPU", "driver_version": driver_version, "compute_cap": capability}
        cases = "".join(f'*={key}) echo "{value}";; ' for key, value in fields.items() if value)
        script = self.directory / "nvidia-smi"
        script.write_text(f"#!/bin/sh\ncase $1 in {cases}*) echo Invalid field; exit 2;; esac\n")
        script.chmod(0o755)

    def fail_initialization(self, error):
        self.mock_cuda(is_available=False, is_initialized=False)
        self.monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=error))

    def initialize_cuda(self, capability, kernel_error=None):
        self.mock_cuda(is_available=True, is_initialized=True, device_count=2, set_device=None)
        self.mock_cuda(get_device_capability=capability)
        self.monkeypatch.setattr(devices, "_launch_test_kernel", Mock(side_effect=kernel_error))

    def mock_cuda(self, **return_values):
        for name, value in return_values.items():
            self.monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return MockMachine(tmp_path, monkeypatch)


def get_error_message(requested="auto"):
    with pytest.raises(UnusableGpuError) as error_info:
        select_device(requested)
    assert select_device("cpu") == CPU
    message = str(error_info.value)
    assert "\n" not in message and message.endswith("set device=cpu.")
    return message


@pytest.mark.parametrize("requested", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("driver_version", "capability", "expected"),
    [
        ("535.104.05", "8.0", "torch==2.16.0+cu126 --index-url"),
        ("570.86.10", "12.0", "Install NVIDIA driver 580 or later for torch's cu130 build."),
        ("470.82.01", None, "525 or later for torch's cu126 build"),
        ("470.82.01", "3.7", "Neither the cu130 nor the cu126 build"),
    ],
)
def test_old_driver_reports_versions_and_fix(
    requested, driver_version, capability, expected, machine
):
    machine.install_gpu(driver_version, capability)
    machine.fail_initialization(OLD_DRIVER_ERROR)
    message = get_error_message(requested)
    assert message.startswith("torch 2.16.0+cu132 (CUDA 13.2) cannot use the GPU (Test GPU")
    assert f"NVIDIA driver {driver_version}" in message and "too old" in message
    assert expected in message


@pytest.mark.parametrize(
    ("build", "capability", "expected_tag"),
    [
        (("cu132", "13.2"), (7, 0), "cu126"),
        (("cu128", "12.8"), (7, 0), "cu126"),
        (("cu126", "12.6"), (12, 0), "cu130"),
    ],
)
def test_missing_kernels_report_a_supported_build(build, capability, expected_tag, machine):
    machine.install_torch(*build)
    machine.install_gpu("580.65.06", "8.6")  # the first GPU listed is not the selected one
    machine.initialize_cuda(capability, NO_KERNELS_ERROR)
    message = get_error_message()
    assert f"compute capability {capability[0]}.{capability[1]}" in message
    assert f"torch==2.16.0+{expected_tag} " in message


@pytest.mark.parametrize(("driver_version", "tag"), [("580.65.06", "cu130"), ("550.54", "cu126")])
def test_cpu_only_build_reports_a_cuda_build(driver_version, tag, machine):
    machine.install_torch("cpu", None)
    machine.install_gpu(driver_version, "9.0")
    machine.fail_initialization(NO_CUDA_ERROR)
    message = get_error_message()
    assert "built without CUDA" in message and f"torch==2.16.0+{tag} " in message


def test_busy_gpu_does_not_suggest_another_build(machine):
    machine.install_gpu("580.65.06", "9.0")
    machine.initialize_cuda((9, 0), BUSY_ERROR)
    message = get_error_message()
    assert "busy or unavailable" in message and "pip install" not in message


def test_driver_is_detected_without_nvidia_smi(machine):
    (machine.directory / "nvidia0").touch()
    (machine.directory / "version").write_text(
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19 01:15:15 UTC 2023\n"
        "GCC version:  gcc version 11.4.0\n"
    )
    machine.fail_initialization(OLD_DRIVER_ERROR)
    message = get_error_message()
    assert "(NVIDIA driver 535.104.05)" in message and "+cu126" in message


@pytest.mark.parametrize("variable", ["SLURM_JOB_GPUS", "SLURM_STEP_GPUS"])
def test_slurm_allocation_without_a_driver_fails(variable, machine, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv(variable, "0")
    assert "no NVIDIA driver found" in get_error_message()


@pytest.mark.parametrize(
    ("has_gpu", "environment", "warning_count"),
    [
        (False, {}, 0),
        (False, {"CUDA_VISIBLE_DEVICES": "0"}, 0),
        (False, {"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "0"}, 0),
        (True, {"CUDA_VISIBLE_DEVICES": ""}, 0),
        (True, {"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0", "CUDA_VISIBLE_DEVICES": "-1"}, 0),
        (True, {"SLURM_JOB_ID": "1"}, 1),
    ],
)
def test_auto_selects_the_cpu_without_an_assigned_gpu(
    has_gpu, environment, warning_count, machine, monkeypatch, caplog
):
    if has_gpu:
        machine.install_gpu("535.104.05", "8.0")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert select_device("auto") == CPU
    assert len(caplog.records) == warning_count
    with pytest.raises(InputError, match="torch finds no GPU"):
        select_device("cuda")


def test_usable_gpu_is_selected_by_local_rank(machine):
    machine.initialize_cuda((9, 0))
    assert select_device("auto", 1, 2) == torch.device("cuda", 1)
    with pytest.raises(InputError, match="Each rank needs a GPU"):
        select_device("auto", 0, 3)


def test_training_fails_and_inference_warns(trained_run, tiny_settings, tavae, machine, caplog):
    machine.install_gpu("535.104.05", "8.0")
    machine.fail_initialization(OLD_DRIVER_ERROR)
    assert "+cu126" in tavae.run_expecting_error("train", *tiny_settings, "device=auto")
    assert len(tavae_dist.load(trained_run["run_dir"]).generate(2)) == 2
    assert "Using the CPU. torch 2.16.0+cu132" in caplog.text
    with pytest.raises(UnusableGpuError):
        tavae_dist.load(trained_run["run_dir"], device="cuda")


def test_build_table_agrees_with_torch():
    if not hasattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC"):
        pytest.skip("this torch release does not list its builds")
    for build in gpus.CUDA_BUILDS:
        architectures = torch.cuda.PYTORCH_RELEASES_CODE_CC[f"{build.cuda_major}.{build.tag[-1]}"]
        if isinstance(architectures, dict):
            architectures = architectures["x86_64"]
        assert build.min_capability == min(architectures) / 10
        assert int(build.max_capability) == max(architectures) // 10


@pytest.mark.gpu
def test_real_gpu_is_detected_and_selected():
    assert gpus.has_visible_gpu()
    assert select_device("auto").type == "cuda"
    message = gpus.describe_gpu_failure(torch.__version__, torch.version.cuda, "Test error", None)
    assert "compute capability" in message and "The driver supports this torch build" in message
