"""What each threshold of the selected model does to held-out rows."""

from collections.abc import Iterator

from chartfuse.outcomes.scales import PROBABILITY_SCALE
from chartfuse.outcomes.thresholds import DEFAULT_RULE
from chartfuse.report.blocks import ReportTable, Row, Section
from chartfuse.report.content import ReportContent
from chartfuse.report.decision_summary import PointSummary
from chartfuse.report.formatting import format_metric

_COLUMNS = {
    "share_flagged": ("Share flagged", 2),
    "sensitivity": ("Sensitivity", 2),
    "specificity": ("Specificity", 2),
    "ppv": ("PPV", 2),
    "npv": ("NPV", 2),
    "net_benefit": ("Net benefit", 3),
}
_RULE_TITLES = {
    DEFAULT_RULE: "Best macro F1",
    "flag_share": "Flag {:.10g}%",
    "sensitivity": "Find {:.10g}% of cases",
    "threshold": "Risk of {:.10g}%",
}
_RATE_BY_RULE = {"flag_share": "share_flagged", "sensitivity": "sensitivity"}
_INTRODUCTION = (
    "Each rule chose its threshold inside the training data, and the rates are those of held-out "
    "patients. To save a rule with the model, set flag_share, sensitivity or threshold under "
    "[task.label.NAME]. thresholds.csv has every method."
)
_NOTE = (
    "The threshold is the saved model's; under cross-validation each fold had its own. Net benefit "
    "is the share that are flagged cases, less the share that are false alarms times the odds at "
    "the threshold. Ranges are 95% intervals."
)


def build_threshold_section(content: ReportContent) -> Section | None:
    """Return the section on the operating points in `content`, unless no label is a risk."""
    outcomes = {outcome.label.name: outcome for outcome in content.decisions.outcomes}
    tables = [
        ReportTable(
            f"Thresholds of {content.selected} for "
            f"{outcomes[label].describe_output(output.column)}",
            ["Rule", "Threshold", *(title for title, _ in _COLUMNS.values())],
            list(map(_build_row, points)),
            _NOTE,
            "dense",
        )
        for (label, output), points in content.decisions.points.items()
    ]
    misses = [
        f"For {outcomes[label].describe_output(output.column)}, {sentence}"
        for (label, output), points in content.decisions.points.items()
        for sentence in _describe_miss(points)
    ]
    return Section("Thresholds", [_INTRODUCTION, *misses, *tables]) if tables else None


def _describe_miss(points: list[PointSummary]) -> Iterator[str]:
    """Yield a sentence if the interval of the saved rule's rate excludes its target."""
    for point, rates in points:
        if point.is_chosen and point.target and point.rule in _RATE_BY_RULE:
            name = _RATE_BY_RULE[point.rule]
            if point.target < rates[name].low or point.target > rates[name].high:
                yield (
                    f"the saved threshold aimed at a {_COLUMNS[name][0].lower()} of "
                    f"{point.target:.10g}, and held-out patients had "
                    f"{format_metric(rates[name], 2)}. "
                    "The case mix may differ from that in training, or many risks may be tied."
                )


def _build_row(summary: PointSummary) -> Row:
    point, rates = summary
    title = _RULE_TITLES[point.rule].format(100 * (point.target or 0))
    cells = [format_metric(rates[name], digits) for name, (_, digits) in _COLUMNS.items()]
    threshold = PROBABILITY_SCALE.format_value(point.threshold)
    return Row(
        [title + " (saved)" * point.is_chosen, threshold, *cells],
        "strong" if point.is_chosen else "",
    )
