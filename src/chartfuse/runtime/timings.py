"""The time and the item counts of each stage of a run."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StageTiming:
    """The `items` that a stage handled, how many of them were `cached`, and its `seconds`."""

    items: int = 0
    cached: int = 0
    seconds: float = 0.0


class Timings:
    """The timing of each stage, by name. Time in a nested stage is excluded from the outer one."""

    def __init__(self) -> None:
        self.stages: dict[str, StageTiming] = {}
        self._active: list[StageTiming] = []

    @contextmanager
    def measure_stage(self, name: str) -> Iterator[StageTiming]:
        """Add the duration of the `with` block to the stage `name`, and yield its timing."""
        timing = self.stages.setdefault(name, StageTiming())
        self._active.append(timing)
        start_time = time.perf_counter()
        try:
            yield timing
        finally:
            elapsed = time.perf_counter() - start_time
            self._active.pop().seconds += elapsed
            if self._active:
                self._active[-1].seconds -= elapsed

    def transfer_seconds(self, name: str, seconds: float) -> None:
        """Move `seconds` from the active stage to the stage `name`, where a worker spent them."""
        self.stages.setdefault(name, StageTiming()).seconds += seconds
        if self._active:
            self._active[-1].seconds -= seconds

    @contextmanager
    def discount_items(self) -> Iterator[None]:
        """Discount the items of the `with` block, a sample that the full pass will count again.

        The full pass finds those items in the cache, so they are also subtracted from its hits.
        """
        initial_counts = self.count_items()
        yield
        for name, item_count in (self.count_items() - initial_counts).items():
            self.stages[name].items -= item_count
            self.stages[name].cached -= item_count

    @contextmanager
    def ignore_items(self) -> Iterator[None]:
        """Leave out the items and hits of the `with` block, which reads earlier results again."""
        counts = {name: (timing.items, timing.cached) for name, timing in self.stages.items()}
        yield
        for name in counts.keys() - {"load"}:
            self.stages[name].items, self.stages[name].cached = counts[name]

    def count_items(self) -> Counter[str]:
        """Return the item count of each stage except `load`."""
        return Counter(
            {name: timing.items for name, timing in self.stages.items() if name != "load"}
        )

    def count_misses(self) -> int:
        """Return the number of cache misses."""
        return sum(
            timing.items - timing.cached for name, timing in self.stages.items() if name != "load"
        )

    def sum_seconds(self) -> float:
        """Return the total time of all stages except `load`."""
        return sum(timing.seconds for name, timing in self.stages.items() if name != "load")
