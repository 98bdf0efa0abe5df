"""`moma-paper`: agents summarise the chart, and a fine-tuned language model reads the summary.

The predictor is a causal language model with LoRA adapters, and one head for each label. The heads
are initialised as ridge regressions on the frozen states, so LoRA only refines them.
`extra_blocks` are additional columns for the heads, whose coefficients are not fine-tuned.
"""

from array import array
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, override

import numpy as np

from chartfuse.agents.charts import join_nonempty
from chartfuse.agents.client import LanguageModelClient
from chartfuse.agents.prompts import get_question, load_phrases
from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.prompt import Prompt
from chartfuse.features.extractors.structured import StructuredState
from chartfuse.features.matrices import Matrix, stack_last_states
from chartfuse.features.ragged_array import to_object_array
from chartfuse.features.union import FeatureUnion, create_block_union
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.heads.base import FittedHead, fit_labels, predict_labels
from chartfuse.methods.heads.linear import LinearHead
from chartfuse.methods.learner import (
    FitResult,
    Inputs,
    Learner,
    Prediction,
    PreparedInputs,
    Scores,
    State,
)
from chartfuse.methods.learners.agent_stage import (
    AgentDescriptions,
    CohortSummaries,
    describe_agents,
    locate_agents,
    summarize_cohort,
)
from chartfuse.methods.learners.lora_settings import LoraSettings
from chartfuse.outcomes.folds import INNER_FOLDS, assign_folds
from chartfuse.outcomes.registry import get_objectives, get_outcome
from chartfuse.runtime.errors import InputError

if TYPE_CHECKING:  # These import PyTorch, which a check of a study does not need.
    from chartfuse.methods.learners.lora_tuner import LoraTuner, Weights
    from chartfuse.methods.networks.output import OutputLayer

_STATE_NORM = 2.0
"""The approximate Euclidean norm of a standardised hidden state."""
_MIN_CALIBRATION_EVENTS = 50
_HEAD = LinearHead(balanced=False)


class PaperSettings(LoraSettings):
    """The settings of `PaperLearner`."""

    with_notes: bool = False
    """If true, the predictor also reads the notes, as the aggregator received them."""
    with_structured: bool = False
    """If true, the predictor's heads also receive the features of the method `structured`."""


@dataclass(frozen=True)
class FittedPredictor:
    """The fitted state of the predictor. Its field names are keys of a saved model."""

    centre: np.ndarray
    scale: np.ndarray
    layers: int
    """The number of layers above the frozen states."""
    heads: Sequence[FittedHead] = ()
    """One regression for each label."""
    tuned: Weights | None = None
    """The weights of the adapters and heads, or None if fine-tuning did not improve on `heads`."""

    def standardize_states(self, frozen: Sequence[np.ndarray]) -> np.ndarray:
        """Return the last token's state of each of `frozen`, centred and scaled."""
        states = stack_last_states(frozen).reshape(len(frozen), len(self.centre))
        return ((states - self.centre) * self.scale).astype(np.float32)

    def predict(
        self,
        tuner: LoraTuner,
        prompts: Sequence[Prompt],
        frozen: Sequence[np.ndarray],
        extra_blocks: Sequence[Matrix],
        labels: Sequence[Label],
    ) -> Scores:
        """Score `labels` for `prompts` with `tuner`, given `frozen` states and `extra_blocks`."""
        if self.tuned is None or not len(prompts):
            blocks = [self.standardize_states(frozen), *extra_blocks]
            return predict_labels(_HEAD, self.heads, blocks, labels)
        return tuner.predict(
            self.build_output_layer(labels, extra_blocks), self.tuned, prompts, frozen
        )

    def build_output_layer(
        self, labels: Sequence[Label], extra_blocks: Sequence[Matrix]
    ) -> OutputLayer:
        """Return the layer that equals the `heads` of `labels`, on the rows of `extra_blocks`."""
        from chartfuse.methods.networks.output import OutputLayer

        return OutputLayer.from_linear_heads(
            get_objectives(labels), self.heads, self.centre, self.scale, extra_blocks
        )


@dataclass(frozen=True)
class FittedPaper:
    """The fitted state of `PaperLearner`."""

    predictor: FittedPredictor
    features: FeatureUnion
    """The structured features with `settings.with_structured`, and otherwise an empty union."""
    agents: AgentDescriptions
    """The model, engine and precision of each agent during training."""


