"""The likelihood of piecewise exponential cause-specific hazards."""

from typing import TYPE_CHECKING, NamedTuple, override

import numpy as np

from chartfuse.outcomes.objective import HessianProduct, Objective
from chartfuse.outcomes.survival.baseline import TimeGrid

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LOG_RATIO = 15.0
"""Beyond it the exponential continues as a line, so that a diverging step has a finite loss."""
_MAX_CACHED_TARGETS = 16
_TREND_SCALE = 0.4
"""Below 1, a penalty shrinks the change of an effect over time more than the effect itself."""


class _Counts(NamedTuple):
    """Rows by raw scores: the events that the baseline expects, and those that were observed."""

    expected: np.ndarray
    observed: np.ndarray
    constants: np.ndarray
    """The term of each row's loss that makes it non-negative."""


class HazardLikelihood(Objective):
    """The objective for the baseline `hazards`, which are causes by the intervals of `grid`.

    A raw score is a log hazard ratio against the baseline, and so is a prediction. There is one
    for each cause and period, with the periods of one cause adjacent. The compact form has one for
    each cause, which makes the hazards proportional. If `has_trend`, it has a second for each
    cause: a linear change over the periods.
    """

    def __init__(self, grid: TimeGrid, hazards: np.ndarray, *, has_trend: bool = False) -> None:
        self._grid, self._hazards, self._has_trend = grid, hazards, has_trend
        self._cause_count, self._period_count = len(hazards), int(grid.periods[-1]) + 1
        trend = _TREND_SCALE * np.linspace(-1, 1, self._period_count)
        self._trend_basis = np.kron(np.eye(len(hazards)), [np.ones_like(trend), trend]).astype(
            np.float32
        )
        self._cache: dict[tuple[int, int], tuple[np.ndarray, _Counts]] = {}

    @property
    @override
    def output_width(self) -> int:
        return self._cause_count * self._period_count

    @property
    @override
    def compact_width(self) -> int:
        return self._cause_count * (2 if self._has_trend else 1)

    @property
    @override
    def flexible_objective(self) -> Objective:
        # With one horizon, a trend would only set it apart from the follow-up after it.
        return HazardLikelihood(self._grid, self._hazards, has_trend=self._period_count > 2)

    @override
    def apply_link(self, predictions: np.ndarray, floor: float = 1e-7) -> np.ndarray:
        return predictions

    @override
    def apply_inverse_link(self, raw_scores: np.ndarray) -> np.ndarray:
        return self.expand_scores(raw_scores)

    @override
    def expand_scores(self, raw_scores: np.ndarray) -> np.ndarray:
        if self._is_trend(raw_scores):
            return _multiply_last_axis(raw_scores, self._trend_basis)
        return np.repeat(raw_scores, self.output_width // raw_scores.shape[-1], axis=-1)

    @override
    def compress_scores(self, raw_scores: np.ndarray) -> np.ndarray:
        return raw_scores.reshape(len(raw_scores), self._cause_count, -1).mean(axis=2)

    @override
    def compute_baseline_scores(self, y: np.ndarray) -> np.ndarray:
        return np.zeros(self.output_width, np.float32)

    @override
    def compute_loss(self, raw_scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        raw_scores = self.expand_scores(raw_scores) if self._is_trend(raw_scores) else raw_scores
        counts = self._get_counts(y, raw_scores)
        terms = counts.expected * _compute_ratios(raw_scores) - counts.observed * raw_scores
        return np.einsum("...k->...", terms) + counts.constants

    @override
    def compute_derivatives(
        self, raw_scores: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, HessianProduct]:
        if self._is_trend(raw_scores):
            gradient, multiply = self.compute_derivatives(
                self.expand_scores(raw_scores), y, weights
            )
            basis = self._trend_basis.T
            return _multiply_last_axis(gradient, basis), lambda direction: _multiply_last_axis(
                multiply(self.expand_scores(direction)), basis
            )
        gradient, curvature = self.compute_gradient_and_curvature(raw_scores, y)
        weighted_curvature = weights * curvature
        return weights * gradient, lambda direction: weighted_curvature * direction

    @override
    def compute_gradient_and_curvature(
        self, raw_scores: np.ndarray, y: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._is_trend(raw_scores):
            derivatives = self.compute_gradient_and_curvature(self.expand_scores(raw_scores), y)
            return derivatives[0] @ self._trend_basis.T, derivatives[1] @ self._trend_basis.T**2
        counts = self._get_counts(y, raw_scores)
        expected = counts.expected * np.exp(np.minimum(raw_scores, _MAX_LOG_RATIO))
        return expected - counts.observed, expected

    @override
    def compute_loss_and_gradient(
        self, raw_scores: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        gradient, _ = self.compute_gradient_and_curvature(raw_scores, y)
        return float(weights @ self.compute_loss(raw_scores, y)), weights[:, None] * gradient

    @override
    def compute_torch_loss(self, raw_scores: "Tensor", y: "Tensor") -> "Tensor":
        counts = self._count_events(y.numpy(force=True), raw_scores.shape[-1])
        expected, observed, constants = map(raw_scores.new_tensor, counts)
        capped = raw_scores.clamp(max=_MAX_LOG_RATIO)
        ratios = capped.exp() * (1 + (raw_scores - capped))
        return (expected * ratios - observed * raw_scores).sum(dim=-1) + constants

    @override
    def compute_output_effects(self, score_effects: np.ndarray, output_index: int) -> np.ndarray:
        """Return the effects on the cause's log hazard, averaged until the output's horizon."""
        cause, horizon = divmod(output_index, self._period_count - 1)
        effects = self.expand_scores(score_effects).reshape(
            -1, self._cause_count, self._period_count
        )
        weights = (self._hazards[cause] @ self._grid.period_masks)[: horizon + 1]
        return effects[:, cause, : horizon + 1] @ weights / weights.sum()

    def _is_trend(self, raw_scores: np.ndarray) -> bool:
        return self._cause_count < raw_scores.shape[-1] < self.output_width

    def _get_counts(self, y: np.ndarray, raw_scores: np.ndarray) -> _Counts:
        """Return the counts of `y`, shaped to broadcast against `raw_scores`.

        They are cached, because a solver passes the same array `y` in each of its steps.
        """
        key = id(y), raw_scores.shape[-1]
        cached_y, counts = self._cache.get(key, (None, None))
        if cached_y is not y or counts is None:
            if len(self._cache) >= _MAX_CACHED_TARGETS:
                self._cache.clear()
            counts = self._count_events(y, raw_scores.shape[-1])
            self._cache[key] = y, counts
        fit_axes = tuple(range(1, raw_scores.ndim - 1))
        return _Counts(*(np.expand_dims(array, fit_axes) for array in counts))

    def _count_events(self, y: np.ndarray, width: int) -> _Counts:
        exposures, intervals, statuses = self._grid.split_follow_up(y)
        is_compact = width == self._cause_count
        masks = np.ones((exposures.shape[1], 1)) if is_compact else self._grid.period_masks
        expected = exposures @ np.hstack([row[:, None] * masks for row in self._hazards])
        rows = np.flatnonzero(statuses > 0)
        columns = (statuses[rows] - 1) * masks.shape[1] + masks.argmax(axis=1)[intervals[rows]]
        observed, constants = np.zeros(expected.shape, np.float32), np.zeros(len(y), np.float32)
        observed[rows, columns], constants[rows] = 1, -np.log(expected[rows, columns])
        return _Counts(expected.astype(np.float32), observed, constants)


def _multiply_last_axis(array: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Equal to `array @ matrix`, but in one product instead of one for each row."""
    return (array.reshape(-1, len(matrix)) @ matrix).reshape(*array.shape[:-1], matrix.shape[1])


def _compute_ratios(log_ratios: np.ndarray) -> np.ndarray:
    if not log_ratios.max(initial=0) > _MAX_LOG_RATIO:
        return np.exp(log_ratios)
    capped = np.minimum(log_ratios, _MAX_LOG_RATIO)
    return np.exp(capped) * (1 + (log_ratios - capped))
