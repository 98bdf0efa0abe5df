"""Forest plots and line plots as SVG."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from chartfuse.outcomes.plots import Curve, LinePlot, compute_tick_step, round_limits
from chartfuse.report.blocks import PHONE_WIDTH, Figure, Panel, ReportTable, Row
from chartfuse.report.curve_tables import tabulate_plot
from chartfuse.report.formatting import format_fixed
from chartfuse.report.rendering import render_template

# Okabe and Ito's palette is distinct for color-blind readers, and the dashes are so in gray print.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b87f00", "#56b4e9")
_DASHES = ("none", "7 3", "2 2.5", "9 3 2 3", "4 4", "1 4")
_REFERENCE_COLOR = "#6b7280"
_CHARACTER_WIDTH, _FONT_SIZE = 0.54, 12
PAGE_WIDTH = 860
_COLUMN_GAP, _LINE_HEIGHT, _COMPACT_MARGIN = 16, 16, 24
_PLOT_LEFT, _PLOT_TOP, _PLOT_WIDTH, _PLOT_HEIGHT = 58, 32, 282, 240


class Axis(NamedTuple):
    """Maps the values from `low` to `high` to the pixel coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def to_pixels(self, values: float | np.ndarray) -> np.ndarray:
        """Return the coordinates of `values`, clipped to the axis."""
        return np.asarray(np.interp(values, [self.low, self.high], [self.start, self.end]).round(1))

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The coordinate and the label of each tick."""
        step = compute_tick_step(self.high - self.low)
        digits = max(0, -math.floor(math.log10(step) + 1e-9))
        first, last = math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9)
        values = (index * step for index in range(first, last + 1))
        return [(float(self.to_pixels(value)), format_fixed(value, digits)) for value in values]


def estimate_width(text: str, font_size: float = _FONT_SIZE) -> float:
    """Return the approximate pixels of `text` at `font_size`. The browser chooses the font."""
    return font_size * _CHARACTER_WIDTH * (len(text) + 0.3 * sum(map(str.isupper, text)))


def truncate_text(text: str, max_width: float, font_size: float = _FONT_SIZE) -> str:
    """Return `text` shortened to `max_width` pixels at `font_size`.

    The middle is removed, since the names of related methods differ at their ends.
    """
    if (width := estimate_width(text, font_size)) <= max_width:
        return text
    length = max(1, int(len(text) * max_width / width) // 2 - 1)
    return f"{text[:length]}…{text[-length:]}"


def wrap_text(text: str, max_width: float) -> list[str]:
    """Return `text` as lines of at most `max_width` pixels."""
    character_width = estimate_width(text) / len(text) if text else 1
    return textwrap.wrap(text, max(1, int(max_width / character_width)))


class ForestRow(NamedTuple):
    """One row of a forest plot: a marker at `value`, a line from `low` to `high`, and `cells`."""

    name: str
    cells: Sequence[object] = ()
    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    tag: str = ""
    """Text that follows the name."""
    remark: str = ""
    """Text that replaces the marker."""
    is_highlighted: bool = False
    is_heading: bool = False


def draw_forest_plot(
    title: str,
    columns: Sequence[str],
    rows: Sequence[ForestRow],
    axis_title: str,
    reference: float,
    note: str,
    max_name_width: int = 290,
    axis_values: Sequence[float] = (),
) -> Figure:
    """Return a figure of `rows` with a `title`, a `note`, and a line at `reference` if not NaN.

    `columns` are the headings of the names, which get `max_name_width` pixels, and of the cells.
    The axis, named `axis_title`, also covers `axis_values`, so that small differences look small.
    """
    column_edges, right = [], float(PAGE_WIDTH - 2)
    for index in reversed(range(len(columns) - 1)):
        texts = [columns[index + 1], *(str(row.cells[index]) for row in rows if row.cells)]
        column_edges.append(right)
        right -= max(map(estimate_width, texts)) + _COLUMN_GAP
    names, name_width = [], 110.0
    for row in rows:
        tag_width = estimate_width(row.tag)
        names.append(truncate_text(row.name, max_name_width - tag_width))
        name_width = max(name_width, estimate_width(names[-1]) + tag_width)
    points = np.array([(row.value, row.low, row.high) for row in rows], dtype=float)
    values = np.r_[points.ravel(), axis_values, reference]
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.array([0.0, 1.0])
    limits = round_limits(values.min(), values.max())
    axis = Axis(*limits, name_width + 2 * _COLUMN_GAP, right - _COLUMN_GAP / 2)
    svg = render_template(
        "forest.svg",
        title=title,
        columns=columns,
        edges=column_edges[::-1],
        rows=[(row, name, _locate_row(row, axis)) for row, name in zip(rows, names, strict=True)],
        axis=axis,
        axis_title=axis_title,
        reference=None if np.isnan(reference) else axis.to_pixels(reference),
        width=PAGE_WIDTH,
        indent=10 if any(row.is_heading for row in rows) else 0,
    )
    panel = Panel(svg)
    compact_axis = Axis(*limits, _COMPACT_MARGIN, PHONE_WIDTH - _COMPACT_MARGIN)
    panel.compact = _draw_compact_forest(title, columns, rows, compact_axis, axis_title, reference)
    return Figure(title, [panel], note, _tabulate_forest(title, columns, rows))


def _locate_row(row: ForestRow, axis: Axis) -> list[float | None]:
    pixels = axis.to_pixels(np.array([row.value, row.low, row.high], dtype=float))
    return [None if np.isnan(x) else x for x in pixels]


def _draw_compact_forest(
    title: str,
    columns: Sequence[str],
    rows: Sequence[ForestRow],
    axis: Axis,
    axis_title: str,
    reference: float,
) -> Markup:
    placed, top, max_width = [], 22, PHONE_WIDTH - 12
    for row in rows:
        cells = zip(columns[1:], map(str, row.cells), strict=False)
        parts = [f"{name.removesuffix(' (95% CI)')}: {cell}" for name, cell in cells if cell]
        details: list[str] = []
        for part in filter(None, [row.tag, *parts, row.remark]):
            if details and estimate_width(joined := f"{details[-1]} · {part}") <= max_width:
                details[-1] = joined
            else:
                details += wrap_text(part, max_width)
        names = wrap_text(row.name, 0.92 * max_width)  # Bold type is wider.
        end = top + _LINE_HEIGHT * len(names + details) + (8 if np.isnan(row.value) else 24)
        placed.append((row, _locate_row(row, axis), top, end, names, details))
        top = end
    return render_template(
        "forest_compact.svg",
        title=title,
        rows=placed,
        axis=axis,
        axis_title=truncate_text(axis_title, max_width),
        reference=None if np.isnan(reference) else axis.to_pixels(reference),
        width=PHONE_WIDTH,
        line_height=_LINE_HEIGHT,
        bottom=top,
    )


def _tabulate_forest(title: str, columns: Sequence[str], rows: Sequence[ForestRow]) -> ReportTable:
    blank_cells, has_notes = [""] * (len(columns) - 1), any(row.tag or row.remark for row in rows)
    lines = [
        Row(
            [row.name, *(row.cells or blank_cells), *[row.tag or row.remark] * has_notes],
            "group" if row.is_heading else "",
        )
        for row in rows
    ]
    return ReportTable(title, [*columns, *["Note"] * has_notes], lines)


def draw_line_plot(plot: LinePlot) -> Panel:
    """Return `plot` as an SVG document."""
    x_axis = Axis(*plot.x_axis[1:], _PLOT_LEFT, _PLOT_LEFT + _PLOT_WIDTH)
    y_axis = Axis(*plot.y_axis[1:], _PLOT_TOP + _PLOT_HEIGHT, _PLOT_TOP)
    lines = [
        _trace_curve(curve, x_axis, y_axis) | _choose_stroke(index, is_reference=is_reference)
        for is_reference in (False, True)
        for index, curve in enumerate(
            curve for curve in plot.curves if curve.is_reference == is_reference
        )
    ]
    titles = [
        truncate_text(plot.title, _PLOT_WIDTH, 14),
        truncate_text(plot.x_axis[0], _PLOT_WIDTH),
        truncate_text(plot.y_axis[0], _PLOT_HEIGHT + _PLOT_TOP),
    ]
    values = {"plot": plot, "titles": titles, "lines": lines, "x": x_axis, "y": y_axis}
    panel = Panel(render_template("line_plot.svg", width=PHONE_WIDTH, **values))
    panel.plot, panel.table = plot, tabulate_plot(plot)
    return panel


def _choose_stroke(index: int, *, is_reference: bool) -> dict[str, object]:
    if is_reference:
        return {"color": _REFERENCE_COLOR, "dash": "none" if index else "3 3", "weight": 1}
    cycle, offset = divmod(index, len(_COLORS))
    dash = _DASHES[(offset + cycle) % len(_DASHES)]
    return {"color": _COLORS[offset], "dash": dash, "weight": 1.6 if index else 2.2}


def _trace_curve(curve: Curve, x_axis: Axis, y_axis: Axis) -> dict[str, object]:
    points = np.c_[x_axis.to_pixels(curve.x), y_axis.to_pixels(curve.y)]
    is_inside = curve.y >= y_axis.low
    # A curve that leaves the plot is drawn only to the edge.
    is_visible = is_inside | np.r_[False, is_inside[:-1]]
    pixels = points.round()
    has_moved = np.r_[True, (pixels[1:] != pixels[:-1]).any(axis=1)]
    is_start = np.r_[True, ~is_visible[:-1]]
    bars, statistic = curve.error_bars, curve.statistic
    return {
        "name": truncate_text(curve.name, _PLOT_WIDTH - (125 if statistic else 30)),
        "detail": f"{statistic[0]} {format_fixed(*statistic[1:])}" if statistic else "",
        "path": "".join(
            f"{'M' if is_start[index] else 'L'}{points[index, 0]:g} {points[index, 1]:g}"
            for index in np.flatnonzero(is_visible & (has_moved | is_start))
        ),
        "markers": points if curve.has_markers else [],
        "bars": np.column_stack([points[:, 0], *map(y_axis.to_pixels, bars)]) if bars else [],
    }
