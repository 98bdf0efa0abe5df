"""The workers of a run, which start at first use and keep their models between stages."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from chartfuse.runtime.executors import gpu_processes, ray_nodes
from chartfuse.runtime.executors.scheduler import Scheduler, get_worker_timeout
from chartfuse.runtime.executors.tasks import WorkerContext
from chartfuse.runtime.executors.worker_proxy import WorkerEvent, WorkerProxy
from chartfuse.runtime.timings import Timings

_MIN_ITEMS_TO_START_WORKERS = 32


class Executor:
    """Runs functions on the Ray cluster at `ray_address`, or else on each GPU of this machine.

    Each worker builds its state with `context_factory`, which must be picklable. The time that
    workers spend on loading is recorded in `timings`.
    """

    def __init__(
        self,
        context_factory: Callable[[], WorkerContext],
        timings: Timings,
        ray_address: str | None = None,
    ) -> None:
        self.ray_address = ray_address
        self._context_factory, self._timings = context_factory, timings
        self._workers: dict[str, WorkerProxy] = {}

    def has_workers(self) -> bool:
        """Return whether there is a Ray cluster or more than one GPU."""
        return bool(self.ray_address) or len(gpu_processes.list_visible_gpus()) > 1

    def should_distribute(self, item_count: int, batch_size: int) -> bool:
        """Return whether to use workers for `item_count` items, in batches of `batch_size`."""
        is_large = item_count >= min(batch_size, _MIN_ITEMS_TO_START_WORKERS)
        return bool(self.ray_address or self._workers or is_large) and self.has_workers()

    def check_cluster(self) -> None:
        """Raise `InputError` if `ray_address` is set and that cluster cannot run workers."""
        if self.ray_address:
            ray_nodes.list_launchers(self.ray_address)

    def map_batches(
        self, payload: bytes, items: Sequence[Any], batch_size: int
    ) -> Iterator[dict[int, Any]]:
        """Yield `{index: result}` batches of the serialized function `payload` for `items`.

        A worker receives up to `batch_size` items at a time.
        """
        workers = self._get_workers()
        shard_count = len(workers) * math.ceil(len(items) / batch_size / len(workers))
        initial_seconds = {worker: worker.load_seconds for worker in workers}
        try:
            yield from Scheduler(
                workers, payload, items, min(shard_count, len(items)), self._replace_worker
            ).collect_results()
        finally:
            load_seconds = (worker.load_seconds - initial_seconds[worker] for worker in workers)
            self._timings.transfer_seconds("load", min(filter(None, load_seconds), default=0))

    def unload_models(self) -> None:
        """Free the workers' memory, which may be on the driver's own GPU."""
        events: SimpleQueue[WorkerEvent] = SimpleQueue()
        pending = {worker for worker in self._workers.values() if worker.is_ready}
        for worker in pending:
            worker.submit_task(worker.unload_models, events)
        with suppress(Empty):
            while pending:
                pending.remove(events.get(timeout=get_worker_timeout())[0])
        for worker in pending:
            self._replace_worker(worker)

    def close(self) -> None:
        """Stop the workers. Later work starts them again."""
        _close_workers(self._workers)

    def _get_workers(self) -> list[WorkerProxy]:
        """Return a proxy for each node or GPU that is available now."""
        address = self.ray_address
        launchers = ray_nodes.list_launchers(address) if address else gpu_processes.list_launchers()
        if not self._workers:
            weakref.finalize(self, _close_workers, self._workers)
        for name in launchers.keys() - self._workers.keys():
            self._workers[name] = WorkerProxy(name, launchers[name], self._context_factory)
        return [self._workers[name] for name in launchers]

    def _replace_worker(self, worker: WorkerProxy) -> WorkerProxy:
        self._workers[worker.name] = worker.create_replacement()
        return self._workers[worker.name]


def _close_workers(workers: dict[str, WorkerProxy]) -> None:
    while workers:
        workers.popitem()[1].close()
