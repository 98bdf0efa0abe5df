"""Inputs for networks: each extractor converts a batch of encounters to padded, masked tokens."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from chartfuse.cohort import Cohort
from chartfuse.cohort.schema.vocabulary import MIN_PATIENT_COUNT
from chartfuse.engines.hub import ModelFiles
from chartfuse.entities.mention_finder import MentionFinder, MentionSource
from chartfuse.features.extractors.base import FeatureState, TokenBatcher, TokenExtractor
from chartfuse.features.extractors.ngrams import BUCKET_COUNT
from chartfuse.features.extractors.structured import StructuredBlock, StructuredState
from chartfuse.features.extractors.text import (
    EncodedNotes,
    TextExtractor,
    TextProvenance,
    TextSettings,
)
from chartfuse.features.extractors.vectors import ImageExtractor, VectorScaler
from chartfuse.features.facts import Facts
from chartfuse.features.ragged_array import RaggedArray, to_object_array
from chartfuse.run_context import RunContext

_UNKNOWN_ID, _FIRST_VOCABULARY_ID = 1, 2
"""Zero is the ID of padding, and `_UNKNOWN_ID` that of every rare or new item."""


@dataclass(frozen=True)
class TextTokenState(TextProvenance):
    """The scalers of window and entity vectors, and the entity types that enough patients have."""

    window_scaler: VectorScaler = field(metadata={"key": "windows"})
    type_scaler: VectorScaler = field(metadata={"key": "types"})
    type_names: list[str]


class TextTokenExtractor(TextExtractor, TokenExtractor):
    """One token for each window of the notes, and one for each entity type."""

    state_class = TextTokenState

    def fit(self, values: EncodedNotes, patients: np.ndarray) -> TextTokenState:
        """Fit scalers to `values`, and list the entity types that enough `patients` have."""
        return TextTokenState(
            _fit_scaler(values.window_vectors),
            _fit_scaler(values.type_vectors),
            _build_vocabulary(values.type_names, patients),
            mention_source=values.mention_source,
            precision=values.precision,
            pooling=values.pooling,
        )

    def get_sizes(self, state: TextTokenState) -> dict[str, int]:
        """Return the vector width and the number of type IDs in `state`."""
        type_count = len(state.type_names) + _FIRST_VOCABULARY_ID
        return {"text": len(state.window_scaler.center), "types": type_count}

    def create_batcher(self, values: EncodedNotes, state: TextTokenState) -> TokenBatcher:
        """Return a batcher of the window and type vectors in `values`, scaled by `state`."""
        type_ids = _look_up_ids(values.type_names, state.type_names)

        def create_batch(rows: np.ndarray) -> dict[str, np.ndarray]:
            windows, window_mask = _pad_and_scale(values.window_vectors[rows], state.window_scaler)
            types, type_mask = _pad_and_scale(values.type_vectors[rows], state.type_scaler)
            return {
                "windows": windows,
                "window_mask": window_mask,
                "types": types,
                "type_mask": type_mask,
                "type_ids": _pad_ids([type_ids[row] for row in rows]),
            }

        return create_batch


class ImageTokenExtractor(ImageExtractor, TokenExtractor):
    """One token for each image patch."""

    state_class = VectorScaler

    def fit(self, values: RaggedArray, patients: np.ndarray) -> VectorScaler:
        """Fit a scaler to the patch vectors in `values`."""
        return _fit_scaler(values)

    def get_sizes(self, state: VectorScaler) -> dict[str, int]:
        """Return the vector width of `state`."""
        return {"image": len(state.center)}

    def create_batcher(self, values: RaggedArray, state: VectorScaler) -> TokenBatcher:
        """Return a batcher of the patch vectors in `values`, scaled by `state`."""
        names = ("patches", "patch_mask")
        return lambda rows: dict(zip(names, _pad_and_scale(values[rows], state), strict=True))


class VariableTokenExtractor(StructuredBlock, TokenExtractor):
    """One token for each variable, test (with all its statistics) or kind of code."""

    def get_sizes(self, state: StructuredState) -> dict[str, int]:
        """Return the number of selected columns in `state`."""
        return {"columns": len(_map_columns_to_tokens(state))}

    def create_batcher(self, values: Facts, state: StructuredState) -> TokenBatcher:
        """Return a batcher of the entries of `values` under `state`, with the token of each."""
        matrix, token_by_column = self.transform(values, state), _map_columns_to_tokens(state)
        if state.selection_mask is not None:
            matrix = matrix[:, state.selection_mask]

        def create_batch(rows: np.ndarray) -> dict[str, np.ndarray]:
            entries, stride = matrix[rows].tocoo(), len(token_by_column) + 1
            keys, key_indices = np.unique(
                entries.row.astype(np.int64) * stride + token_by_column[entries.col],
                return_inverse=True,
            )
            lengths = np.bincount(keys // stride, minlength=len(rows))
            mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = keys % stride + 1
            return {
                "variable_ids": ids,
                "columns": entries.col.astype(np.int64),
                "values": entries.data,
                "slots": np.flatnonzero(mask)[key_indices],
            }

        return create_batch


@dataclass(frozen=True)
class ConceptSequences:
    """For each encounter, a list of hash `buckets`: one per mention from `mention_source`."""

    buckets: np.ndarray
    mention_source: MentionSource

    def __len__(self) -> int:
        return len(self.buckets)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, buckets=self.buckets[rows])


@dataclass(frozen=True)
class ConceptState(FeatureState):
    """The hash `buckets` that enough patients have, among the mentions from `mention_source`."""

    buckets: np.ndarray
    mention_source: MentionSource = field(metadata={"key": "entities"})

    def describe(self) -> dict[str, Any]:
        """Return the source of mentions."""
        return {"entities": self.mention_source}


@dataclass(frozen=True)
class ConceptTokenExtractor(TokenExtractor):
    """One token for each mention: a hash of its assertion and its code, or else its text."""

    state_class = ConceptState

    settings: TextSettings
    language: str

    def locate_models(
        self, cohort: Cohort, run_context: RunContext, state: ConceptState | None = None
    ) -> dict[str, ModelFiles]:
        """Return the tagger, if `cohort` or `state` requires it."""
        return self._select_finder(cohort, run_context, state).locate_models(run_context)

    def prepare(
        self, cohort: Cohort, run_context: RunContext, state: ConceptState | None = None
    ) -> ConceptSequences:
        """Hash the mentions of `cohort`, in order."""
        from sklearn.utils import murmurhash3_32

        finder = self._select_finder(cohort, run_context, state)
        texts, rows = cohort.notes["text"].to_list(), cohort.notes["row"].to_list()
        mentions = finder.find_mentions(cohort, run_context)
        buckets: list[list[int]] = [[] for _ in range(len(cohort))]
        for note, start, end, code, assertion in mentions.select(
            "note", "start", "end", "code", "assertion"
        ).iter_rows():
            concept = code or " ".join(texts[note][start:end].lower().split())
            buckets[rows[note]].append(murmurhash3_32(f"{assertion} {concept}") % BUCKET_COUNT)
        return ConceptSequences(to_object_array(buckets), finder.source)

    def fit(self, values: ConceptSequences, patients: np.ndarray) -> ConceptState:
        """List the buckets of `values` that enough `patients` have."""
        buckets = np.array(_build_vocabulary(values.buckets, patients), np.int32)
        return ConceptState(buckets, values.mention_source)

    def get_sizes(self, state: ConceptState) -> dict[str, int]:
        """Return the number of concept IDs in `state`."""
        return {"concepts": len(state.buckets) + _FIRST_VOCABULARY_ID}

    def create_batcher(self, values: ConceptSequences, state: ConceptState) -> TokenBatcher:
        """Return a batcher of the IDs that `state` gives the concepts in `values`."""
        ids = _look_up_ids(values.buckets, state.buckets.tolist())
        return lambda rows: {"concepts": _pad_ids([ids[row] for row in rows])}

    def _select_finder(
        self, cohort: Cohort, run_context: RunContext, state: ConceptState | None
    ) -> MentionFinder:
        sources = self.settings.entities, state.mention_source if state else None
        return MentionFinder.from_cohort(cohort, run_context, self.language, *sources)


def _map_columns_to_tokens(state: StructuredState) -> np.ndarray:
    sources, mask = np.array(state.columns.sources, dtype=str), state.selection_mask
    return np.unique(sources if mask is None else sources[mask], return_inverse=True)[1]


def _build_vocabulary(sequences: Iterable[Iterable[Any]], patients: np.ndarray) -> list[Any]:
    """Return the sorted items of `sequences` that at least `MIN_PATIENT_COUNT` patients have."""
    rows = zip(sequences, patients, strict=True)
    pairs = {(item, patient) for items, patient in rows for item in items}
    counts = Counter(item for item, _ in pairs)
    return sorted(item for item, count in counts.items() if count >= MIN_PATIENT_COUNT)


def _look_up_ids(sequences: Iterable[Iterable[Any]], vocabulary: Iterable[Any]) -> list[list[int]]:
    ids = {item: index for index, item in enumerate(vocabulary, _FIRST_VOCABULARY_ID)}
    return [[ids.get(item, _UNKNOWN_ID) for item in items] for items in sequences]


def _pad_ids(sequences: Sequence[Sequence[int]]) -> np.ndarray:
    ids = np.zeros((len(sequences), max([1, *map(len, sequences)])), np.int64)
    for row, items in zip(ids, sequences, strict=True):
        row[: len(items)] = items
    return ids


def _fit_scaler(vectors: RaggedArray) -> VectorScaler:
    return VectorScaler.fit([part for parts in vectors.parts for part in parts], vectors.width)


def _pad_and_scale(vectors: RaggedArray, scaler: VectorScaler) -> tuple[np.ndarray, np.ndarray]:
    padded, mask = vectors.pad_rows()
    padded[mask] = scaler.transform(padded[mask])
    return padded, mask
