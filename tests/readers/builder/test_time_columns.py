from datetime import date, datetime, time

import polars as pl
import pytest

from chartfuse import Cohort
from chartfuse.runtime.errors import InputError

ENCOUNTERS = pl.DataFrame({"id": ["a"], "admitted": ["2024-03-20 12:00"]})


def read_known_values(time_setting, **columns):
    row_count = len(next(iter(columns.values())))
    results = pl.DataFrame({"id": "a", "name": "Na", "value": range(row_count), **columns})
    measurements = {"frame": results, "time": time_setting}
    cohort = Cohort(ENCOUNTERS, id="id", time="admitted", measurements=measurements)
    return sorted(cohort.measurements["value"])


@pytest.mark.parametrize(
    "day", ["2024-03-20", "20/03/2024", date(2024, 3, 20), datetime(2024, 3, 20)]
)
@pytest.mark.parametrize(
    "clocks",
    [
        ["09:30", "14:05"],
        ["9:30 AM", "2:05 pm"],
        ["093000", "140500"],
        ["9h30", "14.05"],
        [930, 1405],
        [time(9, 30), time(14, 5)],
        [datetime(1899, 12, 31, 9, 30), datetime(1899, 12, 31, 14, 5)],
    ],
)
def test_an_event_date_is_joined_with_its_clock(day, clocks):
    setting = {"column": "day", "clock": "clock"}
    assert read_known_values(setting, day=[day] * 3, clock=[*clocks, None]) == [0]


def test_the_latest_time_counts_and_the_first_is_required():
    early, late = "2024-03-20 08:00", "2024-03-21 08:00"
    known_values = read_known_values(
        ["released", "amended"],
        released=[early, early, early, late, None, "2024-03-20 00:00"],
        amended=[None, early, late, early, early, early],
    )
    assert known_values == [0, 1]


def test_the_prediction_date_is_joined_with_its_clock():
    encounters = pl.DataFrame({"day": ["2024-03-20"] * 2, "clock": ["14:05", None]})
    cohort = Cohort(encounters, time={"column": "day", "clock": "clock", "offset": "1h"})
    expected = [datetime(2024, 3, 20, 15, 5), datetime(2024, 3, 20, 1)]
    assert cohort.encounters["time"].to_list() == expected


def test_an_unreadable_clock_names_both_columns():
    with pytest.raises(InputError, match=r"'day \+ clock'"):
        read_known_values({"column": "day", "clock": "clock"}, day=["2024-03-20"], clock=["noon"])
