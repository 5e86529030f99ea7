"""GPU detection without torch or CUDA, and the choice of a torch build that supports the GPU."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

_DEVICE_DIRECTORY = Path("/dev")
_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")
_SLURM_GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")  # GPU indices, so "0" is one GPU
_QUERY_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class CudaBuild:
    """A CUDA build of torch, with the drivers and compute capabilities that it supports."""

    tag: str
    cuda_major: int
    min_driver: int
    min_capability: float
    max_capability: float


# Newest first. Driver versions are from NVIDIA's "Minor Version Compatibility" table, and compute
# capabilities from torch.cuda.PYTORCH_RELEASES_CODE_CC.
CUDA_BUILDS = (CudaBuild("cu130", 13, 580, 7.5, 12.9), CudaBuild("cu126", 12, 525, 5.0, 9.9))


def has_assigned_gpu() -> bool:
    """Return whether this process's SLURM job has a GPU or, outside SLURM, its machine has one."""
    if _are_gpus_hidden():
        return False
    if "SLURM_JOB_ID" in os.environ:  # the node's other GPUs belong to other jobs
        return any(os.environ.get(name) for name in _SLURM_GPU_VARIABLES)
    return has_visible_gpu()


def has_visible_gpu() -> bool:
    """Return whether the NVIDIA driver exposes a GPU. Under WSL there is no /dev/nvidia0."""
    if _are_gpus_hidden():
        return False
    return any(_DEVICE_DIRECTORY.glob("nvidia[0-9]*")) or _query_gpu("name") is not None


def describe_gpu_failure(
    torch_version: str, cuda_version: str | None, cuda_error: str, capability: float | None
) -> str:
    """Return one line that names the driver, the torch build and the fix, for a job log.

    `cuda_version` is None for a build without CUDA. `capability` is None if CUDA cannot report it.
    """
    driver_version = _read_driver_version()
    capability = capability or _query_capability()
    build = f"CUDA {cuda_version}" if cuda_version else "built without CUDA"
    hardware = [
        _query_gpu("name"),
        f"compute capability {capability}" if capability else None,
        f"NVIDIA driver {driver_version}" if driver_version else "no NVIDIA driver found",
    ]
    summary = re.split(r"\.\s|\n", cuda_error.strip(), maxsplit=1)[0].rstrip(".")
    fix = _recommend_fix(torch_version, cuda_version, cuda_error, driver_version, capability)
    return (
        f"torch {torch_version} ({build}) cannot use the GPU "
        f"({', '.join(filter(None, hardware))}): {summary}. {fix}"
    )


def _recommend_fix(
    torch_version: str,
    cuda_version: str | None,
    cuda_error: str,
    driver_version: str | None,
    capability: float | None,
) -> str:
    release, _, installed_tag = torch_version.partition("+")
    builds = [
        build
        for build in CUDA_BUILDS
        if capability is None or build.min_capability <= capability <= build.max_capability
    ]
    if lacks_kernels := "no kernel image" in cuda_error:
        builds = [build for build in builds if build.tag != installed_tag]
    if not builds:
        tags = " nor the ".join(build.tag for build in CUDA_BUILDS)
        return f"Neither the {tags} build supports this GPU."

    driver_major = int(driver_version.partition(".")[0]) if driver_version else 0
    supported_builds = [build for build in builds if build.min_driver <= driver_major]
    if not supported_builds:
        options = ", or ".join(
            f"{build.min_driver} or later for torch's {build.tag} build" for build in builds
        )
        return f"Install NVIDIA driver {options}."
    cuda_major = int(cuda_version.partition(".")[0]) if cuda_version else None
    if not lacks_kernels and any(build.cuda_major == cuda_major for build in supported_builds):
        return "The driver supports this torch build. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    tag = supported_builds[0].tag
    return (
        f"Install the {tag} build, with pip or uv pip: "
        f"`pip install torch=={release}+{tag} --index-url https://download.pytorch.org/whl/{tag}`."
    )


def _are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def _read_driver_version() -> str | None:
    """Return the version from nvidia-smi or, if that is missing or fails, the kernel module."""
    text = _query_gpu("driver_version")
    if text is None and _DRIVER_VERSION_FILE.exists():
        text = _DRIVER_VERSION_FILE.read_text(errors="replace")
    match = re.search(r"\b\d{3,}\.\d+(\.\d+)?", text or "")
    return match[0] if match else None


def _query_capability() -> float | None:
    """Return the compute capability, or None with an old nvidia-smi that lacks the field."""
    match = re.fullmatch(r"\d+\.\d", _query_gpu("compute_cap") or "")
    return float(match[0]) if match else None


def _query_gpu(field: str) -> str | None:
    """Return `field` of the first GPU that nvidia-smi lists, or None if the query fails."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=_QUERY_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return process.stdout.partition("\n")[0].strip() or None


def list_available_gpus() -> list[str]:
    """Return the CUDA_VISIBLE_DEVICES entries of the GPUs that this process may use."""
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [] if _are_gpus_hidden() else visible_devices.split(",")
    if "SLURM_JOB_ID" in os.environ:  # the job requested none; the node's GPUs belong to others
        return []
    return [str(index) for index, _ in enumerate(_DEVICE_DIRECTORY.glob("nvidia[0-9]*"))]
