"""Sources of leakage and other edge cases in each standard format."""

import base64
import shutil
from datetime import datetime, time

import polars as pl
import pytest

from chartfuse import Cohort, InputError, Task
from chartfuse.outcomes.targets import build_targets
from tests.readers import layouts
from tests.readers.layouts import DAY, HOUR, Event, make_hospital, write_table

HOSPITAL = make_hospital(2)
STAY = HOSPITAL.stays[1]
PERSON = -(2**62) - STAY.patient


def count_dropped_rows(cohort, reason):
    return sum(step.count for step in cohort.flow if reason in step.reason)


def test_a_discharge_summary_is_unknown_until_discharge(tmp_path):
    keys = layouts.write_mimic(HOSPITAL, tmp_path)
    assert "discharge" not in Cohort(**keys, time="end").notes["kind"]
    assert "discharge" in Cohort(**keys, time={"column": "end", "offset": "1d"}).notes["kind"]


def test_history_sections_become_an_admission_note_only_on_request(tmp_path):
    keys = layouts.write_mimic(HOSPITAL, tmp_path)
    assert Cohort(**keys).notes.is_empty()
    notes = Cohort(**keys, note_sections=["History of Present Illness"]).notes
    assert notes["text"].to_list() == [
        f"History of Present Illness:\n{event.name}" for _, event in HOSPITAL.list_events("note")
    ]
    with pytest.raises(InputError, match="not a history section"):
        Cohort(**keys, note_sections=["Brief Hospital Course"])


def test_x_rays_are_linked_from_arrival_by_a_time_without_leading_zeros(tmp_path):
    times = [
        STAY.start - 30 * DAY,
        STAY.start.replace(hour=8, minute=45, second=56, microsecond=875000),
    ]
    source = layouts.Hospital(
        HOSPITAL.stays, [Event(STAY.patient, t, "image", "PA") for t in times]
    )
    cohort = Cohort(**layouts.write_mimic(source, tmp_path), lookback="arrival")
    assert cohort.images.select("row", "time", "kind").rows() == [(1, times[1], "PA")]


def test_billed_diagnoses_and_unstored_results_do_not_reach_their_own_stay(tmp_path):
    keys = layouts.write_mimic(HOSPITAL, tmp_path)
    hosp = keys["path"] / "hosp"
    write_table(
        hosp / "diagnoses_icd.csv.gz",
        "subject_id hadm_id icd_code icd_version",
        [(STAY.patient, STAY.id, "0389", 9)],
    )
    write_table(
        hosp / "labevents.csv.gz",
        "subject_id itemid charttime storetime value",
        [(STAY.patient, 1, STAY.start, None, 4)],
    )
    at_discharge = Cohort(**keys, time="end")
    assert "diagnosis" not in at_discharge.codes["kind"]
    assert at_discharge.measurements.is_empty() and count_dropped_rows(at_discharge, "undated") == 1
    assert "ICD9CM:0389" in Cohort(**keys, time={"column": "end", "offset": "2d"}).codes["code"]


@pytest.mark.parametrize("key", ["hadm_id", "id"])
def test_a_labels_table_joins_a_standard_source(tmp_path, key):
    labels = pl.DataFrame({key: [STAY.id], "delirium": ["yes"]})
    cohort = Cohort(**layouts.write_mimic(HOSPITAL, tmp_path), labels=labels)
    assert cohort.read_column("delirium", "test").to_list() == [None, "yes"]


def test_omop_midnight_is_the_end_of_the_day_and_operators_censor(tmp_path):
    keys, day = layouts.write_omop(HOSPITAL, tmp_path), STAY.start.date()
    columns = "person_id measurement_concept_id measurement_date measurement_datetime"
    columns += " value_as_number operator_concept_id"
    rows = [
        (PERSON, 1, day, f"{day} 00:00:00", 7, 0),
        (PERSON, 1, day, f"{day} 01:00:00", 0.01, 4171756),
    ]
    write_table(keys["path"] / "MEASUREMENT.csv", columns, rows)
    assert Cohort(**keys).measurements.select("value", "text").rows() == [(0.01, "<0.01")]
    assert Cohort(**keys, time="end").measurements["time"][-1] == datetime.combine(day, time.max)


def test_backdated_omop_diagnoses_are_known_after_the_visit(tmp_path):
    keys = layouts.write_omop(HOSPITAL, tmp_path)
    columns = "person_id condition_concept_id condition_start_date visit_occurrence_id"
    write_table(
        keys["path"] / "condition_occurrence.csv",
        columns,
        [(PERSON, 5, STAY.start.date(), STAY.id)],
    )
    assert "OMOP:5" not in Cohort(**keys, time="end").codes["code"]
    assert "OMOP:5" in Cohort(**keys, time={"column": "end", "offset": "2d"}).codes["code"]


