"""The columns and the row order of a cohort's tables."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from chartfuse.parsing.times import TIME

_EVENT = {"row": pl.UInt32, "time": TIME}
_TEXT, _NUMBER = pl.String, pl.Float64

SCHEMAS: dict[str, dict[str, Any]] = {
    "notes": {"row": pl.UInt32, "note_id": _TEXT, "time": TIME, "kind": _TEXT, "text": _TEXT},
    "measurements": {
        **_EVENT,
        **{"name": _TEXT, "value": _NUMBER, "text": _TEXT, "unit": _TEXT},
        **{"low": _NUMBER, "high": _NUMBER},
    },
    "codes": {**_EVENT, "code": _TEXT, "kind": _TEXT, "description": _TEXT},
    "images": {**_EVENT, "path": _TEXT, "kind": _TEXT, "report": _TEXT},
    "entities": {
        **{"note_id": _TEXT, "start": pl.Int64, "end": pl.Int64},
        **{"type": _TEXT, "code": _TEXT, "assertion": _TEXT},
    },
}
EVENT_TABLES = ("notes", "measurements", "codes", "images")
_CONTENT_COLUMNS = {
    "notes": ("kind", "text"),
    "measurements": ("name", "value", "text", "unit", "low", "high"),
    "codes": ("code", "kind", "description"),
    "images": ("kind", "report", "path"),
}
_NAME_COLUMNS = ("kind", "name", "code", "unit")


def conform_table(table: str, frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with exactly the columns of `table`. A missing column is null."""
    return frame.select(
        (pl.col(name) if name in frame.columns else pl.lit(None).alias(name)).cast(dtype)
        for name, dtype in SCHEMAS[table].items()
    )


def make_empty_table(table: str) -> pl.DataFrame:
    """Return a frame with the columns of `table` and no rows."""
    return pl.DataFrame(schema=SCHEMAS[table])


def sort_ties(modality: str, table: pl.DataFrame, last_kinds: Sequence[str] = ()) -> pl.DataFrame:
    """Return `table`, which is sorted by row and time, with its ties sorted by content.

    The order of a file then changes no chart. `modality` names the table. Ties whose kind is in
    `last_kinds` come last and in that order: they are the text or image columns of the encounters
    table. `table` is consumed, to limit peak memory.
    """
    if len(table) < 2:
        return table
    follows_tie = _equals_previous(table["row"]) & _equals_previous(table["time"])
    if not follows_tie.any():
        return table
    tied = (follows_tie | follows_tie.shift(-1, fill_value=False)).arg_true()
    keys = [(~follows_tie.gather(tied)).cum_sum()]
    if last_kinds:
        ranks = {kind: rank for rank, kind in enumerate(dict.fromkeys(last_kinds))}
        keys.append(table["kind"].gather(tied).replace_strict(ranks, default=-1))
    for name in _CONTENT_COLUMNS[modality]:
        cells = table[name].gather(tied)
        if cells.count():
            keys.append(_rank_names(cells) if name in _NAME_COLUMNS else cells)
    if "note_id" in table.columns:
        keys.append(table["note_id"].gather(tied))
    frame = pl.DataFrame({str(index): key for index, key in enumerate(keys)})
    order = tied.gather(frame.select(pl.arg_sort_by(frame.columns)).to_series())
    columns = []
    for name in table.columns:
        cells = table.drop_in_place(name)
        if not (ordered := cells.gather(order)).equals(cells.gather(tied)):
            cells = cells.scatter(tied, ordered)
        columns.append(cells)
    return pl.DataFrame(columns)


def _equals_previous(cells: pl.Series) -> pl.Series:
    return pl.concat([pl.Series([False]), cells[1:].eq_missing(cells[:-1])])


def _rank_names(cells: pl.Series) -> pl.Series:
    """Return sort keys for `cells` that ignore letter case, spacing and punctuation."""
    distinct = cells.unique()
    spellings = distinct.str.to_lowercase().str.replace_all(r"[\s_.-]", "")
    return cells.replace_strict(distinct, spellings.rank("dense"))
