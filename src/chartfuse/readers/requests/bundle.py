"""Reading a FHIR Bundle as a cohort of one encounter, with the reader of FHIR exports."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from chartfuse.cohort import Cohort, column_names
from chartfuse.cohort.flow import FlowStep
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.readers.builder.cohort_builder import build_cohort
from chartfuse.readers.builder.repetition import START_COLUMN
from chartfuse.readers.builder.scoring import find_missing_columns, parse_layout
from chartfuse.readers.requests.schemas import BundleRequest, check_text_length
from chartfuse.readers.settings import DataSettings, TimeSettings
from chartfuse.readers.standards.fhir import open_export
from chartfuse.readers.standards.fhir.elements import parse_instant
from chartfuse.readers.standards.fhir.resources import (
    InMemoryBundle,
    ResourceEntry,
    report_invalid_resource,
)
from chartfuse.readers.tables.frames import open_frame
from chartfuse.runtime.errors import InputError

_TIME_COLUMN = "prediction time"


def read_bundle(
    schema: InputSchema, bundle: BundleRequest, encounter_id: str | None, time: str | None
) -> Cohort:
    """Return the chart of `encounter_id` in `bundle`, or else that of its latest encounter.

    `time` is the prediction time. Without it, the rule of the model's input `schema` applies.
    """
    layout = parse_layout(schema)
    settings = layout.model_dump(include={"time_zone", "result_delays"})
    data = DataSettings.parse(settings | {"format": "fhir", "path": ".", "decimal": "."}, "FHIR")
    source = open_export(InMemoryBundle(dict(bundle)), data)
    row = _select_encounter(source.encounters.collect().drop(LINE_COLUMN), encounter_id)
    derive = {
        name: sql
        for name, sql in layout.derive.items()
        if not column_names.find_column(name, row.columns)
        and not find_missing_columns([name], layout.derive, row.columns)
    }
    columns = [*row.columns, *derive]
    missing = [
        name for name in schema.variable_columns if not column_names.find_column(name, columns)
    ]
    source.flow.extend(
        FlowStep("variables", f"{name!r} is not read from FHIR", 1) for name in missing
    )
    # A model of repeated predictions has no time of its own, and so predicts now by default.
    time_rule = None if layout.time and layout.time.every else layout.time
    if time_rule and not time_rule.column:
        time_rule = TimeSettings(column="start", offset=time_rule.offset)
    if (
        time_rule
        and not time
        and (time_rule.unit or not column_names.find_column(str(time_rule.column), columns))
    ):
        raise InputError(
            f"time: the model reads a chart up to {time_rule.describe_rule()}, "
            "and a Bundle has no such column. Give the prediction time: ?time=..."
        )
    lookback = layout.lookback
    if layout.lookback_column and not (
        isinstance(lookback, str) and column_names.find_column(lookback, columns)
    ):
        lookback = "start"
    time_rule = (
        TimeSettings(column=_TIME_COLUMN)
        if time or not time_rule
        else time_rule.model_copy(update={"clock": None})
    )
    data = data.model_copy(update={"time": time_rule, "lookback": lookback, "derive": derive})
    cells = dict.fromkeys(missing) | {_TIME_COLUMN: time or datetime.now(UTC).isoformat()}
    cells[START_COLUMN] = row["start"][0]
    row = row.with_columns(pl.lit(cell, pl.String).alias(name) for name, cell in cells.items())
    source = replace(source, encounters=open_frame(row, "The Bundle"))
    cohort = build_cohort(source, source.apply_defaults(data), Path(), schema)
    check_text_length(int(cohort.notes["text"].str.len_chars().sum()))
    return cohort


def _select_encounter(encounters: pl.DataFrame, encounter_id: str | None) -> pl.DataFrame:
    if encounter_id is not None:
        if (matches := encounters.filter(id=encounter_id)).is_empty():
            raise InputError(
                f"encounter: the Bundle has no Encounter with the id {encounter_id!r}."
            )
        return matches
    if encounters["patient"].n_unique() > 1:
        raise InputError("The Bundle is of several patients. Name one Encounter: ?encounter=ID.")
    with report_invalid_resource(ResourceEntry({"resourceType": "Encounter"}, "The Bundle")):
        starts = [parse_instant(start or "0001-01-02") for start in encounters["start"]]
    return encounters[starts.index(max(starts))]
