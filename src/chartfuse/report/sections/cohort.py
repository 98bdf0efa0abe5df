"""The cohort: its flow, Table 1, the coverage of each modality, the folds and the input shift."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from chartfuse.diagnostics.shift import LARGE_SHIFT, compare_means, compare_proportions
from chartfuse.evaluation.cohort_summary import CohortSummary, EncounterFlow, SampleSize
from chartfuse.evaluation.disclosure import WITHHELD, DisclosedCount
from chartfuse.outcomes.scales import format_measurement
from chartfuse.report.blocks import Figure, ReportTable, Row, Section
from chartfuse.report.content import ReportContent
from chartfuse.report.diagrams import draw_flow
from chartfuse.report.figures import ForestRow, draw_forest_plot
from chartfuse.report.formatting import UNDEFINED, format_fixed, format_percent

_SMD_NOTE = "SMD is the change from training, divided by the pooled standard deviation."


def build_cohort_section(content: ReportContent) -> Section:
    """Return the section that describes the cohort of `content`."""
    cohort, has_smd = content.cohort, len(content.cohort.side_sizes) > 1
    columns = [*cohort.side_sizes, *["SMD"] * has_smd]
    note = (
        "Numbers are median (quartiles); categories are encounters (%), with rarer values pooled."
    )
    if cohort.flow.prediction_count:
        note += " Each encounter is described at its last prediction."
    blocks: list[ReportTable | Figure] = [
        _draw_flow(cohort.flow),
        ReportTable(
            "The cohort",
            ["Characteristic", *columns],
            list(_list_cohort_rows(cohort, padding=[""] * has_smd)),
            f"{note} {_SMD_NOTE}" if has_smd else note,
        ),
        ReportTable(
            "What each modality covers",
            ["Encounters that have", *columns],
            list(_list_coverage_rows(cohort)),
        ),
    ]
    if len(cohort.fold_names) > 1:
        rows = list(map(Row, zip(cohort.fold_names, *cohort.fold_counts.values(), strict=True)))
        blocks.append(ReportTable("What each fold holds out", ["Fold", *cohort.fold_counts], rows))
    if cohort.other_steps:
        rows = [
            row
            for table, steps in itertools.groupby(cohort.other_steps, key=lambda step: step[0])
            for row in (Row([table], "group"), *(Row(step[1:], "inner") for step in steps))
        ]
        blocks.append(
            ReportTable("Rows of the other tables, and unknown labels", ["Table", "Rows"], rows)
        )
    if content.largest_shifts:
        blocks.append(_draw_shifts(content))
    return Section("Cohort", blocks)


def _draw_flow(flow: EncounterFlow) -> Figure:
    title = "Flow of encounters"
    reason = "the counts are small" if flow.analyzed else "one side is small"
    read = f"{flow.read} encounters" if flow.read else f"{WITHHELD}: {reason}"
    analyzed = _describe_sample(flow.analyzed) if flow.analyzed else read
    if flow.analyzed and flow.prediction_count:
        analyzed += f", with {flow.prediction_count} predictions"
    sides = [(name, _describe_sample(size)) for name, size in flow.sides.items()]
    reasons = [f"{count}: {text}" for text, count in flow.exclusions]
    excluded = ["Left out", *reasons] if reasons else []
    svg = draw_flow(title, [f"Read: {read}"], excluded, ["Analysed", analyzed], sides)
    exclusions = [(f"Left out: {text}", count) for text, count in flow.exclusions]
    rows = [Row(cells) for cells in (("Read", read), *exclusions, ("Analysed", analyzed), *sides)]
    return Figure(title, [svg], table=ReportTable(title, ["Step", "Encounters"], rows))


def _describe_sample(size: SampleSize) -> str:
    suffix = f" of {size.patients} patients" if size.patients else ", one per patient"
    return f"{size.encounters} encounters{suffix}"


def _list_cohort_rows(cohort: CohortSummary, padding: list[str]) -> Iterator[Row]:
    for index, name in enumerate(("Encounters", "Patients")):
        yield Row([name, *(sizes[index] for sizes in cohort.side_sizes.values()), *padding])
    for target in cohort.targets:
        yield Row([f"Label: {target.name}"], "group")
        yield from (Row([name, *_format_shares(counts)], "inner") for name, counts in target.strata)
        for name, values in target.weighted_prevalences.items():
            cells = (WITHHELD if value is None else format_percent(value) for value in values)
            yield Row([f"{name}, weighted for censoring", *cells, *padding], "inner")
    for name, statistics, levels in cohort.inputs:
        yield Row([name, *_format_quartiles(statistics or [])])
        yield from (Row([level, *_format_shares(counts)], "inner") for level, counts in levels)


def _list_coverage_rows(cohort: CohortSummary) -> Iterator[Row]:
    for modality, counts in cohort.coverage.items():
        yield Row([modality, *_format_shares(counts)])
        if volume := cohort.volumes.get(modality):
            cells = _format_quartiles(volume.statistics or [])
            yield Row([f"{volume.name} in each: median (quartiles)", *cells], "inner")


def _format_shares(counts: Sequence[DisclosedCount]) -> list[str]:
    """Return the `counts` of each side with their percentages, then the SMD of two sides."""
    cells = [UNDEFINED if count.total == 0 else count.format_share() for count in counts]
    if len(counts) < 2 or any(count.total == 0 for count in counts):
        return cells + [""] * (len(counts) > 1)
    totals = [count.total for count in counts if count.is_exact and count.total]
    if len(totals) < len(counts):
        return [*cells, WITHHELD]
    return [
        *cells,
        format_fixed(compare_proportions([count.low for count in counts], totals), 2, signed=True),
    ]


def _format_quartiles(sides: list[dict[str, Any]]) -> list[str]:
    """Return the median and quartiles of each of `sides`, then the SMD of two sides."""
    cells = [
        "{1} ({0} to {2})".format(*map(format_measurement, side["quartiles"]))
        if side
        else UNDEFINED
        for side in sides
    ]
    return (
        [*cells, format_fixed(compare_means(*sides), 2, signed=True)] if len(sides) > 1 else cells
    )


def _draw_shifts(content: ReportContent) -> Figure:
    rows = [
        ForestRow(name, [format_fixed(size, 2, signed=True)], size, is_highlighted=is_large)
        if size is not None and math.isfinite(size)
        else ForestRow(name, [WITHHELD if size is None else "no overlap"], is_highlighted=is_large)
        for name, size, is_large in content.largest_shifts
    ]
    return draw_forest_plot(
        "The inputs that have shifted most since training",
        ["Input", "SMD"],
        rows,
        "Standardised difference",
        0,
        f"{_SMD_NOTE} Rows are shaded from {LARGE_SHIFT} on.",
        axis_values=(-0.5, 0.5),
    )
