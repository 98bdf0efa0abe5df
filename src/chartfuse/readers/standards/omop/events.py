"""OMOP's clinical tables, each dated when it became known."""

from dataclasses import dataclass
from functools import partial

import polars as pl

from chartfuse.readers.settings import DataSettings
from chartfuse.readers.standards.extract import EventMapping, coalesce_result, select_event_columns
from chartfuse.readers.standards.omop.concepts import Concepts
from chartfuse.readers.standards.omop.timing import CodingTimes, get_latest_time, get_time_columns
from chartfuse.readers.standards.result_delays import ResultDelays

_OPERATORS = {"4171756": "<", "4171754": "<=", "4172704": ">", "4171755": ">="}
_RESULT_COLUMNS = (
    "value_as_number? value_as_string? value_as_concept_id? value_source_value? unit_concept_id? "
    "unit_source_value? operator_concept_id? range_low? range_high?"
)
_NOTE_COLUMNS = "note_id note_text note_title? note_class_concept_id?"
_CODE_TABLES = (
    ("condition_occurrence", "condition", "condition_start", "diagnosis"),
    ("procedure_occurrence", "procedure", "procedure", "procedure"),
    ("drug_exposure", "drug", "drug_exposure_start", "medication"),
)


def build_event_mappings(
    data: DataSettings, concepts: Concepts, visits: pl.DataFrame
) -> list[EventMapping]:
    """Return the mappings of the clinical tables.

    `data` supplies the result delays, `concepts` the names, and `visits` is the table of
    encounters.
    """
    mapper = _RowMapper(concepts, CodingTimes(visits), ResultDelays(data.result_delays))
    results = [
        EventMapping(
            "measurements",
            table,
            f"{_get_concept_columns(table)} {_get_timing_columns(table, table)} {_RESULT_COLUMNS}",
            partial(mapper.map_results, table),
        )
        for table in ("measurement", "observation")
    ]
    codes = [
        EventMapping(
            "codes",
            table,
            f"{_get_concept_columns(prefix)} {_get_timing_columns(prefix, time_prefix)}",
            partial(mapper.map_codes, prefix, time_prefix, kind),
        )
        for table, prefix, time_prefix, kind in _CODE_TABLES
    ]
    note_columns = f"{_NOTE_COLUMNS} {_get_timing_columns('note', 'note')}"
    return [*results, *codes, EventMapping("notes", "note", note_columns, mapper.map_notes)]


def _get_concept_columns(prefix: str) -> str:
    return f"{prefix}_concept_id {prefix}_source_value? {prefix}_source_concept_id?"


def _get_timing_columns(prefix: str, time_prefix: str) -> str:
    return f"{get_time_columns(time_prefix)} {prefix}_type_concept_id? visit_occurrence_id?"


def _format_concept(prefix: str) -> pl.Expr:
    concept = pl.col(f"{prefix}_concept_id")
    return pl.when(concept != "0").then("OMOP:" + concept)


@dataclass(frozen=True)
class _RowMapper:
    concepts: Concepts
    coding_times: CodingTimes
    result_delays: ResultDelays

    def map_results(self, prefix: str, batch: pl.DataFrame) -> pl.DataFrame:
        operator = pl.col("operator_concept_id").replace_strict(_OPERATORS, default=None)
        result_text = pl.coalesce(
            operator + pl.col("value_as_number"),
            self.concepts.get_names(batch["value_as_concept_id"]),
            "value_as_string",
            "value_source_value",
            _format_concept("value_as"),
        )
        names = (
            self.concepts.get_names(batch[f"{prefix}_concept_id"]),
            f"{prefix}_source_value",
            _format_concept(prefix),
        )
        type_name = self.concepts.get_names(batch[f"{prefix}_type_concept_id"])
        delay = self.result_delays.get_delays(
            batch,
            pl.concat_str(*names, type_name, separator=" ", ignore_nulls=True),
            pl.when(pl.col("value_as_number").is_null()).then(result_text),
        )
        time = self._get_known_time(batch, prefix, prefix)
        # An observation without a value asserts its concept.
        default_value = pl.lit("recorded" if prefix == "observation" else None)
        unit_name = self.concepts.get_names(batch["unit_concept_id"])
        return select_event_columns(
            batch,
            time=pl.when(time.is_not_null()).then(
                pl.max_horizontal(time, get_latest_time(prefix) + delay)
            ),
            name=pl.coalesce(names),
            value=pl.coalesce(coalesce_result("value_as_number", result_text), default_value),
            unit=pl.coalesce("unit_source_value", unit_name, _format_concept("unit")),
            low="range_low",
            high="range_high",
        )

    def map_codes(
        self, prefix: str, time_prefix: str, kind: str, batch: pl.DataFrame
    ) -> pl.DataFrame:
        return select_event_columns(
            batch,
            time=self._get_known_time(batch, prefix, time_prefix),
            code=pl.coalesce(_format_concept(prefix), f"{prefix}_source_value"),
            kind=pl.lit(kind),
            description=self.concepts.get_names(batch[f"{prefix}_concept_id"]),
        )

    def map_notes(self, batch: pl.DataFrame) -> pl.DataFrame:
        return select_event_columns(
            batch,
            note_id="note_id",
            time=self._get_known_time(batch, "note", "note"),
            kind=pl.coalesce(self.concepts.get_names(batch["note_class_concept_id"]), "note_title"),
            text="note_text",
        )

    def _get_known_time(self, batch: pl.DataFrame, prefix: str, time_prefix: str) -> pl.Series:
        # ETLs date diagnoses back to the visit's start, and give billed ones the generic EHR type.
        billed = self.concepts.is_billed(batch, prefix) | (prefix == "condition")
        return self.coding_times.postpone_billed(batch, time_prefix, billed)
