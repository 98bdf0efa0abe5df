import json
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest

from chartfuse import Cohort
from chartfuse.cohort.schema.value_schema import ValueSchema
from chartfuse.cohort.schema.value_schema_v1 import recover_value_schema

PATIENT_COUNT = 200
VARIABLES = {"age": "85", "sex": "male", "temp": "37", "weight": "80", "pain": "3", "girth": "90"}
TESTS = {  # unit, median and standard deviation of the logarithm
    "Lactate": ("mmol/L", 1.7, 0.4),
    "Creatinine": ("mg/dL", 1.0, 0.5),
    "Troponin I": (None, 0.02, 0.3),
    "Marker": (None, 4.0, 0.8),
    "Osmolality": (None, 290, 0.03),
}


def make_tables():
    random, ids = np.random.default_rng(0), np.arange(PATIENT_COUNT)
    encounters = pl.DataFrame(
        {
            "id": ids,
            "age": random.integers(40, 90, PATIENT_COUNT),
            "sex": random.choice(["male", "female"], PATIENT_COUNT),
            "temp": random.normal(37.2, 0.5, PATIENT_COUNT).round(1),
            "weight": random.normal(78, 12, PATIENT_COUNT).round(),
            "pain": random.integers(0, 11, PATIENT_COUNT),
            "girth": random.normal(90, 8, PATIENT_COUNT).round(),
        }
    ).cast(pl.String)
    measurements = [
        (index, name, f"{median * random.lognormal(0, deviation):.4f}", unit)
        for name, (unit, median, deviation) in TESTS.items()
        for index in ids
    ]
    measurements += [(index, "Nitrite", "Negative", None) for index in ids]
    codes = [(index, *code) for index in ids for code in (("I50.9", "icd10"), ("38.93", "icd9"))]
    return encounters, measurements, codes


def make_cohort(encounters, measurements=(), codes=()):
    tables = {
        name: pl.DataFrame(rows, dict.fromkeys(columns, pl.String), orient="row")
        for name, rows, columns in (
            ("measurements", measurements, ("id", "name", "value", "unit")),
            ("codes", codes, ("id", "code", "kind")),
        )
        if rows
    }
    return Cohort(encounters, id="id", features=list(VARIABLES), **tables)


@cache
def get_schema():
    saved = json.dumps(ValueSchema.fit(make_cohort(*make_tables())).to_json(), allow_nan=False)
    return ValueSchema.model_validate(json.loads(saved))


def apply_to_chart(variables=None, measurements=(), codes=(), schema=None, is_scoring=False):
    """Apply the schema to one chart, among enough others that a fault does not raise."""
    schema = schema or get_schema()
    rows = [VARIABLES | (variables or {}), *[VARIABLES] * 9]
    cohort = make_cohort(
        pl.DataFrame(rows).with_row_index("id"),
        [(0, *row) for row in measurements],
        [(0, *row) for row in codes],
    )
    kinds = {name: variable.kind for name, variable in schema.variables.items()}
    cohort = replace(cohort, input_schema=schema if is_scoring else None)
    return schema.apply(cohort.with_variables(kinds))


@pytest.mark.parametrize(
    ("name", "cell", "expected"),
    [
        ("sex", "M", "male"),
        ("sex", "Woman", "female"),
        ("sex", "other", "other"),
        ("age", "85 y", 85),
        ("age", "18 months", 1.5),
        ("age", "104", 104),
        ("age", "999", None),
        ("temp", "98.6 °F", 37),
        ("temp", "28", 28),
        ("weight", "200 lb", 90.718474),
        ("pain", "99", None),
        ("girth", "99", 99),
        ("girth", "-1", None),
        ("girth", "200", 200),
    ],
)
def test_a_variable_is_read_as_in_training(name, cell, expected):
    applied = apply_to_chart({name: cell})
    assert (applied.variables[name][0], applied.faults) == (expected, {})
    assert any("missing value" in step.reason for step in applied.flow) == (expected is None)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("LACTATE", "5.0 H", "MMOL/L"), ("Lactate", 5, None, "mmol/L")),
        (("Lactic acid, plasma", "2", None), ("Lactate", 2, None, "mmol/L")),
        (("Creatinine (urine)", "90", None), ("creatinine (urine)", 90, None, None)),
        (("Lactate (mmol/L)", "4", None), ("Lactate", 4, None, "mmol/L")),
        (("Lactate [mg/dL]", "90.08", None), ("Lactate", 10, None, "mmol/L")),
        (("Marker (%)", "4", None), ("marker (%)", 4, None, None)),
        (("Lactate", "5 mM", None), ("Lactate", 5, None, "mmol/L")),
        (("Creatinine", "250", "µM"), ("Creatinine", 2.828, None, "mg/dL")),
        (("lactate", "25", None), ("Lactate", 25, None, "mmol/L")),
        (("Lactate", "90.08 mg/dL", "mmol/L"), ("Lactate", 10, None, "mmol/L")),
        (("Creatinine", "250", "µmol/L"), ("Creatinine", 2.828, None, "mg/dL")),
        (("Creatinine", "less than 5", "mg/L"), ("Creatinine", 0.5, "<0.5", "mg/dL")),
        (("troponin-i", "20", None), ("Troponin I", 20, None, None)),
        (("Marker", "4000", None), ("Marker", 4000, None, None)),
        (("Marker", "< 0,50", None), ("Marker", 0.5, "<0.5", None)),
        (("NITRITE", "neg", None), ("Nitrite", None, "Negative", None)),
    ],
)
def test_a_measurement_is_read_as_in_training(cells, expected):
    applied = apply_to_chart(measurements=[cells])
    assert applied.measurements.select("name", "value", "text", "unit").rows() == [expected]
    assert not applied.faults
    assert get_schema().apply(applied).measurements.equals(applied.measurements)


