"""A learner that combines the plug-in's features with Chartfuse's linear head."""

from dataclasses import dataclass

import numpy as np

from chartfuse import Cohort
from chartfuse.plugins import (
    FitResult,
    Inputs,
    Label,
    Learner,
    LinearHead,
    Prediction,
    PreparedInputs,
    State,
    Targets,
    fit_labels,
    predict_labels,
)
from chartfuse_ecg.rhythm import compute_rhythms


@dataclass(frozen=True)
class FittedRhythm:
    """The fitted state. Chartfuse saves its fields, which are JSON values and NumPy arrays."""

    mean: np.ndarray
    scale: np.ndarray
    heads: list[State]


class RhythmLearner(Learner[FittedRhythm]):
    """Fits a linear model to the standardised rate and regularity."""

    FittedState = FittedRhythm

    def prepare(self, cohort: Cohort, fitted: FittedRhythm | None = None) -> PreparedInputs:
        return PreparedInputs({"rhythm": compute_rhythms(cohort)})

    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[FittedRhythm]:
        mean, scale = np.nanmean(inputs["rhythm"], 0), np.nanstd(inputs["rhythm"], 0) + 1e-9
        blocks = [_standardize(inputs["rhythm"], mean, scale)]
        heads, scores = fit_labels(LinearHead(), blocks, targets, self.seed)
        return FitResult(FittedRhythm(mean, scale, heads), scores)

    def predict(
        self, fitted: FittedRhythm, inputs: Inputs, labels: tuple[Label, ...]
    ) -> Prediction:
        blocks = [_standardize(inputs["rhythm"], fitted.mean, fitted.scale)]
        return Prediction(predict_labels(LinearHead(), fitted.heads, blocks, labels))


def _standardize(values: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return z-scores. A missing value is imputed with the mean."""
    return np.nan_to_num((values - mean) / scale).astype(np.float32)
