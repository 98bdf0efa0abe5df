"""A model reads new charts by the rules of its training data."""

import logging

import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.cohort.sql.conditions import split_conjuncts
from chartfuse.methods.saving import read_model, write_model
from chartfuse.readers import read_for_scoring
from chartfuse.study.commands.evaluate import evaluate
from tests.synthetic_charts import (
    RULES,
    make_tables,
    make_training_data,
    predict_risks,
    train_model,
)

TRAINING, NEW = make_tables(60, seed=1), make_tables(24, seed=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    results = {"frame": TRAINING["measurements"], "where": "status = 'final' AND visit <> 'V1-007'"}
    data = make_training_data(TRAINING, measurements=results, where="age >= 60 AND site = 'north'")
    return train_model(tmp_path_factory.mktemp("schema") / "model", data)


@pytest.fixture(scope="module")
def expected(model):
    return predict_risks(model, make_training_data(NEW))


def set_cells(table, column, cells):
    """Return `table` with `cells`, by row index, in `column`."""
    return table.with_columns(table[column].clone().scatter(list(cells), list(cells.values())))


@pytest.mark.parametrize(
    "keys",
    [{}, {"time": {"column": "admitted", "offset": "48h"}}, {"time": "admitted", "lookback": "1y"}],
)
def test_saved_time_and_lookback_override_those_of_the_study(model, expected, keys):
    assert predict_risks(model, NEW | keys) == expected
    cohort = cf.Cohort(id="visit", **NEW, **keys).take([5, 2])
    risks = cf.load(model).predict_proba(cohort)["died"][:, 1]
    assert risks == pytest.approx([expected["V2-005"], expected["V2-002"]])


def test_evaluate_and_explain_apply_the_schema(model, expected, tmp_path):
    study = {"data": {"id": "visit", **NEW}}
    table = evaluate(model, study, tmp_path).predictions.filter(**{"class": "1"})
    assert dict(table.select("id", "probability").rows()) == pytest.approx(expected)
    (risk,) = cf.explain(model, study, "V2-003").risks
    assert risk.probabilities[1] == pytest.approx(expected["V2-003"])


def test_an_explicit_override_changes_the_prediction_time(model, expected):
    later = predict_risks(model, NEW, **{"data.time.offset": "48h"})
    shifted = pl.col("admitted").str.replace("08:00", "23:59").str.to_datetime() + pl.duration(
        hours=8, minutes=1
    )
    encounters = NEW["encounters"].with_columns(shifted)
    assert later == predict_risks(model, NEW | {"encounters": encounters}) != expected


def test_a_renamed_time_column_needs_the_model_s_offset(model, expected):
    tables = NEW | {"encounters": NEW["encounters"].rename({"admitted": "arrival"})}
    assert (
        predict_risks(model, tables | {"time": {"column": "arrival", "offset": "1d"}}) == expected
    )
    assert predict_risks(model, tables, **{"data.time.column": "arrival"}) == expected
    for keys, suggested_key in (
        ({}, "data.time.column"),
        ({"time": "arrival"}, "data.time.offset"),
    ):
        with pytest.raises(cf.InputError, match=f"--set {suggested_key}"):
            predict_risks(model, tables | keys)


def test_the_condition_of_an_event_table_is_applied(model, expected):
    preliminary = NEW["measurements"].with_columns(status=pl.lit("preliminary"), value=pl.lit("4"))
    tables = NEW | {"measurements": pl.concat([NEW["measurements"], preliminary])}
    assert predict_risks(model, tables) == expected
    tables["measurements"] = {"frame": tables["measurements"]}
    assert predict_risks(model, tables, **{"data.measurements.where": "value > 0"}) != expected


def test_undated_rows_follow_the_model_s_rule(model, tmp_path):
    undated = NEW | {"measurements": NEW["measurements"].drop("time")}
    without_measurements = {name: table for name, table in NEW.items() if name != "measurements"}
    assert predict_risks(model, undated) == predict_risks(model, without_measurements)
    measurements = {"frame": TRAINING["measurements"].drop("time"), "known": True}
    undated_model = train_model(
        tmp_path / "model", make_training_data(TRAINING, measurements=measurements)
    )
    assert predict_risks(undated_model, undated) != predict_risks(
        undated_model, without_measurements
    )


def test_only_conditions_on_inputs_apply_however_many_charts_fail(model, expected, caplog):
    encounters = set_cells(NEW["encounters"], "age", dict.fromkeys(range(1, 24), "59"))
    tables = NEW | {"encounters": encounters.with_columns(site=pl.lit("south"))}
    assert predict_risks(model, tables) == dict.fromkeys(expected) | {"V2-000": expected["V2-000"]}
    assert "'V2-023' are left out" in caplog.text and "required age >= 60" in caplog.text
    with pytest.raises(cf.InputError, match="age >= 60"):
        predict_risks(model, tables | {"encounters": encounters[1:]})


@pytest.mark.parametrize(
    ("where", "column", "eligible", "ineligible"),
    [
        ("sex = 'Female'", "sex", " FEMALE", "male"),
        ("sex <> 'Male' AND year < 2025", "sex", "female", "MALE"),
        ("age BETWEEN 18 AND 90 AND year < 2025", "age", "85 y", None),
        ("sex ~ '^F'", "sex", "female", "male"),
        ("is_adult", "age", "18", "17"),
        ("smoker = 'Y'", "smoker", "true", "no"),
        ("troponin >= 0.04", "troponin", "0.04", "<0.04"),
        ("(age < 30 OR sex = 'Male') AND year < 2025", "sex", "male", "female"),
    ],
)
def test_a_condition_tests_the_value_that_the_model_reads(where, column, eligible, ineligible):
    index = pl.int_range(40)
    training = pl.select(
        age=15 + 2 * index,
        sex=(index % 2).replace_strict([0, 1], ["Female", "Male"]),
        smoker=(index % 3 == 0).replace_strict([True, False], ["Y", "N"]),
        troponin=index / 100,
        year=2024,
    )
    features, derive = ["age", "sex", "smoker", "troponin"], {"is_adult": "age >= 18"}
    schema = InputSchema.fit(cf.Cohort(training, features=features, derive=derive, where=where))
    new = training[[30, 30]].drop("year").with_columns(pl.Series(column, [eligible, ineligible]))
    assert read_for_scoring(new, schema).is_invalid.tolist() == [False, True]


@pytest.mark.parametrize(
    ("sql", "conjuncts"),
    [
        ("a BETWEEN 1 AND 2 and b = 'x AND y'", ["a BETWEEN 1 AND 2", "b = 'x AND y'"]),
        ("((a AND b) AND (c OR d)) -- not A17", ["a", "b", "c OR d"]),
        ("a AND b OR c", ["a AND b OR c"]),
        ("CASE WHEN a AND b THEN c END AND d", ["CASE WHEN a AND b THEN c END", "d"]),
    ],
)
def test_a_condition_is_split_at_its_top_level(sql, conjuncts):
    assert split_conjuncts(sql) == conjuncts


def test_a_chart_without_a_prediction_time_keeps_its_row(model, expected, caplog):
    tables = NEW | {"encounters": set_cells(NEW["encounters"], "admitted", {1: None})}
    assert predict_risks(model, tables) == expected | {"V2-001": None}
    assert "'V2-001' is left out: no prediction time" in caplog.text
    risks = cf.load(model).predict_proba(cf.Cohort(**make_training_data(tables)))["died"][:, 1]
    assert np.flatnonzero(np.isnan(risks)).tolist() == [1]
    assert risks[2:] == pytest.approx(list(expected.values())[2:])


def test_many_charts_without_a_prediction_time_do_not_stop_training(caplog):
    encounters = set_cells(TRAINING["encounters"], "admitted", dict.fromkeys(range(20)))
    cohort = cf.Cohort(**make_training_data(TRAINING | {"encounters": encounters}))
    with caplog.at_level(logging.ERROR):
        fitted = cf.method("structured").fit(cohort, cf.Task(labels=["died"]))
    assert fitted.extras["training"]["profile"]["encounters"] == 40


@pytest.mark.parametrize("time_format", ["%m/%d/%Y %H:%M", "%d/%m/%y %H:%M"])
def test_the_order_of_day_and_month_is_that_of_training(tmp_path, time_format):
    model = train_model(tmp_path / "model", make_training_data(make_tables(60, 1, time_format)))
    expected, tables = predict_risks(model, NEW), make_tables(24, 2, time_format)
    index = NEW["encounters"]["admitted"].str.contains(r"^2024-0[1-4]-0[5-9]").arg_true()[0]
    visit = NEW["encounters"]["visit"][index]
    alone = {name: table.filter(visit=visit) for name, table in tables.items()}
    assert predict_risks(model, alone) == pytest.approx({visit: expected[visit]})
    assert predict_risks(model, tables) == pytest.approx(expected)


def test_other_charts_never_resolve_an_ambiguous_date(model, expected, caplog):
    dates = {0: "01/02/2024 08:00", 1: "13/02/2024 08:00"}
    tables = NEW | {"encounters": set_cells(NEW["encounters"], "admitted", dates)}
    risks = predict_risks(model, tables)
    assert [visit for visit in risks if risks[visit] is None] == ["V2-000"]
    assert "day_first" in caplog.text
    assert None not in predict_risks(model, tables | {"day_first": True}).values()


def test_the_decimal_mark_is_that_of_training(model, expected, tmp_path):
    def use_commas(tables, suffix=""):
        values = pl.col("value").str.replace(".", ",", literal=True) + suffix
        return tables | {"measurements": tables["measurements"].with_columns(values)}

    trained_on_commas = train_model(tmp_path / "model", make_training_data(use_commas(TRAINING)))
    assert predict_risks(trained_on_commas, use_commas(NEW, "00")) == pytest.approx(
        predict_risks(trained_on_commas, NEW)
    )
    results = set_cells(use_commas(NEW)["measurements"], "value", {1: "1,250", 7: "1,250"})
    # Row 7 is later than its chart's prediction time.
    assert predict_risks(model, NEW | {"measurements": results}) == expected | {"V2-000": None}


def test_a_saved_model_holds_no_identifier_from_derive_or_where(model, tmp_path):
    encounters = TRAINING["encounters"].with_columns(mrn="M" + pl.col("visit").str.tail(3))
    derive = {
        "is_withdrawn": "visit IN ('V1-001')",
        "corrected_age": "CASE WHEN mrn = 'M002' THEN 70 ELSE age END",
        "is_old": "age >= 75 -- as for V1-004",
    }
    features = ["corrected_age", "is_old", "sex"]
    where = "NOT is_withdrawn AND visit <> 'V1-003' AND mrn NOT IN ('M005')"
    data = make_training_data(TRAINING, derive=derive, features=features, where=where)
    directory = train_model(tmp_path / "model", data | {"encounters": encounters})
    text = (directory / "model.json").read_text() + (model / "model.json").read_text()
    assert "V1-0" not in text and "M00" not in text
    assert cf.load(directory).layout["derive"] == {"is_old": "age >= 75"}
    with pytest.raises(cf.InputError, match="no column 'corrected_age'"):
        predict_risks(directory, NEW)
    assert None not in predict_risks(directory, NEW | {"derive": {"corrected_age": "age"}}).values()


def test_a_version_1_model_applies_its_layout(model, expected, tmp_path):
    saved = read_model(model)
    del saved["input_schema"]
    write_model(tmp_path / "old", saved)
    assert saved["layout"]["time"] == RULES["time"]
    assert predict_risks(tmp_path / "old", NEW) == pytest.approx(expected)


def test_the_filters_of_several_tables_exclude_only_what_none_of_them_kept():
    notes, kind = TRAINING["notes"], pl.col("kind")
    tables = [
        {"frame": notes, "kinds": ["triage"]},
        notes.filter(kind == "nursing"),
    ]
    rule = InputSchema.fit(cf.Cohort(**make_training_data(TRAINING, notes=tables))).rules["notes"]
    assert (rule.kinds, rule.exclude_kinds) == ((), ("discharge summary",))
