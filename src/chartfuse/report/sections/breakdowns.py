"""Performance broken down by subgroup, and by the modalities that a method reads."""

from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.evaluation.label_summary import LabelSummary
from chartfuse.evaluation.subgroups import MIN_TESTED_PATIENTS
from chartfuse.report.blocks import Figure, ReportTable, Row, Section
from chartfuse.report.content import ReportContent
from chartfuse.report.figures import ForestRow, draw_forest_plot
from chartfuse.report.formatting import (
    describe_p,
    format_difference,
    format_metric,
    format_metrics,
    format_p,
)

_NO_ABLATIONS = (
    "No method here reads all that another does and more. To measure a modality, add a variant of "
    "a method whose modalities setting leaves it out."
)


def build_subgroup_section(content: ReportContent) -> Section:
    """Return the section on the subgroups of `content`."""
    blocks: list[ReportTable | Figure | str] = [
        block
        for method in content.labels[0].breakdowns
        for label in content.labels
        if label.breakdowns[method]
        for block in (
            _draw_subgroups(label, method, content.is_full),
            _tabulate_subgroups(label, method),
        )
        if block
    ]
    return Section(
        "Subgroups", blocks or ["The study names none. List columns as validation.subgroups."]
    )


def _draw_subgroups(label: LabelSummary, method: str, is_full: bool) -> Figure:
    metric, has_cases, rows = label.primary_metric, label.layout.case_stratum is not None, []
    blanks = [""] * (2 + has_cases)
    for column, groups, p_values, *_ in label.breakdowns[method]:
        rows.append(ForestRow(column, [*blanks, format_p(p_values[metric])], is_heading=True))
        for name, size, case_count, values in groups:
            if value := values.get(metric.key):
                cells = [size, *[case_count] * has_cases, format_metric(value), ""]
                rows.append(ForestRow(name, cells, *value[:3]))
            else:
                rows.append(ForestRow(name, [size, *blanks], remark="too small to judge"))
    has_values = any(
        group.metrics for column in label.breakdowns[method] for group in column.groups
    )
    return draw_forest_plot(
        f"{metric.title} of {method} for {label.name}, by subgroup",
        [
            "Subgroup",
            label.row_noun.capitalize(),
            *["Cases"] * has_cases,
            f"{metric.title} (95% CI)",
            "p",
        ],
        rows,
        metric.title,
        label.metrics[method][metric.key].value,
        f"A group's figures are shown when each {label.stratum_noun.singular} has at least "
        f"{MIN_TESTED_PATIENTS if is_full else MIN_CELL_COUNT} patients in it. p tests whether the "
        f"groups with at least {MIN_TESTED_PATIENTS} differ, with "
        "Holm's correction over all columns and metrics; a large p does not show that they are "
        "alike. The dashed line is the whole cohort. subgroups.csv has the figures.",
        axis_values=() if has_values else (label.chance_level, 1),
    )


def _tabulate_subgroups(label: LabelSummary, method: str) -> ReportTable | None:
    breakdowns, rows = label.breakdowns[method], []
    metrics = [metric for metric in breakdowns[0].p_values if metric != label.primary_metric]
    for column, groups, p_values, is_tested, _ in breakdowns:
        if is_tested:
            tests = (describe_p(p_values[metric]) for metric in metrics)
            rows.append(Row([column, *tests, *[""] * len(label.ppv_metrics)], "group"))
        rows += [
            Row([group.name, *format_metrics(group.metrics, metrics + label.ppv_metrics)], "inner")
            for group in groups
            if group.metrics
        ]
    title = f"Calibration and errors of {method} for {label.name}, by subgroup"
    columns = ["Subgroup", *(metric.title for metric in metrics), *["PPV"] * len(label.ppv_metrics)]
    return ReportTable(title, columns, rows, label.layout.subgroup_note) if rows else None


def build_modality_section(content: ReportContent) -> Section | None:
    """Return the section on the ablations among the methods of `content`, unless it is external."""
    if content.split_kind == "external":
        return None
    figures: list[Figure | str] = [
        _draw_ablations(label) for label in content.labels if label.ablations
    ]
    return Section("What each modality adds", figures or [_NO_ABLATIONS])


def _draw_ablations(label: LabelSummary) -> Figure:
    rows, metric = [], label.primary_metric.title
    for modalities in sorted({ablation.added_modalities for ablation in label.ablations}):
        rows.append(ForestRow(f"Adding {modalities}", is_heading=True))
        rows += [
            ForestRow(
                f"{ablation.method} − {ablation.reduced_method}",
                [format_difference(difference), format_p(difference.p_holm)],
                *difference[:3],
                tag="" if ablation.is_exact else "†",
            )
            for ablation, difference in label.ablations.items()
            if ablation.added_modalities == modalities
        ]
    note = "Paired differences; p has Holm's correction over the rows."
    if not all(ablation.is_exact for ablation in label.ablations):
        note += (
            " † The best methods with and without it, by inner validation: they differ in more "
            "than what they read."
        )
    title, columns = f"Gain in {metric} for {label.name}", ["Methods", "Difference (95% CI)", "p"]
    return draw_forest_plot(title, columns, rows, f"Difference in {metric}", 0, note)
