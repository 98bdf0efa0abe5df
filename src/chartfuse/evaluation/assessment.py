"""One method's held-out predictions, and their metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from chartfuse.evaluation.bootstrap import RESAMPLE_COUNT, Bootstrap
from chartfuse.labels.targets import Targets
from chartfuse.outcomes.base import Outcome
from chartfuse.outcomes.estimates import Estimate
from chartfuse.outcomes.evaluator import Estimates
from chartfuse.outcomes.metrics import LabelPredictions, MetricKey
from chartfuse.outcomes.registry import get_outcome


@dataclass(frozen=True)
class HeldOutPredictions:
    """One method's predictions for held-out rows. The field names are stored in run records."""

    method: str
    rows: np.ndarray
    """Indices in the cohort."""
    folds: Sequence[str] | np.ndarray
    """The name of the fold in which each row was held out."""
    probabilities: list[np.ndarray]
    """For each label, the calibrated predictions as rows by outputs. A comparator has NaN in the
    rows that lack it."""
    predicted: np.ndarray
    """The predicted targets, rows by labels."""
    inner_auroc: float | None = None
    """The selection score on validation rows inside the training data."""
    description: dict[str, Any] = field(default_factory=dict)
    generations: Sequence[Any] = ()
    inner_auroc_by_fold: dict[str, float | None] = field(default_factory=dict)
    """By fold name, the selection score inside that fold's training rows."""
    operating_points_by_fold: dict[str, Any] = field(default_factory=dict)
    """By fold name, that fit's value of `description["operating_points"]`."""
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """The rows that describe what drives the model, by the stem of their output file."""

    @property
    def is_comparator(self) -> bool:
        """Whether the predictions come from a column of `task.scores` or `task.risks`."""
        return "comparator" in self.description


@dataclass(frozen=True)
class LabelAssessment:
    """The metrics of one method for one label."""

    outcome: Outcome
    rows: np.ndarray
    """The cohort indices of the held-out rows whose label is known."""
    predictions: LabelPredictions
    metrics: Estimates
    fold_metrics: list[dict[MetricKey, float]]
    """Empty with a single test set."""

    @property
    def primary_estimate(self) -> Estimate:
        """The estimate of the metric on which methods are compared."""
        return self.metrics[self.outcome.evaluator.primary_metric.key]

    def summarize_folds(self, key: MetricKey) -> tuple[float, float]:
        """Return the mean and standard deviation of `key` over the folds where it is defined."""
        values = np.array([fold[key] for fold in self.fold_metrics])
        values = values[np.isfinite(values)]
        return (values.mean(), values.std(ddof=1)) if len(values) > 1 else (np.nan, np.nan)


@dataclass(frozen=True)
class Assessment:
    """The metrics of `held_out` by label name, and the `bootstrap` behind their intervals."""

    held_out: HeldOutPredictions
    bootstrap: Bootstrap
    labels: dict[str, LabelAssessment]
    _subsets: dict[tuple[str, bytes], Estimates] = field(default_factory=dict, init=False)

    def estimate_shared_rows(self, label: str, other: Assessment) -> Estimates:
        """Return the metrics of `label` on the rows that `other` also predicted."""
        result = self.labels[label]
        is_shared = np.isin(result.rows, other.labels[label].rows)
        if is_shared.all():
            return result.metrics
        if (key := (label, is_shared.tobytes())) not in self._subsets:
            evaluator, predictions = result.outcome.evaluator, result.predictions.take(is_shared)
            [replicates] = self.bootstrap.compute_replicates([evaluator.build_scorer(predictions)])
            self._subsets[key] = evaluator.estimate_metrics(
                predictions, replicates, training_overlap=1.0 if result.fold_metrics else 0.0
            )
        return self._subsets[key]


def assess_predictions(
    held_out: HeldOutPredictions, targets: Targets, seed: int, resample_count: int = RESAMPLE_COUNT
) -> Assessment:
    """Score `held_out` against `targets`, with intervals from `resample_count` resamples.

    Methods with the same held-out rows and `seed` get the same resamples, which pairs them.
    """
    targets, folds = targets.take(held_out.rows), np.asarray(held_out.folds)
    patient_ids, patients = np.unique(targets.patients, return_inverse=True)
    weights = np.ones(targets.y.shape) if targets.weights is None else targets.weights
    scores, cases = targets.censoring_scores, []
    for index, outcome in enumerate(map(get_outcome, targets.labels)):
        is_known = targets.is_known[:, index] & ~np.isnan(held_out.probabilities[index][:, 0])
        predictions = LabelPredictions(
            outcome.output_names,
            targets.y[:, index],
            held_out.probabilities[index],
            held_out.predicted[:, index],
            patients,
            len(patient_ids),
            weights[:, index],
            censoring_scores=None if scores is None else scores[:, index],
        ).take(is_known)
        ranking_folds = outcome.evaluator.select_ranking_folds(predictions, folds[is_known])
        cases.append((outcome, is_known, replace(predictions, ranking_folds=ranking_folds)))
    bootstrap, labels = Bootstrap(len(patient_ids), seed, resample_count), {}
    scorers = [outcome.evaluator.build_scorer(predictions) for outcome, _, predictions in cases]
    for (outcome, is_known, predictions), replicates in zip(
        cases, bootstrap.compute_replicates(scorers), strict=True
    ):
        fold_metrics = _compute_fold_metrics(outcome, predictions, folds[is_known])
        metrics = outcome.evaluator.estimate_metrics(
            predictions, replicates, training_overlap=1.0 if fold_metrics else 0.0
        )
        labels[outcome.label.name] = LabelAssessment(
            outcome, held_out.rows[is_known], predictions, metrics, fold_metrics
        )
    return Assessment(held_out, bootstrap, labels)


def _compute_fold_metrics(
    outcome: Outcome, predictions: LabelPredictions, folds: np.ndarray
) -> list[dict[MetricKey, float]]:
    if len(names := dict.fromkeys(folds.tolist())) < 2:
        return []
    predictions = replace(predictions, ranking_folds=None)
    return [outcome.evaluator.compute_metrics(predictions.take(folds == name)) for name in names]
