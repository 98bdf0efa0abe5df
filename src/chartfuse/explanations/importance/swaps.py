"""Predicting rows again, each with one of its inputs taken from a donor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np
from scipy import sparse

from chartfuse.cohort import Cohort
from chartfuse.explanations.importance.input_table import MODALITY_BY_KIND, classify_sources
from chartfuse.explanations.importance.sample import DonorPairs
from chartfuse.features.facts import Facts
from chartfuse.methods.learner import Inputs, Scores, take_rows
from chartfuse.methods.pipeline import FittedPipeline, Pipeline

MODALITY, WHOLE_CHART = "modality", "chart"
MAX_SWAPPED_INPUTS = 64
"""With more variables and tests, only their modalities are swapped."""
_MODALITY_BY_BLOCK = {"image": "images", "summary": "summary"} | dict.fromkeys(
    (
        *("ngrams", "words", "document", "text", "concepts", "entities"),
        *("entities-average", "entities-concat", "entities-sum"),
    ),
    "notes",
)
_ROWS_PER_BATCH = 4000


class Swap(NamedTuple):
    """The input `name` of a `kind`: whole `blocks`, or the `columns` of the structured block."""

    kind: str
    name: str
    blocks: Sequence[str] = ()
    columns: np.ndarray | None = None
    is_complete: bool = False
    """Whether it is all that the model reads, so that the prediction becomes the donor's."""


def find_facts(inputs: Inputs) -> Facts | None:
    """Return the structured block of `inputs`, if it has one."""
    return next((values for values in inputs.values() if isinstance(values, Facts)), None)


def list_swaps(pipeline: Pipeline, inputs: Inputs, cohort: Cohort) -> list[Swap]:
    """Return what can be swapped in the `inputs` that `pipeline` prepared from `cohort`.

    If a language model reads the chart as one text, only the whole chart can.
    """
    blocks = [name for name, values in inputs.items() if not isinstance(values, Facts)]
    if pipeline.learner.uses_cache_in_fit or not _MODALITY_BY_BLOCK.keys() >= set(blocks):
        modalities = [name for name in pipeline.modalities if name != "entities"]
        key = (MODALITY, modalities[0]) if len(modalities) == 1 else (WHOLE_CHART, "")
        return [Swap(*key, is_complete=True)]
    swaps = [
        Swap(MODALITY, modality, [name for name in blocks if _MODALITY_BY_BLOCK[name] == modality])
        for modality in dict.fromkeys(_MODALITY_BY_BLOCK[name] for name in blocks)
    ]
    swaps = [swap for swap in swaps if swap.name in (*pipeline.modalities, "summary")]
    single_swaps = []
    if (facts := find_facts(inputs)) is not None:
        sources = facts.columns["source"]
        kinds = classify_sources(sources, cohort)
        swaps += [
            Swap(MODALITY, MODALITY_BY_KIND[kind], columns=(kinds == kind).to_numpy())
            for kind in kinds.unique(maintain_order=True)
        ]
        pairs = [
            pair for pair in dict.fromkeys(zip(kinds, sources, strict=True)) if pair[0] != "code"
        ]
        for kind, name in pairs if len(pairs) <= MAX_SWAPPED_INPUTS else ():
            single_swaps.append(Swap(kind, name, columns=(sources == name).to_numpy()))
    return [*(swap._replace(is_complete=len(swaps) == 1) for swap in swaps), *single_swaps]


def predict_swaps(
    fitted: FittedPipeline, inputs: Inputs, values: Scores, pairs: DonorPairs, swaps: list[Swap]
) -> Scores:
    """Return, for each label, the calibrated predictions as `swaps` by `pairs` by outputs.

    `values` are the predictions of `fitted` for the unchanged `inputs`.
    """
    results = [np.repeat(array[None, pairs.donors], len(swaps), axis=0) for array in values]
    partial = [index for index, swap in enumerate(swaps) if not swap.is_complete]
    for start in range(0, len(pairs.rows), _ROWS_PER_BATCH):
        part = slice(start, start + _ROWS_PER_BATCH)
        rows, donors = pairs.rows[part], pairs.donors[part]
        for indices in batched(partial, _ROWS_PER_BATCH // len(rows), strict=False):
            swapped = dict(_swap_inputs(inputs, rows, donors, [swaps[x] for x in indices]))
            for result, array in zip(results, fitted.predict_prepared(swapped).values, strict=True):
                result[[*indices], part] = array.reshape(len(indices), len(rows), -1)
    return results


def _swap_inputs(
    inputs: Inputs, rows: np.ndarray, donors: np.ndarray, swaps: list[Swap]
) -> Iterator[tuple[str, object]]:
    """Yield each block of `inputs`, with one copy of `rows` for each of `swaps`."""
    for name, values in inputs.items():
        if not isinstance(values, Facts):
            indices = np.concatenate([donors if name in swap.blocks else rows for swap in swaps])
            yield from take_rows({name: values}, indices).items()
            continue
        # Adding two masked matrices would drop the stored zeros, which are observed values.
        both = sparse.hstack([values.values[rows], values.values[donors]], "csr").tocsc()
        columns = np.arange(values.values.shape[1])
        copies = [
            both[:, columns + len(columns) * (0 if swap.columns is None else swap.columns)].tocsr()
            for swap in swaps
        ]
        yield name, replace(values, values=sparse.vstack(copies, "csr"))
