"""A worker for each GPU of this machine: a child process on a pipe, with no port and no Ray."""

import contextlib
import os
import pickle
import subprocess
import sys
from functools import partial
from typing import Any

import cloudpickle

from chartfuse.runtime.executors.tasks import WorkerLauncher, WorkerLostError, WorkerResponse
from chartfuse.runtime.executors.worker import Worker, read_cpu_seconds

_EXIT_TIMEOUT = 30


def list_visible_gpus() -> list[str]:
    """Return the identifier of each GPU, in the form that `CUDA_VISIBLE_DEVICES` takes."""
    import torch

    gpu_count, identifiers = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return identifiers.split(",")[:gpu_count] if identifiers else [*map(str, range(gpu_count))]


def list_launchers() -> dict[str, WorkerLauncher]:
    """Return a launcher for each GPU, by worker name. The CPU threads are divided equally."""
    import torch

    gpus = list_visible_gpus()
    thread_count = max(1, torch.get_num_threads() // len(gpus))
    return {f"GPU {gpu}": partial(ProcessConnection, gpu, thread_count) for gpu in gpus}


class ProcessConnection:
    """A `WorkerConnection` to a child process that has one `gpu` and `thread_count` CPU threads.

    `multiprocessing` would run the user's script again in the child, and could not set its GPU.
    """

    read_cpu_seconds = staticmethod(read_cpu_seconds)

    def __init__(self, gpu: str, thread_count: int) -> None:
        environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": gpu,
            "OMP_NUM_THREADS": str(thread_count),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve_calls; serve_calls()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Only the driver receives Ctrl-C.
        )

    def call_method(self, method: str, *arguments: Any) -> WorkerResponse:
        """Call the worker's `method` with `arguments`. Raise `WorkerLostError` if it has died."""
        try:
            cloudpickle.dump((method, *arguments), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except OSError, EOFError, pickle.UnpicklingError:
            raise WorkerLostError from None

    def close(self) -> None:
        """Kill the process and close its pipes."""
        self._process.kill()
        # A process that is blocked in a device driver does not exit even on SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired, BrokenPipeError):
            self._process.wait(_EXIT_TIMEOUT)
            self._process.stdout.close()
            self._process.stdin.close()


def serve_calls() -> None:
    """Serve the driver's calls from standard input, until the driver closes the pipe."""
    worker, responses = Worker(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Text that a library prints would corrupt the pickled responses.
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            cloudpickle.dump(worker.call_method(*pickle.load(sys.stdin.buffer)), responses)
            responses.flush()
