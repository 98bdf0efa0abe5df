"""Statistics of each test's results, for every row of a cohort at once.

The results that a row reads are a range of one sorted array, so repeated predictions copy nothing.
"""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.cohort.event_spans import expand_events, get_spans, merge_spans
from chartfuse.cohort.timeline import UNDATED, bisect_right, to_microseconds

_WINDOW_HOURS = (1, 6, 24, 96, 336, 1440, 8760)
_WINDOW_COUNT = 2
_MAX_WINDOW_FRACTION = 0.75
"""A window is at most this part of the period that the longer charts cover."""
_HOUR_MICROSECONDS = 3_600_000_000
BASIC_STATISTICS = ("last", "least", "greatest", "mean", "trend")
"""The statistics that need no prediction time. All names are stored in saved models."""


class EventRanges(NamedTuple):
    """For each pair of a key and a row that has it, the range of `events` that the row reads."""

    keys: list[tuple[Any, ...]]
    events: pl.DataFrame
    """Sorted by key, row and time, with each one's index in `keys` as `key`."""
    key_indices: np.ndarray
    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def from_events(cls, events: pl.DataFrame, key_columns: Sequence[str]) -> Self:
        """Group `events`, whose rows of one key are sorted by row and time, by `key_columns`."""
        groups = events.with_row_index().group_by(key_columns).agg("index")
        key_indices = np.repeat(np.arange(len(groups)), groups["index"].list.len())
        ordered = events.drop(key_columns)[groups["index"].explode().drop_nulls()]
        first_rows, stop_rows = get_spans(ordered)
        stride = stop_rows.max(initial=0) + 1
        first_cells, stop_cells = (key_indices * stride + rows for rows in (first_rows, stop_rows))
        if (np.diff(stop_cells) < 0).any():  # An undated event outlasts those in a lookback.
            return cls.from_events(expand_events(events), key_columns)
        cells = merge_spans(first_cells, stop_cells)
        return cls(
            groups.select(key_columns).rows(),
            ordered.with_columns(key=key_indices),
            *np.divmod(cells, stride),
            np.searchsorted(stop_cells, cells, "right"),
            np.searchsorted(first_cells, cells, "right"),
        )


def choose_windows(cohort: Cohort) -> list[int] | None:
    """Return the hours of the recent windows that suit the period of the results of `cohort`.

    Without a prediction time the result is None, since only the end of a record could anchor a
    window, and that would reveal the length of the stay.
    """
    results = cohort.measurements
    ages = cohort.encounters["time"].gather(get_spans(results)[1] - 1) - results["time"]
    periods = pl.DataFrame({"age": ages, "row": results["row"]}).group_by("row").max()["age"]
    if cohort.is_repeated:
        encounters = cohort.encounters["encounter"].gather(results["row"])
        periods = pl.DataFrame([ages.alias("age"), encounters]).group_by("encounter").max()["age"]
    if not isinstance(period := periods.quantile(0.75), timedelta) or not period:
        return None
    limit = _MAX_WINDOW_FRACTION * period
    return [hours for hours in _WINDOW_HOURS if timedelta(hours=hours) <= limit][-_WINDOW_COUNT:]


def compute_statistics(
    ranges: EventRanges, times: pl.Series, windows: Sequence[int] | None
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of each statistic, and its value for each of `ranges`, or NaN.

    The events have a `value` and a `time`. `times` has the prediction time of each row, from which
    the `windows` count back, in hours. If `windows` is None, only `BASIC_STATISTICS` are computed.
    """
    values, starts, stops = ranges.events["value"].to_numpy(), ranges.starts, ranges.stops
    timestamps = to_microseconds(ranges.events["time"])
    tie_starts, medians = _summarize_ties(ranges.events, timestamps)
    first, last, counts = medians[starts], medians[stops - 1], stops - starts
    least, greatest, total = (
        _reduce_ranges(function, values, starts, stops)
        for function in (np.minimum, np.maximum, np.add)
    )
    is_series = timestamps[starts] != timestamps[stops - 1]
    trend = np.where(is_series, last - first, np.nan)
    yield from zip(BASIC_STATISTICS, (last, least, greatest, total / counts, trend), strict=True)
    if windows is None:
        return
    variance = _reduce_ranges(np.add, values**2, starts, stops) / counts - (total / counts) ** 2
    deviation = np.sqrt(np.maximum(variance, 0)) * (least < greatest)
    yield "deviation", np.where(is_series, deviation, np.nan)
    yield "change", np.where(is_series, last - medians[tie_starts[stops - 1] - 1], np.nan)
    now = to_microseconds(times)[ranges.rows]
    is_dated = (now != UNDATED) & (timestamps[stops - 1] != UNDATED)
    age = np.where(is_dated, now - timestamps[stops - 1], np.nan)
    yield "hours since last", age / _HOUR_MICROSECONDS
    for hours in windows:
        recent = bisect_right(timestamps, starts, stops, now - hours * _HOUR_MICROSECONDS)
        recent_counts = np.where(is_dated, stops - recent, np.nan)
        recent_total = _reduce_ranges(np.add, values, recent, stops)
        recent_mean = recent_total / np.where(recent_counts > 0, recent_counts, np.nan)
        yield f"{hours}h mean", recent_mean
    if windows:  # The longest window has further statistics.
        earlier_counts = np.where(recent > starts, recent - starts, np.nan)
        yield f"{hours}h count", recent_counts
        yield f"{hours}h total", np.where(is_dated, recent_total, np.nan)
        yield f"{hours}h change", recent_mean - (total - recent_total) / earlier_counts


def _summarize_ties(events: pl.DataFrame, timestamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of `events`, the index of the first at its time, and their median.

    Results with the same time, or with none, have no order, so their median represents them.
    """
    is_first = np.zeros(len(events), dtype=bool)
    is_first[:1] = True
    for column in (events["key"].to_numpy(), events["row"].to_numpy(), timestamps):
        is_first[1:] |= column[1:] != column[:-1]
    groups, values = np.cumsum(is_first) - 1, events["value"].to_numpy(writable=True)
    bounds = np.r_[np.flatnonzero(is_first), len(events)]
    starts, stops = bounds[groups], bounds[groups + 1]
    tied = np.flatnonzero(stops - starts > 1)
    values[tied] = values[tied[np.lexsort((values[tied], groups[tied]))]]
    return starts, (values[(starts + stops - 1) // 2] + values[(starts + stops) // 2]) / 2


def _reduce_ranges(
    function: np.ufunc, values: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    """Reduce each `values[start:stop]` by `function`, from blocks whose lengths are powers of two.

    Unlike a difference of cumulative sums, the rounding of a result depends on its range alone.
    """
    lengths, positions, block_length = stops - starts, starts.copy(), 1
    results = np.zeros(len(starts)) if function is np.add else values[starts]
    while block_length <= lengths.max(initial=0):
        selected = np.flatnonzero(lengths & block_length)
        results[selected] = function(results[selected], values[positions[selected]])
        positions[selected] += block_length
        values = function(values[:-block_length], values[block_length:])
        block_length *= 2
    return results
