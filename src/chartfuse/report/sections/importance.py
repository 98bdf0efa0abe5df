"""What drives the selected model, and the coefficients of the regressions."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from chartfuse.evaluation.label_summary import DisclosedMetric
from chartfuse.explanations.importance.input_table import MIN_PATIENT_COUNT
from chartfuse.outcomes.base import Outcome
from chartfuse.outcomes.plots import Curve, LinePlot, round_limits
from chartfuse.report.blocks import Figure, ReportTable, Row, Section
from chartfuse.report.content import ReportContent
from chartfuse.report.figures import ForestRow, draw_forest_plot, draw_line_plot, truncate_text
from chartfuse.report.formatting import format_metric

_HEADINGS = {
    "modality": "Modalities",
    "variable": "Variables",
    "test": "Tests",
    "code": "Codes",
    "word": "Words",
}
_DIRECTIONS = {1: "raises", -1: "lowers", 0: "mixed", None: ""}
_MAX_ROWS_PER_KIND, _MAX_COEFFICIENTS, _MAX_LISTED_INPUTS = 10, 20, 60
_INTRODUCTION = (
    "This section describes the model, not causes. An input that another one duplicates can show "
    "little importance. importance.csv and coefficients.csv have more rows, for every method."
)
_IMPORTANCE_NOTE = (
    "Importance is the fall in R² (for a risk, McFadden's) on held-out rows when an "
    "input is taken from another row. The 95% intervals hold for all inputs of a kind at once. The "
    "direction is that of a higher value, or of having the category, code or word. A word, code or "
    f"category is named only if {MIN_PATIENT_COUNT} patients have it."
)
_SURROGATE_NOTE = " † Estimated by a regression on the model's predictions."
_COEFFICIENT_NOTE = (
    "The saved model's largest effects relative to their intervals, with the other inputs held "
    "fixed. The penalty shrinks them. The intervals come from the training rows."
)


def build_importance_section(content: ReportContent) -> Section | None:
    """Return the section on what drives the models of `content`, if that was measured."""
    tables = content.decisions.tables
    blocks: list[ReportTable | Figure | str] = []
    for outcome in content.decisions.outcomes:
        for output in outcome.main_outputs:
            is_output = (pl.col("label") == outcome.label.name) & pl.col("class").eq_missing(
                output.class_name
            )
            subject = f"{content.selected} for {outcome.describe_output(output.column)}"
            importance, effects = (
                tables[name].filter(is_output, method=content.selected)
                for name in ("importance", "effects")
            )
            if len(importance):
                blocks.append(_draw_importance(importance, subject))
            if len(effects):
                blocks.append(_draw_effects(effects, outcome, subject))
            coefficients = tables["coefficients"].filter(is_output)
            blocks += _tabulate_regressions(content, coefficients, outcome, output.column)
    return Section("What drives the model", [_INTRODUCTION, *blocks]) if blocks else None


def _format_input(row: dict[str, Any]) -> str:
    return f"{row['name']}: {row['detail']}" if row["detail"] else row["name"]


def _draw_importance(table: pl.DataFrame, subject: str) -> Figure:
    rows = []
    for kind, heading in _HEADINGS.items():
        inputs = table.filter(kind=kind).head(_MAX_ROWS_PER_KIND)
        rows += [ForestRow(heading, is_heading=True)] * bool(len(inputs))
        for row in inputs.iter_rows(named=True):
            estimate = DisclosedMetric(row["importance"], row["low"], row["high"])
            direction = _DIRECTIONS[row["direction"]]
            if direction and row["detail"] and kind != "code":
                direction = f"{truncate_text(row['detail'], 130)}: {direction}"
            cells, tag = [direction, format_metric(estimate)], "†" * (row["basis"] == "surrogate")
            rows.append(ForestRow(row["name"], cells, *estimate[:3], tag))
    note = _IMPORTANCE_NOTE + _SURROGATE_NOTE * any(row.tag for row in rows)
    columns = ["Input", "Direction", "Importance (95% CI)"]
    return draw_forest_plot(f"What drives {subject}", columns, rows, "Fall in R²", 0, note)


def _draw_effects(table: pl.DataFrame, outcome: Outcome, subject: str) -> Figure:
    scale, panels = outcome.output_scale, []
    predictions = table["prediction"].to_numpy() * scale.axis_factor
    limits = round_limits(0 if outcome.predicts_risks else predictions.min(), predictions.max())
    for points in table.partition_by("kind", "name"):
        name, x = _format_input(points.row(0, named=True)), points["value"].to_numpy()
        curve = Curve(
            name, x, points["prediction"].to_numpy() * scale.axis_factor, has_markers=True
        )
        title = truncate_text(name, 300)
        plot = LinePlot(title, [curve], (title, x[0], x[-1]), (scale.axis_title, *limits))
        panels.append(draw_line_plot(plot))
    note = (
        f"The mean {scale.noun} of the held-out rows if all had that value and their other inputs "
        "stayed as they are. The curves leave out the most extreme values."
    )
    return Figure(f"Effect curves of {subject}", panels, note, label=outcome.label.name)


def _tabulate_regressions(
    content: ReportContent, table: pl.DataFrame, outcome: Outcome, output_index: int
) -> Iterator[ReportTable]:
    """Yield a table for the best regression on all inputs, and for the best that uses LASSO."""
    methods: dict[bool, str] = {}
    for method in filter(set(table["method"]).__contains__, content.decisions.methods):
        methods.setdefault(content.descriptions[method]["settings"]["selected"] is True, method)
    value, low, high = (
        pl.col(name).log() if outcome.predicts_risks else pl.col(name)
        for name in ("value", "low", "high")
    )
    measure = outcome.output_scale.coefficient_name.replace("_", " ").capitalize()
    for uses_lasso, method in methods.items():
        strength = value.abs() / (high - low).fill_null(1)
        terms = table.filter(method=method).sort(strength, descending=True, maintain_order=True)
        rows = [
            Row([_format_input(row), row["contrast"], _format_coefficient(row)])
            for row in terms.head(_MAX_COEFFICIENTS).fill_null(float("nan")).iter_rows(named=True)
        ]
        note, names = _COEFFICIENT_NOTE, terms["name"].unique(maintain_order=True)
        if uses_lasso:
            listed = [*names.head(_MAX_LISTED_INPUTS), *["…"] * (len(names) > _MAX_LISTED_INPUTS)]
            note += f" They do not allow for the selection. LASSO selected: {', '.join(listed)}."
        title = f"{measure}s in {method} for {outcome.describe_output(output_index)}"
        yield ReportTable(title, ["Input", "Contrast", f"{measure} (95% CI)"], rows, note)


def _format_coefficient(row: dict[str, Any]) -> object:
    return format_metric(DisclosedMetric(row["value"], row["low"], row["high"]), 2)
