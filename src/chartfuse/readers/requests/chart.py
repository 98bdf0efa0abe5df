"""Reading a JSON chart as the tables of a study with one encounter."""

import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from chartfuse.cohort import Cohort, column_names, table_schemas
from chartfuse.cohort.cohort import MODALITIES
from chartfuse.cohort.flow import FlowStep
from chartfuse.cohort.raw_encounter_table import RawEncounterTable
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.parsing.durations import parse_duration
from chartfuse.readers.builder.cohort_builder import build_cohort
from chartfuse.readers.builder.repetition import START_COLUMN
from chartfuse.readers.builder.scoring import parse_layout
from chartfuse.readers.images import UndecodableImageError, load_image
from chartfuse.readers.requests.fields import FieldChecker, FieldProblem, InvalidFieldsError
from chartfuse.readers.requests.schemas import ChartRequest, RequestImage, RequestNote, format_cell
from chartfuse.readers.settings import EventSettings, OffsetColumn, TimeColumn, TimeSettings
from chartfuse.readers.source import Feed, Source
from chartfuse.readers.tables import Table
from chartfuse.runtime.errors import InputError, suggest_name

Rows = list[dict[str, Any]]
_TIME_COLUMN, _LOOKBACK_COLUMN = "prediction time", "lookback start"
_OFFSET_UNIT = "s"
_REQUIRED_COLUMNS = ("text", "value", "kind")


