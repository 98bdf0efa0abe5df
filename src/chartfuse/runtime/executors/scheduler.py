"""Assignment of a stage's items to workers, and reassignment when a worker dies or hangs."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from chartfuse.runtime.errors import InputError
from chartfuse.runtime.executors.tasks import WorkerLostError
from chartfuse.runtime.executors.worker_proxy import WorkerEvent, WorkerProxy
from chartfuse.runtime.progress import log

TIMEOUT_VARIABLE = "CHARTFUSE_WORKER_TIMEOUT"
"""The seconds without a result after which a worker may be hung."""
_DEFAULT_TIMEOUT = 120.0
_STARTUP_TIMEOUT, _STARTUP_LOG_INTERVAL = 600, 60
_MAX_FAILURES = 3
_STRAGGLER_FACTOR = 5
"""A shard is duplicated after this many timeouts, or this multiple of the slowest result so far."""
_IDLE_CPU_FRACTION = 0.02
"""A fraction of one core. The background threads of a blocked worker use less."""
_RESUME_HINT = "Run again afterwards: finished work is kept."


def get_worker_timeout() -> float:
    """Return the seconds in `CHARTFUSE_WORKER_TIMEOUT`, or the default."""
    text = os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"{TIMEOUT_VARIABLE} is {text!r}. Set it to a positive number of seconds.")


@dataclass
class _Shard:
    indices: Sequence[int]
    failure_count: int = 0
    """How many consecutive workers died or hung on it without a result."""
    is_duplicated: bool = False
    """Whether a second worker was assigned the same items."""
    last_result_time: float = field(default_factory=time.monotonic)
    cpu_sample: tuple[float, float] | None = None
    """The time and the worker's CPU seconds, from when it was last seen to use the CPU."""

    def __post_init__(self) -> None:
        self.pending = dict(enumerate(self.indices))

    def list_unfinished(self, finished: Container[int]) -> list[int]:
        return [index for index in self.pending.values() if index not in finished]


