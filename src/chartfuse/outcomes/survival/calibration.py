"""Calibration of log hazard ratios into cumulative incidences, fitted on inner held-out rows."""

from dataclasses import dataclass
from typing import Any, Self, override

import numpy as np
import scipy

from chartfuse.labels.targets import UNKNOWN
from chartfuse.outcomes.base import Calibrator
from chartfuse.outcomes.survival.baseline import PRIOR_EVENT_COUNT, TimeGrid
from chartfuse.outcomes.survival.encoding import encode_event_times

# A slope of zero or less would erase or reverse the learner's ranking.
_SLOPE_BOUNDS = (0.01, 100.0)
# The standard deviations of a slope's prior: shared by all, by one cause's periods, and its own.
_SHARED_SLOPE_SD, _CAUSE_SLOPE_SD, _PERIOD_SLOPE_SD = 1.0, 0.2, 0.2
_MAX_SCORE = 8.0


@dataclass(frozen=True, eq=False)
class HazardCalibrator(Calibrator):
    """A Cox model of each cause on the learner's score, with a slope for each period of `grid`."""

    grid: TimeGrid
    centers: np.ndarray
    """Causes by periods: the scores at which `hazards` apply."""
    slopes: np.ndarray
    """Causes by periods."""
    hazards: np.ndarray
    """Causes by intervals."""
    slope: float
    """The mean of `slopes`, weighted by the events."""

    @classmethod
    def fit(
        cls, grid: TimeGrid, hazards: np.ndarray, predictions: np.ndarray, y: np.ndarray
    ) -> Self:
        """Fit to the rows that have both `predictions` (not NaN) and `y` (not negative).

        `hazards` are the baseline of the predictions, and the prior of the calibrated hazards.
        """
        is_usable = (y != UNKNOWN) & np.isfinite(predictions).all(axis=1)
        masks = grid.period_masks
        shape = len(hazards), masks.shape[1]
        if not is_usable.any():
            return cls(grid, np.zeros(shape), np.ones(shape), hazards, 1.0)
        scores = predictions[is_usable].reshape(-1, *shape).astype(np.float64)
        centers = scores.mean(axis=0)
        scores = (scores - centers).clip(-_MAX_SCORE, _MAX_SCORE)
        exposures, intervals, statuses = grid.split_follow_up(y[is_usable])
        event_counts = grid.count_events(intervals, statuses, len(hazards)) + PRIOR_EVENT_COUNT
        rows = np.flatnonzero(statuses > 0)
        cells, event_scores = (statuses[rows] - 1, grid.periods[intervals[rows]]), np.zeros(shape)
        np.add.at(event_scores, cells, scores[rows, *cells])
        precision = _compute_prior_precision(*shape)

        def sum_exposures(values: np.ndarray) -> np.ndarray:
            sums = (values.reshape(len(values), -1).T @ exposures).reshape(*shape, -1)
            return np.einsum("kpj,jp->kj", sums, masks)

        def fit_hazards(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            ratios = np.exp(np.minimum(slopes * scores, 100))
            return event_counts / (sum_exposures(ratios) + PRIOR_EVENT_COUNT / hazards), ratios

        def compute_profile_loss(slopes: np.ndarray) -> tuple[float, np.ndarray]:
            fitted_hazards, ratios = fit_hazards(slopes.reshape(shape))
            gradient = (fitted_hazards * sum_exposures(ratios * scores)) @ masks - event_scores
            prior_gradient = precision @ (slopes - 1)
            loss = -(event_counts * np.log(fitted_hazards)).sum() - event_scores.ravel() @ slopes
            return loss + (slopes - 1) @ prior_gradient / 2, gradient.ravel() + prior_gradient

        slopes = scipy.optimize.minimize(
            compute_profile_loss,
            np.ones(centers.size),
            jac=True,
            method="L-BFGS-B",
            bounds=[_SLOPE_BOUNDS] * centers.size,
            options={"ftol": 1e-14},
        ).x.reshape(shape)
        mean_slope = float(np.average(slopes, weights=event_counts @ masks))
        return cls(grid, centers, slopes, fit_hazards(slopes)[0], mean_slope)

    @classmethod
    def from_json(cls, grid: TimeGrid, parameters: dict[str, Any]) -> Self:
        """Return the calibrator on `grid` whose `to_json` returned `parameters`."""
        centers, slopes, hazards = (
            np.array(parameters[name]) for name in ("centers", "slopes", "hazards")
        )
        return cls(grid, centers, slopes, hazards, parameters["slope"])

    @property
    @override
    def threshold(self) -> None:
        return None

    @override
    def apply(self, predictions: np.ndarray) -> np.ndarray:
        scores = predictions.reshape(len(predictions), *self.centers.shape) - self.centers
        log_ratios = self.slopes * scores.clip(-_MAX_SCORE, _MAX_SCORE)
        incidences = self.grid.compute_incidences(self.hazards, log_ratios)
        return incidences.reshape(-1, incidences.shape[1] * incidences.shape[2])

    @override
    def apply_decision_rule(self, calibrated: np.ndarray) -> np.ndarray:
        """Return the likeliest status at the last horizon."""
        last_horizon = self.grid.edges[np.searchsorted(self.grid.periods, self.grid.periods[-1])]
        states = select_likeliest_states(calibrated, len(self.hazards))[:, -1]
        return encode_event_times(np.full(len(states), round(last_horizon)), states)

    @override
    def to_json(self) -> dict[str, Any]:
        return {
            "centers": self.centers.tolist(),
            "slopes": self.slopes.tolist(),
            "hazards": self.hazards.tolist(),
            "slope": self.slope,
        }


def select_likeliest_states(calibrated: np.ndarray, cause_count: int) -> np.ndarray:
    """Return rows by horizons: the likeliest status in `calibrated`; `UNKNOWN` for a NaN row."""
    incidences = calibrated.reshape(-1, cause_count, calibrated.shape[1] // cause_count)
    survival = 1 - incidences.sum(axis=1, keepdims=True)
    states = np.concatenate([survival, incidences], axis=1).argmax(axis=1)
    return np.where(np.isnan(survival[:, 0]), UNKNOWN, states)


def _compute_prior_precision(cause_count: int, period_count: int) -> np.ndarray:
    is_same_cause = np.kron(np.eye(cause_count), np.ones((period_count, period_count)))
    covariance = _SHARED_SLOPE_SD**2 + _CAUSE_SLOPE_SD**2 * is_same_cause
    return np.linalg.inv(covariance + _PERIOD_SLOPE_SD**2 * np.eye(len(covariance)))
