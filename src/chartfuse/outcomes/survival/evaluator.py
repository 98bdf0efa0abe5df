"""The `Evaluator` of a time to an event."""

from collections.abc import Iterator, Mapping
from string.templatelib import Template
from typing import override

import numpy as np

from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.outcomes.classification.evaluator import describe_ratio_error
from chartfuse.outcomes.evaluator import (
    ChecklistAnswers,
    Estimates,
    Evaluator,
    MetricTable,
    ReportLayout,
)
from chartfuse.outcomes.metrics import LabelPredictions, MetricKey, MetricValues, Scorer
from chartfuse.outcomes.plots import LinePlot, PlotGroup
from chartfuse.outcomes.survival import curves, metrics
from chartfuse.outcomes.survival.metrics import (
    AUROC,
    BRIER,
    C_INDEX,
    METRICS,
    OBSERVED_EXPECTED,
    SCALED_BRIER,
)

_METRIC_NOTE = (
    "The AUROC compares encounters that had the cause by the horizon with all others. A scaled "
    "Brier score is 0 for one risk for everyone, and 1 for perfect risks. Observed over expected "
    "is ideally 1. All but the C-index are weighted for censoring."
)


class SurvivalEvaluator(Evaluator):
    """Evaluates each cause at each horizon, and compares methods on the mean over them."""

    metrics, chance_level = METRICS, 0.5

    @override
    def tabulate_key(self, key: MetricKey) -> dict[str, str | None]:
        return {"metric": key.name, "class": key.class_name, "horizon": key.horizon}

    @override
    def plot_prediction(self, outputs: np.ndarray) -> LinePlot:
        return curves.plot_encounter(self.label, outputs)

    @override
    def select_ranking_folds(self, predictions: LabelPredictions, folds: np.ndarray) -> None:
        return None

    @override
    def build_scorer(self, predictions: LabelPredictions, *, include_slow: bool = True) -> Scorer:
        return metrics.build_scorer(self.label, predictions, include_slow=include_slow)

    @override
    def compute_metrics(self, predictions: LabelPredictions) -> dict[MetricKey, float]:
        statistics = metrics.compute_statistics(self.label, predictions)
        return {key: float(statistic.value) for key, statistic in statistics.items()}

    @override
    def estimate_metrics(
        self, predictions: LabelPredictions, replicates: MetricValues, training_overlap: float
    ) -> Estimates:
        return metrics.estimate_metrics(self.label, predictions, replicates, training_overlap)

    @override
    def bound_metrics(
        self, cell_bounds: np.ndarray, row_bounds: np.ndarray
    ) -> dict[MetricKey, tuple[float, float]]:
        # The Brier score and its scaled form together give the incidence, and so a stratum's size.
        is_suppressed = (row_bounds[:, 0] > 0) & (row_bounds[:, 1] < MIN_CELL_COUNT)
        return {BRIER.key: (np.nan, np.nan)} if is_suppressed.any() else {}

    @property
    @override
    def layout(self) -> ReportLayout:
        name, causes, horizons = self.label.name, self.label.classes, self.label.horizons
        return ReportLayout(
            primary_title="Mean AUROC",
            tile_titles={
                AUROC.key: "Mean AUROC",
                C_INDEX.key: "Mean C-index",
                SCALED_BRIER.key: "Mean scaled Brier score",
                OBSERVED_EXPECTED.key: "Mean observed over expected",
            },
            terminal_titles={C_INDEX.key: C_INDEX.title, SCALED_BRIER.key: "Scaled Brier"},
            tables=[
                MetricTable(f"Means over the causes and horizons of {name}", METRICS, _METRIC_NOTE),
                MetricTable(
                    f"Each cause and horizon of {name}",
                    [metric for metric in METRICS if metric != BRIER],
                    "The C-index counts the pairs in which one encounter had the cause first.",
                    causes,
                    horizons,
                ),
            ],
            difference_metrics=[C_INDEX, BRIER, SCALED_BRIER],
            difference_note="A lower Brier score is better, and so is a higher scaled one.",
            subgroup_note="Values are means over the causes and horizons.",
            case_stratum=None,
            checklist=ChecklistAnswers(
                outputs="Cause-specific hazards, then the incidence of each cause by each horizon.",
                calibration="A Cox model of each cause on the inner held-out scores.",
                utility="Decision curves show the net benefit at the last horizon.",
            ),
            has_confusion_matrix=False,
        )

    @override
    def compute_plots(
        self, results: Mapping[str, tuple[LabelPredictions, Estimates]], *, is_full: bool = False
    ) -> PlotGroup | None:
        last_index, plots = len(self.label.horizons) - 1, []
        by_method = [
            [
                (output, estimates)
                for output in metrics.iter_outputs(self.label, predictions)
                if output.horizon_index == last_index
            ]
            for predictions, estimates in results.values()
        ]
        for outputs in zip(*by_method, strict=True):
            if all(np.isfinite(values[output.get_key(AUROC)].value) for output, values in outputs):
                plots += curves.plot_cause(dict(zip(results, outputs, strict=True)), is_full)
        suppression = (
            f"A panel, point or number ({curves.SUPPRESSED}) that would show a count under "
            f"{MIN_CELL_COUNT} is left out. "
        )
        note = (
            f"Incidence curves are Aalen-Johansen estimates in equal groups of the risk from "
            f"{next(iter(results))}, with the numbers at risk below. "
            f"{'' if is_full else suppression}"
            "Each calibration point is the Aalen-Johansen estimate of a group with like risks; "
            "bars are 95% intervals for the first curve. A model is useful at the thresholds where "
            "its decision curve lies above acting on everyone and on no one."
        )
        title = f"Curves for {self.label.name} by {self.label.horizons[-1]}"
        return PlotGroup(title, plots, note, compares_methods=True) if plots else None

    @override
    def describe_performance(
        self, estimates: Estimates, threshold: float | None, *, is_cross_validated: bool
    ) -> Iterator[str | Template]:
        if np.isnan(estimates[AUROC.key].value):
            yield "The held-out encounters have too few events or too little follow-up to judge it."
            return
        yield (
            t"Given an encounter that had a cause by a horizon and one that had not, it ranks them "
            t"rightly {AUROC.key:percent} of the time, on average over the causes and horizons."
        )
        if not estimates[AUROC.key].low > self.chance_level:
            yield "That is not shown to be better than chance."
        if (ratio := estimates[OBSERVED_EXPECTED.key]).excludes(1):
            yield f"Its risks run too {'low' if ratio.low > 1 else 'high'}:"
            yield f"there were {100 * ratio.value:.0f} events for every 100 that it expected."
        elif not np.isnan(ratio.low):
            yield "The number of events is in line with the number that it expected."

    @override
    def describe_miscalibration(self, estimates: Estimates) -> Iterator[Template]:
        horizon = self.label.horizons[-1]
        for cause in self.label.classes:
            key = MetricKey(OBSERVED_EXPECTED.name, cause, horizon)
            yield from describe_ratio_error(
                f"{self.label.name} = {cause} by {horizon}", key, estimates
            )

    @override
    def describe_prediction(
        self, outputs: np.ndarray, decision: int, threshold: float | None
    ) -> tuple[list[tuple[str, float | str, str]], str]:
        causes, horizons = self.label.classes, self.label.horizons
        incidences = outputs.reshape(len(causes), len(horizons))
        tiles: list[tuple[str, float | str, str]] = [
            (causes[cause_index], risk, f"by {horizons[horizon_index]}")
            for (cause_index, horizon_index), risk in np.ndenumerate(incidences)
        ]
        count = round(100 * (1 - incidences[:, -1].sum()))
        share = f"about {count}" if 0 < count < 100 else "nearly all" if count else "fewer than 1"
        return tiles, (
            f"Of 100 encounters with these risks, the model expects {share} to have no event by "
            f"{horizons[-1]}."
        )
