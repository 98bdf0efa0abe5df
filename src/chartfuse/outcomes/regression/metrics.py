"""The errors of estimates and the coverage of their intervals, with 95% confidence intervals."""

from dataclasses import replace

import numpy as np

from chartfuse.outcomes.estimates import CRITICAL_Z, Estimate, VarianceModel, add_score_interval
from chartfuse.outcomes.evaluator import Estimates
from chartfuse.outcomes.metrics import LabelPredictions, Metric, MetricKey, MetricValues
from chartfuse.outcomes.regression.encoding import decode_numbers

METRICS = (
    Metric(
        "mae_reduction",
        "MAE reduction",
        tables=("differences", "folds", "subgroups"),
        digits=3,
        noun="MAE reduction",
    ),
    Metric("mae", "MAE", tables=("differences", "folds", "subgroups"), noun="MAE"),
    Metric("rmse", "RMSE", tables=("differences", "folds")),
    Metric("r2", "R²", tables=("differences", "folds"), digits=3),
    Metric("coverage", "Coverage", tables=("folds", "subgroups"), digits=3),
    Metric("interval_width", "Interval width", tables=("differences",)),
)
MAE_REDUCTION, MAE, RMSE, R2, COVERAGE, INTERVAL_WIDTH = (metric.key for metric in METRICS)


def find_covered_rows(predictions: LabelPredictions) -> np.ndarray:
    """Return whether the true value of each row of `predictions` is inside its interval."""
    values, (_, low, high) = decode_numbers(predictions.y), predictions.outputs.T
    return (low <= values) & (values <= high)


class RegressionScorer:
    """Computes every metric of `predictions` from sums by patient, which resamples reweight."""

    def __init__(self, predictions: LabelPredictions) -> None:
        values, (estimates, low, high) = decode_numbers(predictions.y), predictions.outputs.T
        # The reference of `mae_reduction` is the median of all rows, also in a resample.
        deviations, errors = values - (np.median(values) if len(values) else 0), values - estimates
        columns = [
            np.ones(len(values)),
            np.abs(errors),
            errors**2,
            deviations,
            np.abs(deviations),
            deviations**2,
            find_covered_rows(predictions),
            high - low,
        ]
        self._sums = np.array([predictions.sum_by_patient(column) for column in columns])

    @np.errstate(divide="ignore", invalid="ignore")
    def __call__(self, patient_weights: np.ndarray) -> MetricValues:
        totals = self._sums @ patient_weights
        mae, mse, mean, median_mae, mean_square, coverage, width = totals[1:] / totals[0]
        variance = mean_square - mean**2
        return {
            MAE_REDUCTION: np.where(median_mae > 0, 1 - mae / median_mae, np.nan),
            MAE: mae,
            RMSE: np.sqrt(mse),
            R2: np.where(variance > 1e-12 * mean_square, 1 - mse / variance, np.nan),
            COVERAGE: coverage,
            INTERVAL_WIDTH: width,
        }


def compute_metrics(predictions: LabelPredictions) -> dict[MetricKey, float]:
    """Return every metric of `predictions`."""
    values = RegressionScorer(predictions)(np.ones((predictions.patient_count, 1)))
    return {key: float(value[0]) for key, value in values.items()}


def estimate_metrics(predictions: LabelPredictions, replicates: MetricValues) -> Estimates:
    """Return the metrics of `predictions`, with intervals from their bootstrap `replicates`."""
    patient_count, row_count = len(np.unique(predictions.patients)), len(predictions.y)
    estimates = {}
    for key, value in compute_metrics(predictions).items():
        estimate = Estimate(value, replicates[key], sample_size=patient_count)
        if np.isnan(value) or patient_count < 2:
            estimates[key] = estimate
        elif key == COVERAGE:
            model = VarianceModel(
                lambda rate: rate * (1 - rate) / row_count, patient_count, is_binomial=True
            )
            estimates[key] = add_score_interval(estimate, model.fit_dispersion(estimate))
        else:
            estimates[key] = _add_log_interval(estimate, float(key in (MAE_REDUCTION, R2)))
    return estimates


def _add_log_interval(estimate: Estimate, bound: float) -> Estimate:
    """Add an interval that is normal in the log distance from `bound`, the metric's best value."""
    replicates = estimate.replicates[np.isfinite(estimate.replicates)]
    distances = np.abs(replicates[replicates != bound] - bound)
    log_error = np.log(distances).std() if len(distances) else 0.0
    limits = bound + (estimate.value - bound) * np.exp(CRITICAL_Z * log_error * np.array([-1, 1]))
    variance = max(float(replicates.var()), 1e-24)
    model = VarianceModel(lambda _: variance, estimate.sample_size, np.inf)
    return replace(estimate, low=float(limits.min()), high=float(limits.max()), variance=model)
