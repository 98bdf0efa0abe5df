"""Offsets from an encounter's start, which are stored as times counted from `OFFSET_ORIGIN`."""

from datetime import datetime, timedelta

import polars as pl

from chartfuse.parsing.conventions import Causes, Conventions, describe_cells
from chartfuse.parsing.durations import MAX_DURATION, parse_unit
from chartfuse.parsing.text import cast_to_text, is_missing_token, read_short_text
from chartfuse.parsing.times import TIME, Times
from chartfuse.runtime.errors import InputError

OFFSET_ORIGIN = datetime(2000, 1, 1)
"""Stands for the start of every encounter of a study that has no dates."""
_HOUR = timedelta(hours=1)
_HOURS_AND_MINUTES = r"^(?P<sign>[+-]?)(?P<hours>\d+):(?P<minutes>[0-5]\d)$"


def read_offsets(
    rows: pl.DataFrame,
    column: str,
    conventions: Conventions,
    source: str,
    title: str = "",
    *,
    unit: str,
    is_scoring: bool = False,
) -> tuple[Times, Causes]:
    """Return the numbers of `unit` in `rows[column]` as times, and the errors by row index.

    Offsets are rounded to whole seconds, so none looks like a date-only value. An invalid cell
    gives null. If more than half are invalid, InputError is raised, unless `is_scoring`. The other
    parameters are those of `read_valid_times`.
    """
    cells, length = rows[column], parse_unit(unit)
    if cells.dtype == pl.Duration:
        seconds = cells.dt.total_seconds(fractional=True)
    elif cells.dtype.is_numeric():
        seconds = cells.cast(pl.Float64) * length.total_seconds()
    else:
        seconds = _parse_numbers(cast_to_text(cells), conventions, length) * length.total_seconds()
    seconds = seconds.set(~(seconds.abs() <= MAX_DURATION.total_seconds()).fill_null(True), None)
    microseconds = seconds.round().cast(pl.Int64) * 1_000_000
    times = Times(
        (microseconds.cast(pl.Duration("us")) + pl.Series([OFFSET_ORIGIN], dtype=TIME)).alias(
            column
        ),
        None,
    )
    unread = cast_to_text(cells.filter(seconds.is_null())).drop_nulls()
    if (invalid := unread.filter(~is_missing_token(read_short_text(unread)))).is_empty():
        return times, {}
    problem = f'is not an offset of at most 200 years, as a plain number with unit = "{unit}".'
    errors = describe_cells(
        rows, cast_to_text(cells), dict.fromkeys(invalid, problem), source, title or column
    )
    if not is_scoring and len(errors) > seconds.count():
        raise InputError(next(iter(errors.values())))
    return times, errors


def rebase_offsets(times: pl.Series, starts: pl.Series) -> pl.Series:
    """Return the `times` from `read_offsets`, counted from the dates and times `starts`."""
    return (starts + (times - OFFSET_ORIGIN)).alias(times.name)


def convert_to_hours(times: pl.Expr) -> pl.Expr:
    """Return the `times` from `read_offsets` as hours, to a precision of under a second."""
    return ((times - OFFSET_ORIGIN).dt.total_seconds() / _HOUR.total_seconds()).round(4)


def format_offset(time: datetime) -> str:
    """Return a `time` from `read_offsets` as hours, such as "36.5h"."""
    return f"{(time - OFFSET_ORIGIN) / _HOUR:.2f}".rstrip("0").removesuffix(".") + "h"


def _parse_numbers(text: pl.Series, conventions: Conventions, unit: timedelta) -> pl.Series:
    """Return each of `text` as a number, or null. Hours may also be written as 47:30."""
    text = text.str.strip_chars()
    has_comma_mark = (conventions.decimal or conventions.file_decimal) == ","
    group_mark = r"\." if has_comma_mark and not conventions.typed else ","
    # Read as a decimal, the minute 2,900 would move from after a prediction to before it.
    is_grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}{group_mark}\d{{3}}$").fill_null(False)
    numbers = text.set(is_grouped, None).str.replace(",", ".").cast(pl.Float64, strict=False)
    if unit != _HOUR or numbers.null_count() == text.null_count():
        return numbers
    hours = pl.col("hours").cast(pl.Float64) + pl.col("minutes").cast(pl.Float64) / 60
    parts = text.str.extract_groups(_HOURS_AND_MINUTES).struct.unnest()
    signed = parts.select(pl.when(pl.col("sign") == "-").then(-hours).otherwise(hours))
    return numbers.fill_null(signed.to_series())
