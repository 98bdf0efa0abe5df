"""MIMIC-IV: its admissions or ICU stays, and the tables that describe them."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import polars as pl

from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.parsing.times import read_times
from chartfuse.readers.files import File, get_stem
from chartfuse.readers.settings import DataSettings
from chartfuse.readers.source import Source
from chartfuse.readers.standards.admissions import (
    add_admission_history,
    add_length_of_stay,
    get_replaced_columns,
    is_planned,
)
from chartfuse.readers.standards.extract import StandardExtract
from chartfuse.readers.standards.mimic.events import (
    build_event_mappings,
    build_note_mappings,
    open_xrays,
)
from chartfuse.readers.tables import Table, is_table, open_file
from chartfuse.readers.tables.frames import open_frame

_ADMISSION_COLUMNS = (
    "subject_id hadm_id admittime dischtime deathtime? edregtime? admission_type? insurance? race? "
    "admission_location? language? marital_status? discharge_location? hospital_expire_flag?"
)
_PATIENT_COLUMNS = "subject_id gender anchor_age anchor_year anchor_year_group? dod?"
_ICU_STAY_COLUMNS = "hadm_id stay_id first_careunit? last_careunit? intime outtime"
_DEATH_FOLLOW_UP = timedelta(days=365)


def matches_format(path: Path, files: list[File]) -> bool:
    """Return whether `files`, the contents of `path`, include the core tables of MIMIC-IV."""
    tables = {get_stem(file): file for file in files if is_table(file)}
    has_core_tables = {"admissions", "patients"} <= tables.keys()
    return has_core_tables and bool(open_file(tables["patients"]).find("anchor_age"))


def open_source(path: Path, data: DataSettings, study_directory: Path) -> Source:
    """Open MIMIC-IV at `path`. `data.xrays` is relative to `study_directory`."""
    extract = StandardExtract(path, data, "subject_id")
    admissions = add_admission_history(_read_admissions(extract))
    encounters = _read_icu_stays(extract, admissions) if data.unit == "icu-stay" else admissions
    key = "stay_id" if data.unit == "icu-stay" else "hadm_id"
    encounters = add_length_of_stay(encounters).with_columns(id=key).sort("patient", "start", "id")
    stays = admissions.select("hadm_id", admitted="start", discharged="end")
    open_tabular_events = extract.bind_mappings(
        [*build_event_mappings(extract, stays), *build_note_mappings(data, stays)]
    )

    def open_events(modality: str, patients: pl.Series) -> Iterator[Table]:
        if modality == "images":
            return open_xrays(extract, study_directory, patients)
        return open_tabular_events(modality, patients)

    encounters = encounters.drop(get_replaced_columns(data))
    defaults = {"id": key, "patient": "subject_id"}
    return Source(
        open_frame(encounters, f"{path} (encounters)"), open_events, defaults, extract.flow
    )


def _read_admissions(extract: StandardExtract) -> pl.DataFrame:
    patients = extract.read_table("patients", _PATIENT_COLUMNS).drop(LINE_COLUMN)
    patients = patients.with_columns(
        dod=read_times(patients["dod"], extract.data.conventions).values
    )
    admissions = extract.read_table("admissions", _ADMISSION_COLUMNS).drop(LINE_COLUMN)
    year, age = (
        pl.col(name).cast(pl.Int64, strict=False) for name in ("anchor_year", "anchor_age")
    )
    death_at_discharge = pl.when(pl.col("hospital_expire_flag") == "1").then("dischtime")
    return (
        admissions.join(patients, on="subject_id", how="left")
        .with_columns(
            patient="subject_id",
            start="admittime",
            # Some discharges after a death are dated midnight, hours before it.
            end=pl.max_horizontal("dischtime", "deathtime"),
            arrival=pl.min_horizontal("edregtime", "admittime"),
            death=pl.coalesce(
                pl.coalesce("deathtime", death_at_discharge).min().over("subject_id"), "dod"
            ),
            follow_up_until=pl.col("dischtime").max().over("subject_id") + _DEATH_FOLLOW_UP,
            age=age + pl.col("admittime").dt.year() - year,
            sex="gender",
            planned=is_planned(pl.col("admission_type")),
        )
        .drop("gender", "anchor_age", "anchor_year", "dod", "deathtime")
    )


def _read_icu_stays(extract: StandardExtract, admissions: pl.DataFrame) -> pl.DataFrame:
    stays = extract.read_table("icustays", _ICU_STAY_COLUMNS).drop(LINE_COLUMN)
    return stays.join(admissions, on="hadm_id").with_columns(
        start="intime",
        end="outtime",
        hospital_end="end",
        # A return to the ICU is unplanned, even during an elective admission.
        planned=pl.col("planned") * (pl.col("intime") == pl.col("intime").min().over("hadm_id")),
    )
