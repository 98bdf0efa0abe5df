"""Confidence intervals of the classification metrics, and their ranges under disclosure control."""

from dataclasses import replace

import numpy as np

from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.outcomes.classification.metrics import (
    AUROC,
    F1,
    MACRO_F1,
    METRICS,
    MULTICLASS_ALIASES,
    ConfusionCounts,
    compute_metrics,
)
from chartfuse.outcomes.classification.one_vs_rest import OneVsRest, build_one_vs_rest
from chartfuse.outcomes.classification.variance import ClassVariances
from chartfuse.outcomes.estimates import (
    Estimate,
    VarianceModel,
    add_combined_interval,
    add_score_interval,
)
from chartfuse.outcomes.evaluator import Estimates
from chartfuse.outcomes.metrics import LabelPredictions, MetricKey, MetricValues

# The z-scores of the true and of the estimated AUROC at which half of the fitted score is noise.
_TRUE_HALF_NOISE_Z, _ESTIMATED_HALF_NOISE_Z = 1.5, 3.5
_MIN_INFLATED_PATIENTS = 3.0
_MIN_UNSOLVABLE_CELLS = 3
"""So many suppressed cells cannot be solved from one rounded value, so the macro F1 is shown."""


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def estimate_metrics(
    predictions: LabelPredictions, replicates: MetricValues, training_overlap: float = 0.0
) -> Estimates:
    """Return the metrics of `predictions` with intervals from their bootstrap `replicates`.

    `Evaluator.estimate_metrics` describes `training_overlap`.
    """
    names = {key.name for key in replicates}
    include_slow = any(metric.is_slow and metric.name in names for metric in METRICS)
    values = compute_metrics(predictions, include_slow=include_slow)
    estimates = {key: Estimate(value, replicates[key]) for key, value in values.items()}
    if not len(predictions.y):
        return estimates
    contrasts = build_one_vs_rest(predictions)
    for contrast in contrasts:
        estimates |= estimate_contrast(contrast, estimates, training_overlap)
    f1_terms = [estimates[MetricKey(F1.name, contrast.class_name)] for contrast in contrasts]
    if is_binary := len(contrasts) == 1:
        f1_terms.append(_estimate_negative_f1(predictions, estimates[MACRO_F1], estimates[F1]))
    estimates[MACRO_F1] = add_combined_interval(estimates[MACRO_F1], f1_terms)
    if is_binary:
        return estimates
    for metric in METRICS:
        if metric.aggregation and metric.name in names:
            is_sum = metric.aggregation == "sum"
            terms = [
                estimates[MetricKey(metric.name, contrast.class_name)]
                for contrast in contrasts
                if is_sum or contrast.is_event.any()
            ]
            estimates[metric.key] = add_combined_interval(
                estimates[metric.key], terms, is_sum=is_sum
            )
    return estimates | {alias: estimates[key] for alias, key in MULTICLASS_ALIASES.items()}


def estimate_contrast(
    contrast: OneVsRest, estimates: Estimates, training_overlap: float
) -> Estimates:
    """Return the defined `estimates` of `contrast` and of the overall metrics, with intervals.

    `Evaluator.estimate_metrics` describes `training_overlap`.
    """
    variances, results, auroc_inflation = ClassVariances(contrast), {}, 1.0
    for metric in METRICS:
        key = MetricKey(metric.name, None if metric.scope == "overall" else contrast.class_name)
        estimate = estimates.get(key)
        if estimate is None or not np.isfinite(estimate.value) or estimate.variance:
            continue
        model = metric.model_variance(variances, estimate.value).fit_dispersion(estimate)
        # The AUROC is first in the registry, so its inflation is known for the other metrics.
        if metric.key == AUROC:
            noise = _estimate_noise_fraction(estimate.value, model, _ESTIMATED_HALF_NOISE_Z)
            auroc_inflation += training_overlap * noise
        inflation = auroc_inflation if metric.is_discrimination else 1.0
        inflated = replace(model, dispersion=model.dispersion * inflation)
        if metric.key == AUROC and training_overlap:
            inflated = _inflate_near_chance(model, training_overlap)
        estimate = add_score_interval(estimate, inflated)
        results[key] = replace(estimate, inflation=inflation, variance=model)
    return results


