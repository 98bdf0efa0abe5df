"""The tables of each `points` model, in the report and as a page to print."""

from collections.abc import Sequence
from itertools import groupby

import polars as pl

from chartfuse.outcomes.base import Outcome
from chartfuse.report.blocks import ReportTable, Row, Section
from chartfuse.report.formatting import format_fixed

_ITEM_NOTE = "Add the points of each item that applies. A missing value scores nothing."


def build_points_sections(
    items: pl.DataFrame, totals: pl.DataFrame, outcomes: Sequence[Outcome]
) -> list[Section]:
    """Return a section for each score in `items` and `totals`, the tables of points.

    `outcomes` are those of the study's labels.
    """
    sections, outcome_by_label = [], {outcome.label.name: outcome for outcome in outcomes}
    for (method, label), table in totals.group_by("method", "label", maintain_order=True):
        rows = [
            Row([item, format_fixed(points, 0, signed=True)])
            for item, points in items.filter(method=method, label=label)["item", "points"].rows()
        ]
        blocks = [
            ReportTable(f"Items of {method} for {label}", ["Item", "Points"], rows, _ITEM_NOTE),
            _tabulate_totals(table, outcome_by_label[label]),
        ]
        sections.append(
            Section(f"Bedside score: {label}" + f" ({method})" * (method != "points"), blocks)
        )
    return sections


def _tabulate_totals(table: pl.DataFrame, outcome: Outcome) -> ReportTable:
    """Totals at either end whose rows read the same share one row."""
    scale, rows = outcome.output_scale, []
    cells_by_total = {
        total: [
            scale.format_value(value) + " ▲" * bool(is_flagged)
            for value, is_flagged in outputs["value", "flagged"].rows()
        ]
        for (total,), outputs in table.group_by("total", maintain_order=True)
    }
    for cells, group in groupby(cells_by_total, cells_by_total.__getitem__):
        totals = [format_fixed(total, 0) for total in group]
        rows.append(
            Row([totals[0] if len(totals) == 1 else f"{totals[0]} to {totals[-1]}", *cells])
        )
    label, names = outcome.label.name, table["output"].unique(maintain_order=True)
    headings = [f"{label} = {name}" if outcome.predicts_risks else name.title() for name in names]
    note = "▲ At or above the saved threshold." * table["flagged"].any()
    return ReportTable(
        f"From points to the {scale.noun} of {label}", ["Total", *headings], rows, note
    )
