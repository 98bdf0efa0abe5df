"""Blocks with one dense vector per encounter: from its notes, their words, or its images."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from chartfuse.agents.images import compute_image_tokens
from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.features.extractors.base import FeatureBlock, FeatureExtractor, FeatureState
from chartfuse.features.extractors.text import EncodedNotes, TextExtractor, TextProvenance
from chartfuse.features.matrices import sum_rows_by_group
from chartfuse.features.ragged_array import RaggedArray
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError

_MIN_STANDARD_DEVIATION = 1e-5
_TABLE_NAMES = ("word_embeddings.weight", "tok_embeddings.weight", "embed_tokens.weight")
_NOTES_PER_BATCH = 2000


@dataclass(frozen=True)
class VectorScaler(FeatureState):
    """Each column's mean (`center`) and the reciprocal of its standard deviation (`scale`)."""

    center: np.ndarray = field(metadata={"key": "centre"})
    scale: np.ndarray

    @classmethod
    def fit(cls, arrays: Sequence[np.ndarray], width: int) -> Self:
        """Fit the scaler to the rows of all `arrays`, which have `width` columns."""
        count, sums, squares = max(sum(map(len, arrays)), 1), np.zeros(width), np.zeros(width)
        for array in arrays:
            sums += array.sum(axis=0, dtype=np.float64)
            squares += np.einsum("ij,ij->j", array, array, dtype=np.float64)
        std = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))
        # A column that is constant in training is uninformative, so it is scaled to zero.
        scale = np.divide(1, std, out=np.zeros(width), where=std > _MIN_STANDARD_DEVIATION)
        return cls((sums / count).astype(np.float32), scale.astype(np.float32))

    def transform(self, vectors: np.ndarray) -> np.ndarray:
        """Return the z-scores of `vectors`."""
        return (vectors - self.center) * self.scale


class VectorBlock(FeatureBlock):
    """Standardized vectors of norm about one, and a last column that flags a missing modality."""

    state_class: ClassVar[type[FeatureState]] = VectorScaler
    modality: ClassVar[str] = "notes"

    @abstractmethod
    def pool_vectors(self, values: Any) -> np.ndarray:
        """Return one vector for each row of `values`."""

    def fit(self, values: Any, patients: np.ndarray) -> VectorScaler:
        """Fit a scaler to the rows of `values` that have the modality."""
        vectors = self.pool_vectors(values)
        return VectorScaler.fit([vectors[self.get_presence_mask(values)]], vectors.shape[1])

    def transform(self, values: Any, state: VectorScaler) -> np.ndarray:
        """Return `values` scaled by `state`, with zeros for a missing modality."""
        is_present = self.get_presence_mask(values)[:, None]
        scores = state.transform(self.pool_vectors(values)) * is_present
        return np.hstack([scores / max(scores.shape[1], 1) ** 0.5, ~is_present], dtype=np.float32)


@dataclass(frozen=True)
class TextVectorState(TextProvenance, VectorScaler):
    """The scaler of the training vectors, with their provenance."""


@dataclass(frozen=True)
class TextVectorBlock(TextExtractor, VectorBlock):
    """The mean of an encounter's window vectors, optionally combined with its entity vectors."""

    state_class = TextVectorState

    combination: str = "average"
    """How entity vectors are combined, if `uses_entities`: "average", "concat" or "sum"."""

    def get_presence_mask(self, values: EncodedNotes) -> np.ndarray:
        """Return whether each row of `values` has a note."""
        return values.window_vectors.lengths > 0

    def fit(self, values: EncodedNotes, patients: np.ndarray) -> TextVectorState:
        """Fit the scaler, and record the provenance of `values`."""
        scaler, source = super().fit(values, patients), values.mention_source
        return TextVectorState(
            scaler.center,
            scaler.scale,
            mention_source=source,
            precision=values.precision,
            pooling=values.pooling,
        )

    def pool_vectors(self, values: EncodedNotes) -> np.ndarray:
        """Return the document vector of each row of `values`, combined with its entities."""
        document, types = values.window_vectors.compute_means(), values.type_vectors
        if not self.uses_entities:
            return document
        if self.combination == "sum":
            return document + types.compute_sums()
        # Without a mention, the document vector is the substitute, since it has the same scale.
        entities = np.where(types.lengths[:, None] > 0, types.compute_means(), document)
        if self.combination == "average":
            return (document + entities) / 2
        return np.hstack([document, entities])


