"""The software and hardware environment of a run, recorded each time that it starts."""

import os
import platform
import sys
from datetime import UTC, datetime

import torch

import tavae_dist
from tavae_dist.config.schema import StrategyConfig
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.files import compute_source_hash
from tavae_dist.storage.records import ProvenanceRecord


def collect_provenance(
    dist_context: DistributedContext, strategy_config: StrategyConfig, initial_step: int
) -> ProvenanceRecord:
    on_gpu = dist_context.device.type == "cuda"
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "from_step": initial_step,
        "command": sys.argv,
        "version": tavae_dist.__version__,
        "source_hash": compute_source_hash(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "host": platform.node(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "device": torch.cuda.get_device_name(dist_context.device) if on_gpu else "cpu",
        "threads": torch.get_num_threads(),
        "strategy": strategy_config.name,
        "zero": strategy_config.zero if strategy_config.name == "deepspeed" else None,
        "ranks": dist_context.world_size,
    }
