"""The interfaces between the driver process and its workers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from chartfuse.runtime.timings import Timings

BatchFunction = Callable[[Sequence[Any]], Iterable[dict[int, Any]]]
"""Takes items, and yields `{index: result}` batches. No result may depend on another item.

A worker receives a pickled copy, bound to its own context and model files. The function should
therefore be a method or a `partial` that holds settings, and not a closure that holds the items.
"""


class WorkerContext(Protocol):
    """The state that a worker keeps between tasks. `RunContext` implements it."""

    timings: Timings

    def describe_platform(self) -> str:
        """Return all that must be equal on the driver and a worker for their results to agree."""

    def load_function(self, payload: bytes) -> BatchFunction:
        """Return the function that the driver serialized as `payload`."""

    def unload_models(self) -> None:
        """Free the memory of the loaded models."""


@dataclass(frozen=True)
class WorkerResponse:
    """The result of one remote call to a worker."""

    value: Any
    error: Exception | None
    log_records: list[tuple[int, str]]
    """The level and the message of each record that the call logged."""
    load_seconds: float
    """The time that the call spent on loading models."""


class WorkerConnection(Protocol):
    """A connection to a `Worker` in another process."""

    def call_method(self, method: str, *arguments: Any) -> WorkerResponse:
        """Call the worker's `method` with `arguments`. Raise `WorkerLostError` if it has died."""

    def read_cpu_seconds(self, pid: int) -> float:
        """Return the CPU time of process `pid` without calling the worker; 0 if unreachable."""

    def close(self) -> None:
        """Kill the worker."""


WorkerLauncher = Callable[[], WorkerConnection]
"""Starts a worker on one node or GPU."""


class WorkerLostError(Exception):
    """A worker's process has died, or its machine is unreachable."""
