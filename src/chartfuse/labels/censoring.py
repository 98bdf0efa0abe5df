"""Inverse probability of censoring weights (IPCW), from a stratified Kaplan-Meier estimate."""

import numpy as np
import polars as pl

from chartfuse.labels.targets import Targets

_MIN_STRATUM_SIZE = 50
_MAX_STRATUM_COUNT = 16
_MAX_CATEGORY_COUNT = 20
_NEGLIGIBLE_WEIGHT = 1e-6
_MIN_SPLIT_CHI_SQUARE = 16.0
"""A split of one covariate reaches this by chance in about 1 of 500 cohorts."""
_MIN_SCORE_CHI_SQUARE = 4.0
"""After Bonferroni's correction, some term exceeds this by chance in about 1 of 20 cohorts."""
_MIN_TERM_CHI_SQUARE, _MAX_SCORE_TERMS = 4.0, 20


def estimate_weights(targets: Targets, rows: np.ndarray | None = None) -> np.ndarray | None:
    """Return the weights, encounters by labels, or None if no encounter of `rows` is censored.

    Args:
        targets: The labels and their follow-up.
        rows: Indices of the population to estimate from, censored encounters included. Default:
            all. No other row is read, and the weight of every other row is 1.
    """
    follow_up = targets.follow_up
    rows = np.arange(len(targets)) if rows is None else rows
    if follow_up is None or not follow_up.censored[rows].any():
        return None
    weights = np.ones(targets.y.shape)
    for label_index in np.flatnonzero(follow_up.censored[rows].any(axis=0)):
        at_risk = rows[~np.isnan(follow_up.days[rows, label_index])]
        days, censored, complete = (
            array[at_risk, label_index]
            for array in (follow_up.days, follow_up.censored, follow_up.reached_horizon)
        )
        strata = _assign_strata(follow_up.covariates[at_risk], days, censored)
        for stratum in np.unique(strata):
            members = strata == stratum
            probabilities = CensoringDistribution(days[members], censored[members]).probabilities
            # If a stratum is never followed to the horizon, its known labels are the events alone.
            is_truncated = censored[members].any() and not complete[members].any()
            scale = _NEGLIGIBLE_WEIGHT if is_truncated else 1.0
            weights[at_risk[members], label_index] = scale * ~censored[members] / probabilities
    return weights


class CensoringDistribution:
    """The Kaplan-Meier estimate of staying uncensored, from `durations` and the mask `censored`.

    At a tie, events precede censoring, so the weighted prevalence is the Aalen-Johansen estimate.
    """

    def __init__(self, durations: np.ndarray, censored: np.ndarray) -> None:
        _, self._steps, row_counts = np.unique(durations, return_inverse=True, return_counts=True)
        censored_counts = np.bincount(self._steps, censored)
        self._censored, self._later_counts = censored, len(durations) - row_counts.cumsum()
        self._hazards = censored_counts / np.maximum(self._later_counts + censored_counts, 1)

    @property
    def probabilities(self) -> np.ndarray:
        """Each row's probability of being uncensored until its duration."""
        return np.r_[1, np.cumprod(1 - self._hazards)][self._steps]

    def compute_residuals(self) -> np.ndarray:
        """Return each row's martingale residual: its censoring less its cumulative hazard."""
        return self._integrate_residuals(np.ones(len(self._hazards)))

    def compute_indirect_influence(self, influence: np.ndarray) -> np.ndarray:
        """Return each row's influence on a statistic through `probabilities`.

        `influence` is the derivative of the statistic by the logarithm of each row's weight.
        """
        later_sums = influence.sum() - np.bincount(self._steps, influence).cumsum()
        return self._integrate_residuals(later_sums / np.maximum(self._later_counts, 1))

    def _integrate_residuals(self, integrand: np.ndarray) -> np.ndarray:
        expected = np.r_[0, (integrand * self._hazards).cumsum()][self._steps + self._censored]
        return self._censored * integrand[self._steps] - expected


def compute_censoring_scores(
    covariates: pl.DataFrame, durations: np.ndarray, censored: np.ndarray
) -> np.ndarray:
    """Return a score that rises with each row's hazard of being `censored` at `durations`.

    It is a regression of the martingale residuals on the related `covariates` and their squares.
    Unless one of them is significant after Bonferroni's correction, all scores are zero.
    """
    scores = np.zeros(len(durations))
    residuals = CensoringDistribution(durations, censored).compute_residuals()
    if not covariates.width or not residuals.var() > 1e-12:
        return scores
    related: list[tuple[float, np.ndarray]] = []
    term_count = 0
    for column in covariates:
        for term in _list_polynomial_terms(_encode_covariates(column.to_frame())):
            term_count += 1
            if (chi_square := (term @ residuals) ** 2 / residuals.var()) > _MIN_TERM_CHI_SQUARE:
                related.append((chi_square, term))
        related = sorted(related, key=lambda pair: -pair[0])[:_MAX_SCORE_TERMS]
    if not related or related[0][0] < _MIN_SCORE_CHI_SQUARE + 2 * np.log(term_count):
        return scores
    terms = np.column_stack([term for _, term in related])
    # Rounding keeps equal covariates tied, whatever the order of summation.
    return (terms @ np.linalg.lstsq(terms, residuals)[0]).round(9)


def _list_polynomial_terms(matrix: np.ndarray) -> list[np.ndarray]:
    """Return each column of `matrix` and its square, as orthonormal vectors with a mean of 0."""
    terms = []
    for column in matrix.T.astype(np.float64):
        if np.ptp(column):
            linear = (column - column.mean()) / (column.std() * np.sqrt(len(column)))
            square = linear**2 - 1 / len(column) - linear * (linear**3).sum()
            norm = np.linalg.norm(square)
            terms += [linear, square / norm] if norm > 1e-9 else [linear]
    return terms


def _assign_strata(covariates: pl.DataFrame, days: np.ndarray, censored: np.ndarray) -> np.ndarray:
    """Return each row's leaf in a regression tree of the censoring martingale residuals.

    A split must be significant, so censoring that is independent of `covariates` gives one stratum.
    """
    from sklearn.tree import DecisionTreeRegressor

    residuals = CensoringDistribution(days, censored).compute_residuals()
    matrix = _encode_covariates(covariates)
    min_chi_square = _MIN_SPLIT_CHI_SQUARE + 2 * np.log(matrix.shape[1])
    tree = DecisionTreeRegressor(
        min_samples_leaf=_MIN_STRATUM_SIZE,
        max_leaf_nodes=_MAX_STRATUM_COUNT,
        min_impurity_decrease=min_chi_square * residuals.var() / len(days),
        random_state=0,
    )
    return tree.fit(matrix, residuals).apply(matrix)


def _encode_covariates(covariates: pl.DataFrame) -> np.ndarray:
    """Return ranks for ordered columns, and indicators for the most frequent categories."""
    columns = []
    for column in covariates:
        if column.dtype == pl.String:
            counts = column.drop_nulls().alias("value").value_counts()
            frequent = counts.sort("count", "value", descending=True).head(_MAX_CATEGORY_COUNT)
            columns += [column.eq_missing(value) for value in frequent["value"]]
        else:
            columns.append(column.rank("dense").fill_null(0))
    arrays = [column.cast(pl.Float32).to_numpy() for column in columns]
    return np.column_stack([np.empty((len(covariates), 0), np.float32), *arrays])