def _inflate_near_chance(model: VarianceModel, training_overlap: float) -> VarianceModel:
    """Return the AUROC's `model` under cross-validation, inflated according to the true value."""

    def compute_variance(auroc: float) -> float:
        noise = _estimate_noise_fraction(auroc, model, _TRUE_HALF_NOISE_Z)
        return model.function(auroc) * (1 + training_overlap * noise)

    return replace(model, function=compute_variance)


def _estimate_noise_fraction(auroc: float, model: VarianceModel, half_noise_z: float) -> float:
    """Return the approximate fraction of the fitted score that is noise, from 1 at chance to 0.

    Under cross-validation two rows each help to predict the other. That counts their chance
    agreement twice, which doubles the variance for a model that has learned only noise.
    The constants were chosen by simulation, on other seeds than the benchmark's.
    """
    z_score = max(auroc - 0.5, 0) / np.sqrt(model(0.5))
    # With few cases, the bounds of the AUROC limit the inflation.
    damping = max(1 - (_MIN_INFLATED_PATIENTS / model.sample_size) ** 2, 0.5)
    return damping / (1 + (z_score / half_noise_z) ** 4)


def _estimate_negative_f1(
    predictions: LabelPredictions, macro: Estimate, positive: Estimate
) -> Estimate:
    value = 2 * macro.value - np.nan_to_num(positive.value, nan=macro.value)
    negative = Estimate(np.clip(value, 0, 1), 2 * macro.replicates - positive.replicates)
    model = ClassVariances(OneVsRest(predictions, 0)).model_f1(negative.value)
    if not model.sample_size:
        return Estimate(np.nan, negative.replicates)
    return add_score_interval(negative, model.fit_dispersion(negative))


@np.errstate(divide="ignore", invalid="ignore")
def bound_metrics(
    class_names: tuple[str, ...], cell_bounds: np.ndarray, row_bounds: np.ndarray
) -> dict[MetricKey, tuple[float, float]]:
    """Implement `Evaluator.bound_metrics` for `cell_bounds` and `row_bounds` of `class_names`."""
    # The last axis becomes the worst and the best case: the fewest hits with the most errors first.
    hits = np.einsum("kkb->kb", cell_bounds)
    misses = (cell_bounds.sum(axis=1) - hits).clip(
        row_bounds[:, :1] - hits[:, 1:], row_bounds[:, 1:] - hits[:, :1]
    )
    observed = hits + misses[:, ::-1]
    false_positives = np.minimum(
        (cell_bounds.sum(axis=0) - hits)[:, ::-1], observed.sum(axis=0) - observed
    )
    counts = ConfusionCounts(hits, observed, hits + false_positives)
    ranges: MetricValues = {}
    for metric in METRICS:
        if metric.scope == "overall":
            ranges[metric.key] = metric.compute(counts)
        elif metric.scope == "decisions" and len(class_names) == 2:
            ranges[metric.key] = metric.compute(counts)[1]
        elif metric.scope == "decisions":
            rows = np.nan_to_num(metric.compute(counts))
            ranges |= {
                MetricKey(metric.name, name): row
                for name, row in zip(class_names, rows, strict=True)
            }
            ranges[metric.key] = (
                rows[observed[:, 0] > 0].mean(axis=0) if observed.any() else rows[0]
            )
    if _count_suppressed(row_bounds):
        # The size of a class is suppressed, and each of these metrics is a function of it.
        return dict.fromkeys([*ranges, MetricKey("brier")], (np.nan, np.nan))
    if _count_suppressed(cell_bounds) >= _MIN_UNSOLVABLE_CELLS:
        del ranges[MACRO_F1]
    # An undefined metric has no counts to disclose.
    return {key: tuple(np.nan_to_num(limits).tolist()) for key, limits in ranges.items()}


def _count_suppressed(bounds: np.ndarray) -> int:
    return int(np.sum((bounds[..., 0] > 0) & (bounds[..., 1] < MIN_CELL_COUNT)))
