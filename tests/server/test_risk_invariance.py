"""One chart gets one risk, whatever the row order, the batch, the spelling or the interface."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import chartfuse as cf
from tests.server.charts import get_risk
from tests.synthetic_charts import (
    make_request,
    make_tables,
    make_training_data,
    predict_risks,
    train_model,
)

SEEDS = range(3)
NAME_COLUMNS = ("sex", "name", "unit", "kind", "code")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    data = make_training_data(make_tables(80, seed=100), where="age >= 60")
    return train_model(tmp_path_factory.mktemp("one_risk") / "model", data, "auto", effort="low")


@pytest.fixture(scope="module")
def service(model, start_server):
    return start_server(model)


def make_batch(seed):
    """Return six charts, with rows at midnight and without a time, and no rule of the model's."""
    tables = make_tables(6, seed)
    time, index = pl.col("time"), pl.int_range(pl.len())
    edited = (
        pl.when(index % 7 == 3)
        .then(time.str.head(10) + " 00:00")
        .when(index % 7 != 5)
        .then(time)
        .alias("time")
    )
    return tables | {"measurements": tables["measurements"].with_columns(edited)}


def shuffle_rows(table, rng):
    return table[rng.permutation(len(table))]


def change_spelling(table, rng):
    changes = [str.upper, str.title, " {} ".format, lambda cell: cell.replace(" ", "  ") + "\xa0"]
    columns = [
        pl.Series(name, [changes[rng.integers(len(changes))](cell) for cell in table[name]])
        for name in NAME_COLUMNS
        if name in table.columns
    ]
    return table.with_columns(columns)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("transform", [shuffle_rows, change_spelling])
def test_no_risk_changes_with_row_order_letter_case_or_spacing(model, transform, seed):
    tables, rng = make_batch(seed), np.random.default_rng(seed)
    expected = predict_risks(model, tables)
    assert len(set(expected.values()) - {None}) == 6
    transformed = {name: transform(table, rng) for name, table in tables.items()}
    assert predict_risks(model, transformed) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_risk_changes_with_the_other_charts_however_many_are_invalid(model, seed):
    tables, rng = make_batch(seed), np.random.default_rng(seed)
    expected, index = predict_risks(model, tables), int(rng.integers(6))
    visit = tables["encounters"]["visit"][index]
    alone = tables | {"encounters": tables["encounters"][index]}
    assert predict_risks(model, alone) == pytest.approx({visit: expected[visit]}, abs=1e-9)
    faults = [("admitted", "soon"), ("admitted", None), ("admitted", "01/02/2024 08:00")]
    faults += [("age", "2"), ("age", "1,234")]
    rows = tables["encounters"].to_dicts()
    for row, (column, cell) in zip(rows[:index] + rows[index + 1 :], faults, strict=True):
        row[column] = cell
    risks = predict_risks(model, tables | {"encounters": pl.DataFrame(rows)})
    assert risks == pytest.approx(dict.fromkeys(expected) | {visit: expected[visit]}, abs=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_risk_changes_with_the_interface(model, service, tmp_path, seed):
    tables = make_batch(seed)
    expected = pytest.approx(predict_risks(model, tables), abs=1e-6)
    paths = {name: tmp_path / f"{name}.csv" for name in tables}
    for name, table in tables.items():
        table.write_csv(paths[name])
    assert predict_risks(model, paths) == expected
    frames = {
        name: pd.read_csv(path, parse_dates=["admitted" if name == "encounters" else "time"])
        for name, path in paths.items()
    }
    visits = tables["encounters"]["visit"]
    in_python = cf.load(model).predict_proba(cf.Cohort(id="visit", **frames))["died"][:, 1]
    assert dict(zip(visits, in_python, strict=True)) == expected
    responses = {
        visit: service.post("/predict", json=make_request(tables, visit)) for visit in visits
    }
    assert {visit: get_risk(response) for visit, response in responses.items()} == expected


def test_a_request_s_note_of_an_excluded_kind_is_not_read(service):
    request = make_request(make_tables(1, seed=1), "V1-000")
    triage, nursing, summary = request["notes"]
    summary["text"] = "septic shock"

    def post_notes(*notes):
        return service.post("/predict", json=request | {"notes": [triage, nursing, *notes]})

    assert get_risk(post_notes(summary | {"kind": "Discharge_Summary"})) == pytest.approx(
        get_risk(post_notes())
    )
    assert "of a kind that the study leaves out" in post_notes(summary).text
    assert get_risk(post_notes(summary | {"kind": "triage"})) != pytest.approx(
        get_risk(post_notes())
    )


def test_a_request_outside_the_model_s_rules_is_refused_with_the_reason(service):
    request = make_request(make_tables(1, seed=1), "V1-000")
    for change, reason in (
        ({"variables": {"age": 59, "sex": "male"}}, "age >= 60"),
        ({"time": None}, "'admitted' + 24h"),
    ):
        for route in ("/predict", "/explain"):
            response = service.post(route, json=request | change)
            assert (response.status_code, reason in response.json()["detail"]) == (422, True)
