"""The estimate and its conformal prediction interval, fitted on inner held-out rows."""

from dataclasses import asdict, dataclass
from typing import Any, Self, override

import numpy as np
import scipy

from chartfuse.outcomes.base import Calibrator
from chartfuse.outcomes.regression.encoding import encode_numbers
from chartfuse.outcomes.regression.transform import TargetTransform

NOMINAL_COVERAGE = 0.9
_QUANTILES = (0.5, (1 - NOMINAL_COVERAGE) / 2, (1 + NOMINAL_COVERAGE) / 2)
"""In the order of the outputs: the estimate, then the lower and the upper limit."""
# A slope of zero or less would erase or reverse the learner's ranking.
_SLOPE_BOUNDS = (0.01, 100.0)
_MIN_ROWS_FOR_SLOPE = 8
_MIN_ROWS_FOR_QUANTILES = 19
"""With fewer residuals, even the most extreme ones cover less than `NOMINAL_COVERAGE`."""
_MIN_BIN_SIZE, _MAX_BIN_COUNT = 80, 9
_DECIMALS = 9
_MEDIAN_PRIOR_ROWS = 300
"""In a bin of this size, its own median residual has the same weight as that of all rows."""


@dataclass(frozen=True)
class ConformalCalibrator(Calibrator):
    """Adds quantiles of held-out residuals to a rescaled prediction, and inverts `transform`.

    This is Mondrian conformal regression: the quantiles are taken within bins of the prediction, so
    that coverage also holds for low and for high estimates. They are interpolated between the bins.
    The estimate is the conditional median, which minimizes the absolute error.
    """

    transform: TargetTransform
    slope: float
    centers: list[float]
    """The mean rescaled prediction in each bin."""
    offsets: list[list[float]]
    """For each of `_QUANTILES`, the residual in each bin."""
    is_nonnegative: bool
    """Whether outputs are clipped at zero, because no training target was negative."""

    @classmethod
    def fit(cls, transform: TargetTransform, predictions: np.ndarray, values: np.ndarray) -> Self:
        """Fit to the rows that have both `predictions` and target `values` (not NaN).

        With too few such rows for quantiles, the residuals are taken to be normal. With too few
        for a slope, they are taken to vary as much as the targets.
        """
        is_nonnegative = not (values < 0).any()
        is_usable = np.isfinite(values) & np.isfinite(predictions[:, 0])
        scores, targets = predictions[is_usable, 0], transform.apply(values[is_usable])
        slope, centers, offsets = 1.0, [0.0], scipy.special.ndtri([_QUANTILES])
        if len(scores) >= _MIN_ROWS_FOR_SLOPE:
            slope = _fit_slope(scores, targets)
            residuals = targets - slope * scores
            if len(scores) >= _MIN_ROWS_FOR_QUANTILES:
                centers, offsets = _fit_conformal_offsets(slope * scores, residuals)
            else:
                offsets = _fit_student_offsets(residuals)
        return cls(transform, slope, centers, offsets.T.tolist(), is_nonnegative)

    @property
    @override
    def threshold(self) -> None:
        return None

    @override
    def apply(self, predictions: np.ndarray) -> np.ndarray:
        scores = self.slope * predictions[:, 0].astype(np.float64)
        quantiles = [scores + np.interp(scores, self.centers, row) for row in self.offsets]
        values = self.transform.invert(np.column_stack(quantiles))
        # Without rounding, a limit that is a frequent target, such as 7, could be 6.999999999999.
        unit = self.transform.width * self.transform.deviation
        values = values.round(_DECIMALS - int(np.log10(unit)))
        return values.clip(0) if self.is_nonnegative else values

    @override
    def apply_decision_rule(self, calibrated: np.ndarray) -> np.ndarray:
        return encode_numbers(calibrated[:, 0])

    @override
    def compute_local_slope(self, outputs: np.ndarray) -> float:
        return self.slope * float(self.transform.differentiate_inverse(outputs[0]))

    @override
    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "transform"}


def _fit_slope(scores: np.ndarray, targets: np.ndarray) -> float:
    if not np.ptp(scores):
        return 1.0
    centered = scores - scores.mean()
    return float(np.clip(centered @ targets / (centered @ centered), *_SLOPE_BOUNDS))


def _fit_conformal_offsets(
    scores: np.ndarray, residuals: np.ndarray
) -> tuple[list[float], np.ndarray]:
    """Return the mean of `scores` in each bin, and its `_QUANTILES` of `residuals`."""
    bins = _assign_bins(scores)
    masks = [bins == index for index in np.unique(bins)]
    # Of n exchangeable residuals, the kth exceeds a new one with probability k / (n + 1).
    offsets = np.array([np.quantile(residuals[x], _QUANTILES, method="weibull") for x in masks])
    sizes, median = np.sum(masks, axis=1), np.median(residuals)
    medians = median + (offsets[:, 0] - median) * sizes / (sizes + _MEDIAN_PRIOR_ROWS)
    offsets[:, 0] = medians.clip(offsets[:, 1], offsets[:, 2])
    return [float(scores[mask].mean()) for mask in masks], offsets


def _fit_student_offsets(residuals: np.ndarray) -> np.ndarray:
    """Return the `_QUANTILES` of a new residual of a fitted line, as one row."""
    error = residuals.std(ddof=2) * np.sqrt(1 + 2 / len(residuals))
    return residuals.mean() + error * scipy.special.stdtrit(len(residuals) - 2, [_QUANTILES])


def _assign_bins(scores: np.ndarray) -> np.ndarray:
    """Return quantile bins of `scores`. One that ties make small joins the next."""
    bin_count = np.clip(len(scores) // _MIN_BIN_SIZE, 1, _MAX_BIN_COUNT)
    edges: list[float] = []
    for edge in np.quantile(scores, np.arange(1, bin_count) / bin_count):
        size = np.count_nonzero((scores > max(edges, default=-np.inf)) & (scores <= edge))
        if min(size, np.count_nonzero(scores > edge)) >= _MIN_BIN_SIZE / 2:
            edges.append(edge)
    return np.searchsorted(edges, scores)
