"""Recognizing columns of offsets from the encounter's start, and choosing a prediction time."""

import math
import re
from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from chartfuse.cohort import column_names
from chartfuse.diagnostics.column_names import is_future_name, normalize_name
from chartfuse.parsing.durations import parse_unit
from chartfuse.study.commands.init.columns import SourceColumn

_UNIT_NAMES = {
    "s": r"s|secs?|seconds?",
    "min": r"mins?|minutes?",
    "h": r"h|hrs?|hours?|heures?",
    "d": r"d|days?|jours?",
    "w": r"wks?|weeks?",
    "mo": r"mos?|months?|mois",
    "y": r"y|yrs?|years?",
}
_UNIT = "|".join(_UNIT_NAMES.values())
_OFFSET_NAME = (
    # Alone, `hr` is a heart rate and `month` is part of a date.
    r"((icu|study|stay|chart|result|lab|note)_)?(second|minute|hour|day|week)s?"
    rf"|(\w+_)?(t|time|offset|elapsed|rel|relative)_(in_)?({_UNIT})"
    rf"|({_UNIT})_(elapsed|offset|(since|from|after)_\w*(adm|start|arriv|entry|baseline|icu)\w*)"
    r"|\w*offset|t|time"
)
_EICU_OFFSET_NAME = r"[a-z]+offset"
"""The eICU database names its offsets in this way, and counts them in minutes."""
_UNRELATED_NAME = r"\w*(stop|discharge|end_?offset)\w*"
_HOUR = timedelta(hours=1)
_MAX_EXTRACT_LENGTH = timedelta(days=7)


@dataclass(frozen=True, eq=False)
class Offsets:
    """A column of offsets from the encounter's start."""

    column: SourceColumn
    unit: str | None
    """None if the column's name does not state it."""

    @property
    def setting(self) -> dict[str, str]:
        """The value that names these offsets in the study file."""
        return {"column": self.column.name, "unit": self.unit or "?"}

    @property
    def hours(self) -> pl.Series:
        """The offsets in hours, null where they cannot be read."""
        return self.column.numbers * (parse_unit(self.unit or "h") / _HOUR)


def find_unit(name: str) -> str | None:
    """Return the unit of time that a word of the column `name` states, or None."""
    words = normalize_name(name).split("_")
    units = [
        unit
        for unit, pattern in _UNIT_NAMES.items()
        if any(re.fullmatch(pattern, word) for word in words)
    ]
    return units[0] if len(units) == 1 else None


def find_offsets(columns: list[SourceColumn], encounter_columns: list[str]) -> list[Offsets]:
    """Return the offsets among an event table's `columns`, with the best filled one first.

    Those that it repeats from the `encounter_columns` are omitted, unless there are no others.
    """
    offsets = [
        Offsets(column, "min" if column.matches_name(_EICU_OFFSET_NAME) else find_unit(column.name))
        for column in columns
        if column.matches_name(_OFFSET_NAME)
        and not (is_future_name(column.name) or column.matches_name(_UNRELATED_NAME))
        and column.is_numeric
    ]
    offsets = [
        entry
        for entry in offsets
        if not column_names.find_column(entry.column.name, encounter_columns)
    ] or offsets
    offsets = [entry for entry in offsets if entry.unit] or offsets
    return sorted(offsets, key=lambda entry: entry.column.cells.null_count())


def find_prediction_offsets(columns: list[SourceColumn]) -> Offsets | None:
    """Return the one of the encounters' `columns` that is named like `prediction_hour`, if any."""
    for column in columns:
        is_named = column.matches_name(rf"(prediction|index)_((time|offset)_)?({_UNIT})")
        if is_named and column.is_numeric and not column.is_time:
            return Offsets(column, find_unit(column.name))
    return None


def choose_prediction_offset(events: pl.DataFrame) -> tuple[str, str]:
    """Return a prediction time and its reason, for `events` with the columns owner and hours."""
    spans = events.drop_nulls().group_by("owner").agg(first=pl.min("hours"), last=pl.max("hours"))
    end = math.ceil(spans.select(pl.max("last")).item() or 0)
    # If records ended with the stay or the outcome, few of them would reach the same limit.
    is_truncated = 10 * (spans["last"] >= 0.9 * end).sum() >= 9 * len(spans)
    if is_truncated and timedelta() < end * _HOUR <= _MAX_EXTRACT_LENGTH:
        return f"{end}h", "Nearly every encounter's rows end here, so it is the prediction time."
    if 2 * (spans["first"] < 0).sum() > len(spans) or events["hours"].median() > 30 * 24:  # type: ignore[operator]
        return "0h", 'The encounter\'s start. Nothing later is read. Or a day in: "24h"'
    return "24h", "A day into the encounter. Nothing later is read. The outcome must come later."
