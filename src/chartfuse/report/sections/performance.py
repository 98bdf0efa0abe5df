"""The performance of all methods for one label: plots, metric tables and confusion matrices."""

import math
from collections.abc import Iterator
from itertools import product

from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.evaluation.bootstrap import RESAMPLE_COUNT
from chartfuse.evaluation.disclosure import WITHHELD
from chartfuse.evaluation.label_summary import LabelSummary
from chartfuse.outcomes.evaluator import MetricTable
from chartfuse.report.blocks import FULL_REPORT_FILE, Figure, MetricCell, ReportTable, Row, Section
from chartfuse.report.content import ReportContent
from chartfuse.report.diagrams import draw_confusion_matrix, format_confusion
from chartfuse.report.figures import ForestRow, draw_forest_plot, draw_line_plot
from chartfuse.report.formatting import (
    format_difference,
    format_fixed,
    format_metric,
    format_metrics,
    format_p,
)

_INTERVAL_NOTE = "Ranges are 95% intervals."


def build_performance_section(content: ReportContent, label: LabelSummary) -> Section:
    """Return the section on the performance of the methods in `content` for `label`."""
    blocks: list[ReportTable | Figure | str] = [_draw_methods(content, label)]
    if group := label.plots:
        note = group.note
        if group.compares_methods and len(label.metrics) > len(label.confusion_matrices):
            note += " Shown are the selected, primary and baseline methods, then the next best."
        panels = list(map(draw_line_plot, group.plots))
        blocks.append(Figure(group.title, panels, note, label=label.name))
    elif label.has_hidden_stratum:
        blocks.append(
            f"The curves are withheld: a {label.stratum_noun.singular} has fewer than "
            f"{MIN_CELL_COUNT} held-out {label.row_noun}, and the steps of a curve would count "
            f"them. See {FULL_REPORT_FILE}."
        )
    else:
        blocks.append("There are too few held-out patients or events to draw curves.")
    blocks += [_tabulate_metrics(content, label, table) for table in label.layout.tables]
    if len(label.metrics) > 1:
        blocks.append(_tabulate_differences(label, str(content.baseline)))
    if label.fold_summaries:
        blocks.append(_tabulate_folds(label))
    if label.layout.has_confusion_matrix:
        blocks.append(_draw_confusion_matrices(label))
    return Section(f"Performance: {label.name}", blocks)


def _draw_methods(content: ReportContent, label: LabelSummary) -> Figure:
    key, differences, rows = label.primary_metric.key, label.differences[label.primary_metric], []
    for method, metrics in label.metrics.items():
        cells: list[object] = [format_metric(metrics[key]), *["", ""] * bool(differences)]
        if difference := differences.get(method):
            cells[1:] = format_difference(difference), format_p(difference.p_holm)
        tag, is_recommended = ", ".join(content.list_roles(method)), method == content.recommended
        rows.append(ForestRow(method, cells, *metrics[key][:3], tag, is_highlighted=is_recommended))
    name = label.layout.primary_title
    columns, reference = ["Method", f"{name} (95% CI)"], math.nan
    note = f"The intervals rest on {RESAMPLE_COUNT:,} resamples of patients."
    if label.is_ranked_within_folds:
        note += (
            f" The folds differ in prevalence, so {label.row_noun} are ranked within their fold."
        )
    if label.is_weighted:
        note += " Every metric and curve is weighted for censoring."
    if differences:
        columns += ["Difference from baseline", "p"]
        reference = label.metrics[str(content.baseline)][key].value
        note += (
            " Differences are paired on the same resamples; p has Holm's correction over the "
            "methods, and the intervals have none. The dashed line is the baseline. "
            "Methods are in the order of their inner validation."
        )
    title = f"{name} of each method for {label.name}"
    return draw_forest_plot(title, columns, rows, name, reference, note)


def _tabulate_metrics(
    content: ReportContent, label: LabelSummary, table: MetricTable
) -> ReportTable:
    columns = [metric.title for metric in table.metrics]
    if table.class_names:
        values = label.metrics[str(content.selected)]
        rows = [
            Row([*key, *format_metrics(values, table.metrics, *key)])
            for key in product(*filter(None, (table.class_names, table.horizons)))
        ]
        headings = ["Cause", "Horizon"] if table.horizons else ["Class"]
        title = f"{table.title}, for {content.selected}"
        return ReportTable(title, [*headings, *columns], rows, table.note, "dense")
    rows = [
        Row(
            [method, *format_metrics(values, table.metrics)],
            "strong" if "recommended" in content.list_roles(method) else "",
        )
        for method, values in label.metrics.items()
    ]
    return ReportTable(
        table.title, ["Method", *columns], rows, f"{table.note} {_INTERVAL_NOTE}", "dense"
    )


def _tabulate_differences(label: LabelSummary, baseline: str) -> ReportTable:
    layout = label.layout

    def format_cells(method: str) -> Iterator[object]:
        for metric in layout.difference_metrics:
            difference = label.differences[metric][method]
            yield from (format_difference(difference), format_p(difference.p_holm))

    return ReportTable(
        f"Other paired differences from {baseline} for {label.name}",
        ["Method", *(name for metric in layout.difference_metrics for name in (metric.title, "p"))],
        [Row([method, *format_cells(method)]) for method in label.metrics if method != baseline],
        f"{layout.difference_note} p has Holm's correction in each column. {_INTERVAL_NOTE}",
        "dense",
    )


def _tabulate_folds(label: LabelSummary) -> ReportTable:
    def format_summary(summary: tuple[float, float] | None) -> MetricCell:
        text = " ± ".join(map(format_fixed, summary)) if summary else WITHHELD
        return MetricCell(text, is_suppressed=summary is None)

    return ReportTable(
        f"Mean ± standard deviation over the folds for {label.name}",
        ["Method", *(metric.title for metric in next(iter(label.fold_summaries.values())))],
        [
            Row([method, *map(format_summary, summaries.values())])
            for method, summaries in label.fold_summaries.items()
        ],
        "The other tables combine all folds. Their intervals are for the mean performance of the "
        "folds' models on new patients.",
    )


def _draw_confusion_matrices(label: LabelSummary) -> Figure:
    panels, rows, names = [], [], label.stratum_names
    for method, matrix in label.confusion_matrices.items():
        panels.append(draw_confusion_matrix(method, names, matrix))
        texts = format_confusion(matrix)
        rows += [Row([method, name, *row]) for name, row in zip(names, texts, strict=True)]
    title = f"Confusion matrices for {label.name}"
    note = f"Held-out {label.row_noun}. Shades and percentages are shares of each row."
    if label.is_weighted:
        note += " These counts are not weighted for censoring, unlike the rates above."
    columns = ["Method", "Observed", *(f"Predicted {name}" for name in names)]
    return Figure(title, panels, note, ReportTable(title, columns, rows))
