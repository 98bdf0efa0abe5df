"""Timestamps. A date-only value is its day's last microsecond, and time zones are unified."""

from datetime import time, timedelta
from typing import NamedTuple

import polars as pl

from chartfuse.parsing.conventions import (
    Causes,
    Conventions,
    InvalidCellError,
    describe_cells,
    locate_cell_errors,
)
from chartfuse.parsing.dates import INVALID_TIME_MESSAGE, convert_serial_dates, parse_dates
from chartfuse.parsing.text import cast_to_text, is_missing_token, read_short_text

TIME = pl.Datetime("us")
DAY_END = timedelta(days=1, microseconds=-1)
TIME_ZONE_HINT = (
    'Name the zone of the times that have none: time_zone = "Europe/Paris" under [data].'
)
_TIMESTAMP = (
    r"^(?P<day>.*?\d)(?:(?:[T:_]|,? )(?P<hour>\d\d?)[:H](?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)"
    r"(?:[.,](?P<fraction>\d+))?)? ?(?P<meridiem>[AP]M)? ?"
    r"(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?$"
)
_SPELLINGS = {
    r"^(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? ": "",
    r"(\d)(?:ST|ND|RD|TH|ER)\b": "${1}",
    r"^(\d\d?)\. (\d\d?)\. ": "${1}.${2}.",
    r"([AP])\.M\.?$": "${1}M",
    r"(\d\d) (\d\d?) ?([AP]M)$": "${1} ${2}:00${3}",
    r"^(\S{6,}) (\d\d?)\.(\d\d)\.(\d\d)\b": "${1} ${2}:${3}:${4}",  # Oracle
    r"^((?:19|2\d)\d{6})T?(\d\d)(\d\d)(\d\d)": "${1} ${2}:${3}:${4}",  # HL7 and ISO 8601 basic
    r"^((?:19|2\d)\d{6})T?(\d\d)(\d\d)": "${1} ${2}:${3}",
    r"^(\d\S{4,}\d) (\d\d)\.?(\d\d)$": "${1} ${2}:${3}",
}
"""Rewrites, applied in order, from rarer spellings of a time to those that `_TIMESTAMP` matches."""


class Times(NamedTuple):
    """A parsed column of times, as naive datetimes."""

    values: pl.Series
    is_zoned: bool | None
    """Whether `values` are in UTC. None if no cell has a time of day."""

    @property
    def earliest(self) -> pl.Series:
        """`values`, with each date-only value as the start of its day."""
        return self.values.dt.truncate("1d").zip_with(is_date_only(self.values), self.values)


class InvalidTimesError(InvalidCellError):
    """The `cells` are not times at all, so they do not affect how the others are parsed."""

    def __init__(self, cells: pl.Series) -> None:
        super().__init__(cells[0], INVALID_TIME_MESSAGE)
        self.cells = cells


def read_valid_times(
    rows: pl.DataFrame, column: str, conventions: Conventions, source: str, title: str = ""
) -> tuple[Times, Causes]:
    """Return the times in `rows[column]`, and an error message by index for each invalid cell.

    An invalid cell gives null. If more than half are invalid, or any is ambiguous under
    `conventions`, InputError is raised. Messages name the table `source`, and the column as `title`
    if that is given.
    """
    with locate_cell_errors(source, rows, column, title):
        try:
            return read_times(rows[column], conventions), {}
        except InvalidTimesError as error:
            text = cast_to_text(rows[column])
            is_invalid = text.is_in(error.cells.implode()).fill_null(False)
            if 2 * is_invalid.sum() > text.count():
                raise
            causes = dict.fromkeys(error.cells, INVALID_TIME_MESSAGE)
            messages = describe_cells(rows, text, causes, source, title or column)
            return read_times(text.set(is_invalid, None), conventions), messages


def read_times(cells: pl.Series, conventions: Conventions) -> Times:
    """Return `cells` as times under `conventions`, null where a cell is empty.

    Raises InvalidCellError for a cell that is invalid or ambiguous.
    """
    if cells.dtype == pl.Date:
        return Times(cells.cast(TIME) + DAY_END, None)
    if isinstance(cells.dtype, pl.Datetime):
        values = cells.dt.cast_time_unit("us")
        if cells.dtype.time_zone:
            return Times(_convert_time_zone(values, conventions), not conventions.time_zone)
        return Times(values, None if is_date_only(values).all() else False)
    return _parse_text(cast_to_text(cells), conventions)


