"""Rules that choose a threshold on a risk, and the operating points that they give."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chartfuse.labels.settings import ThresholdRule
from chartfuse.labels.targets import Targets
from chartfuse.outcomes.registry import get_outcome

DEFAULT_RULE = "macro_f1"
"""The name of the rule by which a calibrator of two classes chooses its own threshold."""
_STANDARD_RULES = (
    *(ThresholdRule("flag_share", share) for share in (0.01, 0.05, 0.1, 0.2)),
    *(ThresholdRule("sensitivity", sensitivity) for sensitivity in (0.8, 0.9, 0.95)),
    *(ThresholdRule("threshold", risk) for risk in (0.05, 0.1, 0.2, 0.5)),
)
_MIN_RECENT_FRACTION, _MIN_RECENT_FLAGS = 1 / 3, 200
"""The case mix drifts, so a share is counted on the latest rows, if they give a precise one."""


class OperatingPoint(NamedTuple):
    """A threshold on one output. A risk at or above it is flagged. Stored as a JSON list."""

    output_index: int
    rule: str
    target: float | None
    threshold: float
    is_chosen: bool
    """Whether the model applies it."""


def fit_operating_points(
    targets: Targets,
    rule: ThresholdRule | None,
    risks: np.ndarray,
    default_threshold: float | None,
    share_risks: np.ndarray | None = None,
) -> list[OperatingPoint]:
    """Return the point of the study's `rule` and of each standard rule, for each risk of a label.

    `targets` has only that label, and `risks` are its calibrated held-out predictions. NaN and
    unknown rows are skipped. `default_threshold` is the calibrator's, which applies if there is no
    `rule`. A share is counted on any `share_risks`, which are other predictions for the same rows.
    """
    outcome, points = get_outcome(targets.labels[0]), []
    rows = np.flatnonzero(targets.is_known[:, 0] & np.isfinite(risks).all(axis=1))
    if targets.times is not None and not np.isnat(targets.times[rows]).any():
        rows = rows[np.argsort(targets.times[rows], kind="stable")]
        times = targets.times[rows]
    else:
        times = np.zeros(len(rows))
    weights = targets.get_training_weights()[rows, 0]
    for output in outcome.evaluated_outputs if outcome.predicts_risks else ():
        column = output.column
        if default_threshold is not None:
            points.append(OperatingPoint(column, DEFAULT_RULE, None, default_threshold, not rule))
        is_case, censoring_weights = outcome.observe_output(targets.y[rows, 0], output)
        cuts, found = _accumulate(risks[rows, column], weights * censoring_weights * is_case)
        for name, target in sorted({*_STANDARD_RULES, *filter(None, [rule])}):
            threshold = target
            if name == "flag_share":
                counted = (risks if share_risks is None else share_risks)[rows, column]
                threshold = _match_share(target, counted, weights, times)
            elif name == "sensitivity":
                is_enough = found >= (target - 1e-9) * found[-1]
                threshold = float(cuts[is_enough.argmax()]) if found[-1] else 0.0
            points.append(OperatingPoint(column, name, target, threshold, (name, target) == rule))
    return points


def flag_risks(points: Sequence[OperatingPoint], risks: np.ndarray) -> np.ndarray:
    """Return 1 where `risks`, rows by outputs, reach the chosen one of `points`, and else 0.

    The result is NaN for a NaN risk, and for an output that has no chosen point.
    """
    thresholds = np.full(risks.shape[1], np.nan)
    for point in points:
        if point.is_chosen:
            thresholds[point.output_index] = point.threshold
    return np.heaviside(risks - thresholds, 1)


def _match_share(share: float, risks: np.ndarray, weights: np.ndarray, times: np.ndarray) -> float:
    """Return the threshold that flags nearest to `share` of the latest rows, by sorted `times`."""
    size = max(len(times) * _MIN_RECENT_FRACTION, _MIN_RECENT_FLAGS / min(share, 1 - share))
    start = np.searchsorted(times, times[-int(size)]) if size < len(times) else 0
    cuts, flagged = _accumulate(risks[start:], weights[start:])
    return float(cuts[np.abs(flagged - share * flagged[-1]).argmin()])


def _accumulate(risks: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return descending thresholds, and the sum of the `weights` of the `risks` above each.

    A threshold lies between two risks, so it is no patient's own.
    """
    levels, ranks = np.unique(-risks, return_inverse=True)
    cuts = (np.r_[1, -levels] + np.r_[-levels, 0]) / 2
    return cuts, np.r_[0, np.bincount(ranks, weights).cumsum()]
