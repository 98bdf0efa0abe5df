"""The interface of a head, and the functions that apply one to every label."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chartfuse.features.matrices import Matrix
from chartfuse.labels.targets import Label, Targets
from chartfuse.outcomes.base import Outcome
from chartfuse.outcomes.folds import INNER_FOLDS, assign_folds
from chartfuse.outcomes.registry import get_outcome
from chartfuse.runtime.errors import InputError

FittedHead = dict[str, Any]
"""The parameters of a head for one label: JSON values and arrays, saved with the model."""


@dataclass(frozen=True)
class TrainingSet:
    """The training rows in which one label is known.

    A head makes one fit for each inner fold, without that fold, and a last fit on all rows.
    """

    blocks: Sequence[Matrix]
    y: np.ndarray
    outcome: Outcome
    folds: np.ndarray
    """Each row's inner fold, numbered from zero without gaps."""
    column_scales: np.ndarray | None = None
    """Columns by fits: 0 excludes a column from a fit. `LinearHead` multiplies each column by its
    scale before the penalty applies. None means all ones."""
    weights: np.ndarray | None = None
    """Each row's censoring weight, with a mean of 1. None means all ones."""
    rows_per_patient: float = 1.0
    """Rows of one patient are alike, so penalties and minimum sizes are multiplied by this."""

    @property
    def training_masks(self) -> np.ndarray:
        """Rows by fits: whether the fit is trained on the row."""
        return self.folds[:, None] != np.arange(self.folds.max() + 2)


class Head(ABC):
    """A model of one label. It holds only hyperparameters: `fit` returns what it learns."""

    @abstractmethod
    def fit(self, data: TrainingSet) -> tuple[FittedHead, np.ndarray]:
        """Return the parameters fitted on all rows of `data`, and out-of-fold predictions."""

    @abstractmethod
    def predict(self, fitted: FittedHead, blocks: Sequence[Matrix], outcome: Outcome) -> np.ndarray:
        """Return uncalibrated predictions of `outcome` for `blocks`, by the `fitted` parameters."""

    def compute_effects(
        self, fitted: FittedHead, blocks: Sequence[Matrix], outcome: Outcome, output_index: int
    ) -> np.ndarray:
        """Return what each column of the one-row `blocks` adds to the output `output_index`.

        Effects are on the scale of the link of `outcome`, by the `fitted` parameters.
        """
        raise NotImplementedError(f"{type(self).__name__} does not attribute its predictions.")


def select_validation_rows(targets: Targets, seed: int) -> np.ndarray:
    """Return the mask of the first inner fold of `targets` under `seed`, for early stopping."""
    mask = assign_folds(targets, INNER_FOLDS, seed) == 0
    if mask.all():
        raise InputError("The training rows are of one patient, which is too few to learn from.")
    return mask


def fit_labels(
    head: Head,
    blocks: Sequence[Matrix] | Callable[[int], Sequence[Matrix]],
    targets: Targets,
    seed: int,
    compute_column_scales: Callable[[TrainingSet], np.ndarray] | None = None,
) -> tuple[list[FittedHead], list[np.ndarray]]:
    """Fit `head` to each label of `targets`, with inner folds assigned under `seed`.

    `blocks` are the features, or a function from a label's index to them. `compute_column_scales`
    sets `TrainingSet.column_scales`. Return each label's parameters and out-of-fold predictions,
    which are NaN where the label is unknown.
    """
    all_folds = assign_folds(targets, INNER_FOLDS, seed)
    fitted_heads, out_of_fold = [], []
    for index, label in enumerate(targets.labels):
        is_known, outcome = targets.is_known[:, index], get_outcome(label)
        fold_ids, folds = np.unique(all_folds[is_known], return_inverse=True)
        if len(fold_ids) < 2:
            raise InputError(
                f"Too few training patients have the label {label.name!r} to learn it."
            )
        label_blocks = blocks(index) if callable(blocks) else blocks
        data = TrainingSet(
            label_blocks if is_known.all() else [block[is_known] for block in label_blocks],
            targets.y[is_known, index],
            outcome,
            folds,
            weights=None
            if targets.weights is None
            else targets.get_training_weights()[is_known, index],
            rows_per_patient=is_known.sum() / len(set(targets.patients[is_known])),
        )
        if compute_column_scales:
            data = replace(data, column_scales=compute_column_scales(data))
        predictions = np.full((len(targets), outcome.objective.output_width), np.nan)
        fitted, predictions[is_known] = head.fit(data)
        fitted_heads.append(fitted)
        out_of_fold.append(predictions)
    return fitted_heads, out_of_fold


def predict_labels(
    head: Head,
    fitted_heads: Sequence[FittedHead],
    blocks: Sequence[Matrix],
    labels: Sequence[Label],
) -> list[np.ndarray]:
    """Predict each of `labels` for `blocks`, by `head` and the `fitted_heads` of `fit_labels`."""
    return [
        head.predict(fitted, blocks, get_outcome(label))
        for fitted, label in zip(fitted_heads, labels, strict=True)
    ]