def is_date_only(times: pl.Series) -> pl.Series:
    """Return whether each of `times` is a date without a time of day."""
    return times.dt.time() == time.max


def is_midnight(times: pl.Series) -> pl.Series:
    """Return whether each of `times` is at 00:00."""
    return times.dt.time() == time.min


def convert_midnights_to_dates(times: pl.Series) -> pl.Series:
    """Return `times` with each 00:00 converted to a date-only value."""
    return (times + DAY_END).zip_with(is_midnight(times), times)


def _convert_time_zone(times: pl.Series, conventions: Conventions) -> pl.Series:
    return times.dt.convert_time_zone(conventions.time_zone or "UTC").dt.replace_time_zone(None)


def _parse_text(text: pl.Series, conventions: Conventions) -> Times:
    separator = "T" if text.head(100).str.contains(r"\dT\d").any() else " "
    iso_times = text.set(text.str.len_bytes() != 19, None).str.to_datetime(
        f"%Y-%m-%d{separator}%H:%M:%S", time_unit="us", strict=False, cache=False
    )
    has_naive = iso_times.null_count() < len(iso_times)
    irregular = text.filter(iso_times.is_null()).drop_nulls().unique(maintain_order=True)
    irregular = irregular.filter(~is_missing_token(read_short_text(irregular)))
    if irregular.is_empty():
        return Times(iso_times, False if has_naive else None)
    parts = _parse_irregular(irregular, conventions)
    has_zone = parts["zone"].is_not_null()
    has_naive |= (parts["hour"].is_not_null() & ~has_zone).any()
    if has_naive and has_zone.any() and not conventions.time_zone:
        raise InvalidCellError(
            irregular.filter(has_zone)[0], f"has a time zone, and others do not. {TIME_ZONE_HINT}"
        )
    converted = _convert_time_zone(parts["time"].dt.replace_time_zone("UTC"), conventions)
    values = text.replace_strict(
        irregular, converted.zip_with(has_zone, parts["time"]), default=iso_times
    )
    if has_zone.any():
        return Times(values, not conventions.time_zone)
    return Times(values, False if has_naive else None)


def _parse_irregular(cells: pl.Series, conventions: Conventions) -> pl.DataFrame:
    words = convert_serial_dates(read_short_text(cells), conventions.date_origin)
    parts = (
        _normalize_spelling(words.str.to_uppercase()).str.extract_groups(_TIMESTAMP).struct.unnest()
    )
    hour, meridiem = pl.col("hour").cast(pl.Int64, strict=False), pl.col("meridiem")
    texts = parts["day"].drop_nulls().unique(maintain_order=True)
    days = pl.Series(parse_dates(texts.to_list(), conventions.day_first), dtype=pl.Date).cast(TIME)
    clock = pl.duration(
        hours=pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "PM")),
        minutes=_to_integer(pl.col("minute")) - _parse_offset_minutes(pl.col("zone")),
        seconds=_to_integer(pl.col("second")),
        microseconds=_to_integer(pl.col("fraction").str.pad_end(6, "0").str.head(6)),
        time_unit="us",
    )
    day = pl.col("day").replace_strict(texts, days, default=None)
    if (is_invalid := parts.select(day.is_null() | (hour > 24).fill_null(False)).to_series()).any():
        raise InvalidTimesError(cells.filter(is_invalid))
    return parts.select("hour", "zone", time=day + clock.fill_null(DAY_END))


def _normalize_spelling(words: pl.Series) -> pl.Series:
    indices = words.str.contains("|".join(_SPELLINGS)).arg_true()
    if indices.is_empty():
        return words
    rewritten = words.gather(indices)
    for pattern, replacement in _SPELLINGS.items():
        rewritten = rewritten.str.replace(pattern, replacement)
    return words.clone().scatter(indices, rewritten)


def _to_integer(digits: pl.Expr) -> pl.Expr:
    return digits.cast(pl.Int64, strict=False).fill_null(0)


def _parse_offset_minutes(zone: pl.Expr) -> pl.Expr:
    digits = zone.str.replace(":", "")
    minutes = 60 * _to_integer(digits.str.slice(1, 2)) + _to_integer(digits.str.slice(3, 2))
    return pl.when(zone.str.starts_with("-")).then(-minutes).otherwise(minutes)
