"""Line plots as data, which outcomes compute and the report draws."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Curve(NamedTuple):
    """One line of a `LinePlot`."""

    name: str
    x: np.ndarray
    y: np.ndarray
    statistic: tuple[str, float, int] | None = None
    """The name, value and number of decimals of a statistic for the legend."""
    is_reference: bool = False
    has_markers: bool = False
    error_bars: tuple[np.ndarray, np.ndarray] | None = None


class LinePlot(NamedTuple):
    """Curves on two axes. `x_axis` and `y_axis` are each a title, a minimum and a maximum."""

    title: str
    curves: Sequence[Curve]
    x_axis: tuple[str, float, float]
    y_axis: tuple[str, float, float]
    footer: Sequence[tuple[str, Sequence[tuple[float, str]]]] = ()
    """Rows under the plot, such as numbers at risk. Each is a name, and texts by position on x."""


class PlotGroup(NamedTuple):
    """The panels of one figure. `compares_methods` is false if they show only the first method."""

    title: str
    plots: Sequence[LinePlot]
    note: str
    compares_methods: bool


def compute_tick_step(span: float) -> float:
    """Return the smallest round step that divides `span` into at most six intervals."""
    magnitude = 10.0 ** math.floor(math.log10(span / 6))
    return next(size * magnitude for size in (1, 2, 5, 10) if span / (size * magnitude) <= 6.001)


def round_limits(low: float, high: float) -> tuple[float, float]:
    """Return the axis limits `low` and `high`, widened to the nearest ticks."""
    step = compute_tick_step(high - low or 0.1)
    low = math.floor(low / step + 1e-9) * step
    return low, max(math.ceil(high / step - 1e-9) * step, low + step)
