"""Late fusion: one model for each modality, whose scores are averaged or stacked."""

from dataclasses import dataclass
from itertools import compress
from typing import Literal, override

from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.heads.base import FittedHead, predict_labels
from chartfuse.methods.heads.stacking import MaskedAverageHead, MaskedLinearHead, StackingEnsemble
from chartfuse.methods.learner import FitResult, Inputs, Prediction, State
from chartfuse.methods.learners.early_fusion import BlockLearner, BlockSettings
from chartfuse.methods.learners.feature_learner import FittedFeatures

_ENSEMBLES = {
    "average": StackingEnsemble(MaskedAverageHead()),
    "stacking": StackingEnsemble(MaskedLinearHead()),
}


class LateFusionSettings(BlockSettings):
    """The settings of `LateFusionLearner`."""

    fusion: Literal["average", "stacking"]
    """The risks of the modalities are averaged (`average`) or combined by a regression
    (`stacking`)."""


@dataclass(frozen=True)
class FittedLateFusion(FittedFeatures):
    """The fitted state of `LateFusionLearner`."""

    members: dict[str, list[FittedHead]]
    """For each block that a training row has, one head for each label."""
    final_heads: list[FittedHead]
    """For each label, the head that combines the members."""


class LateFusionLearner(BlockLearner[FittedLateFusion]):
    """Fits heads to each block separately. A missing modality is masked in the combination."""

    Settings = LateFusionSettings

    @override
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[FittedLateFusion]:
        features = self.create_features().fit(inputs, targets.patients)
        has_rows = features.get_presence_mask(inputs).any(axis=1)
        names = list(compress(features.names, has_rows)) or features.names
        fits = {name: self._fit_heads(features.select([name]), inputs, targets) for name in names}
        # The ensemble needs out-of-fold scores, since those of the training rows are optimistic.
        final_heads, scores = _ENSEMBLES[self.settings.fusion].fit(
            [member_scores for _, member_scores in fits.values()],
            targets,
            self.seed,
            features.select(names).get_presence_mask(inputs).T,
        )
        members = {name: heads for name, (heads, _) in fits.items()}
        fitted = FittedLateFusion(features, members, final_heads)
        return FitResult(fitted, scores, features.describe())

    @override
    def predict(
        self, fitted: FittedLateFusion, inputs: Inputs, labels: tuple[Label, ...]
    ) -> Prediction:
        features, head = fitted.features.select(list(fitted.members)), self._create_head()
        member_scores = [
            predict_labels(head, heads, features.select([name]).transform(inputs), labels)
            for name, heads in fitted.members.items()
        ]
        ensemble, is_present = _ENSEMBLES[self.settings.fusion], features.get_presence_mask(inputs)
        return Prediction(ensemble.predict(fitted.final_heads, member_scores, labels, is_present.T))

    @override
    def to_state(self, fitted: FittedLateFusion) -> State:
        sources = fitted.features.to_stored()
        return {"sources": sources, "members": fitted.members, "stackers": fitted.final_heads}

    @override
    def restore(self, state: State, labels: tuple[Label, ...]) -> FittedLateFusion:
        features = self.create_features().restore(state["sources"])
        # Earlier releases stored an empty list for an average, which has no parameters.
        final_heads = state["stackers"] or [{} for _ in labels]
        return FittedLateFusion(features, state["members"], final_heads)
