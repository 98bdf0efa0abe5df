"""Squared error on the standard scores of a numeric target."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, override

import numpy as np

from chartfuse.outcomes.objective import HessianProduct, Objective
from chartfuse.outcomes.regression.encoding import decode_numbers
from chartfuse.outcomes.regression.transform import TargetTransform

if TYPE_CHECKING:
    from torch import Tensor

_LINK_SCALE = 2.0
"""It gives the loss the curvature of a logistic loss, for which the heads' penalties are set."""
_CURVATURE = _LINK_SCALE**-2


@dataclass(frozen=True)
class SquaredError(Objective):
    """A prediction is the expected standard score of the target, under `transform`."""

    transform: TargetTransform
    output_width = compact_width = 1

    @override
    def apply_link(self, predictions: np.ndarray, floor: float = 1e-7) -> np.ndarray:
        return predictions * _LINK_SCALE

    @override
    def apply_inverse_link(self, raw_scores: np.ndarray) -> np.ndarray:
        return raw_scores / _LINK_SCALE

    @override
    def expand_scores(self, raw_scores: np.ndarray) -> np.ndarray:
        return raw_scores

    @override
    def compute_baseline_scores(self, y: np.ndarray) -> np.ndarray:
        return np.zeros(1, np.float32)

    @override
    def compute_loss(self, raw_scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _CURVATURE / 2 * self._compute_residuals(raw_scores, y)[..., 0] ** 2

    @override
    def compute_derivatives(
        self, raw_scores: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, HessianProduct]:
        curvatures = np.broadcast_to(_CURVATURE * weights, raw_scores.shape)
        gradient = curvatures * self._compute_residuals(raw_scores, y)
        return gradient, lambda direction: curvatures * direction

    @override
    def compute_loss_and_gradient(
        self, raw_scores: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        gradient, _ = self.compute_derivatives(raw_scores, y, weights[:, None])
        return float(weights @ self.compute_loss(raw_scores, y)), gradient

    @override
    def compute_torch_loss(self, raw_scores: "Tensor", y: "Tensor") -> "Tensor":
        targets = raw_scores.new_tensor(self._compute_raw_targets(y.numpy(force=True)))
        residuals = raw_scores[:, 0] - targets.nan_to_num()
        return _CURVATURE / 2 * residuals**2 * targets.isfinite()

    @override
    def compute_output_effects(self, score_effects: np.ndarray, output_index: int) -> np.ndarray:
        return self.apply_inverse_link(score_effects[:, 0])

    def _compute_raw_targets(self, y: np.ndarray) -> np.ndarray:
        return self.apply_link(self.transform.apply(decode_numbers(y)))

    def _compute_residuals(self, raw_scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (raw_scores.T - self._compute_raw_targets(y).astype(raw_scores.dtype)).T
