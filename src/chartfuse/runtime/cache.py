"""Expensive results, stored under a hash of all the inputs that determine them."""

import hashlib
import json
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from chartfuse.runtime.cache_store import CacheConnection, CacheStore
from chartfuse.runtime.errors import ChartError
from chartfuse.runtime.progress import log, track_progress
from chartfuse.runtime.storage import annotate_disk_errors
from chartfuse.runtime.timings import Timings

type _ComputeMisses = Callable[[list[int]], Iterable[dict[int, Any]]]


def compute_cache_key(*parts: Any) -> str:
    """Return a hash of `parts`, which must be serializable as JSON."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    """Arrays and JSON values by key, in `directory`, with hits and misses counted in `timings`.

    No file is created before the first use. If `directory` is None, a private temporary directory
    lasts as long as this object.
    """

    def __init__(self, directory: Path | None, timings: Timings) -> None:
        self._directory, self._timings = directory, timings

    @property
    def directory(self) -> Path:
        """The directory of the cache, which is created if necessary."""
        return self._store.directory

    def get_or_compute(
        self,
        stage: str,
        keys: Sequence[str],
        compute: _ComputeMisses,
    ) -> list[Any]:
        """Return the value of each of `keys`. Arrays are read-only and memory-mapped.

        `compute` receives the index of each distinct missing key, and yields
        `{offset in that list: value}` batches. Each batch is stored when it arrives, so an
        interrupted run loses only unfinished batches. `stage` names the work in the timings.
        """
        if not keys:
            return []
        with self._timings.measure_stage(stage) as timing, self._store.connect() as connection:
            entries = connection.read(keys)
            is_complete = all(key in entries for key in keys)
            with nullcontext() if is_complete else self._claim_work(stage, keys):
                entries |= connection.read([key for key in keys if key not in entries])
                timing.items += len(keys)
                timing.cached += sum(key in entries for key in keys)
                if misses := {key: index for index, key in enumerate(keys) if key not in entries}:
                    _store_batches(connection, stage, list(misses), compute, list(misses.values()))
                    entries |= connection.read(list(misses))
        return [_decode_value(*entries[key]) for key in keys]

    @contextmanager
    def _claim_work(self, stage: str, keys: Sequence[str]) -> Iterator[None]:
        """Wait while another process computes the same `keys`, so that its results are reused."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.directory / f"{compute_cache_key(stage, *keys)}.lock", mode=0o600)
        with annotate_disk_errors(self.directory):
            try:
                claim = lock.acquire(blocking=False)
            except Timeout:
                log.info("Waiting for another run, which is computing the same %s.", stage)
                claim = lock.acquire()
        with claim:
            try:
                yield
            finally:
                # A third process may then work beside the next holder, which only costs time.
                with suppress(OSError):
                    Path(lock.lock_file).unlink()

    @cached_property
    def _store(self) -> CacheStore:
        directory = self._directory
        if directory is None:
            directory = Path(tempfile.mkdtemp(prefix="chartfuse-"))
            weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return CacheStore(directory)


def _store_batches(
    connection: CacheConnection,
    stage: str,
    keys: list[str],
    compute: _ComputeMisses,
    indices: list[int],
) -> None:
    """Write each batch of `compute(indices)` under its `keys`, as the progress of `stage`."""
    with track_progress(stage, len(keys)) as advance:
        for batch in compute(indices):
            connection.write({keys[index]: _encode_value(batch[index], stage) for index in batch})
            advance(len(batch))


def _encode_value(value: Any, stage: str) -> tuple[str, bytes]:
    """Return the layout and the bytes of `value`. The layout of a JSON value is empty."""
    if not isinstance(value, np.ndarray):
        return "", json.dumps(value).encode()
    if value.dtype.kind == "f" and not np.isfinite(value).all():
        raise ChartError(f"The stage {stage} gives values that are not numbers (NaN or infinity).")
    return json.dumps([value.dtype.str, value.shape]), value.tobytes()


def _decode_value(layout: str, data: memoryview) -> Any:
    if not layout:
        return json.loads(bytes(data))
    dtype, shape = json.loads(layout)
    return np.frombuffer(data, dtype).reshape(shape)
