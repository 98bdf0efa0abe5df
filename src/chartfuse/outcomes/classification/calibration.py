"""Calibration of class probabilities, and the decision rule, fitted on inner held-out rows."""

from dataclasses import dataclass, replace
from typing import Any, Self, override

import numpy as np
import scipy

from chartfuse.labels.targets import UNKNOWN
from chartfuse.outcomes.base import Calibrator
from chartfuse.outcomes.classification.objective import compute_log_softmax

MIN_EVENTS_FOR_SLOPE = 10
# A slope of zero or less would erase or reverse the learner's ranking.
_SLOPE_BOUNDS = (0.01, 100.0)
_MIN_PROBABILITY = 1e-15


@dataclass(frozen=True)
class SoftmaxCalibrator(Calibrator):
    """`softmax(slope * log(p) + offsets)`, which for two classes is Platt scaling."""

    slope: float
    offsets: np.ndarray
    weights: np.ndarray
    """The decision weight of each class. The class with the highest weighted risk is predicted."""
    cutoff: float | None = None
    """If set, the second of two classes is predicted from this risk on, whatever `weights` say."""

    @classmethod
    def fit(
        cls, probabilities: np.ndarray, y: np.ndarray, row_weights: np.ndarray | None = None
    ) -> Self:
        """Fit to the rows that have both `probabilities` (not NaN) and `y` (not negative).

        `row_weights` are censoring weights with a mean of 1; None means all ones. With fewer than
        `MIN_EVENTS_FOR_SLOPE` rows outside the most frequent class, only the offsets are fitted.
        """
        class_count = probabilities.shape[1]
        row_weights = np.ones(len(y)) if row_weights is None else row_weights
        prevalence = _compute_prevalence(y, row_weights, class_count)
        is_usable = (y >= 0) & np.isfinite(probabilities).all(axis=1)
        if not is_usable.any():
            return cls(1.0, np.zeros(class_count), np.ones(class_count))
        scores, one_hot = _compute_logs(probabilities[is_usable]), np.eye(class_count)[y[is_usable]]
        event_count = len(one_hot) - one_hot.sum(axis=0).max()
        slope_bounds = (1.0, 1.0) if event_count < MIN_EVENTS_FOR_SLOPE else _SLOPE_BOUNDS
        # Label smoothing by one pseudo-observation at the training prevalence keeps the fit finite
        # when the classes are separable or one is absent.
        smoothed = one_hot + (prevalence - one_hot) / (len(one_hot) + 1)
        row_weights = row_weights[is_usable, None]
        slope, offsets = _fit_scaling(scores, smoothed, row_weights, slope_bounds)
        risks = np.exp(compute_log_softmax(slope * scores + offsets))
        return cls(slope, offsets, _fit_decision_weights(risks, one_hot, row_weights, prevalence))

    @classmethod
    def fit_decision_rule(cls, risks: np.ndarray, y: np.ndarray, row_weights: np.ndarray) -> Self:
        """Return the identity, with the decision rule for `risks` of `y` under `row_weights`."""
        class_count = risks.shape[1]
        prevalence = _compute_prevalence(y, row_weights, class_count)
        one_hot = np.eye(class_count)[y]
        weights = _fit_decision_weights(risks, one_hot, row_weights[:, None], prevalence)
        return cls(1.0, np.zeros(class_count), weights)

    @override
    def with_threshold(self, threshold: float) -> Self:
        return replace(self, cutoff=threshold) if len(self.weights) == 2 else self

    @property
    @override
    def threshold(self) -> float | None:
        if self.cutoff is not None:
            return self.cutoff
        return float(self.weights[0] / self.weights.sum()) if len(self.weights) == 2 else None

    @override
    def apply(self, predictions: np.ndarray) -> np.ndarray:
        return np.exp(compute_log_softmax(self.slope * _compute_logs(predictions) + self.offsets))

    @override
    def apply_decision_rule(self, calibrated: np.ndarray) -> np.ndarray:
        class_indices = np.argmax(calibrated * self.weights, axis=1)
        if self.cutoff is not None:
            class_indices = (calibrated[:, 1] >= self.cutoff).astype(np.int64)
        return np.where(np.isnan(calibrated[:, 0]), UNKNOWN, class_indices)

    @override
    def to_json(self) -> dict[str, Any]:
        return {
            "slope": self.slope,
            "offsets": self.offsets.tolist(),
            "weights": self.weights.tolist(),
        } | ({} if self.cutoff is None else {"cutoff": self.cutoff})


def _compute_prevalence(y: np.ndarray, row_weights: np.ndarray, class_count: int) -> np.ndarray:
    counts = np.bincount(y[y >= 0], row_weights[y >= 0], minlength=class_count) + 0.5
    return counts / counts.sum()


def _compute_logs(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY, dtype=np.float64))


def _fit_scaling(
    scores: np.ndarray,
    targets: np.ndarray,
    row_weights: np.ndarray,
    slope_bounds: tuple[float, float],
) -> tuple[float, np.ndarray]:
    """Return the slope and offsets that minimize the cross-entropy against the soft `targets`."""
    means = scores.mean(axis=0)
    centered = scores - means

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_risks = compute_log_softmax(parameters[0] * centered + parameters[1:])
        residuals = row_weights * (np.exp(log_risks) - targets)
        gradient = np.r_[(residuals * centered).sum(), residuals.sum(axis=0)]
        return -(row_weights * targets * log_risks).sum(), gradient

    solution = scipy.optimize.minimize(
        compute_loss_and_gradient,
        np.r_[1.0, np.log(targets.mean(axis=0))],
        jac=True,
        method="L-BFGS-B",
        bounds=[slope_bounds, *[(None, None)] * len(means)],
        options={"ftol": 1e-14, "gtol": 1e-8},
    ).x
    return float(solution[0]), solution[1:] - solution[0] * means


def _fit_decision_weights(
    risks: np.ndarray, one_hot: np.ndarray, row_weights: np.ndarray, prevalence: np.ndarray
) -> np.ndarray:
    """Return the weights `prevalence ** -power`, for `power` in [0, 1], with the best macro F1.

    A row's target is the mean of `one_hot` and `risks`, so that no single event sets the threshold.
    """
    targets = (one_hot + risks) / 2

    def compute_macro_f1(weights: np.ndarray) -> float:
        predicted = np.eye(len(weights))[np.argmax(risks * weights, axis=1)]
        true_positives = (row_weights * predicted * targets).sum(axis=0)
        totals = (row_weights * (predicted + targets)).sum(axis=0)
        return float(np.mean(2 * true_positives / np.maximum(totals, 1e-300)))

    return max((prevalence**-power for power in np.linspace(0, 1, 41)), key=compute_macro_f1)
