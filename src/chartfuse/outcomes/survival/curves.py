"""Incidence curves by risk group and for one encounter, calibration, and net benefit."""

import string
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.labels.event_times import parse_horizons
from chartfuse.labels.targets import Label
from chartfuse.outcomes.classification import curves
from chartfuse.outcomes.evaluator import Estimates
from chartfuse.outcomes.plots import Curve, LinePlot, compute_tick_step, round_limits
from chartfuse.outcomes.survival.baseline import TimeGrid
from chartfuse.outcomes.survival.encoding import decode_event_times
from chartfuse.outcomes.survival.metrics import OBSERVED_EXPECTED, CauseAtHorizon
from chartfuse.outcomes.survival.weights import HorizonWeights
from chartfuse.parsing.durations import parse_unit

SUPPRESSED = "–"
_GROUP_NAMES = ("Low risk", "Middle risk", "High risk"), ("Low risk", "High risk"), ("All",)
_POINT_COUNT = 60
_UNIT_TITLES = {
    parse_unit(name): name.capitalize()
    for name in ("seconds", "minutes", "hours", "days", "weeks", "months", "years")
}


def plot_cause(
    outputs: Mapping[str, tuple[CauseAtHorizon, Estimates]], is_full: bool = False
) -> list[LinePlot]:
    """Return the incidence, calibration and decision plots of one cause and horizon.

    `outputs` are by method. Only the first method has incidence curves. They may show small counts
    if `is_full`.
    """
    weighted, binned = [], []
    for method, (output, estimates) in outputs.items():
        ratio = {OBSERVED_EXPECTED.key: estimates[output.get_key(OBSERVED_EXPECTED)]}
        # With weights from its own rows, a bin's observed share is its Aalen-Johansen estimate.
        bins = curves.assign_risk_bins(output.is_case, output.risk)
        weights = HorizonWeights(output.predictions.y, output.horizon_seconds, bins)
        weighted.append(curves.CurveSource(method, output.build_contrast(), ratio))
        binned.append(
            weighted[-1]._replace(contrast=replace(output, weights=weights).build_contrast())
        )
    first = next(iter(outputs.values()))[0]
    plots = {
        "Incidence": _plot_risk_groups(first, is_full),
        "Calibration": curves.plot_calibration(binned),
        "Decision curve": curves.plot_net_benefit(weighted),
    }
    cause = first.label.classes[first.cause_index]
    return [plot._replace(title=f"{title}: {cause}") for title, plot in plots.items() if plot]


def _assign_risk_groups(
    output: CauseAtHorizon, is_full: bool
) -> tuple[np.ndarray, tuple[str, ...]] | None:
    """Return each row's group and their names, for the most groups with no small event count."""
    risk = output.risk
    for names in _GROUP_NAMES:
        groups = np.searchsorted(np.quantile(risk, np.arange(1, len(names)) / len(names)), risk)
        if is_full or not any(map(_is_small, np.bincount(groups[output.is_case]).tolist())):
            return groups, names
    return None


def _plot_risk_groups(output: CauseAtHorizon, is_full: bool) -> LinePlot | None:
    if (grouping := _assign_risk_groups(output, is_full)) is None:
        return None
    (groups, names), horizon = grouping, output.horizon_seconds
    axis, unit_seconds = _get_time_axis(output.label)
    weights = HorizonWeights(output.predictions.y, horizon, groups).values
    seconds = decode_event_times(output.predictions.y)[0]
    times = np.linspace(0, horizon, _POINT_COUNT + 1)
    ticks = np.arange(0, axis[2] * (1 + 1e-9), compute_tick_step(axis[2]))
    lines, footer = [], []
    for group in np.unique(groups)[::-1]:
        rows = groups == group
        cases = np.flatnonzero(rows & output.is_case)
        cases = cases[np.argsort(seconds[cases])]
        event_counts = np.r_[0, np.searchsorted(seconds[cases], times[1:], "right")]
        incidences = np.r_[0, weights[cases].cumsum()][event_counts] / rows.sum()
        is_shown = select_disclosable(event_counts) | is_full
        name = names[group]
        lines.append(Curve(name, times[is_shown] / unit_seconds, incidences[is_shown]))
        at_risk = (seconds[rows, None] >= (ticks * unit_seconds).round()).sum(axis=0)
        texts = [f"{count:,}" for count in at_risk] if is_full else format_at_risk(at_risk)
        footer.append((name, list(zip(ticks.tolist(), texts, strict=True))))
    _, limit = round_limits(0, max(line.y.max() for line in lines))
    return LinePlot("", lines, axis, ("Cumulative incidence", 0, limit), footer)


def select_disclosable(counts: np.ndarray) -> np.ndarray:
    """Return a mask of the monotonic `counts` in which no two differ by a small count.

    The first is always selected, and the last is unless it is too close to the first.
    """
    is_selected, previous = np.zeros(len(counts), dtype=bool), counts[0]
    for index, count in enumerate(counts):
        if count == previous or not (_is_small(count - previous) or _is_small(counts[-1] - count)):
            is_selected[index], previous = True, count
    return is_selected


def format_at_risk(counts: np.ndarray) -> list[str]:
    """Return the falling `counts` as text from which no small count or difference follows."""
    is_shown = select_disclosable(np.r_[counts, 0])[:-1]
    return [
        f"<{MIN_CELL_COUNT}" if _is_small(count) else f"{count:,}" if shown else SUPPRESSED
        for count, shown in zip(counts, is_shown, strict=True)
    ]


def _is_small(count: int) -> bool:
    return 0 < abs(count) < MIN_CELL_COUNT


def plot_encounter(label: Label, outputs: np.ndarray) -> LinePlot:
    """Return the incidence of each cause of `label`, from one encounter's calibrated `outputs`.

    Between two horizons, a curve has the shape of the training cohort's cumulative hazard.
    """
    grid = TimeGrid.from_horizons(parse_horizons(label.horizons))
    axis, unit_seconds = _get_time_axis(label)
    horizon_edges = np.searchsorted(grid.periods, np.arange(len(label.horizons) + 1))
    times, lines = grid.edges[: horizon_edges[-1] + 1] / unit_seconds, []
    by_cause = outputs.reshape(len(label.classes), -1), label.parameters["hazards"]
    for cause, incidences, hazards in zip(label.classes, *by_cause, strict=True):
        cumulative = np.r_[0, np.cumsum(hazards)][: len(times)]
        curve = np.interp(cumulative, cumulative[horizon_edges], np.r_[0, incidences])
        lines.append(Curve(cause, times, curve))
    _, limit = round_limits(0, outputs.max())
    return LinePlot("Predicted incidence", lines, axis, ("Cumulative incidence", 0, limit))


def _get_time_axis(label: Label) -> tuple[tuple[str, float, float], float]:
    """Return the axis until the last horizon of `label`, in its unit, and the unit's seconds."""
    unit = parse_unit(label.horizons[-1].lstrip(string.digits + "+. ").strip())
    end = parse_horizons(label.horizons)[-1] / unit.total_seconds()
    return (f"{_UNIT_TITLES[unit]} after the prediction", 0, end), unit.total_seconds()
