"""The sampling variance of the classification metrics, from effective numbers of patients."""

from typing import Any

import numpy as np
import scipy

from chartfuse.outcomes.classification.one_vs_rest import OneVsRest, fit_intercept
from chartfuse.outcomes.estimates import PRIOR_PATIENT_COUNT, VarianceModel


class ClassVariances:
    """Variance models for the metrics of `contrast`.

    Each `model_*` method takes the metric's `estimate`, which only the regressions depend on.
    """

    def __init__(self, contrast: OneVsRest) -> None:
        self._contrast, self._predictions = contrast, contrast.predictions
        self._is_event = is_event = contrast.is_event
        self._is_flagged = self._predictions.decisions == contrast.index
        # A few cases cannot show how similar a patient's rows are, but the whole cohort can.
        ranks = np.searchsorted(np.sort(contrast.risk), contrast.risk)
        mean_ranks = np.bincount(is_event, ranks) / np.bincount(is_event)
        self._score_correlation = self._estimate_correlation(
            ranks - mean_ranks[is_event.astype(int)]
        )
        self._correlation = max(self._score_correlation, self._estimate_correlation(is_event))
        self._cases, self._controls = (
            self._count_patients(mask, self._score_correlation) for mask in (is_event, ~is_event)
        )
        are_cases_rarer = self._controls == 0 or 0 < self._cases <= self._controls
        self._is_minority = minority = is_event if are_cases_rarer else ~is_event
        self._minority_size = self._count_patients(minority)
        weights = self._predictions.weights
        # The weight of one independent observation of the minority class.
        self._unit = weights[minority].sum() / self._count_patients(minority, self._correlation)

    def model_bootstrap(self, estimate: float) -> VarianceModel:
        """Return a constant variance that the bootstrap alone determines."""
        return VarianceModel(lambda _: 1.0, self._minority_size, np.inf, prior_size=0)

    def model_auroc(self, estimate: float) -> VarianceModel:
        """Return Hanley and McNeil's variance, made symmetric as in Newcombe's fifth method."""

        def compute_variance(value: Any) -> Any:
            shape = (1 - value) / (2 - value) + value / (1 + value)
            factor = 1 + ((self._cases + self._controls) / 2 - 1) * shape
            return value * (1 - value) * factor / (self._cases * self._controls)

        return VarianceModel(compute_variance, self._minority_size)

    def model_auprc(self, estimate: float) -> VarianceModel:
        """Return a binomial variance over the cases."""
        size = self._count_patients(self._is_event, self._correlation)
        # The bootstrap understates this variance up to larger samples than it does the others.
        return VarianceModel(
            lambda value: value * (1 - value) / size,
            self._minority_size,
            prior_size=3 * PRIOR_PATIENT_COUNT,
        )

    def model_precision(self, estimate: float) -> VarianceModel:
        """Return the binomial variance over the flagged rows."""
        return self._model_proportion(self._is_flagged, self._correlation)

    def model_recall(self, estimate: float) -> VarianceModel:
        """Return the binomial variance over the cases."""
        return self._model_proportion(self._is_event, self._score_correlation)

    def model_specificity(self, estimate: float) -> VarianceModel:
        """Return the binomial variance over the controls."""
        return self._model_proportion(~self._is_event, self._score_correlation)

    def model_accuracy(self, estimate: float) -> VarianceModel:
        """Return the binomial variance over all rows."""
        is_correct = self._predictions.y == self._predictions.decisions
        return self._model_proportion(
            np.ones_like(is_correct), self._estimate_correlation(is_correct)
        )

    def model_f1(self, estimate: float) -> VarianceModel:
        """Return the variance of 2J / (1 + J), where the Jaccard index J is binomial."""
        union = self._is_event | self._is_flagged
        size = self._count_patients(union, self._correlation)
        return VarianceModel(
            lambda value: value * (1 - value) * (2 - value) ** 2 / (2 * size),
            self._count_patients(union),
        )

    def model_brier(self, estimate: float) -> VarianceModel:
        """Return the largest variance that a mean of values in [0, 1] can have."""
        total = self._predictions.weights.sum()
        return VarianceModel(
            lambda value: value * (1 - value) * self._unit / total,
            self._minority_size,
            prior_size=0.5,
        )

    def model_observed_expected(self, estimate: float) -> VarianceModel:
        """Return the binomial variance of the observed events, scaled by the expected events."""
        total = self._predictions.weights.sum()
        max_ratio = total / (self._predictions.weights @ self._contrast.risk)
        return VarianceModel(
            lambda value: value * (max_ratio - value) * self._unit / total,
            self._minority_size + self._count_patients(~self._is_minority),
            max_ratio,
        )

    def model_intercept(self, estimate: float) -> VarianceModel:
        """Return the inverse Fisher information of the calibration intercept at `estimate`."""
        risk = scipy.special.expit(self._contrast.log_odds + estimate)
        variance = self._unit / (self._predictions.weights @ (risk * (1 - risk)))
        return VarianceModel(lambda _: variance, self._minority_size, np.inf)

    def model_slope(self, estimate: float) -> VarianceModel:
        """Return the inverse profile Fisher information of the calibration slope at `estimate`."""
        log_odds, weights = self._contrast.aligned_log_odds, self._predictions.weights
        predictor = estimate * (log_odds - log_odds.mean())
        events = np.array([weights @ self._is_event])
        risk = scipy.special.expit(predictor + fit_intercept(predictor, weights[:, None], events))
        mass = weights * risk * (1 - risk)
        variance = self._unit / (mass @ (log_odds - mass @ log_odds / mass.sum()) ** 2)
        return VarianceModel(lambda _: variance, self._minority_size, np.inf)

    def _model_proportion(self, denominator: np.ndarray, correlation: float) -> VarianceModel:
        size = self._count_patients(denominator, correlation)
        return VarianceModel(
            lambda value: value * (1 - value) / size,
            self._count_patients(denominator),
            is_binomial=True,
        )

    def _count_patients(self, mask: np.ndarray, correlation: float = 1.0) -> float:
        """Return Kish's effective sample size of the rows in `mask`.

        `correlation` is that between two rows of one patient. At 1, a patient counts at most once.
        """
        totals, weights = self._predictions.sum_by_patient(mask), self._predictions.weights[mask]
        squares = correlation * (totals @ totals) + (1 - correlation) * (weights @ weights)
        return float(weights.sum() ** 2 / squares) if len(weights) else 0.0

    def _estimate_correlation(self, values: np.ndarray) -> float:
        """Return the within-patient correlation of `values`, shrunk towards 1 by a prior."""
        patients = self._predictions.patients
        visits, residuals = np.bincount(patients), values - values.mean()
        if not (has_pairs := visits > 1).any() or not (variance := residuals.var()) > 1e-18:
            return 1.0
        sums, squares = (np.bincount(patients, residuals**power)[has_pairs] for power in (1, 2))
        # Each patient's mean product over the pairs of their rows.
        products = (sums**2 - squares) / (visits * (visits - 1))[has_pairs] / variance
        prior_size = PRIOR_PATIENT_COUNT / 2
        return float(np.clip((products.sum() + prior_size) / (len(products) + prior_size), 0, 1))
