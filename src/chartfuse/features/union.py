"""`FeatureUnion`: a method's feature extractors, with their fitted states and weights."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.features.extractors import tokens
from chartfuse.features.extractors.base import FeatureState, TokenBatcher
from chartfuse.features.extractors.ngrams import NgramBlock
from chartfuse.features.extractors.structured import StructuredBlock, StructuredState
from chartfuse.features.extractors.text import TextSettings
from chartfuse.features.extractors.vectors import (
    ImageVectorBlock,
    TextVectorBlock,
    VectorBlock,
    WordVectorBlock,
)
from chartfuse.features.matrices import Matrix
from chartfuse.run_context import RunContext

BlockName = Literal[
    "structured",
    "ngrams",
    "document",
    "entities-average",
    "entities-concat",
    "entities-sum",
    "image",
]
"""The blocks that a study can name."""
_STRUCTURED_NORM, _VECTOR_NORM = 1.3, 0.8
"""Row norms in a balanced union. Next to the n-grams' 1.4, no block dominates the others."""


@dataclass(frozen=True)
class FeatureUnion:
    """Applies several extractors to one cohort. It is immutable: `fit` returns a new union.

    It holds no `RunContext`, so a fitted union can be sent between processes.
    """

    extractors: Mapping[str, Any]
    """By name, in the order of their columns: either `FeatureBlock`s or `TokenExtractor`s."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """The multiplier of each block's columns, where it is not one."""
    states: Mapping[str, FeatureState] = field(default_factory=dict)
    """The fitted state of each extractor. It is empty in a union that is not fitted."""

    @property
    def names(self) -> list[str]:
        """The names of the extractors."""
        return list(self.extractors)

    def locate_models(self, cohort: Cohort, run_context: RunContext) -> dict[str, ModelFiles]:
        """Return, by role, the pretrained models of `run_context` that `cohort` requires."""
        models: dict[str, ModelFiles] = {}
        for name, extractor in self.extractors.items():
            models |= extractor.locate_models(cohort, run_context, self.states.get(name))
        return models

    def prepare(self, cohort: Cohort, run_context: RunContext) -> dict[str, Any]:
        """Return each extractor's label-free values for `cohort`, cached in `run_context`."""
        return {
            name: (extractor.prepare_shared if cohort.has_shared_events else extractor.prepare)(
                cohort, run_context, self.states.get(name)
            )
            for name, extractor in self.extractors.items()
        }

    def fit(self, inputs: Mapping[str, Any], patients: np.ndarray) -> Self:
        """Return a union fitted to the prepared `inputs`, whose rows belong to `patients`."""
        states = {name: self.extractors[name].fit(inputs[name], patients) for name in self.names}
        return replace(self, states=states)

    def select(self, names: Iterable[str]) -> Self:
        """Return a union of only the extractors `names`, with their weights and states."""
        extractors = {name: self.extractors[name] for name in names}
        states = {name: self.states[name] for name in extractors if name in self.states}
        return replace(self, extractors=extractors, states=states)

    def get_presence_mask(self, inputs: Mapping[str, Any]) -> np.ndarray:
        """Return, blocks by encounters, whether a row of `inputs` has a block's modality."""
        blocks = self.extractors.items()
        return np.stack([block.get_presence_mask(inputs[name]) for name, block in blocks])

    def transform(self, inputs: Mapping[str, Any]) -> list[Matrix]:
        """Return the scaled and weighted matrix of each block for `inputs`."""
        matrices = []
        for name, block in self.extractors.items():
            matrix = block.transform(inputs[name], self.states[name])
            matrices.append(matrix * self.weights[name] if name in self.weights else matrix)
        return matrices

    def compute_contributions(
        self,
        cohort: Cohort,
        run_context: RunContext,
        compute_effects: Callable[[list[Matrix]], np.ndarray],
    ) -> dict[str, dict[str, float]]:
        """Return, by block, what each word or variable of a one-row `cohort` adds to a score.

        `compute_effects` maps the blocks' matrices to one effect for each of their columns.
        """
        matrices = self.transform(self.prepare(cohort, run_context))
        ends = np.cumsum([matrix.shape[1] for matrix in matrices])
        effects_by_block = np.split(compute_effects(matrices), ends)[:-1]
        return {
            name: block.attribute_effects(cohort, self.states[name], effects)
            for (name, block), effects in zip(
                self.extractors.items(), effects_by_block, strict=True
            )
        }

    def get_token_sizes(self) -> dict[str, int]:
        """Return the widths and vocabulary sizes that a network needs to read the tokens."""
        sizes = [self.extractors[name].get_sizes(state) for name, state in self.states.items()]
        return {key: size for by_key in sizes for key, size in by_key.items()}

    def create_batch_function(self, inputs: Mapping[str, Any]) -> TokenBatcher:
        """Return the function that converts rows of `inputs` to the tokens of all extractors."""
        batchers = [
            extractor.create_batcher(inputs[name], self.states[name])
            for name, extractor in self.extractors.items()
        ]
        return lambda rows: {
            key: array for batcher in batchers for key, array in batcher(rows).items()
        }

    def get_structured_state(self) -> StructuredState | None:
        """Return the state of the structured features, if there are any."""
        states = self.states.values()
        return next((state for state in states if isinstance(state, StructuredState)), None)

    def count_ramps(self) -> int:
        """Return the number of ramps that follow the structured columns."""
        state = self.get_structured_state()
        return len(state.ramps.columns) if state and state.ramps else 0

    def select_structured_columns(self, mask: np.ndarray) -> Self:
        """Return a union whose structured tokens use only the columns in the boolean `mask`."""
        states = {
            name: replace(state, selection_mask=mask)
            for name, state in self.states.items()
            if isinstance(state, StructuredState)
        }
        return replace(self, states={**self.states, **states})

    def describe(self) -> dict[str, Any]:
        """Return the values that the report shows about the fitted features."""
        details = [state.describe() for state in self.states.values()]
        return {key: value for by_key in details for key, value in by_key.items()}

    def to_stored(self) -> dict[str, Any]:
        """Return the fitted states as the JSON values and arrays that a saved model stores."""
        return {name: state.to_stored() for name, state in self.states.items()}

    def restore(self, stored: Mapping[str, Any]) -> Self:
        """Return a fitted union with the states in `stored`, a result of `to_stored`."""
        states = {
            name: extractor.state_class.from_stored(stored[name])
            for name, extractor in self.extractors.items()
        }
        return replace(self, states=states)