@dataclass(frozen=True)
class PaperLearner(Learner[FittedPaper]):
    """Summarises each chart in `prepare`, and fits the predictor to the summaries."""

    Settings = PaperSettings

    agents: AgentDescriptions = field(default_factory=dict)
    """The description of each agent, from `configure`. A worker cannot compute it."""

    @override
    def configure(self, cohort: Cohort) -> Self:
        return replace(self, agents=describe_agents(self, cohort))

    @override
    def locate_models(
        self, cohort: Cohort, fitted: FittedPaper | None = None
    ) -> dict[str, ModelFiles]:
        models = locate_agents(self, cohort, fitted.agents if fitted else None)
        return models | {"predictor": self.run_context.model_pool.get_files("predictor")}

    @override
    def prepare(self, cohort: Cohort, fitted: FittedPaper | None = None) -> PreparedInputs:
        summaries = summarize_cohort(self, cohort, verified=False)
        return PreparedInputs(self.encode_cohort(cohort, summaries, fitted), summaries.generations)

    def encode_cohort(
        self, cohort: Cohort, summaries: CohortSummaries, fitted: FittedPaper | None
    ) -> Inputs:
        """Return the inputs for `cohort` and its `summaries`. When scoring, `fitted` is given."""
        texts = summaries.texts
        if self.settings.with_notes:
            texts = [*map(join_nonempty, zip(summaries.notes, texts, strict=True))]
        features = fitted.features if fitted else self._create_features()
        return self.encode_summaries(texts, fitted) | features.prepare(cohort, self.run_context)

    def encode_summaries(self, texts: Sequence[str], fitted: FittedPaper | None = None) -> Inputs:
        """Tokenize `texts` and run the predictor's frozen layers, which `fitted` may determine."""
        # With a common suffix, the last hidden state reflects the content, not the last word.
        suffix = f"{get_question(self.task)}\n{load_phrases(self.task.language)['answer']}"
        chat_format = LanguageModelClient(
            self.run_context, self.run_context.model_pool.get_files("predictor")
        ).chat_format
        prefix_ids = chat_format.bos_ids
        # An array stores a token in a fifth of the memory of a list.
        prompts = [
            Prompt(array("q", prefix_ids + chat_format.encode([join_nonempty([text, suffix])])[0]))
            for text in texts
        ]
        frozen = self._get_tuner(fitted).compute_frozen_states("predictor", prompts)
        return {"prompts": to_object_array(prompts), "frozen": to_object_array(frozen)}

    @override
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[FittedPaper]:
        features = self._create_features().fit(inputs, targets.patients)
        predictor, scores = _fit_predictor(
            self._tuner, inputs["prompts"], inputs["frozen"], features.transform(inputs), targets
        )
        description = {
            "precision": self._tuner.precision,
            "layers with adapters": 0 if predictor.tuned is None else predictor.layers,
        }
        details = {"agents": self.agents, "predictor": description}
        return FitResult(FittedPaper(predictor, features, self.agents), scores, details)

    @override
    def predict(self, fitted: FittedPaper, inputs: Inputs, labels: tuple[Label, ...]) -> Prediction:
        tuner, blocks = self._get_tuner(fitted), fitted.features.transform(inputs)
        return Prediction(
            fitted.predictor.predict(tuner, inputs["prompts"], inputs["frozen"], blocks, labels)
        )

    @override
    def get_structured_state(self, fitted: FittedPaper) -> StructuredState | None:
        return fitted.features.get_structured_state()

    @override
    def to_state(self, fitted: FittedPaper) -> State:
        return {
            "predictor": asdict(fitted.predictor),
            "structured": fitted.features.to_stored().get("structured"),
            "agents": fitted.agents,
        }

    @override
    def restore(self, state: State, labels: tuple[Label, ...]) -> FittedPaper:
        features = self._create_features().restore({"structured": state["structured"]})
        return FittedPaper(FittedPredictor(**state["predictor"]), features, state["agents"])

    @cached_property
    def _tuner(self) -> LoraTuner:
        from chartfuse.methods.learners.lora_tuner import LoraTuner

        """Cached by `prepare` in the driver, so that a worker's fit uses the same layer count."""
        files = self.run_context.model_pool.get_files("predictor")
        return LoraTuner.create(files, self.settings, self.run_context, self.seed)

    def _get_tuner(self, fitted: FittedPaper | None) -> LoraTuner:
        return replace(self._tuner, layer_count=fitted.predictor.layers) if fitted else self._tuner

    def _create_features(self) -> FeatureUnion:
        names = ["structured"] if self.settings.with_structured else []
        return create_block_union(names, self.task.language)


def _fit_predictor(
    tuner: LoraTuner,
    prompts: Sequence[Prompt],
    frozen: Sequence[np.ndarray],
    extra_blocks: Sequence[Matrix],
    targets: Targets,
) -> tuple[FittedPredictor, Scores]:
    """Fit heads to `frozen` and `extra_blocks`, then fine-tune on `prompts` with `tuner`.

    Return the fitted state, and the scores of the inner held-out rows of `targets`.
    """
    states = stack_last_states(frozen)
    scale = _STATE_NORM / np.sqrt(states.shape[1]) / (states.std(axis=0) + 1e-6)
    fitted = FittedPredictor(states.mean(axis=0), scale, tuner.layer_count)
    blocks = [fitted.standardize_states(frozen), *extra_blocks]
    heads, scores = fit_labels(_HEAD, blocks, targets, tuner.seed)
    untuned = replace(fitted, heads=heads), scores
    if not tuner.layer_count:
        return untuned
    is_held_out = assign_folds(targets, INNER_FOLDS, tuner.seed) == 0
    rows = np.flatnonzero(~is_held_out)
    try:
        heads, _ = fit_labels(_HEAD, [x[rows] for x in blocks], targets.take(rows), tuner.seed)
    except InputError:
        return untuned  # There are too few patients to hold some out for early stopping.
    fitted = replace(fitted, heads=heads)
    output_layer = fitted.build_output_layer(targets.labels, extra_blocks)
    weights, tuned_scores = tuner.fit(
        output_layer, prompts, frozen, targets.y, is_held_out, targets.get_training_weights()
    )
    if weights is None:
        return untuned
    for index, label in enumerate(targets.labels):
        if get_outcome(label).count_events(targets.y[is_held_out, index]) < _MIN_CALIBRATION_EVENTS:
            # One small fold calibrates poorly, so the untuned heads score the other folds.
            tuned_scores[index][~is_held_out] = scores[index][~is_held_out]
    return replace(fitted, tuned=weights), tuned_scores
