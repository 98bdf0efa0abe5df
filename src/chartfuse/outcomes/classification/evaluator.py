"""The `Evaluator` of a label with classes."""

from collections.abc import Iterator, Mapping
from string.templatelib import Template
from typing import override

import numpy as np

from chartfuse.outcomes.classification import curves, intervals, one_vs_rest
from chartfuse.outcomes.classification.metrics import (
    AUROC,
    F1,
    MACRO_F1,
    METRICS,
    ClassificationScorer,
    compute_metrics,
)
from chartfuse.outcomes.estimates import Estimate
from chartfuse.outcomes.evaluator import (
    ChecklistAnswers,
    Estimates,
    Evaluator,
    MetricTable,
    ReportLayout,
)
from chartfuse.outcomes.metrics import LabelPredictions, Metric, MetricKey, MetricValues
from chartfuse.outcomes.plots import PlotGroup

_AUPRC, _PRECISION, _RECALL, _ACCURACY, _RATIO, _SLOPE = map(
    MetricKey,
    ("auprc", "precision", "recall", "micro_f1", "observed_expected", "calibration_slope"),
)
_MAX_CALIBRATION_RATIO = 1.2
_MAX_SLOPE_RATIO = 1.5
_CHECKLIST = ChecklistAnswers(
    "A score for each class, then a calibrated risk and a predicted class.",
    "Logistic calibration, then the decision rule with the best macro F1.",
    "Decision curves show the net benefit at each threshold.",
)
_CALIBRATION_NOTE = (
    "Ideal values: 1 for observed over expected and for the slope, 0 for the intercept, which is "
    "fitted with the slope held at 1. A slope from 0 to 1 means that risks are too extreme, "
    "and a negative one that they are reversed."
)


