import tomllib
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage, generate_uid

import chartfuse as cf
from chartfuse.engines.settings import detect_default_preset
from chartfuse.runtime.errors import InputError
from tests.diagnostics import tables

INDICES = np.arange(60)
STARTS = pl.Series([datetime(2024, 1, 13, 6) + timedelta(days=n, minutes=7 * n) for n in range(60)])
ENCOUNTERS = pl.DataFrame({"visit": INDICES, "age": INDICES * 7 % 40, "died": INDICES % 3 // 2})


def run_init(directory, label="died", overrides=None, **named_tables):
    for name, table in named_tables.items():
        table.write_csv(directory / f"{name}.csv")
    text = cf.init(directory, label, directory, overrides=overrides).read_text()
    return tomllib.loads(text), text


def shift_starts(hours, pattern="%Y-%m-%d %H:%M"):
    return (STARTS + timedelta(hours=hours)).dt.strftime(pattern)


def make_results(**times):
    return pl.DataFrame({"visit": INDICES, "name": "Lactate", "value": INDICES % 5, **times})


@pytest.mark.parametrize(
    ("make_table", "label", "patient", "excluded"),
    [
        (
            tables.make_diabetes_table,
            "readmitted",
            "patient_nbr",
            {"encounter_id", "discharge_disposition_id", "time_in_hospital"},
        ),
        (tables.make_heart_failure_table, "DEATH_EVENT", None, {"time"}),
        (
            tables.make_icu_table,
            "died",
            "uniquepid",
            {
                *("patientunitstayid", "patienthealthsystemstayid", "hospitaldischargeoffset"),
                *("hospitaldischargetime24", "dischargeweight", "unitdischargeoffset"),
            },
        ),
    ],
)
def test_only_identifiers_and_later_columns_are_left_out(
    tmp_path, make_table, label, patient, excluded
):
    table = make_table()
    study, text = run_init(tmp_path, label, encounters=table)
    assert study["data"].get("patient") == patient
    assert set(table.columns) - {*study["data"]["features"], label, patient} == excluded
    assert all(f"Left out {name!r}: " in text for name in excluded - {study["data"].get("id")})


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"collected": shift_starts(-1), "released": shift_starts(48)}, "released"),
        ({"b": shift_starts(-1), "time": shift_starts(-3), "a": shift_starts(-2)}, "b"),
        ({"result_time": shift_starts(-2), "seen": shift_starts(-1), "run": "2030-01-01"}, "seen"),
        ({"taken": shift_starts(-1), "discharge_date": shift_starts(99)}, "taken"),
        ({"chartdate": shift_starts(-1, "%F"), "charttime": shift_starts(-1)}, "charttime"),
        ({"a": shift_starts(-2), "b": shift_starts(5).scatter(INDICES[5:], None)}, ["a", "b"]),
        (
            {"date": shift_starts(-1, "%d/%m/%Y"), "time": shift_starts(-1, "%H:%M")},
            {"column": "date", "clock": "time"},
        ),
        (
            {
                "drawn_date": shift_starts(-2, "%Y%m%d"),
                "done_date": shift_starts(5, "%Y%m%d"),
                "done_time": shift_starts(5, "%H%M"),
                "drawn_time": shift_starts(-2, "%H:%M"),
            },
            {"column": "done_date", "clock": "done_time"},
        ),
    ],
)
def test_an_event_is_known_from_the_latest_of_its_times(tmp_path, times, expected):
    encounters = ENCOUNTERS.with_columns(admitted=shift_starts(0))
    study, _ = run_init(tmp_path, encounters=encounters, labs=make_results(**times))
    assert study["data"]["measurements"]["time"] == expected


def test_the_prediction_date_and_clock_are_joined_so_the_rest_of_the_day_is_not_read(tmp_path):
    encounters = ENCOUNTERS.with_columns(
        admitted=shift_starts(0, "%F"),
        discharged=shift_starts(50, "%F"),
        discharge_time=shift_starts(50, "%H:%M"),
        admit_time=shift_starts(0, "%I:%M %p"),
    )
    labs = pl.concat([make_results(time=shift_starts(hours)) for hours in (-1, 2)])
    study, _ = run_init(tmp_path, encounters=encounters, labs=labs)
    assert study["data"]["time"] == {"column": "admitted", "clock": "admit_time"}
    assert study["data"]["features"] == ["age"]
    assert cf.check(tmp_path).modalities["measurements"].items == 60


def write_dicom(path):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = SecondaryCaptureImageStorage, generate_uid()
    dataset.set_pixel_data(np.eye(8, dtype=np.uint8), "MONOCHROME2", 8)
    dataset.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize(
    ("template", "write_file"),
    [
        ("DICOM/IM{:06}", write_dicom),
        ("chest films/1.2.840.{}", lambda path: Image.new("L", (8, 8)).save(path, "PNG")),
    ],
)
def test_paths_without_a_suffix_are_images_if_their_files_are(tmp_path, template, write_file):
    paths = [template.format(n) for n in INDICES]
    (tmp_path / paths[0]).parent.mkdir()
    for path in paths:
        write_file(tmp_path / path)
    encounters = ENCOUNTERS.with_columns(
        image_id=pl.Series(paths), lost=pl.format("DICOM/XX{}", "visit")
    )
    scans = pl.DataFrame({"visit": INDICES, "file": paths})
    study, text = run_init(tmp_path, encounters=encounters, scans=scans)
    assert study["data"]["image"] == ["image_id"] and "text" not in study["data"]
    assert study["data"]["images"] == {"path": "scans.csv", "image": "file"}
    assert "Left out 'lost': paths, but no images" in text


@pytest.mark.parametrize("preset", [None, "tiny"])
def test_the_preset_is_written_unless_the_user_sets_it(tmp_path, preset):
    overrides = {"models.preset": preset} if preset else None
    study, _ = run_init(tmp_path, overrides=overrides, encounters=ENCOUNTERS)
    assert study["models"] == {"preset": preset or detect_default_preset()}


def test_force_does_not_replace_a_table(tmp_path):
    ENCOUNTERS.write_csv(table := tmp_path / "encounters.csv")
    with pytest.raises(InputError, match="is not a study file"):
        cf.init(table, "died", table, force=True)
    assert pl.read_csv(table).equals(ENCOUNTERS)


def test_a_totals_row_does_not_hide_the_id(tmp_path):
    totals = ENCOUNTERS.sum().with_columns(visit=None)
    study, _ = run_init(
        tmp_path, encounters=pl.concat([ENCOUNTERS, totals], how="vertical_relaxed")
    )
    assert (study["data"]["id"], study["data"]["features"]) == ("visit", ["age"])
