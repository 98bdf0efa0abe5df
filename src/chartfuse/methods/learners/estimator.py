"""A user's scikit-learn estimator, as the head on Chartfuse's feature blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, override

import numpy as np
import scipy
from pydantic import field_serializer, field_validator
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from chartfuse.cohort import Cohort
from chartfuse.features.matrices import Matrix
from chartfuse.features.union import BlockName
from chartfuse.methods.heads.base import FittedHead, Head, TrainingSet
from chartfuse.methods.learner import Contributions
from chartfuse.methods.learners.early_fusion import BlockSettings, EarlyFusionLearner
from chartfuse.methods.registry import STRUCTURED_MODALITIES
from chartfuse.outcomes.base import Outcome
from chartfuse.runtime.errors import InputError

_MAX_DENSE_COLUMNS = 2000
_MIN_PROBABILITY = 1e-3
"""Trees and neighbours give probabilities of 0, whose logarithms would dominate calibration."""


class EstimatorSettings(BlockSettings):
    """The settings of a scikit-learn estimator."""

    estimator: Any
    """The classifier or regressor. It is cloned for each fit."""
    features: tuple[BlockName, ...] = ()
    """The blocks that the estimator reads. The default is one for each modality."""

    @field_validator("estimator")
    @classmethod
    def _check_estimator(cls, estimator: Any) -> Any:
        select_estimator_method(estimator)
        return estimator

    @field_serializer("estimator")
    def _describe_estimator(self, estimator: Any) -> str:
        return " ".join(repr(estimator).split())

    @override
    def list_ignored_keys(self) -> set[str]:
        return {"head", *(super().list_ignored_keys() if self.features else ())}


def select_estimator_method(estimator: Any) -> str:
    """Return the name of the method that runs `estimator`, or raise `InputError` if none can."""
    if hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type):
        if is_classifier(estimator):
            return "sklearn-classifier"
        if is_regressor(estimator):
            return "sklearn-regressor"
    raise InputError(
        "A method is a name, or an instance of a scikit-learn classifier or regressor such as "
        f"RandomForestClassifier(). This is a {type(estimator).__name__}."
    )


@dataclass(frozen=True)
class EstimatorHead(Head):
    """Fits clones of `estimator`. `seed` replaces each of its random states that is None.

    A regressor is fitted to one Newton step of the outcome's loss: the standard score of a number,
    or the martingale residual of each cause.
    """

    estimator: Any
    seed: int

    @override
    def fit(self, data: TrainingSet) -> tuple[FittedHead, np.ndarray]:
        matrix, outcome = self._join_blocks(data.blocks), data.outcome
        out_of_fold = np.zeros((len(data.y), outcome.objective.output_width))
        for index, is_training in enumerate(data.training_masks.T):
            scales = None if data.column_scales is None else data.column_scales[:, index]
            columns = np.arange(matrix.shape[1]) if scales is None else np.flatnonzero(scales)
            weights = None if data.weights is None else data.weights[is_training]
            training = matrix[is_training][:, columns], data.y[is_training], weights
            fitted = {"columns": columns, "estimators": self._fit_clones(outcome, *training)}
            if not is_training.all():
                out_of_fold[~is_training] = self.predict(fitted, [matrix[~is_training]], outcome)
        return fitted, out_of_fold

    @override
    def predict(self, fitted: FittedHead, blocks: Sequence[Matrix], outcome: Outcome) -> np.ndarray:
        matrix, objective = self._join_blocks(blocks)[:, fitted["columns"]], outcome.objective
        if not is_classifier(self.estimator):
            raw_scores = [estimator.predict(matrix) for estimator in fitted["estimators"]]
            return objective.apply_inverse_link(np.column_stack(raw_scores))
        [classifier] = fitted["estimators"]
        probabilities = np.zeros((matrix.shape[0], objective.output_width))
        probabilities[:, classifier.classes_] = _predict_probabilities(classifier, matrix)
        smoothed = probabilities + _MIN_PROBABILITY
        return smoothed / smoothed.sum(axis=1, keepdims=True)

    def _fit_clones(
        self, outcome: Outcome, matrix: Matrix, y: np.ndarray, weights: np.ndarray | None
    ) -> list[Any]:
        responses = [y]
        if not is_classifier(self.estimator):
            raw_scores = np.zeros((len(y), outcome.objective.compact_width))
            gradient, curvature = outcome.objective.compute_gradient_and_curvature(raw_scores, y)
            responses = [*(-gradient / curvature.mean(axis=0)).T]
        parameters = self.estimator.get_params().items()
        seeds = {
            key: self.seed for key, x in parameters if key.endswith("random_state") and x is None
        }
        # Calibration applies the weights, so an estimator that takes none can ignore them.
        takes_weights = weights is not None and has_fit_parameter(self.estimator, "sample_weight")
        options = {"sample_weight": weights} if takes_weights else {}
        return [
            clone(self.estimator).set_params(**seeds).fit(matrix, response, **options)
            for response in responses
        ]

    def _join_blocks(self, blocks: Sequence[Matrix]) -> Matrix:
        matrix = scipy.sparse.hstack([*map(scipy.sparse.csr_array, blocks)], format="csr")
        if matrix.shape[1] <= _MAX_DENSE_COLUMNS or not get_tags(self.estimator).input_tags.sparse:
            return matrix.toarray()
        # Trees accept only 32-bit indices.
        matrix.indices, matrix.indptr = scipy.sparse.safely_cast_index_arrays(matrix)
        return matrix


def _predict_probabilities(classifier: Any, matrix: Matrix) -> np.ndarray:
    if hasattr(classifier, "predict_proba"):
        return classifier.predict_proba(matrix)
    if not hasattr(classifier, "decision_function"):
        return classifier.predict(matrix)[:, None] == classifier.classes_
    margins = classifier.decision_function(matrix)
    return scipy.special.softmax(margins if margins.ndim > 1 else np.outer(margins, [0, 1]), axis=1)


class RegressorLearner(EarlyFusionLearner):
    """Fits `settings.estimator` to each label."""

    Settings = EstimatorSettings  # type: ignore[assignment]

    @override
    def configure(self, cohort: Cohort) -> Self:
        takes_sparse = get_tags(self.settings.estimator).input_tags.sparse
        blocks = {
            "structured": set(STRUCTURED_MODALITIES) & set(cohort.modalities),
            "ngrams" if takes_sparse else "document": "notes" in cohort.modalities,
            "image": "images" in cohort.modalities,
        }
        features = self.settings.features or tuple(filter(blocks.get, blocks))
        return replace(self, settings=self.settings.model_copy(update={"features": features}))

    @override
    def compute_contributions(self, *_: Any, **__: Any) -> Contributions:
        return {}

    @override
    def _create_head(self) -> Head:
        return EstimatorHead(self.settings.estimator, self.seed)


class ClassifierLearner(RegressorLearner):
    """The same for a classifier, which cannot predict a number or a time to an event."""

    requires_classes = True
