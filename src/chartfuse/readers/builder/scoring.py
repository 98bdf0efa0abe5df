"""New charts as a cohort, read by a model's `InputSchema`. Every scoring interface uses it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from chartfuse.cohort import Cohort, column_names
from chartfuse.cohort.cohort import CohortOrigin
from chartfuse.cohort.faults import emit_warning
from chartfuse.cohort.schema.input_schema import (
    InputSchema,
    get_prediction_interval,
    select_derivations,
)
from chartfuse.cohort.sql.expressions import list_referenced_columns
from chartfuse.cohort.table_schemas import EVENT_TABLES
from chartfuse.cohort.variables import SECOND_NUMBER
from chartfuse.readers.builder.cohort_builder import build_cohort, dump_layout, open_source
from chartfuse.readers.builder.event_rows import normalize_names
from chartfuse.readers.settings import DataSettings, OffsetColumn, TimeSettings
from chartfuse.readers.source import Source
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import apply_overrides

CONVENTION_KEYS = ("decimal", "day_first", "time_zone", "date_origin", "allow_empty")
"""Keys that describe a file. A study's value applies, and otherwise the one from training."""
TIME_KEYS = ("time", "lookback")
_FILTER_KEYS = ("kinds", "exclude_kinds", "where")
_SINGLE_TABLE_KEYS = ("id", "patient")


def read_for_scoring(table: Any, schema: InputSchema) -> Cohort:
    """Return the cohort of one `table`, a path or a frame, that has the model's inputs.

    The identifiers and the prediction time may be absent from it.
    """
    study_directory = Path.cwd()
    if isinstance(table, str | Path):
        study_directory, table = Path(table).parent, Path(table).name
    data = DataSettings.parse({"encounters": table}, "the table to score")
    source = open_source(data, study_directory, _list_columns(schema))
    keys = {key: schema.layout.get(key) for key in _SINGLE_TABLE_KEYS}
    present = {key: name for key, name in keys.items() if name and source.encounters.find(name)}
    layout = parse_layout(schema)
    data = data.model_copy(update={**present, "text": layout.text, "image": layout.image})
    return _read_source(source, data, study_directory, schema)


def read_study_for_scoring(
    data: DataSettings, study_directory: Path, schema: InputSchema
) -> Cohort:
    """Return the cohort of the tables that `data` names in `study_directory`, read by `schema`."""
    data = complete_conventions(data, schema)
    source = open_source(data, study_directory, _list_columns(schema))
    return _read_source(source, source.apply_defaults(data), study_directory, schema)


def conform_cohort(cohort: Cohort, schema: InputSchema) -> Cohort:
    """Return the encounters of `cohort`, in their order, as `schema` reads them.

    A cohort that was read by other rules is read again from its source.
    """
    if cohort.input_schema is schema:
        return cohort
    if cohort.origin is None or _has_same_rules(cohort, schema):
        allowed = cohort.origin.data.allow_empty if cohort.origin else ()
        return _check_empty_variables(schema.apply(cohort), schema, allowed)
    if cohort.is_repeated and not get_prediction_interval(schema.layout):
        raise InputError(
            "The cohort has repeated predictions, and the model was trained on one prediction for "
            "each encounter. Remove every and until from data.time."
        )
    origin: CohortOrigin = cohort.origin
    source = read_study_for_scoring(origin.data, origin.directory, schema)
    source_ids, ids = source.encounters["id"], cohort.encounters["id"]
    indices = ids.replace_strict(source_ids, np.arange(len(source)), default=None)
    if indices.has_nulls():
        raise InputError(f"{cohort.raw_encounters.source} has changed since the Cohort was made.")
    selected = source.take(indices.to_numpy())
    if origin.modalities is None:
        return selected
    return selected.only({*origin.modalities, "variables"})


def is_schema_key(key: str) -> bool:
    """Return whether the dotted study `key` overrides a rule of a model's schema."""
    table, name, field, *_ = (*key.split("."), "", "")
    is_filter = name in EVENT_TABLES and field in _FILTER_KEYS
    return table == "data" and (name in (*TIME_KEYS, *CONVENTION_KEYS) or is_filter)


def override_schema(schema: InputSchema, overrides: Mapping[str, Any]) -> InputSchema:
    """Return `schema` with `overrides`, whose keys pass `is_schema_key`.

    An override of a table's filter removes the model's filter, so that the study's applies.
    """
    layout_overrides = {}
    for key, value in overrides.items():
        _, name, *fields = key.split(".")
        if name in EVENT_TABLES:
            schema = schema.without_filters(name, fields)
        else:
            layout_overrides[key] = value
    if not layout_overrides:
        return schema
    layout = apply_overrides({"data": schema.layout}, layout_overrides)["data"]
    return replace(schema, layout=dump_layout(parse_layout(replace(schema, layout=layout))))


def parse_layout(schema: InputSchema) -> DataSettings:
    """Return the layout of `schema` as settings, with a placeholder for the source."""
    placeholder = {"path" if "format" in schema.layout else "encounters": "."}
    return DataSettings.parse(schema.layout | placeholder, "the model's [data]")


def complete_conventions(data: DataSettings, schema: InputSchema) -> DataSettings:
    """Return `data` with the conventions that the model's study stated and it does not."""
    layout = parse_layout(schema)
    keys = (*CONVENTION_KEYS, *(["result_delays"] if data.format else []))
    unset = [key for key in keys if getattr(data, key) in (None, (), {})]
    return data.model_copy(update={key: getattr(layout, key) for key in unset})


