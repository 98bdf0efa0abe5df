"""`auto`: an ensemble on every modality of the cohort, for a fixed computational budget."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, override

from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.features.union import FeatureUnion, create_block_union
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.heads.auto import AutoHead
from chartfuse.methods.heads.base import FittedHead, fit_labels, predict_labels
from chartfuse.methods.heads.stacking import BlendHead, StackingEnsemble
from chartfuse.methods.learner import (
    Contributions,
    FitResult,
    Inputs,
    Learner,
    MethodSettings,
    Prediction,
    PreparedInputs,
    State,
    merge_generations,
)
from chartfuse.methods.learners.feature_learner import FeatureLearner, FittedFeatures
from chartfuse.methods.registry import STRUCTURED_MODALITIES, create_member
from chartfuse.outcomes.folds import prefer_temporal_folds
from chartfuse.outcomes.registry import get_outcome

_MAX_ENCODER_CHARACTERS = 400_000
"""With more text than this, n-grams learn most of what the slow encoder would add."""
_TUNED_MEMBER_PRIOR = 0.15
"""The prior weight of each fine-tuned member."""


class AutoSettings(MethodSettings):
    """The settings of `AutoLearner`."""

    effort: Literal["low", "default", "high", "highest"] = "default"
    """`low` needs no pretrained model for text. `default` adds word vectors, and the encoder if
    the notes are short. `high` always adds the encoder, and entities. `highest` also adds
    `text-finetuned` and `moma`."""


@dataclass(frozen=True)
class FittedAuto(FittedFeatures):
    """The fitted state of `AutoLearner`."""

    heads: list[FittedHead]
    """For each label, the parameters of its `AutoHead`."""
    tuned_members: dict[str, Any]
    """The fitted state of each fine-tuned method."""
    blends: list[FittedHead]
    """For each label, the weights of its head and of `tuned_members`, if there are any."""


@dataclass(frozen=True)
class AutoLearner(FeatureLearner[FittedAuto]):
    """Stacks linear and boosted heads, and at the highest effort two fine-tuned methods."""

    Settings = AutoSettings

    block_names: tuple[str, ...] = ()
    """The feature blocks that `configure` chose."""
    tuned_members: Mapping[str, Learner[Any]] = field(default_factory=dict)
    """The learners of the fine-tuned methods that `configure` chose."""

    @override
    def configure(self, cohort: Cohort) -> Self:
        effort, has_notes = self.settings.effort, "notes" in cohort.modalities
        is_thorough = has_notes and effort in ("high", "highest")
        is_short = cohort.notes["text"].str.len_chars().cast(int).sum() <= _MAX_ENCODER_CHARACTERS
        tagger = is_thorough and self.run_context.models.get_model_name(
            "tagger", self.task.language
        )
        blocks = {
            "structured": set(STRUCTURED_MODALITIES) & set(cohort.modalities),
            "ngrams": has_notes,
            "words": has_notes and effort != "low",
            "document": is_thorough or (has_notes and is_short and effort == "default"),
            "entities-average": is_thorough and (tagger or "entities" in cohort.modalities),
            "image": "images" in cohort.modalities,
        }
        methods = {"text-finetuned": has_notes, "moma": True} if effort == "highest" else {}
        members = self._create_members(filter(methods.get, methods))
        return replace(
            self,
            block_names=tuple(filter(blocks.get, blocks)),
            tuned_members={name: member.configure(cohort) for name, member in members.items()},
        )

    @override
    def create_features(self) -> FeatureUnion:
        return create_block_union(self.block_names, self.task.language, balanced=True)

    @override
    def locate_models(
        self, cohort: Cohort, fitted: FittedAuto | None = None
    ) -> dict[str, ModelFiles]:
        models = super().locate_models(cohort, fitted)
        for _, member, member_state in self._list_members(fitted):
            models |= member.locate_models(cohort, member_state)
        return models

    @override
    def prepare(self, cohort: Cohort, fitted: FittedAuto | None = None) -> PreparedInputs:
        inputs, batches = super().prepare(cohort, fitted).inputs, []
        for name, member, member_state in self._list_members(fitted):
            prepared = member.prepare_cohort(cohort, member_state)
            inputs[name] = prepared.inputs
            batches.append(prepared.generations)
        return PreparedInputs(inputs, merge_generations(self.run_context, batches))

    @override
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[FittedAuto]:
        targets = prefer_temporal_folds(targets)
        features = self.create_features().fit(inputs, targets.patients)
        head = AutoHead(features.names, self.seed, features.count_ramps())
        heads, scores = fit_labels(head, features.transform(inputs), targets, self.seed)
        results = {
            name: member.fit(inputs[name], targets) for name, member in self.tuned_members.items()
        }
        blends: list[FittedHead] = []
        if results:
            # A tuned member holds out only one fold, so a second blend is fitted on that fold.
            prior = [1 - _TUNED_MEMBER_PRIOR * len(results), *[_TUNED_MEMBER_PRIOR] * len(results)]
            blends, scores = StackingEnsemble(BlendHead(prior, cross_fit=False)).fit(
                [scores, *(result.scores for result in results.values())], targets, self.seed
            )
        weights = [
            dict(zip(state["members"], state["blend"]["weights"].round(3).tolist(), strict=True))
            for state in heads
        ]
        details = features.describe() | {"features": features.names, "weights": weights}
        members = {name: result.fitted for name, result in results.items()}
        return FitResult(
            FittedAuto(features, heads, members, blends),
            scores,
            details | {name: result.details for name, result in results.items()},
        )

    @override
    def predict(self, fitted: FittedAuto, inputs: Inputs, labels: tuple[Label, ...]) -> Prediction:
        head = AutoHead(fitted.features.names, self.seed)
        scores = predict_labels(head, fitted.heads, fitted.features.transform(inputs), labels)
        member_scores = [
            member.predict(member_state, inputs[name], labels).values
            for name, member, member_state in self._list_members(fitted)
        ]
        if member_scores:
            ensemble = StackingEnsemble(BlendHead())
            scores = ensemble.predict(fitted.blends, [scores, *member_scores], labels)
        return Prediction(scores)

    @override
    def compute_contributions(
        self,
        fitted: FittedAuto,
        cohort: Cohort,
        labels: tuple[Label, ...],
        label_index: int,
        output_index: int,
    ) -> Contributions:
        """Return the contributions of the head's linear members only."""
        head, outcome = AutoHead(fitted.features.names, self.seed), get_outcome(labels[label_index])
        parameters = fitted.heads[label_index]
        return fitted.features.compute_contributions(
            cohort,
            self.run_context,
            lambda blocks: head.compute_effects(parameters, blocks, outcome, output_index),
        )

    @override
    def to_state(self, fitted: FittedAuto) -> State:
        members = self._list_members(fitted)
        return {
            "sources": fitted.features.to_stored(),
            "committees": fitted.heads,
            "costly": {name: member.to_state(state) for name, member, state in members},
            "blends": fitted.blends,
        }

    @override
    def restore(self, state: State, labels: tuple[Label, ...]) -> FittedAuto:
        features = replace(self, block_names=tuple(state["sources"])).create_features()
        members = {
            name: member.restore(state["costly"][name], labels)
            for name, member in self._create_members(state["costly"]).items()
        }
        return FittedAuto(
            features.restore(state["sources"]), state["committees"], members, state["blends"]
        )

    def _create_members(self, names: Iterable[str]) -> dict[str, Learner[Any]]:
        return {name: create_member(name, self) for name in names}

    def _list_members(self, fitted: FittedAuto | None) -> list[tuple[str, Learner[Any], Any]]:
        """Return the name, learner and fitted state (None in training) of each tuned member."""
        states = fitted.tuned_members if fitted else {}
        members = self.tuned_members or self._create_members(states)
        return [(name, member, states.get(name)) for name, member in members.items()]
