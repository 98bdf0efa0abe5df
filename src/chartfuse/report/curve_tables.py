"""The numbers of line plots: a short table for the page, and every point for curves.csv."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from chartfuse.outcomes.plots import Curve, LinePlot, compute_tick_step
from chartfuse.report.blocks import Figure, MetricCell, ReportTable, Row
from chartfuse.report.formatting import format_fixed

_MAX_LISTED_POINTS = 13
_RESOLUTION = 2000
"""curves.csv omits a point that is within this fraction of both axes of the one before it."""
_SCHEMA = dict.fromkeys(("label", "figure", "panel", "curve", "x_axis", "y_axis"), pl.String) | (
    dict.fromkeys(("x", "y", "low", "high"), pl.Float64)
)


def tabulate_plot(plot: LinePlot) -> ReportTable:
    """Return the values that can be read from `plot`, with one more digit than its ticks."""
    x_step, y_step = (compute_tick_step(high - low) for _, low, high in (plot.x_axis, plot.y_axis))
    x_digits, y_digits = (max(0, 1 - math.floor(math.log10(x) + 1e-9)) for x in (x_step, y_step))
    rows = []
    for curve in plot.curves:
        if curve.is_reference and len(curve.x) <= 2:
            continue
        rows.append(Row([curve.name], "group"))
        for x, y, *limits in _sample_curve(curve, x_step / 2):
            interval = " to ".join(format_fixed(limit, y_digits) for limit in limits)
            cells = format_fixed(x, x_digits), MetricCell(format_fixed(y, y_digits), interval)
            rows.append(Row(cells, "inner"))
    for name, texts in plot.footer:
        rows.append(Row([f"{name}: number at risk"], "group"))
        rows += [Row([format_fixed(x, x_digits), text], "inner") for x, text in texts]
    return ReportTable(plot.title, [plot.x_axis[0], plot.y_axis[0]], rows)


def _sample_curve(curve: Curve, step: float) -> np.ndarray:
    """Return the points of `curve` with any error bars, or if many, one at each `step`."""
    if curve.has_markers or len(curve.x) <= _MAX_LISTED_POINTS:
        return np.column_stack([curve.x, curve.y, *(curve.error_bars or ())])
    order = slice(None, None, 1 if curve.x[0] <= curve.x[-1] else -1)
    x, y = curve.x[order], curve.y[order]
    grid = step * np.arange(math.ceil(x[0] / step - 1e-9), math.floor(x[-1] / step + 1e-9) + 1)
    columns = [y, *(bar[order] for bar in curve.error_bars or ())]
    return np.column_stack([grid, *(np.interp(grid, x, column) for column in columns)])


def tabulate_curves(figures: Iterable[Figure]) -> pl.DataFrame:
    """Return the rows of curves.csv: the points of every curve in `figures`."""
    frames = [
        frame.with_columns(label=pl.lit(figure.label), figure=pl.lit(figure.title))
        for figure in figures
        for panel in figure.panels
        if (plot := getattr(panel, "plot", None))
        for frame in _tabulate_points(plot)
    ]
    return pl.concat([pl.DataFrame(schema=_SCHEMA), *frames], how="diagonal_relaxed").fill_nan(None)


def _tabulate_points(plot: LinePlot) -> Iterator[pl.DataFrame]:
    spans = np.array([high - low for _, low, high in (plot.x_axis, plot.y_axis)])
    names = {"panel": plot.title, "x_axis": plot.x_axis[0], "y_axis": plot.y_axis[0]}
    for curve in plot.curves:
        points = np.column_stack([curve.x, curve.y, *(curve.error_bars or ())]).astype(float)
        cells = (points[:, :2] / spans * _RESOLUTION).round()
        has_moved = np.r_[True, (cells[1:] != cells[:-1]).any(axis=1)] | curve.has_markers
        columns = zip(("x", "y", "low", "high"), points[has_moved].T, strict=False)
        yield pl.DataFrame(names | {"curve": curve.name} | dict(columns))
