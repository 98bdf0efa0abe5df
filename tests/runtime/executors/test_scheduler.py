"""Hung and slow workers: first with fake connections, then with a real process."""

import os
import signal
import threading
import time
from contextlib import closing
from functools import partial

import pytest

from chartfuse import InputError
from chartfuse.run_context import RunContext
from chartfuse.runtime.executors import gpu_processes, scheduler
from chartfuse.runtime.executors.executor import Executor
from chartfuse.runtime.executors.tasks import WorkerLostError, WorkerResponse

TIMEOUT = 0.1


class FakeConnection:
    """Doubles each item. `get_delay(item)` is the seconds that it takes, or None forever."""

    def __init__(self, get_delay, uses_cpu, connections):
        self.get_delay, self.uses_cpu, self.closed = get_delay, uses_cpu, threading.Event()
        connections.append(self)

    def call_method(self, method, *arguments):
        value = None
        if method == "create_context":
            value = "platform", 0
        elif method == "start_shard":
            self.items = enumerate(arguments[0])
        elif method == "compute_next_batch" and (entry := next(self.items, None)):
            if self.closed.wait(self.get_delay(entry[1])):
                raise WorkerLostError
            value = {entry[0]: 2 * entry[1]}
        return WorkerResponse(value, None, [], 0.0)

    def read_cpu_seconds(self, pid):
        return time.monotonic() if self.uses_cpu else 0.0

    def close(self):
        self.closed.set()


def mock_launchers(monkeypatch, launchers):
    monkeypatch.setattr(gpu_processes, "list_launchers", lambda: launchers)
    monkeypatch.setattr(Executor, "should_distribute", lambda *_: True)


def collect_results(run_context, function, item_count):
    results = []
    for batch in run_context.map_batches(function, range(item_count), 2):
        results += batch.items()
    return sorted(results)


@pytest.fixture
def run_on_fakes(monkeypatch):
    monkeypatch.setenv(scheduler.TIMEOUT_VARIABLE, str(TIMEOUT))
    monkeypatch.setattr(RunContext, "describe_platform", lambda _: "platform")

    def count_killed_workers(worker_count, get_delay, *, uses_cpu):
        """Return the number of workers that were killed."""
        connections = []
        launcher = partial(FakeConnection, get_delay, uses_cpu, connections)
        mock_launchers(monkeypatch, {f"node {index}": launcher for index in range(worker_count)})
        with closing(RunContext()) as run_context:
            assert collect_results(run_context, list, 6) == [(n, 2 * n) for n in range(6)]
            return sum(connection.closed.is_set() for connection in connections)

    return count_killed_workers


@pytest.mark.parametrize(
    ("worker_count", "uses_cpu"),
    [(1, False), (2, False), (2, True)],
    ids=["alone", "blocked", "spins"],
)
def test_a_hung_worker_is_killed_and_each_result_arrives_once(run_on_fakes, worker_count, uses_cpu):
    delays = {3: None}
    assert run_on_fakes(worker_count, lambda item: delays.pop(item, 0), uses_cpu=uses_cpu) == 1


def test_a_slow_worker_that_uses_the_cpu_is_not_killed(run_on_fakes):
    assert run_on_fakes(1, lambda item: 8 * TIMEOUT * (item == 3), uses_cpu=True) == 0


def test_work_that_always_hangs_ends_with_an_error(run_on_fakes):
    with pytest.raises(InputError, match=r"hung or died on the same work.*WORKER_TIMEOUT"):
        run_on_fakes(2, lambda item: None if item == 3 else 0, uses_cpu=False)


def test_a_stopped_process_is_replaced(monkeypatch, tmp_path):
    import torch

    if torch.cuda.is_available():
        pytest.skip("the worker is given a GPU that does not exist")

    def double_items(marker, items):
        for index, item in enumerate(items):
            if item == 1 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGSTOP)
            yield {index: 2 * item}

    monkeypatch.setenv(scheduler.TIMEOUT_VARIABLE, "1")
    mock_launchers(monkeypatch, {"GPU 4": partial(gpu_processes.ProcessConnection, "4", 1)})
    with closing(RunContext()) as run_context:
        results = collect_results(run_context, partial(double_items, tmp_path / "stopped"), 4)
    assert results == [(n, 2 * n) for n in range(4)]
    assert (tmp_path / "stopped").exists()
