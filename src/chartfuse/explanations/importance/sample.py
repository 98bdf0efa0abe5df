"""The held-out rows on which importance is measured, each with a donor of replacement values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chartfuse.labels.targets import Targets
from chartfuse.outcomes.folds import compute_stratum_masks

_PREDICTIONS_PER_TRAINING_ROW = 4
"""This keeps the cost of importance a small fraction of the cost of fitting."""
_MIN_PREDICTION_COUNT, _MAX_PREDICTION_COUNT = 25_000, 100_000
_MAX_PAIR_COUNT = 5000
_MAX_REPEATS = 2
_MIN_FOLD_SIZE = 10


class DonorPairs(NamedTuple):
    """Rows of one fold, each paired with a donor in that fold. Both index the fold's test rows."""

    rows: np.ndarray
    donors: np.ndarray
    weights: np.ndarray
    """The number of test rows that each pair stands for."""


def draw_pairs(
    targets: Targets,
    test_rows: Sequence[np.ndarray],
    training_row_count: int,
    input_count: int,
    seed: int,
) -> list[DonorPairs]:
    """Return pairs for the `test_rows` of each fold of `targets`, drawn by `seed`.

    Their number grows with `training_row_count`, the sum over the fits, and falls with the
    `input_count` that each pair is predicted for.
    """
    rng, budget = np.random.default_rng(seed), _PREDICTIONS_PER_TRAINING_ROW * training_row_count
    budget = min(max(budget, _MIN_PREDICTION_COUNT), _MAX_PREDICTION_COUNT)
    pair_count = min(budget / input_count, _MAX_PAIR_COUNT)
    fraction, masks = (
        pair_count / sum(map(len, test_rows)),
        np.array(compute_stratum_masks(targets)),
    )
    return [_draw_fold_pairs(masks[:, rows], fraction, rng) for rows in test_rows]


def _draw_fold_pairs(masks: np.ndarray, fraction: float, rng: np.random.Generator) -> DonorPairs:
    row_count = masks.shape[1]
    if row_count < _MIN_FOLD_SIZE:
        return DonorPairs(np.arange(0), np.arange(0), np.zeros(0))
    # Rows of a rare stratum carry most of the information, so they are drawn more often.
    rarity = (masks / masks.sum(axis=1, keepdims=True).clip(1)).max(axis=0).clip(1 / row_count)
    size = fraction * row_count
    expected = rarity
    for _ in range(5):
        expected = np.minimum(expected * size / expected.sum(), _MAX_REPEATS)
    order = np.lexsort([rng.random(row_count), rarity])
    counts = np.zeros(row_count, int)
    counts[order] = np.diff(np.floor(np.cumsum(expected[order]) + rng.random()), prepend=0)
    rows = np.repeat(order, counts[order])
    weights = 1 / np.where(expected >= 1, counts, expected)[rows]
    # Donors are drawn in proportion to the weights, so they stand for the whole fold.
    positions = (np.arange(len(rows)) + rng.random()) * weights.sum() / max(len(rows), 1)
    donors = rows[np.searchsorted(weights.cumsum(), positions).clip(max=len(rows) - 1)]
    return DonorPairs(rows, rng.permutation(donors), weights)
