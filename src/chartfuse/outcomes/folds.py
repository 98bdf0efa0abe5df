"""Assignment of encounters to folds, grouped by patient and either stratified or temporal."""

from dataclasses import replace

import numpy as np

from chartfuse.labels.targets import Targets
from chartfuse.outcomes.registry import get_outcome

INNER_FOLDS = 5
"""The number of folds into which a learner splits its training rows."""
_MIN_STRATUM_SIZE_PER_PERIOD = 20


def assign_folds(targets: Targets, fold_count: int, seed: int) -> np.ndarray:
    """Return the fold, from 0 to `fold_count - 1`, of each row of `targets`.

    All rows of a patient are in one fold. Each stratum is spread evenly over the folds, unless
    `targets.has_temporal_folds`. `seed` breaks ties, and the order of the rows has no effect.
    """
    patients, patient_indices = np.unique(targets.patients, return_inverse=True)
    tie_breaker = np.random.default_rng(seed).permutation(len(patients))
    if targets.has_temporal_folds:
        times = np.asarray(targets.times)
        first_times = np.full(len(patients), times.max())
        np.minimum.at(first_times, patient_indices, times)
        # The latest period is fold 0, which expensive learners hold out for early stopping.
        ranks = np.argsort(np.lexsort([tie_breaker, first_times])[::-1])
        return (ranks * fold_count // len(patients))[patient_indices]
    stratum_counts = [
        np.bincount(patient_indices[mask], minlength=len(patients))
        for mask in compute_stratum_masks(targets)
    ]
    # The last key is the primary one, so patients are sorted by their rarest strata first.
    stratum_counts.sort(key=np.sum, reverse=True)
    ranks = np.argsort(np.lexsort([tie_breaker, *(-counts for counts in stratum_counts)]))
    # Reversing every other round keeps fold 0 from getting the largest patient of each round.
    rounds, positions = np.divmod(ranks, fold_count)
    return np.where(rounds % 2, fold_count - 1 - positions, positions)[patient_indices]


def compute_stratum_masks(targets: Targets) -> list[np.ndarray]:
    """Return a row mask for each stratum of each label of `targets`, including empty strata."""
    return [
        outcome.assign_strata(y) == stratum
        for outcome, y in zip(map(get_outcome, targets.labels), targets.y.T, strict=True)
        for stratum in range(len(outcome.stratum_names))
    ]


def prefer_temporal_folds(targets: Targets) -> Targets:
    """Return `targets` with periods as inner folds, if each period has enough of every stratum.

    Temporal folds give no credit to an association that holds during only one period.
    """
    if targets.times is None or np.isnat(targets.times).any():
        return targets
    temporal_targets = replace(targets, has_temporal_folds=True)
    folds = assign_folds(temporal_targets, INNER_FOLDS, 0)
    min_size = min(
        np.bincount(folds[mask], minlength=INNER_FOLDS).min()
        for mask in compute_stratum_masks(targets)
        if mask.any()
    )
    return temporal_targets if min_size >= _MIN_STRATUM_SIZE_PER_PERIOD else targets
