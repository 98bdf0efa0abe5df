"""The metrics of a time to an event, for each cause and horizon, with their intervals.

Resampling is linearized: a resample moves a metric by the sum of the influences of the patients
that it adds and removes. That sum includes the effect of estimating the censoring weights again.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from chartfuse.labels.event_times import parse_horizons
from chartfuse.labels.targets import Label
from chartfuse.outcomes.classification.intervals import estimate_contrast
from chartfuse.outcomes.classification.one_vs_rest import OneVsRest
from chartfuse.outcomes.classification.variance import ClassVariances
from chartfuse.outcomes.estimates import (
    Estimate,
    VarianceModel,
    add_combined_interval,
    add_score_interval,
)
from chartfuse.outcomes.evaluator import Estimates
from chartfuse.outcomes.metrics import LabelPredictions, Metric, MetricKey, MetricValues, Scorer
from chartfuse.outcomes.survival.concordance import compute_auroc, compute_c_index
from chartfuse.outcomes.survival.weights import HorizonWeights, assign_censoring_strata

_COMPARED = ("differences", "folds")
AUROC = Metric("auroc", "AUROC", tables=(*_COMPARED, "subgroups"), digits=3, noun="AUROC")
C_INDEX = Metric("c_index", "C-index", tables=_COMPARED, digits=3)
BRIER = Metric("brier", "Brier score", tables=_COMPARED, digits=3)
SCALED_BRIER = Metric("scaled_brier", "Scaled Brier score", tables=_COMPARED, digits=3)
OBSERVED_EXPECTED = Metric(
    "observed_expected", "Observed / expected", tables=("subgroups",), noun="calibration"
)
METRICS = (AUROC, C_INDEX, BRIER, SCALED_BRIER, OBSERVED_EXPECTED)
"""Each has a value for every cause and horizon, and their mean under `Metric.key`."""


class Statistic(NamedTuple):
    """A metric's value, and its derivative by the number of times that each row counts."""

    value: float
    influence: np.ndarray


@dataclass(frozen=True)
class CauseAtHorizon:
    """One output of `predictions`: the cause `cause_index` of `label` by `horizon_index`."""

    label: Label
    predictions: LabelPredictions
    cause_index: int
    horizon_index: int
    weights: HorizonWeights

    @property
    def horizon_seconds(self) -> int:
        """The length of the horizon."""
        return parse_horizons(self.label.horizons)[self.horizon_index]

    @property
    def risk(self) -> np.ndarray:
        """Each row's predicted incidence."""
        output_index = self.cause_index * len(self.label.horizons) + self.horizon_index
        return self.predictions.outputs[:, output_index].astype(np.float64)

    @property
    def is_case(self) -> np.ndarray:
        """Whether each row had the cause by the horizon."""
        return self.weights.states == self.cause_index + 1

    def get_key(self, metric: Metric) -> MetricKey:
        """Return the key of `metric` for this output."""
        cause, horizon = (
            self.label.classes[self.cause_index],
            self.label.horizons[self.horizon_index],
        )
        return MetricKey(metric.name, cause, horizon)

    def build_contrast(self) -> OneVsRest:
        """Return the output as a binary label with censoring weights."""
        risk, y = self.risk, self.is_case.astype(np.int64)
        binary = replace(
            self.predictions,
            output_names=("0", "1"),
            y=y,
            outputs=np.column_stack([1 - risk, risk]),
            decisions=np.zeros_like(y),
            weights=self.weights.values,
        )
        return OneVsRest(binary, 1)

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_statistics(self, *, include_slow: bool) -> dict[Metric, Statistic]:
        """Return each of `METRICS`; the C-index only if `include_slow`."""
        risk, is_case = self.risk, self.is_case
        auroc, influence = compute_auroc(risk, is_case, self.weights.values)
        observed, brier = map(self._compute_weighted_mean, (is_case, (is_case - risk) ** 2))
        expected = _compute_mean(risk)
        null_brier = Statistic(
            np.float64(observed.value * (1 - observed.value) if np.isfinite(auroc) else np.nan),
            (1 - 2 * observed.value) * observed.influence,
        )
        unexplained = _divide(brier, null_brier)
        statistics = {
            AUROC: Statistic(auroc, influence + self.weights.compute_indirect_influence(influence)),
            BRIER: brier,
            SCALED_BRIER: Statistic(1 - unexplained.value, -unexplained.influence),
            OBSERVED_EXPECTED: _divide(observed, expected),
        }
        if not self.weights.is_identified:
            statistics = dict.fromkeys(statistics, Statistic(np.nan, np.zeros(len(risk))))
        if include_slow:
            arguments = risk, self.predictions.y, self.cause_index + 1, self.horizon_seconds
            statistics[C_INDEX] = Statistic(*compute_c_index(*arguments))
        return statistics

    def _compute_weighted_mean(self, values: np.ndarray) -> Statistic:
        terms = self.weights.values * values
        mean = _compute_mean(terms)
        indirect = self.weights.compute_indirect_influence(terms) / len(terms)
        return Statistic(mean.value, mean.influence + indirect)


def _compute_mean(values: np.ndarray) -> Statistic:
    mean = values.sum() / len(values)
    return Statistic(mean, (values - mean) / len(values))


