"""Building a `Cohort` from the tables that a study names."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from chartfuse.cohort.cohort import Cohort, CohortOrigin
from chartfuse.cohort.extraction import Extraction, split_condition
from chartfuse.cohort.faults import NO_PREDICTION_TIME, Exclusion, InvalidChartsError
from chartfuse.cohort.flow import FlowStep, merge_flow_steps
from chartfuse.cohort.raw_encounter_table import RawEncounterTable
from chartfuse.cohort.schema.input_schema import InputSchema, get_prediction_interval
from chartfuse.cohort.table_rules import ENCOUNTERS
from chartfuse.cohort.table_schemas import SCHEMAS, conform_table, make_empty_table, sort_ties
from chartfuse.parsing.text import read_free_text
from chartfuse.parsing.times import TIME
from chartfuse.readers import limits
from chartfuse.readers.builder import encounters
from chartfuse.readers.builder.entities import read_entities
from chartfuse.readers.builder.event_cells import resolve_image_paths
from chartfuse.readers.builder.events import EventReader, list_expected_columns
from chartfuse.readers.builder.extracted_columns import reserve_columns
from chartfuse.readers.builder.repetition import read_start_times, repeat_predictions
from chartfuse.readers.builder.wide import unpivot_feed
from chartfuse.readers.settings import DataSettings, EventSettings, TimeSettings
from chartfuse.readers.source import Feed, Source
from chartfuse.readers.standards import import_reader
from chartfuse.readers.tables import open_table
from chartfuse.readers.tables.raw_table import read_raw_table
from chartfuse.readers.tables.summary_rows import drop_summary_rows

_LAYOUT_KEYS = {
    *("format", "id", "patient", "time", "lookback", "text", "image", "features", "categories"),
    *("derive", "decimal", "day_first", "time_zone", "date_origin", "result_delays", "allow_empty"),
}
_EMPTY_TABLES = {name: make_empty_table(name) for name in SCHEMAS}
# The largest table is read first, which lowers peak memory.
_READING_ORDER = ("measurements", "codes", "notes", "images")


def open_source(data: DataSettings, study_directory: Path, expected: Sequence[str] = ()) -> Source:
    """Open the source that `data` names, with paths relative to `study_directory`.

    The `expected` column names help to identify the header of the encounters table.
    """
    if data.encounters is None:
        reader = import_reader(str(data.format))
        return reader.open_source(
            study_directory / Path(str(data.path)).expanduser(), data, study_directory
        )
    key_names = [*data.key_columns.values(), *data.features, *data.text, *expected]
    return Source(open_table(data.encounters, "data.encounters", data, study_directory, key_names))


def read_cohort(data: DataSettings, study_directory: Path) -> Cohort:
    """Return the training cohort of `data`, whose paths are relative to `study_directory`."""
    source = open_source(data, Path(study_directory))
    cohort = build_cohort(source, source.apply_defaults(data), Path(study_directory))
    cohort.check_fault_count()
    return cohort


def read_every_encounter(data: DataSettings, study_directory: Path) -> Cohort:
    """Like `read_cohort`, but every encounter keeps its row, so that it can also be scored."""
    source = open_source(data, study_directory)
    cohort = build_cohort(source, source.apply_defaults(data), study_directory, keep_untimed=True)
    if cohort.is_invalid.all():
        raise InvalidChartsError(cohort.faults)
    invalid_count = sum(not isinstance(cause, Exclusion) for cause in cohort.faults.values())
    if 2 * invalid_count >= len(cohort):  # this many indicate a wrong column or key
        cohort.check_fault_count()
    return cohort


def build_cohort(
    source: Source,
    data: DataSettings,
    study_directory: Path,
    input_schema: InputSchema | None = None,
    *,
    keep_untimed: bool = False,
) -> Cohort:
    """Return the cohort of `source`. This is the one builder, for training and for scoring.

    Args:
        source: The encounters table, and any tables of events that `data` does not name.
        data: The settings, with the source's defaults and the model's prediction time.
        study_directory: The directory that the paths in `data` are relative to.
        input_schema: At scoring, the rules to read by. No chart then depends on another.
        keep_untimed: Whether an encounter without a prediction time keeps its row, with a
            fault. At scoring it always does.
    """
    flow: list[FlowStep] = []
    full_table = source.raw_encounters or read_raw_table(source.encounters, data.conventions)
    full_table = drop_summary_rows(full_table, data.id, flow)
    if data.labels is not None and not source.has_labels:
        full_table = encounters.join_labels(full_table, data.labels, data, study_directory, flow)
    population = encounters.read_source_encounters(full_table, data, input_schema)
    if any(feed.settings.uses_offsets for feed in source.feeds):  # a request may have no `time`
        population = replace(population, uses_offsets=True)
    questions = input_schema.questions if input_schema else {}
    population = reserve_columns(population, [*data.extract, *questions])
    selection = data.model_copy(update={"where": split_condition(data.where, data.extract)[0]})
    indices = encounters.select_encounters(
        population, selection, flow, keep_untimed or bool(input_schema)
    )
    raw_table, cohort_encounters = population.raw_encounters, population.encounters
    if len(indices) < len(cohort_encounters):
        raw_table, cohort_encounters = raw_table.take(indices), cohort_encounters[indices]
    if input_schema and input_schema.variable_kinds:
        kinds, key = input_schema.variable_kinds, "the model reads it: add it, empty where unknown"
    else:
        kinds, key = encounters.infer_kinds(raw_table, data), "data.features"
    variables = encounters.read_variables(raw_table, cohort_encounters["id"], kinds, key, flow)
    timeline = encounters.read_timeline(population, indices, data)
    reader = EventReader(data, cohort_encounters, population, indices, timeline, flow, input_schema)
    tables, extras = _read_events(reader, source, raw_table, study_directory)
    entities = _EMPTY_TABLES["entities"].clone()
    if data.entities:
        entities = read_entities(
            study_directory / data.entities, tables["notes"], cohort_encounters["id"], flow
        )
    if not input_schema:
        reader.rules[ENCOUNTERS] = encounters.infer_rule(population.raw_encounters, data, kinds)
    faults = _find_untimed(cohort_encounters, data) | _find_oversized_notes(
        tables["notes"], cohort_encounters["id"]
    )
    cohort = Cohort(
        **tables,
        encounters=cohort_encounters,
        variables=variables,
        variable_kinds=kinds,
        entities=entities,
        annotated=bool(data.entities),
        extras=extras,
        flow=merge_flow_steps([*flow, *source.flow]),
        layout=dump_layout(data),
        raw_encounters=raw_table,
        source_encounters=population,
        source_indices=indices,
        faults={**faults, **reader.faults, **population.faults},
        extraction=Extraction(),
        rules=input_schema.rules if input_schema else reader.rules,
        origin=None if input_schema else CohortOrigin(data, study_directory),
    )
    if rule := _get_repeating_rule(data, input_schema):
        start = read_start_times(population, rule).gather(indices)
        cohort = replace(cohort, encounters=cohort_encounters.with_columns(start=start))
    if data.time and data.time.every:
        if not (keep_untimed or input_schema):
            cohort.check_fault_count()
        cohort = repeat_predictions(cohort, data)
    return input_schema.apply(cohort) if input_schema else cohort


def _get_repeating_rule(data: DataSettings, schema: InputSchema | None) -> TimeSettings | None:
    """Return the time rule of the model, or in training of `data`, if it repeats predictions."""
    if schema and get_prediction_interval(schema.layout):
        return TimeSettings.model_validate(schema.layout["time"])
    return data.time if data.time and data.time.every else None


def dump_layout(data: DataSettings) -> dict[str, Any]:
    """Return, as JSON, the keys of `data` that say how to read new encounters."""
    layout = data.model_dump(mode="json", include=_LAYOUT_KEYS, exclude_defaults=True)
    if data.time and not data.time.column:  # also "0h", which is the default
        layout["time"] = layout.get("time", {}) | {"offset": data.time.offset}
    return layout


def _read_events(
    reader: EventReader, source: Source, raw_table: RawEncounterTable, study_directory: Path
) -> tuple[dict[str, pl.DataFrame], dict[str, pl.DataFrame]]:
    """Return the tables of the built-in modalities, and those of the extras."""
    data, cohort_encounters = reader.data, reader.encounters
    if _get_repeating_rule(data, reader.schema):  # Every prediction reads the columns alike.
        cohort_encounters = cohort_encounters.with_columns(time=pl.lit(None, TIME))
    column_events = _read_column_events(raw_table, cohort_encounters, data, study_directory)
    layout = reader.schema.layout if reader.schema else {}
    column_kinds = {
        "notes": (*data.text, *layout.get("text", ())),
        "images": (*data.image, *layout.get("image", ())),
    }
    tables = {}
    for modality in _READING_ORDER:
        parts = reader.read_feeds(
            modality,
            _open_feeds(modality, source, cohort_encounters["patient"], data, study_directory),
        )
        table = _merge_by_time(modality, parts + column_events.get(modality, []))
        del parts  # so that `sort_ties` can free each column
        tables[modality] = sort_ties(modality, table, column_kinds.get(modality, ()))
    tables["notes"] = _fill_note_ids(tables["notes"], cohort_encounters["id"])
    feeds = [
        _open_feed(name, settings, data, study_directory) for name, settings in data.extras.items()
    ]
    feeds += [feed for feed in source.feeds if feed.modality not in _READING_ORDER]
    # Only its plug-in knows what the order of an extra table means, so its ties are not sorted.
    extras = {feed.modality: reader.read_feeds(feed.modality, iter([feed]))[0] for feed in feeds}
    return tables, extras


def _find_untimed(cohort_encounters: pl.DataFrame, data: DataSettings) -> dict[str, str]:
    if not (data.time and cohort_encounters["time"].has_nulls()):
        return {}
    return dict.fromkeys(
        cohort_encounters["id"].filter(cohort_encounters["time"].is_null()), NO_PREDICTION_TIME
    )


def _find_oversized_notes(notes: pl.DataFrame, ids: pl.Series) -> dict[str, str]:
    if (
        notes.is_empty()
        or not (is_too_long := notes["text"].str.len_bytes() > limits.MAX_NOTE_BYTES).any()
    ):
        return {}
    cause = (
        f"It has a note of over {limits.MAX_NOTE_BYTES // 10**6} MB, which is the limit. "
        "Look for an embedded file, or an unbalanced quotation mark that merged several rows."
    )
    return dict.fromkeys(ids.gather(notes["row"].filter(is_too_long)), cause)


def _open_feed(
    modality: str, settings: EventSettings, data: DataSettings, study_directory: Path
) -> Feed:
    expected = list_expected_columns(modality, settings, data)
    table = open_table(settings, f"data.{modality}", data, study_directory, expected)
    feed = Feed(modality, table, settings, study_directory)
    return unpivot_feed(feed, data) if settings.wide else feed


def _open_feeds(
    modality: str, source: Source, patients: pl.Series, data: DataSettings, study_directory: Path
) -> Iterator[Feed]:
    """Yield the tables of `modality`. An entry without a source selects the standard source's."""
    yield from (feed for feed in source.feeds if feed.modality == modality)
    entries = getattr(data, modality)
    if entries is None:
        entries = (EventSettings(),) if data.format else ()
    for settings in entries:
        if settings.has_source or not data.format:
            yield _open_feed(modality, settings, data, study_directory)
            continue
        undated_is_known = settings.known or source.undated_is_known
        standard_settings = settings.model_copy(
            update={"patient": "patient", "id": None, "known": undated_is_known}
        )
        for table in source.open_events(modality, patients.unique()):
            yield Feed(modality, table, standard_settings, study_directory, is_standard=True)