def create_block_union(
    names: Iterable[str],
    language: str,
    settings: TextSettings | None = None,
    selected: Sequence[str] | None = None,
    *,
    balanced: bool = False,
) -> FeatureUnion:
    """Return a union of the blocks `names`: each a `BlockName`, or "words".

    Notes in `language` are encoded under `settings`. `selected` names the structured inputs to
    keep. `balanced` adds a piecewise-linear encoding of numbers, and weights the blocks so that
    one regression can use them all.
    """
    settings = settings or TextSettings()
    available_blocks = {
        "structured": StructuredBlock(selected, _STRUCTURED_NORM if balanced else None),
        "ngrams": NgramBlock(),
        "words": WordVectorBlock(language),
        "document": TextVectorBlock(settings, language),
        "image": ImageVectorBlock(),
    } | {
        f"entities-{name}": TextVectorBlock(
            settings, language, uses_entities=True, combination=name
        )
        for name in ("average", "concat", "sum")
    }
    blocks = {name: available_blocks[name] for name in names}
    vectors = {name: block for name, block in blocks.items() if isinstance(block, VectorBlock)}
    # Vectors of one modality are correlated, so each has less weight if there are several.
    counts = Counter(block.modality for block in vectors.values())
    weights = {name: _VECTOR_NORM / counts[vectors[name].modality] ** 0.25 for name in vectors}
    return FeatureUnion(blocks, weights if balanced else {})


def create_token_union(
    names: Iterable[str],
    language: str,
    settings: TextSettings,
    selected: Sequence[str] | None = None,
) -> FeatureUnion:
    """Return a union of the token extractors `names`.

    `language`, `settings` and `selected` are as in `create_block_union`.
    """
    extractors = {
        "text": tokens.TextTokenExtractor(settings, language),
        "entities": tokens.TextTokenExtractor(settings, language, uses_entities=True),
        "variables": tokens.VariableTokenExtractor(selected),
        "image": tokens.ImageTokenExtractor(),
        "concepts": tokens.ConceptTokenExtractor(settings, language),
    }
    return FeatureUnion(extractors).select(names)
