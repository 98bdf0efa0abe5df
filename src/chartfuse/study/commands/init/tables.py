"""Drafting a study for a table of encounters, and any tables of events beside it."""

from dataclasses import replace
from pathlib import Path

from chartfuse.cohort import column_names
from chartfuse.cohort.raw_encounter_table import RawEncounterTable
from chartfuse.diagnostics.column_names import ENCOUNTER_NAME, PATIENT_NAME
from chartfuse.diagnostics.patients import find_patient_columns, read_group_keys
from chartfuse.parsing.conventions import Conventions
from chartfuse.readers import DataSettings
from chartfuse.readers.files import list_files
from chartfuse.readers.settings import TableSettings
from chartfuse.readers.tables import Table, is_table, open_file
from chartfuse.readers.tables.raw_table import read_raw_table
from chartfuse.readers.tables.summary_rows import drop_summary_rows
from chartfuse.runtime.errors import InputError, suggest_name
from chartfuse.study.commands.init.columns import (
    SourceColumn,
    choose_prediction_time,
    find_by_name,
    list_columns,
)
from chartfuse.study.commands.init.draft import StudyDraft
from chartfuse.study.commands.init.events import draft_events, infer_modality
from chartfuse.study.commands.init.inputs import (
    draft_inputs,
    draft_task,
    draft_validation_and_methods,
)
from chartfuse.study.commands.init.offsets import find_prediction_offsets
from chartfuse.study.commands.init.time_to_event import draft_time_to_event


def draft_tabular_study(draft: StudyDraft, source: Path, labels: list[str]) -> None:
    """Fill `draft` with a study of `labels` for `source`, a table or a directory of tables."""
    conventions = DataSettings.parse(
        draft.get_table("data") | {"encounters": "?"}, "--set"
    ).conventions
    options = TableSettings.parse(draft.overrides.get("data", {}).pop("encounters", {}), "--set")
    tables = _open_tables(draft, source, labels, options)
    encounters_path = _find_label_table(tables, labels[0], source)
    encounters = drop_summary_rows(read_raw_table(tables.pop(encounters_path), conventions))
    labels = [encounters.get_cells(name, "--label").name for name in labels]
    samples = {
        path: _read_sample(table, encounters.conventions, (draft.directory, path.parent))
        for path, table in tables.items()
    }
    if unlabelled_path := _find_unlabelled_encounters(encounters, labels, samples):
        draft.set_key(
            "data", "labels", draft.format_path(encounters_path), "Joined to the encounters."
        )
        encounters_path, encounters = (
            unlabelled_path,
            drop_summary_rows(read_raw_table(tables[unlabelled_path], conventions)),
        )
        del samples[unlabelled_path]
    entry = options.model_dump(exclude_none=True) | {"path": draft.format_path(encounters_path)}
    draft.set_key("data", "encounters", entry if len(entry) > 1 else entry["path"])
    columns = list_columns(encounters.frame, (draft.directory, encounters_path.parent))
    label_columns, labels = labels, draft_time_to_event(draft, labels, columns)
    columns = [column for column in columns if column.name not in label_columns]
    patient_columns = find_patient_columns(encounters.frame, label_columns)
    key_columns = _draft_key_columns(draft, encounters, columns, samples, patient_columns)
    draft_events(draft, samples, encounters, label_columns)
    if source.is_dir() and (annotation_file := next(source.glob("*/*.ann"), None)):
        draft.set_key(
            "data", "entities", draft.format_path(annotation_file.parent), "BRAT annotations."
        )
    draft_task(draft, labels, draft.read_cohort())
    draft_inputs(
        draft, [column for column in columns if column.name not in key_columns], patient_columns
    )
    draft_validation_and_methods(draft, columns)


