"""Device selection, and the CPU thread and memory settings of a process."""

import ctypes
import functools
import logging
import os
import platform

import torch

from tavae_dist.distributed.gpus import describe_gpu_failure, has_assigned_gpu, has_visible_gpu
from tavae_dist.errors import InputError

log = logging.getLogger(__name__)

# Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class UnusableGpuError(InputError):
    """The process has a GPU on which this torch build cannot run a kernel."""

    def __str__(self) -> str:
        return f"{self.args[0]} To run on the CPU, set device=cpu."


def select_device(requested: str, local_rank: int = 0, local_world_size: int = 1) -> torch.device:
    """Return this rank's device for `requested`, which is "cpu", "cuda" or "auto".

    "auto" selects the CPU only if the process has no GPU. An unusable GPU is an error.
    """
    if requested == "cpu":
        return torch.device("cpu")
    if not (torch.cuda.is_available() and (gpu_count := torch.cuda.device_count())):
        if has_assigned_gpu():
            raise UnusableGpuError(_describe_failure(_read_initialization_error()))
        if requested == "cuda":
            raise InputError("device=cuda, but torch finds no GPU.")
        if has_visible_gpu():  # a site may give jobs whole nodes without allocating their GPUs
            log.warning("Using the CPU: this SLURM job has no GPU allocated, and CUDA finds none.")
        return torch.device("cpu")
    if gpu_count == 1 and local_world_size == 1:  # a launcher may show each rank only its own GPU
        local_rank = 0
    if (required_count := max(local_world_size, local_rank + 1)) > gpu_count:
        raise InputError(
            f"Each rank needs a GPU, but this node has {gpu_count} for {required_count} ranks. "
            "Reduce ranks, or set device=cpu."
        )
    device = torch.device("cuda", local_rank)
    try:
        torch.cuda.set_device(local_rank)
        _launch_test_kernel(device)
    except RuntimeError as error:
        raise UnusableGpuError(_describe_failure(str(error), device)) from error
    return device


def select_inference_device(requested: str) -> torch.device:
    """Return the device for inference, without changing the caller's current GPU.

    With "auto", an unusable GPU logs a warning and selects the CPU.
    """
    index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    try:
        return select_device(requested, index)
    except UnusableGpuError as error:
        if requested != "auto":
            raise
        log.warning("Using the CPU. %s", error.args[0])
        return torch.device("cpu")


@functools.cache  # once per device: a synchronization can invalidate another thread's graph capture
def _launch_test_kernel(device: torch.device) -> None:
    """Raise if torch has no kernels for the GPU, which `torch.cuda.is_available` does not check."""
    torch.ones(1, device=device).item()


def _read_initialization_error() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises AssertionError
        return str(error)
    return "CUDA finds no device"


def _describe_failure(cuda_error: str, device: torch.device | None = None) -> str:
    capability = None
    if device is not None and torch.cuda.is_initialized():
        major, minor = torch.cuda.get_device_capability(device)
        capability = float(f"{major}.{minor}")
    return describe_gpu_failure(torch.__version__, torch.version.cuda, cuda_error, capability)


def configure_cpu_runtime(local_world_size: int = 1) -> None:
    """Divide the cores among the node's ranks, and configure the oneDNN cache and malloc."""
    if "OMP_NUM_THREADS" not in os.environ:
        core_count = torch.get_num_threads()
        allocated_count = min(core_count, int(os.environ.get("SLURM_CPUS_PER_TASK", core_count)))
        torch.set_num_threads(max(1, allocated_count // local_world_size))
    # Limit memory: oneDNN caches a kernel per input shape, and nearly every batch has a new shape.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "192")
    if platform.libc_ver()[0] == "glibc":
        # Retaining freed memory avoids page faults: 16% less CPU time per step at 28,000 words.
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)
