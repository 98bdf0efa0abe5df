"""Early fusion: the feature blocks are concatenated, and one head is fitted for each label."""

from dataclasses import dataclass
from typing import Literal, override

import numpy as np
from pydantic import Field

from chartfuse.cohort import Cohort
from chartfuse.features.union import BlockName, FeatureUnion, create_block_union
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.heads import lasso
from chartfuse.methods.heads.base import FittedHead, Head, TrainingSet, fit_labels, predict_labels
from chartfuse.methods.heads.linear import LinearHead
from chartfuse.methods.learner import Contributions, FitResult, Inputs, Prediction, Scores, State
from chartfuse.methods.learners.feature_learner import (
    FeatureLearner,
    FeatureSettings,
    FittedFeatures,
    list_unused_feature_keys,
)
from chartfuse.outcomes.registry import get_outcome


class BlockSettings(FeatureSettings):
    """The settings of a `BlockLearner`."""

    features: tuple[BlockName, ...] = Field(min_length=1)
    """The method reads these feature blocks."""
    head: Literal["linear", "boosted"] = "linear"
    """The estimator is logistic regression (`linear`) or LightGBM (`boosted`)."""

    @override
    def list_ignored_keys(self) -> set[str]:
        return list_unused_feature_keys(self.features)


class BlockLearner[F: FittedFeatures](FeatureLearner[F]):
    """A learner that fits heads to feature blocks. A subclass chooses which blocks share a head."""

    @override
    def create_features(self) -> FeatureUnion:
        settings, language = self.settings, self.task.language
        return create_block_union(settings.features, language, settings, settings.selected_names)

    def _create_head(self) -> Head:
        if self.settings.head == "linear":
            return LinearHead()
        from chartfuse.methods.heads.boosted import BoostedHead

        return BoostedHead(self.seed)

    def _fit_heads(
        self, features: FeatureUnion, inputs: Inputs, targets: Targets
    ) -> tuple[list[FittedHead], Scores]:
        def select_columns(data: TrainingSet) -> np.ndarray:
            """Selection reads the labels, so it is repeated in each inner fold."""
            row_masks = data.training_masks.T
            masks = [np.ones((block.shape[1], len(row_masks)), bool) for block in data.blocks]
            index = features.names.index("structured")
            for fit_index, rows in enumerate(row_masks):
                masks[index][:, fit_index] = lasso.select_columns(
                    data.blocks[index][rows],
                    data.outcome.compute_selection_responses(data.y[rows]),
                    self.seed,
                    None if data.weights is None else data.weights[rows],
                )
            return np.concatenate(masks)

        uses_lasso = self.settings.selected is True and "structured" in features.names
        head, blocks = self._create_head(), features.transform(inputs)
        return fit_labels(head, blocks, targets, self.seed, select_columns if uses_lasso else None)


@dataclass(frozen=True)
class FittedEarlyFusion(FittedFeatures):
    """The fitted state of early fusion."""

    heads: list[FittedHead]
    """One head for each label."""


class EarlyFusionLearner(BlockLearner[FittedEarlyFusion]):
    """Fits one head for each label to the concatenation of `settings.features`."""

    Settings = BlockSettings

    @override
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[FittedEarlyFusion]:
        features = self.create_features().fit(inputs, targets.patients)
        heads, scores = self._fit_heads(features, inputs, targets)
        return FitResult(FittedEarlyFusion(features, heads), scores, features.describe())

    @override
    def predict(
        self, fitted: FittedEarlyFusion, inputs: Inputs, labels: tuple[Label, ...]
    ) -> Prediction:
        blocks = fitted.features.transform(inputs)
        return Prediction(predict_labels(self._create_head(), fitted.heads, blocks, labels))

    @override
    def compute_contributions(
        self,
        fitted: FittedEarlyFusion,
        cohort: Cohort,
        labels: tuple[Label, ...],
        label_index: int,
        output_index: int,
    ) -> Contributions:
        head, outcome = fitted.heads[label_index], get_outcome(labels[label_index])
        return fitted.features.compute_contributions(
            cohort,
            self.run_context,
            lambda blocks: self._create_head().compute_effects(head, blocks, outcome, output_index),
        )

    @override
    def to_state(self, fitted: FittedEarlyFusion) -> State:
        return {"sources": fitted.features.to_stored(), "heads": fitted.heads}

    @override
    def restore(self, state: State, labels: tuple[Label, ...]) -> FittedEarlyFusion:
        return FittedEarlyFusion(self.create_features().restore(state["sources"]), state["heads"])
