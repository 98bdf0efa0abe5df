"""BRAT annotations as the entities of a cohort's notes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import polars as pl

from chartfuse.cohort import table_schemas
from chartfuse.cohort.flow import FlowStep
from chartfuse.parsing.text import read_free_text
from chartfuse.readers.brat import (
    Document,
    Span,
    list_annotation_files,
    read_document,
    read_text,
    read_without_source,
)
from chartfuse.runtime.errors import InputError

_FIRST_MARKER = 0xF0000
_MARKER = re.compile("([\U000f0000-\U0010ffff])")


def read_entities(
    directory: Path, notes: pl.DataFrame, ids: pl.Series, flow: list[FlowStep]
) -> pl.DataFrame:
    """Return the entities of `notes` from the BRAT files in `directory`, and count them in `flow`.

    A file is named after its note's id, or after the encounter's id in `ids` if that has one note.
    """
    files = {path.stem: path for path in list_annotation_files(directory)}
    flow.append(FlowStep("entities", "files read", len(files), "read"))
    candidates = notes.with_columns(
        id=ids.gather(notes["row"]), is_only_note=pl.len().over("row") == 1
    )
    has_own_file = pl.col("note_id").is_in(list(files))
    candidates = candidates.select(
        "note_id",
        "text",
        file=pl.when(has_own_file).then("note_id").when("is_only_note").then("id"),
    )
    matched = candidates.filter(pl.col("file").is_in(list(files))).unique(
        "note_id", maintain_order=True
    )
    conflicts = candidates.join(matched, on="note_id").filter(
        pl.col("text") != pl.col("text_right")
    )
    for name in conflicts["note_id"].head(1):
        raise InputError(f"{directory}: two different notes have the note_id {name!r}. Rename one.")
    flow.append(
        FlowStep("entities", "files of no note in use", len(files) - matched["file"].n_unique())
    )
    rows: list[tuple[str | int | None, ...]] = []
    for note_id, text, name in matched.iter_rows():
        text_path = files[name].with_suffix(".txt")
        if text_path.exists():
            document = read_document(files[name], read_text(text_path))
        else:
            document = read_without_source(files[name], text)
        spans = list(_align_spans(document, text, text_path))
        mismatch_count = document.mismatched + len(document.spans) - len(spans)
        flow.append(FlowStep("entities", "spans that do not match the note's text", mismatch_count))
        rows += [
            (note_id, span.start, span.end, span.type, span.code, span.assertion) for span in spans
        ]
    return pl.DataFrame(rows, table_schemas.SCHEMAS["entities"], orient="row")


def _align_spans(document: Document, note: str, path: Path) -> Iterator[Span]:
    """Yield the spans of `document` with offsets into `note`, which is its normalized text."""
    if document.text == note:
        yield from document.spans
        return
    # A private-use character marks each offset through normalization and markup removal.
    offsets = sorted({offset for span in document.spans for offset in (span.start, span.end)})
    markers = {offset: chr(_FIRST_MARKER + index) for index, offset in enumerate(offsets)}
    marked = document.text[: min(offsets, default=None)] + "".join(
        markers[start] + document.text[start:end]
        for start, end in pairwise([*offsets, len(document.text)])
    )
    pieces = _MARKER.split(read_free_text(pl.Series([marked]))[0] or "")
    if (shift := "".join(pieces[::2]).find(note)) < 0:
        raise InputError(f"{path} is not the text of the note that it is named after.")
    positions = dict(zip(pieces[1::2], accumulate(map(len, pieces[::2])), strict=False))
    for span in document.spans:
        start, end = (positions.get(markers[offset]) for offset in (span.start, span.end))
        if start is not None and end is not None and max(start, shift) < end <= shift + len(note):
            yield replace(span, start=max(start - shift, 0), end=end - shift)
