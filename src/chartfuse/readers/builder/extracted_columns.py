"""The columns of `data.extract`. They are empty until a language model has read the notes."""

from collections.abc import Iterable
from dataclasses import replace

import polars as pl

from chartfuse.cohort import Cohort, column_names
from chartfuse.cohort.extraction import Extraction
from chartfuse.cohort.flow import FlowStep
from chartfuse.cohort.raw_encounter_table import RawEncounterTable, SourceEncounters
from chartfuse.readers.tables.raw_table import format_cells
from chartfuse.runtime.errors import InputError


def reserve_columns(source: SourceEncounters, names: Iterable[str]) -> SourceEncounters:
    """Return `source` with an empty column for each of the extracted `names`."""
    table = source.raw_encounters
    for name in dict.fromkeys(names):
        if table.has_column(name):
            raise InputError(
                f"data.extract.{name}: {table.source} has that column, and the variable is "
                "extracted from the notes. Rename one of them."
            )
        table = _set_columns(table, [pl.Series(name, dtype=pl.String).clear(len(table))])
    return source if table is source.raw_encounters else replace(source, raw_encounters=table)


def fill_columns(cohort: Cohort, extraction: Extraction) -> Cohort:
    """Return `cohort` with the answers of `extraction` as columns, and as variables if named so."""
    source, columns = cohort.source_encounters, []
    for name, question in extraction.questions.items():
        cells = extraction.answers[name]["value"].alias(name)
        if question.settings.kind == "number":
            decimal_mark = cohort.raw_encounters.conventions.decimal or "."
            cells = format_cells(cells.cast(pl.Float64)).str.replace(r"\.", decimal_mark)
        columns.append(cells)
    table, source_size = _set_columns(cohort.raw_encounters, columns), len(source.raw_encounters)
    source_columns = [x.clear(source_size).scatter(cohort.source_indices, x) for x in columns]
    variables = [
        table.read_variable(name, kind, "data.features")
        for name, kind in cohort.variable_kinds.items()
        if column_names.find_column(name, extraction.questions)
    ]
    previous = cohort.extraction
    return replace(
        cohort,
        raw_encounters=table,
        source_encounters=replace(
            source, raw_encounters=_set_columns(source.raw_encounters, source_columns)
        ),
        variables=cohort.variables.with_columns(variables),
        extraction=Extraction(
            {**previous.questions, **extraction.questions},
            {**previous.answers, **extraction.answers},
        ),
    )


def filter_encounters(cohort: Cohort, where: str | None) -> Cohort:
    """Return the encounters of `cohort` that meet `where`, a condition on extracted columns."""
    if where is None:
        return cohort
    passes = cohort.raw_encounters.evaluate_condition(where, "data.where")
    if not (passes := passes | pl.Series(cohort.is_invalid)).any():
        raise InputError(f"data.where: no encounter meets {where}. See `chartfuse extract`.")
    step = FlowStep(
        "encounters", "do not meet data.where on extracted values", int((~passes).sum())
    )
    selected = cohort.take(passes.arg_true().to_numpy())
    return replace(selected, flow=(*cohort.flow, step)) if step.count else selected


def _set_columns(table: RawEncounterTable, columns: list[pl.Series]) -> RawEncounterTable:
    return replace(table, frame=table.frame.with_columns(columns))
