"""Reading a whole table as text, as the encounters and labels tables are."""

import polars as pl

from chartfuse.cohort.raw_encounter_table import RawEncounterTable
from chartfuse.parsing.conventions import LINE_COLUMN, Conventions
from chartfuse.parsing.text import cast_to_text
from chartfuse.readers.tables.table import Table, format_default_name
from chartfuse.runtime.errors import InputError


def read_raw_table(table: Table, conventions: Conventions) -> RawEncounterTable:
    """Return all of `table` as text, to be parsed by `conventions`.

    Empty rows are dropped, and so are the repeated headers of concatenated exports.
    """
    collected = table.collect()
    text = pl.DataFrame([format_cells(column) for column in collected.drop(LINE_COLUMN)])
    text = text.select(pl.when(pl.all().str.contains(r"\S")).then(pl.all()).name.keep())
    cells = [
        column
        for index, column in enumerate(text, 1)
        if column.name != format_default_name(index) or column.count()
    ]
    is_empty = pl.all_horizontal(pl.exclude(LINE_COLUMN).is_null())
    is_header = pl.all_horizontal(
        True, *(pl.nth(index).eq_missing(column.name) for index, column in enumerate(cells[:5]))
    )
    frame = pl.DataFrame([*cells, collected[LINE_COLUMN]])
    if not cells or (frame := frame.filter(~(is_empty | is_header))).is_empty():
        raise InputError(f"{table.name} has column names but no rows. Export it again.")
    conventions = table.get_conventions(conventions)
    return RawEncounterTable(table.name, frame, conventions, dtypes=dict(collected.schema))


def format_cells(cells: pl.Series) -> pl.Series:
    """Return `cells` as text. A number such as 1.234 gets a fourth decimal, to be unambiguous."""
    text = cast_to_text(cells)
    return (
        text.str.replace(r"^-?[1-9]\d{0,2}\.\d{3}$", "${0}0") if cells.dtype.is_numeric() else text
    )
