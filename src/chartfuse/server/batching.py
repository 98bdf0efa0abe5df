"""Dynamic batching: requests that arrive while the model is busy form its next batch."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from chartfuse.runtime.errors import InternalError, describe_error

MAX_BATCH_SIZE = 32


class RequestBatcher[Request, Result]:
    """Dispatches queued requests immediately, up to `MAX_BATCH_SIZE` at a time.

    `process_batch` runs in the batcher's thread, and returns one result for each request.
    """

    def __init__(self, process_batch: Callable[[Sequence[Request]], Sequence[Result]]) -> None:
        self._process_batch = process_batch
        self._queue: queue.SimpleQueue[tuple[Request, Future[Result]]] = queue.SimpleQueue()
        threading.Thread(target=self._process_queue, name="model", daemon=True).start()

    async def submit(self, request: Request) -> Result:
        """Queue `request`, and return its result."""
        future: Future[Result] = Future()
        self._queue.put((request, future))
        return await asyncio.wrap_future(future)

    def _process_queue(self) -> None:
        while True:
            self._process_next_batch()  # A separate frame, so that an idle thread holds no chart.

    def _process_next_batch(self) -> None:
        batch = [self._queue.get()]
        while len(batch) < MAX_BATCH_SIZE and not self._queue.empty():
            batch.append(self._queue.get())
        pending = {
            future: request for request, future in batch if future.set_running_or_notify_cancel()
        }
        try:
            results = self._process_batch(list(pending.values()))
        except Exception as error:  # A full disk, for example, must not end the thread.
            for future in pending:
                future.set_exception(InternalError(describe_error(error)))
        else:
            for future, result in zip(pending, results, strict=True):
                future.set_result(result)
