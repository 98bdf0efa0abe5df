"""The text encoder's vectors for each encounter's notes and entities."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field

from chartfuse.cohort import Cohort
from chartfuse.cohort.faults import emit_warning
from chartfuse.engines.hub import ModelFiles
from chartfuse.entities.mention_finder import MentionFinder, MentionSource
from chartfuse.features.extractors.base import FeatureExtractor, FeatureState
from chartfuse.features.ragged_array import RaggedArray, to_object_array
from chartfuse.run_context import RunContext
from chartfuse.runtime.settings import Settings


class TextSettings(Settings):
    """The keys that control how notes are encoded."""

    pooling: Literal["auto", "cls", "mean"] = "auto"
    """This selects how a window's tokens become one vector. `auto` uses the pooling that the
    encoder was trained with."""
    window: int = Field(default=512, ge=16)
    """A window has this many tokens, or as many as the encoder accepts if that is fewer."""
    overlap: int = Field(default=64, ge=0)
    """Adjacent windows share this many tokens, up to half a window."""
    entities: Literal["auto", "annotations", "tagger"] = "auto"
    """This selects the source of mentions. `auto` uses the annotations if the cohort has any."""


@dataclass(frozen=True)
class EncodedNotes:
    """The vectors of each encounter's notes."""

    window_vectors: RaggedArray
    type_vectors: RaggedArray
    """The mean vector of each entity type's mentions."""
    type_names: np.ndarray
    """For each encounter, a list with the name of each of its `type_vectors`."""
    mention_source: MentionSource | None
    precision: str | None
    """The precision that the encoder ran in, or None if there was no text."""
    pooling: str

    def __len__(self) -> int:
        return len(self.window_vectors)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            window_vectors=self.window_vectors[rows],
            type_vectors=self.type_vectors[rows],
            type_names=self.type_names[rows],
        )


@dataclass(frozen=True, kw_only=True)
class TextProvenance(FeatureState):
    """What determined the training vectors, other than the pretrained models."""

    mention_source: MentionSource | None = field(metadata={"key": "entities"})
    precision: str | None = field(metadata={"key": "encoder precision"})
    pooling: str | None = None

    def describe(self) -> dict[str, Any]:
        """Return the source of mentions and the encoder's precision, where they apply."""
        details = {"entities": self.mention_source, "encoder precision": self.precision}
        return {key: value for key, value in details.items() if value}


@dataclass(frozen=True)
class TextExtractor(FeatureExtractor):
    """Encodes notes in `language` under `settings`, and their mentions if `uses_entities`."""

    settings: TextSettings
    language: str
    uses_entities: bool = False

    def locate_models(
        self, cohort: Cohort, run_context: RunContext, state: TextProvenance | None = None
    ) -> dict[str, ModelFiles]:
        """Return the encoder, and the tagger if `cohort` or `state` requires it."""
        finder = self._select_finder(cohort, run_context, state)
        tagger = finder.locate_models(run_context) if finder else {}
        return {"encoder": run_context.model_pool.get_files("encoder", self.language), **tagger}

    def prepare(
        self, cohort: Cohort, run_context: RunContext, state: TextProvenance | None = None
    ) -> EncodedNotes:
        """Encode the notes of `cohort`, and warn if `state` was fitted in another precision."""
        finder, settings = self._select_finder(cohort, run_context, state), self.settings
        pooling = self._resolve_pooling(run_context, state)
        key = ("text", len(cohort), self.language, finder, pooling)
        encoded = run_context.memoize(
            cohort.notes,
            (*key, settings.window, settings.overlap),
            lambda: self._encode_notes(cohort, run_context, finder, pooling),
        )
        if state and state.precision and encoded.precision not in (None, state.precision):
            emit_warning(
                f"The model was trained on text encoded in {state.precision}, and is scored in "
                f"{encoded.precision}, which moves risks slightly. With models.precision = 'fp32' "
                "in both, every machine agrees."
            )
        return encoded

    def _select_finder(
        self, cohort: Cohort, run_context: RunContext, state: TextProvenance | None
    ) -> MentionFinder | None:
        if not self.uses_entities:
            return None
        sources = self.settings.entities, state.mention_source if state else None
        return MentionFinder.from_cohort(cohort, run_context, self.language, *sources)

    def _resolve_pooling(self, run_context: RunContext, state: TextProvenance | None) -> str:
        from chartfuse.engines.encoders.encoder import get_default_pooling, get_sentence_pooling

        if self.settings.pooling != "auto":
            return self.settings.pooling
        files = run_context.model_pool.get_files("encoder", self.language)
        return (
            (state.pooling or get_sentence_pooling(files)) if state else get_default_pooling(files)
        )

    def _encode_notes(
        self, cohort: Cohort, run_context: RunContext, finder: MentionFinder | None, pooling: str
    ) -> EncodedNotes:
        from chartfuse.features.embedding import Embedder

        files, settings = run_context.model_pool.get_files("encoder", self.language), self.settings
        embedder = Embedder(files, run_context, pooling, settings.window, settings.overlap)
        texts, rows = cohort.notes["text"].to_list(), cohort.notes["row"].to_list()
        # For each encounter and type: the sum of the mentions' vectors, and then their count.
        totals: list[dict[str, np.ndarray]] = [{} for _ in range(len(cohort))]
        if finder:
            names, spans = _group_by_note(finder.find_mentions(cohort, run_context), len(texts))
            sums = embedder.embed_entity_types(texts, spans)
            for row, note_names, note_sums in zip(rows, names, sums, strict=True):
                for name, type_sum in zip(note_names, note_sums, strict=True):
                    if type_sum[-1]:
                        totals[row][name] = totals[row].get(name, 0) + type_sum
        width = embedder.width
        tables = [np.reshape([*by_type.values()], (-1, width + 1)) for by_type in totals]
        means = [table[:, :-1] / table[:, -1:] for table in tables]
        return EncodedNotes(
            RaggedArray.from_arrays(embedder.embed_windows(texts), rows, len(cohort), width),
            RaggedArray.from_arrays(means, range(len(cohort)), len(cohort), width),
            to_object_array([list(by_type) for by_type in totals]),
            finder.source if finder else None,
            embedder.resolve_precision() if texts else None,
            pooling,
        )


def _group_by_note(
    mentions: pl.DataFrame, note_count: int
) -> tuple[list[dict[str, int]], list[list[Any]]]:
    """Return each note's type indices by name, and its `(start, end, type index)` spans."""
    indices: list[dict[str, int]] = [{} for _ in range(note_count)]
    spans: list[list[Any]] = [[] for _ in range(note_count)]
    for note, start, end, name in mentions.select("note", "start", "end", "type").iter_rows():
        spans[note].append((start, end, indices[note].setdefault(name, len(indices[note]))))
    return indices, spans
