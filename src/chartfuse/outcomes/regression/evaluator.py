"""The `Evaluator` of a numeric label."""

from collections.abc import Iterator, Mapping
from string.templatelib import Template
from typing import override

import numpy as np

from chartfuse.outcomes.evaluator import (
    ChecklistAnswers,
    Estimates,
    Evaluator,
    MetricTable,
    ReportLayout,
)
from chartfuse.outcomes.metrics import LabelPredictions, MetricKey, MetricValues
from chartfuse.outcomes.plots import PlotGroup
from chartfuse.outcomes.regression import curves
from chartfuse.outcomes.regression.calibration import NOMINAL_COVERAGE
from chartfuse.outcomes.regression.metrics import (
    COVERAGE,
    INTERVAL_WIDTH,
    MAE,
    MAE_REDUCTION,
    METRICS,
    R2,
    RMSE,
    RegressionScorer,
    compute_metrics,
    estimate_metrics,
)
from chartfuse.outcomes.scales import NUMBER_SCALE

_MAX_COVERAGE_SHORTFALL = 0.03
_CHECKLIST = ChecklistAnswers(
    "For a number, a standardised score, then an estimate with a 90% prediction interval.",
    "For a number, conformal quantiles of the residuals.",
    "The errors of a number are in its own units.",
)


class RegressionEvaluator(Evaluator):
    """Evaluates estimates by their errors, and prediction intervals by their coverage."""

    metrics, chance_level = METRICS, 0.0

    @override
    def select_ranking_folds(self, predictions: LabelPredictions, folds: np.ndarray) -> None:
        return None

    @override
    def build_scorer(
        self, predictions: LabelPredictions, *, include_slow: bool = True
    ) -> RegressionScorer:
        return RegressionScorer(predictions)

    @override
    def compute_metrics(self, predictions: LabelPredictions) -> dict[MetricKey, float]:
        return compute_metrics(predictions)

    @override
    def estimate_metrics(
        self, predictions: LabelPredictions, replicates: MetricValues, training_overlap: float
    ) -> Estimates:
        return estimate_metrics(predictions, replicates)

    @override
    def bound_metrics(
        self, cell_bounds: np.ndarray, row_bounds: np.ndarray
    ) -> dict[MetricKey, tuple[float, float]]:
        missed, covered = cell_bounds[0]
        low, high = covered / np.maximum(covered + missed[::-1], 1)
        return {COVERAGE: (float(low), float(high))}

    @property
    @override
    def layout(self) -> ReportLayout:
        note = (
            f"MAE, RMSE and the mean interval width are in the units of {self.label.name}. MAE "
            "reduction is the share by which the MAE is below that of always predicting the "
            "median. Coverage is the share of values inside their intervals, ideally 0.9."
        )
        return ReportLayout(
            primary_title=self.primary_metric.title,
            tile_titles={
                MAE: "Mean absolute error",
                MAE_REDUCTION: "MAE reduction",
                R2: "R²",
                COVERAGE: "Coverage of 90% intervals",
            },
            terminal_titles={MAE: "MAE", R2: "R²", COVERAGE: "Coverage"},
            tables=[MetricTable(f"Errors and intervals for {self.label.name}", METRICS, note)],
            difference_metrics=self.select_metrics("differences")[1:],
            difference_note="Lower is better, except for R².",
            subgroup_note="The MAE is larger in a group whose values vary more.",
            case_stratum=None,
            checklist=_CHECKLIST,
            has_confusion_matrix=False,
        )

    @override
    def compute_plots(
        self, results: Mapping[str, tuple[LabelPredictions, Estimates]], *, is_full: bool = False
    ) -> PlotGroup | None:
        by_method = {
            method: groups
            for method, (predictions, _) in results.items()
            if (groups := curves.group_predictions(predictions))
        }
        if not by_method:
            return None
        note = (
            f"Each point is a group of at least {curves.MIN_GROUP_PATIENTS} patients with similar "
            "estimates. In (a) it is their median value, and the bars of the first method span "
            "the middle half of their values."
        )
        plots = curves.plot_groups(self.label.name, by_method)
        return PlotGroup(f"Estimates of {self.label.name}", plots, note, compares_methods=True)

    @override
    def describe_performance(
        self, estimates: Estimates, threshold: float | None, *, is_cross_validated: bool
    ) -> Iterator[str | Template]:
        if np.isnan(estimates[MAE_REDUCTION].value):
            yield "The held-out encounters have fewer than two values, so it cannot be judged."
            return
        yield t"Its estimates are off by {MAE:value} on average (RMSE {RMSE:value})."
        if estimates[MAE_REDUCTION].low > self.chance_level:
            yield t"That is {MAE_REDUCTION:percent} less than always predicting the median."
        else:
            yield "That is not shown to be better than always predicting the median."
        yield t"Its 90% intervals are {INTERVAL_WIDTH:value} wide on average,"
        yield t"and hold {COVERAGE:percent} of the values."

    @override
    def describe_miscalibration(self, estimates: Estimates) -> Iterator[Template]:
        coverage = estimates[COVERAGE]
        is_short = coverage.value < NOMINAL_COVERAGE - _MAX_COVERAGE_SHORTFALL
        if is_short and coverage.excludes(NOMINAL_COVERAGE):
            yield (
                t"The 90% intervals of {self.label.name} are too narrow: their coverage is "
                t"{COVERAGE:interval}. Refit the model before you use them."
            )

    @override
    def describe_prediction(
        self, outputs: np.ndarray, decision: int, threshold: float | None
    ) -> tuple[list[tuple[str, float | str, str]], str]:
        estimate, low, high = map(NUMBER_SCALE.format_value, outputs)
        return [
            ("Estimate", estimate, f"of {self.label.name}"),
            ("90% interval", f"{low} to {high}", "from held-out training patients"),
        ], (
            "Of 100 encounters with this estimate, the model expects about half to lie above it, "
            "and about 90 to lie in the interval."
        )
