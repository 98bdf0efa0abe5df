import numpy as np
import polars as pl
import pytest

from chartfuse import Cohort
from chartfuse.agents.charts import format_results
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.features.extractors.structured import StructuredBlock
from chartfuse.features.facts import compute_facts
from chartfuse.run_context import RunContext
from tests.methods.planted import make_signal_table, write_cohort


def transform_cohort(train, new):
    """Return the columns of `new`, by name, under a block fitted to `train`."""
    block, patients = StructuredBlock(), train.encounters["patient"].to_numpy()
    state = block.fit(block.prepare(train, RunContext()), patients)
    matrix = block.transform(block.prepare(new, RunContext(), state), state).toarray()
    names = zip(state.columns.sources, state.columns.details, strict=True)
    return {" ".join(name).strip(): column for name, column in zip(names, matrix.T, strict=True)}


def test_each_test_gets_its_statistics_in_order_of_time_and_by_unit():
    labs = pl.DataFrame(
        {
            "visit": ["a"] * 4,
            "time": ["2020-01-03", "2020-01-01", "2020-01-02", "2020-01-02"],
            "name": ["creatinine"] * 4,
            "value": [3.0, 0.0, 6.0, 90.0],
            "unit": ["mg/dL"] * 3 + ["umol/L"],
            "high": [4.0] * 3 + [110.0],
        }
    )
    facts = compute_facts(
        Cohort(pl.DataFrame({"visit": ["a", "b"]}), id="visit", measurements=labs)
    )
    entries = facts.values.tocoo()
    by_name = dict(zip(facts.columns["detail"].gather(entries.col), entries.data, strict=True))
    assert set(entries.row) == {0}
    statistics = {"last": 3, "least": 0, "greatest": 6, "mean": 3, "trend": 3}
    assert {name: by_name[f"{name} in mg/dl"] for name in statistics} == statistics
    assert (by_name["last in umol/l"], by_name["count"], by_name["above range"]) == (
        90,
        np.log(5),
        1,
    )
    assert "trend in umol/l" not in by_name


def test_a_missing_number_is_the_training_median_and_is_flagged():
    train = Cohort(
        pl.DataFrame({"id": range(14), "age": [*range(1, 10), *[None] * 5]}), features="age"
    )
    new = Cohort(pl.DataFrame({"id": range(4), "age": [None, 5.0, 9.0, 1e30]}), features="age")
    by_name = transform_cohort(train, new)
    assert by_name["age"][0] == by_name["age"][1] == 0 < by_name["age"][2] < by_name["age"][3] <= 8
    assert by_name["age (missing)"].tolist() == [1, 0, 0, 0]


def test_categories_of_few_patients_are_pooled_with_unseen_ones():
    wards = ["east"] * 5 + ["often one patient"] * 9 + list("abcd")
    table = pl.DataFrame({"ward": wards, "patient": [*range(5), *[5] * 9, *range(6, 10)]})
    new = Cohort(pl.DataFrame({"ward": ["east", "a", "new"]}), features="ward")
    by_name = transform_cohort(Cohort(table, patient="patient", features="ward"), new)
    assert {name: column.tolist() for name, column in by_name.items()} == {
        "ward east": [1, 0, 0],
        "ward (rare)": [0, 1, 1],
    }


def test_the_batch_size_changes_no_fact(tmp_path, monkeypatch):
    cohort = write_cohort(make_signal_table(30), tmp_path)
    expected = compute_facts(cohort)
    monkeypatch.setattr("chartfuse.features.facts._ENTRIES_PER_BATCH", 28)
    batched = compute_facts(cohort)
    assert batched.columns.equals(expected.columns)
    np.testing.assert_array_equal(batched.values.toarray(), expected.values.toarray())


def make_results_cohort(values, days):
    labs = pl.DataFrame({"id": "a", "name": "test", "value": values})
    if days:
        labs = labs.with_columns(time=pl.Series([f"2020-01-0{day} 10:00" for day in days]))
    return Cohort(pl.DataFrame({"id": ["a"]}), id="id", measurements=labs)


def get_facts(cohort):
    facts = compute_facts(cohort)
    return dict(zip(facts.columns["detail"], facts.values.toarray()[0], strict=True))


@pytest.mark.parametrize(("days", "last", "trend"), [([1, 1, 2, 2], 7, 5), (None, 4, None)])
def test_results_without_an_order_give_the_same_facts_and_text_in_any_order(days, last, trend):
    first, second = (make_results_cohort(values, days) for values in ([1, 3, 5, 9], [3, 1, 9, 5]))
    facts = get_facts(first)
    assert (facts["last"], facts.get("trend")) == (last, trend)
    assert facts == get_facts(second)
    assert format_results(first) == format_results(second)


def test_a_result_of_two_numbers_gives_statistics_of_each():
    facts = get_facts(make_results_cohort(["120/80", "100/50"], [1, 2]))
    assert (facts["last"], facts["last (second number)"]) == (100, 50)
    assert (facts["trend"], facts["trend (second number)"]) == (-20, -30)


def test_a_state_lists_the_tests_and_units_that_have_columns():
    labs = pl.DataFrame({"id": [*"abcde"] * 2, "name": ["sodium"] * 5 + ["troponin"] * 5})
    labs = labs.with_columns(value=140.0, unit=pl.Series(["mmol/L"] * 5 + [None] * 5))
    cohort = Cohort(labs.select("id").head(5), id="id", measurements=labs)
    state = StructuredBlock().fit(compute_facts(cohort), np.arange(5))
    tests = InputSchema.fit(cohort).values.measurements.tests
    assert state.list_test_units(tests, ()) == {"sodium": ["mmol/l"], "troponin": [""]}