def _read_source(
    source: Source, data: DataSettings, study_directory: Path, schema: InputSchema
) -> Cohort:
    bound = _bind_settings(complete_conventions(data, schema), source.encounters.columns, schema)
    cohort = build_cohort(source, bound, study_directory, schema).with_origin(
        CohortOrigin(data, study_directory)
    )
    return _check_empty_variables(cohort, schema, bound.allow_empty)


def _bind_settings(data: DataSettings, columns: list[str], schema: InputSchema) -> DataSettings:
    """Return `data` with the model's rules. `columns` are those of the encounters table."""
    model = parse_layout(schema)
    columns = [*columns, *data.derive]
    derivable = {
        name: sql
        for name, sql in model.derive.items()
        if not column_names.find_column(name, columns)
    }
    derive = select_derivations(derivable, [*schema.variable_columns, *model.text, *model.image])
    for name in model.time_columns:
        if not find_missing_columns([name], derivable, columns):
            derive |= select_derivations(derivable, [name])
    columns += derive
    changes: dict[str, Any] = {"derive": data.derive | derive}
    for key, modality in (("text", "notes"), ("image", "images")):
        excluded = schema.get_rule(modality).exclude_kinds
        included = [name for name in getattr(data, key) if normalize_names([name]) - {*excluded}]
        trained = getattr(model, key)
        is_present = trained and all(column_names.find_column(name, columns) for name in trained)
        changes[key] = trained if is_present else tuple(included)
    if model.time:
        bind_time = _bind_repeated_time if model.time.every else _bind_time
        changes["time"] = time = bind_time(data.time, model.time, columns)
        changes["lookback"] = time and _bind_lookback(data, model, columns)
    return data.model_copy(update=changes)


def find_missing_columns(
    required: list[str], derive: Mapping[str, str], columns: list[str]
) -> list[str]:
    """Return those of `required`, and of their sources in `derive`, that are not in `columns`."""
    needed = select_derivations(derive, required)
    sources = [
        name for sql in needed.values() for name in list_referenced_columns(sql, "data.derive")
    ]
    return [
        name
        for name in (*required, *sources)
        if not column_names.find_column(name, [*columns, *needed])
    ]


def _bind_time(
    stated: TimeSettings | None, trained: TimeSettings, columns: list[str]
) -> TimeSettings | None:
    """Return the model's rule, or the `stated` one if it only names the column differently."""
    is_same_offset, rule = stated and stated.duration == trained.duration, trained.describe_rule()
    if trained.column is None:
        # A study with dates names its column of starts, and must count the same offset from it.
        is_applicable = stated is None or stated.uses_offsets
    else:
        is_applicable = bool(column_names.find_column(trained.column, columns))
    if is_applicable:
        is_same_column = stated and column_names.normalize_column_name(
            stated.column or ""
        ) == column_names.normalize_column_name(trained.column or "")
        if stated and not (is_same_offset and is_same_column):
            emit_warning(
                f"data.time is ignored: the model reads charts up to {rule}. To score at another "
                "time, use --set data.time.offset=... or --set data.time.column=..."
            )
        clock = stated.clock if stated and is_same_column else None
        if not clock and trained.clock and column_names.find_column(trained.clock, columns):
            clock = trained.clock
        unit = stated.unit if stated and is_same_column and stated.unit else trained.unit
        return trained.model_copy(update={"clock": clock, "unit": unit})
    if stated and not is_same_offset:
        raise InputError(
            f"data.time is {stated.describe_rule()}, and the model was trained at "
            f"{rule}. Give data.time the model's offset, or override it explicitly: "
            f"--set data.time.offset={stated.offset}."
        )
    return stated


def _bind_repeated_time(
    stated: TimeSettings | None, trained: TimeSettings, columns: list[str]
) -> TimeSettings | None:
    """Return the `stated` times, since the model was trained at all times, or else `trained`."""
    assert trained.until
    time = stated or trained
    for name in filter(None, () if stated else (trained.column, trained.until.column)):
        if not column_names.find_column(name, columns):
            raise InputError(
                f"The model predicts at {trained.describe_rule()} until {trained.until.column!r}, "
                f"and the encounters have no column {name!r}. Add it, or give the times in a "
                "study's data.time."
            )
    return time


def _bind_lookback(
    data: DataSettings, model: DataSettings, columns: list[str]
) -> str | OffsetColumn | None:
    if not (trained := model.lookback_column) or column_names.find_column(trained, columns):
        return model.lookback
    if data.lookback_column:
        return data.lookback  # this table's name for the column
    if data.format or data.extras or any(getattr(data, name) for name in EVENT_TABLES):
        raise InputError(
            f"The model reads a chart from the time in the column {trained!r} on, which the "
            "encounters lack. Add it, or name another lookback: --set data.lookback=NAME."
        )
    return None


def _has_same_rules(cohort: Cohort, schema: InputSchema) -> bool:
    keys = (*TIME_KEYS, *CONVENTION_KEYS, "text", "image", "result_delays")
    return (
        cohort.input_schema is None
        and cohort.rules == schema.rules
        and all(cohort.layout.get(key) == schema.layout.get(key) for key in keys)
        and all(map(cohort.raw_encounters.has_column, schema.variable_columns))
    )


def _check_empty_variables(cohort: Cohort, schema: InputSchema, allowed: tuple[str, ...]) -> Cohort:
    exempt = {*allowed, *schema.questions}
    for name, message in schema.values.find_empty_variables(cohort).items():
        if not column_names.find_column(name.removesuffix(SECOND_NUMBER), exempt):
            raise InputError(message)
    return cohort


def _list_columns(schema: InputSchema) -> list[str]:
    """Return the names by which the header of the encounters table is recognized."""
    layout = parse_layout(schema)
    return [*layout.key_columns.values(), *schema.variable_columns, *layout.text]
