"""One class against the rest: its scores, and the sums and regressions behind its metrics.

Each metric is a function of a few sums over the rows. A sparse matrix holds each patient's
contribution to those sums, so one matrix product gives them for a whole block of resamples.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from chartfuse.outcomes.metrics import LabelPredictions

_MAX_POOLING_BIAS = 0.01
_MIN_PROBABILITY = 1e-15
_MAX_ITERATIONS = 40
_TOLERANCE = 1e-6
# An alias is evaluated lazily, so importing this module does not import `scipy.sparse`.
type _SparseMatrix = scipy.sparse.spmatrix


class LogOddsGrid(NamedTuple):
    """Values of the log odds, and each patient's weight at each, as knots by patients."""

    knots: np.ndarray
    weights: _SparseMatrix


class OneVsRest:
    """The class `index` of `predictions` against all other classes.

    The calibration regressions interpolate the log odds between at most `max_knots` values. With
    None they are exact.
    """

    def __init__(
        self, predictions: LabelPredictions, index: int, max_knots: int | None = None
    ) -> None:
        self.predictions, self.index, self._max_knots = predictions, index, max_knots
        self.is_event, self.risk = predictions.y == index, predictions.outputs[:, index]
        names = predictions.output_names
        self.class_name = None if len(names) == 2 else names[index]
        """The `class_name` of its metrics' keys."""

    @property
    def prevalence(self) -> float:
        """The censoring-weighted fraction of rows in the class."""
        return float(np.average(self.is_event, weights=self.predictions.weights))

    @cached_property
    def ranking_scores(self) -> np.ndarray:
        """Scores that are comparable across folds.

        With `ranking_folds`, a score is the weighted fraction of the fold's reference rows that
        have a lower risk.
        """
        folds, weights = self.predictions.ranking_folds, self.predictions.weights
        if folds is None:
            return self.risk
        scores = np.full(len(folds), 0.5)
        for fold in np.unique(folds[self._is_reference]):
            rows = folds == fold
            order = np.argsort(self.risk[rows & self._is_reference])
            reference = self.risk[rows & self._is_reference][order]
            cumulative = np.r_[0, weights[rows & self._is_reference][order].cumsum()]
            below = cumulative[np.searchsorted(reference, self.risk[rows], "left")]
            below_or_tied = cumulative[np.searchsorted(reference, self.risk[rows], "right")]
            scores[rows] = (below + below_or_tied) / (2 * cumulative[-1])
        return scores.round(12)

    @cached_property
    def log_odds(self) -> np.ndarray:
        """The logit of `risk`, clipped to finite values."""
        return scipy.special.logit(
            np.clip(self.risk.astype(np.float64), _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        )

    @cached_property
    def aligned_log_odds(self) -> np.ndarray:
        """`log_odds`, less its mean over the reference rows in each of the `ranking_folds`."""
        if (folds := self.predictions.ranking_folds) is None:
            return self.log_odds
        mass = self.predictions.weights * self._is_reference
        means = np.bincount(folds, self.log_odds * mass) / np.bincount(folds, mass).clip(1e-300)
        return (self.log_odds - means[folds]).round(12)

    @cached_property
    def rank_matrices(self) -> list[_SparseMatrix]:
        """Events, non-events, and non-events tied with an event, each as thresholds by patients.

        The thresholds are the events' scores in descending order: AUROC and average precision
        change at no others.
        """
        thresholds = np.unique(-self.ranking_scores[self.is_event])
        left, right = (
            np.searchsorted(thresholds, -self.ranking_scores, side) for side in ("left", "right")
        )
        return [
            self.predictions.take(rows).sum_by_bin(left[rows], len(thresholds) + 1).tocsr()
            for rows in (self.is_event, ~self.is_event, ~self.is_event & (right > left))
        ]

    @cached_property
    def error_totals(self) -> np.ndarray:
        """Each patient's rows, events, summed risk and summed squared error."""
        event, risk = self.is_event, self.risk
        terms = np.ones(len(risk)), event, risk, (risk - event) ** 2
        return np.array([self.predictions.sum_by_patient(term) for term in terms])

    @cached_property
    def event_totals(self) -> np.ndarray:
        """Each patient's events, and their summed `aligned_log_odds`."""
        terms = self.is_event, self.is_event * self.aligned_log_odds
        return np.array([self.predictions.sum_by_patient(term) for term in terms])

    @cached_property
    def slope_grid(self) -> LogOddsGrid:
        """The grid of `aligned_log_odds`."""
        return self._interpolate_grid(self.aligned_log_odds)

    @cached_property
    def intercept_grid(self) -> LogOddsGrid:
        """The grid of `log_odds`."""
        is_pooled = self.predictions.ranking_folds is None
        return self.slope_grid if is_pooled else self._interpolate_grid(self.log_odds)

    @cached_property
    def _is_reference(self) -> np.ndarray:
        """The reference rows are the more frequent of events and non-events."""
        weights, event = self.predictions.weights, self.is_event
        return ~event if weights @ event <= weights @ ~event else event

    def _interpolate_grid(self, log_odds: np.ndarray) -> LogOddsGrid:
        knots = np.unique(log_odds) if len(log_odds) else np.zeros(1)
        if self._max_knots and len(knots) > self._max_knots:
            knots = np.linspace(knots[0], knots[-1], self._max_knots)
        position = np.interp(log_odds, knots, np.arange(len(knots)))
        lower = position.astype(np.int64)
        upper, fraction = np.minimum(lower + 1, len(knots) - 1), position - lower
        weights = self.predictions.sum_by_bin(lower, len(knots), 1 - fraction)
        return LogOddsGrid(
            knots, weights + self.predictions.sum_by_bin(upper, len(knots), fraction)
        )


@dataclass(frozen=True)
class ResampledContrast:
    """`contrast` under `weights`, patients by resamples. It caches the sums that metrics share."""

    contrast: OneVsRest
    weights: np.ndarray

    @cached_property
    def rank_counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Thresholds by resamples: events at the threshold, true positives and false positives."""
        events, non_events = (matrix @ self.weights for matrix in self.contrast.rank_matrices[:2])
        return events, events.cumsum(axis=0), non_events.cumsum(axis=0)

    @cached_property
    def error_sums(self) -> np.ndarray:
        """`OneVsRest.error_totals`, summed over each resample."""
        return self.contrast.error_totals @ self.weights

    @cached_property
    def event_sums(self) -> np.ndarray:
        """`OneVsRest.event_totals`, summed over each resample."""
        return self.contrast.event_totals @ self.weights

    @cached_property
    def slope_counts(self) -> np.ndarray:
        """The rows at each knot of `OneVsRest.slope_grid`, as knots by resamples."""
        return self.contrast.slope_grid.weights @ self.weights


def build_one_vs_rest(
    predictions: LabelPredictions, max_knots: int | None = None
) -> list[OneVsRest]:
    """Return a contrast with `max_knots` for each class of `predictions`, or the second of two."""
    class_count = len(predictions.output_names)
    indices = [1] if class_count == 2 else range(class_count)
    return [OneVsRest(predictions, index, max_knots) for index in indices]


def select_ranking_folds(
    y: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> np.ndarray | None:
    """Return each row's fold index if rows must be ranked within `folds`, or else None.

    A fold with more than its share of a class was trained on less of it, so its model predicts that
    class less often. Ranking the folds together then scores below chance on pure noise. The result
    depends only on the class indices `y` and the row `weights`, so it is the same for every method.
    """
    fold_names, indices = np.unique(folds, return_inverse=True)
    classes = np.unique(y)
    if len(fold_names) < 2 or len(classes) < 2:
        return None
    cases = np.array([np.bincount(indices, weights * (y == index)) for index in classes])
    controls = cases.sum(axis=0) - cases
    is_rare = cases.sum(axis=1, keepdims=True) <= controls.sum(axis=1, keepdims=True)
    if not np.where(is_rare, controls > 1e-9, cases > 0).all():
        return None  # As in leave-one-out, some fold has no reference rows.
    prevalence = cases / cases.sum(axis=0)
    order = np.sign((prevalence[:, :, None] - prevalence[:, None, :]).round(12))
    # The distance of the AUROC from 0.5 when each row's score is its own fold's prevalence.
    bias = np.einsum("ck,ckl,cl->c", cases, order, controls) / 2
    bias /= cases.sum(axis=1) * controls.sum(axis=1)
    return indices if bias.max() > _MAX_POOLING_BIAS else None


def fit_intercept(knots: np.ndarray, counts: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Return the intercept that explains `events` from `counts` at `knots`, with a slope of 1.

    `knots` are values of the log odds, `counts` has the rows at each as knots by resamples, and
    `events` has the events of each resample. A fit that does not converge, as when the classes are
    separable, gives NaN.
    """
    intercept = np.where(np.isfinite(scipy.special.logit(events / counts.sum(axis=0))), 0.0, np.nan)
    for _ in range(_MAX_ITERATIONS):
        risk = scipy.special.expit(knots[:, None] + intercept)
        expected = counts * risk
        step = (events - expected.sum(axis=0)) / (expected * (1 - risk)).sum(axis=0)
        intercept += np.clip(step, -1, 1)
        if not (np.abs(step) > _TOLERANCE).any():
            break
    return np.where(np.abs(step) <= _TOLERANCE, intercept, np.nan)


def fit_slope(
    knots: np.ndarray, counts: np.ndarray, events: np.ndarray, event_log_odds: np.ndarray
) -> np.ndarray:
    """Return the slope that explains `events` from `counts` at `knots`, by Newton's method.

    `event_log_odds` is the sum of the log odds over the events. `fit_intercept` describes the other
    parameters, and when the result is NaN.
    """
    results = np.full(len(events), np.nan)
    powers = np.array([np.ones_like(knots), knots, knots**2])
    intercept, slope = scipy.special.logit(events / counts.sum(axis=0)), np.zeros(len(events))
    active = np.flatnonzero(np.isfinite(intercept) & (len(knots) > 1))
    for _ in range(_MAX_ITERATIONS):
        if not len(active):
            break
        risk = scipy.special.expit(knots[:, None] * slope[active] + intercept[active])
        expected = counts[:, active] * risk
        gradient = np.array([events[active], event_log_odds[active]]) - powers[:2] @ expected
        # The entries of the Hessian are the first three moments of the knots.
        mass, first, second = powers @ (expected * (1 - risk))
        step = (mass * gradient[1] - first * gradient[0]) / (mass * second - first**2)
        slope[active] += step
        intercept[active] += (gradient[0] - first * step) / mass
        converged = active[np.abs(step) <= _TOLERANCE]
        results[converged] = slope[converged]
        active = active[np.abs(step) > _TOLERANCE]
    return results
