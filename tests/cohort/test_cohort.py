import polars as pl
import pytest

from chartfuse import Cohort, InputError

VISITS = pl.DataFrame(
    {
        "id": ["a", "b", "c", "d"],
        "age": ["70", ">89", "??", "9"],
        "seen": ["31/01/2024", "01/02/2024", "02/02/2024", "03/02/2024"],
        "smoker": ["Yes", "n", "Y", "NA"],
        "icd": ["0389", "4280", "4280", "5849"],
        "ward": [1, 2, 2, 3],
    }
)
NOTES = pl.DataFrame({"id": ["c", "a", "c"], "text": ["c1", "a1", "c2"]})


def make_cohort(visits=VISITS, **keys):
    return Cohort(
        visits,
        id="id",
        notes=NOTES,
        features=["age", "smoker", "icd", "ward"],
        categories=["ward"],
        **keys,
    )


def test_each_variable_gets_its_kind_and_unread_cells_are_counted():
    assert list(make_cohort().variable_kinds.values()) == [
        "number",
        "yes/no",
        "category",
        "category",
    ]
    assert make_cohort().variables.rows()[:2] == [(70, "yes", "0389", "1"), (89, "no", "4280", "2")]
    assert [
        (step.count, "'age'" in step.reason)
        for step in make_cohort().flow
        if step.table == "variables"
    ] == [(1, True)]


def test_one_row_is_read_as_the_model_s_training_table_was():
    single_row = Cohort(VISITS[1].with_columns(smoker=0), id="id").with_variables(
        make_cohort().variable_kinds
    )
    assert single_row.variables.equals(make_cohort().variables[1])
    with pytest.raises(InputError, match="no column 'weight'"):
        single_row.with_variables({"weight": "number"})


def test_take_renumbers_every_table():
    subset = make_cohort().take([2, 1, 0, 2])
    assert subset.notes.select("row", "text").rows() == [
        (0, "c1"),
        (0, "c2"),
        (2, "a1"),
        (3, "c1"),
        (3, "c2"),
    ]
    assert (
        subset.columns["id"].to_list() == subset.encounters["id"].to_list() == ["c", "b", "a", "c"]
    )
    assert len(make_cohort().take([])) == 0


def test_a_sample_does_not_depend_on_the_order_of_the_file():
    forward, backward = (
        set(make_cohort(visits).sample(2, 5).encounters["id"])
        for visits in (VISITS, VISITS.reverse())
    )
    assert forward == backward and len(forward) == 2


def test_only_empties_the_other_modalities():
    assert make_cohort().only(["notes"]).modalities == ("notes",)
    with pytest.raises(InputError, match="Did you mean 'notes'"):
        make_cohort().only(["note"])


@pytest.mark.parametrize(
    ("where", "expected_ids"),
    [
        ("age >= 18", "ab"),
        ("seen >= '2024-02-02' AND AGE IS NOT NULL", "d"),
        ("seen BETWEEN '2024-01-31' AND DATE '2024-02-01'", "ab"),
        ("icd LIKE '0%' OR ward IN (3, 4)", "ad"),
    ],
)
def test_where_compares_numbers_and_dates_as_such(where, expected_ids):
    assert "".join(make_cohort(where=where).encounters["id"]) == expected_ids


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("agee > 1", "Did you mean 'age'"),
        ("age >", "not a SQL expression"),
        ("age", "true or false"),
        ("age > 200", "every encounter"),
    ],
)
def test_a_mistake_in_where_is_explained(where, cause):
    with pytest.raises(InputError, match=cause):
        make_cohort(where=where)
