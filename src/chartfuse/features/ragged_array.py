"""A variable number of vectors for each encounter: its windows, entity types or image patches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class RaggedArray:
    """Rows of vectors of the same `width`, which can be indexed by an array of rows."""

    parts: np.ndarray
    """For each row, a list of arrays with `width` columns. They may be memory-mapped."""
    width: int

    @classmethod
    def from_arrays(
        cls, arrays: Sequence[np.ndarray], rows: Sequence[int], row_count: int, width: int
    ) -> Self:
        """Group `arrays` of `width` columns by their `rows`, which are below `row_count`."""
        parts: list[list[np.ndarray]] = [[] for _ in range(row_count)]
        for array, row in zip(arrays, rows, strict=True):
            if len(array):
                parts[row].append(array)
        return cls(to_object_array(parts), width)

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, parts=self.parts[rows])

    @property
    def lengths(self) -> np.ndarray:
        """The number of vectors in each row."""
        return np.array([sum(map(len, parts)) for parts in self.parts], dtype=np.int64)

    def compute_sums(self) -> np.ndarray:
        """Return the sum of each row's vectors."""
        sums = np.zeros((len(self), self.width), np.float32)
        for total, parts in zip(sums, self.parts, strict=True):
            for part in parts:
                total += part.sum(axis=0, dtype=np.float32)
        return sums

    def compute_means(self) -> np.ndarray:
        """Return the mean of each row's vectors, or zeros for an empty row."""
        return self.compute_sums() / np.maximum(self.lengths, 1)[:, None].astype(np.float32)

    def pad_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a zero-padded array, rows by vectors by width, and the mask of its vectors."""
        lengths = self.lengths
        mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
        vectors = np.zeros((*mask.shape, self.width), np.float32)
        if lengths.any():
            vectors[mask] = np.concatenate([part for parts in self.parts for part in parts])
        return vectors, mask


def to_object_array(values: Sequence[Any]) -> np.ndarray:
    """Return a one-dimensional object array of `values`, whatever their shapes."""
    return np.fromiter(values, dtype=object, count=len(values))
