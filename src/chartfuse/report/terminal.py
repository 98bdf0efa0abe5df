"""The summary that a run prints on the terminal when it ends."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from chartfuse.evaluation.evaluation import Evaluation
from chartfuse.evaluation.label_summary import LabelSummary
from chartfuse.report.content import ReportContent
from chartfuse.report.formatting import format_fixed, format_metric
from chartfuse.report.input import ReportInput
from chartfuse.report.sections.conclusion import build_conclusion, list_cautions


def render_summary(run: ReportInput) -> RenderableType:
    """Return the conclusion of `run`, a table of methods for each label, and the cautions."""
    content = ReportContent(run)
    conclusion = build_conclusion(content)
    parts: list[RenderableType] = [Text(conclusion.lead + "\n", "bold")]
    if not content.recommended:
        parts.append(Text(conclusion.reason + "\n"))
    for label, result in zip(content.labels, conclusion.labels, strict=False):
        parts.append(_build_table(run.evaluation, label, content.recommended))
        parts += [Text(sentence + "\n") for sentence in result.comparisons]
    warnings = *content.notices, *list_cautions(content)
    return Group(*parts, *(Text(f"! {warning}", "yellow") for warning in warnings))


def _build_table(evaluation: Evaluation, label: LabelSummary, recommended: str | None) -> Table:
    title = Text(f"{label.name}, on held-out patients")
    table = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left", pad_edge=False)
    table.add_column("Method", overflow="fold")
    columns = label.layout.terminal_titles
    for column in (f"{label.primary_metric.title} (95% CI)", *columns.values()):
        table.add_column(column, justify="right", no_wrap=True)
    for method, metrics in label.metrics.items():
        # The terminal is as private as metrics.csv, so these values are not suppressed.
        estimates = evaluation.assessments[method].labels[label.name].metrics
        cells = [method, str(format_metric(metrics[label.primary_metric.key]))]
        cells += [format_fixed(estimates[key].value) for key in columns]
        table.add_row(*map(Text, cells), style="bold" if method == recommended else None)
    return table
