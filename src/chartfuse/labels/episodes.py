"""Episodes of care: a patient's stays that overlap, or that follow one another as transfers."""

from datetime import timedelta

import polars as pl

from chartfuse.parsing.times import Times, is_date_only

_RESOLUTION = pl.duration(microseconds=1)


def link_episodes(stays: pl.DataFrame, gap: timedelta) -> pl.DataFrame:
    """Return, for each stay, `episode_end`, `is_continued` and the time of the `readmission`.

    Args:
        stays: `patient`, `time`, `start` and `end`, and three masks. `inpatient` selects the stays
            that form episodes, `eligible` those that can be a readmission, and an episode whose
            first stay is `planned` is never one.
        gap: The longest interval between two stays of one episode. Where either time is a date
            alone, the stays must share that date.
    """
    stays = stays.with_row_index().with_columns(
        link_time=_get_link_times(stays["start"], gap),
        start=Times(stays["start"], None).earliest,
    )
    stays = stays.with_columns(end=pl.max_horizontal("end", pl.col("start") + _RESOLUTION))
    stays = stays.with_columns(link_deadline=_get_link_deadlines(stays["end"], gap))
    admissions = _number_episodes(stays.filter("inpatient", pl.col("start").is_not_null()))
    episodes = admissions.group_by("patient", "episode").agg(
        episode_link_time=pl.col("link_time").min(),
        episode_end=pl.col("end").max(),
        episode_deadline=pl.col("link_deadline").max(),
    )
    stays = _join_nearest(stays, episodes, "link_deadline", "episode_link_time", forward=False)
    stays = stays.with_columns(
        is_continued=(pl.col("episode_end") > pl.col("end")).fill_null(False),
        episode_end=pl.max_horizontal("end", "episode_end"),
        search_start=pl.max_horizontal(
            "time", pl.max_horizontal("link_deadline", "episode_deadline") + _RESOLUTION
        ),
    )
    is_planned = pl.col("planned").first().over("patient", "episode")
    returns = pl.concat(
        [
            admissions.filter("eligible", ~is_planned),
            stays.filter("eligible", ~pl.col("inpatient")),
        ],
        how="diagonal",
    ).select("patient", return_link_time="link_time", readmission="start")
    stays = _join_nearest(stays, returns, "search_start", "return_link_time", forward=True)
    return stays.sort("index").select("episode_end", "is_continued", "readmission")


def _get_link_times(starts: pl.Series, gap: timedelta) -> pl.Series:
    """Return the starts to compare with deadlines. A date alone links to ends on that date."""
    return (starts.dt.truncate("1d") + gap).zip_with(is_date_only(starts), starts)


def _get_link_deadlines(ends: pl.Series, gap: timedelta) -> pl.Series:
    """Return the latest start that continues each stay."""
    return ends.zip_with(is_date_only(ends), ends + gap)


def _number_episodes(admissions: pl.DataFrame) -> pl.DataFrame:
    """Add `episode`, which increases whenever a stay starts after all earlier deadlines."""
    deadline = pl.col("link_deadline").cum_max().shift().over("patient")
    is_first = (pl.col("link_time") > deadline).fill_null(True)
    ordered = admissions.sort("patient", "link_time", "planned")
    return ordered.with_columns(episode=is_first.cum_sum())


def _join_nearest(
    left: pl.DataFrame, right: pl.DataFrame, left_on: str, right_on: str, *, forward: bool
) -> pl.DataFrame:
    return left.sort(left_on).join_asof(
        right.drop_nulls(right_on).sort(right_on),
        left_on=left_on,
        right_on=right_on,
        by="patient",
        strategy="forward" if forward else "backward",
        check_sortedness=False,
    )
