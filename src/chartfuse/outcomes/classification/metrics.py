"""The registry of classification metrics.

To add a metric, write its function and list it in `METRICS`. It then appears in metrics.csv with a
bootstrap interval, and in the report tables that its entry names.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from chartfuse.outcomes.classification.one_vs_rest import (
    ResampledContrast,
    build_one_vs_rest,
    fit_intercept,
    fit_slope,
)
from chartfuse.outcomes.classification.variance import ClassVariances
from chartfuse.outcomes.estimates import VarianceModel
from chartfuse.outcomes.metrics import LabelPredictions, Metric, MetricKey, MetricValues

_MAX_KNOTS = 128


@dataclass(frozen=True)
class ClassificationMetric(Metric):
    """A `Metric` whose `tables` may also name "decisions", "calibration" and "classes"."""

    compute: Callable[[Any], np.ndarray]
    """Returns a value for each resample. `scope` determines its argument."""
    scope: Literal["risks", "decisions", "overall"] = "risks"
    """With "risks", `compute` takes one class's `ResampledContrast`. Otherwise it takes
    `ConfusionCounts`, and returns a row for each class ("decisions") or one row ("overall"). A
    function of `ConfusionCounts` must not fall with correct decisions or rise with errors, since
    disclosure control bounds it by the worst and the best counts."""
    model_variance: Callable[[ClassVariances, float], VarianceModel] = (
        ClassVariances.model_bootstrap
    )
    aggregation: Literal["mean", "sum"] | None = None
    """How the values of more than two classes combine into one for the label, if they do."""
    is_undefined_zero: bool = False
    """Whether a class that occurs counts as 0 in the mean where its value is undefined."""
    is_discrimination: bool = False
    """Whether it depends on the ranking of rows, whose variance cross-validation inflates."""
    is_slow: bool = False


class ConfusionCounts(NamedTuple):
    """The diagonal and the margins of a confusion matrix, each as classes by resamples."""

    true_positives: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray


def _compute_auroc(sample: ResampledContrast) -> np.ndarray:
    events, true_positives, false_positives = sample.rank_counts
    discordant_pairs = np.einsum("tr,tr->r", events, false_positives)
    if (ties := sample.contrast.rank_matrices[2]).nnz:
        discordant_pairs -= np.einsum("tr,tr->r", events, ties @ sample.weights) / 2
    return 1 - discordant_pairs / (true_positives[-1] * false_positives[-1])


def _compute_auprc(sample: ResampledContrast) -> np.ndarray:
    events, true_positives, false_positives = sample.rank_counts
    precision = true_positives / np.maximum(true_positives + false_positives, 1e-300)
    return np.einsum("tr,tr->r", events, precision) / true_positives[-1]


def _compute_specificity(counts: ConfusionCounts) -> np.ndarray:
    negatives = counts.observed.sum(axis=0) - counts.observed
    return 1 - (counts.predicted - counts.true_positives) / negatives


def _compute_f1(counts: ConfusionCounts) -> np.ndarray:
    return 2 * counts.true_positives / (counts.observed + counts.predicted)


def _compute_macro_f1(counts: ConfusionCounts) -> np.ndarray:
    f1 = _compute_f1(counts)
    return np.nansum(f1, axis=0) / np.isfinite(f1).sum(axis=0)


def _compute_brier(sample: ResampledContrast) -> np.ndarray:
    row_count, _, _, squared_error = sample.error_sums
    return squared_error / row_count


def _compute_observed_expected(sample: ResampledContrast) -> np.ndarray:
    _, observed, expected, _ = sample.error_sums
    return observed / expected


def _compute_slope(sample: ResampledContrast) -> np.ndarray:
    return fit_slope(sample.contrast.slope_grid.knots, sample.slope_counts, *sample.event_sums)


def _compute_intercept(sample: ResampledContrast) -> np.ndarray:
    grid = sample.contrast.intercept_grid
    is_shared = grid is sample.contrast.slope_grid
    counts = sample.slope_counts if is_shared else grid.weights @ sample.weights
    return fit_intercept(grid.knots, counts, sample.event_sums[0])


METRICS = (
    ClassificationMetric(
        "auroc",
        "AUROC",
        _compute_auroc,
        model_variance=ClassVariances.model_auroc,
        aggregation="mean",
        is_discrimination=True,
        tables=("differences", "folds", "subgroups", "classes"),
        digits=3,
        noun="AUROC",
    ),
    ClassificationMetric(
        "auprc",
        "AUPRC",
        _compute_auprc,
        model_variance=ClassVariances.model_auprc,
        aggregation="mean",
        is_discrimination=True,
        tables=("decisions", "differences", "folds"),
    ),
    ClassificationMetric(
        "precision",
        "Precision",
        lambda counts: counts.true_positives / counts.predicted,
        scope="decisions",
        model_variance=ClassVariances.model_precision,
        aggregation="mean",
        is_undefined_zero=True,
        tables=("decisions", "folds", "classes"),
    ),
    ClassificationMetric(
        "recall",
        "Recall",
        lambda counts: counts.true_positives / counts.observed,
        scope="decisions",
        model_variance=ClassVariances.model_recall,
        aggregation="mean",
        tables=("decisions", "folds", "subgroups", "classes"),
    ),
    ClassificationMetric(
        "specificity",
        "Specificity",
        _compute_specificity,
        scope="decisions",
        model_variance=ClassVariances.model_specificity,
        aggregation="mean",
        tables=("decisions", "subgroups"),
    ),
    ClassificationMetric(
        "f1",
        "F1",
        _compute_f1,
        scope="decisions",
        model_variance=ClassVariances.model_f1,
        tables=("decisions", "differences", "folds", "classes"),
    ),
    ClassificationMetric(
        "macro_f1",
        "Macro F1",
        _compute_macro_f1,
        scope="overall",
        tables=("decisions", "differences"),
    ),
    ClassificationMetric(
        "micro_f1",
        "Micro F1",
        lambda counts: counts.true_positives.sum(axis=0) / counts.observed.sum(axis=0),
        scope="overall",
        model_variance=ClassVariances.model_accuracy,
        tables=("decisions", "differences"),
    ),
    ClassificationMetric(
        "brier",
        "Brier score",
        _compute_brier,
        model_variance=ClassVariances.model_brier,
        aggregation="sum",
        tables=("calibration", "differences", "folds"),
        digits=3,
    ),
    ClassificationMetric(
        "observed_expected",
        "Observed / expected",
        _compute_observed_expected,
        model_variance=ClassVariances.model_observed_expected,
        tables=("calibration", "subgroups", "classes"),
        noun="calibration",
    ),
    ClassificationMetric(
        "calibration_slope",
        "Slope",
        _compute_slope,
        model_variance=ClassVariances.model_slope,
        is_discrimination=True,
        is_slow=True,
        tables=("calibration", "classes"),
    ),
    ClassificationMetric(
        "calibration_intercept",
        "Intercept",
        _compute_intercept,
        model_variance=ClassVariances.model_intercept,
        is_slow=True,
        tables=("calibration", "classes"),
    ),
)
"""In the order of the report's columns."""

