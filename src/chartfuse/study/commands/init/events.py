"""Drafting the tables of notes, measurements, codes and images, and the times that they need."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from chartfuse.cohort import column_names
from chartfuse.cohort.raw_encounter_table import RawEncounterTable
from chartfuse.readers import DataSettings
from chartfuse.readers.builder.event_cells import ROLES, get_default_column
from chartfuse.readers.builder.time_columns import get_time_roles
from chartfuse.readers.settings import EventSettings
from chartfuse.study.commands.init.columns import (
    SourceColumn,
    TimeSetting,
    choose_event_times,
    find_by_name,
)
from chartfuse.study.commands.init.draft import StudyDraft
from chartfuse.study.commands.init.offsets import Offsets, choose_prediction_offset, find_offsets
from chartfuse.study.commands.init.wide import explain_non_tests, is_wide_table

_ROLE_NAME_PATTERNS = {
    "text": (r"text", r"(\w+_)?(text|note|report|body|content|narrative|texte)"),
    "name": (
        r"name",
        r"(test|lab|component|item|analyte|measurement|variable|label|loinc)(_name)?",
    ),
    "value": (r"value", r"(\w+_)?(value|valuenum|result|valeur)"),
    "code": (r"code", r"(\w+_)?(code|icd\w*|dx|cpt|atc)"),
    "unit": (r"(\w+_)?(units?|uom|valueuom|unite|unité)",),
    "low": (r"(\w+_)?(low|lower)",),
    "high": (r"(\w+_)?(high|upper)",),
    "kind": (r"kind", r"(\w+_)?(type|category|class|view|modality)"),
    "note_id": (r"(note|document|doc|report)_?id",),
    "line": (r"line(_(number|num|no|nr))?",),
    "description": (r"(\w+_)?(description|title|display)",),
    "report": (r"report",),
}


@dataclass(frozen=True)
class _EventTable:
    path: Path
    modality: str
    owners: SourceColumn
    columns: list[SourceColumn]
    """The columns other than the identifiers and the chosen times."""
    times: list[TimeSetting]
    offsets: list[Offsets]
    """The columns behind `times`, if they are not dates."""
    is_wide: bool


def draft_events(
    draft: StudyDraft,
    samples: dict[Path, list[SourceColumn]],
    encounters: RawEncounterTable,
    labels: list[str],
) -> None:
    """Add to `draft` each table of `samples` that links to `encounters`.

    `samples` holds the first rows of each table, by path. No column that is named like one of
    `labels` becomes a test.
    """
    tables = [
        table
        for path, columns in samples.items()
        if (table := _inspect_table(draft, path, columns, encounters))
    ]
    _draft_prediction_offset(draft, tables)
    entries_by_modality: dict[str, list[Any]] = {}
    data = DataSettings.parse(draft.get_table("data"), "the study")
    for table in tables:
        if problem := _explain_unusable(table, data, labels):
            draft.add_comments("data", f"Not used: {table.path.name}. {problem}")
        else:
            entry = _build_entry(draft, table, labels)
            entries_by_modality.setdefault(table.modality, []).append(entry)
    for modality, entries in entries_by_modality.items():
        is_timed = any(isinstance(entry, dict) and "time" in entry for entry in entries)
        reason = "A row is known from the latest of its times." * is_timed
        draft.set_key("data", modality, entries[0] if len(entries) == 1 else entries, reason)


def _inspect_table(
    draft: StudyDraft, path: Path, columns: list[SourceColumn], encounters: RawEncounterTable
) -> _EventTable | None:
    """Return the table at `path` with its `columns`, or None with a comment if it has no events."""
    data = draft.get_table("data")
    key_names = [data[key] for key in ("id", "patient") if key in data]
    keys = [
        column
        for name in key_names
        for column in columns
        if column_names.find_column(column.name, [name])
    ]
    if not keys:
        missing = " or ".join(key_names) or "id"
        draft.add_comments("data", f"Not used: {path.name}, which has no column {missing}.")
        return None
    columns = [column for column in columns if column not in keys]
    times = choose_event_times(columns, encounters.frame.columns, encounters.conventions)
    offsets = [] if times else find_offsets(columns, encounters.frame.columns)
    time_names = [*get_time_roles(EventSettings.parse({"time": times}, "init").time).values()]
    time_names += [entry.column.name for entry in offsets]
    columns = [column for column in columns if column.name not in time_names]
    modality = infer_modality(path, columns)
    is_wide = not modality and bool(time_names) and is_wide_table(keys[0], columns)
    if not (modality or is_wide):
        draft.add_comments(
            "data", f"Not used: {path.name}. It is not notes, results, codes or images."
        )
        return None
    times += [entry.setting for entry in offsets]
    return _EventTable(path, modality or "measurements", keys[0], columns, times, offsets, is_wide)


def _draft_prediction_offset(draft: StudyDraft, tables: list[_EventTable]) -> None:
    """Set a prediction time that counts from the encounter's start, if `tables` have offsets."""
    events = [
        pl.DataFrame({"owner": table.owners.cells, "hours": table.offsets[0].hours})
        for table in tables
        if table.offsets and table.offsets[0].unit
    ]
    time = draft.get_table("data").get("time")
    if not events or (isinstance(time, dict) and "unit" in time):
        return
    offset, reason = choose_prediction_offset(pl.concat(events))
    has_dates = any(table.times and not table.offsets for table in tables)
    if time and offset != "0h":
        start = time if isinstance(time, dict) else {"column": time}
        draft.set_key("data", "time", start | {"offset": offset}, reason)
    elif not has_dates:
        draft.set_key("data", "time", offset, reason)


