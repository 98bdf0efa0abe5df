"""OMOP CDM 5.3 and 5.4: visits, with the person's measurements, notes and codes."""

from pathlib import Path

import polars as pl

from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.readers.files import File, get_directory_name, get_stem
from chartfuse.readers.settings import DataSettings
from chartfuse.readers.source import Source
from chartfuse.readers.standards.admissions import (
    MIN_UNCLASSIFIED_STAY,
    add_admission_history,
    add_length_of_stay,
    get_replaced_columns,
    is_planned,
)
from chartfuse.readers.standards.extract import StandardExtract
from chartfuse.readers.standards.omop.concepts import Concepts
from chartfuse.readers.standards.omop.events import build_event_mappings
from chartfuse.readers.standards.omop.timing import (
    add_follow_up,
    get_death_time,
    get_earliest_time,
    get_latest_time,
    get_time_columns,
)
from chartfuse.readers.tables import is_table
from chartfuse.readers.tables.frames import open_frame

_VISIT_COLUMNS = (
    "visit_occurrence_id person_id visit_concept_id visit_source_value? "
    "visit_source_concept_id? admitting_source_value? admitted_from_source_value? "
    f"{get_time_columns('visit_start')} {get_time_columns('visit_end')}"
)
_PERSON_COLUMNS = (
    "person_id year_of_birth month_of_birth? day_of_birth? gender_concept_id? "
    "gender_source_value? race_concept_id? race_source_value?"
)
# Inpatient visits, with those in intensive, critical, cardiac and psychiatric care.
_INPATIENT_CONCEPTS = ("9201", "262", "8717", "32037", "581379", "581383", "8971")
# A hospital's emergency room, observation room and day surgery.
_ADMISSION_ROUTES = ("8870", "581385", "8883")


def matches_format(path: Path, files: list[File]) -> bool:
    """Return whether `files`, the contents of `path`, include the core tables of OMOP."""
    names = {get_stem(file) for file in files if is_table(file)} | set(
        map(get_directory_name, files)
    )
    return {"person", "visit_occurrence"} <= names


def open_source(path: Path, data: DataSettings, study_directory: Path) -> Source:
    """Open the OMOP tables at `path` with the settings `data`."""
    extract = StandardExtract(path, data, "person_id")
    concepts = Concepts(extract)
    visits = add_follow_up(_read_visits(extract, concepts), extract)
    visits = add_length_of_stay(add_admission_history(visits))
    return Source(
        open_frame(visits.drop(get_replaced_columns(data)), f"{path} (visits)"),
        extract.bind_mappings(build_event_mappings(data, concepts, visits)),
        {"id": "visit_occurrence_id", "patient": "person_id"},
        extract.flow,
    )


def _read_visits(extract: StandardExtract, concepts: Concepts) -> pl.DataFrame:
    deaths = extract.read_optional_table("death", f"person_id {get_time_columns('death')}")
    visits = (
        extract.read_table("visit_occurrence", _VISIT_COLUMNS)
        .join(
            extract.read_table("person", _PERSON_COLUMNS).drop(LINE_COLUMN),
            on="person_id",
            how="left",
        )
        .join(
            deaths.group_by("person_id").agg(death=get_death_time().min()),
            "person_id",
            how="left",
        )
        .sort(LINE_COLUMN)
    )
    # A date-only start is 00:00. The end of the day would make its results known on admission.
    start = get_earliest_time("visit_start")
    year, month, day = (
        pl.col(f"{part}_of_birth").cast(pl.Int64, strict=False) for part in ("year", "month", "day")
    )
    before_birthday = start.dt.strftime("%m%d").cast(pl.Int64) < month * 100 + day.fill_null(1)
    setting = pl.col("visit_concept_id")
    is_long = get_earliest_time("visit_end") - start >= MIN_UNCLASSIFIED_STAY
    is_inpatient = setting.is_in(_INPATIENT_CONCEPTS) | (setting.is_in(_ADMISSION_ROUTES) & is_long)
    admission_type = pl.concat_str(
        pl.selectors.matches("^(visit|admit).*_source_value$"),
        concepts.get_names(visits["visit_source_concept_id"]),
        separator=" ",
        ignore_nulls=True,
    )
    return visits.select(
        "visit_occurrence_id",
        "person_id",
        "visit_concept_id",
        "visit_source_value",
        "death",
        id="visit_occurrence_id",
        patient="person_id",
        start=start,
        end=get_latest_time("visit_end"),
        age=start.dt.year() - year - before_birthday.fill_null(False).cast(pl.Int64),
        sex=pl.coalesce(concepts.get_names(visits["gender_concept_id"]), "gender_source_value"),
        race=pl.coalesce(concepts.get_names(visits["race_concept_id"]), "race_source_value"),
        type=pl.coalesce(concepts.get_names(visits["visit_concept_id"]), "visit_concept_id"),
        inpatient=is_inpatient.fill_null(False).cast(pl.Int8),
        planned=is_planned(admission_type),
    )
