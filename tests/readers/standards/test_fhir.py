"""When FHIR resources become known, which of them count, and their values."""

import base64
from datetime import datetime

import pytest

from chartfuse import Cohort
from tests.readers.layouts import DAY, write_resources

SUBJECT = {"subject": {"reference": "Patient/p"}}
SAMPLED = "2020-03-01T10:00:00-05:00"
SAMPLED_UTC = datetime(2020, 3, 1, 15)
MIDNIGHT = "2020-03-02T00:00:00-05:00"
CONCEPT = {"code": {"text": "Test"}, "medicationCodeableConcept": {"text": "heparin"}}


def make_encounter(name="e", setting="IMP", end="2020-04-01T12:00:00-05:00", **fields):
    period = {"start": "2020-03-01T09:00:00-05:00", "end": end}
    return {
        "resourceType": "Encounter",
        "id": name,
        "class": {"code": setting},
        "period": period,
    } | fields


def make_observation(**fields):
    return {"resourceType": "Observation", "effectiveDateTime": SAMPLED} | fields


def read_resources(directory, *resources, **keys):
    if not any(resource["resourceType"] == "Encounter" for resource in resources):
        resources = (make_encounter(), *resources)
    export = write_resources([SUBJECT | CONCEPT | resource for resource in resources], directory)
    return Cohort(**export, **{"time": "end"} | keys)


def test_local_midnight_is_the_end_of_that_day_in_every_resource(tmp_path):
    cohort = read_resources(
        tmp_path,
        {"resourceType": "Procedure", "performedDateTime": MIDNIGHT},
        {"resourceType": "Condition", "recordedDate": "2020-03-02T00:00:00.000-05:00"},
        {"resourceType": "MedicationRequest", "authoredOn": MIDNIGHT},
        {"resourceType": "MedicationAdministration", "effectivePeriod": {"start": MIDNIGHT}},
        {"resourceType": "DiagnosticReport", "issued": MIDNIGHT, "conclusion": "Normal."},
        make_observation(effectiveDateTime=MIDNIGHT, valueInteger=1),
    )
    times = [*cohort.codes["time"], *cohort.notes["time"], *cohort.measurements["time"]]
    assert times == [datetime(2020, 3, 3, 4, 59, 59, 999999)] * 6


def test_a_local_time_that_is_midnight_in_utc_is_exact(tmp_path):
    procedure = {"resourceType": "Procedure", "performedDateTime": "2020-03-01T19:00:00-05:00"}
    assert read_resources(tmp_path, procedure).codes["time"].to_list() == [datetime(2020, 3, 2)]


@pytest.mark.parametrize(
    ("fields", "delay_days"),
    [
        ({"code": {"text": "Lactate"}}, 0),
        ({"code": {"text": "Blood culture"}, "issued": "2020-03-02T10:00:00-05:00"}, 1),
        ({"code": {"coding": [{"system": "http://loinc.org", "code": "600-7"}]}}, 5),
        ({"category": [{"coding": [{"code": "SP"}]}]}, 7),
        ({"code": {"text": "Oxacillin"}, "valueString": "Resistant"}, 3),
        ({"id": "reported"}, 2),
    ],
)
def test_a_result_without_issued_has_its_report_time_or_a_delay(tmp_path, fields, delay_days):
    report = {
        "resourceType": "DiagnosticReport",
        "issued": "2020-03-03T10:00:00-05:00",
        "result": [{"reference": "Observation/reported"}],
    }
    cohort = read_resources(tmp_path, make_observation(**{"valueString": "1"} | fields), report)
    assert cohort.measurements["time"].to_list() == [SAMPLED_UTC + delay_days * DAY]


def test_a_pathology_report_without_issued_is_delayed(tmp_path):
    report = {
        "resourceType": "DiagnosticReport",
        "code": {"text": "Surgical pathology study"},
        "effectiveDateTime": SAMPLED,
        "conclusion": "Carcinoma.",
    }
    assert read_resources(tmp_path, report).notes["time"].to_list() == [SAMPLED_UTC + 7 * DAY]


