"""The alarms of repeated predictions."""

import polars as pl

from chartfuse.evaluation.alarms import MODEL_POINT
from chartfuse.evaluation.disclosure import WITHHELD
from chartfuse.report.blocks import MetricCell, ReportTable, Row, Section
from chartfuse.report.formatting import UNDEFINED

_COLUMNS = {
    "events_caught": ("Events caught", ".0%"),
    "median_hours_early": ("Hours early (median)", ".1f"),
    "alarms_per_100_days": ("Alarms per 100 patient-days", ".1f"),
    "true_alarm_share": ("Alarms that are true", ".0%"),
}
_NOTE = (
    "An alarm is a run of consecutive flagged predictions. It is true, and catches the event, if "
    "it is still on within the horizon before the event. The hours count from its start. The "
    "model's threshold was chosen on training rows; the other rows flag a share of the held-out "
    "predictions. Intervals (95%) resample patients."
)


def build_alarm_sections(alarms: pl.DataFrame) -> list[Section]:
    """Return the section on `alarms`, rows of alarms.csv with `is_withheld`, if there are any."""
    tables = [
        ReportTable(
            f"Alarms for {label}",
            ["Threshold", *(title for title, _ in _COLUMNS.values())],
            [
                row
                for (method,), points in table.group_by("method", maintain_order=True)
                for row in (Row([method], "group"), *_list_rows(points))
            ],
            _NOTE,
        )
        for (label,), table in alarms.group_by("label", maintain_order=True)
    ]
    return [Section("Alarms", tables)] if tables else []


def _list_rows(points: pl.DataFrame) -> list[Row]:
    return [
        Row(
            [
                "the model's own" if point == MODEL_POINT else point,
                *(_format_cell(**row) for row in metrics.iter_rows(named=True)),
            ],
            "inner",
        )
        for (point,), metrics in points.group_by("operating_point", maintain_order=True)
    ]


def _format_cell(
    *, metric: str, value: float | None, low: float, high: float, is_withheld: bool, **_: object
) -> MetricCell:
    style = _COLUMNS[metric][1]
    if is_withheld or value is None:
        return MetricCell(WITHHELD if is_withheld else UNDEFINED, is_suppressed=is_withheld)
    return MetricCell(f"{value:{style}}", f"{low:{style}} to {high:{style}}")
