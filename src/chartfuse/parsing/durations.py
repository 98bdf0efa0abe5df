"""Durations as a study file writes them, such as "24h", "90d" and "1y"."""

import re
from datetime import timedelta

_DAYS_PER_UNIT = {"s": 1 / 86400, "min": 1 / 1440, "h": 1 / 24, "d": 1, "w": 7, "mo": 30, "y": 365}
_UNIT_SYMBOLS = {
    "second": "s",
    "minute": "min",
    "hour": "h",
    "day": "d",
    "week": "w",
    "month": "mo",
    "year": "y",
}
DURATION_HINT = 'a length of time such as "30min", "24h", "90d", "2w", "6mo" or "1y"'
MAX_DURATION = timedelta(days=200 * 365)


def parse_duration(text: str) -> timedelta | None:
    """Return the duration in `text`, or None. A month is 30 days and a year is 365."""
    match = re.fullmatch(r"([+-]?\d{1,6}(?:\.\d+)?) ?([a-z]+?)s?", text.strip().lower())
    if match is None or (unit := _UNIT_SYMBOLS.get(match[2], match[2])) not in _DAYS_PER_UNIT:
        return None
    days = float(match[1]) * _DAYS_PER_UNIT[unit]
    return timedelta(seconds=round(days * 86400)) if abs(days) <= MAX_DURATION.days else None


def parse_unit(unit: str) -> timedelta:
    """Return the length of one `unit`, such as "h" or "hours". Raise ValueError for other text."""
    if not unit.isalpha() or (length := parse_duration(f"1{unit}")) is None:
        raise ValueError(f"{unit!r} is not a unit of time: {', '.join(_DAYS_PER_UNIT)}")
    return length
