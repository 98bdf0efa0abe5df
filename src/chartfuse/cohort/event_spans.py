"""Events that several consecutive rows of a cohort share, as repeated predictions do.

Such an event is stored once. Its `row` is the first row that reads it, and its `SPAN` is the number
of rows that do. In a table without that column, each event belongs to one row.
"""

import numpy as np
import polars as pl

SPAN = "row count"


def concatenate_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, stop)` for each pair of `starts` and `stops`."""
    sizes = stops - starts
    indices = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
    indices += np.arange(len(indices))
    return indices


def get_spans(table: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row that reads each event of `table`, and the row after the last."""
    starts = table["row"].to_numpy().astype(np.int64)
    return starts, starts + (table[SPAN].to_numpy() if SPAN in table.columns else 1)


def get_span_lengths(table: pl.DataFrame) -> np.ndarray:
    """Return the number of rows that read each event of `table`."""
    starts, stops = get_spans(table)
    return stops - starts


def set_spans(table: pl.DataFrame, starts: np.ndarray, stops: np.ndarray) -> pl.DataFrame:
    """Return `table` with the spans from `starts` to `stops`, without the events in empty spans."""
    counts = np.maximum(stops - starts, 0).astype(np.uint32)
    table = table.with_columns(pl.Series("row", starts.astype(np.uint32)), pl.Series(SPAN, counts))
    if not counts.all():
        table = table.filter(counts > 0)
    return table if counts.max(initial=0) > 1 else table.drop(SPAN)


def merge_spans(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return each integer that is in a span, once. `starts` must be sorted."""
    stops = np.maximum.accumulate(stops)
    return concatenate_ranges(np.maximum(starts, np.r_[starts[:1], stops[:-1]]), stops)


def expand_events(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with a copy of each event for each row that reads it."""
    if SPAN not in table.columns:
        return table
    starts, stops = get_spans(table)
    rows = concatenate_ranges(starts, stops).astype(np.uint32)
    order = np.argsort(rows, kind="stable")
    events = np.repeat(np.arange(len(table)), stops - starts)[order]
    return table.drop(SPAN)[events].with_columns(row=pl.Series(rows[order]))


def take_events(table: pl.DataFrame, indices: np.ndarray) -> pl.DataFrame:
    """Return the events of `table` for the rows at `indices`, with `row` renumbered.

    An event is copied only if the rows that share it are not consecutive in `indices`.
    """
    if SPAN not in table.columns:
        owners, indices = table["row"].to_numpy(), indices.astype(np.uint32)
        lows, highs = np.searchsorted(owners, indices), np.searchsorted(owners, indices, "right")
        rows = np.repeat(np.arange(len(indices), dtype=np.uint32), highs - lows)
        return table[concatenate_ranges(lows, highs)].with_columns(row=pl.Series(rows))
    starts, stops = get_spans(table)
    lows = np.searchsorted(np.maximum.accumulate(stops), indices, "right")
    highs = np.searchsorted(starts, indices, "right")
    # A run is a sequence of ascending indices in which neighbours may share an event.
    is_first = np.ones(len(indices), dtype=bool)
    is_first[1:] = (indices[1:] <= indices[:-1]) | (lows[1:] >= highs[:-1])
    lows, highs = lows[is_first], highs[np.roll(is_first, -1)]
    events = concatenate_ranges(lows, highs)
    stride = max(stops.max(initial=0), indices.max(initial=0)) + 1
    keys = (np.cumsum(is_first) - 1) * stride + indices
    offsets = np.repeat(np.arange(len(lows)) * stride, highs - lows)
    bounds = (np.searchsorted(keys, offsets + side[events]) for side in (starts, stops))
    return set_spans(table[events], *bounds)
