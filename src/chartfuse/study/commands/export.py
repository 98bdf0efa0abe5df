"""`chartfuse export`: predictions in the schema that meds-evaluation reads."""

import os
from pathlib import Path
from urllib.parse import quote

import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.outcomes.classification.meds import convert_to_meds, select_positive_rows
from chartfuse.parsing.conventions import Conventions
from chartfuse.parsing.times import read_times
from chartfuse.readers import read_cohort
from chartfuse.readers.tables import open_file
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Overrides
from chartfuse.runtime.storage import write_atomically
from chartfuse.study.overwrite_check import check_outputs
from chartfuse.study.study_file import Study, StudySource


def export_meds(
    predictions: str | os.PathLike[str],
    study: StudySource,
    out: str | os.PathLike[str],
    *,
    overrides: Overrides | None = None,
) -> list[Path]:
    """Write `predictions` in the MEDS schema, and return the paths of the files.

    `predictions` is the output directory of a run, or a file written by `run` or `predict`. `study`
    supplies the patients and the prediction times, and `overrides` sets its keys. Each method and
    binary label gets a file METHOD/LABEL.parquet in the directory `out`.
    """
    predictions_file = Path(predictions)
    if predictions_file.is_dir():
        predictions_file /= "predictions.csv"
    rows = select_positive_rows(_read_predictions(predictions_file), predictions_file)
    parsed_study = Study.read(study, overrides)
    cohort = read_cohort(parsed_study.data.without_events(), parsed_study.directory)
    rows = rows.join(_map_subjects(cohort), on="id", how="left", maintain_order="left")
    if cohort.is_repeated and "time" in rows.columns:
        rows = rows.with_columns(prediction_time=read_times(rows["time"], Conventions()).values)
    if rows["subject_id"].has_nulls():
        raise InputError(
            f"{predictions} has encounters that the study does not. Give their own study."
        )
    tables = {}
    for names, group in rows.group_by("method", "label", maintain_order=True):
        method, label = (quote(str(name), safe="").replace(".", "%2E") for name in names)
        tables[Path(out, method, f"{label}.parquet")] = convert_to_meds(group)
    check_outputs(tables, [predictions_file, parsed_study])
    for path, table in tables.items():
        with write_atomically(path) as temporary_path:
            table.write_parquet(temporary_path)
    return list(tables)


def _read_predictions(file: Path) -> pl.DataFrame:
    required_columns = ("id", "label", "predicted", "class", "probability")
    table = open_file(file, required_columns)
    for column in required_columns:
        table.require(column, "as `run` and `predict` write it")
    # Undo the apostrophe that keeps a spreadsheet from running "-12@2024" as a formula.
    rows = table.collect().with_columns(pl.col("id").str.replace(r"^'([=+\-@])", "$1"))
    if not table.find("method"):
        rows = rows.with_columns(method=pl.lit("model"))
    return rows


def _map_subjects(cohort: Cohort) -> pl.DataFrame:
    cohort = cohort.select_last_predictions()
    subjects = cohort.encounters.select(
        id=cohort.encounter_ids,
        subject_id=pl.col("patient").cast(pl.Int64, strict=False),
        prediction_time="time",
    )
    are_distinct = subjects["subject_id"].n_unique() == cohort.encounters["patient"].n_unique()
    if cohort.uses_offsets or any(column.has_nulls() for column in subjects) or not are_distinct:
        raise InputError(
            "MEDS needs a whole number for each patient and a prediction time that is a date. "
            "Check data.patient and data.time."
        )
    return subjects
