"""00:00 is a date, unless training shows that a test is charted at that hour."""

from datetime import datetime, timedelta

import polars as pl

from chartfuse import Cohort
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.readers.builder.scoring import conform_cohort

NOON = datetime(2024, 1, 10, 12)
MIDNIGHT = datetime(2024, 1, 10)


def make_cohort(results):
    """Return the cohort in which each visit of `results`, (visit, name, time), is seen at noon."""
    table = pl.DataFrame(results, ["visit", "name", "time"], orient="row").with_columns(value=1)
    visits = table.select(pl.col("visit").unique(maintain_order=True), seen=NOON)
    return Cohort(visits, id="visit", time="seen", measurements=table)


def list_midnight_names(cohort):
    return sorted(set(cohort.measurements.filter(time=MIDNIGHT)["name"]))


def make_rounds(name, interval_hours):
    hours = range(0, 48, interval_hours)
    return [(visit, name, NOON - timedelta(hours=hour)) for visit in "abcdef" for hour in hours]


def test_dates_among_timed_results_count_from_the_end_of_their_day():
    cultures = [(visit, "culture", MIDNIGHT) for visit in "abcdef"]
    cohort = make_cohort(make_rounds("pulse", 1) + make_rounds("temperature", 4) + cultures)
    assert list_midnight_names(cohort) == ["pulse", "temperature"]
    assert "culture" not in cohort.measurements["name"]


def test_an_excess_of_midnights_in_an_hourly_test_is_dates():
    dated = [(visit, "glucose", MIDNIGHT) for visit in "abcdef" * 5]
    assert list_midnight_names(make_cohort(make_rounds("glucose", 1) + dated)) == []


def test_at_scoring_training_decides_and_not_the_batch():
    schema = InputSchema.fit(make_cohort(make_rounds("pulse", 1)))
    chart = [("x", "Pulse", MIDNIGHT), ("x", "lactate", MIDNIGHT)]
    for batch in (chart, chart + make_rounds("lactate", 1)):
        scored = conform_cohort(make_cohort(batch), schema).take([0])
        assert scored.measurements["name"].str.to_lowercase().to_list() == ["pulse"]


def test_dates_stored_as_midnights_on_both_sides_are_compared_as_dates():
    visits = pl.DataFrame({"visit": ["a"], "seen": [MIDNIGHT]})
    times = [MIDNIGHT, MIDNIGHT + timedelta(days=1)]
    codes = pl.DataFrame({"visit": "a", "time": times, "code": ["same day", "next day"]})
    assert Cohort(visits, id="visit", time="seen", codes=codes).codes["code"].to_list() == [
        "same day"
    ]
