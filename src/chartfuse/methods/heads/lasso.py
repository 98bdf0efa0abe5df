"""Feature selection with the LASSO."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

_PENALTY_FRACTIONS = 0.8 * 0.6 ** np.arange(10)
"""Relative to the smallest penalty that selects no column."""
_MAX_STEPS_WITHOUT_GAIN = 2
type _Path = Iterator[tuple[np.ndarray, float]]
"""For each penalty, the coefficients and their negative log-likelihood."""


def select_columns(
    features: sparse.csr_array, responses: np.ndarray, seed: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask of the columns of `features` that predict any column of `responses`.

    `responses` is a result of `Outcome.compute_selection_responses`, and `weights` are the rows'
    censoring weights, or None for all ones. `seed` is the solver's.
    """
    weights = np.ones(len(responses)) if weights is None else weights
    is_selected = np.zeros(features.shape[1], dtype=bool)
    for response in responses.T if features.nnz else ():
        is_selected |= _select_for_response(features, response, weights, seed)
    return is_selected


def _select_for_response(
    features: sparse.csr_array, response: np.ndarray, weights: np.ndarray, seed: int
) -> np.ndarray:
    """The Hannan-Quinn criterion chooses the penalty, which avoids a third level of folds."""
    residuals = weights * (response - np.average(response, weights=weights))
    penalties = _PENALTY_FRACTIONS * max(np.abs(features.T @ residuals).max(), 1e-6)
    cost_per_column = max(np.log(np.log(len(response))), 1)
    fit_path = _fit_logistic_path if response.dtype == bool else _fit_gaussian_path
    masks, criteria = [], []
    for coefficients, loss in fit_path(features, response, weights, penalties, seed):
        masks.append(coefficients != 0)
        criteria.append(cost_per_column * masks[-1].sum() + loss)
        if np.argmin(criteria) < len(criteria) - _MAX_STEPS_WITHOUT_GAIN:
            break
    return masks[np.argmin(criteria)]


def _fit_logistic_path(
    features: sparse.csr_array,
    is_case: np.ndarray,
    weights: np.ndarray,
    penalties: np.ndarray,
    seed: int,
) -> _Path:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(l1_ratio=1, solver="newton-cd", warm_start=True, random_state=seed)
    for penalty in penalties:
        model.set_params(alpha=penalty).fit(features, is_case, weights)
        margins = np.where(is_case, 1, -1) * model.decision_function(features)
        yield model.coef_[0], weights @ np.logaddexp(0, -margins)


def _fit_gaussian_path(
    features: sparse.csr_array,
    response: np.ndarray,
    weights: np.ndarray,
    penalties: np.ndarray,
    seed: int,
) -> _Path:
    from sklearn.linear_model import Lasso

    model = Lasso(warm_start=True, random_state=seed, tol=1e-3)
    for penalty in penalties:
        model.set_params(alpha=penalty / weights.sum()).fit(features, response, weights)
        variance = np.average((response - model.predict(features)) ** 2, weights=weights)
        yield model.coef_.copy(), weights.sum() / 2 * np.log(variance + 1e-12)
