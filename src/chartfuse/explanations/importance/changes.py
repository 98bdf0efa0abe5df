"""How each input changes a prediction: measured by a swap, or estimated by a surrogate.

Swapping one word or code would need a new pass of the encoder or the agents. A ridge regression
instead divides the change from swapping a whole modality among that modality's columns.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse
from scipy.sparse.linalg import lsmr

from chartfuse.explanations.importance.input_table import MODALITY_BY_KIND
from chartfuse.explanations.importance.swaps import MODALITY, WHOLE_CHART, Swap
from chartfuse.features.matrices import count_pairs

_RIDGE_PENALTY, _MAX_ITERATIONS = 4.0, 40
_MAX_INPUTS_PER_KIND = 50


class Change(NamedTuple):
    """For each pair, the change in a linked output from taking one input from the donor."""

    kind: str
    name: str
    values: np.ndarray
    basis: str
    """Either "swap" or "surrogate"."""
    candidate_count: int
    """The number of inputs of this kind that were examined."""


def list_changes(
    swaps: Sequence[Swap],
    swap_changes: np.ndarray,
    columns: pl.DataFrame,
    differences: sparse.csr_array,
    folds: np.ndarray,
) -> Iterator[Change]:
    """Yield the change for each of `swaps`, then for the inputs that have no swap of their own.

    `swap_changes` is swaps by pairs. `differences` has the donor's minus the row's value for each
    pair and each of the input table's `columns`. `folds` has each pair's fold.
    """
    kinds = [swap.kind for swap in swaps]
    for swap, values in zip(swaps, swap_changes, strict=True):
        if swap.kind != WHOLE_CHART:
            yield Change(swap.kind, swap.name, values, "swap", kinds.count(swap.kind))
        part_kinds = [
            kind
            for kind, modality in MODALITY_BY_KIND.items()
            if kind not in kinds and swap[:2] in ((MODALITY, modality), (WHOLE_CHART, ""))
        ]
        if (is_part := columns["kind"].is_in(part_kinds)).any():
            terms = _fit_terms(differences[:, is_part.to_numpy()], values, folds)
            parts = columns.filter(is_part)
            yield from _sum_terms(parts, terms)
            if swap.kind == WHOLE_CHART:
                modalities = pl.col("kind").replace_strict(MODALITY_BY_KIND)
                yield from _sum_terms(parts.select(kind=pl.lit(MODALITY), name=modalities), terms)


def _fit_terms(
    differences: sparse.csr_array, changes: np.ndarray, folds: np.ndarray
) -> sparse.csr_array:
    """Return pairs by columns: the terms of a regression of `changes` in each of `folds`.

    The other folds' models have seen a fold's labels, so one regression for all would leak them.
    """
    terms = []
    for fold in np.unique(folds):
        design, target = differences[folds == fold].astype(float), changes[folds == fold]
        coefficients = lsmr(design, target, _RIDGE_PENALTY**0.5, maxiter=_MAX_ITERATIONS)[0]
        terms.append(design * coefficients)
    return sparse.vstack(terms, "csr")


def _sum_terms(columns: pl.DataFrame, terms: sparse.csr_array) -> Iterator[Change]:
    """Yield the sum of the `terms` of each input, for those of each kind with the largest sums."""
    for (kind,), group in columns.with_row_index().group_by("kind", maintain_order=True):
        names, inputs = np.unique(group["name"].to_numpy(), return_inverse=True)
        sums = terms @ count_pairs(group["index"].to_numpy(), inputs, (len(columns), len(names)))
        largest = np.argsort(-sums.power(2).sum(axis=0), kind="stable")[:_MAX_INPUTS_PER_KIND]
        for name, values in zip(names[largest], sums[:, largest].toarray().T, strict=True):
            yield Change(kind, name, values, "surrogate", len(names))