class ChartReader:
    """Reads charts for a model that has the input `schema` and reads `modalities`.

    `spellings` give the letter case of each variable's categories, for messages.
    """

    def __init__(
        self,
        schema: InputSchema,
        modalities: Collection[str],
        spellings: Mapping[str, Mapping[str, str]] | None = None,
    ) -> None:
        self._schema, self._modalities, self._spellings = schema, modalities, spellings or {}
        self._layout = layout = parse_layout(self._schema)
        self._data = layout.model_copy(
            update=dict.fromkeys(("format", "id", "patient", "time", "lookback"))
            | {"derive": {}, "features": (), "text": (), "image": ()}
        )
        self._column_kinds = {"notes": layout.text, "images": layout.image}

    def read(self, chart: ChartRequest, directory: Path, *, is_strict: bool = False) -> Cohort:
        """Return `chart` as a cohort of one. Its images are written to `directory`.

        Raise InvalidFieldsError if it is empty or has invalid fields. `FieldChecker` describes
        `is_strict`.
        """
        paths = [_write_image(image, directory) for image in chart.images]
        checker = FieldChecker(self._schema, self._data.conventions, is_strict, self._spellings)
        problems = [
            *checker.check_variables(self._match_variables(chart.variables, [])),
            *self._check_measurements(chart, checker),
            *(
                FieldProblem(("codes", index, "code"), "Enter the code, or remove this row.")
                for index, row in enumerate(chart.codes)
                if is_strict and not row.code.strip()
            ),
            *_check_images(paths),
        ]
        if problems:
            raise InvalidFieldsError(problems)
        cohort = self._build_cohort(chart, paths)
        if chart.is_empty or (is_strict and is_blank(cohort, self._modalities)):
            message = "The chart is empty. Enter at least one thing that is known of the patient."
            raise InvalidFieldsError([FieldProblem((), message)])
        return cohort

    def _check_measurements(self, chart: ChartRequest, checker: FieldChecker) -> list[FieldProblem]:
        """Return the problems of the rows that are read: a later row must change nothing."""
        rows = dict(enumerate(chart.measurements)) if "measurements" in self._modalities else {}
        problems = checker.check_measurements(rows)
        if not problems or checker.is_strict:
            return problems
        # The cohort keeps no row's index, so a copy of the chart has it as each row's result.
        markers = [
            row.model_copy(update={"value": f"index {index}", "low": None, "high": None})
            for index, row in rows.items()
        ]
        probe = chart.model_copy(update={"measurements": markers, "variables": {}, "images": []})
        kept = set(self._build_cohort(probe, []).measurements["text"])
        return checker.check_measurements({i: rows[i] for i in rows if f"index {i}" in kept})

    def _build_cohort(self, chart: ChartRequest, image_paths: Sequence[Path]) -> Cohort:
        """Return `chart`, whose images are at `image_paths`, without a check of its fields."""
        flow: list[FlowStep] = []
        events = self._list_events(chart, image_paths)
        row_times = {row.get("time") for rows in events.values() for row in rows} - {None, ""}
        seconds = _convert_offsets({*row_times, chart.time, chart.since} - {None})
        unit, rule = _OFFSET_UNIT if seconds else None, self._layout.time
        time, since = seconds.get(chart.time, chart.time), seconds.get(chart.since, chart.since)
        is_repeated = bool(rule and rule.every)
        if is_repeated and (time is None or not (unit or chart.start)):
            raise InputError(
                "time: the model reads the time since the encounter's start. Give time as an "
                'offset such as "17h", or give both time and start as dates.'
            )
        if unit and time is None and rule and not rule.column:
            time = str(int(rule.duration.total_seconds()))
        if unit:
            events = {
                name: [row | {"time": seconds.get(row.get("time"))} for row in rows]
                for name, rows in events.items()
            }
        cells = self._match_variables(chart.variables, flow)
        cells |= {_TIME_COLUMN: time, _LOOKBACK_COLUMN: since}
        if is_repeated:
            cells[START_COLUMN] = chart.start
        column_time = None if is_repeated else time
        feeds = [x for item in events.items() for x in self._make_feeds(*item, column_time, unit)]
        table = _make_table("The chart", [cells], cells)
        encounters = RawEncounterTable(
            table.name, next(table.read(table.columns)), self._data.conventions
        )
        source = Source(table, flow=flow, feeds=feeds, raw_encounters=encounters)
        settings = self._get_time_settings(time, since, unit, is_dated=bool(row_times))
        data = self._data.model_copy(update=settings)
        cohort = build_cohort(source, data, Path(), self._schema)
        encounter_id = "" if chart.id is None else str(chart.id)
        has_entities = any(note.entities for note in chart.notes)
        return replace(
            cohort,
            encounters=cohort.encounters.with_columns(
                id=pl.lit(encounter_id), patient=pl.lit(encounter_id)
            ),
            faults=dict.fromkeys([encounter_id] * len(cohort.faults), *cohort.faults.values()),
            annotated=all(note.entities is not None for note in chart.notes),
            entities=_read_entities(chart.notes, cohort.notes) if has_entities else cohort.entities,
        )

    def _match_variables(
        self, variables: Mapping[str, Any], flow: list[FlowStep]
    ) -> dict[str, Any]:
        """Return a cell for each column of the model. A name that the model lacks is refused."""
        cells = dict.fromkeys(self._schema.variable_columns)
        if not cells:
            flow.append(FlowStep("variables", "the model reads none", len(variables)))
            return {}
        for name, value in variables.items():
            if (column := name if name in cells else column_names.find_column(name, cells)) is None:
                raise InputError(
                    f"variables: the model reads no {name!r}. {suggest_name(name, cells)}"
                )
            cells[column] = value
        return cells

    def _get_time_settings(
        self, time: str | None, since: str | None, unit: str | None, is_dated: bool
    ) -> dict[str, Any]:
        """Return the settings for a chart's `time` and `since`, which are offsets with a `unit`.

        `is_dated` says whether any of its rows has a time.
        """
        rule, lookback = self._layout.time, self._layout.lookback
        if time is None:
            if is_dated and (rule or since):
                hint = f", {rule.describe_rule()}," if rule else ""
                raise InputError(f"time: give the prediction time{hint} so no later row is read.")
            return {}
        if since:
            lookback = (
                OffsetColumn(column=_LOOKBACK_COLUMN, unit=unit) if unit else _LOOKBACK_COLUMN
            )
        elif column := self._layout.lookback_column:
            if is_dated:
                raise InputError(
                    f"since: the model reads a chart from {column!r} on. Give that time."
                )
            lookback = None
        return {"time": TimeSettings(column=_TIME_COLUMN, unit=unit), "lookback": lookback}

    def _list_events(self, chart: ChartRequest, image_paths: Sequence[Path]) -> dict[str, Rows]:
        extra_modalities = [name for name in self._modalities if name not in MODALITIES]
        for name in chart.extras.keys() - extra_modalities:
            raise InputError(
                f"extras: the model reads no {name!r}. {suggest_name(name, extra_modalities)}"
            )
        notes: Rows = [
            {"text": note.text, "kind": note.kind, "time": note.time} for note in chart.notes
        ]
        if any(note.entities for note in chart.notes):
            notes = [note | {"note_id": index} for index, note in enumerate(notes)]
        return {
            "notes": notes,
            "measurements": [dict(row) for row in chart.measurements],
            "codes": [dict(row) for row in chart.codes],
            "images": [
                {"path": path} | image.model_dump(exclude={"data"})
                for image, path in zip(chart.images, image_paths, strict=True)
            ],
            **chart.extras,
        }

    def _make_feeds(
        self, modality: str, rows: Rows, time: str | None, unit: str | None
    ) -> Iterator[Feed]:
        """Yield the feeds of `rows`. Those that stand for a column are known at `time`.

        With a `unit`, all times are offsets.
        """
        columns = {
            column_names.normalize_column_name(name): name
            for name in self._column_kinds.get(modality, ())
        }
        defaults = [*columns.values(), *self._schema.get_rule(modality).kinds]
        column_rows, table_rows = [], []
        for row in rows:
            if modality in self._column_kinds:
                row = row | {"kind": row["kind"] or next(iter(defaults), None)}
            if columns and (column := columns.get(column_names.normalize_column_name(row["kind"]))):
                column_rows.append(row | {"kind": column, "time": row["time"] or time})
            else:
                table_rows.append(row)
        for group, is_column in ((table_rows, False), (column_rows, True)):
            if group:
                table = _make_table(modality, group, _REQUIRED_COLUMNS * (modality in MODALITIES))
                settings = EventSettings(known=is_column)
                if unit and "time" in table.columns:
                    times = (TimeColumn(column="time", unit=unit),)
                    settings = EventSettings(time=times, known=is_column)
                yield Feed(modality, table, settings, Path(), is_request=True, is_column=is_column)


