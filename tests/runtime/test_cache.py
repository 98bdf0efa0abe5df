import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from chartfuse.runtime.cache import Cache
from chartfuse.runtime.errors import ChartError
from chartfuse.runtime.timings import Timings

KEYS = ["a", "b", "c", "a"]


class RecordingCompute:
    def __init__(self, failing_key=None):
        self.computed_keys, self._failing_key = [], failing_key

    def __call__(self, missing):
        for offset, index in enumerate(missing):
            if KEYS[index] == self._failing_key:
                raise KeyboardInterrupt
            self.computed_keys.append(KEYS[index])
            yield {offset: np.full((2, 3), ord(KEYS[index]), np.float32)}


def read_through_cache(directory, compute):
    timings = Timings()
    arrays = Cache(directory, timings).get_or_compute("stage", KEYS, compute)
    assert [chr(int(array[1, 2])) for array in arrays] == KEYS
    return timings.stages["stage"]


def test_equal_keys_are_computed_once_and_never_again(tmp_path):
    compute = RecordingCompute()
    assert read_through_cache(tmp_path, compute).cached == 0
    assert read_through_cache(tmp_path, compute).cached == 4
    assert compute.computed_keys == ["a", "b", "c"]
    assert {path.stat().st_mode & 0o077 for path in tmp_path.iterdir()} == {0}


def test_results_are_stored_as_they_arrive(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        read_through_cache(tmp_path, RecordingCompute(failing_key="c"))
    read_through_cache(tmp_path, compute := RecordingCompute())
    assert compute.computed_keys == ["c"]


def test_concurrent_runs_compute_each_value_once(tmp_path):
    first, second, started = RecordingCompute(), RecordingCompute(), threading.Event()

    def compute_slowly(missing):
        started.set()
        time.sleep(0.3)
        return first(missing)

    with ThreadPoolExecutor() as pool:
        pending = pool.submit(read_through_cache, tmp_path, compute_slowly)
        assert started.wait(30)
        assert read_through_cache(tmp_path, second).cached == 4
        assert pending.result().cached == 0
    assert (first.computed_keys, second.computed_keys) == (["a", "b", "c"], [])
    assert not list(tmp_path.glob("*.lock"))


def test_a_corrupt_value_is_recomputed(tmp_path):
    read_through_cache(tmp_path, RecordingCompute())
    (values,) = tmp_path.glob("*.bin")
    values.write_bytes(values.read_bytes()[:-1] + b"?")
    read_through_cache(tmp_path, compute := RecordingCompute())
    assert compute.computed_keys == ["c"]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"not a database" * 100,
        lambda content: b"",
        lambda content: content[:5000],
        lambda content: content[:4096] + bytes(len(content) - 4096),
        lambda content: content.replace(b"checksum", b"checkXum"),
    ],
)
def test_a_corrupt_index_is_rebuilt_without_loss(tmp_path, corrupt):
    read_through_cache(tmp_path, RecordingCompute())
    (index,) = tmp_path.glob("*.sqlite")
    index.write_bytes(corrupt(index.read_bytes()))
    read_through_cache(tmp_path, compute := RecordingCompute())
    assert compute.computed_keys == []
    assert index.stat().st_mode & 0o077 == 0


def test_no_changed_byte_of_either_file_gives_a_wrong_value(tmp_path):
    read_through_cache(tmp_path, RecordingCompute())
    originals = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path, content in originals.items():
        # Every byte that is in use, in the index's page of entries or among the values.
        for offset in np.flatnonzero(np.frombuffer(content, np.uint8))[-150:]:
            for other_path, other_content in originals.items():
                other_path.write_bytes(other_content)
            path.write_bytes(
                content[:offset] + bytes([content[offset] ^ 0x85]) + content[offset + 1 :]
            )
            read_through_cache(tmp_path, RecordingCompute())


def test_non_finite_values_are_never_stored(tmp_path):
    with pytest.raises(ChartError, match="not numbers"):
        Cache(tmp_path, Timings()).get_or_compute(
            "stage", ["a"], lambda _: [{0: np.array([1, np.nan])}]
        )
    assert read_through_cache(tmp_path, RecordingCompute()).cached == 0
