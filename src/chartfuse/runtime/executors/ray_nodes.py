"""Workers on a running Ray cluster: one for each GPU, or without GPUs one for each node."""

import logging
import os
import socket
from contextlib import suppress
from functools import partial
from typing import Any

from chartfuse.runtime.errors import InputError
from chartfuse.runtime.executors.tasks import WorkerLauncher, WorkerLostError, WorkerResponse
from chartfuse.runtime.executors.worker import Worker, read_cpu_seconds
from chartfuse.runtime.extras import require_extra

_CONNECT_TIMEOUT = 10
_PROBE_TIMEOUT = 60
_canonical_addresses: dict[str, str] = {}
"""The form in which Ray reports each address that this process has connected to."""


def list_launchers(address: str) -> dict[str, WorkerLauncher]:
    """Return a launcher for each worker that the cluster at `address` can run, by worker name.

    Workers use GPUs if and only if the driver has one, since their results must equal its own.
    """
    ray = _connect_to_cluster(address)
    import torch

    uses_gpus = torch.cuda.is_available()
    launchers: dict[str, WorkerLauncher] = {}
    for node in ray.nodes():
        cpu_count, gpu_count = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        name = f"{node['NodeManagerAddress']} (node {node['NodeID'][:6]})"
        launch = partial(RayConnection, ray, node["NodeID"])
        if node["Alive"] and uses_gpus:
            launchers |= {
                f"GPU {gpu} of {name}": partial(launch, cpu_count // gpu_count, 1)
                for gpu in range(gpu_count)
            }
        elif node["Alive"] and cpu_count and not gpu_count:
            launchers[name] = partial(launch, cpu_count, 0)
    if not launchers:
        raise InputError(
            f"run.ray: the cluster has no node {'with' if uses_gpus else 'with CPUs and without'} "
            "GPUs. Run the command on a machine like the workers'."
        )
    return launchers


def _connect_to_cluster(address: str) -> Any:
    """Return the `ray` module, connected to the cluster at `address`."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise a call into Ray after its shutdown starts a new cluster.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    with require_extra("ray"):
        import ray

    host, _, port = address.rpartition(":")
    if not ray.is_initialized():
        try:
            # Ray itself would retry for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT).close()
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(
                f"run.ray: the Ray cluster at {address} cannot be joined. It must be running, with "
                f"this machine as one of its nodes. {error}"
            ) from None
        _canonical_addresses[address] = ray.get_runtime_context().gcs_address
    if ray.get_runtime_context().gcs_address != _canonical_addresses.get(address, address):
        raise InputError(
            f"run.ray: this process has joined another Ray cluster than {address}. "
            "Call ray.shutdown() first."
        )
    return ray


class RayConnection:
    """A `WorkerConnection` to an actor on node `node_id` of the cluster that `ray` has joined.

    The actor reserves `cpu_count` CPUs and `gpu_count` GPUs.
    """

    def __init__(self, ray: Any, node_id: str, cpu_count: int, gpu_count: int) -> None:
        self._module = ray
        affinity = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        remote = partial(self._ray.remote, scheduling_strategy=affinity(node_id, False))
        self._actor = remote(num_cpus=cpu_count, num_gpus=gpu_count)(Worker).remote()
        self._probe = remote(num_cpus=0)(read_cpu_seconds)

    @property
    def _ray(self) -> Any:
        """A proxy's thread can outlive `ray.shutdown()`, and must not join the cluster again."""
        if not self._module.is_initialized():
            raise WorkerLostError
        return self._module

    def call_method(self, method: str, *arguments: Any) -> WorkerResponse:
        """Call the worker's `method` with `arguments`. Raise `WorkerLostError` if it has died."""
        try:
            return self._ray.get(self._actor.call_method.remote(method, *arguments))
        except self._module.exceptions.RayTaskError:
            raise
        except self._module.exceptions.RayError:
            raise WorkerLostError from None

    def read_cpu_seconds(self, pid: int) -> float:
        """Return the CPU time of process `pid` on the actor's node; 0 if it is unreachable."""
        try:
            return float(self._ray.get(self._probe.remote(pid), timeout=_PROBE_TIMEOUT))
        except WorkerLostError, self._module.exceptions.RayError:
            return 0.0

    def close(self) -> None:
        """Kill the actor."""
        with suppress(WorkerLostError):
            self._ray.kill(self._actor)
