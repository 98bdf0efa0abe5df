"""Thinning of training rows, where each patient has many that are nearly alike."""

from dataclasses import replace

import numpy as np

from chartfuse.labels.targets import Targets
from chartfuse.outcomes.folds import compute_stratum_masks

_ROWS_PER_PATIENT = 8
"""A stratum keeps this many rows for each patient of the training set."""
_MIN_ROW_COUNT = 10_000


def compute_row_budget(patient_count: int) -> int:
    """Return the number of rows that a stratum keeps among `patient_count` patients."""
    return max(_ROWS_PER_PATIENT * patient_count, _MIN_ROW_COUNT)


def thin_rows(targets: Targets) -> tuple[np.ndarray, Targets]:
    """Return evenly spaced rows of `targets`, and their targets, weighted to stand for all rows.

    Only a frequent stratum loses rows. The chance of being kept is the same for all of its rows,
    so the number of a patient's rows, which can reveal the outcome, has no effect on a weight.
    """
    budget = compute_row_budget(len(set(targets.patients)))
    probabilities = np.zeros(len(targets))
    for mask in compute_stratum_masks(targets):
        probabilities[mask] = np.maximum(probabilities[mask], min(budget / max(mask.sum(), 1), 1))
    probabilities[probabilities == 0] = 1
    if probabilities.min(initial=1) == 1:
        return np.arange(len(targets)), targets
    rows = np.flatnonzero(np.diff(np.floor(np.cumsum(probabilities)), prepend=0))
    thinned = targets.take(rows)
    weights = np.ones(thinned.y.shape) if thinned.weights is None else thinned.weights
    return rows, replace(thinned, weights=weights / probabilities[rows, None])
