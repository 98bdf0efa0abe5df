"""The `Outcome` of a label with classes."""

from typing import Any, override

import numpy as np
import polars as pl
import scipy

from chartfuse.cohort.cohort import Cohort
from chartfuse.labels.settings import LabelSettings
from chartfuse.labels.targets import UNKNOWN, Label, LabelColumn
from chartfuse.outcomes import sample_size
from chartfuse.outcomes.base import Noun, Outcome, Output
from chartfuse.outcomes.classification.calibration import SoftmaxCalibrator
from chartfuse.outcomes.classification.evaluator import ClassificationEvaluator
from chartfuse.outcomes.classification.objective import CrossEntropy
from chartfuse.outcomes.classification.target import read_class_target


class ClassificationOutcome(Outcome):
    """A target is a class index. Each class is one stratum, and its probability is one output."""

    stratum_noun = Noun("class", "classes")

    @classmethod
    @override
    def accepts(cls, cohort: Cohort, name: str, settings: LabelSettings) -> bool:
        return True

    @classmethod
    @override
    def read_target(
        cls, cohort: Cohort, name: str, settings: LabelSettings, saved_label: Label | None
    ) -> LabelColumn:
        return read_class_target(cohort, name, settings, saved_label)

    @property
    def is_binary(self) -> bool:
        """Whether there are two classes, of which the second is the positive one."""
        return len(self.label.classes) == 2

    @property
    @override
    def objective(self) -> CrossEntropy:
        return CrossEntropy(len(self.label.classes))

    @property
    @override
    def evaluator(self) -> ClassificationEvaluator:
        return ClassificationEvaluator(self.label)

    @property
    @override
    def output_names(self) -> tuple[str, ...]:
        return self.label.classes

    @property
    @override
    def evaluated_outputs(self) -> list[Output]:
        return [Output(*item) for item in enumerate(self.label.classes)][self.is_binary :]

    @override
    def observe_output(
        self, y: np.ndarray, output: Output, censoring_scores: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        return (y == output.column).astype(float), np.ones(len(y))

    @override
    def expand_risks(self, risks: np.ndarray) -> np.ndarray:
        return np.column_stack([1 - risks, risks])

    @override
    def fit_decision_rule(
        self, calibrated: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> SoftmaxCalibrator:
        return SoftmaxCalibrator.fit_decision_rule(calibrated, y, weights)

    @override
    def compute_sample_size(self, y: np.ndarray, parameter_count: int, r2: float) -> dict[str, int]:
        return sample_size.compute_for_classes(np.bincount(y) / len(y), parameter_count, r2)

    @property
    @override
    def stratum_names(self) -> tuple[str, ...]:
        return self.label.classes

    @property
    @override
    def answer_names(self) -> tuple[str, ...]:
        return self.label.classes

    @override
    def assign_strata(self, y: np.ndarray) -> np.ndarray:
        return y

    @override
    def select_contrast_strata(self, counts: np.ndarray) -> list[int]:
        # The two contrasts of a binary label are complements, so the rarer class suffices.
        return [int(counts.argmin())] if self.is_binary else np.flatnonzero(counts).tolist()

    @override
    def compute_selection_responses(self, y: np.ndarray) -> np.ndarray:
        # The contrasts of two classes are complements, which select the same columns.
        observed = np.unique(y)
        return y[:, None] == (observed if len(observed) > 2 else observed[1:])

    @override
    def is_event_stratum(self, stratum: int) -> bool:
        return stratum > 0 or not self.is_binary

    @override
    def balance_weights(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        totals = np.bincount(y, weights)
        return weights * weights.sum() / np.maximum(np.count_nonzero(totals) * totals[y], 1e-12)

    @override
    def compute_selection_score(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
    ) -> float | None:
        """Return the mean one-vs-rest AUROC of the classes that occur."""
        # This runs at every step of the penalty path. With scikit-learn's `roc_auc_score`, fitting
        # `structured` took 15% longer on 1,000 rows and 8% longer on 10,000.
        is_usable = (y != UNKNOWN) & np.isfinite(predictions).all(axis=1)
        weights = np.ones(is_usable.sum()) if weights is None else weights[is_usable]
        aurocs = []
        for class_index, column in enumerate(predictions[is_usable].T):
            is_case, ranks = y[is_usable] == class_index, np.unique(column, return_inverse=True)[1]
            cases, controls = (np.bincount(ranks, weights * mask) for mask in (is_case, ~is_case))
            if pair_weight := cases.sum() * controls.sum():
                aurocs.append(cases @ (controls.cumsum() - controls / 2) / pair_weight)
        return float(np.mean(aurocs)) if aurocs else None

    @override
    def fit_calibrator(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
    ) -> SoftmaxCalibrator:
        return SoftmaxCalibrator.fit(predictions, y, weights)

    @override
    def load_calibrator(self, parameters: dict[str, Any]) -> SoftmaxCalibrator:
        offsets, weights = np.array(parameters["offsets"]), np.array(parameters["weights"])
        return SoftmaxCalibrator(parameters["slope"], offsets, weights, parameters.get("cutoff"))

    @override
    def format_targets(self, y: np.ndarray) -> pl.Series:
        return pl.Series(self.label.classes).gather(pl.Series(y).replace(UNKNOWN, None))

    @override
    def tabulate_predictions(self, predictions: np.ndarray, decisions: np.ndarray) -> pl.DataFrame:
        rows, class_indices = np.divmod(np.arange(predictions.size), len(self.label.classes))
        columns = {
            "row": rows,
            "predicted": self.format_targets(decisions[rows]),
            "class": self.format_targets(class_indices),
            "probability": pl.Series(predictions.ravel(), dtype=pl.Float64, nan_to_null=True),
        }
        return pl.DataFrame(columns)

    @override
    def select_explained_output(self, decision: int) -> int:
        return 1 if self.is_binary else decision

    @override
    def compute_uncertainty(self, predictions: np.ndarray) -> np.ndarray:
        return scipy.special.entr(predictions).sum(axis=1)