AUROC, F1, MACRO_F1 = MetricKey("auroc"), MetricKey("f1"), MetricKey("macro_f1")
MULTICLASS_ALIASES = {F1: MACRO_F1, MetricKey("macro_auroc"): AUROC}
"""The values that metrics.csv lists under a second name if a label has more than two classes."""


class ClassificationScorer:
    """The `Scorer` of `predictions`, with the slow metrics if `include_slow`.

    With more than two classes, a key with a `class_name` is that class against the rest, and a key
    without one is their aggregate. `OneVsRest` describes `max_knots`.
    """

    def __init__(
        self,
        predictions: LabelPredictions,
        *,
        include_slow: bool = True,
        max_knots: int | None = _MAX_KNOTS,
    ) -> None:
        self._metrics = [metric for metric in METRICS if include_slow or not metric.is_slow]
        self._contrasts = build_one_vs_rest(predictions, max_knots)
        self._present_classes = np.unique(predictions.y)
        self._class_count = count = len(predictions.output_names)
        cells = predictions.y * count + predictions.decisions
        self._confusion = predictions.sum_by_bin(cells, count**2)

    @np.errstate(divide="ignore", invalid="ignore")
    def __call__(self, weights: np.ndarray) -> MetricValues:
        matrix = (self._confusion @ weights).reshape(self._class_count, self._class_count, -1)
        counts = ConfusionCounts(
            np.einsum("kkr->kr", matrix), matrix.sum(axis=1), matrix.sum(axis=0)
        )
        by_class: MetricValues = {}
        for contrast in self._contrasts:
            sample = ResampledContrast(contrast, weights)
            by_class |= {
                MetricKey(metric.name, contrast.class_name): (
                    metric.compute(sample)
                    if metric.scope == "risks"
                    else metric.compute(counts)[contrast.index]
                )
                for metric in self._metrics
                if metric.scope != "overall"
            }
        overall = {
            metric.key: metric.compute(counts)
            for metric in self._metrics
            if metric.scope == "overall"
        }
        if self._class_count == 2:
            return by_class | overall
        means, sums = (self._aggregate_classes(by_class, kind) for kind in ("mean", "sum"))
        aliases = {alias: (means | overall)[key] for alias, key in MULTICLASS_ALIASES.items()}
        return means | aliases | overall | sums | by_class

    def _aggregate_classes(self, by_class: MetricValues, aggregation: str) -> MetricValues:
        def aggregate_metric(metric: ClassificationMetric) -> np.ndarray:
            rows = np.array([row for key, row in by_class.items() if key.name == metric.name])
            if aggregation == "sum":
                return rows.sum(axis=0)
            rows = (np.nan_to_num(rows) if metric.is_undefined_zero else rows)[
                self._present_classes
            ]
            return rows.sum(axis=0) / len(rows)

        return {
            metric.key: aggregate_metric(metric)
            for metric in self._metrics
            if metric.aggregation == aggregation
        }


def compute_metrics(
    predictions: LabelPredictions, *, include_slow: bool = True
) -> dict[MetricKey, float]:
    """Return the metrics of `predictions` without resampling; the slow ones if `include_slow`."""
    pooled = replace(predictions, patients=np.zeros_like(predictions.patients), patient_count=1)
    scorer = ClassificationScorer(pooled, include_slow=include_slow, max_knots=None)
    return {key: float(values[0]) for key, values in scorer(np.ones((1, 1))).items()}
