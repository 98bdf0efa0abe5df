"""Whether the agents earned their cost, and whether their risks repeat."""

from typing import Any

from chartfuse.engines.agent_settings import AGENT_NAMES
from chartfuse.outcomes.estimates import Difference
from chartfuse.report.blocks import ReportTable, Row, Section
from chartfuse.report.content import ReportContent
from chartfuse.report.formatting import format_difference, format_fixed, format_p, format_percent
from chartfuse.runtime.progress import format_duration


def build_agents_section(content: ReportContent) -> Section | None:
    """Return the section on the methods of `content` that have agents, if there are any."""
    audits = {
        method: description["agent_audit"]
        for method, description in content.descriptions.items()
        if "agent_audit" in description
    }
    if not audits:
        return None
    gains = {method: audit["gains"] for method, audit in audits.items() if "gains" in audit}
    verdicts = [_state_verdict(content, method, by_label) for method, by_label in gains.items()]
    return Section(
        "What the agents add",
        [
            " ".join([_describe_time(content), *verdicts]),
            *([_tabulate_gains(content, gains)] if gains else []),
            _tabulate_rescoring(audits),
        ],
    )


def _describe_time(content: ReportContent) -> str:
    stages = [stage for name, stage in content.timings.stages.items() if name in AGENT_NAMES]
    duration = format_duration(sum(stage.seconds for stage in stages))
    cached_count = sum(max(stage.cached, 0) for stage in stages)
    if not cached_count:
        return f"The agents took {duration}."
    share = format_percent(cached_count / sum(stage.items for stage in stages), 0)
    return f"The agents took {duration}, with {share} of their texts found in the cache."


def _state_verdict(content: ReportContent, method: str, gains: dict[str, Any]) -> str:
    improved = []
    for label in content.labels:
        if Difference(*gains[label.name]["difference"]).low > 0:
            improved.append(label.name)
    if improved:
        return f"Their summaries improve {method} for {', '.join(improved)}."
    return (
        f"Their summaries are not shown to improve {method}. Unless you want to read them, set "
        f"methods.{method}.summaries = false to save that time."
    )


def _tabulate_gains(content: ReportContent, gains: dict[str, Any]) -> ReportTable:
    rows = []
    for method, by_label in gains.items():
        for label in content.labels:
            gain = by_label[label.name]
            difference = Difference(*gain["difference"])
            values = format_fixed(gain["with"]), format_fixed(gain["without"])
            names = method, label.name, label.primary_metric.title
            rows.append(
                Row([*names, *values, format_difference(difference), format_p(difference.p)])
            )
    return ReportTable(
        "The same predictor with and without the summaries",
        ["Method", "Label", "Metric", "With", "Without", "Difference (95% CI)", "p"],
        rows,
        "Both were fitted on the same rows. The difference is paired, on the held-out encounters. "
        "It is zero if the summaries got no weight, because they did not help in training.",
    )


def _tabulate_rescoring(audits: dict[str, Any]) -> ReportTable:
    rows = [
        Row([method, label, rescored["charts"], rescored["changed"], format_fixed(change, 4)])
        for method, rescored in ((method, audit["rescored"]) for method, audit in audits.items())
        for label, change in rescored["largest_changes"].items()
    ]
    return ReportTable(
        "A sample of charts, summarised and scored again",
        ["Method", "Label", "Charts", "With another text", "Largest change in a prediction"],
        rows,
        "The saved model scored a random sample twice: from the run's texts, and from texts that "
        "were generated again in another batch.",
    )
