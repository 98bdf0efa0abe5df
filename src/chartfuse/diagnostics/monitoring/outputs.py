"""Unscored charts, mean risks and alert rates, by period."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from chartfuse.cohort.faults import get_max_fault_count
from chartfuse.cohort.input_reference import compute_effective_size
from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.diagnostics.monitoring.comparison import Comparison, Share, compare_shares
from chartfuse.diagnostics.monitoring.periods import Period
from chartfuse.diagnostics.shift import LARGE_SHIFT, compare_means
from chartfuse.methods.output_reference import ALERT_RATE, OutputColumn

SIZE, UNSCORED = "size", "unscored"
_RATIO_LIMITS = (0.5, 2.0)
"""A rare alert can double with a small standardized difference, so its ratio counts too."""
_TOLERATED_FAULTS = Share(get_max_fault_count(10**6), 10**6)


def compare_unscored(
    is_scored: np.ndarray, patients: np.ndarray, periods: Sequence[Period], row_noun: str
) -> Iterator[Comparison]:
    """Yield the size of each of `periods`, and the share of it that is not `is_scored`.

    `patients` has one entry for each row, and `row_noun` says what rows are.
    """
    for name, mask in periods:
        row_count = int(mask.sum())
        weight = compute_effective_size(patients[mask]) / row_count
        yield Comparison(name, SIZE, row_noun, "count", row_count)
        yield compare_shares(
            (name, UNSCORED, "invalid charts", "share without a prediction"),
            Share(row_count - int(is_scored[mask].sum()), row_count, weight),
            _TOLERATED_FAULTS,
            _RATIO_LIMITS,
            only_increase=True,
        )


def compare_outputs(
    columns: Iterable[OutputColumn],
    patients: np.ndarray,
    periods: Sequence[Period],
    reference: Mapping[str, Any],
) -> Iterator[Comparison]:
    """Compare `columns`, whose rows belong to `patients`, with the model's `reference` of outputs.

    An output that `reference` lacks gets only its mean in each of `periods`.
    """
    sizes = {
        name: compute_effective_size(patients[mask])
        for name, mask in periods
        if len(np.unique(patients[mask])) >= MIN_CELL_COUNT
    }
    for column in columns:
        summary, is_alert = reference.get(column.label, {}), column.statistic == ALERT_RATE
        expected = summary.get(column.statistic, {}).get(column.name)
        for period, mask in periods:
            if period not in sizes:
                continue
            key = period, column.statistic, column.name, column.statistic.replace("_", " ")
            values, size = column.values[mask], sizes[period]
            share = Share(values.sum(), len(values), size / len(values))
            if not expected:
                yield Comparison(*key, share.fraction, shares=(share,) if is_alert else ())
            elif is_alert:
                total = summary["effective_size"]
                yield compare_shares(key, share, Share(expected[0] * total, total), _RATIO_LIMITS)
            else:
                mean, sd = expected
                yield _compare_mean(key, values, mean, sd, [size, summary["effective_size"]])


def _compare_mean(
    key: tuple[str, str, str, str], values: np.ndarray, mean: float, sd: float, sizes: list[float]
) -> Comparison:
    """Compare the mean of `values` with `mean` and `sd`. `sizes` are those of the two samples."""
    observed = {"mean": float(values.mean()), "sd": float(values.std())}
    shift = compare_means({"mean": mean, "sd": sd}, observed)
    # Risks are skewed, so the larger deviation keeps the test conservative on both sides.
    error = max(sd, observed["sd"], 1e-9) * math.sqrt(sum(1 / size for size in sizes))
    p = 2 * scipy.special.stdtr(max(min(sizes) - 1, 1), -abs(observed["mean"] - mean) / error)
    return Comparison(
        *key, observed["mean"], mean, shift=shift, p=p if abs(shift) >= LARGE_SHIFT else 1.0
    )
