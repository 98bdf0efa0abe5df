"""Parsing the cells of the events that are linked to an encounter."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from chartfuse.cohort import table_schemas
from chartfuse.cohort.flow import FlowStep
from chartfuse.cohort.variables import NUMBER, infer_variable_kind
from chartfuse.parsing.conventions import LINE_COLUMN, Conventions, locate_cell_errors
from chartfuse.parsing.identifiers import read_identifiers
from chartfuse.parsing.markup import continues_markup
from chartfuse.parsing.results import parse_results, read_numbers
from chartfuse.parsing.text import (
    cast_to_text,
    is_null_text,
    map_distinct,
    read_free_text,
    read_non_null_text,
    read_short_text,
)
from chartfuse.readers.source import Feed

ROLES = {
    "notes": (("text",), ("kind", "note_id", "line")),
    "measurements": (("name", "value"), ("unit", "low", "high")),
    "codes": (("code",), ("kind", "description")),
    "images": (("image",), ("kind", "report")),
}
"""The required and optional columns of each modality, besides its owner and its time."""
_HAS_CONTENT = {
    "notes": pl.col("text").is_not_null(),
    "codes": pl.col("code").is_not_null(),
    "images": pl.col("path").is_not_null(),
    "measurements": pl.col("name").is_not_null()
    & (pl.col("value").is_not_null() | pl.col("text").is_not_null()),
}


def get_default_column(role: str) -> str:
    """Return the column name that fills `role` if the study names none."""
    return "path" if role == "image" else role


@dataclass(frozen=True)
class LinkedEvents:
    """The unparsed `cells` of `feed` by role, and the events among them that are linked."""

    feed: Feed
    roles: dict[str, str]
    cells: dict[str, pl.Series]
    events: np.ndarray
    """For each link to an encounter, the index of its event in `cells`."""
    conventions: Conventions

    def take_cells(self, role: str) -> pl.Series:
        """Return the cells of `role` for each link, and release them from `cells`."""
        return self.cells.pop(role).gather(self.events)

    def parse_column(self, role: str, parser: Callable[[pl.Series], pl.Series]) -> pl.Series:
        """Return `take_cells` of `role`, with `parser` applied to each distinct value."""
        source = pl.DataFrame([self.cells[role], self.cells[LINE_COLUMN]])
        with locate_cell_errors(self.feed.table.name, source, role, self.roles.get(role, role)):
            return map_distinct(self.take_cells(role), parser).alias(role)

    def parse_numbers(self, cells: pl.Series) -> pl.Series:
        """Return the numeric value of each of `cells`, or null."""
        return read_numbers(cells, self.conventions)


def parse_events(linked: LinkedEvents, rows: np.ndarray, flow: list[FlowStep]) -> pl.DataFrame:
    """Return a parsed row for each link of `linked`, whose encounters are `rows`.

    Empty events are dropped, and counted in `flow`.
    """
    modality, event_indices = linked.feed.modality, None
    is_used = np.zeros(len(linked.cells[LINE_COLUMN]), dtype=bool)
    is_used[linked.events] = True
    if is_used.sum() < len(rows):  # an event that several encounters share is read and stored once
        event_indices = (np.cumsum(is_used, dtype=np.uint32) - 1)[linked.events]
        linked = replace(linked, events=np.flatnonzero(is_used))
    table = _read_cells(linked)
    # Rows that may be fragments of notes still have their raw text.
    has_lines = modality == "notes" and ("line" in table.columns or "note_id" in table.columns)
    has_content = table.with_columns(__has_content=_HAS_CONTENT.get(modality, True))[
        "__has_content"
    ].to_numpy()
    flow.append(FlowStep(modality, "empty, or marked as missing", int((~has_content).sum())))
    if event_indices is None and has_content.all():
        table = table.with_columns(row=pl.Series(rows))
    else:
        is_selected = has_content if event_indices is None else has_content[event_indices]
        indices = pl.Series(
            np.flatnonzero(has_content) if event_indices is None else event_indices[is_selected],
            dtype=pl.UInt32,
        )
        # A column at a time, so that the table is never in memory twice.
        columns = [table.drop_in_place(name).gather(indices) for name in table.columns]
        table = pl.DataFrame([pl.Series("row", rows[is_selected]), *columns])
    if modality not in ROLES:
        return table.select("row", pl.exclude("row"))
    return table_schemas.conform_table(modality, _join_lines(table) if has_lines else table)


def _read_cells(linked: LinkedEvents) -> pl.DataFrame:
    columns = [linked.take_cells("time")]
    if linked.feed.modality not in ROLES:
        other_roles = [role for role in linked.roles if role != "time"]
        return pl.DataFrame(
            [
                *columns,
                *(linked.parse_column(role, _build_extra_parser(linked)) for role in other_roles),
            ]
        )
    parsers = _build_parsers(linked)
    columns += [
        linked.parse_column(role, parsers[role]) for role in linked.roles if role in parsers
    ]
    table = pl.DataFrame(columns).rename({"image": "path"}, strict=False)
    return _add_results(table, linked) if linked.feed.modality == "measurements" else table


def _build_extra_parser(linked: LinkedEvents) -> Callable[[pl.Series], pl.Series]:
    """Return a parser for the columns of an extra table, which only its plug-in can interpret."""
    return lambda cells: (
        linked.parse_numbers(cells)
        if cells.dtype == pl.String and infer_variable_kind(cells) == NUMBER
        else cells
    )


def resolve_image_paths(cells: pl.Series, directories: tuple[Path, ...]) -> pl.Series:
    """Return `cells` as absolute paths, each in the first of `directories` that has the file."""

    def resolve_path(cell: str) -> str:
        candidates = [directory / cell.replace("\\", "/") for directory in directories]
        # Unlike Path.exists, this does not raise on a cell too long to be a path.
        return str(next(filter(os.path.exists, candidates), candidates[0]).absolute())

    text = cast_to_text(cells).str.strip_chars()
    paths = [path and resolve_path(path) for path in text.set(is_null_text(text), None)]
    return pl.Series(cells.name, paths, pl.String)


def _build_parsers(linked: LinkedEvents) -> dict[str, Callable[[pl.Series], pl.Series]]:
    directories = (linked.feed.image_directory, Path(linked.feed.table.name).parent)
    return {
        "name": read_short_text,  # NA is sodium, not a missing value
        **dict.fromkeys(("kind", "unit", "code", "description"), read_non_null_text),
        **dict.fromkeys(("low", "high", "line"), linked.parse_numbers),
        **dict.fromkeys(("text", "report"), cast_to_text),
        "note_id": read_identifiers,
        "image": lambda cells: resolve_image_paths(cells, directories),
    }


def _add_results(table: pl.DataFrame, linked: LinkedEvents) -> pl.DataFrame:
    """Return `table` with `value` and `text`. A unit inside a result overrides the unit column."""
    source = pl.DataFrame([linked.cells["value"], linked.cells[LINE_COLUMN]])
    with locate_cell_errors(linked.feed.table.name, source, "value", linked.roles["value"]):
        results = parse_results(
            linked.take_cells("value"), linked.conventions, ("value", "text", "unit")
        )
    units = results.drop_in_place("unit")
    if not units.count():
        return table.hstack(results)
    if "unit" in table.columns:
        is_flag = (units == "h") & table["unit"].is_not_null()
        units = units.set(is_flag, None).fill_null(table["unit"])
    return table.hstack(results).with_columns(units)


def _join_lines(rows: pl.DataFrame) -> pl.DataFrame:
    """Return one note for the `rows` that share a `note_id`, or have lines and a time and kind.

    Epic exports a note in this way. It runs after the prediction time is applied, so that only a
    later addendum is dropped.
    """
    has_fragments = "line" in rows.columns or (
        rows.select("row", "note_id").drop_nulls().is_duplicated().any()
    )
    notes = _concatenate_lines(rows, _build_note_keys(rows)) if has_fragments else rows
    return notes.with_columns(text=_read_distinct_texts(notes)).drop_nulls("text")


def _read_distinct_texts(notes: pl.DataFrame) -> pl.Series:
    """Return the prose of `notes`. A note that several encounters share is read and stored once."""
    if "note_id" not in notes.columns or not notes["note_id"].is_duplicated().any():
        return read_free_text(notes["text"])
    first_indices = notes.with_row_index().select(pl.first("index").over("text")).to_series()
    distinct = first_indices.unique().sort()
    return read_free_text(notes["text"].gather(distinct)).gather(
        distinct.search_sorted(first_indices)
    )


def _build_note_keys(rows: pl.DataFrame) -> list[pl.Expr]:
    index = pl.int_range(pl.len())
    if "note_id" in rows.columns:
        ordinal = pl.when(pl.col("note_id").is_null()).then(index).alias("ordinal")
        return [pl.col("row"), pl.col("note_id"), ordinal]
    keys = [pl.col(name) for name in ("row", "time", "kind") if name in rows.columns]
    # Two notes of one day both have a line 1.
    return [*keys, index.over(*keys, "line").alias("ordinal")]


def _concatenate_lines(rows: pl.DataFrame, keys: list[pl.Expr]) -> pl.DataFrame:
    order = "line" if "line" in rows.columns else "index"
    names = [key.meta.output_name() for key in keys]
    lines = (
        rows.with_columns(keys)
        .with_row_index("index")
        .unique([*names, "text", *{order} - {"index"}], keep="first", maintain_order=True)
        .sort(order, "text", maintain_order=True)
    )
    text = pl.col("text")
    needs_line_break = (
        text.str.contains(r"^\S") & text.shift().str.contains(r"\S$") & ~continues_markup(text)
    )
    joined = pl.when(needs_line_break).then("\n" + text).otherwise(text).str.join("")
    other_columns = [
        name for name in ("time", "kind") if name in rows.columns and name not in names
    ]
    notes = lines.group_by(names).agg(
        joined.alias("text"),
        pl.col("index").max(),
        *(
            pl.col(name).max() if name == "time" else pl.col(name).drop_nulls().first()
            for name in other_columns
        ),
    )
    return notes.sort("index").drop("index", "ordinal")
