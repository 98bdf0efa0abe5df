"""Window vectors and entity vectors of notes, from one pass of the encoder."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from chartfuse.engines.encoders.encoder import Encoder, group_by_length, resolve_encoder_precision
from chartfuse.engines.hub import ModelFiles
from chartfuse.run_context import RunContext
from chartfuse.runtime.cache import compute_cache_key

type TypedSpans = Sequence[tuple[int, int, int]]
"""A note's mentions: start, end, and the index of the type among that note's types."""


@dataclass(frozen=True)
class Embedder:
    """Runs the encoder `files` through the cache of `run_context`.

    Texts are split into windows of `window_size` tokens, of which adjacent ones share `overlap`.
    `pooling` is "cls" or "mean".
    """

    files: ModelFiles
    run_context: RunContext
    pooling: str
    window_size: int
    overlap: int

    @property
    def width(self) -> int:
        """The width of the encoder's vectors."""
        from transformers import AutoConfig

        return int(self.files.load(AutoConfig).hidden_size)

    def resolve_precision(self) -> str:
        """Return the precision that the encoder runs in: float32 if int8 would degrade it."""
        if (requested := resolve_encoder_precision(self.run_context.models.precision)) != "int8":
            return requested
        key_parts = [("precision", self.files.revision)]
        return str(self.run_context.map_cached("load", key_parts, self._probe_precision, [None])[0])

    def embed_windows(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return an array, windows by width, for each of `texts`."""
        key_parts = self._build_key_parts(texts)
        return self.run_context.map_cached("text encoder", key_parts, self._embed_texts, texts)

    def embed_entity_types(
        self, texts: Sequence[str], spans: Sequence[TypedSpans]
    ) -> list[np.ndarray]:
        """Return, for each of `texts`, a row per type in its `spans`: a vector sum, then a count.

        The window vectors from the same pass are cached too.
        """
        run_context, notes = self.run_context, list(zip(texts, spans, strict=True))

        def embed_misses(misses: Sequence[Any]) -> Iterator[dict[int, np.ndarray]]:
            for batch in run_context.map_batches(self._embed_notes, misses):
                run_context.map_cached(
                    "text encoder",
                    self._build_key_parts([misses[index][0] for index in batch]),
                    lambda vectors: iter([dict(enumerate(vectors))]),
                    [vectors for vectors, _ in batch.values()],
                    local=True,
                )
                yield {index: sums for index, (_, sums) in batch.items()}

        text_keys = [compute_cache_key(*parts) for parts in self._build_key_parts(texts)]
        key_parts = zip(text_keys, spans, strict=True)
        return run_context.map_cached("entity encoder", key_parts, embed_misses, notes, local=True)

    def _probe_precision(self, _: Sequence[None]) -> Iterator[dict[int, str]]:
        yield {0: self._load_encoder().precision}

    def _embed_texts(self, texts: Sequence[str]) -> Iterator[dict[int, np.ndarray]]:
        for batch in self._embed_notes([(text, ()) for text in texts]):
            yield {index: vectors for index, (vectors, _) in batch.items()}

    def _embed_notes(self, notes: Sequence[tuple[str, TypedSpans]]) -> Iterator[dict[int, Any]]:
        """Yield `{index: (window vectors, type sums)}` batches for `(text, spans)` pairs."""
        for indices in group_by_length([text for text, _ in notes]):
            texts, spans = zip(*(notes[index] for index in indices), strict=True)
            yield dict(zip(indices, self._embed_batch(texts, spans), strict=True))

    def _load_encoder(self) -> Encoder:
        precision = self.run_context.models.precision
        return self.run_context.model_pool.get_or_load(
            ("encoder", self.files.revision, precision),
            lambda: Encoder(self.files, "AutoModel", precision),
        )

    def _build_key_parts(self, texts: Sequence[str]) -> list[tuple[str, str, str]]:
        precision = resolve_encoder_precision(self.run_context.models.precision)
        settings_key = compute_cache_key(
            self.files.revision, precision, self.pooling, self.window_size, self.overlap
        )
        return [("windows", settings_key, text) for text in texts]

    def _embed_batch(
        self, texts: Sequence[str], spans: Sequence[TypedSpans]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        encoder = self._load_encoder()
        window_tokenizer = encoder.create_window_tokenizer(self.window_size, self.overlap)
        ids, offsets = window_tokenizer.tokenize_texts(texts)
        windows, width = window_tokenizer.split_windows(ids), encoder.config.hidden_size
        weights = [_compute_token_weights(*note) for note in zip(offsets, spans, strict=True)]
        pooled = np.empty((len(windows), width), np.float32)
        sums = [np.zeros((len(by_type), width + 1), np.float32) for by_type in weights]
        for index, states in encoder.compute_outputs(windows):
            window = windows[index]
            pooled[index] = states.mean(axis=0) if self.pooling == "mean" else states[0]
            window_weights = weights[window.text_index][:, window.text_slice]
            if window_weights.any():
                # A dense product would wake NumPy's threads, which spin on the encoder's cores.
                product = sparse.csr_array(window_weights) @ states[window.window_slice]
                sums[window.text_index][:, :-1] += product
            sums[window.text_index][:, -1] += window_weights.sum(axis=1)
        counts = np.bincount([window.text_index for window in windows], minlength=len(texts))
        return zip(np.split(pooled, np.cumsum(counts)[:-1]), sums, strict=True)


def _compute_token_weights(offsets: np.ndarray, spans: TypedSpans) -> np.ndarray:
    """Return weights, types by tokens, in which each mention's tokens sum to one."""
    type_count = max((type_index + 1 for *_, type_index in spans), default=0)
    weights = np.zeros((type_count, len(offsets)), np.float32)
    starts, ends = offsets.T.tolist() if spans else ([], [])
    for start, end, type_index in spans:
        first, stop = bisect_right(ends, start), bisect_left(starts, end)
        weights[type_index, first:stop] += 1 / max(stop - first, 1)
    return weights