def _explain_unusable(table: _EventTable, data: DataSettings, labels: list[str]) -> str | None:
    """Return why `table` cannot be read under `data` in a study of `labels`, or None."""
    time, is_by_id = data.time, column_names.find_column(data.id or "", [table.owners.name])
    if table.offsets and not table.offsets[0].unit:
        setting = f'time = {{ column = "{table.offsets[0].column.name}", unit = "min" }}'
        return f"Its offsets have no unit. Add it under {table.modality}, with one: {setting}"
    if table.offsets and not (time and (time.uses_offsets or time.duration)):
        return 'Its offsets need a prediction time that counts from the start: time = "24h".'
    if table.times and not table.offsets and data.uses_offsets:
        return "It has dates, and the prediction time is an offset."
    if table.is_wide and len(explain_non_tests(table.columns, labels)) == len(table.columns):
        return "None of its columns is a test."
    if not time and data.id and not is_by_id:
        return "Linking by patient needs a time."
    return None


def infer_modality(path: Path, columns: list[SourceColumn]) -> str | None:
    """Return the modality of the table at `path` from its `columns`, or None if it has none."""
    for modality in ("images", "measurements", "notes", "codes"):
        roles = _assign_roles(modality, columns)
        has_required_roles = set(ROLES[modality][0]) <= roles.keys()
        # A column of codes may have long descriptions; a table of encounters may have notes.
        if has_required_roles and (modality != "notes" or _is_notes(path, columns)):
            return modality
    return None


def _is_notes(path: Path, columns: list[SourceColumn]) -> bool:
    has_text_column = find_by_name(columns, *_ROLE_NAME_PATTERNS["text"]) is not None
    return "note" in path.name.lower() or (has_text_column and len(columns) <= 8)


def _assign_roles(modality: str, columns: list[SourceColumn]) -> dict[str, str]:
    """Return, by role of `modality`, the name of the one of `columns` that fills it."""
    roles: dict[str, str] = {}
    for role in (*ROLES[modality][0], *ROLES[modality][1]):
        candidates = [
            column
            for column in columns
            if column.name not in roles.values() and not (column.is_time or column.is_clock)
        ]
        if role == "image":
            column = next((column for column in candidates if column.is_image), None)
        else:
            column = find_by_name(candidates, *_ROLE_NAME_PATTERNS[role])
        if role == "text" and not (column and column.matches_name("text")):
            column = next((text for text in (column, *candidates) if text and text.is_text), column)
        if column:
            roles[role] = column.name
    return roles


def _build_entry(draft: StudyDraft, table: _EventTable, labels: list[str]) -> Any:
    """Return the study file's entry for `table`: its path, with any keys that are not default."""
    path, times = table.path, table.times
    if "time" in draft.get_table("data") and not times:
        draft.add_comments(
            "data",
            f"{path.name} has no times, so none of it is read. If all of it was known at the "
            f'prediction time: {table.modality} = {{ path = "...", known = true }}',
        )
    keys: dict[str, Any]
    if table.is_wide:
        keys = {"wide": True}
        if reasons := explain_non_tests(table.columns, labels):
            keys["columns"] = [
                column.name for column in table.columns if column.name not in reasons
            ]
        draft.add_comments(
            "data", *(f"Left out {name!r} of {path.name}: {reasons[name]}." for name in reasons)
        )
    else:
        keys = {
            role: name
            for role, name in _assign_roles(table.modality, table.columns).items()
            if column_names.normalize_column_name(name) != get_default_column(role)
        }
    if times and times != ["time"]:
        keys["time"] = times[0] if len(times) == 1 else times
    return {"path": draft.format_path(path), **keys} if keys else draft.format_path(path)
