"""Repeated predictions: a cohort with a row for each prediction time of each encounter."""

from dataclasses import replace

import numpy as np
import polars as pl

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.raw_encounter_table import SourceEncounters
from chartfuse.cohort.table_schemas import EVENT_TABLES
from chartfuse.cohort.timeline import Schedule
from chartfuse.parsing.durations import parse_duration
from chartfuse.parsing.offsets import OFFSET_ORIGIN, convert_to_hours
from chartfuse.parsing.times import TIME
from chartfuse.readers.settings import DataSettings, TimeSettings
from chartfuse.runtime.errors import InputError

START_COLUMN = "encounter start"
"""The column in which a request gives the start."""
_MAX_PREDICTIONS_PER_ENCOUNTER = 100_000
_MAX_PREDICTIONS = 20_000_000


def extend_to_last_predictions(source: SourceEncounters, time: TimeSettings) -> SourceEncounters:
    """Return `source`, whose times are the first predictions, with the last ones under `time`.

    An encounter whose `until` is blank, or before its first prediction, has no prediction time.
    """
    assert time.until and time.interval  # `TimeSettings` requires them together.
    first = source.encounters["time"]
    until = source.read_times(time.until.column, time.until.unit, "data.time.until").values
    interval = int(time.interval.total_seconds() * 1e6)
    steps = (until - first).dt.total_microseconds() // interval
    too_long = source.encounters["id"].filter(steps >= _MAX_PREDICTIONS_PER_ENCOUNTER)
    cause = (
        f"Its {time.until.column!r} would give over {_MAX_PREDICTIONS_PER_ENCOUNTER:,} "
        "predictions, which is the limit. Correct it, or lengthen data.time.every."
    )
    steps = steps.set(
        ~steps.is_between(0, _MAX_PREDICTIONS_PER_ENCOUNTER - 1).fill_null(True), None
    )
    last = first + (steps * interval).cast(pl.Duration("us"))
    return replace(
        source,
        encounters=source.encounters.with_columns(time=last),
        first_times=first,
        faults={**dict.fromkeys(too_long, cause), **source.faults},
    )


def read_start_times(source: SourceEncounters, time: TimeSettings) -> pl.Series:
    """Return the start of each encounter of `source`, for a model that repeats at `time`."""
    table = source.raw_encounters
    if source.uses_offsets:
        return pl.repeat(OFFSET_ORIGIN, len(table), dtype=TIME, eager=True)
    if source.starts is not None:
        return source.starts
    for column in filter(table.has_column, filter(None, (START_COLUMN, time.column))):
        return source.read_times(column, None, "the encounter's start").values
    raise InputError(
        "The model reads the time since the encounter's start, which data.time does not show. "
        'Count from the start, as in time = { column = "admitted", offset = "17h" }.'
    )


def repeat_predictions(cohort: Cohort, data: DataSettings) -> Cohort:
    """Return `cohort`, which was read up to each last prediction, with a row for each prediction.

    Its encounters must have the column `start`. An invalid chart keeps its one row and its id.
    """
    assert data.time and data.time.interval
    source, is_valid = cohort.source_encounters, ~cohort.is_invalid
    assert source.first_times is not None
    first, last = source.first_times.gather(cohort.source_indices), cohort.encounters["time"]
    first = first.zip_with(pl.Series(is_valid), last)
    steps = (last - first).dt.total_seconds().fill_null(0) // data.time.interval.total_seconds()
    counts = steps.cast(pl.Int64).to_numpy() + 1
    if counts.sum() > _MAX_PREDICTIONS:
        raise InputError(
            f"data.time gives {counts.sum():,} predictions, and the limit is "
            f"{_MAX_PREDICTIONS:,}. Lengthen data.time.every, or narrow data.where."
        )
    lookback = None if data.lookback_column else parse_duration(str(data.lookback))
    schedule = Schedule(first, counts, data.time.interval, lookback, source.is_zoned)
    rows = np.repeat(np.arange(len(cohort)), counts)
    encounters = cohort.encounters[rows].with_columns(time=schedule.list_times(), encounter="id")
    time = pl.col("time").dt.to_string("%F %T")
    if cohort.uses_offsets:
        time = convert_to_hours(pl.col("time")).cast(pl.String).str.strip_suffix(".0") + "h"
    ids = pl.when(pl.Series(is_valid[rows])).then(pl.col("id") + " at " + time).otherwise("id")
    return replace(
        cohort,
        **{name: schedule.share_events(getattr(cohort, name)) for name in EVENT_TABLES},  # type: ignore[arg-type]
        extras={name: schedule.share_events(table) for name, table in cohort.extras.items()},
        encounters=encounters.with_columns(id=ids),
        variables=cohort.variables[rows] if cohort.variables.width else cohort.variables,
        raw_encounters=cohort.raw_encounters.take(rows),
        source_indices=cohort.source_indices[rows],
    )
