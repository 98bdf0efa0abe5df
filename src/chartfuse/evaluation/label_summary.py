"""The performance of all methods for one label, after disclosure control."""

from collections.abc import Sequence
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import numpy as np

from chartfuse.evaluation.assessment import LabelAssessment
from chartfuse.evaluation.counts import CountAudit
from chartfuse.evaluation.disclosure import DisclosedCount, DisclosedPartition
from chartfuse.evaluation.evaluation import Ablation, Evaluation, compute_differences, rank_methods
from chartfuse.evaluation.subgroups import Breakdown, GroupAssessment
from chartfuse.outcomes.base import Outcome
from chartfuse.outcomes.estimates import SIGNIFICANCE_LEVEL, Difference
from chartfuse.outcomes.evaluator import Evaluator
from chartfuse.outcomes.metrics import Metric, MetricKey
from chartfuse.outcomes.plots import PlotGroup

_MAX_FEATURED_METHODS = 4


class DisclosedMetric(NamedTuple):
    """A metric's value and 95% interval, as far as they may be shown."""

    value: float
    low: float = np.nan
    high: float = np.nan
    is_suppressed: bool = False
    """If true, the three numbers are NaN, because they would disclose a small count."""


type DisclosedMetrics = dict[MetricKey, DisclosedMetric]


class GroupSummary(NamedTuple):
    """One subgroup. If it is too small to report, it has only a `name` and a `size`."""

    name: str
    size: DisclosedCount
    case_count: DisclosedCount | None
    metrics: DisclosedMetrics


class BreakdownSummary(NamedTuple):
    """The disclosed form of a `Breakdown`. `is_tested` is false if no group was large enough."""

    column: str
    groups: list[GroupSummary]
    p_values: dict[Metric, float]
    is_tested: bool
    gaps: dict[Metric, tuple[GroupSummary, GroupSummary]]
    """For each metric that differs significantly, the lower and the higher group that differ most
    clearly."""