def _divide(numerator: Statistic, denominator: Statistic) -> Statistic:
    ratio = numerator.value / denominator.value
    return Statistic(
        ratio, (numerator.influence - ratio * denominator.influence) / denominator.value
    )


def iter_outputs(label: Label, predictions: LabelPredictions) -> Iterator[CauseAtHorizon]:
    """Yield each cause and horizon of `label`, with weights estimated from `predictions` alone."""
    y, scores = predictions.y, predictions.censoring_scores
    weights = [
        HorizonWeights(
            y, horizon, None if scores is None else assign_censoring_strata(y, horizon, scores)
        )
        for horizon in parse_horizons(label.horizons)
    ]
    for cause_index, horizon_index in np.ndindex(len(label.classes), len(weights)):
        yield CauseAtHorizon(label, predictions, cause_index, horizon_index, weights[horizon_index])


def compute_statistics(
    label: Label, predictions: LabelPredictions, *, include_slow: bool = True
) -> dict[MetricKey, Statistic]:
    """Return the metrics of `predictions` of `label`: first the means, then each output's.

    A mean skips undefined values. The C-index needs `include_slow`.
    """
    by_output = {
        output.get_key(metric): statistic
        for output in iter_outputs(label, predictions)
        for metric, statistic in output.compute_statistics(include_slow=include_slow).items()
    }
    means = {}
    for name in dict.fromkeys(key.name for key in by_output):
        terms = [
            term for key, term in by_output.items() if key.name == name and np.isfinite(term.value)
        ] or [Statistic(np.nan, np.zeros(len(predictions.y)))]
        means[MetricKey(name)] = Statistic(
            np.mean([term.value for term in terms]).item(),
            np.mean([term.influence for term in terms], axis=0),
        )
    return means | by_output


def build_scorer(label: Label, predictions: LabelPredictions, *, include_slow: bool) -> Scorer:
    """Return the scorer of `predictions` of `label`. The C-index needs `include_slow`."""
    statistics = compute_statistics(label, predictions, include_slow=include_slow)
    keys, patient_influences = list(statistics), []
    for statistic in statistics.values():
        influence = np.nan_to_num(statistic.influence, posinf=0, neginf=0)
        patient_influences.append(predictions.sum_by_patient(influence))
    influences = np.array(patient_influences)
    values = np.array([[statistic.value] for statistic in statistics.values()])
    # The influences of all patients sum to zero, so the original sample gives `values`.
    return lambda weights: dict(zip(keys, values + influences @ weights, strict=True))


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def estimate_metrics(
    label: Label, predictions: LabelPredictions, replicates: MetricValues, training_overlap: float
) -> Estimates:
    """Implement `Evaluator.estimate_metrics` for `label`, with the variance models of classes."""
    statistics = compute_statistics(label, predictions, include_slow=C_INDEX.key in replicates)
    estimates = {key: Estimate(float(statistics[key].value), replicates[key]) for key in replicates}
    if not len(predictions.y):
        return estimates
    for output in iter_outputs(label, predictions):
        keys = {
            metric.key: key for metric in METRICS if (key := output.get_key(metric)) in estimates
        }
        binary = {name: estimates[key] for name, key in keys.items()}
        binary |= _estimate_output(output.build_contrast(), binary, training_overlap)
        estimates |= {key: binary[name] for name, key in keys.items()}
    for metric in METRICS:
        if metric.key in estimates:
            terms = [term for key, term in estimates.items() if key.name == metric.name][1:]
            estimates[metric.key] = _estimate_mean(metric, estimates[metric.key], terms)
    return estimates


def _estimate_output(contrast: OneVsRest, estimates: Estimates, overlap: float) -> Estimates:
    variances = ClassVariances(contrast)
    results = estimate_contrast(contrast, estimates, overlap)
    if AUROC.key not in results:
        return results
    models = {C_INDEX.key: variances.model_auroc, SCALED_BRIER.key: variances.model_bootstrap}
    for key, create_model in models.items():
        if key in estimates and np.isfinite(estimates[key].value):
            estimate = replace(estimates[key], inflation=results[AUROC.key].inflation)
            results[key] = _add_inflated_interval(estimate, create_model(estimate.value))
    return results


def _estimate_mean(metric: Metric, mean: Estimate, terms: list[Estimate]) -> Estimate:
    terms = [term for term in terms if np.isfinite(term.low)]
    if len(terms) == 1 and terms[0].value == mean.value:
        return terms[0]
    combined = add_combined_interval(mean, terms)
    if not terms or metric not in (SCALED_BRIER, OBSERVED_EXPECTED):
        return combined
    # These are not proportions, as the other users of a combined interval assume.
    model = VarianceModel(lambda _: 1.0, combined.sample_size, np.inf, prior_size=0)
    unbounded = _add_inflated_interval(replace(mean, inflation=combined.inflation), model)
    return unbounded if metric == SCALED_BRIER else replace(combined, variance=unbounded.variance)


def _add_inflated_interval(estimate: Estimate, model: VarianceModel) -> Estimate:
    model = model.fit_dispersion(estimate)
    inflated = replace(model, dispersion=model.dispersion * estimate.inflation)
    return add_score_interval(estimate, inflated)
