"""Division of the cores and GPUs that a job has on one node among concurrent runs."""

import os
from dataclasses import dataclass
from typing import Self

from tavae_dist.distributed.gpus import list_available_gpus
from tavae_dist.errors import InputError
from tavae_dist.processes import count_available_cores
from tavae_dist.storage.records import SweepRecord


def count_runs_per_gpu(gpu_fraction: float) -> int:
    return int(1 / gpu_fraction + 1e-9)  # in floating point, 1 / (1 / n) can be just below n


@dataclass(frozen=True)
class NodeResources:
    slot_count: int  # the number of concurrent runs
    threads_per_rank: int
    gpu_ids: list[str]  # as in CUDA_VISIBLE_DEVICES
    gpus_per_run: float

    @classmethod
    def detect(cls, record: SweepRecord) -> Self:
        """Return this node's resources for the sweep. Raise if its GPUs cannot hold one run."""
        world_size = record["ranks"]
        gpu_fraction = record["tune"]["gpus"]
        core_count = count_available_cores()
        gpu_ids = [] if record["device"] == "cpu" else list_available_gpus()
        requested_thread_count = int(os.environ.get("OMP_NUM_THREADS", 0))
        cores_per_run = world_size * (requested_thread_count or 1)
        slot_count = record["tune"]["parallel"] or max(1, core_count // cores_per_run)
        if gpu_ids or record["device"] == "cuda":
            # Round down for each GPU: a run cannot combine the unused fractions of two GPUs.
            gpu_slot_count = len(gpu_ids) * count_runs_per_gpu(gpu_fraction) // world_size
            if gpu_slot_count == 0:
                raise InputError(
                    f"A trial with ranks={world_size} needs {world_size} GPUs on one node, but "
                    f"this node has {len(gpu_ids)}. Lower ranks, or set device=cpu."
                )
            slot_count = min(slot_count, gpu_slot_count)
        thread_count = requested_thread_count or max(1, core_count // (world_size * slot_count))
        gpus_per_run = world_size * gpu_fraction if gpu_ids else 0
        return cls(slot_count, thread_count, gpu_ids, gpus_per_run)

    def build_environment(self) -> dict[str, str]:
        return {
            "OMP_NUM_THREADS": str(self.threads_per_rank),
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpu_ids),
        }
