import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from chartfuse.diagnostics.patients import find_patient_columns
from tests.diagnostics import tables


def detect_patient_columns(columns):
    return find_patient_columns(pl.DataFrame(columns).cast(pl.String), ["y"])


def make_visits(patient_count, visit_count, seed=0):
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patient_count), visit_count)
    return {
        "ref": rng.choice(10**6, patient_count, replace=False)[patient],
        "sex": rng.choice(["F", "M"], patient_count)[patient],
        "age": rng.integers(20, 90, patient_count)[patient] + rng.integers(0, 3, len(patient)),
        "a": rng.integers(0, 2, patient_count)[patient],
        "b": rng.integers(1930, 2000, patient_count)[patient],
        "height": rng.integers(150, 200, patient_count)[patient],
        "platelets": rng.integers(100, 400, len(patient)),
        "y": rng.integers(0, 2, patient_count)[patient],
    }


@pytest.mark.parametrize("shape", [(60, 2), (200, 4), (40, 30)])
@pytest.mark.parametrize("evidence", [["sex"], ["age"], ["y"], ["sex", "age", "height", "y"]])
@pytest.mark.parametrize("template", ["{}", "K-{:07}"])
def test_a_patient_column_is_found_under_any_name(shape, evidence, template):
    visits = make_visits(*shape)
    columns = {name: visits[name] for name in ("platelets", *evidence)}
    assert detect_patient_columns(
        columns | {"ref": [template.format(n) for n in visits["ref"]]}
    ) == ["ref"]


def test_constant_columns_are_evidence_under_any_name():
    visits = make_visits(200, 3)
    assert detect_patient_columns(
        {name: visits[name] for name in ("ref", "a", "b")} | {"sex": "F"}
    ) == ["ref"]


def test_a_frequent_visitor_does_not_hide_the_patient_column():
    visits = pl.DataFrame(make_visits(100, 3)).select("ref", "y")
    assert detect_patient_columns(pl.concat([visits, visits[[0] * 40]])) == ["ref"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("row_count", [300, 3000])
def test_codes_wards_doctors_and_lab_values_are_not_patients(seed, row_count):
    rng = np.random.default_rng(seed)
    code, ward = rng.zipf(1.3, row_count) % 900, rng.integers(0, 25, row_count)
    doctor, lab = rng.integers(0, row_count // 8, row_count), rng.integers(0, 400, row_count)
    age = rng.integers(18, 95, row_count)
    code_risk, doctor_risk = rng.normal(0, 1.5, 900), rng.normal(0, 0.7, row_count)
    logit = code_risk[code] + doctor_risk[doctor] + (lab - 200) / 40
    columns = {
        "c": code,
        "c_text": [f"disease {n}" for n in code],
        "c_chapter": code // 100,
        "c_group": rng.integers(0, 20, 900)[code],
        "w": ward,
        "w_site": ward % 3,
        "d": doctor,
        "d_specialty": rng.integers(0, 8, row_count)[doctor],
        "d_site": rng.integers(0, 3, row_count)[doctor],
        "v": lab,
        "v_flag": lab > 300,
        "months": 12 * age + rng.integers(0, 12, row_count),
        "age": age,
        "sex": np.where((code % 7 == 0) | (ward < 4) | (rng.random(row_count) < 0.4), "F", "M"),
        "y": logit + rng.logistic(size=row_count) > 0,
    }
    assert detect_patient_columns(columns) == []


def test_a_value_that_determines_the_label_is_not_a_patient():
    values = np.random.default_rng(0).integers(0, 300, 900)
    assert detect_patient_columns({"v": values, "y": values > 200}) == []


def test_the_coarsest_of_nested_identifiers_is_the_patient():
    table = tables.make_icu_table().rename({"uniquepid": "u", "patienthealthsystemstayid": "s"})
    for rows in (table, table.sample(fraction=1, shuffle=True, seed=0)):
        assert find_patient_columns(rows.cast(pl.String), ["died"]) == ["u", "s"]


def make_study(**data):
    visits = pl.DataFrame(make_visits(120, 5)).with_row_index("visit")
    data = {"encounters": visits, "id": "visit", "features": ["ref", "b", "height", "age"]} | data
    return {"data": data, "task": {"labels": ["y"]}, "run": {"methods": ["structured"]}}


def list_identifier_findings(overview):
    return [
        (finding.kind, finding.subject)
        for finding in overview.findings
        if "identifier" in finding.message
    ]


def test_check_groups_by_an_undeclared_patient_column_and_reports_it():
    overview = cf.check(make_study())
    assert overview.patients == 120
    assert list_identifier_findings(overview) == [("leak", "ref"), ("duplicate", "ref")]


def test_a_declared_patient_column_overrides_the_detection():
    overview = cf.check(make_study(patient="visit", features=["age"]))
    assert overview.patients == 600 and list_identifier_findings(overview) == []


def test_a_run_does_not_score_random_labels_by_recognizing_patients(tmp_path):
    declared, undeclared = (
        cf.run(make_study(**keys), tmp_path / name)
        for name, keys in (("declared", {"patient": "ref"}), ("undeclared", {}))
    )
    assert undeclared.predictions.equals(declared.predictions)
    assert undeclared.metrics.filter(metric="auroc")["value"].max() < 0.65
    assert "behaves like a patient identifier" in (undeclared.out / "report.html").read_text()
