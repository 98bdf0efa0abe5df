"""The cluster bootstrap: resamples of whole patients, shared by all methods."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from chartfuse.outcomes.metrics import MetricValues, Scorer

RESAMPLE_COUNT = 2000
_MAX_BLOCK_ENTRIES = 1_000_000
_MIN_BLOCK_WIDTH, _MAX_BLOCK_WIDTH = 16, 250


@dataclass(frozen=True)
class Bootstrap:
    """Draws patients with replacement. Equal fields give equal draws, which pairs the methods."""

    patient_count: int
    seed: int
    resample_count: int = RESAMPLE_COUNT

    def draw_weights(self) -> Iterator[np.ndarray]:
        """Yield how often each patient was drawn, in blocks of patients by resamples."""
        rng, size = np.random.default_rng(self.seed), self.patient_count
        width = max(_MIN_BLOCK_WIDTH, min(_MAX_BLOCK_WIDTH, _MAX_BLOCK_ENTRIES // size))
        for start in range(0, self.resample_count, width):
            block = np.empty((min(width, self.resample_count - start), size), dtype=np.uint8)
            for counts in block:
                counts[:] = np.bincount(rng.integers(size, size=size), minlength=size)
            yield np.ascontiguousarray(block.T, dtype=np.float64)

    def compute_replicates(self, scorers: Sequence[Scorer]) -> list[MetricValues]:
        """Return the metrics of each of `scorers` in every resample."""
        blocks = [[scorer(weights) for scorer in scorers] for weights in self.draw_weights()]
        return [
            {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            for parts in zip(*blocks, strict=True)
        ]
