"""One method's performance within subgroups, and tests of whether it differs between them."""

from typing import NamedTuple

import numpy as np

from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.evaluation.assessment import LabelAssessment
from chartfuse.evaluation.bootstrap import Bootstrap
from chartfuse.evaluation.groups import Grouping
from chartfuse.outcomes.estimates import compute_heterogeneity_p, correct_holm
from chartfuse.outcomes.evaluator import Estimates
from chartfuse.outcomes.metrics import LabelPredictions, Metric

MIN_TESTED_PATIENTS = 5
"""A group enters the tests when each stratum has this many patients in it."""


class GroupAssessment(NamedTuple):
    """The predictions and metrics of one subgroup."""

    name: str
    rows: np.ndarray
    """Indices in the cohort."""
    predictions: LabelPredictions
    metrics: Estimates
    """Empty if the group is too small to be tested."""
    is_reportable: bool
    """Whether each stratum has enough patients in the group for its metrics to be shown."""


class Breakdown(NamedTuple):
    """The groups of one subgroup column."""

    column: str
    groups: list[GroupAssessment]
    p_values: dict[Metric, float]
    """For heterogeneity between the groups, with Holm's correction over all columns and metrics."""


def compute_breakdowns(
    assessment: LabelAssessment, groupings: list[Grouping], bootstrap: Bootstrap
) -> list[Breakdown]:
    """Split `assessment` by each of `groupings`, and test on the resamples of `bootstrap`."""
    if not groupings or not len(assessment.rows):
        return []
    outcome, evaluator = assessment.outcome, assessment.outcome.evaluator
    masks = {
        (index, name): mask
        for index, grouping in enumerate(groupings)
        for name in grouping.names
        if (mask := grouping.membership[assessment.rows] == name).any()
    }
    subsets = {key: assessment.predictions.take(mask) for key, mask in masks.items()}
    is_present = outcome.count_strata(assessment.predictions.y) > 0
    min_sizes = {
        key: outcome.count_strata(subset.y, subset.patients)[is_present].min()
        for key, subset in subsets.items()
    }
    scorers = {
        key: evaluator.build_scorer(subset, include_slow=False)
        for key, subset in subsets.items()
        if is_present.sum() > 1 and min_sizes[key] >= MIN_TESTED_PATIENTS
    }
    replicates = dict(zip(scorers, bootstrap.compute_replicates([*scorers.values()]), strict=True))
    groups: list[list[GroupAssessment]] = [[] for _ in groupings]
    for key, subset in subsets.items():
        overlap = masks[key].mean() if assessment.fold_metrics else 0.0
        metrics = (
            evaluator.estimate_metrics(subset, replicates[key], overlap) if key in scorers else {}
        )
        is_reportable = bool(metrics and min_sizes[key] >= MIN_CELL_COUNT)
        rows = assessment.rows[masks[key]]
        groups[key[0]].append(GroupAssessment(key[1], rows, subset, metrics, is_reportable))
    tested = [
        metric
        for metric in evaluator.select_metrics("subgroups")
        if metric.key in assessment.metrics
    ]
    p = np.array([[_compare_groups(column, metric) for metric in tested] for column in groups])
    corrected = correct_holm(p.ravel()).reshape(p.shape)
    return [
        Breakdown(grouping.column, column, dict(zip(tested, row, strict=True)))
        for grouping, column, row in zip(groupings, groups, corrected, strict=True)
    ]


def _compare_groups(groups: list[GroupAssessment], metric: Metric) -> float:
    return compute_heterogeneity_p([group.metrics[metric.key] for group in groups if group.metrics])
