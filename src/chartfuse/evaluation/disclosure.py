"""Disclosure control: which counts a page may show, so that no count from 1 to 10 follows from it.

Every count is the size of a set of encounters, and so a sum over their indicator vectors. A small
count can be found by adding and subtracting shown counts only if its vector is in their span. The
counts are released one at a time, and one that would bring a small count into the span is replaced
by the range that a reader could infer anyway. This is query auditing, after Chin and Özsoyoglu.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from chartfuse.cohort.profile import MIN_CELL_COUNT

WITHHELD = "withheld"
_TOLERANCE = 1e-6
type Bounds = tuple[int, int]


class DisclosedCount(NamedTuple):
    """The least and the greatest value that a reader may infer for a count. It prints as such."""

    low: int
    high: int
    total: int | None = None
    """The size of the count's partition, if that is disclosed exactly."""
    is_withheld: bool = False
    """Whether even the bounds must not be shown."""

    @property
    def is_exact(self) -> bool:
        """Whether the count is disclosed as it is."""
        return self.low == self.high

    @property
    def is_small(self) -> bool:
        """Whether the count is suppressed for being positive and less than `MIN_CELL_COUNT`."""
        return 0 < self.low < MIN_CELL_COUNT and not self.is_exact

    @property
    def _is_hidden(self) -> bool:
        # "≥11" beside "<11" in another table's total of 12 would have a single solution.
        return self.is_withheld or (self.low, self.high) == (MIN_CELL_COUNT, MIN_CELL_COUNT + 1)

    def __str__(self) -> str:
        if self._is_hidden:
            return WITHHELD
        if self.is_small:
            return f"<{MIN_CELL_COUNT}"
        return f"{self.low:,}" if self.is_exact else f"≥{self.low:,}"

    def format_share(self) -> str:
        """Return the count with its percentage of `total`, where both are shown."""
        if not self.total or not self.low or self.is_small or self._is_hidden:
            return str(self)
        if self.is_exact:
            return f"{self} ({self.low / self.total:.1%})"
        return f"{self} (≥{100 * self.low // self.total}%)"


class Partition(NamedTuple):
    """Disjoint cells of encounters."""

    rows: np.ndarray
    """The encounters' indices."""
    cells: np.ndarray
    """Each encounter's cell index."""
    cell_count: int
    is_category: bool = False
    """Whether the cells are a column's values, which another table may pool differently."""


class DisclosedPartition(NamedTuple):
    """The bounds that a reader may infer for each cell of a `Partition`, and for its total."""

    bounds: list[Bounds]
    total: Bounds

    @property
    def cells(self) -> list[DisclosedCount]:
        """The count of each cell."""
        lows, highs = np.sum(self.bounds, axis=0)
        # The bounds can leave a single solution, as "<11" twice does with a total of 20.
        is_determined = bool(lows == self.total[1] or highs == self.total[0])
        total = self.total[0] if self.total[0] == self.total[1] else None
        return [
            DisclosedCount(low, high, total, is_determined and low < high)
            for low, high in self.bounds
        ]


@dataclass(frozen=True)
class Disclosure:
    """The functions of this module for one report. If it `is_full`, every count is exact."""

    is_full: bool = False

    def disclose_count(self, count: int) -> DisclosedCount:
        """Return what may be shown of a `count` that is not a part of any other count."""
        return DisclosedCount(count, count) if self.is_full else disclose_count(count)

    def disclose_share(self, count: int, total: int) -> DisclosedCount:
        """Return what may be shown of `count` out of `total`."""
        return self.audit_counts([count, total - count]).cells[0]

    def audit_counts(self, counts: Sequence[int]) -> DisclosedPartition:
        """Return what may be shown of `counts`, which relate to others only by their total."""
        return _disclose_exactly(counts) if self.is_full else audit_counts(counts)

    def audit_partitions[Key: Hashable](
        self, partitions: Mapping[Key, Partition]
    ) -> dict[Key, DisclosedPartition]:
        """Return what may be shown of `partitions` together."""
        if not self.is_full:
            return audit_partitions(partitions)
        return {
            key: _disclose_exactly(np.bincount(part.cells, minlength=part.cell_count).tolist())
            for key, part in partitions.items()
        }


def _disclose_exactly(counts: Sequence[int]) -> DisclosedPartition:
    return DisclosedPartition([(count, count) for count in counts], (sum(counts), sum(counts)))


def disclose_count(count: int) -> DisclosedCount:
    """Return what may be shown of a `count` that is not a part of any other count."""
    bounds = (1, MIN_CELL_COUNT - 1) if 0 < count < MIN_CELL_COUNT else (count, count)
    return DisclosedCount(*bounds)


