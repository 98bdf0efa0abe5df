"""`where` and `derive`: dates, bounds, and one value for a row in any batch."""

import polars as pl
import pytest

from chartfuse import Cohort, InputError
from chartfuse.cohort.sql.expressions import evaluate_expression
from chartfuse.parsing.conventions import Conventions
from chartfuse.parsing.text import cast_to_text

TABLE = pl.DataFrame(
    {
        "age": ["17", "64", "??", None],
        "code": ["007", "250", "I50.9", "4280"],
        "sex": ["F", " f ", "M", None],
        "smoker": ["1", "no", "TRUE", None],
        "start": ["2024-01-31", "2024-02-01 12:00", "45322", None],
        "end": ["2024-02-03", "2024-02-02 00:00", "45332", "2024-03-01"],
        "visit": ["12345678901234567", "12345678901234568", "1", "A"],
    }
)
T, F = "true", "false"


def evaluate_as_text(sql, table):
    return cast_to_text(
        evaluate_expression(sql, table, Conventions(), "visits.csv", "data.where")
    ).to_list()


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("end - start", ["3", "0.5", "10", None]),
        ("(end - start) * 24", ["72", "12", "240", None]),
        ("end - start >= 3", [T, F, T, None]),
        ("end - start > INTERVAL '1 day'", [T, F, T, None]),
        ("end > start + INTERVAL '1 day'", [T, F, T, None]),
        ("end > start + 1", [T, F, T, None]),
        ("DATE(end) - DATE(start)", ["3", "1", "10", None]),
        ("'2024-03-01' - end", ["27", "28", "20", "0"]),
        ("EXTRACT(month FROM start)", ["1", "2", "1", None]),
        ("age / 10", ["1.7", "6.4", None, None]),
        ("age // 10", ["1", "6", None, None]),
        ("age >= 18", [F, T, None, None]),
        ("age >= '9'", [T, T, None, None]),
        ("'1000' < code", [F, F, T, T]),
        ("age IS NULL", [F, F, T, T]),
        ("COALESCE(age, code)", ["17", "64", "I50.9", "4280"]),
        ("code LIKE '2%' OR code LIKE 'i%'", [F, T, T, F]),
        ("code IN ('007', '4280')", [T, F, F, T]),
        ("LEFT(code, 1)", ["0", "2", "I", "4"]),
        ("sex = 'F'", [T, T, F, None]),
        ("CASE sex WHEN 'M' THEN 1 ELSE 0 END", ["0", "0", "1", "0"]),
        ("smoker = 1", [T, F, T, None]),
        ("NOT smoker", [F, T, F, None]),
        ("visit = 12345678901234567", [T, F, F, F]),
    ],
)
def test_a_row_has_the_same_value_alone_and_in_a_batch(sql, expected):
    assert evaluate_as_text(sql, TABLE) == expected
    assert [evaluate_as_text(sql, row)[0] for row in TABLE.iter_slices(1)] == expected
    assert evaluate_as_text(sql, TABLE.clear()) == []


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("x >= 0.04", [F, T, T, None]),
        ("x > 0.04", [F, F, T, F]),
        ("x <= 0.04", [T, T, F, T]),
        ("x < 0.04", [T, F, F, None]),
        ("x = 0.04", [F, T, F, None]),
        ("x <> 0.04", [T, F, T, None]),
        ("0.04 <= x", [F, T, T, None]),
        ("x IN (0.04)", [F, T, F, None]),
        ("x BETWEEN 0 AND 0.04", [T, T, F, T]),
        ("x > 0.01", [None, T, T, None]),
        ("x * 1000 >= 40", [F, T, T, None]),
        ("x * 1000", ["<40", "40", ">40", "<=40"]),
        ("CASE WHEN x >= 0.04 THEN 1 ELSE 0 END", ["0", "1", "1", "0"]),
    ],
)
def test_a_bound_is_not_its_limit(sql, expected):
    results = pl.DataFrame({"x": ["<0.04", "0.04", "greater than 0.04", "≤0.04"]})
    assert evaluate_as_text(sql, results) == expected


def test_a_range_of_years_is_compared_with_a_quoted_year_as_text():
    years = pl.DataFrame({"years": ["2014 - 2016", "2017 - 2019"]})
    assert evaluate_as_text("years >= '2017'", years) == [F, T]


def test_a_derived_difference_of_dates_is_a_numeric_variable():
    derive = {"days": "end - start"}
    cohort = Cohort(TABLE, derive=derive, features=["days"], where="days >= 3")
    assert cohort.variables["days"].to_list() == [3, 10]


def test_where_on_an_event_table_respects_bounds():
    results = pl.DataFrame({"id": 1, "name": "troponin", "value": ["<0.04", "0.04", "hemolyzed"]})
    measurements = {"frame": results, "where": "value >= 0.04"}
    cohort = Cohort(pl.DataFrame({"id": [1]}), id="id", measurements=measurements)
    assert cohort.measurements["value"].to_list() == [0.04]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("age > AVG(age)", "depend on the other rows"),
        ("MAX(age) OVER (PARTITION BY sex)", "depend on the other rows"),
    ],
)
def test_an_expression_without_a_clear_value_is_rejected(sql, cause):
    with pytest.raises(InputError, match=f"data.where.*{cause}"):
        evaluate_as_text(sql, TABLE)


def test_a_typed_number_ignores_the_decimal_mark():
    numbers = pl.DataFrame({"x": [1.234, float("nan"), None]})
    values = evaluate_expression("x < 2", numbers, Conventions(decimal=","), "visits", "data.where")
    assert values.to_list() == [True, None, None]