@pytest.mark.parametrize("has_unit_column", [False, True])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("Lactate", "4", "mmol/L"), ("Lactate (mmol/L)", 4)),
        (("lactic acid", "90.08", "mg/dL"), ("Lactate (mmol/L)", 10)),
        (("Lactate [mg/dL]", "90.08", None), ("Lactate (mmol/L)", 10)),
        (("Lactate (CSF)", "4", "mmol/L"), ("lactate (csf)", 4)),
        (("Marker", "4", "%"), ("Marker (%)", 4)),
        (("Marker", "4", "10^9/L"), ("marker", 4)),
        (("Marker", "4", None), ("marker", 4)),
        (("Creatinine", "1", "mg/dL"), ("creatinine", 1)),
    ],
)
def test_a_unit_in_a_training_name_matches_a_unit_that_converts(cells, expected, has_unit_column):
    encounters, measurements, _ = make_tables()
    suffixes = {"Lactate": " (mmol/L)", "Marker": " (%)", "Creatinine": " (urine)"}
    renamed = [
        (index, name + suffixes.get(name, ""), value, unit if has_unit_column else None)
        for index, name, value, unit in measurements
    ]
    schema = ValueSchema.fit(make_cohort(encounters, renamed))
    applied = apply_to_chart(measurements=[cells], schema=schema, is_scoring=True)
    assert applied.measurements.select("name", "value").rows() == [expected]
    assert not applied.faults
    assert schema.apply(applied).measurements.equals(applied.measurements)


@pytest.mark.parametrize(
    ("variables", "measurement", "message"),
    [
        (
            {"temp": "98.6"},
            None,
            "'temp' is 98.6 without a unit, far outside the training range, 36",
        ),
        ({"temp": "99"}, None, "'temp' is 99"),
        ({"girth": "0.9"}, None, "'girth' is 0.9"),
        ({"sex": "1"}, None, "(female, male)"),
        ({}, ("Creatinine", "88", None), "'Creatinine' is 88 without a unit"),
        ({}, ("Creatinine", "88", "mg/dL"), "'Creatinine' is 88 mg/dL"),
        ({}, ("Lactate", "2", "U/L"), "does not convert"),
        ({}, ("Osmolality", "0.29", None), "'Osmolality' is 0.29"),
    ],
)
def test_an_ambiguous_value_is_a_fault_of_its_chart_only(variables, measurement, message):
    faults = apply_to_chart(variables, [measurement] if measurement else ()).faults
    assert list(faults) == ["0"]
    assert message in faults["0"]


@pytest.mark.parametrize(
    ("cell", "is_malformed"),
    [("4..1", True), ("4.l", True), ("1O.5", True), ("hemolyzed", False), ("..", False)],
)
def test_a_mistyped_number_is_a_fault_at_scoring_only(cell, is_malformed):
    for chart in ({"variables": {"pain": cell}}, {"measurements": [("Lactate", cell, None)]}):
        assert not apply_to_chart(**chart).faults
        faults = apply_to_chart(**chart, is_scoring=True).faults
        assert ("is not a number" in faults.get("0", "")) == is_malformed


def test_missing_codes_and_outnumbered_artifacts_are_dropped_and_counted():
    rows = [("Osmolality", value, None) for value in ("9999999", "2.9", "288", "291")]
    applied = apply_to_chart(measurements=rows)
    assert (applied.measurements["value"].to_list(), applied.faults) == ([288, 291], {})
    assert [step.count for step in applied.flow if step.kind == "left out"] == [1, 1]


def test_the_normal_range_is_converted_with_the_value():
    columns = {"id": "a", "name": "creatinine", "value": 250, "unit": "umol/L", "high": 100}
    cohort = Cohort(pl.DataFrame({"id": ["a"]}), id="id", measurements=pl.DataFrame(columns))
    assert get_schema().apply(cohort).measurements["high"][0] == pytest.approx(1.1312)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        *((("I509", kind), ("I50.9", "icd10")) for kind in ("icd10", "ICD-10", "diagnosis", None)),
        (("3893", "ICD9"), ("38.93", "icd9")),
        (("389.3", "ICD9"), ("3893", "icd9")),
        (("I50.9", "LOINC"), ("I509", "LOINC")),
    ],
)
def test_a_code_is_read_as_in_training(cells, expected):
    assert apply_to_chart(codes=[cells]).codes.select("code", "kind").row(0) == expected


