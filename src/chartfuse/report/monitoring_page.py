"""monitor.html: the alarms, and the inputs, risks and performance of each period."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.diagnostics.monitoring.comparison import FALSE_ALARM_RATE, Comparison
from chartfuse.diagnostics.monitoring.inputs import MEDIAN, MISSING, SHIFT
from chartfuse.diagnostics.monitoring.outputs import SIZE, UNSCORED
from chartfuse.diagnostics.monitoring.performance import PERFORMANCE
from chartfuse.diagnostics.monitoring.periods import ALL
from chartfuse.diagnostics.shift import LARGE_SHIFT
from chartfuse.outcomes.plots import Curve, LinePlot, round_limits
from chartfuse.report.blocks import Figure, MetricCell, ReportTable, Row, Section
from chartfuse.report.figures import draw_line_plot
from chartfuse.report.formatting import UNDEFINED, format_fixed, format_percent
from chartfuse.report.notices import list_notices
from chartfuse.report.rendering import render_template

_INPUT_CHECKS = (MISSING, SHIFT, MEDIAN)
_TITLES = {"auroc": "AUROC", "observed_expected": "observed over expected", "mae": "MAE"}
_MAX_LISTED_COUNT = 3
_ALARM_MARK = " ⚠"
_FOOTER = (
    "This page is made to be shared: it holds no patient text or identifier. A share of 1 to "
    f"{MIN_CELL_COUNT - 1} encounters is given as a bound. monitor.csv has the true figures."
)


def render_monitoring(
    model_name: str,
    comparisons: Sequence[Comparison],
    cautions: Sequence[str],
    *,
    is_synthetic: bool,
) -> str:
    """Return the page on the `comparisons` of the model `model_name`, with its `cautions`."""
    sizes = [item for item in comparisons if item.check == SIZE]
    periods, alarms = [item.period for item in sizes], describe_alarms(comparisons)
    period_count = max(len(periods) - 1, 1)
    # A share over all periods would disclose, by subtraction, that of a period with a small count.
    listed = [
        x for x in comparisons if x.period in periods[:period_count] or x.check == PERFORMANCE
    ]
    outputs = [x for x in listed if x.check not in (*_INPUT_CHECKS, SIZE, UNSCORED)]
    sections = [
        _build_period_section([item for item in listed if item.period in periods[:period_count]]),
        *(
            _build_output_section(items, periods)
            for items in _group(outputs, lambda x: (x.check == PERFORMANCE, x.name)).values()
        ),
        _build_input_section(comparisons, periods[-1]),
    ]
    return render_template(
        "summary.html",
        kind="Chartfuse monitoring",
        title=f"Monitoring of the model {model_name}",
        subtitle=f"{sizes[-1].value:,} {sizes[-1].name} in {_count(period_count, 'period')}",
        notices=[*list_notices(is_synthetic, [])],
        lead=f"{_count(len(alarms), 'alarm')}." if alarms else "No alarm.",
        findings=alarms,
        cautions=cautions,
        sections=sections,
        footer=_FOOTER,
    )


def describe_alarms(comparisons: Sequence[Comparison]) -> list[str]:
    """Return a sentence on each alarm in `comparisons`, with the figures of its latest period."""
    medians = {(x.period, x.name): x for x in comparisons if x.check == MEDIAN}
    alarms = (item for item in comparisons if item.alarm)
    inputs_by_sentence: dict[str, list[str]] = {}
    series = [
        [item for item in items if item.period != ALL] or items
        for items in _group(alarms, _identify_alarm).values()
    ]
    absent_count = sum(map(_is_absent, (items[-1] for items in series)))
    for items in series:
        names, latest = [item.period for item in items], items[-1]
        sentence = f"the {_describe_change(latest)}"
        if absent_count > _MAX_LISTED_COUNT and _is_absent(latest):  # A whole feed has stopped.
            sentence, names = "no encounter has a value", names[-1:]
        if latest.check == SHIFT and (median := medians.get((latest.period, latest.name))):
            sentence += f", and the {_describe_change(median)}"
        if len(names) > _MAX_LISTED_COUNT:
            sentence += f" ({names[-1]}; also an alarm in {len(names) - 1} periods from {names[0]})"
        elif names != [ALL]:
            sentence += f" ({names[-1]}{'; also ' * (len(names) > 1)}{', '.join(names[:-1])})"
        inputs_by_sentence.setdefault(sentence, []).append(latest.name)
    return [f"{', '.join(inputs)}: {sentence}." for sentence, inputs in inputs_by_sentence.items()]


def _is_absent(item: Comparison) -> bool:
    return item.check == MISSING and item.value == 1


def _identify_alarm(item: Comparison) -> tuple[str, ...]:
    return item[1:3] if item.check == SHIFT else item[1:4]


def _group[K: Hashable](
    items: Iterable[Comparison], get_key: Callable[[Comparison], K]
) -> dict[K, list[Comparison]]:
    groups: dict[K, list[Comparison]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _name_statistic(item: Comparison) -> str:
    if item.check != PERFORMANCE:
        return item.statistic
    name, _, class_name = item.statistic.partition(":")
    return _TITLES.get(name, name) + (f" for {class_name}" if class_name else "")


def _capitalize(text: str) -> str:
    return text[0].upper() + text[1:]


def _describe_change(item: Comparison) -> str:
    source = "tolerated" if item.check == UNSCORED else "expected"
    return (
        f"{_name_statistic(item)} is {_format_value(item)} where "
        f"{_format_value(item, is_expected=True)} is {source}"
    )


def _format_value(item: Comparison, *, is_expected: bool = False) -> str:
    """Return the value of `item`, or its expected value. A small share is given as a bound."""
    value, share = (item.expected if is_expected else item.value), item.shares[is_expected:][:1]
    if math.isnan(value):
        return UNDEFINED
    if share and share[0].is_small:
        percentage = min(math.ceil(100 * MIN_CELL_COUNT / share[0].total), 100)
        if 2 * percentage > 100:
            return "neither 0 nor 100%"
        return f"under {percentage}%" if value < 0.5 else f"over {100 - percentage}%"
    if item.shares or item.check == "mean_risk":
        return format_percent(value)
    return (
        format_fixed(value, 2)
        if item.check == PERFORMANCE
        else f"{value:,.4g}"
        if abs(value) < 1000
        else f"{value:,.0f}"
    )


def _is_disclosive(item: Comparison) -> bool:
    return any(share.is_small for share in item.shares)


def _format_cell(item: Comparison | None) -> MetricCell:
    if item is None:
        return MetricCell(UNDEFINED)
    has_interval = math.isfinite(item.high) and not _is_disclosive(item)
    interval = " to ".join(format_fixed(limit, 2) for limit in (item.low, item.high))
    return MetricCell(_format_value(item) + _ALARM_MARK * item.alarm, interval * has_interval)


def _format_largest_shift(items: Iterable[Comparison], check: str) -> str:
    """Return the input of `items` with the largest change of the kind `check`, with its size."""
    candidates = [x for x in items if x.check == check and (x.alarm or not _is_disclosive(x))]
    if not (item := max(candidates, key=lambda x: (x.alarm, abs(x.shift)), default=None)):
        return UNDEFINED
    if check == MISSING:
        return f"{item.name}: {_format_cell(item)}" if item.shift else "none"
    size = "" if _is_disclosive(item) else f": {min(abs(item.shift), 99):.2f}"
    return f"{item.name}{size}{_ALARM_MARK * item.alarm}"


def _build_period_section(comparisons: Sequence[Comparison]) -> Section:
    rows, noun = [], ""
    for period, items in _group(comparisons, lambda item: item.period).items():
        size, unscored = (next(x for x in items if x.check == name) for name in (SIZE, UNSCORED))
        alarm_count, noun = sum(item.alarm for item in items), size.name
        cells = [period, f"{size.value:,}", alarm_count, _format_cell(unscored)]
        cells += [_format_largest_shift(items, check) for check in (SHIFT, MISSING)]
        rows.append(Row(cells, "strong" if alarm_count else ""))
    columns = ["Period", noun.capitalize(), "Alarms", "Unscored", "Largest input shift"]
    note = (
        "A shift is a standardised difference from training. An alarm (⚠) needs a large change, "
        f"such as a shift of {LARGE_SHIFT}, that is also significant: if nothing has changed, the "
        f"chance of any alarm on this page is about {FALSE_ALARM_RATE:.0%} or less."
    )
    table = ReportTable("Inputs by period", [*columns, "Largest change in missing"], rows, note)
    return Section("Periods", [table])


def _build_output_section(items: list[Comparison], periods: list[str]) -> Section:
    """Return the figure and the table of `items`, which are about one output or one label."""
    is_performance = items[0].check == PERFORMANCE
    title = f"{'Performance' if is_performance else 'Predictions'}: {items[0].name}"
    series = _group(items, _name_statistic)
    cells = {(item.period, _name_statistic(item)): item for item in items}
    rows = [Row(["expected", *(_format_value(x[0], is_expected=True) for x in series.values())])]
    rows += [
        Row([period, *(_format_cell(cells.get((period, name))) for name in series)])
        for period in dict.fromkeys(item.period for item in items)
    ]
    note = "The expected values are from held-out rows of the training data."
    if is_performance:
        note += f" Ranges are 95% intervals. A period needs {MIN_CELL_COUNT} events to be listed."
    table = ReportTable(title, ["Period", *map(_capitalize, series)], rows, note, "dense")
    plots = [_plot_series(_capitalize(name), x, periods) for name, x in series.items()]
    panels = [draw_line_plot(plot) for plot in plots if plot]
    return Section(title, [Figure(f"{title}, by period", panels), table] if panels else [table])


def _plot_series(title: str, items: list[Comparison], periods: list[str]) -> LinePlot | None:
    points = [x for x in items if x.period != ALL and not (x.shares and x.shares[0].is_small)]
    if len(points) < 2:
        return None
    factor = 100 if points[0].shares or points[0].check == "mean_risk" else 1
    x = np.array([periods.index(item.period) + 1 for item in points], dtype=float)
    y, low, high = factor * np.array([(item.value, item.low, item.high) for item in points]).T
    bars = (low, high) if np.isfinite([low, high]).all() else None
    curves = [Curve("Observed", x, y, has_markers=True, error_bars=bars)]
    x_axis = f"Period (1 is {periods[0]})", *round_limits(0, max(len(periods) - 1, 5))
    values = [*y, *(np.ravel(bars) if bars else [0])]
    if math.isfinite(expected := factor * points[0].expected) and not _is_disclosive(points[0]):
        curves.append(Curve("Expected", np.array(x_axis[1:]), np.full(2, expected), None, True))
        values.append(expected)
    y_axis = title + " (%)" * (factor > 1), *round_limits(min(values), max(values))
    return LinePlot(title, curves, x_axis, y_axis)


def _build_input_section(comparisons: Sequence[Comparison], period: str) -> Section:
    """Return the table of each input in `period`, which has all the encounters."""
    rows, inputs = [], (item for item in comparisons if item.check in _INPUT_CHECKS)
    for name, items in _group(inputs, lambda item: item.name).items():
        overall = {item.check: item for item in items if item.period == period}
        cells: list[object] = [name]
        for item in (overall.get(MISSING), overall.get(MEDIAN)):
            cells += [
                _format_value(item, is_expected=True) if item else UNDEFINED,
                _format_cell(item),
            ]
        alarm_periods = {item.period for item in items if item.alarm}
        alarm_count = len(alarm_periods - {ALL} or alarm_periods)
        rows.append(Row([*cells, alarm_count], "strong" if alarm_count else ""))
    rows.sort(key=lambda row: not row.style)
    columns = ["Missing in training", "Missing now", "Median in training", "Median now"]
    note = (
        "A test's value is its last result. For notes the median is in characters, and for all "
        "measurements, codes or images it is their number in a chart."
    )
    title = "Each input over all periods"
    return Section(
        "Inputs", [ReportTable(title, ["Input", *columns, "Periods with an alarm"], rows, note)]
    )
