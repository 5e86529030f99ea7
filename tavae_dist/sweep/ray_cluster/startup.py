"""Startup of Ray, restricted to the job's nodes. Only this module uses Ray's private API."""

import ipaddress
import json
import logging
import os
import socket
from contextlib import chdir
from pathlib import Path

import ray
from ray._private import ray_constants, services

from tavae_dist.errors import TavaeError

_OBJECT_STORE_BYTES = 80 * 2**20  # close to Ray's minimum; the runs do not use the object store
# Without this, Ray would detect TPUs by querying a cloud metadata service.
_CUSTOM_RESOURCES = {"TPU": 0.0}


def start_head(
    slot_count: int, gpu_count: int, loopback_only: bool, temporary_directory: Path
) -> str:
    """Start Ray's head node, and return the address that worker nodes join.

    Ray counts each slot for a concurrent run as one CPU.
    """
    node_address = _restrict_networking(loopback_only)
    # Ray's workers import from the working directory first, so it must not contain a checkout.
    with chdir(temporary_directory):
        ray.init(
            address="local",
            num_cpus=slot_count,
            num_gpus=gpu_count,
            resources=dict(_CUSTOM_RESOURCES),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address=node_address,
            _temp_dir=str(temporary_directory),
        )
    return ray.get_runtime_context().gcs_address


def join_cluster(
    head_address: str, slot_count: int, gpu_count: int, temporary_directory: Path
) -> None:
    """Start a worker node, and block until one of its Ray processes exits."""
    # Ray's command-line interface is slow to import, and the head node does not need it.
    from ray.scripts.scripts import start

    options = {
        "address": head_address,
        "node-ip-address": _restrict_networking(loopback_only=False),
        "num-cpus": slot_count,
        "num-gpus": gpu_count,
        "resources": json.dumps(_CUSTOM_RESOURCES),
        "object-store-memory": _OBJECT_STORE_BYTES,
        "temp-dir": temporary_directory,
        # Port 0 selects any free port, so that several sweeps can share the node.
        "min-worker-port": 0,
        "max-worker-port": 0,
        "dashboard-agent-listen-port": 0,
    }
    start.main([*(f"--{key}={value}" for key, value in options.items()), "--block"])


def count_joined_nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())


def count_total_slots() -> int:
    return int(ray.cluster_resources()["CPU"])


def _restrict_networking(loopback_only: bool) -> str | None:
    """Patch Ray so that it contacts no host outside the job.

    Return this node's IP address, or None with `loopback_only`.
    """
    assert os.environ["RAY_AUTH_MODE"] == "token" and not ray_constants.ENABLE_RAY_CLUSTER
    # The API server queries cloud metadata services, even with the dashboard and statistics off.
    services.start_api_server = lambda *args, **kwargs: ("", None)
    if loopback_only:
        return None
    hostname = socket.gethostname()
    address = socket.gethostbyname(hostname)
    if ipaddress.ip_address(address).is_loopback:
        raise TavaeError(
            f"The hostname {hostname} resolves to the loopback address {address}, which other "
            "nodes cannot reach. Correct its entry in /etc/hosts or DNS, or use one node."
        )
    # Patching this process suffices, because it passes the address to its child processes.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda *args, **kwargs: address  # type: ignore[attr-defined]
    return address
