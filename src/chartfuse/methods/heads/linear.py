"""A generalized linear model whose ridge penalty is chosen on the inner folds, and its solver."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
from scipy import sparse

from chartfuse.features.matrices import Matrix
from chartfuse.methods.heads.base import FittedHead, Head, TrainingSet
from chartfuse.outcomes.base import Outcome
from chartfuse.outcomes.objective import HessianProduct, Objective

_PENALTIES = 300.0 / 3.0 ** np.arange(10)
_MIN_LOSS_GAIN, _MIN_SCORE_GAIN = 2e-3, 1e-3
_TOLERANCE = 3e-3
_MAX_NEWTON_STEPS, _MAX_CONJUGATE_GRADIENT_STEPS, _MAX_STEP_HALVINGS = 50, 100, 20
_INTERCEPT_PENALTY = 1e-2
"""Keeps the intercept finite where a fold lacks a stratum."""


@dataclass(frozen=True)
class LinearHead(Head):
    """Lowers the penalty for as long as the out-of-fold loss or selection score improves."""

    balanced: bool = True
    """Whether rows are reweighted by `Outcome.balance_weights`."""
    is_flexible: bool = False
    """Whether it fits `Objective.flexible_objective`."""

    @override
    def fit(self, data: TrainingSet) -> tuple[FittedHead, np.ndarray]:
        y, outcome, objective = data.y, data.outcome, data.outcome.objective
        objective = objective.flexible_objective if self.is_flexible else objective
        row_weights = np.ones(len(y)) if data.weights is None else data.weights
        weights = data.training_masks * row_weights[:, None]
        if self.balanced:
            weights = np.column_stack([outcome.balance_weights(y, column) for column in weights.T])
        solver = BatchedNewtonSolver(data.blocks, y, objective, weights, data.column_scales)
        best_loss, best_score = np.inf, -np.inf
        for penalty in _PENALTIES:
            solver.solve(penalty * data.rows_per_patient)
            raw_scores = solver.raw_scores[np.arange(len(y)), data.folds].astype(np.float64)
            predictions = objective.apply_inverse_link(raw_scores)
            loss = np.average(objective.compute_loss(raw_scores, y), weights=weights[:, -1])
            score = outcome.compute_selection_score(predictions, y, row_weights) or 0.0
            # Under a strong penalty the loss falls slowly, however much signal there is.
            min_loss_gain = _MIN_LOSS_GAIN if penalty < 1 else 0
            if loss > best_loss - min_loss_gain and score < best_score + _MIN_SCORE_GAIN:
                break
            best_loss, best_score = min(loss, best_loss), max(score, best_score)
            fitted = {"weights": solver.get_coefficients(-1), "penalty": float(penalty)}
            out_of_fold = predictions
        return fitted, out_of_fold

    @override
    def predict(self, fitted: FittedHead, blocks: Sequence[Matrix], outcome: Outcome) -> np.ndarray:
        block_ends = np.cumsum([block.shape[1] for block in blocks])
        *coefficients, intercept = np.split(fitted["weights"].astype(np.float64), block_ends)
        terms = (block @ weights for block, weights in zip(blocks, coefficients, strict=True))
        return outcome.objective.apply_inverse_link(sum(terms, intercept))

    @override
    def compute_effects(
        self, fitted: FittedHead, blocks: Sequence[Matrix], outcome: Outcome, output_index: int
    ) -> np.ndarray:
        row = sparse.hstack([sparse.csr_array(block) for block in blocks]).toarray()[0]
        return row * outcome.objective.compute_output_effects(fitted["weights"][:-1], output_index)


class BatchedNewtonSolver:
    """Minimizes the loss of `objective` for the targets `y`, over linear functions of `blocks`.

    `row_weights` is rows by fits. `column_scales` is columns by fits, or None for all ones.

    The inner folds and the final fit differ only in their row weights. The cost of a step is
    reading the matrix, so one pass serves them all. Arrays are (rows or columns) by fits by raw
    scores.
    """

    def __init__(
        self,
        blocks: Sequence[Matrix],
        y: np.ndarray,
        objective: Objective,
        row_weights: np.ndarray,
        column_scales: np.ndarray | None = None,
    ) -> None:
        self._blocks = [*map(_optimize_layout, blocks), np.ones((len(y), 1), np.float32)]
        self._block_ends = np.cumsum([block.shape[1] for block in self._blocks])
        self._y, self._objective = y, objective
        self._row_weights = row_weights.astype(np.float32)[:, :, None]
        shape = (self._block_ends[-1], row_weights.shape[1], objective.compact_width)
        self._scales = np.ones((*shape[:2], 1), np.float32)
        if column_scales is not None:
            self._scales[:-1, :, 0] = column_scales
        mean_weights = self._row_weights.mean(axis=1)[:, 0]
        self._squared_norms = np.concatenate([mean_weights @ block**2 for block in self._blocks])
        self._coefficients = np.zeros(shape, np.float32)
        self.raw_scores = np.zeros((len(y), *shape[1:]), np.float32)
        gradient, _ = self._compute_derivatives()
        self._gradient_threshold = _TOLERANCE**2 * _dot_by_fit(gradient, gradient) + 1e-12

    def get_coefficients(self, fit_index: int) -> np.ndarray:
        """Return the coefficients of the unscaled columns in `fit_index`, then the intercept."""
        return self._coefficients[:, fit_index] * self._scales[:, fit_index]

    def solve(self, penalty: float) -> None:
        """Minimize the loss plus `penalty * |w|^2 / 2`, starting from the previous solution."""
        ridge = np.full((len(self._coefficients), 1, 1), penalty, np.float32)
        ridge[-1] = _INTERCEPT_PENALTY
        for step_count in range(_MAX_NEWTON_STEPS):
            gradient, multiply_by_hessian = self._compute_derivatives()
            gradient += ridge * self._coefficients
            if step_count and (_dot_by_fit(gradient, gradient) <= self._gradient_threshold).all():
                break
            self._apply_step(self._compute_step(gradient, multiply_by_hessian, ridge), ridge)

    def _compute_derivatives(self) -> tuple[np.ndarray, HessianProduct]:
        """Return the gradient by coefficients, and the Hessian by raw scores."""
        gradient, multiply_by_hessian = self._objective.compute_derivatives(
            self.raw_scores, self._y, self._row_weights
        )
        return self._multiply_design_transposed(gradient), multiply_by_hessian

    def _compute_step(
        self, gradient: np.ndarray, multiply_by_hessian: HessianProduct, ridge: np.ndarray
    ) -> np.ndarray:
        """Run truncated conjugate gradients: far from the solution, an inexact step suffices."""
        # A full diagonal preconditioner is slower on text, whose columns the ridge dominates.
        preconditioner = 1 / (ridge + 0.002 * self._squared_norms[:, None, None] * self._scales**2)
        step, residual = np.zeros_like(gradient), -gradient
        direction = preconditioner * residual
        norm = _dot_by_fit(residual, direction)
        threshold = 0.01 * norm + 1e-20
        for _ in range(_MAX_CONJUGATE_GRADIENT_STEPS):
            score_product = multiply_by_hessian(self._multiply_design(direction))
            product = self._multiply_design_transposed(score_product) + ridge * direction
            curvature = np.maximum(_dot_by_fit(direction, product), 1e-30)
            step_size = (norm > threshold) * norm / curvature
            step += step_size * direction
            residual -= step_size * product
            preconditioned = preconditioner * residual
            norm, previous_norm = _dot_by_fit(residual, preconditioned), norm
            if (norm <= threshold).all():
                break
            direction = preconditioned + norm / np.maximum(previous_norm, 1e-30) * direction
        return step

    def _apply_step(self, step: np.ndarray, ridge: np.ndarray) -> None:
        """Move each fit along `step`, with a backtracking line search."""

        def compute_loss(coefficients: np.ndarray, raw_scores: np.ndarray) -> np.ndarray:
            losses = self._objective.compute_loss(raw_scores, self._y)[:, :, None]
            # In float32, the rounding error of a large cohort's sum exceeds the gain of a step.
            total = _dot_by_fit(self._row_weights, losses, dtype=float)
            return _dot_by_fit(ridge * coefficients, coefficients) / 2 + total

        score_step = self._multiply_design(step)
        initial_loss = compute_loss(self._coefficients, self.raw_scores)
        size = np.ones_like(initial_loss, np.float32)
        for _ in range(_MAX_STEP_HALVINGS):
            loss = compute_loss(
                self._coefficients + size * step, self.raw_scores + size * score_step
            )
            is_worse = loss > initial_loss * (1 + 1e-4)
            if not is_worse.any():
                break
            size[is_worse] /= 2
        self._coefficients = self._coefficients + size * step
        self.raw_scores = self.raw_scores + size * score_step

    def _multiply_design(self, coefficients: np.ndarray) -> np.ndarray:
        scaled = (coefficients * self._scales).reshape(len(coefficients), -1)
        pairs = zip(self._blocks, np.split(scaled, self._block_ends[:-1]), strict=True)
        return np.add.reduce([block @ part for block, part in pairs]).reshape(self.raw_scores.shape)

    def _multiply_design_transposed(self, row_values: np.ndarray) -> np.ndarray:
        flat = row_values.reshape(len(row_values), -1)
        products = [
            block.T @ flat if sparse.issparse(block) else (flat.T @ block).T
            for block in self._blocks
        ]
        return np.concatenate(products).reshape(self._coefficients.shape) * self._scales


def _optimize_layout(block: Matrix) -> Matrix:
    """A sparse product accesses one of its two vectors at random; make that the shorter one."""
    is_wide = not isinstance(block, np.ndarray) and block.shape[1] > block.shape[0]
    return sparse.csc_array(block) if is_wide else block


def _dot_by_fit(left: np.ndarray, right: np.ndarray, *, dtype: type | None = None) -> np.ndarray:
    return np.einsum("ifk,ifk->f", left, right, dtype=dtype)[:, None]
