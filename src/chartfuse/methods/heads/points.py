"""A head that selects a few yes/no items, and gives each a whole number of points."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
from scipy import sparse

from chartfuse.features.matrices import Matrix
from chartfuse.methods.heads.base import FittedHead, Head, TrainingSet
from chartfuse.methods.heads.glm import FittedGlm, fit_glm
from chartfuse.outcomes.base import Outcome

_PENALTY = 0.5
_ITEM_COST, _COLUMN_COST, _POINT_COST = 3.0, 2.0, 0.1
"""The fall in the loss that justifies an item, each further column in it, and each point."""
_MAX_SEARCHED_GROUPS = 6
_MAX_SWEEPS = 3
type _Item = tuple[int, ...]
"""The columns of which any one meets the item."""


@dataclass(frozen=True)
class PointsHead(Head):
    """Reads one block of conditions, each 0 or 1. A risk depends only on the total of the points.

    An item is one condition, or any of up to `max_values` conditions in one of `groups`.
    """

    groups: Sequence[np.ndarray]
    max_items: int
    max_points: int
    max_values: int

    @override
    def fit(self, data: TrainingSet) -> tuple[FittedHead, np.ndarray]:
        conditions, outcome = sparse.csr_array(data.blocks[0]), data.outcome
        weights = np.ones(len(data.y)) if data.weights is None else data.weights
        out_of_fold = np.zeros((len(data.y), outcome.objective.output_width))
        for rows in data.training_masks.T:
            search = _Search(self, conditions[rows].tocsc(), data.y[rows], weights[rows], outcome)
            fitted = search.assign_points(search.select_items())
            if not rows.all():
                out_of_fold[~rows] = self.predict(fitted, [conditions[~rows]], outcome)
        return fitted, out_of_fold

    @override
    def predict(self, fitted: FittedHead, blocks: Sequence[Matrix], outcome: Outcome) -> np.ndarray:
        is_met = _evaluate_items(sparse.csc_array(blocks[0]), fitted["items"])
        return predict_totals(fitted["weights"], is_met @ np.array(fitted["points"]), outcome)


def predict_totals(weights: np.ndarray, totals: np.ndarray, outcome: Outcome) -> np.ndarray:
    """Return the uncalibrated predictions of `outcome` for `totals`, by a head's `weights`."""
    return outcome.objective.apply_inverse_link(_add_intercept(totals) @ weights)


def _add_intercept(columns: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(columns)), columns])


def _evaluate_items(conditions: sparse.csc_array, items: Sequence[_Item]) -> np.ndarray:
    is_met = np.zeros((conditions.shape[0], len(items)), order="F")
    for index, item in enumerate(items):
        for column in item:
            entries = slice(conditions.indptr[column], conditions.indptr[column + 1])
            is_met[conditions.indices[entries], index] = 1
    return is_met


