"""Discrimination and calibration by period, for the encounters whose labels are known."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from chartfuse.cohort.input_reference import compute_effective_size
from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.diagnostics.monitoring.comparison import Comparison, Share
from chartfuse.diagnostics.monitoring.periods import Period
from chartfuse.evaluation.assessment import HeldOutPredictions, assess_predictions
from chartfuse.labels.targets import Targets
from chartfuse.outcomes.estimates import CRITICAL_Z, Estimate
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.regression.calibration import NOMINAL_COVERAGE

PERFORMANCE = "performance"
_RESAMPLE_COUNT = 200
_TOLERATED_RATIOS = {
    "auroc": (0.95, math.inf),
    "observed_expected": (1 / 1.2, 1.2),
    "mae": (0, math.inf),
    "coverage": (0.95, math.inf),
}
"""The monitored metrics, with the ratios to the expected value that are not a large change."""


def compare_performance(
    values: np.ndarray,
    decisions: np.ndarray,
    targets: Targets,
    periods: Sequence[Period],
    reference: Mapping[str, Any],
) -> Iterator[Comparison]:
    """Assess the `values` and `decisions` for the only label of `targets` in each of `periods`.

    `reference` is the model's summary of that label. A period with under `MIN_CELL_COUNT` events
    is skipped, since its metrics would be noise and would disclose the count.
    """
    [label], y = targets.labels, targets.y[:, 0]
    outcome = get_outcome(label)
    expected_values = {
        "auroc": reference.get("selection_score"),
        "observed_expected": 1.0,
        "coverage": NOMINAL_COVERAGE,
    }
    for period, mask in periods:
        rows = np.flatnonzero(mask & targets.is_known[:, 0])
        counts = outcome.count_strata(y[rows], targets.patients[rows])
        if counts.sum() - counts.max() < MIN_CELL_COUNT:
            continue
        folds = np.zeros(len(rows), dtype=int)
        held_out = HeldOutPredictions("", rows, folds, [values[rows]], decisions[rows, None])
        assessment = assess_predictions(held_out, targets, 0, _RESAMPLE_COUNT)
        size = compute_effective_size(targets.patients[rows])
        inflation = 1 + size / reference.get("effective_size", math.inf)
        for key, estimate in assessment.labels[label.name].metrics.items():
            if key.name not in _TOLERATED_RATIOS or key.horizon or np.isnan(estimate.value):
                continue
            if key.class_name and (key.name == "auroc" or counts.min() < MIN_CELL_COUNT):
                continue
            expected = expected_values.get(key.name) or math.nan
            low, high = _TOLERATED_RATIOS[key.name]
            is_tolerated = low <= estimate.value / expected <= high
            is_share = key.name == "coverage"
            yield Comparison(
                *(period, PERFORMANCE, label.name, str(key)),
                *(estimate.value, expected, estimate.low, estimate.high),
                p=1.0 if is_tolerated else _test_estimate(estimate, expected, inflation),
                shares=(Share(estimate.value * len(rows), len(rows)),) if is_share else (),
            )


def _test_estimate(estimate: Estimate, expected: float, inflation: float) -> float:
    """Return the p-value that the interval of `estimate` implies for `expected`, or NaN.

    `inflation` multiplies the variance, for the training sample's own error. The square root
    stabilizes the variance of a ratio of counts.
    """
    limit = estimate.low if estimate.value > expected else estimate.high
    value, limit, expected = np.sqrt(np.clip([estimate.value, limit, expected], 0, None))
    error = max(abs(value - limit) / CRITICAL_Z, 1e-9) * math.sqrt(inflation)
    return float(2 * scipy.special.ndtr(-abs(value - expected) / error))
