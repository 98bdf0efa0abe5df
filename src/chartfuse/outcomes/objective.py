"""The loss and link function through which a model is trained on any kind of outcome.

A model computes raw scores, such as logits. The inverse link turns them into uncalibrated
predictions, such as class probabilities. The last axis of both holds the outputs of one row.

Objectives import without Polars and run on Python 3.12, because `training` uses them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

HessianProduct = Callable[[np.ndarray], np.ndarray]
"""Multiplies a direction in the space of raw scores by the Hessian of the loss."""


class Objective(ABC):
    """The loss and link function of one label.

    Raw scores have `output_width` columns or, outside PyTorch, optionally `compact_width`.
    `y` holds the codes of `Targets.y`, which the objective decodes. Unless it overrides
    `lightgbm_parameters`, raw scores of zero must be the prediction of a model without features.
    """

    @property
    @abstractmethod
    def output_width(self) -> int:
        """The number of columns in a prediction."""

    @property
    @abstractmethod
    def compact_width(self) -> int:
        """The number of raw scores that linear models and boosted trees compute for a row."""

    @property
    def flexible_objective(self) -> "Objective":
        """The same loss and predictions with a larger compact form, if this kind has one.

        It is slower to fit, and makes fewer assumptions. Either objective reads its raw scores.
        """
        return self

    @property
    def lightgbm_parameters(self) -> dict[str, Any]:
        """The parameters that select this objective in LightGBM.

        With the objective "custom", trees are fitted to `compute_gradient_and_curvature`.
        """
        return {"objective": "custom", "num_class": self.compact_width}

    @abstractmethod
    def apply_link(self, predictions: np.ndarray, floor: float = 1e-7) -> np.ndarray:
        """Return raw scores for `predictions`, in which probabilities are clipped to `floor`."""

    @abstractmethod
    def apply_inverse_link(self, raw_scores: np.ndarray) -> np.ndarray:
        """Return the predictions for `raw_scores`."""

    @abstractmethod
    def expand_scores(self, raw_scores: np.ndarray) -> np.ndarray:
        """Return the equivalent of the matrix `raw_scores` that has `output_width` columns."""

    def compress_scores(self, raw_scores: np.ndarray) -> np.ndarray:
        """Return the matrix `raw_scores` without redundancy, as features for another model."""
        return raw_scores

    @abstractmethod
    def compute_baseline_scores(self, y: np.ndarray) -> np.ndarray:
        """Return the raw scores of a model without features, for `y` with unknown targets."""

    @abstractmethod
    def compute_loss(self, raw_scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the loss of `raw_scores`, without their last axis, for the known targets `y`."""

    @abstractmethod
    def compute_derivatives(
        self, raw_scores: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, HessianProduct]:
        """Return the gradient and Hessian of `compute_loss(raw_scores, y)` times `weights`.

        `weights` broadcasts against `raw_scores`.
        """

    def compute_gradient_and_curvature(
        self, raw_scores: np.ndarray, y: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient of the loss of the matrix `raw_scores`, and its Hessian's diagonal.

        `y` are the known targets.
        """
        gradient, multiply_by_hessian = self.compute_derivatives(raw_scores, y, np.ones(1))
        units = enumerate(np.eye(raw_scores.shape[1]))
        return gradient, np.column_stack([multiply_by_hessian(unit)[:, i] for i, unit in units])

    @abstractmethod
    def compute_loss_and_gradient(
        self, raw_scores: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the loss of the matrix `raw_scores` for `y`, summed with row `weights`, and its
        gradient."""

    @abstractmethod
    def compute_torch_loss(self, raw_scores: "Tensor", y: "Tensor") -> "Tensor":
        """Return the differentiable loss of each row of `raw_scores`; 0 where `y` is unknown."""

    @abstractmethod
    def compute_output_effects(self, score_effects: np.ndarray, output_index: int) -> np.ndarray:
        """Return each feature's effect on the output `output_index`, on the scale of the link.

        `score_effects` has one row for each feature and one column for each raw score.
        """
