"""Occlusion: copies of one chart, each with one part removed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from chartfuse.agents.evidence.sentences import split_sentences
from chartfuse.cohort import Cohort
from chartfuse.cohort.cohort import concatenate_charts

_MAX_VALUES_PER_TABLE = 200
_MAX_TEXT_OCCLUSIONS = 24


class Occlusion(NamedTuple):
    """The removal of one part of a chart, which `name` describes."""

    name: str
    tables: dict[str, pl.DataFrame]
    """The chart's tables that change."""


def apply_occlusions(chart: Cohort, occlusions: Sequence[Occlusion]) -> Cohort:
    """Return a cohort with one copy of `chart`, a cohort of one, for each of `occlusions`."""

    def replace_tables(tables: dict[str, pl.DataFrame]) -> Cohort:
        extras = {name: tables.get(name, table) for name, table in chart.extras.items()}
        table_changes = {name: table for name, table in tables.items() if name not in extras}
        return replace(chart, **table_changes, extras=extras)  # type: ignore[arg-type]

    return concatenate_charts([replace_tables(occlusion.tables) for occlusion in occlusions])


def occlude_modalities(chart: Cohort) -> Iterator[Occlusion]:
    """Yield an occlusion for each modality that `chart` has."""
    if len(chart.notes):
        yield Occlusion("notes", {"notes": chart.notes.clear(), "entities": chart.entities.clear()})
    if any(column.count() for column in chart.variables):
        yield Occlusion("variables", {"variables": chart.variables.clear(1)})
    tables = {name: getattr(chart, name) for name in ("measurements", "codes", "images")}
    for name, table in (tables | chart.extras).items():
        if len(table):
            yield Occlusion(name, {name: table.clear()})


def occlude_structured_inputs(chart: Cohort) -> list[Occlusion]:
    """Return an occlusion for each variable, test and code of `chart`."""
    occlusions = [
        Occlusion(column.name, {"variables": chart.variables.with_columns(column.clear(1))})
        for column in chart.variables
        if column.count()
    ]
    for name, key in (("measurements", "name"), ("codes", "code")):
        table = getattr(chart, name)
        values = table[key].unique(maintain_order=True).head(_MAX_VALUES_PER_TABLE)
        occlusions += [
            Occlusion(value, {name: table.filter(pl.col(key) != value)}) for value in values
        ]
    return occlusions


def occlude_text(chart: Cohort) -> list[Occlusion]:
    """Return an occlusion for each word of `chart`, or else each sentence or run of sentences."""
    texts = chart.notes["text"].to_list()
    spans = [
        (note, *word.span())
        for note, text in enumerate(texts)
        for word in re.finditer(r"\S+", text)
    ]
    if len(spans) > _MAX_TEXT_OCCLUSIONS:
        spans = [(note, *span) for note, text in enumerate(texts) for span in split_sentences(text)]
    span_groups = np.array_split(spans, min(len(spans), _MAX_TEXT_OCCLUSIONS)) if spans else []
    return [_mask_spans(chart, group.tolist()) for group in span_groups]


def occlude_entities(chart: Cohort) -> list[Occlusion]:
    """Return an occlusion for each of the most frequently mentioned entities of `chart`."""
    notes = chart.notes.with_row_index("note").select("note", "note_id", "text")
    words = pl.col("text").str.slice("start", pl.col("end") - pl.col("start")).str.to_lowercase()
    mentions = chart.entities.join(notes, on="note_id", maintain_order="left").with_columns(
        text=words
    )
    groups = sorted(mentions.partition_by("text"), key=len, reverse=True)[:_MAX_TEXT_OCCLUSIONS]
    return [
        _mask_spans(chart, group.select("note", "start", "end").rows())._replace(
            name=f"{group['text'][0]} ({group['type'][0]})"
        )
        for group in groups
    ]


def _mask_spans(chart: Cohort, spans: Sequence[Sequence[int]]) -> Occlusion:
    """Replace `spans`, each (note, start, end), with spaces, so that other offsets stay valid."""
    texts, entities, masked_texts = chart.notes["text"].to_list(), chart.entities, []
    for note, start, end in spans:
        masked_texts.append(texts[note][start:end])
        texts[note] = texts[note][:start] + " " * (end - start) + texts[note][end:]
        overlaps = (pl.col("start") < end) & (pl.col("end") > start)
        entities = entities.filter(
            ~(overlaps & (pl.col("note_id") == chart.notes["note_id"][note]))
        )
    notes = chart.notes.with_columns(text=pl.Series(texts))
    return Occlusion(
        " ".join(" ".join(masked_texts).split()), {"notes": notes, "entities": entities}
    )
