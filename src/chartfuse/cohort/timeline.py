"""The only code that decides which events were known at an encounter's prediction time."""

from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import polars as pl

from chartfuse.cohort.event_spans import concatenate_ranges, set_spans
from chartfuse.parsing.times import TIME_ZONE_HINT, Times, is_date_only
from chartfuse.runtime.errors import InputError

UNDATED = np.iinfo(np.int64).min
"""The timestamp of an event without a time, which sorts first."""
_UNDATED_REASON = "undated (give their times, or say known = true in the study)"
_MAX_WESTERN_OFFSET = timedelta(hours=12)
_MICROSECOND = timedelta(microseconds=1)


class EventLinks(NamedTuple):
    """Pairs of an encounter's index and an event's index, sorted by encounter and then by time."""

    rows: np.ndarray
    events: np.ndarray
    left_out: dict[str, int]
    """By reason, the count of events that are linked to no encounter."""


@dataclass(frozen=True)
class Timeline:
    """The interval of time that each encounter's chart covers."""

    until: pl.Series | None
    """Each encounter's prediction time, inclusive; None when the study has none."""
    since: pl.Series | None = None
    """The start of each encounter's lookback, inclusive."""
    is_zoned: bool | None = None
    """Whether these times are in UTC."""

    def link_events(
        self,
        encounters: np.ndarray,
        events: np.ndarray,
        times: Times,
        include_undated: bool,
        source: str,
    ) -> EventLinks:
        """Link each encounter to those events of its owner that are within its interval.

        Args:
            encounters: The owner of each encounter, as the index of an encounter or a patient.
            events: The owner of each event, in the same numbering.
            times: When each event became known.
            include_undated: Whether to link events without a time. They are always linked if
                there is no prediction time.
            source: The name of the table of events, for error messages.
        """
        if self.until is None:
            return self._link_naive_times(encounters, events, times.values, True)
        if times.is_zoned is not None and times.is_zoned != bool(self.is_zoned):
            sides = ("its times", "the prediction times")[:: 1 if times.is_zoned else -1]
            raise InputError(
                f"{source}: {sides[0]} have a zone and {sides[1]} do not. {TIME_ZONE_HINT}"
            )
        values = _delay_dates(times.values, self.is_zoned)
        return self._link_naive_times(encounters, events, values, include_undated)

    def _link_naive_times(
        self, encounters: np.ndarray, events: np.ndarray, times: pl.Series, include_undated: bool
    ) -> EventLinks:
        order = (
            pl.DataFrame({"owner": events, "time": times})
            .select(pl.arg_sort_by("owner", "time", maintain_order=True))
            .to_series()
            .to_numpy()
        )
        timestamps = to_microseconds(times.gather(order))
        counts = np.bincount(events, minlength=encounters.max(initial=0) + 1)
        last = np.cumsum(counts)[encounters]
        first = last - counts[encounters]
        first_dated = bisect_right(timestamps, first, last, np.full(len(first), UNDATED))
        start, stop = first_dated, last
        if self.until is not None:
            stop = bisect_right(timestamps, first_dated, last, to_microseconds(self.until))
        if self.since is not None:
            start = bisect_right(
                timestamps, first_dated, stop, to_microseconds(self.since, UNDATED + 1) - 1
            )
        starts = np.column_stack([first, start])
        stops = np.column_stack([first_dated if include_undated else first, stop])
        undated_count, timely_count, linked_count = (
            _count_covered(*span)
            for span in ((first, first_dated), (first_dated, stop), (start, stop))
        )
        left_out = {
            _UNDATED_REASON: 0 if include_undated else undated_count,
            "became known after the prediction time": len(order) - undated_count - timely_count,
            "older than the lookback": timely_count - linked_count,
        }
        rows = np.repeat(np.arange(len(first), dtype=np.uint32), (stops - starts).sum(axis=1))
        return EventLinks(rows, order[concatenate_ranges(starts.ravel(), stops.ravel())], left_out)


@dataclass(frozen=True)
class Schedule:
    """The prediction times of each encounter: `counts` of them, `interval` apart from `first`."""

    first: pl.Series
    counts: np.ndarray
    interval: timedelta
    lookback: timedelta | None
    """How far back each prediction reads, inclusive; None if the start of its chart is fixed."""
    is_zoned: bool | None

    def list_times(self) -> pl.Series:
        """Return the time of each prediction, by encounter and then in order."""
        steps = concatenate_ranges(np.zeros_like(self.counts), self.counts)
        first = self.first.gather(np.repeat(np.arange(len(self.counts)), self.counts))
        return first + pl.Series(steps * np.timedelta64(self.interval, "us"))

    def share_events(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return `table`, whose `row` is an encounter, with the predictions of each event."""
        if table.is_empty():
            return table
        encounters, interval = table["row"].to_numpy(), self.interval // _MICROSECOND
        counts, starts = self.counts[encounters], np.zeros(len(table), dtype=np.int64)
        stops = counts
        if "time" in table.columns:
            delays = _delay_dates(table["time"], self.is_zoned) - self.first.gather(encounters)
            microseconds = delays.to_physical().fill_null(0).to_numpy()
            starts = np.maximum(-(-microseconds // interval), 0)
            if self.lookback is not None:
                expiries = (microseconds + self.lookback // _MICROSECOND) // interval + 1
                stops = np.where(delays.is_null(), counts, np.minimum(expiries, counts))
        offsets = (np.cumsum(self.counts) - self.counts)[encounters]
        shared = set_spans(table, offsets + starts, offsets + stops)
        return shared if shared["row"].is_sorted() else shared.sort("row", maintain_order=True)


def _delay_dates(times: pl.Series, is_zoned: bool | None) -> pl.Series:
    """Return `times`. If they are in UTC, a date counts from when it has ended in every zone."""
    return (times + _MAX_WESTERN_OFFSET).zip_with(is_date_only(times), times) if is_zoned else times


def to_microseconds(times: pl.Series, fill_value: int = UNDATED) -> np.ndarray:
    """Return `times` as integers, with `fill_value` for a null."""
    return times.to_physical().fill_null(fill_value).to_numpy()


def bisect_right(
    timestamps: np.ndarray, low: np.ndarray, high: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """Return the insertion point of each of `limits` in its sorted `timestamps[low:high]`."""
    low, high = low.copy(), high.copy()
    while len(active := np.flatnonzero(low < high)):
        middle = (low[active] + high[active]) // 2
        is_after = timestamps[middle] > limits[active]
        high[active[is_after]] = middle[is_after]
        low[active[~is_after]] = middle[~is_after] + 1
    return low


def _count_covered(starts: np.ndarray, stops: np.ndarray) -> int:
    """Return the size of the union of the ranges from `starts` to `stops`."""
    order = np.argsort(starts)
    max_stops = np.maximum.accumulate(stops[order])
    uncovered_starts = np.maximum(starts[order], np.concatenate([[0], max_stops[:-1]]))
    return int(np.clip(max_stops - uncovered_starts, 0, None).sum())
