"""Predicted against observed values, in groups that are large enough to share."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy

from chartfuse.outcomes.metrics import LabelPredictions
from chartfuse.outcomes.plots import Curve, LinePlot, round_limits
from chartfuse.outcomes.regression.encoding import decode_numbers

MIN_GROUP_PATIENTS = 20
_MAX_GROUP_COUNT = 10


class GroupedPredictions(NamedTuple):
    """Statistics of groups of rows with similar estimates. Each array has a column for each."""

    outputs: np.ndarray
    """The mean estimate, lower limit and upper limit."""
    quartiles: np.ndarray
    """The three quartiles of the observed values."""


def group_predictions(predictions: LabelPredictions) -> GroupedPredictions | None:
    """Summarize groups of at least `MIN_GROUP_PATIENTS` patients; None if there are too few."""
    values, order = decode_numbers(predictions.y), predictions.outputs[:, 0].argsort(stable=True)
    for group_count in range(_MAX_GROUP_COUNT, 0, -1):
        groups = np.array_split(order, group_count)
        if all(len(np.unique(predictions.patients[rows])) >= MIN_GROUP_PATIENTS for rows in groups):
            return GroupedPredictions(
                np.column_stack([predictions.outputs[rows].mean(axis=0) for rows in groups]),
                np.column_stack([_estimate_quartiles(values[rows]) for rows in groups]),
            )
    return None


def _estimate_quartiles(values: np.ndarray) -> np.ndarray:
    """Harrell and Davis's estimator averages many rows, so no quartile is one patient's value."""
    levels, size = np.array([[0.25], [0.5], [0.75]]), len(values) + 1
    cumulative = scipy.special.betainc(size * levels, size * (1 - levels), np.linspace(0, 1, size))
    return np.diff(cumulative) @ np.sort(values)


def plot_groups(name: str, by_method: Mapping[str, GroupedPredictions]) -> list[LinePlot]:
    """Plot the medians of all of `by_method`, and the intervals of the first, for label `name`."""
    first_method, first = next(iter(by_method.items()))
    medians = [
        Curve(
            method,
            groups.outputs[0],
            groups.quartiles[1],
            has_markers=True,
            error_bars=(groups.quartiles[0], groups.quartiles[2]) if groups is first else None,
        )
        for method, groups in by_method.items()
    ]
    values = np.concatenate([*first.quartiles, *(np.r_[curve.x, curve.y] for curve in medians)])
    limits = round_limits(values.min(), values.max())
    x_axis, diagonal = (f"Predicted {name}", *limits), np.array(limits)
    estimates, low, high = first.outputs
    return [
        LinePlot(
            "(a) Predicted against observed",
            [*medians, Curve("ideal", diagonal, diagonal, is_reference=True)],
            x_axis,
            (f"Observed {name}", *limits),
        ),
        LinePlot(
            "(b) Prediction intervals",
            [Curve(first_method, estimates, estimates, has_markers=True, error_bars=(low, high))],
            x_axis,
            ("Mean 90% interval", *round_limits(low.min(), high.max())),
        ),
    ]
