"""When an OMOP row became known, and until when each visit's patient was followed up."""

from datetime import timedelta

import polars as pl

from chartfuse.parsing.times import DAY_END
from chartfuse.readers.standards.extract import CODING_DELAY, StandardExtract

_OPEN_PERIOD_MARGIN = timedelta(days=20 * 365)


def get_time_columns(prefix: str) -> str:
    """Return the names of the date and datetime columns of `prefix`, for `StandardExtract`."""
    return f"{prefix}_date {prefix}_datetime?"


def get_latest_time(prefix: str) -> pl.Expr:
    """Return the time of `prefix`. The CDM writes an unknown time as midnight: the day's end."""
    exact = pl.col(f"{prefix}_datetime")
    day = pl.coalesce(exact, f"{prefix}_date").dt.truncate("1d")
    return pl.when(exact > day).then(exact).otherwise(day + DAY_END)


def get_earliest_time(prefix: str) -> pl.Expr:
    """Return the time of `prefix`, or the day's start if the time is unknown."""
    exact = pl.col(f"{prefix}_datetime")
    earliest = pl.when(_is_day_end(exact)).then(exact - DAY_END).otherwise(exact)
    return pl.coalesce(earliest, pl.col(f"{prefix}_date").dt.truncate("1d"))


def get_death_time() -> pl.Expr:
    """Return the time of death, or its date alone: labels treat the two differently."""
    date = pl.col("death_date").dt.truncate("1d") + DAY_END
    is_date = _is_day_end(pl.col("death_datetime")) & date.is_not_null()
    return pl.when(is_date).then(date).otherwise(get_latest_time("death"))


def _is_day_end(time: pl.Expr) -> pl.Expr:
    """Return whether `time` is the end of a day in any time zone."""
    return time.dt.microsecond() == DAY_END.microseconds


class CodingTimes:
    """When billed rows were coded. `visits` has `id`, `patient`, `start`, `end` and `inpatient`."""

    def __init__(self, visits: pl.DataFrame) -> None:
        self._visit_ends = visits.select(
            visit_occurrence_id="id", visit_end="end", is_open=pl.col("end").is_null()
        ).unique("visit_occurrence_id", keep="first")
        self._stays = (
            visits.filter(inpatient=1)
            .drop_nulls(["start", "end"])
            .sort("start")
            .select("patient", "start", stay_end=pl.col("end").cum_max().over("patient"))
        )

    def postpone_billed(self, batch: pl.DataFrame, prefix: str, billed: pl.Series) -> pl.Series:
        """Return the time of `prefix` in `batch`, moved after the stay where `billed` is true.

        The stay is the row's own visit, and any inpatient visit that covers its date: a claim
        often has no visit, or a visit of its own. The time is null until the visit has ended.
        """
        times = batch.select(get_latest_time(prefix)).to_series()
        rows = batch.select(
            "patient", "visit_occurrence_id", time=times, earliest=get_earliest_time(prefix)
        )
        rows = (
            rows.with_row_index()
            .filter(billed)
            .join(self._visit_ends, on="visit_occurrence_id", how="left")
            .sort("time")
            .join_asof(
                self._stays, left_on="time", right_on="start", by="patient", check_sortedness=False
            )
            .sort("index")
        )
        stay_end = pl.when(pl.col("stay_end") >= pl.col("earliest")).then("stay_end")
        coding_time = pl.max_horizontal(
            "time", pl.max_horizontal("visit_end", stay_end) + CODING_DELAY
        )
        known_times = rows.select(
            pl.when(pl.col("is_open").ne_missing(True)).then(coding_time)
        ).to_series()
        return times.scatter(rows["index"], known_times)


def add_follow_up(visits: pl.DataFrame, extract: StandardExtract) -> pl.DataFrame:
    """Return `visits` with `follow_up_until`, if `extract` has observation periods.

    It is the end of the period in which the visit ends, and never before the visit's own end.
    """
    periods = extract.read_optional_table(
        "observation_period",
        "person_id observation_period_start_date observation_period_end_date",
    )
    if periods.is_empty():
        return visits
    # A period that is still open has no end, or one such as 2099-12-31.
    last_visit = pl.lit(visits.select(pl.max_horizontal("start", "end").max()).to_series()).first()
    end = pl.col("observation_period_end_date")
    closed_end = pl.when(end <= last_visit + _OPEN_PERIOD_MARGIN).then(
        end.dt.truncate("1d") + DAY_END
    )
    periods = periods.select(
        "person_id",
        period_start=pl.col("observation_period_start_date").dt.truncate("1d"),
        period_end=closed_end.fill_null(pl.max_horizontal(closed_end.max(), last_visit)),
    )
    visit_end = pl.coalesce("end", "start")
    covering = (
        visits.select("person_id", time=visit_end)
        .with_row_index()
        .sort("time")
        .join_asof(
            _merge_adjacent_periods(periods),
            left_on="time",
            right_on="period_start",
            by="person_id",
            check_sortedness=False,
        )
        .sort("index")
    )
    return visits.with_columns(follow_up_until=pl.max_horizontal(covering["period_end"], visit_end))


def _merge_adjacent_periods(periods: pl.DataFrame) -> pl.DataFrame:
    """Enrolment is often recorded by the month or year, without a gap in follow-up."""
    previous_end = pl.col("period_end").cum_max().shift()
    follows_gap = pl.col("period_start") > previous_end + timedelta(microseconds=1)
    return (
        periods.drop_nulls("period_start")
        .sort("period_start")
        .with_columns(gap_count=follows_gap.fill_null(False).cum_sum().over("person_id"))
        .group_by("person_id", "gap_count")
        .agg(pl.col("period_start").min(), pl.col("period_end").max())
        .sort("period_start")
    )
