"""The public samples, compared with independent queries in SQLite or plain Python."""

import csv
import gzip
import io
import json
import sqlite3
import tomllib
import zipfile
from collections import defaultdict
from contextlib import closing
from datetime import datetime, time

import numpy as np
import polars as pl
import pytest

from chartfuse import Cohort, Task
from chartfuse.outcomes.targets import build_targets
from chartfuse.readers import DataSettings, read_cohort
from chartfuse.readers.brat import read_brat
from chartfuse.readers.images import load_image

HAS_CLOCK = pl.col("time").dt.time().is_between(time.min, time.max, closed="none")
"""Whether 00:00 is a date is decided for each test, by a rule that these queries do not repeat."""


@pytest.fixture
def database():
    """A function that loads CSV tables into SQLite, and returns one that runs a scalar query."""
    with closing(sqlite3.connect(":memory:")) as connection:

        def load_tables(**tables):
            for name, content in tables.items():
                header, *rows = csv.reader(io.StringIO(content.decode()))
                placeholders = ", ".join("?" * len(header))
                connection.execute(f"CREATE TABLE {name} ({', '.join(header)})")
                connection.executemany(f"INSERT INTO {name} VALUES ({placeholders})", rows)
            return lambda query: connection.execute(query).fetchone()[0]

        yield load_tables


def decompress_tables(directory, *names):
    return {name: gzip.decompress((directory / f"{name}.csv.gz").read_bytes()) for name in names}


def count_rows_read(cohort, table):
    return next(step.count for step in cohort.flow if (step.table, step.kind) == (table, "read"))


@pytest.mark.parametrize(
    ("name", "encounters"),
    {
        "chest-xray": 269,
        "discharge-labs": 260,
        "heart-failure": 1387,
        "injuries": 9857,
        "pathology": 2855,
        "triage": 1267,
    }.items(),
)
def test_every_study_loads(shared_data, name, encounters):
    directory = shared_data / "studies" / name
    study = tomllib.loads((directory / "study.toml").read_text())
    cohort = read_cohort(DataSettings.parse(study["data"], name), directory)
    assert len(build_targets(Task(**study["task"]), cohort)) == encounters


def test_mimic_gives_the_admissions_and_cases_of_discharge_labs(shared_data, database):
    path = shared_data / "formats/mimic-iv"
    cohort = Cohort(format="mimic-iv", path=path, time="end", tables=["labevents", "diagnoses_icd"])
    task = Task(labels=["d"], label={"d": {"event": "death", "horizon": "90d"}})
    y = build_targets(task, cohort).y[:, 0]
    actual = {
        name: label for name, label in zip(cohort.encounters["id"], y, strict=True) if label >= 0
    }
    expected = pl.read_csv(shared_data / "studies/discharge-labs/encounters.csv")
    assert actual == dict(zip(expected["admission"].cast(str), expected["died_90d"], strict=True))
    assert (len(actual), sum(actual.values())) == (260, 25)

    count = database(**decompress_tables(path / "hosp", "admissions", "labevents", "diagnoses_icd"))
    assert count_rows_read(cohort, "measurements") == count("SELECT count(*) FROM labevents")
    troponins = cohort.measurements.filter(pl.col("name").str.contains("(?i)troponin"))
    assert len(troponins) == count(
        """SELECT count(*) FROM admissions JOIN labevents USING (subject_id)
        WHERE itemid = '51003' AND max(storetime, charttime) <= max(dischtime, deathtime)"""
    )
    # The estimated GFR is a number inside a comment.
    is_number = pl.col("text").is_null() & ~pl.col("name").str.contains("(?i)estimated GFR")
    assert cohort.measurements.filter(is_number, HAS_CLOCK).height == count(
        """SELECT count(*) FROM admissions JOIN labevents USING (subject_id)
        WHERE valuenum != '' AND value NOT GLOB '[<>]*' AND storetime != ''
        AND max(storetime, charttime) NOT LIKE '%00:00:00'
        AND max(storetime, charttime) <= max(dischtime, deathtime)"""
    )
    assert len(cohort.codes) == count(
        """SELECT count(*) FROM admissions now JOIN admissions past USING (subject_id)
        JOIN diagnoses_icd d ON d.hadm_id = past.hadm_id
        WHERE datetime(past.dischtime, '+1 day') <= max(now.dischtime, now.deathtime)"""
    )


