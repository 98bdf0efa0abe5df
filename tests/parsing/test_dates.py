from datetime import date, datetime, time

import polars as pl
import pytest

from chartfuse.parsing.conventions import Conventions, InvalidCellError
from chartfuse.parsing.times import InvalidTimesError, read_times


def parse_times(cells, **conventions):
    return read_times(pl.Series(cells), Conventions(**conventions)).values.to_list()


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("45322", datetime.combine(date(2024, 1, 31), time.max)),
        (45322, datetime.combine(date(2024, 1, 31), time.max)),
        (45322.75, datetime(2024, 1, 31, 18)),
        ("45322,333333", datetime(2024, 1, 31, 8)),
        ("2024", datetime.combine(date(2024, 12, 31), time.max)),
        ("20240131", datetime.combine(date(2024, 1, 31), time.max)),
    ],
)
def test_a_serial_date_is_read_and_a_year_stays_a_year(cell, expected):
    assert parse_times([cell]) == [expected]


def test_serial_dates_are_read_among_formatted_dates():
    assert parse_times(["2024-01-31 12:00:00", "45322.5"]) == [datetime(2024, 1, 31, 12)] * 2


def test_a_serial_date_that_could_be_from_sas_needs_an_origin():
    with pytest.raises(InvalidCellError, match="date_origin"):
        parse_times(["23406.5"])
    assert parse_times(["23406.5"], date_origin=date(1960, 1, 1)) == [datetime(2024, 1, 31, 12)]
    assert parse_times(["23406.5", "45322"])[0] == datetime(1964, 1, 30, 12)


@pytest.mark.parametrize("cell", ["99999", "0", "202401"])
def test_other_numbers_are_no_dates(cell):
    with pytest.raises(InvalidTimesError):
        parse_times([cell])