def disclose_share(count: int, total: int) -> DisclosedCount:
    """Return what may be shown of `count` out of `total`, whose remainder may also be small."""
    return audit_counts([count, total - count]).cells[0]


def audit_counts(counts: Sequence[int]) -> DisclosedPartition:
    """Return what may be shown of `counts`, which relate to the page only through their total."""
    if not _is_small(np.array(counts)).any():
        return _disclose_exactly(counts)
    cells = np.repeat(np.arange(len(counts)), counts)
    return audit_partitions({0: Partition(np.arange(len(cells)), cells, len(counts))})[0]


def audit_partitions[Key: Hashable](
    partitions: Mapping[Key, Partition],
) -> dict[Key, DisclosedPartition]:
    """Return what may be shown of `partitions` together. Earlier ones take precedence."""
    parts = list(partitions.values())
    sizes = [part.cell_count for part in parts]
    starts, cell_count = np.cumsum([0, *sizes[:-1]]), sum(sizes)
    cells = np.concatenate([part.cells + start for part, start in zip(parts, starts, strict=True)])
    rows = np.concatenate([part.rows for part in parts])
    shape = cell_count, rows.max(initial=0) + 1
    membership = sparse.csr_array((np.ones(len(rows)), (cells, rows)), shape)
    overlaps = (membership @ membership.T).toarray()
    counts = overlaps.diagonal()
    # Each query is a sum of cells: first every cell, then every partition's total.
    totals = np.repeat(np.eye(len(parts)), sizes, axis=1)
    queries = np.r_[np.eye(cell_count), totals]
    is_category = np.array([part.is_category for part in parts])
    sensitive = np.r_[
        queries, totals * _is_small(counts), _list_remainders(overlaps, totals[is_category])
    ]
    # The largest cell comes last, so it is the one that becomes a range, with the least loss.
    order = [
        query
        for index, (start, size) in enumerate(zip(starts, sizes, strict=True))
        for query in (
            cell_count + index,
            *start + counts[start : start + size].argsort(stable=True),
        )
    ]
    bounds = _release_queries(overlaps, queries, sensitive[_is_small(sensitive @ counts)], order)
    return {
        key: DisclosedPartition(bounds[start : start + size], bounds[cell_count + index])
        for index, (key, start, size) in enumerate(zip(partitions, starts, sizes, strict=True))
    }


def _is_small(counts: np.ndarray) -> np.ndarray:
    return (counts > 0) & (counts < MIN_CELL_COUNT)


def _list_remainders(overlaps: np.ndarray, categories: np.ndarray) -> np.ndarray:
    """Return each category's cell less the shown cells of another category that lie inside it."""
    counts, is_category = overlaps.diagonal(), categories.any(axis=0)
    contained = ((overlaps == counts) & (counts >= MIN_CELL_COUNT))[is_category]
    cells = np.eye(len(counts))[is_category]
    remainders = (cells - contained * category for category in categories)
    return np.concatenate([cells[:0], *(rows[_is_small(rows @ counts)] for rows in remainders)])


def _release_queries(
    overlaps: np.ndarray, queries: np.ndarray, sensitive: np.ndarray, order: Sequence[int]
) -> list[Bounds]:
    """Return the bounds of each of `queries`, released in `order` by Gram-Schmidt elimination."""
    vectors = sparse.csr_array(np.r_[queries, sensitive])
    counts = (vectors @ overlaps.diagonal()).round().astype(int).tolist()
    bounds = [disclose_count(count)[:2] for count in counts[: len(queries)]]
    if not len(sensitive):
        return bounds
    gram = vectors @ (vectors @ overlaps).T
    basis, rank = np.zeros((len(queries), len(gram))), 0
    # The squared distance of each sensitive vector from the span of the released ones.
    distances = gram.diagonal()[len(queries) :].copy()
    for query in order:
        residual = gram[query] - basis[:rank, query] @ basis[:rank]
        if counts[query] < MIN_CELL_COUNT or residual[query] < _TOLERANCE:
            continue
        direction = residual / np.sqrt(residual[query])
        remaining = distances - direction[len(queries) :] ** 2
        if not len(exposed := len(queries) + np.flatnonzero(remaining < _TOLERANCE)):
            basis[rank], rank, distances = direction, rank + 1, remaining
            continue
        # The exposed count is a known number plus `slope` times this one.
        slope = residual[exposed[0]] / residual[query]
        steps = (np.array([1, MIN_CELL_COUNT - 1]) - counts[exposed[0]]) / slope
        low, high = np.sort(counts[query] + steps).round().astype(int).tolist()
        bounds[query] = max(low, MIN_CELL_COUNT), max(high, MIN_CELL_COUNT + 1)
    return bounds