def _open_tables(
    draft: StudyDraft, source: Path, labels: list[str], options: TableSettings
) -> dict[Path, Table]:
    if source.is_file() and source.suffix.lower() != ".zip":
        return {source: open_file(source, labels, options)}
    tables = {}
    for file in list_files(source, depth=1):
        if is_table(file) and isinstance(file, Path):
            try:
                tables[file] = open_file(file, labels)
            except InputError as error:
                draft.add_comments("data", f"Not used: {error}")
    if not tables:
        raise InputError(
            f"{source} holds no table that can be read (CSV, TSV, Excel, Parquet or JSON Lines), "
            "and is not MIMIC-IV, OMOP, MEDS or FHIR. " + " ".join(draft.comments.get("data", ()))
        )
    return tables


def _find_label_table(tables: dict[Path, Table], label: str, source: Path) -> Path:
    """Return the path of the widest of `tables` that has the column `label`."""
    if paths := [path for path, table in tables.items() if table.find(label)]:
        return max(paths, key=lambda path: len(tables[path].columns))
    columns = [column for table in tables.values() for column in table.columns]
    raise InputError(f"{source} has no column {label!r} (--label). {suggest_name(label, columns)}")


def _read_sample(
    table: Table, conventions: Conventions, directories: tuple[Path, ...]
) -> list[SourceColumn]:
    first_batch = next(table.read_batches(table.columns))
    if first_batch.is_empty():
        return []
    return list_columns(
        read_raw_table(replace(table, read=lambda _: iter([first_batch])), conventions).frame,
        directories,
    )


def _find_unlabelled_encounters(
    label_table: RawEncounterTable, labels: list[str], samples: dict[Path, list[SourceColumn]]
) -> Path | None:
    """Return the path of the encounters table, if `label_table` holds only a key and labels."""
    other_columns = [
        column for column in list_columns(label_table.frame) if column.name not in labels
    ]
    if len(other_columns) != 1:
        return None
    for path, columns in samples.items():
        key = find_by_name(columns, f"{PATIENT_NAME}|{ENCOUNTER_NAME}")
        has_shared_key = column_names.find_column(
            other_columns[0].name, [column.name for column in columns]
        )
        if (
            has_shared_key
            and key
            and any(column.is_key for column in columns)
            and infer_modality(path, columns) is None
        ):
            return path
    return None


def _draft_key_columns(
    draft: StudyDraft,
    encounters: RawEncounterTable,
    columns: list[SourceColumn],
    samples: dict[Path, list[SourceColumn]],
    patient_columns: list[str],
) -> set[str]:
    """Infer id, patient and time, and return their columns."""
    linked_names = [column.name for sample in samples.values() for column in sample]
    keys = [
        column
        for column in columns
        if column.is_key and not (column.is_time or column.is_clock or column.is_image)
    ]
    keys.sort(key=lambda column: column_names.find_column(column.name, linked_names) is None)
    key = find_by_name(keys, ENCOUNTER_NAME, PATIENT_NAME)
    key = key or next((column for column in keys if column.is_identifier), None)
    draft.set_key("data", "id", key and key.name, "It is different in every row.")
    unique_patient = find_by_name([column for column in keys if column is not key], PATIENT_NAME)
    patient = patient_columns[0] if patient_columns else unique_patient and unique_patient.name
    if patient and read_group_keys(encounters.frame[patient]).has_nulls():
        draft.add_comments(
            "data",
            f"{patient!r} identifies patients, but has empty cells. Without data.patient, rows "
            "are grouped by it all the same, and each empty cell counts as another patient.",
        )
    elif patient:
        reason = "It identifies patients. A patient stays on one side of a split."
        draft.set_key("data", "patient", patient, reason)
    elif not (key and key.matches_name(PATIENT_NAME)):
        draft.add_comments("data", 'If a patient can have several rows, add patient = "COLUMN".')
    if offsets := find_prediction_offsets(columns):
        draft.set_key("data", "time", offsets.setting, "By its name. Nothing later is read.")
    elif "time" not in draft.get_table("data"):
        time = choose_prediction_time(columns, encounters.conventions)
        draft.set_key("data", "time", time, "The earliest time of each row. Nothing later is read.")
    data = DataSettings.parse(draft.get_table("data"), "the study")
    key_columns = [*data.key_columns.values(), data.time and data.time.clock]
    return {encounters.get_cells(name, "--set").name for name in key_columns if name}
