"""ROC, precision-recall, calibration and decision curves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from chartfuse.outcomes.classification.one_vs_rest import OneVsRest
from chartfuse.outcomes.estimates import CRITICAL_Z
from chartfuse.outcomes.evaluator import Estimates
from chartfuse.outcomes.metrics import MetricKey
from chartfuse.outcomes.plots import Curve, LinePlot, round_limits

_MAX_BINS = 10
_MIN_BIN_SIZE = 25
_DIAGONAL = np.array([0.0, 1.0])


class CalibrationCurve(NamedTuple):
    """By bin: the mean risk, and the observed fraction with its 95% interval."""

    predicted: np.ndarray
    observed: np.ndarray
    low: np.ndarray
    high: np.ndarray


def assign_risk_bins(is_event: np.ndarray, risk: np.ndarray) -> np.ndarray:
    """Return each row's quantile bin of `risk`. The rarer `is_event` is, the fewer the bins."""
    minority_count = min(is_event.sum(), (~is_event).sum())
    bin_count = np.clip(min(len(risk) // _MIN_BIN_SIZE, max(3, minority_count // 10)), 1, _MAX_BINS)
    edges = np.quantile(risk, np.arange(1, bin_count) / bin_count)
    return np.unique(np.searchsorted(edges, risk), return_inverse=True)[1]


def compute_calibration_curve(
    is_event: np.ndarray, risk: np.ndarray, weights: np.ndarray, patients: np.ndarray
) -> CalibrationCurve:
    """Return the mean of `is_event` in quantile bins of `risk`, with Wilson's 95% intervals.

    `weights` are the censoring weights, and `patients` has each row's patient index.
    """
    bins = assign_risk_bins(is_event, risk)
    totals = scipy.sparse.csr_array((weights, (bins, patients)))
    mass = totals.sum(axis=1)
    size = mass**2 / totals.power(2).sum(axis=1)  # Kish's effective number of patients.
    observed, z = (np.bincount(bins, weights * is_event) / mass).clip(0, 1), CRITICAL_Z
    center = (observed * size + z**2 / 2) / (size + z**2)
    margin = z * np.sqrt(observed * (1 - observed) * size + z**2 / 4) / (size + z**2)
    predicted = np.bincount(bins, weights * risk) / mass
    return CalibrationCurve(predicted, observed, center - margin, center + margin)


def compute_net_benefit(
    is_event: np.ndarray, risk: np.ndarray, thresholds: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the net benefit per row of acting where `risk` reaches each of `thresholds`.

    `is_event` marks the cases. `weights` are the censoring weights.
    """
    order = np.argsort(risk)
    first_flagged = np.searchsorted(risk[order], thresholds)
    true_positives, false_positives = (
        np.r_[(weights * mask)[order][::-1].cumsum()[::-1], 0][first_flagged]
        for mask in (is_event, ~is_event)
    )
    return (true_positives - thresholds / (1 - thresholds) * false_positives) / weights.sum()


class CurveSource(NamedTuple):
    """A `contrast` to plot under `name`, and the `estimates` of its method."""

    name: str
    contrast: OneVsRest
    estimates: Estimates

    def get_value(self, metric_name: str) -> float:
        """Return the value of the metric `metric_name` for the contrast."""
        return self.estimates[MetricKey(metric_name, self.contrast.class_name)].value


def plot_curves(sources: Sequence[CurveSource]) -> list[LinePlot]:
    """Return the ROC, precision-recall, calibration and decision plots of `sources`."""
    return [*_plot_rankings(sources), plot_calibration(sources), plot_net_benefit(sources)]


def _plot_rankings(sources: Sequence[CurveSource]) -> list[LinePlot]:
    # Scoring with a saved model imports this module, and scikit-learn is slow to import.
    from sklearn.metrics import precision_recall_curve, roc_curve

    roc, precision_recall = [], []
    for source in sources:
        columns = source.contrast.is_event, source.contrast.ranking_scores
        weights = source.contrast.predictions.weights
        x, y, _ = roc_curve(*columns, sample_weight=weights)
        roc.append(Curve(source.name, x, y, ("AUROC", source.get_value("auroc"), 3)))
        y, x, _ = precision_recall_curve(*columns, sample_weight=weights, drop_intermediate=True)
        steps = np.repeat(x, 2)[1:-1], np.repeat(y[:-1], 2)
        precision_recall.append(Curve(source.name, *steps, ("AUPRC", source.get_value("auprc"), 3)))
    roc.append(Curve("chance", _DIAGONAL, _DIAGONAL, is_reference=True))
    if sources[0].contrast.class_name is None:
        prevalence = np.full(2, sources[0].contrast.prevalence)
        precision_recall.append(Curve("chance", _DIAGONAL, prevalence, is_reference=True))
    return [
        LinePlot("(a) ROC", roc, ("1 − specificity", 0, 1), ("Sensitivity", 0, 1)),
        LinePlot(
            "(b) Precision and recall", precision_recall, ("Recall", 0, 1), ("Precision", 0, 1)
        ),
    ]


def plot_calibration(sources: Sequence[CurveSource]) -> LinePlot:
    """Return the observed share against the mean risk, in bins of each of `sources`."""
    curves: list[Curve] = []
    maximum = 0.0
    for source in sources:
        contrast, predictions = source.contrast, source.contrast.predictions
        x, y, low, high = compute_calibration_curve(
            contrast.is_event, contrast.risk, predictions.weights, predictions.patients
        )
        error_bars = None if curves else (low, high)
        statistic = "O/E", source.get_value("observed_expected"), 2
        curves.append(Curve(source.name, x, y, statistic, has_markers=True, error_bars=error_bars))
        maximum = max(maximum, x.max(), y.max(), high.max() if error_bars else 0)
    _, limit = round_limits(0, maximum)
    curves.append(Curve("ideal", limit * _DIAGONAL, limit * _DIAGONAL, is_reference=True))
    axes = ("Predicted risk", 0, limit), ("Observed share", 0, limit)
    return LinePlot("(c) Calibration", curves, *axes)


def plot_net_benefit(sources: Sequence[CurveSource]) -> LinePlot:
    """Return the decision curve of each of `sources`."""
    prevalence = max(source.contrast.prevalence for source in sources)
    high_risk = max(np.quantile(source.contrast.risk, 0.99) for source in sources)
    _, max_threshold = round_limits(0, max(2 * prevalence, high_risk))
    thresholds = np.linspace(0, min(max_threshold, 0.99), 100)

    def build_curve(name: str, contrast: OneVsRest, risk: np.ndarray) -> Curve:
        weights = contrast.predictions.weights
        benefit = compute_net_benefit(contrast.is_event, risk, thresholds, weights)
        return Curve(name, thresholds, benefit, is_reference=risk is not contrast.risk)

    curves = [build_curve(name, contrast, contrast.risk) for name, contrast, _ in sources]
    if (first := sources[0].contrast).class_name is None:
        curves.append(build_curve("act on everyone", first, np.ones(len(first.risk))))
    curves.append(Curve("act on no one", thresholds, 0 * thresholds, is_reference=True))
    _, limit = round_limits(0, prevalence)
    axes = ("Threshold risk", 0, min(max_threshold, 1)), ("Net benefit", -limit / 8, limit)
    return LinePlot("(d) Decision curve", curves, *axes)
