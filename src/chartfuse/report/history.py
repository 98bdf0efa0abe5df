"""The course of a risk over an encounter's repeated predictions, on the patient's page."""

import numpy as np
import polars as pl

from chartfuse.explanations.explanation import Explanation, LabelExplanation
from chartfuse.outcomes.plots import Curve, LinePlot, round_limits
from chartfuse.report.blocks import Figure, ReportTable, Row, Section
from chartfuse.report.figures import draw_line_plot

_X_TITLE = "Hours since the start"


def build_history_sections(explanation: Explanation) -> list[Section]:
    """Return the section on the history in `explanation`, if it has one."""
    figures = [
        _draw_history(risk, explanation.history[risk.label.name])
        for risk in explanation.risks
        if explanation.history
    ]
    return [Section("Over time", figures)] if figures else []


def _draw_history(risk: LabelExplanation, history: pl.DataFrame) -> Figure:
    scale = risk.scale
    hours, outputs = history[:, 0].to_numpy(), history[:, 1 + risk.shown].to_numpy()
    x_limits = round_limits(min(hours[0], 0), hours[-1])
    curves = [Curve(risk.outcome, hours, scale.axis_factor * outputs, has_markers=len(hours) < 30)]
    if risk.threshold is not None:
        level = np.full(2, scale.axis_factor * risk.threshold)
        curves.append(Curve("threshold", np.array(x_limits), level, is_reference=True))
    values = np.concatenate([[0], *(curve.y for curve in curves)])
    title = f"{scale.noun.capitalize()} of {risk.outcome} at each prediction"
    y_axis = scale.axis_title, *round_limits(values.min(), values.max())
    rows = [Row([f"{x:g}", scale.format_value(y)]) for x, y in zip(hours, outputs, strict=True)]
    return Figure(
        title,
        [draw_line_plot(LinePlot(risk.outcome, curves, (_X_TITLE, *x_limits), y_axis))],
        "Each prediction reads only what was known by its time. This page explains the last.",
        ReportTable(title, [_X_TITLE, scale.noun.capitalize()], rows),
    )
