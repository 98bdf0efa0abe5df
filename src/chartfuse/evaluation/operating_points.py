"""What each threshold of a method does to held-out rows: the rows of thresholds.csv."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from chartfuse.evaluation.assessment import Assessment, HeldOutPredictions, LabelAssessment
from chartfuse.outcomes.base import Output
from chartfuse.outcomes.estimates import CRITICAL_Z, Estimate, VarianceModel, add_score_interval
from chartfuse.outcomes.thresholds import OperatingPoint, flag_risks

RATE_NAMES = ("share_flagged", "sensitivity", "specificity", "ppv", "npv", "net_benefit")
_SCHEMA = (
    dict.fromkeys(("method", "label", "class", "horizon", "rule"), pl.String)
    | {"target": pl.Float64, "chosen": pl.Boolean, "threshold": pl.Float64}
    | dict.fromkeys(RATE_NAMES, pl.Float64)
    | {f"{name}_{side}": pl.Float64 for name in RATE_NAMES for side in ("low", "high")}
)
_MAX_THRESHOLD = 1 - 1e-9
_UNDEFINED = (np.nan, np.nan, np.nan)
type Interval = tuple[float, float, float]
"""A value, then the limits of its 95% interval."""


class PointAssessment(NamedTuple):
    """The held-out performance of the saved model's `point` on `output`."""

    output: Output
    point: OperatingPoint
    is_case: np.ndarray
    is_flagged: np.ndarray
    """For each row of the label's assessment, under the threshold of the row's own fold."""
    rates: dict[str, Interval]


def assess_operating_points(assessment: Assessment, label: str) -> list[PointAssessment]:
    """Return the performance of each operating point of `label` in `assessment`."""
    held_out, result = assessment.held_out, assessment.labels[label]
    saved_points = _get_points(held_out, label)
    if not saved_points or not len(result.rows):
        return []
    folds = np.asarray(held_out.folds)[np.isin(held_out.rows, result.rows)]
    fold_names, fold_indices = np.unique(folds, return_inverse=True)
    thresholds = np.array(
        [[point.threshold for point in _get_points(held_out, label, name)] for name in fold_names]
    )
    predictions, assessments = result.predictions, []
    for output in result.outcome.evaluated_outputs:
        observed = result.outcome.observe_output(
            predictions.y, output, predictions.censoring_scores
        )
        is_case = observed[0].astype(bool)
        for index, point in enumerate(saved_points):
            if point.output_index == output.column:
                row_thresholds = thresholds[fold_indices, index]
                is_flagged = predictions.outputs[:, output.column] >= row_thresholds
                rates = _estimate_rates(result, is_case, observed[1], is_flagged, row_thresholds)
                assessments.append(PointAssessment(output, point, is_case, is_flagged, rates))
    return assessments


def tabulate_operating_points(
    points: Mapping[str, Mapping[str, list[PointAssessment]]],
) -> pl.DataFrame:
    """Return the rows of thresholds.csv for `points`, which are by method and then by label."""

    def iter_rows() -> Iterator[tuple[Any, ...]]:
        for method, by_label in points.items():
            for label, assessments in by_label.items():
                for output, point, _, _, rates in assessments:
                    yield (
                        *(method, label, output.class_name, output.horizon),
                        *(point.rule, point.target, point.is_chosen, point.threshold),
                        *(rates[name][0] for name in RATE_NAMES),
                        *(limit for name in RATE_NAMES for limit in rates[name][1:]),
                    )

    return pl.DataFrame(list(iter_rows()), _SCHEMA, orient="row").fill_nan(None)


def flag_held_out(held_out: HeldOutPredictions, label: str, risks: np.ndarray) -> np.ndarray:
    """Return `flag_risks` for the `risks` of `label` in `held_out`, by each row's own fold."""
    flags, folds = np.empty(risks.shape), np.asarray(held_out.folds)
    for name in np.unique(folds):
        flags[folds == name] = flag_risks(_get_points(held_out, label, name), risks[folds == name])
    return flags


def _get_points(held_out: HeldOutPredictions, label: str, fold: str = "") -> list[OperatingPoint]:
    """Return the points of the fit of `fold`, or else those of the saved model."""
    saved_points = held_out.description.get("operating_points", {})
    points = held_out.operating_points_by_fold.get(fold, saved_points)
    return [OperatingPoint(*point) for point in points.get(label, ())]


def _estimate_rates(
    result: LabelAssessment,
    is_case: np.ndarray,
    censoring_weights: np.ndarray,
    is_flagged: np.ndarray,
    thresholds: np.ndarray,
) -> dict[str, Interval]:
    def estimate_proportion(is_hit: np.ndarray, weights: np.ndarray) -> Interval:
        value, variance, patient_count, row_count = _compute_mean(result, is_hit, weights)
        if not row_count:
            return _UNDEFINED
        # At 0% and 100% the variance is unknown, so each patient counts as one observation.
        size = min(value * (1 - value) / variance, row_count) if variance > 1e-20 else patient_count
        model = VarianceModel(lambda p: p * (1 - p) / size, size, is_binomial=True)
        estimate = add_score_interval(Estimate(value, np.zeros(0)), model)
        return value, estimate.low, estimate.high

    odds = thresholds / (1 - np.minimum(thresholds, _MAX_THRESHOLD))
    benefits = is_flagged * np.where(is_case, 1, -odds)
    benefit, variance, _, _ = _compute_mean(result, benefits, censoring_weights)
    margin = CRITICAL_Z * variance**0.5
    return {
        "share_flagged": estimate_proportion(is_flagged, np.ones(len(is_flagged))),
        "sensitivity": estimate_proportion(is_flagged, censoring_weights * is_case),
        "specificity": estimate_proportion(~is_flagged, censoring_weights * ~is_case),
        "ppv": estimate_proportion(is_case, censoring_weights * is_flagged),
        "npv": estimate_proportion(~is_case, censoring_weights * ~is_flagged),
        "net_benefit": (benefit, benefit - margin, benefit + margin),
    }


def _compute_mean(
    result: LabelAssessment, values: np.ndarray, weights: np.ndarray
) -> tuple[float, float, int, int]:
    """Return the weighted mean, its variance between patients, and their and the rows' counts."""
    totals, sums = map(result.predictions.sum_by_patient, (weights, weights * values))
    if not (total := totals.sum()):
        return np.nan, np.nan, 0, 0
    mean = sums.sum() / total
    variance = np.square((sums - mean * totals) / total).sum()
    return float(mean), float(variance), int((totals > 0).sum()), int((weights > 0).sum())
