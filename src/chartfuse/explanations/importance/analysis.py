"""The rows of importance.csv and effects.csv, from the swapped predictions of all folds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import scipy

from chartfuse.explanations.importance.changes import Change, list_changes
from chartfuse.explanations.importance.curves import compute_effect_curve
from chartfuse.explanations.importance.input_table import InputTable
from chartfuse.explanations.importance.sample import DonorPairs
from chartfuse.explanations.importance.swaps import Swap
from chartfuse.features.fact_columns import get_numbers, select_facts
from chartfuse.features.facts import Facts
from chartfuse.labels.targets import Targets
from chartfuse.outcomes.base import Outcome, Output
from chartfuse.outcomes.estimates import SIGNIFICANCE_LEVEL
from chartfuse.outcomes.registry import get_outcome

_MIN_CORRELATION = 0.4
"""A number whose changes correlate less with those of the prediction has no single direction."""
_MAX_CURVE_COUNT = 6
_MIN_CHANGE = 1e-5
"""Smaller changes are rounding errors."""
type TableRow = dict[str, Any]


@dataclass(frozen=True)
class ImportanceAnalysis:
    """One method's `swaps` on the `pairs` of all folds, whose rows index `targets`."""

    targets: Targets
    """Of all held-out rows."""
    pairs: DonorPairs
    folds: np.ndarray
    """Each pair's fold index, in ascending order."""
    swaps: Sequence[Swap]
    table: InputTable
    facts: Facts | None
    """Like `table`, it has a row for each distinct row of `pairs`, in ascending order."""

    def tabulate_label(
        self, label_index: int, values: np.ndarray, swapped: np.ndarray
    ) -> tuple[list[TableRow], list[TableRow]]:
        """Return the rows of importance and of effect curves for the label at `label_index`.

        `values` are its predictions as pairs by outputs, and `swapped` has those of each swap.
        """
        outcome, importance, curves = get_outcome(self.targets.labels[label_index]), [], []
        for output in outcome.main_outputs:
            key = {
                "label": outcome.label.name,
                "class": output.class_name,
                "horizon": output.horizon,
            }
            linked = outcome.link_outputs(values[:, output.column])
            swap_changes = outcome.link_outputs(swapped[..., output.column]) - linked
            swap_changes[np.abs(swap_changes) < _MIN_CHANGE] = 0
            changes = list(
                list_changes(
                    self.swaps, swap_changes, self.table.columns, self._differences, self.folds
                )
            )
            estimates = self._estimate_importance(label_index, output, linked, changes)
            ranking = sorted(zip(estimates, changes, strict=False), key=lambda pair: -pair[0][0])
            curve_count = 0
            for estimate, change in ranking:
                column, direction = self._find_direction(change)
                detail = None if column is None else self.table.columns["detail"][column] or None
                names = key | {"kind": change.kind, "name": change.name, "detail": detail}
                numbers = dict(zip(("importance", "low", "high"), estimate, strict=True))
                importance.append(names | numbers | {"direction": direction, "basis": change.basis})
                if column is not None and curve_count < _MAX_CURVE_COUNT and estimate[0] > 0:
                    points = self._compute_curve(outcome, column, linked, change)
                    curves += [names | {"value": x, "prediction": y} for x, y in points]
                    curve_count += bool(points)
        return importance, curves

    @cached_property
    def _table_rows(self) -> list[np.ndarray]:
        """The indices in `table` of the rows and of the donors."""
        return [np.searchsorted(np.unique(self.pairs.rows), rows) for rows in self.pairs[:2]]

    @cached_property
    def _differences(self) -> scipy.sparse.csr_array:
        rows, donors = self._table_rows
        return self.table.values[donors] - self.table.values[rows]

    @cached_property
    def _column_differences(self) -> tuple[scipy.sparse.csc_array, np.ndarray]:
        """`_differences` by column, and the norm of each column."""
        return self._differences.tocsc(), np.sqrt(self._differences.power(2).sum(axis=0))

    @cached_property
    def _columns_by_input(self) -> dict[tuple[str, str], list[int]]:
        named = self.table.columns.with_row_index().filter(pl.col("number") | pl.col("is_frequent"))
        # Of statistics that are equal, as with one result for each test, the first is named.
        named = named.sort(~pl.col("detail").str.starts_with("last"), maintain_order=True)
        groups = named.group_by("kind", "name").agg("index")
        return {(kind, name): indices for kind, name, indices in groups.iter_rows()}

    @cached_property
    def _patients(self) -> np.ndarray:
        return np.unique(self.targets.patients[self.pairs.rows], return_inverse=True)[1]

    def _estimate_importance(
        self, label_index: int, output: Output, linked: np.ndarray, changes: list[Change]
    ) -> Iterator[tuple[float, float, float]]:
        """Yield the fall in R² from each of `changes`, with its interval; nothing if undefined."""
        targets, rows = self.targets, self.pairs.rows
        outcome, is_known = (
            get_outcome(targets.labels[label_index]),
            targets.is_known[:, label_index],
        )
        if not is_known[rows].any():
            return
        observed, weights = np.zeros((2, len(targets)))
        # Censoring strata give a few rows very large weights, which would decide the ranking.
        y = targets.y[is_known, label_index]
        observed[is_known], weights[is_known] = outcome.observe_output(y, output)
        weights = (weights * targets.get_training_weights()[:, label_index])[
            rows
        ] * self.pairs.weights
        observed, patient_count = observed[rows], len(set(self._patients[weights > 0]))
        if patient_count < 2 or not np.ptp(observed[weights > 0]):
            return
        weights /= weights.sum()
        null_loss = outcome.compute_null_loss(observed, weights)
        own_losses = outcome.compute_output_losses(linked, observed)
        # Each fold's model has learned the other folds' noise, which lowers an unrelated input's
        # importance more often than it raises it, and at most doubles its variance.
        upper_inflation = 2**0.5 if self.folds.any() else 1.0
        for change in changes:
            swapped_losses = outcome.compute_output_losses(linked + change.values, observed)
            losses = (swapped_losses - own_losses) / null_loss
            mean = float(weights @ losses)
            error = np.linalg.norm(np.bincount(self._patients, weights * (losses - mean)))
            tail = SIGNIFICANCE_LEVEL / 2 / change.candidate_count
            margin = float(error * scipy.special.stdtrit(patient_count - 1, 1 - tail))
            yield mean, mean - margin, mean + upper_inflation * margin

    def _find_direction(self, change: Change) -> tuple[int | None, int | None]:
        """Return the input's column that best explains `change`, and the sign of its effect."""
        columns = self._columns_by_input.get((change.kind, change.name))
        if not columns or not change.values.any():
            return None, None
        differences, norms = self._column_differences
        scale = norms[columns].clip(1e-12) * np.linalg.norm(change.values)
        correlations = change.values @ differences[:, columns] / scale
        # Of two complementary categories, the one that raises the prediction is named.
        best = int((np.abs(correlations) + 0.02 * (correlations > 0)).argmax())
        is_mixed = self.table.columns["number"][columns[best]] and (
            abs(correlations[best]) < _MIN_CORRELATION
        )
        return columns[best], 0 if is_mixed else int(np.sign(correlations[best]))

    def _compute_curve(
        self, outcome: Outcome, column: int, linked: np.ndarray, change: Change
    ) -> list[tuple[float, float]]:
        _, name, detail, is_numeric, _ = self.table.columns.row(column)
        if not is_numeric or self.facts is None:
            return []
        numbers = get_numbers(select_facts(self.facts, [(name, detail, True)]), 0)
        own, donated = (numbers[rows] for rows in self._table_rows)
        return compute_effect_curve(
            outcome, own, donated, linked, change.values, self.pairs.weights, self._patients
        )
