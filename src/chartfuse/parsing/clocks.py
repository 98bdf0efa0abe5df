"""Times of day that are stored in a separate column from their dates."""

from collections.abc import Callable

import polars as pl

from chartfuse.parsing.text import cast_to_text, is_missing_token, map_distinct, read_short_text

CLOCK_PATTERN = (
    r"(?i)^(?:[01]?\d|2[0-4])[:h][0-5]\d(?::[0-5]\d(?:[.,]\d+)?)? ?(?:[AP]M)? ?"
    r"(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?$"
)
_MIDNIGHT_SUFFIX = r"[T ]0?0:00(?::00(?:\.0+)?)?$"
_SPREADSHEET_EPOCH = r"^(?:1899-12-3[01]|1900-01-01|1904-01-01|1970-01-01)[T ]"
_DIGITS = r"^([01]\d|2[0-4])([0-5]\d)$|^([01]\d|2[0-4])([0-5]\d)([0-5]\d)$"


def normalize_clocks(cells: pl.Series) -> pl.Series:
    """Return `cells` as clock text such as 14:30, or null where a cell is missing.

    Accepts 1430, 930, 143000, 14.30, 14h30, 2:30 PM and a spreadsheet's 1899-12-31 14:30.
    Any other cell is returned unchanged, so that the time parser reports it.
    """
    text = read_short_text(cells)
    text = text.set(is_missing_token(text), None).str.replace(_SPREADSHEET_EPOCH, "")
    text = text.str.replace(r"^(\d\d?)\.([0-5]\d)$", "${1}:${2}")
    padded = text.str.zfill(4).zip_with(text.str.len_bytes() <= 4, text.str.zfill(6))
    separated = padded.str.replace(_DIGITS, "${1}${3}:${2}${4}:${5}").str.strip_suffix(":")
    return separated.zip_with(padded.str.contains(_DIGITS).fill_null(False), text)


def strip_midnight(dates: pl.Series) -> pl.Series:
    """Return `dates` as text, without the 00:00:00 that databases append to a date."""
    return read_short_text(dates).str.replace(_MIDNIGHT_SUFFIX, "")


def join_clocks(dates: pl.Series, clocks: pl.Series, default_clock: str | None = None) -> pl.Series:
    """Return each date followed by its clock, as text for `read_times`.

    Args:
        dates: The date cells. A cell that has its own time of day is returned unchanged.
        clocks: The time of day for each date, in any form that `normalize_clocks` accepts.
        default_clock: Replaces a missing clock. If None, the date is returned alone.
    """
    days = _map_distinct(dates, strip_midnight)
    clocks = _map_distinct(clocks, normalize_clocks)
    if default_clock:
        clocks = clocks.fill_null(default_clock)
    needs_clock = clocks.is_not_null() & days.str.contains(r"^[^:]*\d[^:]*$").fill_null(False)
    return (days + " " + clocks).zip_with(needs_clock, days).alias(dates.name)


def _map_distinct(cells: pl.Series, parse: Callable[[pl.Series], pl.Series]) -> pl.Series:
    return map_distinct(cast_to_text(cells).cast(pl.Categorical), parse)
