"""The monotone transform under which a numeric target is roughly standard normal."""

from dataclasses import dataclass

import numpy as np

_ORIGIN_QUANTILES = (0.02, 0.5, 0.98)
_RELATIVE_WIDTHS = (0.1, 0.3, 1.0, 3.0)
_LINEAR_RELATIVE_WIDTH = 1e4
_MIN_LOG_LIKELIHOOD_GAIN = 0.05
"""Per row. A smaller gain does not justify bending a relation that may be linear."""
_MAX_STANDARD_SCORE = 10.0
"""The inverse grows exponentially, so extrapolation stops this far from the mean."""


@dataclass(frozen=True)
class TargetTransform:
    """`(arcsinh((value - origin) / width) - mean) / deviation`, as in Johnson's SU distribution.

    It is linear within `width` of `origin` and logarithmic beyond, which shortens long tails.
    """

    origin: float
    width: float
    mean: float
    deviation: float

    @classmethod
    def fit(cls, values: np.ndarray) -> "TargetTransform":
        """Choose `origin` and `width` from a grid, by the Gaussian likelihood of `values`."""
        median = np.median(values)
        distances = np.abs(values - median)
        spread = np.median(distances[distances > 0]) if distances.any() else 1.0

        def fit_moments(origin: float, relative_width: float) -> "TargetTransform":
            width = float(relative_width * spread)
            scores = np.arcsinh((values - origin) / width)
            return cls(float(origin), width, float(scores.mean()), float(scores.std()) or 1.0)

        def compute_log_likelihood(transform: "TargetTransform") -> float:
            return -float(np.log(transform.differentiate_inverse(values)).mean())

        candidates = [
            fit_moments(origin, relative_width)
            for origin in np.quantile(values, _ORIGIN_QUANTILES)
            for relative_width in _RELATIVE_WIDTHS
        ]
        best = max(candidates, key=compute_log_likelihood)
        linear = fit_moments(values.mean(), _LINEAR_RELATIVE_WIDTH)
        gain = compute_log_likelihood(best) - compute_log_likelihood(linear)
        return best if gain > _MIN_LOG_LIKELIHOOD_GAIN else linear

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return the standard scores of `values`."""
        return (np.arcsinh((values - self.origin) / self.width) - self.mean) / self.deviation

    def invert(self, scores: np.ndarray) -> np.ndarray:
        """Return the values that have the standard `scores`."""
        scores = np.clip(scores, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
        return self.origin + self.width * np.sinh(self.mean + self.deviation * scores)

    def differentiate_inverse(self, values: np.ndarray) -> np.ndarray:
        """Return the change in value for each unit of standard score, at `values`."""
        return self.deviation * np.hypot(self.width, values - self.origin)
