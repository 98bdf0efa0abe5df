"""Numbers, metrics and sentences as text."""

import math
from collections.abc import Iterable
from string.templatelib import Interpolation, Template

from chartfuse.evaluation.disclosure import WITHHELD
from chartfuse.evaluation.label_summary import DisclosedMetric, DisclosedMetrics
from chartfuse.outcomes.estimates import Difference
from chartfuse.outcomes.metrics import Metric, MetricKey
from chartfuse.report.blocks import MetricCell

UNDEFINED = "–"


def format_percent(fraction: float, digits: int = 1) -> str:
    """Return `fraction` as a percentage with `digits` decimals."""
    return f"{fraction:.{digits}%}" if math.isfinite(fraction) else UNDEFINED


def format_fixed(value: float, digits: int = 3, *, signed: bool = False) -> str:
    """Return `value` with `digits` decimals, and a plus sign if it is `signed` and positive."""
    if not math.isfinite(value):
        return UNDEFINED
    return f"{value:{'+' if signed and round(value, digits) else ''}z.{digits}f}".replace("-", "−")


def format_p(p: float) -> str:
    """Return the p-value `p` for a table cell."""
    if math.isnan(p):
        return UNDEFINED
    return "<0.001" if p < 0.001 else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def describe_p(p: float) -> str:
    """Return the p-value `p` as a phrase, such as "p = 0.03"."""
    return "no test" if math.isnan(p) else "p < 0.001" if p < 0.001 else f"p = {format_p(p)}"


def format_metric(metric: DisclosedMetric, digits: int = 3, *, signed: bool = False) -> MetricCell:
    """Return `metric` with its interval, unless it is suppressed.

    `format_fixed` describes `digits` and `signed`.
    """
    if metric.is_suppressed:
        return MetricCell(WITHHELD, is_suppressed=True)
    value, low, high = (format_fixed(number, digits, signed=signed) for number in metric[:3])
    has_interval = math.isfinite(metric.low) and math.isfinite(metric.high)
    return MetricCell(value, f"{low} to {high}" if has_interval else "")


def format_metrics(
    values: DisclosedMetrics,
    metrics: Iterable[Metric],
    class_name: str | None = None,
    horizon: str | None = None,
) -> list[MetricCell]:
    """Return a cell for each of `metrics` from `values`, at any `class_name` and `horizon`."""
    return [
        format_metric(values[MetricKey(metric.name, class_name, horizon)], metric.digits)
        for metric in metrics
    ]


def format_difference(difference: Difference) -> MetricCell:
    """Return `difference` with its sign and interval."""
    return format_metric(DisclosedMetric(*difference[:3], difference.is_withheld), signed=True)


def format_sentence(sentence: str | Template, metrics: DisclosedMetrics) -> str:
    """Return an `Evaluator`'s `sentence`, with each `MetricKey` replaced from `metrics`."""

    def format_part(part: Interpolation) -> str:
        if not isinstance(part.value, MetricKey):
            return format(part.value, part.format_spec)
        metric = metrics[part.value]
        if part.format_spec != "percent":
            cell = format_metric(metric, 2)
            return cell.value if part.format_spec == "value" else str(cell)
        return f"a {WITHHELD} share" if metric.is_suppressed else format_percent(metric.value, 0)

    return "".join(part if isinstance(part, str) else format_part(part) for part in sentence)


def format_title(question: str | None, label_names: Iterable[str]) -> str:
    """Return the title of a page: the task's `question`, or else one that has `label_names`."""
    return question or f"Prediction of {', '.join(f'“{name}”' for name in label_names)}"
