"""The studies that `init` writes for standard sources."""

import shutil
import tomllib
from dataclasses import replace

import polars as pl
import pytest

import chartfuse as cf
from chartfuse.outcomes.targets import build_targets
from tests.readers import layouts
from tests.readers.layouts import DAY


def make_hospital():
    """Twelve first stays, then a return of each of the first six patients after ten days."""
    stays = [
        replace(stay, death=None, end=stay.end + index * DAY)
        for index, stay in enumerate(layouts.make_hospital(12).stays)
    ]
    returns = [
        layouts.Stay(stay.patient + 100, stay.end + 10 * DAY, stay.end + 13 * DAY)
        for stay in stays[:6]
    ]
    return layouts.Hospital(stays + returns)


def update_returns(path, patient_column, **columns):
    """`layouts` writes one stay per patient, so the returns are reassigned here."""
    table = pl.read_csv(path, infer_schema=False)
    returns = table[12:].with_columns(table[patient_column][:6], **columns)
    rows = pl.concat([table[:12], returns], how="diagonal")
    layouts.write_table(path, " ".join(rows.columns), rows.rows())


def read_readmission_study(source):
    path = cf.init(source, "readmission_30d", source.parent / "study.toml")
    study = tomllib.loads(path.read_text())
    cohort = cf.Cohort(**study["data"] | {"path": source})
    return study["data"], build_targets(cf.Task(**study["task"]), cohort).y.ravel().tolist()


def test_only_inpatient_stays_are_index_stays_and_readmissions(tmp_path):
    source = layouts.write_omop(make_hospital(), tmp_path)["path"]
    settings = pl.Series(["9201"] * 4 + ["9202"] * 2)
    update_returns(source / "VISIT_OCCURRENCE.csv", "PERSON_ID", VISIT_CONCEPT_ID=settings)
    data, labels = read_readmission_study(source)
    assert data["where"] == "inpatient = 1"
    assert len(labels) == 16 and labels[:7] == [1, 1, 1, 1, 0, 0, 0]


def test_mimic_has_stay_inputs_and_a_planned_return_is_no_readmission(tmp_path):
    source = layouts.write_mimic(make_hospital(), tmp_path)["path"]
    types = pl.Series(["URGENT"] * 4 + ["ELECTIVE", "SURGICAL SAME DAY ADMISSION"])
    update_returns(source / "hosp/admissions.csv.gz", "subject_id", admission_type=types)
    data, labels = read_readmission_study(source)
    assert {"length_of_stay_days", "prior_admissions_365d"} <= set(data["features"])
    assert labels[:12:2] == [1, 1, 1, 1, 0, 0]


def test_length_of_stay_is_no_input_before_discharge(tmp_path):
    hospital = layouts.make_hospital(12)
    hospital.stays[1].end += DAY
    source = layouts.write_fhir(hospital, tmp_path)["path"]
    study = tomllib.loads(cf.init(source, "death_in_hospital", tmp_path).read_text())
    assert "length_of_stay_days" not in study["data"].get("features", [])


@pytest.mark.parametrize("standard", ["omop", "mimic-iv", "fhir", "meds"])
def test_a_directory_with_one_zipped_source_is_that_source(tmp_path, standard):
    source = layouts.WRITERS[standard](layouts.make_hospital(12), tmp_path)["path"]
    download = tmp_path / "download"
    shutil.make_archive(download / "export", "zip", tmp_path, source.name)
    (download / "README.txt").write_text("An export.")
    data = tomllib.loads(cf.init(download, "death_in_hospital", tmp_path).read_text())["data"]
    assert (data["format"], data["path"]) == (standard, "download/export.zip")

    shutil.copy(download / "export.zip", download / "older.zip")
    with pytest.raises(cf.InputError, match=r"several standard sources: export\.zip, older\.zip"):
        cf.init(download, "death_in_hospital", tmp_path, force=True)
