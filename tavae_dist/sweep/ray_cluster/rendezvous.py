"""The directory through which a sweep's nodes share Ray's address and authentication token."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tavae_dist.processes import detect_rank_info, get_slurm_step_id
from tavae_dist.storage.sweep_directory import SweepDirectory

# The start of the name of each rendezvous directory inside a sweep directory.
RENDEZVOUS_DIRECTORY_PREFIX = ".meeting-"


@dataclass(frozen=True)
class RendezvousDirectory:
    """The rendezvous directory of one start of a sweep. Only its owner can read it."""

    path: Path
    rank: int  # of this node; the head node has rank 0
    node_count: int

    @classmethod
    def from_sweep(cls, sweep: SweepDirectory, temporary_directory: Path) -> Self:
        """Locate it in `temporary_directory` for one node, and in `sweep` for several."""
        rank_info = detect_rank_info()
        if rank_info is None:
            return cls(temporary_directory / "meeting", rank=0, node_count=1)
        path = sweep.path / f"{RENDEZVOUS_DIRECTORY_PREFIX}{get_slurm_step_id()}"
        return cls(path, rank_info.rank, rank_info.world_size)

    @property
    def token_file(self) -> Path:
        return self.path / "token"

    @property
    def head_address_file(self) -> Path:
        return self.path / "head.json"

    @property
    def shutdown_file(self) -> Path:
        """An empty file that tells the worker nodes that the head node has exited."""
        return self.path / "over"

    def create_with_token(self) -> None:
        self.path.mkdir(0o700, exist_ok=True)
        self.token_file.touch(0o600)
        self.token_file.write_text(os.urandom(32).hex())

    def announce_shutdown(self) -> None:
        """Delete the contents, including the token, and create the shutdown file."""
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir(0o700, exist_ok=True)
        self.shutdown_file.touch()