def test_training_data_gets_one_spelling_and_one_unit_and_loses_its_missing_codes():
    encounters, measurements, codes = make_tables()
    expected = make_cohort(encounters, measurements, codes)
    is_changed = pl.int_range(PATIENT_COUNT) % 3 == 0
    encounters = encounters.with_columns(
        sex=pl.when(is_changed).then(pl.col("sex").str.head(1)).otherwise("sex"),
        age=pl.when(is_changed).then(pl.lit("999")).otherwise("age"),
    )
    measurements = [
        (index, name.upper(), f"{float(value) * 10:.4f}", "mg/L")
        if name == "Creatinine" and index % 3 == 0
        else (index, name, value, unit)
        for index, name, value, unit in measurements
    ]
    codes = [
        (index, code.replace(".", ""), None)
        if index % 3 == 0 and kind == "icd10"
        else (index, code, kind)
        for index, code, kind in codes
    ]
    cohort = make_cohort(encounters, measurements, codes)
    applied = ValueSchema.fit(cohort).apply(cohort)
    assert applied.measurements.equals(expected.measurements)
    assert applied.codes.equals(expected.codes)
    assert applied.variables.equals(
        expected.variables.with_columns(pl.when(~is_changed).then("age"))
    )


def test_an_entry_error_such_as_training_had_is_missing_but_another_unit_is_still_a_fault():
    encounters = make_tables()[0]
    encounters[0, "temp"] = "370"
    schema = ValueSchema.fit(make_cohort(encounters))
    applied = apply_to_chart({"temp": "3.7"}, schema=schema)
    assert (applied.variables["temp"][0], applied.faults) == (None, {})
    assert list(apply_to_chart({"temp": "98.6"}, schema=schema).faults) == ["0"]


def test_a_variable_cannot_mix_units_that_do_not_convert():
    encounters = make_tables()[0].with_columns(pl.col("girth") + " cm")
    encounters[0, "girth"] = "90 kg"
    cohort = make_cohort(encounters)
    assert list(ValueSchema.fit(cohort).apply(cohort).faults) == ["0"]


def test_the_schema_holds_nothing_about_one_patient():
    encounters, measurements, codes = make_tables()
    encounters[0, "sex"], encounters[0, "girth"] = "secret-1", "173"
    measurements += [(0, "secret-2", "1", None), (0, "Nitrite", "secret-3", None)]
    codes += [(0, "secret-4", "icd10"), (0, "I50.9", "secret-5")]
    schema = ValueSchema.fit(make_cohort(encounters, measurements, codes))
    assert "secret" not in json.dumps(schema.to_json()).lower()
    assert schema.variables["girth"].quantity.scales[0].high < 120


def test_a_column_is_empty_only_if_chance_does_not_explain_it():
    encounters = make_tables()[0].with_columns(temp=pl.lit(None, pl.String))
    messages = get_schema().find_empty_variables(make_cohort(encounters))
    assert list(messages) == ["temp"]
    assert "with the range 36 to 39" in messages["temp"]
    assert not get_schema().find_empty_variables(make_cohort(encounters.head(2)))


def test_a_version_1_model_keeps_its_spellings_and_accepts_others():
    flags = [("sex", "male"), ("sex", "female"), ("icd10", "I50.9")]
    flags += [("Lactate", "count"), ("Lactate", "< 0,5"), ("LACTATE", "count")]
    columns = [("temp", "", True), *((*flag, False) for flag in flags)]
    block = {
        "columns": dict(
            zip(("source", "detail", "number"), zip(*columns, strict=True), strict=True)
        ),
        "centre": [37] + [0] * len(flags),
        "spread": [0.5] + [1] * len(flags),
        "units": {"Lactate": ["in mmol/l"], "LACTATE": ["in mmol/l"]},
    }
    kinds = {"temp": "number", "sex": "category"}
    schema = recover_value_schema({"extras": {}, "state": [block], "variable_kinds": kinds})
    rows = [("LACTATE", "2", "mmol/L"), ("lactate", "less than 500", "umol/L"), ("Na", "140", None)]
    applied = apply_to_chart({"sex": "F", "temp": "98.6F"}, rows, [("I509", "ICD-10")], schema)
    assert applied.variables.row(0) == (37, "female")
    assert applied.measurements.select("name", "value", "text", "unit").rows() == [
        ("LACTATE", 2, None, "mmol/L"),
        ("Lactate", 0.5, "< 0,5", "mmol/l"),
        ("Na", 140, None, None),
    ]
    assert applied.codes.select("code", "kind").row(0) == ("I50.9", "icd10")
    assert list(apply_to_chart({"temp": "98.6"}, schema=schema).faults) == ["0"]
