"""Stacking: a final head that is fitted on the out-of-fold predictions of other models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np

from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.heads.base import FittedHead, Head, TrainingSet, fit_labels
from chartfuse.methods.heads.linear import LinearHead
from chartfuse.outcomes.base import Outcome
from chartfuse.outcomes.registry import get_outcome

_PRIOR_PRECISION = 20.0
"""The penalty on a blend's distance from its prior. It counts for less as the data grows."""


@dataclass(frozen=True)
class StackingEnsemble:
    """Combines the predictions of several members, with one fit of `final_head` for each label.

    In both methods, `members` holds each member's predictions of each label, and the head gets one
    block for each member. `is_present`, rows by members, says whether a member had its input. It
    is the last block, and only `MaskedAverageHead` and `MaskedLinearHead` take it.
    """

    final_head: Head

    def fit(
        self,
        members: Sequence[Sequence[np.ndarray]],
        targets: Targets,
        seed: int,
        is_present: np.ndarray | None = None,
    ) -> tuple[list[FittedHead], list[np.ndarray]]:
        """Fit on the out-of-fold predictions `members`, and return results like `fit_labels`.

        A row that some member did not hold out (NaN) gets the first member's prediction.
        """
        fitted_heads, combined = fit_labels(
            self.final_head, lambda index: _get_blocks(members, index, is_present), targets, seed
        )
        pairs = zip(combined, members[0], strict=True)
        return fitted_heads, [np.where(np.isnan(values), first, values) for values, first in pairs]

    def predict(
        self,
        fitted_heads: Sequence[FittedHead],
        members: Sequence[Sequence[np.ndarray]],
        labels: Sequence[Label],
        is_present: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        """Combine the predictions `members` of each of `labels`, by the `fitted_heads` of `fit`."""
        return [
            self.final_head.predict(fitted, _get_blocks(members, index, is_present), outcome)
            for index, (fitted, outcome) in enumerate(
                zip(fitted_heads, map(get_outcome, labels), strict=True)
            )
        ]


@dataclass(frozen=True)
class BlendHead(Head):
    """A sum of the members' raw scores, with non-negative weights shrunk toward `prior`."""

    prior: Sequence[float] = ()
    """One weight for each member. Only `fit` needs it."""
    cross_fit: bool = True
    """If False, `fit` returns in-sample predictions, for members that hold out only one fold."""

    @override
    def fit(self, data: TrainingSet) -> tuple[FittedHead, np.ndarray]:
        fitted = self._fit_rows(data, np.ones(len(data.y), dtype=bool))
        predictions = self.predict(fitted, data.blocks, data.outcome)
        for mask in data.training_masks.T[:-1] if self.cross_fit else ():
            fold_blocks = [block[~mask] for block in data.blocks]
            predictions[~mask] = self.predict(self._fit_rows(data, mask), fold_blocks, data.outcome)
        return fitted, predictions

    @override
    def predict(self, fitted: FittedHead, blocks: Sequence[Any], outcome: Outcome) -> np.ndarray:
        member_scores = outcome.objective.apply_link(np.stack(blocks))
        raw_scores = np.tensordot(fitted["weights"], member_scores, 1) + fitted["offsets"]
        return outcome.objective.apply_inverse_link(raw_scores)

    def _fit_rows(self, data: TrainingSet, mask: np.ndarray) -> FittedHead:
        from scipy.optimize import minimize

        objective, member_count = data.outcome.objective, len(data.blocks)
        member_scores = objective.apply_link(np.stack(data.blocks))
        mask = mask & np.isfinite(member_scores).all(axis=(0, 2))
        member_scores, y = member_scores[:, mask], data.y[mask]
        row_weights = np.ones(len(y)) if data.weights is None else data.weights[mask]

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            weights, offsets = parameters[:member_count], parameters[member_count:]
            raw_scores = np.tensordot(weights, member_scores, 1) + offsets
            loss, gradient = objective.compute_loss_and_gradient(raw_scores, y, row_weights)
            deviation = weights - self.prior
            loss = loss + _PRIOR_PRECISION * deviation @ deviation / 2 + offsets @ offsets / 2
            weight_gradient = (
                np.tensordot(member_scores, gradient, 2) + _PRIOR_PRECISION * deviation
            )
            return loss, np.r_[weight_gradient, gradient.sum(axis=0) + offsets]

        solution = minimize(
            compute_loss_and_gradient,
            np.r_[self.prior, np.zeros(objective.output_width)],
            jac=True,
            bounds=[(0, None)] * member_count + [(None, None)] * objective.output_width,
            options={"ftol": 1e-14},
        ).x
        return {"weights": solution[:member_count], "offsets": solution[member_count:]}


class MaskedAverageHead(Head):
    """The mean prediction of the members that are present, or of all if none is."""

    @override
    def fit(self, data: TrainingSet) -> tuple[FittedHead, np.ndarray]:
        return {}, self.predict({}, data.blocks, data.outcome)

    @override
    def predict(self, fitted: FittedHead, blocks: Sequence[Any], outcome: Outcome) -> np.ndarray:
        *members, is_present = blocks
        weights = (is_present.T | ~is_present.any(axis=1))[:, :, None]
        return (np.stack(members) * weights).sum(axis=0) / weights.sum(axis=0)


class MaskedLinearHead(Head):
    """A `LinearHead` on the raw scores of the present members, and on indicators of absence."""

    @override
    def fit(self, data: TrainingSet) -> tuple[FittedHead, np.ndarray]:
        return LinearHead().fit(replace(data, blocks=[self._encode(data.blocks, data.outcome)]))

    @override
    def predict(self, fitted: FittedHead, blocks: Sequence[Any], outcome: Outcome) -> np.ndarray:
        return LinearHead().predict(fitted, [self._encode(blocks, outcome)], outcome)

    def _encode(self, blocks: Sequence[Any], outcome: Outcome) -> np.ndarray:
        *members, is_present = blocks
        raw_scores = outcome.objective.apply_link(np.stack(members), floor=1e-6)
        return np.hstack([*(raw_scores * is_present.T[:, :, None]), ~is_present], dtype=np.float32)


def _get_blocks(
    members: Sequence[Sequence[np.ndarray]], label_index: int, is_present: np.ndarray | None
) -> list[np.ndarray]:
    blocks = [predictions[label_index] for predictions in members]
    return blocks if is_present is None else [*blocks, is_present]
