"""Newton's method for a generalized linear model with few columns, and its Hessian."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from chartfuse.features.matrices import Matrix
from chartfuse.outcomes.objective import Objective

_MAX_STEPS, _MAX_HALVINGS = 30, 20
_MIN_DECREMENT = 1e-2
_INTERCEPT_PENALTY = 1e-2
_MAX_SPARSE_DENSITY = 0.05
_ROWS_PER_BATCH = 8_000


class FittedGlm(NamedTuple):
    """The result of `fit_glm`."""

    coefficients: np.ndarray
    """Columns by raw scores."""
    loss: float
    """Including the penalty."""


def fit_glm(
    design: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    objective: Objective,
    penalty: float,
    start: np.ndarray | None = None,
) -> FittedGlm:
    """Minimize the loss of `objective` for `y` under row `weights` and a ridge `penalty`.

    The first column of `design` is the intercept. `start` has coefficients to begin from.
    """
    shape = design.shape[1], objective.compact_width
    ridge = np.full(shape, penalty)
    ridge[0] = _INTERCEPT_PENALTY

    def evaluate(coefficients: np.ndarray) -> tuple[FittedGlm, np.ndarray]:
        loss, gradient = objective.compute_loss_and_gradient(design @ coefficients, y, weights)
        fit = FittedGlm(coefficients, loss + (ridge * coefficients**2).sum() / 2)
        return fit, (design.T @ gradient + ridge * coefficients).ravel()

    fit, gradient = evaluate(np.zeros(shape) if start is None else start)
    for _ in range(_MAX_STEPS):
        hessian = compute_hessian(design, design @ fit.coefficients, y, weights, objective)
        step = np.linalg.solve(hessian + np.diag(ridge.ravel()), gradient)
        if step @ gradient < _MIN_DECREMENT:
            break
        for halvings in range(_MAX_HALVINGS):
            trial, gradient = evaluate(fit.coefficients - step.reshape(shape) / 2**halvings)
            if trial.loss <= fit.loss:
                break
        fit = trial
    return fit


def compute_hessian(
    design: Matrix, raw_scores: np.ndarray, y: np.ndarray, weights: np.ndarray, objective: Objective
) -> np.ndarray:
    """Return the Hessian of the loss of `objective` by the flattened coefficients of `design`.

    It is taken at `raw_scores`, for the targets `y` with row `weights`.
    """
    _, multiply = objective.compute_derivatives(raw_scores, y, weights[:, None])
    width, score_count = design.shape[1], raw_scores.shape[1]
    hessian = np.empty((width, score_count, width, score_count))
    for first, unit in enumerate(np.eye(score_count)):
        for second, curvatures in enumerate(multiply(unit).T[: first + 1]):
            hessian[:, first, :, second] = compute_gram(design, curvatures)
            hessian[:, second, :, first] = hessian[:, first, :, second]
    return hessian.reshape(width * score_count, -1)


def compute_gram(design: Matrix, weights: np.ndarray) -> np.ndarray:
    """Return `design.T @ diag(weights) @ design`."""
    if isinstance(design, np.ndarray):
        return design.T @ (design * weights[:, None])
    if design.nnz < _MAX_SPARSE_DENSITY * np.prod(design.shape):
        return (design.T @ sparse.csr_array(design * weights[:, None])).toarray()
    gram = np.zeros((design.shape[1], design.shape[1]))
    for start in range(0, len(weights), _ROWS_PER_BATCH):
        rows = slice(start, start + _ROWS_PER_BATCH)
        gram += compute_gram(design[rows].toarray(), weights[rows])
    return gram