@dataclass(frozen=True)
class _Search:
    """One fit of `head` to the `conditions` of training rows."""

    head: PointsHead
    conditions: sparse.csc_array
    y: np.ndarray
    weights: np.ndarray
    outcome: Outcome

    def select_items(self) -> list[_Item]:
        """Add the best item while one is worth its cost, then try to replace each in turn."""
        items: list[_Item] = []
        fit = self._fit_items(items)
        while len(items) < self.head.max_items and (item := self._propose_item(items, fit)):
            extended = self._fit_items([*items, item], fit.coefficients)
            if items and extended.loss > fit.loss:
                break
            items, fit = [*items, item], extended
        for old_item in items[:-1]:
            index = items.index(old_item)
            others = [*items[:index], *items[index + 1 :]]
            reduced = self._fit_items(others, np.delete(fit.coefficients, index + 1, axis=0))
            if (item := self._propose_item(others, reduced)) and item != old_item:
                replaced = self._fit_items([*others, item], reduced.coefficients)
                if replaced.loss < fit.loss:
                    items, fit = [*others, item], replaced
        return items

    def assign_points(self, items: list[_Item]) -> FittedHead:
        """Round the coefficients of `items` at the best scale, then move each point up or down."""
        is_met, limit = _evaluate_items(self.conditions, items), self.head.max_points
        effects = self._fit_items(items).coefficients[1:]
        # With several classes or causes, one total follows their first principal direction.
        effects = np.linalg.svd(effects)[0][:, 0] if items else np.zeros(0)
        fits: dict[tuple[int, ...], FittedGlm] = {}

        def compute_cost(points: tuple[int, ...]) -> float:
            if points not in fits:
                start = next(reversed(fits.values())).coefficients if fits else None
                fits[points] = self._fit_columns(is_met @ np.array(points), start)
            return fits[points].loss + _POINT_COST * sum(map(abs, points))

        unit = np.abs(effects).max(initial=1e-12)
        roundings = ((effects * size / unit).round().astype(int) for size in range(1, limit + 1))
        best = min((tuple(points.tolist()) for points in roundings), key=compute_cost)
        for index in [*range(len(items))] * _MAX_SWEEPS:
            values = (x for x in range(best[index] - 1, best[index] + 2) if abs(x) <= limit)
            moves = [(*best[:index], value, *best[index + 1 :]) for value in values]
            best = min([best, *filter(any, moves)], key=compute_cost)
        weights, output = fits[best].coefficients, self.outcome.evaluated_outputs[0]
        slope = self.outcome.objective.compute_output_effects(weights[1:], output.column)[0]
        sign = -1 if slope < 0 else 1
        return {
            "items": [item for item, points in zip(items, best, strict=True) if points],
            "points": [sign * points for points in best if points],
            "weights": weights * [[1], [sign]],
        }

    def _fit_columns(self, columns: np.ndarray, start: np.ndarray | None) -> FittedGlm:
        design = _add_intercept(columns)
        if start is not None:
            start = np.pad(start, ((0, design.shape[1] - len(start)), (0, 0)))
        return fit_glm(design, self.y, self.weights, self.outcome.objective, _PENALTY, start)

    def _fit_items(self, items: list[_Item], start: np.ndarray | None = None) -> FittedGlm:
        fit = self._fit_columns(_evaluate_items(self.conditions, items), start)
        return fit._replace(loss=fit.loss + sum(map(_compute_item_cost, items)))

    def _propose_item(self, items: list[_Item], fit: FittedGlm) -> _Item | None:
        """Return the item with the best score test, given `items` and their `fit`."""
        design = _add_intercept(_evaluate_items(self.conditions, items))
        gradient, curvature = (
            values * self.weights[:, None]
            for values in self.outcome.objective.compute_gradient_and_curvature(
                design @ fit.coefficients, self.y
            )
        )

        def compute_z_scores(candidates: Matrix) -> np.ndarray:
            variances = []
            for column in curvature.T:
                weighted = design * column[:, None]
                products = candidates.T @ weighted
                inverse = np.linalg.inv(design.T @ weighted + 1e-6 * np.eye(design.shape[1]))
                variances.append(products[:, 0] - (products @ inverse * products).sum(axis=1))
            return candidates.T @ gradient / np.sqrt(np.column_stack(variances).clip(0) + _PENALTY)

        z_scores = compute_z_scores(self.conditions)
        z_scores[[column for item in items for column in item]] = 0
        if not z_scores.any():
            return None
        singles = [(int((z_scores**2).sum(axis=1).argmax()),)]
        candidates = [*singles, *dict.fromkeys(self._list_unions(z_scores))]
        gains = (compute_z_scores(_evaluate_items(self.conditions, candidates)) ** 2).sum(axis=1)
        return candidates[(gains / 2 - [*map(_compute_item_cost, candidates)]).argmax()]

    def _list_unions(self, z_scores: np.ndarray) -> Iterator[_Item]:
        """Yield the few conditions of each group that point most clearly in one direction."""
        groups = sorted(self.head.groups, key=lambda group: -np.abs(z_scores[group]).max())
        for group in groups[:_MAX_SEARCHED_GROUPS]:
            for scores in (*z_scores[group].T, *-z_scores[group].T):
                order = np.argsort(-scores, kind="stable")[: self.head.max_values]
                columns = group[order[scores[order] > 1]].tolist()
                yield from (tuple(sorted(columns[:size])) for size in range(2, len(columns) + 1))


def _compute_item_cost(item: _Item) -> float:
    return _ITEM_COST + _COLUMN_COST * (len(item) - 1)