def _convert_offsets(times: set[Any]) -> dict[Any, str]:
    """Return the seconds of each of a chart's `times` if they are offsets, or else nothing."""
    durations = {time: parse_duration(str(time)) for time in times}
    seconds = {
        time: str(int(duration.total_seconds()))
        for time, duration in durations.items()
        if duration is not None
    }
    if 0 < len(seconds) < len(times):
        raise InputError(
            f"time: the chart has the offset {min(seconds)!r}, and other times that are not "
            "offsets. Give every time as an offset, or every time in ISO 8601."
        )
    return seconds


def _make_table(name: str, rows: Sequence[Mapping[str, Any]], required: Collection[str]) -> Table:
    """Return `rows` with the columns that one of them fills, and the `required` ones."""
    keys = {key: None for row in rows for key in row if row[key] is not None or key in required}
    if LINE_COLUMN in keys or ("row" in keys and not required):
        raise InputError("extras: 'row' cannot be the name of a column.")
    columns = [
        pl.Series(key, [format_cell(row.get(key)) for row in rows], pl.String) for key in keys
    ]
    frame = pl.DataFrame([*columns, pl.Series(LINE_COLUMN, range(1, len(rows) + 1), pl.UInt32)])
    return Table(name, list(keys), lambda _: iter([frame]))


def _write_image(image: RequestImage, directory: Path) -> Path:
    path = directory / uuid.uuid4().hex
    path.write_bytes(image.data)
    return path


def _check_images(paths: Sequence[Path]) -> Iterator[FieldProblem]:
    for index, path in enumerate(paths):
        try:
            load_image(path)
        except InputError as error:
            message = (
                "This file is damaged, or is not an image in DICOM, JPEG, PNG or TIFF. Remove it, "
                "or replace it."
                if isinstance(error, UndecodableImageError)
                else str(error).replace(f" {path}", "")
            )
            yield FieldProblem(("images", index), message)


def is_blank(chart: Cohort, modalities: Collection[str]) -> bool:
    """Return whether `chart`, a cohort of one, has no value in any of `modalities`."""
    chart = chart.only(set(modalities).intersection(chart.modalities))
    tables = chart.notes, chart.measurements, chart.codes, chart.images, *chart.extras.values()
    return not any(map(len, tables)) and not any(column.count() for column in chart.variables)


def _read_entities(request_notes: Sequence[RequestNote], notes: pl.DataFrame) -> pl.DataFrame:
    """Return the mentions in `request_notes`, for those that the cohort's `notes` kept."""
    mentions = []
    for note_id, text in notes.select("note_id", "text").iter_rows():
        note = request_notes[int(note_id)]
        if note.entities and note.text.rstrip() != text:
            raise InputError(
                f"notes.{note_id}: with entities, send the text without RTF or HTML markup, in "
                "Unicode form NFC, with \\n as its line end, plain spaces and none at its start, "
                "so that the offsets hold."
            )
        for entity in note.entities or ():
            if not entity.start < entity.end <= len(text):
                raise InputError(f"notes.{note_id}: an entity's start and end are not in the text.")
            mentions.append({"note_id": note_id, **dict(entity)})
    return pl.DataFrame(mentions, table_schemas.SCHEMAS["entities"])
