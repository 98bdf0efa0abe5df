"""A real Ray cluster on this machine, in a network namespace that has only a loopback device."""

import fcntl
import os
import socket
import struct
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.constants import HF_HOME

# The PID namespace ensures that no Ray process outlives the command.
UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_SET_FLAGS, _INTERFACE_UP = 0x8914, 1


def enter_namespace():
    """Restart this script in new namespaces unless it is in them, and enable loopback."""
    if os.getpid() != 1:
        os.execvp(UNSHARE_COMMAND[0], [*UNSHARE_COMMAND, sys.executable, *sys.orig_argv[1:]])
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))


@contextmanager
def start_cluster():
    """Yield a cluster without nodes: see `add_node`."""
    if os.getpid() != 1:
        raise RuntimeError("Call enter_namespace() first.")
    with tempfile.TemporaryDirectory() as home:
        # Without this file the head queries cloud metadata addresses, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=home,
            HF_HOME=HF_HOME,
            RAY_TMPDIR=home,
            RAY_worker_niceness="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_AUTO_CONNECT="0",
            # Despite its name: take loopback as the node's address, and look up no outside route.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        import ray
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def add_node(nodes, core=None):
    """Add a one-CPU node to `nodes`, optionally pinned to `core`. The first is the head."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores if core is None else {core})
    try:
        return nodes.add_node(num_cpus=1, include_dashboard=False, object_store_memory=2**27)
    finally:
        os.sched_setaffinity(0, cores)
