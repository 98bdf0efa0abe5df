"""A limit on concurrent requests that falls until they fit in a server's shared context."""

import threading
from collections.abc import Callable

from chartfuse.engines.openai.endpoint import SharedContextError
from chartfuse.runtime.progress import log


class ConcurrencyLimiter:
    """Runs at most `limit` calls at once, and halves `limit` at each `SharedContextError`."""

    def __init__(self, limit: int) -> None:
        self._limit, self._active_count = limit, 0
        self._condition = threading.Condition()

    def run[T](self, send_request: Callable[[], T]) -> T:
        """Return `send_request()`. It raises `SharedContextError` only if it fails alone."""
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._active_count < self._limit)
                self._active_count += 1
                initial_limit = self._limit
            try:
                return send_request()
            except SharedContextError:
                if initial_limit == 1:
                    raise
                self._lower_limit(initial_limit // 2)
            finally:
                with self._condition:
                    self._active_count -= 1
                    self._condition.notify_all()

    def _lower_limit(self, limit: int) -> None:
        # One overflow aborts all the running requests, and must halve the limit only once.
        with self._condition:
            if limit < self._limit:
                self._limit = limit
                log.info("The server's shared context is full. Concurrency is now %d.", limit)