@pytest.mark.parametrize("name", ["omop-mimic", "omop-synthea/Synthea27Nj_5.4.zip"])
def test_omop_counts(shared_data, database, name):
    path, names = shared_data / "formats" / name, ("visit_occurrence", "drug_exposure")
    if path.is_dir():
        count = database(**decompress_tables(path, *names))
    else:
        with zipfile.ZipFile(path) as archive:
            count = database(
                **{n: archive.read(f"{n.upper()}.csv") for n in (*names, "measurement")}
            )
    cohort = Cohort(format="omop", path=path, tables=["drug_exposure", "measurement"])
    assert len(cohort) == count("SELECT count(*) FROM visit_occurrence")
    is_known_sql = "replace({}_datetime, '00:00:00', '23:59:59.9') <= visit_start_datetime"
    pairs = "SELECT count(*) FROM visit_occurrence JOIN {} USING (person_id) WHERE "
    after_claimed_visit = """ AND (drug_type_concept_id != '32869' OR NOT EXISTS (
        SELECT 1 FROM visit_occurrence own
        WHERE own.visit_occurrence_id = drug_exposure.visit_occurrence_id
        AND date(own.visit_end_date, '+1 day') >= visit_occurrence.visit_start_date))"""
    assert len(cohort.codes) == count(
        pairs.format("drug_exposure")
        + is_known_sql.format("drug_exposure_start")
        + after_claimed_visit
    )
    if not path.is_dir():
        valued = " AND value_as_number || value_source_value != ''"
        assert len(cohort.measurements) == count(
            pairs.format("measurement") + is_known_sql.format("measurement") + valued
        )


def test_meds_counts(shared_data):
    path = shared_data / "formats/meds-events/mimic_iv_demo_meds_events.parquet"
    cohort, events = Cohort(format="meds", path=path, codes=False), pl.read_parquet(path)
    stays = events.filter(pl.col("code").str.starts_with("HOSPITAL_ADMISSION"))
    pairs = stays.select("subject_id", start="time").join(
        events.drop_nulls("value")["subject_id", "time"], on="subject_id"
    )
    assert len(cohort) == len(stays) == 275
    expected = pairs.filter(pl.col("time") <= pl.col("start"), HAS_CLOCK)
    assert len(cohort.measurements.filter(HAS_CLOCK)) == len(expected)


@pytest.mark.parametrize("name", ["fhir-bulk", "fhir-bundles", "fhir-mimic"])
def test_fhir_counts(shared_data, name):
    path, resources = shared_data / "formats" / name, defaultdict(list)
    for file in path.rglob("*json.gz"):
        text = gzip.decompress(file.read_bytes()).decode()
        lines = map(json.loads, text.splitlines())
        for resource in (
            lines
            if "ndjson" in file.name
            else (entry["resource"] for entry in json.loads(text)["entry"])
        ):
            resources[resource.get("resourceType")].append(resource)
    cohort = Cohort(format="fhir", path=path, time="end", lookback="30d", codes=False)
    assert len(cohort) == len(resources["Encounter"])
    notes = [
        (note["subject"]["reference"], datetime.fromisoformat(note["date"]))
        for note in resources["DocumentReference"]
    ]
    ends = [
        (entry["subject"]["reference"], datetime.fromisoformat(entry["period"]["end"]))
        for entry in resources["Encounter"]
    ]
    assert len(cohort.notes) == sum(
        subject == patient and 0 <= (end - date).total_seconds() <= 30 * 86400
        for patient, end in ends
        for subject, date in notes
    )
    if results := sum(
        len(observation.get("component", [observation])) for observation in resources["Observation"]
    ):
        assert count_rows_read(cohort, "measurements") == results


@pytest.mark.parametrize(("name", "texts"), [("english", 200), ("french", 81)])
def test_brat_counts(shared_data, name, texts):
    directory = shared_data / f"formats/brat-{name}"
    documents = read_brat(directory)
    spans = sum((b"\n" + file.read_bytes()).count(b"\nT") for file in directory.glob("*.ann"))
    assert len(documents) == texts
    assert sum(len(document.spans) for document in documents) == spans


def test_dicom_samples_have_contrast_and_monochrome1_is_inverted(shared_data):
    directory = shared_data / "formats/dicom"
    images = {file.name: np.asarray(load_image(file), dtype=float) for file in directory.iterdir()}
    assert len(images) == 4 and all(image.std() > 20 for image in images.values())
    original = next(image for name, image in images.items() if name.startswith("1.2"))
    assert np.abs(images["Fake_MONOHR1.dcm"] + original - 255).max() <= 1


def test_spreadsheets_as_their_authors_saved_them(shared_data):
    directory = shared_data / "formats/spreadsheet-export"
    names = ["BT", "KTAS duration_min", "SBP", "NRS_pain"]
    ktas = Cohort(directory / "ktas.csv", features=names)
    assert len(ktas) == 1267 and ktas.variables.row(1) == (36.5, 3.95, 137, 2)
    unread = (directory / "ktas.csv").read_bytes().count(b";#BO")
    assert ktas.variables["NRS_pain"].null_count() >= unread > 0
    tcga = Cohort(directory / "tcga-cdr.xlsx", id="bcr_patient_barcode", features=["birth_days_to"])
    assert len(tcga) == 11160 and tcga.variables.item(0, 0) == -21496
