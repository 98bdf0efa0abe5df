from datetime import datetime

import polars as pl
import pytest

from chartfuse.parsing.conventions import Conventions
from chartfuse.parsing.times import read_times


@pytest.mark.parametrize(
    "cell",
    [
        "20240213140000",
        "202402131400",
        "20240213T140000Z",
        "Tue, 13 Feb 2024 14:00:00 GMT",
        "February 13th, 2024 2:00 p.m.",
        "13 févr. 2024 14h00",
        "13/02/2024 2 PM",
        "13-FEB-24 02.00.00.000000 PM",
        "13. 2. 2024 14.00",
        "2024-02-13 1400",
    ],
)
def test_each_spelling_gives_the_same_time(cell):
    assert read_times(pl.Series([cell]), Conventions()).values[0] == datetime(2024, 2, 13, 14)


@pytest.mark.parametrize("cell", ["13 Feb 2024", "13 février 2024", "13FEB 2024", "Feb 13 2024"])
def test_a_year_is_not_a_clock(cell):
    assert read_times(pl.Series([cell]), Conventions()).earliest[0] == datetime(2024, 2, 13)