class LabelSummary:
    """What the report may show for `outcome` of the one or more methods in `evaluation`.

    `audit` has the counts that may be shown, and `ablations` are the pairs of methods to compare.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        outcome: Outcome,
        audit: CountAudit,
        ablations: Sequence[Ablation],
    ) -> None:
        self._outcome, self._audit, evaluator = outcome, audit, outcome.evaluator
        self.name = name = outcome.label.name
        self.stratum_names, self.layout = outcome.stratum_names, evaluator.layout
        self.stratum_noun, self.row_noun = outcome.stratum_noun, evaluation.cohort.row_noun
        self.ppv_metrics = [metric for metric in evaluator.metrics if metric.name == "precision"]
        """The positive predictive value, if the outcome has one."""
        self.primary_metric, self.chance_level = evaluator.primary_metric, evaluator.chance_level
        assessments, selected = evaluation.assessments, str(evaluation.selected)
        self._results = {
            method: assessments[method].labels[name] for method in rank_methods(assessments)
        }
        predictions = self._results[selected].predictions
        self.is_weighted = predictions.is_weighted
        sizes = map(audit.disclosure.disclose_count, outcome.count_strata(predictions.y))
        self.has_hidden_stratum = any(size.is_small for size in sizes)
        """Whether the size of a stratum is suppressed, which the steps of a curve would show."""
        self.is_ranked_within_folds = predictions.ranking_folds is not None
        self.metrics = {
            method: disclose_metrics(evaluator, result, audit.get_confusion(method, outcome))
            for method, result in self._results.items()
        }
        """By method, in the order of inner validation."""

        expected = evaluation.assess_selection().labels[name]
        self.expected_metrics = disclose_metrics(
            evaluator, expected, audit.get_confusion(None, outcome)
        )
        """Of `Evaluation.assess_selection`. The sentences below refer to them."""
        self.is_nested = expected is not self._results[selected]
        threshold = assessments[selected].held_out.description.get("thresholds", {}).get(name)
        self.performance_sentences = list(
            evaluator.describe_performance(
                expected.metrics, threshold, is_cross_validated=bool(expected.fold_metrics)
            )
        )
        self.calibration_cautions = list(evaluator.describe_miscalibration(expected.metrics))

        pairs = evaluation.baseline_pairs
        self.differences = {
            metric: {
                pair[0]: Difference(
                    np.nan, p=difference.p, p_holm=difference.p_holm, is_withheld=True
                )
                if any(self.metrics[method][metric.key].is_suppressed for method in pair)
                else difference
                for pair, difference in zip(
                    pairs, compute_differences(assessments, pairs, name, metric.key), strict=True
                )
            }
            for metric in (self.primary_metric, *self.layout.difference_metrics)
        }
        """By metric and method, the difference from the baseline."""
        pairs = [(ablation.method, ablation.reduced_method) for ablation in ablations]
        differences = compute_differences(assessments, pairs, name, self.primary_metric.key)
        self.ablations = dict(zip(ablations, differences, strict=True))
        """The gain in the primary metric from each ablation's added modalities."""
        self.fold_summaries = {
            method: {
                metric: None
                if self.metrics[method][metric.key].is_suppressed
                else result.summarize_folds(metric.key)
                for metric in evaluator.select_metrics("folds")
            }
            for method, result in self._results.items()
            if self._results[selected].fold_metrics
        }
        """By method and metric, the mean and standard deviation over folds; None if suppressed."""

        methods = selected, evaluation.primary, evaluation.baseline, *self._results
        featured = [method for method in dict.fromkeys(methods) if method][:_MAX_FEATURED_METHODS]
        self.confusion_matrices = {
            method: [row.cells for row in audit.get_confusion(method, outcome)]
            for method in featured
        }
        """Of the selected, primary and baseline methods, then the next best."""
        self.breakdowns = {
            method: [
                self._disclose_breakdown(method, column, breakdown)
                for column, breakdown in enumerate(evaluation.compute_breakdowns(method, name))
            ]
            for method in evaluation.subgroup_methods
        }

    @cached_property
    def plots(self) -> PlotGroup | None:
        """The curves of the methods in `confusion_matrices`, unless `has_hidden_stratum`."""
        if self.has_hidden_stratum:
            return None
        results = {method: self._results[method] for method in self.confusion_matrices}
        return self._outcome.evaluator.compute_plots(
            {method: (result.predictions, result.metrics) for method, result in results.items()},
            is_full=self._audit.disclosure.is_full,
        )

    def _disclose_breakdown(
        self, method: str, column: int, breakdown: Breakdown
    ) -> BreakdownSummary:
        sizes, groups = self._audit.get_group_sizes(self.name, column).cells, []
        for index, (group, size) in enumerate(zip(breakdown.groups, sizes, strict=True)):
            if not (group.metrics if self._audit.disclosure.is_full else group.is_reportable):
                groups.append(GroupSummary(group.name, size, None, {}))
                continue
            confusion = self._audit.get_confusion(method, self._outcome, column, index)
            stratum = self.layout.case_stratum
            case_count = None if stratum is None else DisclosedCount(*confusion[stratum].total)
            metrics = disclose_metrics(self._outcome.evaluator, group, confusion)
            groups.append(GroupSummary(group.name, size, case_count, metrics))
        is_tested = any(group.metrics for group in breakdown.groups)
        gaps = {
            metric: (groups[lower], groups[higher])
            for metric, p in breakdown.p_values.items()
            if p < SIGNIFICANCE_LEVEL
            for lower, higher in [_find_clearest_gap(breakdown.groups, metric.key)]
        }
        return BreakdownSummary(breakdown.column, groups, breakdown.p_values, is_tested, gaps)


def _find_clearest_gap(groups: Sequence[GroupAssessment], key: MetricKey) -> tuple[int, int]:
    """Return the indices of the lower and the higher of the two `groups` that differ most in `key`.

    The difference is relative to their intervals, so that a small group's noise is not chosen.
    """
    estimates = {index: group.metrics[key] for index, group in enumerate(groups) if group.metrics}

    def compute_ratio(pair: tuple[int, int]) -> float:
        lower, higher = estimates[pair[0]], estimates[pair[1]]
        margin = np.hypot(lower.high - lower.value, higher.value - higher.low)
        return float(np.nan_to_num((higher.value - lower.value) / max(margin, 1e-12)))

    return max(permutations(estimates, 2), key=compute_ratio)


def disclose_metrics(
    evaluator: Evaluator,
    result: LabelAssessment | GroupAssessment,
    confusion: Sequence[DisclosedPartition],
) -> DisclosedMetrics:
    """Return the metrics of `result`, without those that would disclose a count.

    A metric is kept if `evaluator` can derive it from the disclosed `confusion` matrix alone.
    """
    metrics = {
        key: DisclosedMetric(estimate.value, estimate.low, estimate.high)
        for key, estimate in result.metrics.items()
    }
    bounds = np.array([row.bounds for row in confusion]), np.array([row.total for row in confusion])
    if all((limits[..., 0] == limits[..., 1]).all() for limits in bounds):
        return metrics
    for key, (low, high) in evaluator.bound_metrics(*bounds).items():
        if round(low, 3) != round(high, 3):  # Also true for NaN.
            metrics[key] = DisclosedMetric(np.nan, is_suppressed=True)
    return metrics
