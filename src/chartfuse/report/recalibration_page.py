"""The report of `recalibrate`: a model's performance before and after, on the same patients."""

from collections.abc import Iterator

from chartfuse.evaluation.label_summary import LabelSummary
from chartfuse.outcomes.metrics import MetricKey
from chartfuse.report.blocks import SUPPRESSION_NOTE
from chartfuse.report.content import ReportContent
from chartfuse.report.formatting import format_metric, format_percent
from chartfuse.report.input import ReportInput
from chartfuse.report.rendering import render_template
from chartfuse.report.sections import alarms, breakdowns, cohort, performance, thresholds

BEFORE, AFTER = "before", "after"
_TITLES = {
    "observed_expected": "observed over expected",
    "calibration_slope": "the calibration slope",
    "brier": "the Brier score",
    "coverage": "the coverage of the 90% intervals",
    "mae": "the mean absolute error",
}
_ERROR_METRICS = ("brier", "mae")


def render_recalibration(run: ReportInput, *, is_full: bool = False) -> str:
    """Return the report on `run`, whose methods are `BEFORE` and `AFTER`. See `render_report`."""
    content = ReportContent(run, is_full=is_full)
    content.recommended = None  # No inner validation chooses between the two.
    sections = [
        *(performance.build_performance_section(content, label) for label in content.labels),
        *alarms.build_alarm_sections(content.alarms),
        thresholds.build_threshold_section(content),
        breakdowns.build_subgroup_section(content),
        cohort.build_cohort_section(content),
    ]
    return render_template(
        "summary.html",
        kind="Chartfuse recalibration" + " · full version" * is_full,
        title=f"Recalibration of the model {content.descriptions[BEFORE]['name']}",
        subtitle=f"{content.design} · {content.cohort.held_out_count} {content.row_noun}",
        notices=content.notices,
        lead="The model is recalibrated. Its figures before and after are cross-validated.",
        findings=describe_changes(content),
        cautions=list_cautions(content),
        sections=[section for section in sections if section],
        footer="This page shows small counts, so keep it inside the hospital."
        if is_full
        else f"This page holds no patient text or identifier. {SUPPRESSION_NOTE}",
    )


def describe_changes(content: ReportContent) -> list[str]:
    """Return a sentence on each measure of calibration in `content`, and on each threshold."""
    return [
        f"{label.name}: {title} goes from {before} to {after}."
        for label in content.labels
        for title, before, after in _list_changes(content, label)
    ]


def list_cautions(content: ReportContent) -> list[str]:
    """Return the cautions of the command, and one for each label whose error did not fall."""
    return [
        *content.run_cautions,
        *(
            f"Recalibration did not reduce {_TITLES[key.name]} of {label.name}, so the original "
            "model may serve as well."
            for label in content.labels
            for key in map(MetricKey, _ERROR_METRICS)
            if key in label.metrics[AFTER]
            and label.metrics[AFTER][key].value >= label.metrics[BEFORE][key].value
        ),
    ]


def _list_changes(content: ReportContent, label: LabelSummary) -> Iterator[tuple[object, ...]]:
    def format_change(title: str, key: MetricKey) -> tuple[object, ...]:
        digits = 3 if key.name == "brier" else 2
        return title, *(format_metric(label.metrics[x][key], digits) for x in (BEFORE, AFTER))

    for name, title in _TITLES.items():
        if (key := MetricKey(name)) in label.metrics[AFTER]:
            yield format_change(title, key)
    limits = [content.descriptions[x]["thresholds"][label.name] for x in (BEFORE, AFTER)]
    if None not in limits:
        yield "the threshold", *map(format_percent, limits)
        for name in ("recall", "precision"):
            yield format_change(f"the {name} at the threshold", MetricKey(name))
