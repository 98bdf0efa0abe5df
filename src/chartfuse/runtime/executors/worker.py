"""The worker process, which keeps its models loaded and returns each batch when it is ready."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from logging.handlers import BufferingHandler
from typing import Any

from chartfuse.runtime.errors import EXPECTED_ERRORS, ChartError, describe_error
from chartfuse.runtime.executors.tasks import WorkerContext, WorkerResponse
from chartfuse.runtime.progress import log


class Worker:
    """Serves the remote calls of one `WorkerProxy`."""

    def __init__(self) -> None:
        self._log_handler = BufferingHandler(2**31)
        log.addHandler(self._log_handler)
        log.setLevel(logging.INFO)
        log.propagate = False
        self._context: Any = None
        self._batches: Iterator[dict[int, Any]] = iter(())

    def call_method(self, method: str, *arguments: Any) -> WorkerResponse:
        """Call the private `method` with `arguments`, and return its value or its error.

        Errors are never raised: Ray would log their messages, which can quote a chart.
        """
        value, error, previous_seconds = None, None, self._get_load_seconds()
        try:
            value = getattr(self, f"_{method}")(*arguments)
        except EXPECTED_ERRORS as raised:
            error = raised
        except Exception as raised:
            # One chart may be the cause, so the driver is allowed to search for it.
            error = ChartError(describe_error(raised))
        records = [(record.levelno, record.getMessage()) for record in self._log_handler.buffer]
        self._log_handler.flush()
        return WorkerResponse(value, error, records, self._get_load_seconds() - previous_seconds)

    def _create_context(self, context_factory: Callable[[], WorkerContext]) -> tuple[str, int]:
        self._context = context_factory()
        return self._context.describe_platform(), os.getpid()

    def _load_function(self, payload: bytes) -> None:
        self._function = self._context.load_function(payload)

    def _start_shard(self, items: Sequence[Any]) -> None:
        self._batches = iter(self._function(items))

    def _compute_next_batch(self) -> dict[int, Any] | None:
        return next(self._batches, None)

    def _unload_models(self) -> None:
        self._batches = iter(())
        self._context.unload_models()

    def _get_load_seconds(self) -> float:
        timing = self._context and self._context.timings.stages.get("load")
        return timing.seconds if timing else 0.0


def read_cpu_seconds(pid: int) -> float:
    """Return the CPU time of the local process `pid` and its descendants; 0 if it has exited."""
    import psutil

    try:
        parent = psutil.Process(pid)
        processes = (parent, *parent.children(recursive=True))
        return sum(sum(process.cpu_times()[:4]) for process in processes)
    except psutil.Error:
        return 0.0
