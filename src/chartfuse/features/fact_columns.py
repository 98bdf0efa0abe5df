"""Reading single columns of `Facts` in their own units."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from chartfuse.features.facts import ColumnKey, Facts


def select_facts(facts: Facts, keys: Sequence[ColumnKey]) -> sparse.csc_array:
    """Return the columns `keys` of `facts`. One that `facts` lacks has no entries."""
    index_by_key = {key: index for index, key in enumerate(facts.columns.iter_rows())}
    values, width = facts.values, facts.values.shape[1]
    padded = sparse.csr_array((values.data, values.indices, values.indptr), (len(facts), width + 1))
    return padded[:, np.array([index_by_key.get(key, width) for key in keys], int)].tocsc()


def get_numbers(columns: sparse.csc_array, index: int) -> np.ndarray:
    """Return the column `index` of `columns`, a result of `select_facts`, with NaN for no entry."""
    entries = slice(columns.indptr[index], columns.indptr[index + 1])
    numbers = np.full(columns.shape[0], np.nan)
    numbers[columns.indices[entries]] = columns.data[entries]
    return numbers


def round_to_step(numbers: np.ndarray, span: float) -> np.ndarray:
    """Return `numbers` rounded to a step of 1, 2 or 5 times a power of ten, up to `span` / 10."""
    exponent = int(np.floor(np.log10(span / 10)))
    step = max(size for size in (1, 2, 5) if size * 10.0**exponent <= span / 9.99) * 10.0**exponent
    return ((numbers / step).round() * step).round(max(-exponent, 0))
