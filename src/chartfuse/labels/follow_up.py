"""Estimating the end of follow-up, robustly to placeholder dates and mistyped years."""

from datetime import date

import numpy as np
import polars as pl

from chartfuse.parsing.times import TIME

_YEAR_DAYS = 365
_MIN_PLACEHOLDER_DAYS = 20 * _YEAR_DAYS
_MIN_PLACEHOLDER_YEAR = 2900
_LAST_EPOCH_YEAR = 1904
_EPOCHS = (date(1960, 1, 1), date(1970, 1, 1))
_SPARSE_OUTLIER_GAP_DAYS = 5 * _YEAR_DAYS
"""The threshold where too few dates precede a gap to estimate the typical gap."""
_GAP_WINDOW = 10
_RECENT_CONTACT_DAYS = 30


def find_placeholders(dates: pl.Series, times: pl.Series) -> pl.Series:
    """Return the mask of `dates` that stand for "none", given the prediction `times`.

    These are dates such as 9999-12-31; a latest date that is round and decades after `times`, such
    as 2099-12-31; and epochs such as 1900-01-01. An epoch in a column that is more often blank may
    be an event of unknown date, so it is not a placeholder there.
    """
    value, time = pl.col("value"), pl.col("time")
    is_impossible = value.dt.year() >= _MIN_PLACEHOLDER_YEAR
    is_round = (value.dt.ordinal_day() == 1) | ((value.dt.month() == 12) & (value.dt.day() == 31))
    is_distant = (value - time.max()).dt.total_days() > _MIN_PLACEHOLDER_DAYS
    is_future = is_impossible | (
        is_round & is_distant & (value == value.filter(~is_impossible).max())
    )
    is_epoch = (value < time.min()) & (
        (value.dt.year() <= _LAST_EPOCH_YEAR) | value.dt.date().is_in(_EPOCHS)
    )
    is_placeholder = is_future | (is_epoch & (is_epoch.sum() >= value.null_count()))
    frame = pl.DataFrame({"value": dates, "time": times})
    return frame.select(is_placeholder.fill_null(False)).to_series()


def find_last_date(
    dates: pl.Series, floor: np.datetime64 | None = None, min_gap_days: int = 60
) -> np.datetime64 | None:
    """Return the latest of `dates` that is not an outlier, or `floor` if that is later.

    Outliers are the last few dates, after a gap that exceeds both `min_gap_days` and the sum of the
    ten gaps before it.
    """
    values = np.sort(dates.drop_nulls().to_numpy())
    if not len(values):
        return floor
    days, first_indices = np.unique(values.astype("datetime64[D]").astype(int), return_index=True)
    floor_day = -np.inf if floor is None else floor.astype("datetime64[D]").astype(int)
    max_outlier_count = max(3, len(values) // 50)
    for index in np.flatnonzero(len(values) - first_indices <= max_outlier_count):
        gap = days[index] - max(days[index - 1] if index else -np.inf, floor_day)
        threshold = _SPARSE_OUTLIER_GAP_DAYS
        if index > _GAP_WINDOW:
            threshold = days[index - 1] - days[index - 1 - _GAP_WINDOW]
        if max(threshold, min_gap_days) < gap < np.inf:
            values = values[: first_indices[index]]
            break
    return max([*values[-1:], *([] if floor is None else [floor])])


def find_extract_end(times: pl.Series, events: pl.Series) -> pl.Expr:
    """Return the midnight after the last of the prediction `times` and `events`, except outliers.

    An event time that many rows share counts once, so that it cannot extend everyone's follow-up.
    """
    last = find_last_date(events.unique(), floor=find_last_date(times))
    return pl.lit(last, TIME).dt.offset_by("1d").dt.truncate("1d")


def is_last_contact_before_event(dates: pl.DataFrame) -> bool:
    """Return whether `until` is a last contact that the event itself truncated.

    Under independent censoring, events are no more frequent just after `until` than before it.

    Args:
        dates: `time`, `horizon`, `until`, and `outcome`, the first event of any kind.
    """
    time, horizon, until, outcome = map(pl.col, ("time", "horizon", "until", "outcome"))
    is_followed = (outcome <= until).fill_null(False)
    window_end = until + pl.duration(days=_RECENT_CONTACT_DAYS)
    days_followed = (pl.min_horizontal(outcome, until, horizon) - time).dt.total_days().clip(0)
    rate = (is_followed & (outcome <= horizon)).sum() / (days_followed.sum() + 1)
    is_lost = ~is_followed & (until < horizon)
    expected_count = rate * _RECENT_CONTACT_DAYS * is_lost.sum()
    observed_count = (is_lost & (outcome <= window_end)).sum()
    return bool(dates.drop_nulls("until").select(observed_count > 2 * expected_count).item())
