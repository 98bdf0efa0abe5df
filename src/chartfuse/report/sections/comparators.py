"""The selected model against the scores and risks that are in use today."""

from collections.abc import Iterator

from chartfuse.outcomes.estimates import SIGNIFICANCE_LEVEL
from chartfuse.report.blocks import ReportTable, Row, Section
from chartfuse.report.content import ReportContent
from chartfuse.report.formatting import format_difference, format_metric, format_p

_NOTE = (
    "Each score was calibrated inside the fold, by a regression on the training rows that have it. "
    "Risks are judged unchanged. Each row compares the two on the {rows} that have the column, "
    "which are also those of its figures elsewhere in this report. p has Holm's correction."
)


def build_comparator_section(content: ReportContent) -> Section | None:
    """Return the section on the comparators of `content`, if the study has any."""
    tables = []
    for label in content.labels:
        metric, comparisons = label.primary_metric.title, content.decisions.comparisons[label.name]
        rows = [
            Row(
                [
                    f"{name} ({'calibrated score' if is_calibrated else 'unchanged risk'})",
                    size,
                    *map(format_metric, metrics),
                    format_difference(difference),
                    format_p(difference.p_holm),
                ]
            )
            for name, is_calibrated, size, *metrics, difference in comparisons
        ]
        columns = [
            *("Column", content.row_noun.capitalize(), f"{metric} of {content.selected}"),
            *(f"{metric} of the column", "Difference", "p"),
        ]
        title, note = f"The scores in use for {label.name}", _NOTE.format(rows=content.row_noun)
        tables += [ReportTable(title, columns, rows, note, "dense")] * bool(rows)
    return Section("Against the scores in use", tables) if tables else None


def describe_comparators(content: ReportContent, label: str, metric: str) -> Iterator[str]:
    """Yield a sentence on each comparator of `content` for `label`. `metric` names the metric."""
    for comparison in content.decisions.comparisons[label]:
        difference = comparison.difference
        verb = "beats" if difference.value > 0 else "does worse than"
        verb = verb if difference.p_holm < SIGNIFICANCE_LEVEL else "is not shown to beat"
        treatment = "calibrated inside the fold" if comparison.is_calibrated else "judged unchanged"
        yield (
            f"{content.selected} {verb} {comparison.name}, which was {treatment}: the {metric} "
            f"differs by {format_difference(difference)}."
        )
