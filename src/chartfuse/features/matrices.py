"""The type of a feature matrix, and operations that build one."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

type Matrix = np.ndarray | sparse.csr_array


def count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """Return a matrix of `shape` that counts each pair of indices in `rows` and `columns`."""
    coordinates = (rows.astype(np.int32), columns.astype(np.int32))
    return sparse.csr_array((np.ones(len(rows), np.float32), coordinates), shape)


def count_patients_per_column(matrix: sparse.csr_array, patients: np.ndarray) -> np.ndarray:
    """Count distinct `patients` with an entry, even a stored zero, in each column of `matrix`."""
    unique_patients, patient_indices = np.unique(patients, return_inverse=True)
    if len(unique_patients) < len(patients):
        indicators = sparse.csr_array(
            (np.ones(matrix.nnz, np.float32), matrix.indices, matrix.indptr), matrix.shape
        )
        shape = len(unique_patients), len(patients)
        matrix = count_pairs(patient_indices, np.arange(len(patients)), shape) @ indicators
    return np.bincount(matrix.indices, minlength=matrix.shape[1])


def sum_rows_by_group(
    matrix: sparse.csr_array, groups: np.ndarray, group_count: int
) -> sparse.csr_array:
    """Sum the rows of `matrix` for each of `group_count` groups. `groups` must be sorted.

    Unlike a matrix product, this has no cost per column. It overwrites the buffers of `matrix`.
    """
    starts = matrix.indptr[np.searchsorted(groups, np.arange(group_count + 1))]
    sums = sparse.csr_array((matrix.data, matrix.indices, starts), (group_count, matrix.shape[1]))
    sums.sum_duplicates()
    return sums


def stack_last_states(frozen: Sequence[np.ndarray]) -> np.ndarray:
    """Return the last token's final state in each of `frozen`, as prompts by width."""
    return np.array([states[-1] for states in frozen], dtype=np.float32)
