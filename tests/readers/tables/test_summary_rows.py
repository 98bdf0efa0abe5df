"""Totals and units in an encounters table are skipped and counted."""

import polars as pl
import pytest

from chartfuse import Cohort, InputError

COLUMNS = ["visit", "seen", "age", "weight", "procedure"]
ROWS = [(f"V{n}", f"2024-01-1{n}", f"6{n}", f"7{n}", "Total" if n else "Partial") for n in range(5)]


def read_rows(rows, **keys):
    return Cohort(pl.DataFrame(rows, COLUMNS, orient="row"), features=["age", "weight"], **keys)


@pytest.mark.parametrize("keys", [{}, {"id": "visit", "time": "seen"}])
@pytest.mark.parametrize(
    ("index", "row"),
    [
        (5, ("Total", None, "310", "360", None)),
        (2, ("Grand total (n=5)", None, "62", None, None)),
        (5, (None, None, "310", "360", None)),
        (0, (None, None, "years", "kg", None)),
        (0, ("id", "yyyy-mm-dd", "[years]", "kg/m2", "text")),
    ],
)
def test_a_row_of_totals_or_units_is_skipped_and_counted(index, row, keys):
    cohort = read_rows([*ROWS[:index], row, *ROWS[index:]], **keys)
    assert cohort.variables.equals(read_rows(ROWS, **keys).variables)
    assert [str(step) for step in cohort.flow] == [
        "encounters: 6 rows read",
        "encounters: 1 left out: a row of totals or units",
    ]


def test_an_encounter_is_never_dropped_as_a_summary_row():
    with pytest.raises(InputError, match="identifier is empty"):
        read_rows([*ROWS, (None, "2024-01-19", "69", "79", "Total")], id="visit")
    assert len(read_rows([*ROWS, ("V9", None, "old", "heavy", None)], id="visit")) == 6
    procedures = pl.DataFrame(ROWS, COLUMNS, orient="row").select("procedure", "age")
    assert len(Cohort(procedures)) == 5