def test_a_zip_archive_is_read_directly_and_a_missing_table_is_reported(tmp_path):
    keys = layouts.write_omop(HOSPITAL, tmp_path)
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "cdm")
    assert Cohort(format="omop", path=archive, time="end").notes.equals(
        Cohort(**keys, time="end").notes
    )
    (keys["path"] / "PERSON.csv").unlink()
    with pytest.raises(InputError, match="no table 'person'"):
        Cohort(**keys)


def test_meds_labels_are_the_encounters_and_static_codes_are_known(tmp_path):
    keys = layouts.write_meds(make_hospital(4), tmp_path)
    layouts.write_meds_labels(make_hospital(4), tmp_path)
    cohort = Cohort(**keys, features=["sex", "age"])
    assert cohort.encounters["time"][1] == STAY.start + DAY
    assert cohort.variables.row(0) == ("f", 65)
    assert cohort.columns["split"].to_list() == ["train", "train", "test", "train"]
    assert cohort.codes.filter(pl.col("time").is_null())["code"].to_list() == ["GENDER//F"] * 4
    assert build_targets(Task(labels=["boolean_value"]), cohort).y.ravel().tolist() == [1, 0, 0, 1]


def read_fhir_resources(tmp_path, *resources):
    issue_time = f"{(STAY.start - HOUR).isoformat()}Z"
    common = {"subject": {"reference": f"https://example.org/Patient/{STAY.patient}/_history/2"}}
    added = [
        common | {"issued": issue_time, "date": issue_time} | resource for resource in resources
    ]
    base_resources = layouts.make_fhir_resources(layouts.Hospital(HOSPITAL.stays))
    return Cohort(**layouts.write_resources([*base_resources, *added], tmp_path))


def make_observation(**fields):
    return {"resourceType": "Observation", "code": {"text": "Test"}, **fields}


def test_fhir_components_comparators_and_coded_values(tmp_path):
    systolic = {"code": {"text": "Systolic"}, "valueQuantity": {"value": 81, "unit": "mmHg"}}
    cohort = read_fhir_resources(
        tmp_path,
        make_observation(component=[systolic]),
        make_observation(valueQuantity={"value": 90, "comparator": ">"}),
        make_observation(valueCodeableConcept={"coding": [{"code": "R", "display": "Resistant"}]}),
        make_observation(valueInteger=5, status="entered-in-error"),
        make_observation(valueInteger=6, issued=None, effectiveDateTime=f"{STAY.start:%Y-%m}"),
    )
    assert set(cohort.measurements.select("name", "value", "text", "unit").rows()) == {
        ("Systolic", 81, None, "mmHg"),
        ("Test", 90, ">90", None),
        ("Test", None, "Resistant", None),
    }


def test_fhir_attachments_are_decoded_once_and_a_url_is_only_counted(tmp_path):
    data = base64.b64encode("<p>Fi&egrave;vre à 39</p>".encode("latin-1")).decode()
    form = {"contentType": "text/html; charset=ISO-8859-1", "data": data}
    secret = tmp_path / "secret.txt"
    secret.write_text("must stay unread")
    cohort = read_fhir_resources(
        tmp_path,
        {"resourceType": "DocumentReference", "content": [{"attachment": form}]},
        {"resourceType": "DiagnosticReport", "presentedForm": [form]},
        {
            "resourceType": "DocumentReference",
            "content": [{"attachment": {"url": secret.as_uri()}}],
        },
        {
            "resourceType": "DiagnosticReport",
            "presentedForm": [{"contentType": "application/pdf", "data": data}],
        },
    )
    assert cohort.notes["text"].to_list() == ["Fièvre à 39"]
    assert [
        count_dropped_rows(cohort, reason) for reason in ("never fetched", "PDF", "both a")
    ] == [1, 1, 1]


def test_a_death_without_a_date_is_unknown_rather_than_survival(tmp_path):
    resources = list(layouts.make_fhir_resources(make_hospital(4)))
    resources[2]["deceasedBoolean"] = True
    cohort = Cohort(**layouts.write_resources(resources, tmp_path))
    task = Task(labels=["died"], label={"died": {"event": "death", "horizon": "end"}})
    assert build_targets(task, cohort).y.ravel().tolist() == [1, -1, 0, 0]


@pytest.mark.parametrize("standard", ["mimic-iv", "omop", "meds", "fhir"])
def test_derive_replaces_a_computed_column(tmp_path, standard):
    keys = layouts.WRITERS[standard](HOSPITAL, tmp_path)
    assert Cohort(**keys).columns["planned"].to_list() == ["0", "0"]
    derived = Cohort(**keys, derive={"planned": "CASE WHEN age > 18 THEN 1 ELSE 0 END"})
    assert derived.columns["planned"].to_list() == ["1", "1"]
