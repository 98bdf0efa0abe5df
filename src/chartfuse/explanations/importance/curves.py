"""The effect curve of one number, from the changes that its donors' values caused."""

import numpy as np

from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.features.fact_columns import round_to_step
from chartfuse.outcomes.base import Outcome

_KNOT_COUNT = 9
_MIN_TAIL = 0.025
_SMOOTHING = 1.0


def compute_effect_curve(
    outcome: Outcome,
    numbers: np.ndarray,
    donor_numbers: np.ndarray,
    linked: np.ndarray,
    changes: np.ndarray,
    weights: np.ndarray,
    patients: np.ndarray,
) -> list[tuple[float, float]]:
    """Return points of the mean prediction of `outcome` if every row had one value of a number.

    For each pair, its `numbers` gave the prediction `linked`, and `donor_numbers` moved that by
    `changes`. `weights` and `patients` are the pairs'. The curve leaves out the extreme patients.
    """
    is_observed = ~np.isnan(numbers + donor_numbers)
    patient_count = len(np.unique(patients[is_observed]))
    if patient_count < 4 * MIN_CELL_COUNT:
        return []
    numbers, donor_numbers, linked, changes, weights = (
        array[is_observed] for array in (numbers, donor_numbers, linked, changes, weights)
    )
    tail = max(_MIN_TAIL, MIN_CELL_COUNT / patient_count)
    knots = np.quantile(numbers, np.linspace(tail, 1 - tail, _KNOT_COUNT), method="nearest")
    if len(np.unique(knots)) < 3:
        return []
    knots = np.unique(round_to_step(knots, np.ptp(knots) / 4))
    own, donated = (
        np.column_stack([np.interp(values, knots, unit) for unit in np.eye(len(knots))])
        for values in (numbers, donor_numbers)
    )
    design = np.r_[donated - own, _SMOOTHING * np.diff(np.eye(len(knots)), axis=0)]
    heights = np.linalg.lstsq(design, np.r_[changes, np.zeros(len(knots) - 1)])[0]
    predictions = outcome.unlink_outputs((linked - own @ heights)[:, None] + heights)
    means = np.average(predictions, axis=0, weights=weights)
    return list(zip(knots.tolist(), means.tolist(), strict=True))