def _read_column_events(
    raw_table: RawEncounterTable,
    cohort_encounters: pl.DataFrame,
    data: DataSettings,
    study_directory: Path,
) -> dict[str, list[pl.DataFrame]]:
    """Return the text and image columns of `raw_table` as events at the prediction time."""
    if not (data.text or data.image):
        return {}
    base = cohort_encounters.with_row_index("row")
    directories = (study_directory, Path(raw_table.source).parent)
    notes = [
        base.with_columns(
            kind=pl.lit(name),
            text=read_free_text(raw_table.get_cells(name, "data.text")),
            note_id=pl.col("id") + (f"-{name}" if index else ""),
        ).drop_nulls("text")
        for index, name in enumerate(dict.fromkeys(data.text))
    ]
    images = [
        base.with_columns(
            kind=pl.lit(name),
            path=resolve_image_paths(raw_table.get_cells(name, "data.image"), directories),
        ).drop_nulls("path")
        for name in dict.fromkeys(data.image)
    ]
    tables = {"notes": notes, "images": images}
    return {name: [conform_table(name, part) for part in tables[name]] for name in tables}


def _merge_by_time(modality: str, parts: list[pl.DataFrame]) -> pl.DataFrame:
    parts = [part for part in parts if len(part)]
    if len(parts) < 2:
        return parts[0] if parts else _EMPTY_TABLES[modality].clone()
    return pl.concat(parts).sort("row", "time", maintain_order=True)


def _fill_note_ids(notes: pl.DataFrame, ids: pl.Series) -> pl.DataFrame:
    """Fill each null `note_id` with its encounter's id and the note's 1-based number there."""
    if not notes["note_id"].has_nulls():
        return notes
    note_number = pl.int_range(1, pl.len() + 1).over("row").cast(pl.String)
    return notes.with_columns(
        pl.col("note_id").fill_null(ids.gather(notes["row"]) + ":" + note_number)
    )