class Scheduler:
    """Runs the serialized function `payload` on `workers`, for `items` in `shard_count` shards.

    A timeout alone never kills a worker, since one item can take hours. A silent worker's items
    are duplicated on an idle worker, and it is killed once they are finished there. If no worker
    makes progress, those that use no CPU time are killed. `replace_worker` kills a worker and
    returns its replacement.
    """

    def __init__(
        self,
        workers: list[WorkerProxy],
        payload: bytes,
        items: Sequence[Any],
        shard_count: int,
        replace_worker: Callable[[WorkerProxy], WorkerProxy],
    ) -> None:
        self._payload, self._items = payload, items
        # Strided shards have similar costs however the items are ordered.
        self._queue = deque(
            _Shard(range(start, len(items), shard_count)) for start in range(shard_count)
        )
        self._replace_worker, self._timeout = replace_worker, get_worker_timeout()
        self._events: SimpleQueue[WorkerEvent] = SimpleQueue()
        self._stop = threading.Event()
        self._error: Exception | None = None
        self._starting: set[WorkerProxy] = set()
        self._idle: list[WorkerProxy] = []
        self._busy: dict[WorkerProxy, _Shard] = {}
        self._finished: set[int] = set()
        self._max_interval = 0.0
        """The longest time that a worker has taken between two results."""
        for worker in workers:
            self._start_worker(worker)

    def collect_results(self) -> Iterator[dict[int, Any]]:
        """Yield `{index: result}` batches, with each index once.

        After an error, the batches in progress on other workers are still yielded, so that they
        can be cached. The error is raised afterwards.
        """
        try:
            while self._busy or (self._queue and not self._error):
                match self._wait_for_event():
                    case None:
                        self._recover_hung_workers()
                    case worker, dict(batch) if worker in self._busy:
                        yield self._accept_batch(self._busy[worker], batch)
                        self._cancel_redundant_work()
                    case worker, (None | Exception()) as error if (
                        worker in self._busy or worker in self._starting
                    ):
                        self._handle_task_end(worker, error)
                self._assign_shards()
        finally:
            self._stop.set()
        if self._error:
            raise self._error

    def _start_worker(self, worker: WorkerProxy) -> None:
        self._starting.add(worker)
        worker.submit_task(worker.start_worker, self._events)

    def _assign_shards(self) -> None:
        while self._idle and self._queue and not self._error:
            shard = self._queue.popleft()
            if not shard.list_unfinished(self._finished):
                continue
            worker = self._idle.pop()
            self._busy[worker], shard.last_result_time = shard, time.monotonic()
            items = [self._items[index] for index in shard.indices]
            task = partial(worker.process_items, self._payload, items, self._stop)
            worker.submit_task(task, self._events)

    def _accept_batch(self, shard: _Shard, batch: dict[int, Any]) -> dict[int, Any]:
        """Return the results in `batch` that no other worker has delivered, by item index."""
        now = time.monotonic()
        self._max_interval = max(self._max_interval, now - shard.last_result_time)
        shard.last_result_time, shard.cpu_sample = now, None
        by_index = {shard.pending.pop(offset): result for offset, result in batch.items()}
        accepted = {index: by_index[index] for index in by_index if index not in self._finished}
        self._finished.update(accepted)
        return accepted

    def _cancel_redundant_work(self) -> None:
        for worker, shard in list(self._busy.items()):
            if shard.is_duplicated and shard.pending and not shard.list_unfinished(self._finished):
                log.info("The work on %s was finished elsewhere. It is restarted.", worker.name)
                self._restart_worker(worker)

    def _recover_hung_workers(self) -> None:
        cutoff = time.monotonic() - _STRAGGLER_FACTOR * max(self._timeout, self._max_interval)
        silent = {worker for worker, shard in self._busy.items() if shard.last_result_time < cutoff}
        # An idle worker may be waiting for another, which holds the lock on a download.
        idle_flags = [self._is_cpu_idle(worker, shard) for worker, shard in self._busy.items()]
        is_stalled = all(idle_flags)
        spare_count = len(self._idle) - len(self._queue)
        for worker, shard in list(self._busy.items()):
            unfinished = shard.list_unfinished(self._finished)
            if is_stalled or (worker in silent and (self._error or not unfinished)):
                log.warning("The worker on %s hangs. Its items are reassigned.", worker.name)
                self._restart_worker(worker)
                self._retry_shard(shard)
            elif worker in silent and spare_count > 0 and not shard.is_duplicated:
                log.info("The worker on %s is silent. Its items are duplicated.", worker.name)
                shard.is_duplicated, spare_count = True, spare_count - 1
                self._queue.append(_Shard(unfinished, shard.failure_count, is_duplicated=True))

    def _is_cpu_idle(self, worker: WorkerProxy, shard: _Shard) -> bool:
        """Return whether `worker` has had no result and almost no CPU time for the timeout."""
        if time.monotonic() - shard.last_result_time < self._timeout / 2:
            return False
        cpu_seconds, now = worker.read_cpu_seconds(), time.monotonic()
        sample_time, sample_seconds = shard.cpu_sample or (now, -math.inf)
        if cpu_seconds - sample_seconds > _IDLE_CPU_FRACTION * max(
            now - sample_time, self._timeout
        ):
            shard.cpu_sample = (now, cpu_seconds)
            return False
        return now - sample_time >= self._timeout

    def _restart_worker(self, worker: WorkerProxy) -> None:
        del self._busy[worker]
        self._start_worker(self._replace_worker(worker))

    def _handle_task_end(self, worker: WorkerProxy, error: Exception | None) -> None:
        self._starting.discard(worker)
        shard = self._busy.pop(worker, None)
        if error is None:
            self._idle.append(worker)
        elif not isinstance(error, WorkerLostError):
            self._record_error(error)
        elif shard is None:
            log.warning("No worker could start on %s.", worker.name)
        else:
            log.warning("The worker on %s was lost. Its items are reassigned.", worker.name)
            self._start_worker(worker)
            self._retry_shard(shard)

    def _retry_shard(self, shard: _Shard) -> None:
        unfinished = shard.list_unfinished(self._finished)
        failure_count = shard.failure_count + 1 if len(unfinished) == len(shard.indices) else 0
        if failure_count >= _MAX_FAILURES:
            self._record_error(
                InputError(
                    f"{failure_count} workers hung or died on the same work, most often for lack "
                    "of memory. Give them more, or choose a smaller model. If they were only "
                    f"waiting, raise {TIMEOUT_VARIABLE} from {self._timeout:g} seconds. "
                    f"{_RESUME_HINT}"
                )
            )
        elif unfinished:
            self._queue.appendleft(_Shard(unfinished, failure_count, shard.is_duplicated))

    def _record_error(self, error: Exception) -> None:
        self._error = self._error or error
        self._stop.set()

    def _wait_for_event(self) -> WorkerEvent | None:
        """Return an event, or None if busy workers send none in a quarter of the timeout."""
        if self._busy:
            try:
                return self._events.get(timeout=self._timeout / 4)
            except Empty:
                return None
        deadline = time.monotonic() + _STARTUP_TIMEOUT
        while self._starting and time.monotonic() < deadline:
            try:
                return self._events.get(timeout=_STARTUP_LOG_INTERVAL)
            except Empty:
                log.info("Waiting for a worker. Other jobs may hold the processors.")
        raise InputError(
            "No worker is left. Each machine needs this version of Chartfuse, and processors that "
            f"no other job holds. {_RESUME_HINT}"
        )