@dataclass(frozen=True)
class WordVectorBlock(VectorBlock):
    """Token embeddings from the encoder for `language`, weighted by sublinear counts.

    No layer of the encoder runs. Unlike n-grams, these vectors relate "femur" to "hip", at a
    thousandth of the encoder's cost.
    """

    language: str

    def locate_models(
        self, cohort: Cohort, run_context: RunContext, state: VectorScaler | None = None
    ) -> dict[str, ModelFiles]:
        """Return the encoder of `run_context`."""
        return {"encoder": run_context.model_pool.get_files("encoder", self.language)}

    def prepare(
        self, cohort: Cohort, run_context: RunContext, state: VectorScaler | None = None
    ) -> np.ndarray:
        """Return a unit vector for each encounter of `cohort`, or zeros if it has no text."""
        from sklearn.preprocessing import normalize

        files = self.locate_models(cohort, run_context)["encoder"]
        table, tokenizer = run_context.model_pool.get_or_create(
            ("word vectors", files), lambda: (_load_embedding_table(files), _load_tokenizer(files))
        )
        batches = [sparse.csr_array((0, len(table)), dtype=np.float32)]
        for notes in cohort.notes.iter_slices(_NOTES_PER_BATCH):
            encoded = tokenizer.encode_batch_fast(notes["text"].to_list(), add_special_tokens=False)
            batches.append(_count_tokens([note.ids for note in encoded], len(table)))
        rows = cohort.notes["row"].to_numpy()
        counts = sum_rows_by_group(sparse.vstack(batches, "csr"), rows, len(cohort))
        counts.data = 1 + np.log(counts.data)
        return normalize(counts @ table) if len(cohort) else counts @ table

    def get_presence_mask(self, values: np.ndarray) -> np.ndarray:
        """Return whether each row of `values` is nonzero."""
        return np.count_nonzero(values, axis=1) > 0

    def pool_vectors(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, which `prepare` has already pooled."""
        return values


class ImageExtractor(FeatureExtractor):
    """Encodes images. Without any, the vision model is not loaded."""

    def locate_models(
        self, cohort: Cohort, run_context: RunContext, state: VectorScaler | None = None
    ) -> dict[str, ModelFiles]:
        """Return the vision model, if `cohort` has images that `state` can use."""
        has_images = bool(_list_image_paths(cohort, state))
        return {"vision": run_context.model_pool.get_files("vision")} if has_images else {}

    def prepare(
        self, cohort: Cohort, run_context: RunContext, state: VectorScaler | None = None
    ) -> RaggedArray:
        """Return the patch vectors of `cohort`. Without images, their width is that of `state`."""
        if not (paths := _list_image_paths(cohort, state)):
            return RaggedArray.from_arrays([], [], len(cohort), len(state.center) if state else 0)
        tokens, rows = compute_image_tokens(run_context, paths), cohort.images["row"].to_list()
        return RaggedArray.from_arrays(tokens, rows, len(cohort), tokens[0].shape[1])


class ImageVectorBlock(ImageExtractor, VectorBlock):
    """The mean of an encounter's patch vectors."""

    modality = "images"

    def get_presence_mask(self, values: RaggedArray) -> np.ndarray:
        """Return whether each row of `values` has an image."""
        return values.lengths > 0

    def pool_vectors(self, values: RaggedArray) -> np.ndarray:
        """Return the mean patch vector of each row of `values`."""
        return values.compute_means()


def _list_image_paths(cohort: Cohort, state: VectorScaler | None) -> list[str]:
    """Return the image paths of `cohort`, or no path if `state` was fitted without images."""
    return [] if state and not len(state.center) else cohort.images["path"].to_list()


def _count_tokens(ids_by_note: list[list[int]], vocabulary_size: int) -> sparse.csr_array:
    offsets = np.cumsum([0, *map(len, ids_by_note)])
    ids = np.concatenate([np.array(note_ids, np.int32) for note_ids in ids_by_note])
    shape = len(ids_by_note), vocabulary_size
    counts = sparse.csr_array((np.ones(len(ids), np.float32), ids, offsets), shape)
    counts.sum_duplicates()
    return counts


def _load_embedding_table(files: ModelFiles) -> np.ndarray:
    from safetensors import safe_open

    for shard in files.directory.glob("*.safetensors"):
        with safe_open(shard, "np") as tensors:
            for name in (key for key in tensors.keys() if key.endswith(_TABLE_NAMES)):  # noqa: SIM118
                if tensors.get_slice(name).get_dtype() != "BF16":
                    return np.array(tensors.get_tensor(name), np.float32)
                # Only bfloat16 needs PyTorch, whose import takes a quarter of a `predict`.
                with safe_open(shard, "pt") as torch_tensors:
                    return np.asarray(torch_tensors.get_tensor(name).float().numpy())
    raise InputError(
        f"The encoder {files.name!r} has no table of word vectors under a standard name. Choose "
        'another as models.encoder, or set effort = "low" for auto.'
    )


def _load_tokenizer(files: ModelFiles) -> Any:
    from tokenizers import Tokenizer

    # Importing transformers takes longer than scoring ten thousand encounters.
    if (path := files.directory / "tokenizer.json").is_file():
        tokenizer = Tokenizer.from_file(str(path))
    else:
        from transformers import AutoTokenizer

        tokenizer = files.load(AutoTokenizer).backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
