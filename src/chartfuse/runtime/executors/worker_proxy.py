"""The driver's side of one worker: a thread that runs its tasks in order."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

from chartfuse.runtime.errors import InputError
from chartfuse.runtime.executors.tasks import (
    WorkerConnection,
    WorkerContext,
    WorkerLauncher,
    WorkerLostError,
)
from chartfuse.runtime.progress import log

WorkerEvent = tuple["WorkerProxy", dict[int, Any] | Exception | None]
"""A worker with a batch of results, or with the end of a task: its error, or None on success."""
_ProxyTask = Callable[[], Iterable[dict[int, Any]] | None]


class WorkerProxy:
    """Controls the worker called `name`, which `launcher` starts.

    The worker builds its state with `context_factory`. The methods that call it block, so they are
    run through `submit_task`.
    """

    def __init__(
        self, name: str, launcher: WorkerLauncher, context_factory: Callable[[], WorkerContext]
    ) -> None:
        self.name, self.is_ready, self.load_seconds = name, False, 0.0
        self._launcher, self._context_factory = launcher, context_factory
        self._connection: WorkerConnection | None = None
        self._payload: bytes | None = None
        self._pid = 0
        self._tasks: SimpleQueue[tuple[_ProxyTask, SimpleQueue[WorkerEvent]] | None] = SimpleQueue()
        threading.Thread(target=self._process_task_queue, daemon=True).start()

    def submit_task(self, task: _ProxyTask, events: SimpleQueue[WorkerEvent]) -> None:
        """Run `task` on this proxy's thread, and put its batches and then its end in `events`."""
        self._tasks.put((task, events))

    def start_worker(self) -> None:
        """Start the worker unless it is running. Raise `InputError` if its platform differs."""
        if self.is_ready:
            return
        start_time, self._connection, self._payload = time.perf_counter(), self._launcher(), None
        worker_platform, self._pid = self._call_worker("create_context", self._context_factory)
        if worker_platform != (driver_platform := self._context_factory().describe_platform()):
            self._disconnect()
            raise InputError(
                f"The worker on {self.name} runs {worker_platform}, and this command "
                f"{driver_platform}. Run the command on a machine like the workers', or set "
                "models.precision."
            )
        self.load_seconds += time.perf_counter() - start_time
        self.is_ready = True

    def process_items(
        self, payload: bytes, items: Sequence[Any], stop: threading.Event
    ) -> Iterator[dict[int, Any]]:
        """Yield the results of the serialized function `payload` for `items`, until `stop`."""
        if payload is not self._payload:
            self._call_worker("load_function", payload)
            self._payload = payload
        self._call_worker("start_shard", items)
        while not stop.is_set() and (batch := self._call_worker("compute_next_batch")) is not None:
            yield batch

    def unload_models(self) -> None:
        """Free the memory of the worker's models."""
        self._call_worker("unload_models")

    def read_cpu_seconds(self) -> float:
        """Return the CPU time that the worker has used; 0 if it is not running."""
        connection = self._connection
        return connection.read_cpu_seconds(self._pid) if connection else 0.0

    def create_replacement(self) -> WorkerProxy:
        """Kill the worker and return a new proxy, since this one's thread may stay blocked."""
        self.close()
        return WorkerProxy(self.name, self._launcher, self._context_factory)

    def close(self) -> None:
        """Kill the worker and end the thread."""
        self._tasks.put(None)
        self._disconnect()

    def _call_worker(self, method: str, *arguments: Any) -> Any:
        if (connection := self._connection) is None:
            raise WorkerLostError
        response = connection.call_method(method, *arguments)
        self.load_seconds += response.load_seconds
        for level, message in response.log_records:
            log.log(level, "%s: %s", self.name, message)
        if response.error:
            raise response.error
        return response.value

    def _disconnect(self) -> None:
        connection, self._connection, self.is_ready = self._connection, None, False
        if connection:
            connection.close()

    def _process_task_queue(self) -> None:
        for task, events in iter(self._tasks.get, None):
            try:
                for batch in task() or ():
                    events.put((self, batch))
                events.put((self, None))
            except Exception as error:
                if isinstance(error, WorkerLostError):
                    self._disconnect()
                events.put((self, error))
        # `close` may have been called while the worker was starting.
        self._disconnect()
