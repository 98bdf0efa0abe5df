"""Whether 00:00 is a time of day, or a date that a database or a data frame stored as midnight.

A date counts from the end of its day. Read as a time, it would leak the rest of that day.
"""

import numpy as np
import polars as pl

from chartfuse.cohort.table_rules import TableRule
from chartfuse.parsing.times import DAY_END, is_date_only, is_midnight

_HOUR_MICROSECONDS = 3_600_000_000
_MAX_INTERVAL_HOURS = 6


def is_whole_hour(times: pl.Series) -> pl.Series:
    """Return whether each of `times` has no minutes or seconds."""
    return _is_multiple(times, 1)


def find_clock_kinds(times: pl.Series, kinds: pl.Series) -> tuple[str, ...]:
    """Return the `kinds` whose `times` are at 00:00 about as often as at the adjacent hours.

    All `times` are whole hours.
    """
    hourly = pl.DataFrame({"kind": kinds, "time": times})
    counts: dict[str, np.ndarray] = {}
    groups = hourly.group_by("kind", hour=pl.col("time").dt.hour()).len()
    for kind, hour, count in groups.iter_rows():
        counts.setdefault(kind or "", np.zeros(24))[hour] += count
    return tuple(sorted(kind for kind in counts if _is_charted_at_midnight(counts[kind])))


def _is_charted_at_midnight(hourly_counts: np.ndarray) -> bool:
    # Observations may be several hours apart, so the hours between them are no baseline.
    threshold = max(hourly_counts[1:].max() / 4, 2)
    sides = hourly_counts[1:][:_MAX_INTERVAL_HOURS], hourly_counts[::-1][:_MAX_INTERVAL_HOURS]
    regular = [side[side >= threshold] for side in sides]
    if not all(map(len, regular)):
        return False
    expected = (regular[0][0] + regular[1][0]) / 2
    return bool(expected / 4 <= hourly_counts[0] <= 1.5 * expected + 2 * np.sqrt(expected))


def has_midnight(times: pl.Series) -> bool:
    """Return whether any of `times` is at 00:00."""
    return bool(_is_multiple(times, 24).any())


def has_time_of_day(times: pl.Series) -> bool:
    """Return whether any of `times` is neither a date-only value nor at 00:00."""
    return any((~is_midnight(part) & ~is_date_only(part)).any() for part in (times[:100], times))


def resolve_midnights(
    rows: pl.DataFrame, rule: TableRule, midnight_owners: np.ndarray
) -> pl.Series:
    """Return the times of `rows`, with each 00:00 that stands for a date at that day's end.

    `rows` has the columns owner, kind and time. `midnight_owners` are the owners whose prediction
    time is at 00:00. The result for a row depends only on `rule` and on the row's own chart.
    """
    time = pl.col("time")
    is_date = time.dt.epoch("us") % (24 * _HOUR_MICROSECONDS) == 0
    if rule.clock_kinds is None:
        is_date &= is_date.all().over("owner")
    elif rule.clock_kinds:
        is_date &= ~pl.col("kind").fill_null("").is_in(rule.clock_kinds)
    if rule.dates_only:  # then a date is compared with a date
        is_date &= ~pl.col("owner").is_in(midnight_owners.tolist())
    return rows.select(pl.when(is_date).then(time + DAY_END).otherwise(time)).to_series()


def _is_multiple(times: pl.Series, hours: int) -> pl.Series:
    return times.to_physical() % (hours * _HOUR_MICROSECONDS) == 0
