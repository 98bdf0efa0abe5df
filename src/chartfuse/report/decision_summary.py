"""What the report may show of thresholds, comparators and the tables that describe models."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from chartfuse.evaluation.disclosure import DisclosedCount, Disclosure
from chartfuse.evaluation.evaluation import Evaluation, compute_differences, rank_methods
from chartfuse.evaluation.label_summary import DisclosedMetric
from chartfuse.evaluation.model_tables import MODEL_TABLES, tabulate_models
from chartfuse.evaluation.operating_points import PointAssessment
from chartfuse.outcomes.base import Output
from chartfuse.outcomes.estimates import Difference
from chartfuse.outcomes.thresholds import OperatingPoint


class PointSummary(NamedTuple):
    """An operating point, and its rates by name."""

    point: OperatingPoint
    rates: dict[str, DisclosedMetric]


class Comparison(NamedTuple):
    """The selected method against the comparator `name`, on the rows that have the comparator."""

    name: str
    is_calibrated: bool
    size: DisclosedCount
    model_metric: DisclosedMetric
    comparator_metric: DisclosedMetric
    difference: Difference


class DecisionSummary:
    """The parts of `evaluation` behind a decision to use its model, under `disclosure`.

    `operating_points` are by method and then by label.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        operating_points: Mapping[str, Mapping[str, Sequence[PointAssessment]]],
        disclosure: Disclosure,
    ) -> None:
        self._evaluation, self._disclosure = evaluation, disclosure
        self.outcomes, self.methods = evaluation.outcomes, rank_methods(evaluation.assessments)
        self.tables = {name: tabulate_models(evaluation, name) for name in MODEL_TABLES}
        """They hold no count, and name no word, code or category that few patients have."""
        selected_points = operating_points.get(str(evaluation.selected), {})
        self.points = {
            (outcome.label.name, output): self._disclose_points(outcome.label.name, points)
            for outcome in self.outcomes
            for output in outcome.main_outputs
            if (points := _select_output(selected_points.get(outcome.label.name, ()), output))
        }
        """The selected method's, by label and output."""
        self.comparisons = {
            outcome.label.name: list(self._compare(outcome.label.name)) for outcome in self.outcomes
        }

    def _compare(self, label: str) -> Iterator[Comparison]:
        assessments, pairs = self._evaluation.assessments, self._evaluation.comparator_pairs
        for method, name in pairs:
            model, comparator = assessments[method], assessments[name]
            if not len(rows := comparator.labels[label].rows):
                continue
            key = comparator.labels[label].outcome.evaluator.primary_metric.key
            model_metric, comparator_metric = (
                DisclosedMetric(x.value, x.low, x.high)
                for x in (
                    y.estimate_shared_rows(label, comparator)[key] for y in (model, comparator)
                )
            )
            yield Comparison(
                name,
                comparator.held_out.description["comparator"] == "score",
                self._disclosure.disclose_share(len(rows), len(model.labels[label].rows)),
                model_metric,
                comparator_metric,
                compute_differences(assessments, pairs, label, key)[pairs.index((method, name))],
            )

    def _disclose_points(self, label: str, points: list[PointAssessment]) -> list[PointSummary]:
        """Withhold a point if its cells, or their differences from a shown point's, are small."""
        result = self._evaluation.assessments[str(self._evaluation.selected)].labels[label]
        patients, is_case = result.predictions.patients, points[0].is_case

        def has_small_cell(first: np.ndarray, second: np.ndarray) -> bool:
            cells = (
                side & group
                for side in (first & ~second, second & ~first)
                for group in (is_case, ~is_case)
            )
            counts = (np.count_nonzero(np.bincount(patients[cell])) for cell in cells)
            return any(self._disclosure.disclose_count(int(count)).is_small for count in counts)

        shown = [np.zeros(len(is_case), bool), np.ones(len(is_case), bool)]
        summaries = {}
        for _, point, _, is_flagged, rates in sorted(points, key=lambda x: not x.point.is_chosen):
            metrics = {name: DisclosedMetric(*rate) for name, rate in rates.items()}
            if any(has_small_cell(is_flagged, other) for other in shown):
                metrics = dict.fromkeys(rates, DisclosedMetric(np.nan, is_suppressed=True))
            else:
                shown.append(is_flagged)
            summaries[point] = PointSummary(point, metrics)
        return [summaries[assessment.point] for assessment in points]


def _select_output(points: Sequence[PointAssessment], output: Output) -> list[PointAssessment]:
    return [point for point in points if point.output == output]