class ClassificationEvaluator(Evaluator):
    """Evaluates the positive class of a binary label, or else each class against the rest."""

    metrics, chance_level = METRICS, 0.5

    @property
    def _is_binary(self) -> bool:
        return len(self.label.classes) == 2

    @override
    def select_metrics(self, table: str) -> list[Metric]:
        # The subgroup table shows calibration before the errors at the threshold.
        last = {metric for metric in METRICS if table == "subgroups" and metric.scope != "risks"}
        return sorted(super().select_metrics(table), key=lambda metric: metric in last)

    @override
    def select_ranking_folds(
        self, predictions: LabelPredictions, folds: np.ndarray
    ) -> np.ndarray | None:
        return one_vs_rest.select_ranking_folds(predictions.y, predictions.weights, folds)

    @override
    def build_scorer(
        self, predictions: LabelPredictions, *, include_slow: bool = True
    ) -> ClassificationScorer:
        return ClassificationScorer(predictions, include_slow=include_slow)

    @override
    def compute_metrics(self, predictions: LabelPredictions) -> dict[MetricKey, float]:
        return compute_metrics(predictions)

    @override
    def estimate_metrics(
        self, predictions: LabelPredictions, replicates: MetricValues, training_overlap: float
    ) -> Estimates:
        return intervals.estimate_metrics(predictions, replicates, training_overlap)

    @override
    def bound_metrics(
        self, cell_bounds: np.ndarray, row_bounds: np.ndarray
    ) -> dict[MetricKey, tuple[float, float]]:
        return intervals.bound_metrics(self.label.classes, cell_bounds, row_bounds)

    @property
    @override
    def layout(self) -> ReportLayout:
        is_binary = self._is_binary
        return ReportLayout(
            primary_title="AUROC" if is_binary else "Macro AUROC",
            tile_titles=(
                {AUROC: "AUROC", _AUPRC: "AUPRC", F1: "F1", _RATIO: "Observed over expected"}
                if is_binary
                else {
                    AUROC: "Macro AUROC",
                    _AUPRC: "Macro AUPRC",
                    MACRO_F1: "Macro F1",
                    _ACCURACY: "Accuracy",
                }
            ),
            terminal_titles={_AUPRC: "AUPRC", F1: "F1"},
            tables=self._list_binary_tables() if is_binary else self._list_multiclass_tables(),
            difference_metrics=[
                metric
                for metric in self.select_metrics("differences")
                if metric.key not in (AUROC, MACRO_F1 if is_binary else F1)
            ],
            difference_note="A lower Brier score is better.",
            subgroup_note=(
                "With one threshold for all, recall and specificity also differ where prevalence "
                "does."
            ),
            case_stratum=1 if is_binary else None,
            checklist=_CHECKLIST,
        )

    def _list_binary_tables(self) -> list[MetricTable]:
        name = self.label.name
        note = (
            f"A case is {name} = {self.label.classes[1]}. Recall is sensitivity. Thresholds were "
            "chosen inside the training data."
        )
        return [
            MetricTable(
                f"Ranking and decisions for {name}", self.select_metrics("decisions"), note
            ),
            MetricTable(
                f"Calibration for {name}", self.select_metrics("calibration"), _CALIBRATION_NOTE
            ),
        ]

    def _list_multiclass_tables(self) -> list[MetricTable]:
        label_metrics = [
            metric
            for metric in METRICS
            if {"decisions", "calibration"} & {*metric.tables}
            and (metric.aggregation or metric.scope == "overall")
        ]
        return [
            MetricTable(
                f"Ranking and decisions for {self.label.name}",
                label_metrics,
                "The first four are macro averages of each class against the rest.",
            ),
            MetricTable(
                f"Each class of {self.label.name} against the rest",
                self.select_metrics("classes"),
                _CALIBRATION_NOTE,
                self.label.classes,
            ),
        ]

    @override
    def compute_plots(
        self, results: Mapping[str, tuple[LabelPredictions, Estimates]], *, is_full: bool = False
    ) -> PlotGroup | None:
        methods = list(results)[: None if self._is_binary else 1]
        sources = [
            curves.CurveSource(contrast.class_name or method, contrast, results[method][1])
            for method in methods
            for contrast in one_vs_rest.build_one_vs_rest(results[method][0])
        ]
        if not (
            sources := [source for source in sources if np.isfinite(source.get_value("auroc"))]
        ):
            return None
        scope = "" if self._is_binary else f": each class against the rest, for {methods[0]}"
        note = (
            "In (c) each point is a group of encounters with like risks; bars are 95% intervals "
            "for the first curve. In (d) a model is useful at the thresholds where it lies above "
            "acting on everyone and on no one."
        )
        title = f"Curves for {self.label.name}{scope}"
        return PlotGroup(title, curves.plot_curves(sources), note, self._is_binary)

    @override
    def describe_performance(
        self, estimates: Estimates, threshold: float | None, *, is_cross_validated: bool
    ) -> Iterator[str | Template]:
        if np.isnan(estimates[AUROC].value):
            yield "The held-out encounters have fewer than two classes, so it cannot be judged."
            return
        multiclass_pair = "an encounter of one class and one of another"
        pair = "a case and a non-case" if self._is_binary else multiclass_pair
        yield t"Given {pair}, it ranks them rightly {AUROC:percent} of the time."
        if not estimates[AUROC].low > self.chance_level:
            yield "That is not shown to be better than chance."
        if not self._is_binary:
            yield t"It names the right class for {_ACCURACY:percent} of encounters."
            return
        rule = f"At its threshold, a risk of {threshold:.0%}," if threshold else "At its threshold"
        yield "At each fold's own threshold" if is_cross_validated else rule
        if np.isnan(estimates[_PRECISION].value):
            yield "it flags no encounter."
        else:
            yield t"it finds {_RECALL:percent} of the cases,"
            yield t"and {_PRECISION:percent} of those that it flags are cases."
        if (ratio := estimates[_RATIO]).excludes(1):
            yield f"Its risks run too {'low' if ratio.low > 1 else 'high'}:"
            yield f"there were {100 * ratio.value:.0f} cases for every 100 that it expected."
        elif not np.isnan(ratio.low):
            yield "The number of cases is in line with the number that it expected."
        if (slope := estimates[_SLOPE]).excludes(1):
            yield t"Its high and low risks are {_describe_slope(slope)} (slope {_SLOPE:value})."

    @override
    def describe_miscalibration(self, estimates: Estimates) -> Iterator[Template]:
        for class_name in [None] if self._is_binary else self.label.classes:
            subject = self.label.name + ("" if class_name is None else f" = {class_name}")
            ratio, slope = (MetricKey(key.name, class_name) for key in (_RATIO, _SLOPE))
            yield from describe_ratio_error(subject, ratio, estimates)
            if _is_far_from_one(estimates[slope], _MAX_SLOPE_RATIO):
                yield (
                    t"The risks of {subject} are {_describe_slope(estimates[slope])}: the "
                    t"calibration slope is {slope:interval}."
                )

    @override
    def describe_prediction(
        self, outputs: np.ndarray, decision: int, threshold: float | None
    ) -> tuple[list[tuple[str, float | str, str]], str]:
        classes = self.label.classes
        if threshold is None:
            sentence = (
                "The decision rule gives rarer classes more weight, so it did not choose the "
                "likeliest."
            )
            return [
                (name, outputs[index], "predicted" if index == decision else "")
                for index, name in enumerate(classes)
            ], ("" if decision == outputs.argmax() else sentence)
        count = round(100 * outputs[1])
        cases = f"about {count}" if 0 < count < 100 else "nearly all" if count else "fewer than 1"
        side = "above" if decision else "below"
        return [
            ("Calibrated risk", outputs[1], f"of {self.label.name} = {classes[1]}"),
            ("Decision threshold", threshold, "chosen in training"),
            ("Predicted class", classes[decision], f"{side} the threshold"),
        ], f"Of 100 encounters with this risk, the model expects {cases} to be cases."


def describe_ratio_error(
    subject: str, ratio: MetricKey, estimates: Estimates
) -> Iterator[Template]:
    """Yield a caution on `subject` if its observed over expected, `estimates[ratio]`, is not 1."""
    if _is_far_from_one(estimates[ratio], _MAX_CALIBRATION_RATIO):
        direction = "low" if estimates[ratio].value > 1 else "high"
        yield (
            t"The risks of {subject} are too {direction}: observed over expected is "
            t"{ratio:interval}. Recalibrate before you use them."
        )


def _is_far_from_one(estimate: Estimate, max_ratio: float) -> bool:
    return estimate.excludes(1) and not 1 / max_ratio < estimate.value < max_ratio


def _describe_slope(slope: Estimate) -> str:
    """Return what a calibration `slope` that differs from 1 implies about the risks."""
    if slope.value <= 0:
        return "reversed" if slope.high < 0 else "reversed, or unrelated to the outcome"
    return "too close together" if slope.value > 1 else "too extreme"
