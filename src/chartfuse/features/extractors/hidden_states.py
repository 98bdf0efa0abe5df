"""A block with one vector per text: the mean hidden state of a middle layer of the predictor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from chartfuse.agents.client import LanguageModelClient
from chartfuse.agents.pipeline import format_free_text
from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.features.extractors.vectors import VectorBlock, VectorScaler
from chartfuse.labels.task import Task
from chartfuse.run_context import RunContext
from chartfuse.runtime.cache import compute_cache_key

_CANDIDATE_FRACTIONS = (0.5, 0.75, 1.0)
"""The candidate layers, as fractions of the highest layer that runs."""
_TEXTS_PER_CHUNK = 2048
"""The maximum number of texts that are in memory as token IDs."""


@dataclass(frozen=True)
class HiddenStateBlock(VectorBlock):
    """The states of the chart's free text for `task`: its notes, reports and plug-ins' texts.

    Prepared values have the states of all `layers`. The block's columns are those of `layer`.
    """

    task: Task
    layers: tuple[int, ...]
    layer: int = 0

    def locate_models(
        self, cohort: Cohort, run_context: RunContext, state: VectorScaler | None = None
    ) -> dict[str, ModelFiles]:
        """Return the predictor of `run_context`."""
        return {"predictor": run_context.model_pool.get_files("predictor")}

    def prepare(
        self, cohort: Cohort, run_context: RunContext, state: VectorScaler | None = None
    ) -> np.ndarray:
        """Return `encode_texts` of the free text of each encounter of `cohort`."""
        return self.encode_texts(format_free_text(cohort, self.task, run_context), run_context)

    def prepare_shared(
        self, cohort: Cohort, run_context: RunContext, state: VectorScaler | None = None
    ) -> np.ndarray:
        """Call `prepare` on every row of `cohort`, since a note's heading gives its age."""
        text_cohort = cohort.only(set(cohort.modalities) - {"measurements", "codes"})
        return self.prepare(text_cohort.expand_events(), run_context, state)

    def encode_texts(self, texts: Sequence[str], run_context: RunContext) -> np.ndarray:
        """Return `texts` by `layers` by width, with zeros for an empty text."""
        files = run_context.model_pool.get_files("predictor")
        rows = [row for row, text in enumerate(texts) if text.strip()]
        model_key = compute_cache_key("mean states", files.revision, self.layers)
        means = run_context.map_cached(
            "predictor",
            [(model_key, texts[row]) for row in rows],
            partial(_compute_means, run_context, files, self.layers),
            [texts[row] for row in rows],
        )
        shape = len(texts), len(self.layers), _load_config(files).hidden_size
        states = np.zeros(shape, np.float32)
        for row, mean in zip(rows, means, strict=True):
            states[row] = mean
        return states

    def get_presence_mask(self, values: np.ndarray) -> np.ndarray:
        """Return whether each row of `values` has a text."""
        return values[:, 0].any(axis=1)

    def pool_vectors(self, values: np.ndarray) -> np.ndarray:
        """Return the states of `layer` in `values`."""
        return values[:, self.layers.index(self.layer)]


def list_candidate_layers(files: ModelFiles, depth: float) -> tuple[int, ...]:
    """Return the layers to choose from, within the lowest fraction `depth` of the model `files`."""
    highest = depth * _load_config(files).num_hidden_layers
    return tuple(sorted({max(round(highest * fraction), 1) for fraction in _CANDIDATE_FRACTIONS}))


@cache
def _load_config(files: ModelFiles) -> Any:
    """Unlike config.json, this has the standard names and the architecture's defaults."""
    from transformers import AutoConfig

    return files.load(AutoConfig).get_text_config()


def _compute_means(
    run_context: RunContext, files: ModelFiles, layers: tuple[int, ...], texts: Sequence[str]
) -> Iterator[dict[int, np.ndarray]]:
    from chartfuse.engines.pytorch.pooling import LayerPooler

    chat_format = LanguageModelClient(run_context, files).chat_format
    start_id = (chat_format.bos_ids or chat_format.encode(["\n"])[0])[0]
    pooler = run_context.model_pool.get_or_load(
        ("pooler", files, layers), lambda: LayerPooler(files, layers)
    )
    for start in range(0, len(texts), _TEXTS_PER_CHUNK):
        token_ids = chat_format.encode(texts[start : start + _TEXTS_PER_CHUNK])
        for batch in pooler.compute_means(token_ids, start_id):
            yield {start + index: means for index, means in batch.items()}
