import base64
import json

import pytest

import chartfuse as cf
from chartfuse.study.study_file import Study
from tests.server.charts import get_risk

STUDY = """
[data]
format = "fhir"
path = "export"
time = { column = "start", offset = "24h" }
lookback = "30d"
features = ["elderly", "sex"]
derive = { elderly = "age >= 70", died = "CASE WHEN death IS NULL THEN 0 ELSE 1 END" }
[task]
labels = ["died"]
"""


def make_bundle(index):
    died, subject = index % 2, {"subject": {"reference": f"Patient/p{index}"}}
    birth = {"birthDate": f"{1970 - 25 * died - index % 11}-01-01"}
    note = ("Severe dyspnea." if died else "Walks well.") + f" Bed {index % 5}."
    resources = [
        {
            "resourceType": "Patient",
            "id": f"p{index}",
            "gender": ["female", "male"][index % 3 % 2],
        }
        | birth
        | ({"deceasedDateTime": "2024-05-01"} if died else {}),
        {
            "resourceType": "Encounter",
            "id": f"e{index}",
            "period": {"start": "2024-03-09T12:00:00Z"},
        }
        | subject,
        {"resourceType": "DocumentReference", "date": "2024-03-09T15:00:00+01:00", **subject}
        | {"content": [{"attachment": {"data": base64.b64encode(note.encode()).decode()}}]},
    ]
    for day, value in (("01-01", 100), ("03-09", 140 - 9 * died + index % 4), ("03-12", 170)):
        result = {"code": {"text": "sodium"}, "valueQuantity": {"value": value, "unit": "mmol/L"}}
        issued = {"issued": f"2024-{day}T14:00:00Z"}
        resources.append({"resourceType": "Observation"} | subject | result | issued)
    return {"resourceType": "Bundle", "entry": [{"resource": resource} for resource in resources]}


@pytest.fixture(scope="module")
def fhir_service(tmp_path_factory, start_server):
    directory = tmp_path_factory.mktemp("fhir")
    (directory / "export").mkdir()
    for index in range(30):
        (directory / "export" / f"{index}.json").write_text(json.dumps(make_bundle(index)))
    (directory / "study.toml").write_text(STUDY)
    parsed_study = Study.read(directory / "study.toml")
    cf.method("auto", effort="low").fit(parsed_study.read_cohort(), parsed_study.task).save(
        directory / "model"
    )
    table = cf.predict(directory / "model", directory / "study.toml").filter(**{"class": "1"})
    return start_server(directory / "model"), dict(table.select("id", "probability").rows())


def test_a_bundle_gets_the_risk_that_predict_gives_its_export(fhir_service):
    service, expected = fhir_service
    for index in range(4):
        response = service.post(
            "/predict/fhir",
            content=json.dumps(make_bundle(index)),
            headers={"Content-Type": "application/fhir+json"},
        )
        assert get_risk(response) == pytest.approx(expected[f"e{index}"], abs=1e-6)
        assert response.json()["id"] == f"e{index}"
    later = service.post("/predict/fhir?time=2024-03-13T00:00:00Z", json=make_bundle(1))
    assert get_risk(later) != pytest.approx(expected["e1"], abs=1e-6)


def test_the_latest_encounter_is_scored_unless_one_is_named(fhir_service):
    service, expected = fhir_service
    bundle = make_bundle(1)
    later_encounter = bundle["entry"][1]["resource"] | {
        "id": "again",
        "period": {"start": "2025-01-01T09:00:00Z"},
    }
    bundle["entry"].insert(0, {"resource": later_encounter})
    assert service.post("/predict/fhir", json=bundle).json()["id"] == "again"
    response = service.post("/predict/fhir?encounter=e1&evidence=true", json=bundle)
    assert get_risk(response) == pytest.approx(expected["e1"], abs=1e-6)
    assert "no Encounter with the id" in service.post("/predict/fhir?encounter=x", json=bundle).text


def test_a_bundle_that_cannot_be_one_chart_is_refused(fhir_service):
    service, invalid_bundle = fhir_service[0], make_bundle(1)
    invalid_bundle["entry"][3]["resource"]["valueQuantity"] = 7
    cases = {
        "several patients": make_bundle(1)
        | {"entry": make_bundle(1)["entry"] + make_bundle(2)["entry"]},
        "no Encounter": make_bundle(1) | {"entry": make_bundle(1)["entry"][:1]},
        "Observation is not valid FHIR": invalid_bundle,
    }
    for cause, bundle in cases.items():
        response = service.post("/predict/fhir", json=bundle)
        assert (response.status_code, cause in response.text) == (422, True)


def test_a_model_trained_on_tables_reads_a_bundle_as_the_same_chart(trained_study, start_server):
    service = start_server(trained_study[1]("structured"))
    response = service.post("/predict/fhir?time=2024-03-10T12:00:00Z", json=make_bundle(1))
    sodium = {"name": "sodium", "value": 132, "unit": "mmol/L"}
    equivalent_chart = {"variables": {"age": 80, "sex": "male"}, "measurements": [sodium]}
    assert get_risk(response) == pytest.approx(
        get_risk(service.post("/predict", json=equivalent_chart))
    )
    assert "'smokes' is not read from FHIR" in response.text
    assert "older than the lookback" in response.text
    untimed = service.post("/predict/fhir", json=make_bundle(1))
    assert (untimed.status_code, "?time=" in untimed.text) == (422, True)
