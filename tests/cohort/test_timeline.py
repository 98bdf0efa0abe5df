"""Which events are known at the prediction time."""

from datetime import datetime, timedelta

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chartfuse import Cohort, InputError


def list_visible_notes(prediction_time, *times, table=None, **keys):
    """Return the indices of the notes at `times` that are read at `prediction_time`."""
    notes = pl.DataFrame(
        {"id": "a", "time": times, "text": [str(index) for index in range(len(times))]}
    )
    visits = pl.DataFrame({"id": ["a"], "seen": [prediction_time]})
    cohort = Cohort(
        visits, id="id", notes={"frame": notes, **(table or {})}, **{"time": "seen", **keys}
    )
    return sorted(map(int, cohort.notes["text"]))


def test_a_date_only_value_is_the_end_of_its_day():
    assert list_visible_notes(
        "2024-01-10 18:00", "2024-01-09", "2024-01-10", "2024-01-10 6:00 PM", "2024-01"
    ) == [0, 2]
    assert list_visible_notes(
        "2024-01-10", "2024-01-10", "2024-01-10 23:00", "2024-01-11 00:00"
    ) == [0, 1]


def test_dates_that_a_frame_holds_as_midnights_are_dates_too():
    days = [datetime(2024, 1, 9), datetime(2024, 1, 10)]
    assert list_visible_notes("2024-01-10 18:00", *days) == [0]
    assert list_visible_notes("2024-01-10 18:00", *days, datetime(2024, 1, 11, 5)) == [0]
    assert list_visible_notes("2024-01-10 18:00", *days, datetime(2024, 1, 10, 5)) == [0, 2]


def test_undated_rows_are_left_out_unless_known():
    assert list_visible_notes("2024-01-10", None, "2024-01-01", "2025-01-01") == [1]
    assert list_visible_notes(
        "2024-01-10", None, "2024-01-01", "2025-01-01", table={"known": True}
    ) == [0, 1]
    assert list_visible_notes("2024-01-10", None, "2025-01-01", time=None) == [0, 1]


def test_zoned_times_are_converted_and_never_compared_with_naive_times():
    assert list_visible_notes(
        "2024-01-10T12:00:00Z", "2024-01-10T13:00+01:00", "2024-01-10T07:31-0430"
    ) == [0]
    for prediction_time, time in [
        ("2024-01-10 12:00", "2024-01-10 11:00Z"),
        ("2024-01-10 12:00Z", "2024-01-10 11:00"),
    ]:
        with pytest.raises(InputError, match="time_zone"):
            list_visible_notes(prediction_time, time)
    assert list_visible_notes(
        "2024-01-10 12:00", "2024-01-10 11:00Z", "2024-01-10 11:01Z", time_zone="Europe/Paris"
    ) == [0]


def test_beside_zoned_times_a_date_ends_when_it_has_ended_everywhere():
    assert list_visible_notes("2024-01-10T20:00:00-08:00", "2024-01-09", "2024-01-10") == [0]


@settings(max_examples=40)
@given(
    visits=st.lists(st.tuples(st.sampled_from("pqr"), st.integers(0, 20)), min_size=1, max_size=6),
    events=st.lists(
        st.tuples(st.sampled_from("pqrs"), st.none() | st.integers(0, 25)), max_size=25
    ),
    lookback_hours=st.integers(0, 25),
    offset=st.integers(-3, 3),
)
def test_linking_agrees_with_a_plain_loop_and_accounts_for_every_row(
    visits, events, lookback_hours, offset
):
    def make_frame(rows):
        times = [
            hour if hour is None else datetime(2024, 1, 1, 0, 30) + timedelta(hours=hour)
            for _, hour in rows
        ]
        columns = {"patient": [owner for owner, _ in rows], "time": times, "code": range(len(rows))}
        return pl.DataFrame(columns, {"patient": pl.String, "time": pl.Datetime, "code": pl.Int64})

    events = [(visits[0][0], 0), *events]
    time = {"column": "time", "offset": f"{offset}h"}
    cohort = Cohort(
        make_frame(visits),
        patient="patient",
        time=time,
        lookback=f"{lookback_hours}h",
        codes=make_frame(events),
    )
    expected = sorted(
        (row, hour, code)
        for row, (patient, visit_hour) in enumerate(visits)
        for code, (owner, hour) in enumerate(events)
        if owner == patient
        and hour is not None
        and 0 <= visit_hour + offset - hour <= lookback_hours
    )
    assert cohort.codes.select("row", "code").rows() == [
        (row, str(code)) for row, _, code in expected
    ]
    left_out = sum(step.count for step in cohort.flow if step.kind == "left out")
    assert left_out + cohort.codes["code"].n_unique() == len(events)
