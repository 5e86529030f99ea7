"""The rendezvous and process group of a run's ranks, for each launcher."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tavae_dist.distributed.context import DistributedContext
from tavae_dist.errors import RankLostError, TavaeError
from tavae_dist.files import read_json, write_json
from tavae_dist.processes import RankInfo, get_slurm_step_id

RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
_POLL_INTERVAL_SECONDS = 0.05


@contextmanager
def open_process_group(
    rank_info: RankInfo, device: torch.device, rendezvous_directory: Path
) -> Iterator[DistributedContext]:
    """Initialize the default process group, and destroy it on exit.

    All ranks must have access to `rendezvous_directory`, unless torchrun started them.
    """
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if rank_info.launcher == "torchrun":
        dist.init_process_group(backend)
    else:
        if rank_info.launcher == "srun":
            store = _create_slurm_store(rank_info, rendezvous_directory)
        else:
            store = _create_local_store(rendezvous_directory)
        dist.init_process_group(
            backend, store=store, rank=rank_info.rank, world_size=rank_info.world_size
        )
    try:
        yield DistributedContext(device, rank_info.rank, rank_info.world_size)
    except RuntimeError as error:
        # gloo raises a plain RuntimeError, so its errors are recognized by their message.
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            raise RankLostError(
                f"Rank {rank_info.rank} lost its connection to another rank: {error}"
            ) from None
        raise
    finally:
        dist.destroy_process_group()


def _create_local_store(rendezvous_directory: Path) -> dist.Store:
    # All ranks are on this machine, so they listen on the loopback interface only.
    loopback_interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, loopback_interface)
    store = dist.FileStore(str(rendezvous_directory / "store"))
    store.set_timeout(RENDEZVOUS_TIMEOUT)
    return store


def _create_slurm_store(rank_info: RankInfo, rendezvous_directory: Path) -> dist.Store:
    """Return a TCP store that rank 0 hosts.

    A fixed port could be in use, so rank 0 binds a free port and writes its address to a file.
    """
    address_file = rendezvous_directory / f".rendezvous-{get_slurm_step_id()}"
    deadline = time.monotonic() + RENDEZVOUS_TIMEOUT.total_seconds()

    def sleep_or_time_out(awaited_ranks: str) -> None:
        if time.monotonic() > deadline:
            raise TavaeError(
                f"Timed out waiting for {awaited_ranks}. "
                f"Check that every node can access {rendezvous_directory}."
            )
        time.sleep(_POLL_INTERVAL_SECONDS)

    if rank_info.rank != 0:
        while not address_file.exists():
            sleep_or_time_out("rank 0")
        host, port = read_json(address_file)
        store = dist.TCPStore(host, port, timeout=RENDEZVOUS_TIMEOUT)
        store.add("connected_count", 1)
        return store
    host = socket.gethostname()
    store = dist.TCPStore(
        host, 0, is_master=True, timeout=RENDEZVOUS_TIMEOUT, wait_for_workers=False
    )
    write_json(address_file, [host, store.port])
    try:
        while store.add("connected_count", 0) < rank_info.world_size - 1:  # adding 0 reads it
            sleep_or_time_out("the other ranks")
    finally:
        address_file.unlink()
    return store
