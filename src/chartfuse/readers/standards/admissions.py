"""Columns that describe a hospital admission in the same way for every standard source."""

from datetime import timedelta

import polars as pl

from chartfuse.readers.settings import DataSettings

HISTORY_COLUMNS = ("prior_admissions_365d", "days_since_last_discharge")
"""Known from an encounter's start."""
LENGTH_OF_STAY = "length_of_stay_days"
"""Known from an encounter's end."""
MIN_UNCLASSIFIED_STAY = timedelta(hours=24)
"""The duration that identifies an admission which is classed by its route, such as emergency."""
_HISTORY_WINDOW = timedelta(days=365)


def get_replaced_columns(data: DataSettings) -> list[str]:
    """Return the computed columns that `data.derive` overrides."""
    computed = (*HISTORY_COLUMNS, LENGTH_OF_STAY, "planned")
    return [name for name in map(str.lower, data.derive) if name in computed]


def is_planned(admission_type: pl.Expr) -> pl.Expr:
    """Return 1 where the text of `admission_type` says that it was planned, and otherwise 0."""
    words = admission_type.str.to_lowercase().str.replace_all(r"[\W_]+", " ")
    affirmed = words.str.replace_all(r"\b(?:non|not|un) \w+", "")
    pattern = r"\b(?:elective|planned|scheduled|surgical same day)\b"
    return affirmed.str.contains(pattern).fill_null(False).cast(pl.Int8)


def add_length_of_stay(encounters: pl.DataFrame) -> pl.DataFrame:
    """Return `encounters`, which has `start` and `end`, with the column LENGTH_OF_STAY."""
    return encounters.with_columns(_to_days(pl.col("end") - pl.col("start")).alias(LENGTH_OF_STAY))


def add_admission_history(encounters: pl.DataFrame) -> pl.DataFrame:
    """Return `encounters` with HISTORY_COLUMNS, from the stays that ended by each one's start.

    `encounters` has `patient`, `start` and `end`. If it has `inpatient`, only those rows are stays.
    """
    stays = encounters.filter(inpatient=1) if "inpatient" in encounters.columns else encounters
    # A stay of zero duration must not precede itself.
    earliest_end = pl.col("start") + timedelta(microseconds=1)
    discharges = (
        stays.drop_nulls("end")
        .select("patient", discharge=pl.max_horizontal("end", earliest_end))
        .sort("discharge")
        .with_columns(stay_count=pl.col("discharge").cum_count().over("patient"))
    )

    def find_last_discharge(time: pl.Expr) -> pl.DataFrame:
        times = encounters.select("patient", time=time).with_row_index().sort("time")
        return times.join_asof(
            discharges, left_on="time", right_on="discharge", by="patient", check_sortedness=False
        ).sort("index")

    latest = find_last_discharge(pl.col("start"))
    before_window = find_last_discharge(pl.col("start") - _HISTORY_WINDOW)
    stay_count = latest["stay_count"].fill_null(0) - before_window["stay_count"].fill_null(0)
    return encounters.with_columns(
        prior_admissions_365d=pl.when(pl.col("start").is_not_null()).then(stay_count),
        days_since_last_discharge=_to_days(pl.col("start") - latest["discharge"]),
    )


def _to_days(duration: pl.Expr) -> pl.Expr:
    return pl.when(duration >= timedelta()).then(duration.dt.total_seconds() / 86_400).round(2)