def test_only_what_was_given_or_done_is_read(tmp_path):
    excluded = [
        ("MedicationStatement", {"status": "not-taken"}),
        ("MedicationStatement", {"status": "intended"}),
        ("MedicationAdministration", {"status": "not-done"}),
        ("MedicationRequest", {"status": "active", "doNotPerform": True}),
        ("MedicationRequest", {"status": "cancelled"}),
        ("MedicationRequest", {"status": "draft"}),
        ("MedicationRequest", {"status": "active", "intent": "proposal"}),
        ("Procedure", {"status": "preparation"}),
        ("Observation", {"status": "cancelled", "valueInteger": 1}),
    ]
    included = [
        ("MedicationRequest", {"status": "stopped", "intent": "order", "doNotPerform": False}),
        ("Procedure", {"status": "in-progress"}),
    ]
    times = {"effectiveDateTime": SAMPLED, "performedDateTime": SAMPLED}
    cohort = read_resources(
        tmp_path,
        *({"resourceType": kind} | times | fields for kind, fields in excluded + included),
    )
    assert sorted(cohort.codes["kind"]) == ["medication", "procedure"]
    assert cohort.measurements.is_empty()
    assert sum(step.count for step in cohort.flow if "not done" in step.reason) == len(excluded)


def test_every_value_type_is_read(tmp_path):
    def make_ratio(numerator, denominator):
        return {"valueRatio": {"numerator": numerator, "denominator": denominator}}

    samples = {"origin": {"value": 10, "unit": "mV"}, "factor": 2, "data": "1 E 3"}
    cases = [
        (make_ratio({"value": 1}, {"value": 160}), (1, "1:160", None)),
        (make_ratio({"value": 60, "unit": "mg"}, {"value": 2, "unit": "g"}), (30, None, "mg/g")),
        ({"valueRange": {"low": {"value": 2}, "high": {"value": 5}}}, (None, "2-5", None)),
        ({"valueRange": {"high": {"value": 5, "unit": "mm"}}}, (5, "<=5", "mm")),
        ({"valueSampledData": samples}, (14, None, "mV")),
        ({"valueDateTime": "2020-02-28T10:00:00-05:00"}, (2, None, "d")),
        ({"valuePeriod": {"start": "2020-01-01", "end": "2020-01-04"}}, (3, None, "d")),
        ({"valueTime": "22:30:00"}, (None, "22:30:00", None)),
        ({"interpretation": [{"text": "Positive"}]}, (None, "Positive", None)),
    ]
    observations = [
        make_observation(code={"text": f"test {index}"}, **fields)
        for index, (fields, _) in enumerate(cases)
    ]
    results = read_resources(tmp_path, *observations).measurements.sort("name")
    assert results.select("value", "text", "unit").rows() == [expected for _, expected in cases]


def test_an_rtf_attachment_is_read_as_text(tmp_path):
    data = base64.b64encode(rb"{\rtf1\ansi No chest \b pain\b0 .\par}").decode()
    content = [{"attachment": {"contentType": "text/rtf", "data": data}}]
    document = {"resourceType": "DocumentReference", "date": SAMPLED, "content": content}
    assert read_resources(tmp_path, document).notes["text"].to_list() == ["No chest pain."]


def test_admissions_are_identified_by_class_or_by_source_and_duration(tmp_path):
    admitted = {"hospitalization": {"admitSource": {"text": "Emergency room"}}}
    cohort = read_resources(
        tmp_path,
        make_encounter("elective", priority={"coding": [{"code": "EL"}]}),
        make_encounter("icu", "ACUTE", partOf={"reference": "Encounter/elective"}),
        make_encounter("emergency", "EMER", **admitted),
        make_encounter("short", "EMER", "2020-03-01T12:00:00-05:00", **admitted),
        make_encounter("ward", partOf={"reference": "Encounter/short"}),
    )
    assert cohort.columns["inpatient"].to_list() == ["1", "0", "1", "0", "1"]
    assert cohort.columns["planned"].to_list() == ["1", "0", "0", "0", "0"]
