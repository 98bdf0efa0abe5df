"""The encounters table: identifiers, prediction times, labels, variables and row selection."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl

from chartfuse.cohort import column_names
from chartfuse.cohort.faults import NO_PREDICTION_TIME
from chartfuse.cohort.flow import FlowStep
from chartfuse.cohort.raw_encounter_table import RawEncounterTable, SourceEncounters
from chartfuse.cohort.schema.input_schema import InputSchema, select_derivations
from chartfuse.cohort.sql.expressions import list_referenced_columns
from chartfuse.cohort.table_rules import ENCOUNTERS, TableRule, get_consensus
from chartfuse.cohort.timeline import Timeline
from chartfuse.cohort.variables import NUMBER, SECOND_NUMBER, find_unparsed_cells
from chartfuse.parsing.clocks import join_clocks
from chartfuse.parsing.conventions import LINE_COLUMN, Causes, locate_cell_errors
from chartfuse.parsing.durations import parse_duration
from chartfuse.parsing.identifiers import IdentifierIndex
from chartfuse.parsing.offsets import OFFSET_ORIGIN
from chartfuse.parsing.results import is_missing_marker
from chartfuse.parsing.text import read_short_text
from chartfuse.parsing.times import TIME, Times
from chartfuse.readers.builder import ambiguity
from chartfuse.readers.builder.repetition import extend_to_last_predictions
from chartfuse.readers.builder.time_columns import select_time_reader
from chartfuse.readers.settings import DataSettings, OffsetColumn, TableSettings, TimeSettings
from chartfuse.readers.tables import open_table
from chartfuse.readers.tables.raw_table import format_cells, read_raw_table
from chartfuse.runtime.errors import InputError, quote_cell
from chartfuse.runtime.progress import log

_MAX_LOGGED_IDS = 3


def read_source_encounters(
    table: RawEncounterTable, data: DataSettings, schema: InputSchema | None = None
) -> SourceEncounters:
    """Return every encounter of `table`, with the identifiers and times that `data` names.

    With a model's `schema`, each row is read independently of the others.
    """
    causes: Causes = {}
    if schema:
        table, causes = _resolve_ambiguous_cells(table, data, schema)
    for name, sql in data.derive.items():
        if table.has_column(name):
            raise InputError(f"data.derive.{name}: {table.source} has that column. Rename it.")
        derived = format_cells(table.evaluate(sql, f"data.derive.{name}")).alias(name)
        table = _replace_column(table, derived)
    ids = pl.Series(np.arange(1, len(table) + 1)).cast(pl.String)
    if data.id:
        ids = _read_unique_identifiers(table, data.id, "data.id")
    patients = (
        _read_required_identifiers(table, data.patient, "data.patient") if data.patient else ids
    )
    times = Times(pl.Series(dtype=TIME).clear(len(table)), None)
    starts = None
    if data.time:
        table, times, time_causes = _read_base_times(table, data.time, bool(schema))
        causes = time_causes | causes
        # Without a positive offset, the column may be any moment, such as the discharge.
        if not data.time.uses_offsets and (data.time.duration > timedelta() or data.time.every):
            starts = times.values
        times = times._replace(values=times.values + data.time.duration)
    encounters = pl.DataFrame({"id": ids, "patient": patients, "time": times.values})
    faults = {ids[index]: causes[index] for index in causes}
    source = SourceEncounters(table, encounters, times.is_zoned, faults, data.uses_offsets, starts)
    return (
        extend_to_last_predictions(source, data.time) if data.time and data.time.every else source
    )


def _read_base_times(
    table: RawEncounterTable, time: TimeSettings, is_scoring: bool
) -> tuple[RawEncounterTable, Times, Causes]:
    """Return `table` without its unreadable times, the times before the offset, and errors."""
    if time.column is None:
        return table, Times(pl.repeat(OFFSET_ORIGIN, len(table), dtype=TIME, eager=True), None), {}
    cells = table.get_cells(time.column, "data.time")
    if time.clock:
        # The start of the day is the only time at which nothing later can be read.
        cells = join_clocks(cells, table.get_cells(time.clock, "data.time.clock"), "00:00")
        table = _replace_column(table, cells)
    read_column = select_time_reader(time.unit, is_scoring)
    times, causes = read_column(table.frame, cells.name, table.conventions, table.source)
    if causes:
        table = _replace_column(table, cells.clone().scatter(sorted(causes), None))
    return table, times, causes


def _replace_column(table: RawEncounterTable, cells: pl.Series) -> RawEncounterTable:
    return replace(table, frame=table.frame.with_columns(cells))


def _list_source_columns(
    table: RawEncounterTable, data: DataSettings, columns: list[str]
) -> list[str]:
    """Return the columns of `table` that `columns`, or their derivations, are read from."""
    for name, sql in select_derivations(data.derive, columns).items():
        columns = [*columns, *list_referenced_columns(sql, f"data.derive.{name}")]
    present = [
        name
        for name in columns
        if table.has_column(name) and not column_names.find_column(name, data.derive)
    ]
    return list(dict.fromkeys(table.get_cells(name, "the model").name for name in present))


def _list_ambiguous_columns(
    table: RawEncounterTable, data: DataSettings, kinds: dict[str, str]
) -> tuple[list[str], list[str]]:
    """Return the input columns that may hold dates, and those that may hold numbers."""
    derived = [name for name in kinds if column_names.find_column(name, data.derive)]
    numbers = [name for name, kind in kinds.items() if kind == NUMBER]
    timing = data.time_columns
    return (
        _list_source_columns(table, data, [*timing, *derived]),
        _list_source_columns(table, data, [*numbers, *derived]),
    )


def infer_rule(table: RawEncounterTable, data: DataSettings, kinds: dict[str, str]) -> TableRule:
    """Return what the input columns of a training `table` decide about dates and numbers."""
    dates, numbers = _list_ambiguous_columns(table, data, kinds)
    frame, conventions = table.frame, table.conventions
    return TableRule(
        day_first=get_consensus(
            ambiguity.detect_day_first(frame[name], conventions) for name in dates
        ),
        decimal=get_consensus(
            ambiguity.detect_decimal(frame[name], conventions) for name in numbers
        ),
    )


def _resolve_ambiguous_cells(
    table: RawEncounterTable, data: DataSettings, schema: InputSchema
) -> tuple[RawEncounterTable, Causes]:
    """Return `table` in which no input cell depends on another row, and the ambiguous rows."""
    conventions = schema.get_rule(ENCOUNTERS).complete_conventions(table.conventions)
    dates, numbers = _list_ambiguous_columns(table, data, schema.variable_kinds)
    frame, source = table.frame, table.source
    causes: Causes = {}
    for name in dates:
        cells, date_causes = ambiguity.resolve_dates(frame, name, conventions.day_first, source)
        table, causes = _replace_column(table, cells), causes | date_causes
    for name in numbers if conventions.decimal is None else ():
        causes |= ambiguity.find_ambiguous_numbers(frame, name, conventions, source)
    # The order of day and month stays unset for the other columns, such as the labels' dates.
    conventions = replace(table.conventions, decimal=conventions.decimal or ".")
    return replace(table, conventions=conventions), causes


def _read_unique_identifiers(table: RawEncounterTable, column: str, key: str) -> pl.Series:
    """Return `column` of `table` as ids. Errors about empty or repeated ones cite `key`."""
    ids = _read_required_identifiers(table, column, key)
    if len(duplicates := ids.is_duplicated().arg_true()):
        rows = table.frame[LINE_COLUMN].filter(ids == ids[duplicates[0]])
        raise InputError(
            f"{table.source}, column {column!r}: duplicate id {quote_cell(ids[duplicates[0]])} in "
            f"rows {rows[0]} and {rows[1]} ({len(ids) - ids.n_unique():,} repeated in all). Each "
            f"row needs a unique id ({key}). If this column names the patient, set it as "
            "data.patient."
        )
    return ids


def _read_required_identifiers(table: RawEncounterTable, column: str, key: str) -> pl.Series:
    ids = table.read_identifiers(column, key)
    if ids.has_nulls():
        row = table.frame[LINE_COLUMN].filter(ids.is_null())[0]
        raise InputError(
            f"{table.source}, column {column!r}, row {row}: the identifier is empty ({key}). "
            "Fill it in, or delete the row."
        )
    return ids


def select_encounters(
    population: SourceEncounters, data: DataSettings, flow: list[FlowStep], keep_untimed: bool
) -> np.ndarray:
    """Return the indices in `population` that meet `data.where` and have a prediction time.

    With `keep_untimed`, a prediction time is not required. The others are counted in `flow`.
    """
    is_selected = np.ones(len(population.raw_encounters), dtype=bool)
    flow.append(FlowStep("encounters", "rows read", len(is_selected), "read"))
    conditions = {}
    if data.where:
        conditions["do not meet data.where"] = population.raw_encounters.evaluate_condition(
            data.where, "data.where"
        )
    if data.time and not keep_untimed:
        is_invalid = population.encounters["id"].is_in(list(population.faults))
        conditions[str(NO_PREDICTION_TIME)] = (
            population.encounters["time"].is_not_null() | is_invalid
        )
    for reason, passes in conditions.items():
        flow.append(FlowStep("encounters", reason, int((is_selected & ~passes.to_numpy()).sum())))
        is_selected &= passes.to_numpy()
        if not is_selected.any():
            raise InputError(
                f"{population.raw_encounters.source}: every encounter is left out: {reason}."
            )
    return np.flatnonzero(is_selected)


def read_timeline(
    population: SourceEncounters, indices: np.ndarray, data: DataSettings
) -> Timeline:
    """Return the time window that `data` gives each encounter at `indices` in `population`."""
    if data.time is None:
        return Timeline(None)
    until, since = population.encounters["time"].gather(indices), None
    if column := data.lookback_column:
        unit = data.lookback.unit if isinstance(data.lookback, OffsetColumn) else None
        since = population.take(indices).read_times(column, unit, "data.lookback").earliest
    elif data.lookback:
        first = until if population.first_times is None else population.first_times.gather(indices)
        since = first - parse_duration(str(data.lookback))
    return Timeline(until, since, population.is_zoned)


def infer_kinds(table: RawEncounterTable, data: DataSettings) -> dict[str, str]:
    """Return the kind of each variable in the columns `data.features` of `table`."""
    kinds: dict[str, str] = {}
    for name in dict.fromkeys(data.features):
        kinds |= table.infer_kinds(name, "data.features", name in data.categories)
        if name not in data.categories and (key := column_names.find_column(name, data.extract)):
            kinds[name] = data.extract[key].variable_kind
    return kinds


def read_variables(
    table: RawEncounterTable, ids: pl.Series, kinds: dict[str, str], key: str, flow: list[FlowStep]
) -> pl.DataFrame:
    """Return the variables `kinds` of `table`, whose encounters are `ids`.

    Errors cite the study key `key`, and unreadable cells are counted in `flow`.
    """
    columns = [table.read_variable(name, kind, key) for name, kind in kinds.items()]
    for values in columns:
        if values.name.endswith(SECOND_NUMBER) or not values.has_nulls():
            continue
        cells = table.get_cells(values.name, key)
        if not (unparsed := find_unparsed_cells(cells, values)):
            continue
        reason = f"cells of {values.name!r} could not be read, and count as missing"
        flow.append(FlowStep("variables", reason, len(unparsed), "note"))
        # A marker such as ?? is intentionally missing, so only the other cells are logged.
        is_marker = is_missing_marker(read_short_text(cells.gather(unparsed)))
        if len(affected_ids := ids.gather(unparsed).filter(~is_marker)):
            examples = ", ".join(map(repr, affected_ids[:_MAX_LOGGED_IDS])) + ", ..." * (
                len(affected_ids) > _MAX_LOGGED_IDS
            )
            log.info("%s %s (encounter %s).", f"{len(affected_ids):,}", reason, examples)
    return pl.DataFrame(columns)


def join_labels(
    table: RawEncounterTable,
    settings: TableSettings,
    data: DataSettings,
    study_directory: Path,
    flow: list[FlowStep],
) -> RawEncounterTable:
    """Return `table` with the columns of the table `settings`, joined by id or else by patient.

    An encounter that the table lacks has null labels. The table's rows are counted in `flow`.
    """
    keys = [name for name in (data.id, data.patient) if name]
    if data.format:
        keys = [keys[0], "id", keys[1], "patient"]
    if not keys:
        raise InputError("data.labels is joined by identifier: add id or patient to [data].")
    labels = read_raw_table(
        open_table(settings, "data.labels", data, study_directory, keys), data.conventions
    )
    key = next(filter(labels.has_column, keys), keys[0])
    label_ids = _read_unique_identifiers(labels, key, "to join data.labels")
    encounter_ids = table.read_identifiers(key, "data.id")
    unmatched = label_ids.filter(~label_ids.is_in(encounter_ids.implode()))
    with locate_cell_errors(labels.source, labels.frame, label_ids.name):
        IdentifierIndex(encounter_ids.unique()).reject_near_matches(unmatched)
    if len(unmatched) == len(label_ids):
        raise InputError(f"{labels.source}: no value of {key!r} is in {table.source}.")
    flow.append(FlowStep("labels", "rows read", len(label_ids), "read"))
    flow.append(FlowStep("labels", "belong to no encounter", len(unmatched)))
    added = labels.frame.drop(
        LINE_COLUMN, *{labels.get_cells(name, "").name for name in keys if labels.has_column(name)}
    )
    for name in filter(table.has_column, added.columns):
        raise InputError(
            f"{labels.source} and {table.source} both have a column {name!r}. Rename or remove one."
        )
    label_indices = encounter_ids.replace_strict(
        label_ids, pl.int_range(len(label_ids), eager=True), default=None
    )
    return replace(
        table, frame=table.frame.hstack([cells.gather(label_indices) for cells in added])
    )
