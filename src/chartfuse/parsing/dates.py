"""Dates as text or as serial numbers. A column has few distinct dates, so Python parses each."""

import calendar
import re
from collections.abc import Iterable
from datetime import date, datetime, time

import polars as pl

from chartfuse.parsing.conventions import InvalidCellError

_MONTH_PREFIXES = (
    *("JAN", "FEB|F[EÉ]V", "MAR", "APR|AVR", "MA[YI]", "JUN|JUIN"),
    *("JUL|JUIL", "AUG|AO[UÛ]", "SEP", "OCT", "NOV", "D[EÉ]C"),
)
"""How the name of each month starts, in English and French."""
_YEAR_FIRST = re.compile(r"(\d{4})(?:[-/.](\d\d?)(?:[-/.](\d\d?))?)?|(\d{4})(\d\d)(\d\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)")
_NAMED_MONTH = (
    re.compile(r"(?P<day>\d\d?)[-/. ]*(?P<month>[A-ZÉÛ]{3,9})[-/., ]*(?P<year>\d{4}|\d\d)"),
    re.compile(r"(?P<month>[A-ZÉÛ]{3,9})[-/. ]+(?P<day>\d\d?)[-/, ]+(?P<year>\d{4}|\d\d)"),
)
INVALID_TIME_MESSAGE = (
    "is not a date or a time. Write it as 2024-01-31 or 2024-01-31 14:30, or empty it."
)
_SPREADSHEET_ORIGIN = date(1899, 12, 30)
_SAS_ORIGIN = date(1960, 1, 1)
_SERIAL = r"^\d{4,6}(?:[.,]\d+)?$"
_MISSING_CODES = [9999.0, 99_999.0]
_SERIAL_RANGE = (2400, 120_000)
"""1906 to 2228. A smaller number is a year, and a larger one a year and month such as 202401."""


def parse_dates(texts: list[str], day_first: bool | None) -> list[date | None]:
    """Return the date in each of `texts`, or None if it is no date.

    A year or a month alone gives its last day. If `day_first` is None, it is inferred from `texts`.
    Raises InvalidCellError if the order of day and month is ambiguous or inconsistent, since that
    affects the other dates too.
    """
    if day_first is None:
        day_first = _is_day_first(filter(None, map(_YEAR_LAST.fullmatch, texts)))
    days = [_try_parse_date(text, day_first) for text in texts]
    for text, day in zip(texts, days, strict=True):
        if day is None and _try_parse_date(text, not day_first):
            raise InvalidCellError(
                text,
                f"has the {'month' if day_first else 'day'} first, and the column is read the "
                "other way. Write all of its dates alike, best as 2024-01-31.",
            )
    return days


def _try_parse_date(text: str, day_first: bool) -> date | None:
    try:
        return _parse_date(text, day_first)
    except ValueError:
        return None


def _is_day_first(matches: Iterable[re.Match[str]]) -> bool:
    informative = [
        match
        for match in matches
        if int(match[1]) != int(match[3])
        and any(_try_parse_date(match[0], order) for order in (True, False))
    ]
    if any(int(match[1]) > 12 for match in informative):
        return True
    if any(int(match[3]) > 12 for match in informative):
        return False
    for match in informative:
        if match[2] != ".":  # a date with dots always has the day first
            raise InvalidCellError(
                match[0],
                "could have the day or the month first, and no other date in the column tells. "
                "Say which: day_first = true or day_first = false under [data].",
            )
    return True


def _parse_date(text: str, day_first: bool) -> date:
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day = [*(int(part) for part in match.groups() if part), 0, 0][:3]
        if not 1800 <= year <= 9999 or (len(text) == 4 and year > 2300):
            raise ValueError(text)
        month = month or 12
        return date(year, month, day or calendar.monthrange(year, month)[1])
    if match := _YEAR_LAST.fullmatch(text):
        day, month = (int(match[group]) for group in ((1, 3) if day_first else (3, 1)))
        return date(_expand_year(match[4]), month, day)
    if match := _NAMED_MONTH[0].fullmatch(text) or _NAMED_MONTH[1].fullmatch(text):
        is_month = [bool(re.match(pattern, match["month"])) for pattern in _MONTH_PREFIXES]
        return date(_expand_year(match["year"]), is_month.index(True) + 1, int(match["day"]))
    raise ValueError(text)


def _expand_year(digits: str) -> int:
    """Return the year for `digits`. Charts have past dates, and appointments up to next year."""
    if len(digits) == 4:
        return int(digits)
    year = 2000 + int(digits)
    return year if year <= date.today().year + 1 else year - 100


def convert_serial_dates(words: pl.Series, origin: date | None) -> pl.Series:
    """Return `words` with each serial date in ISO 8601. A fraction is the time of day.

    Args:
        words: The trimmed cells of a column of times.
        origin: The day that has the serial number 0. None stands for that of spreadsheets.

    Raises:
        InvalidCellError: If `origin` is None and every serial number is also a past date in SAS
            or Stata.
    """
    indices = words.str.contains(_SERIAL).arg_true()
    serials = words.gather(indices).str.replace(",", ".").cast(pl.Float64, strict=False)
    in_range = serials.is_between(*_SERIAL_RANGE) & ~serials.is_in(_MISSING_CODES)
    indices, serials = indices.filter(in_range), serials.filter(in_range)
    if indices.is_empty():
        return words
    if origin is None and (serials <= (date.today() - _SAS_ORIGIN).days + 365).all():
        raise InvalidCellError(
            words[indices[0]],
            "is a serial date, and programs count those from different days. Set date_origin "
            "under [data]: 1899-12-30 for a spreadsheet, 1960-01-01 for SAS or Stata, "
            "1970-01-01 for R.",
        )
    start = pl.lit(datetime.combine(origin or _SPREADSHEET_ORIGIN, time.min))
    times = pl.select(start + pl.duration(seconds=pl.lit(serials * 86_400).round().cast(pl.Int64)))
    text = times.to_series().dt.to_string("%Y-%m-%d %H:%M:%S")
    return words.clone().scatter(indices, text.str.head(10).zip_with(serials % 1 == 0, text))
