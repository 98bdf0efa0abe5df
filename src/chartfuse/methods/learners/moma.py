"""`moma`: MoMA's agents, with a predictor that reads their summary and also what they read.

One head reads the chart: the language model's states of its text, its n-grams, its structured
features and its images. A second head reads the states of the summary. It joins the first only if
it improves inner held-out rows, so a risk does not depend on generated text that adds nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, override

import numpy as np
from pydantic import Field

from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.features.extractors.hidden_states import HiddenStateBlock, list_candidate_layers
from chartfuse.features.extractors.structured import StructuredState
from chartfuse.features.union import FeatureUnion, create_block_union
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.heads.auto import AutoHead
from chartfuse.methods.heads.base import FittedHead, fit_labels, predict_labels
from chartfuse.methods.heads.linear import LinearHead
from chartfuse.methods.heads.stacking import BlendHead, StackingEnsemble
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
    describe_agents,
    locate_agents,
    summarize_cohort,
)
from chartfuse.methods.learners.moma_paper import FittedPaper, PaperLearner, PaperSettings
from chartfuse.methods.registry import STRUCTURED_MODALITIES
from chartfuse.outcomes.folds import prefer_temporal_folds
from chartfuse.outcomes.registry import get_outcome

_CHART_TEXT, _SUMMARY = "document", "summary"
"""The names of the two blocks of hidden states."""
_STATE_NORM = 0.8
_TUNED_PRIOR = 0.15
_MIN_Z_SCORE = 1.64
"""The summary gets no weight unless its gain passes a one-sided test at the 5% level."""
_LINEAR_HEAD = LinearHead(balanced=False)


class MomaSettings(PaperSettings):
    """The settings of `MomaLearner`."""

    summaries: bool = True
    """If false, no agent runs, and the predictor reads only the chart."""
    depth: float = Field(default=1 / 3, gt=0, le=1)
    """The predictor runs this fraction of its layers, and one of them is chosen in each fold."""
    rank: int = Field(default=0, ge=0)
    """Above 0, the blend also has the predictor of `moma-paper`, with adapters of this rank."""
    with_notes: bool = True
    """If true, the predictor with adapters reads the notes as well as the summary."""

    @override
    def list_ignored_keys(self) -> set[str]:
        if self.rank and self.summaries:
            return set()
        return PaperSettings.model_fields.keys() - {"modalities", "rank"}


@dataclass(frozen=True)
class FittedMoma:
    """The fitted state of `MomaLearner`."""

    features: FeatureUnion
    """The blocks of the chart and of the summary, with their chosen layers."""
    chart_heads: Sequence[FittedHead]
    summary_heads: Sequence[FittedHead]
    tuned: FittedPaper | None
    blends: Sequence[FittedHead]
    """For each label, the weights of the chart's head, the summary's head and `tuned`."""
    agents: AgentDescriptions


@dataclass(frozen=True)
class MomaLearner(Learner[FittedMoma]):
    """Summarises and encodes each chart in `prepare`, and fits the heads and their blend."""

    Settings = MomaSettings
    reads_shared_events = True

    chart_blocks: tuple[str, ...] = ()
    """The names of the blocks that `configure` chose for the chart."""
    layers: tuple[int, ...] = ()
    """The candidate layers of the predictor, from `configure`."""
    agents: AgentDescriptions = field(default_factory=dict)
    """The description of each agent, from `configure`. A worker cannot compute it."""
    skips_agents: bool = False
    """Whether no summary is written at scoring, because the blend gives it no weight."""

    @property
    def _runs_agents(self) -> bool:
        return self.settings.summaries and not self.skips_agents

    @override
    def configure(self, cohort: Cohort) -> Self:
        agents = describe_agents(self, cohort) if self.settings.summaries else {}
        has_notes, reports = "notes" in cohort.modalities, cohort.images["report"]
        blocks = {
            "structured": set(STRUCTURED_MODALITIES) & set(cohort.modalities),
            "ngrams": has_notes,
            # A server describes an image, but does not give its embeddings.
            "image": reports.has_nulls() and not self.run_context.models.endpoint,
        }
        has_text = has_notes or reports.count() or cohort.extras
        blocks[_CHART_TEXT] = has_text or not any(blocks.values())
        files = self.run_context.model_pool.get_files("predictor")
        layers = list_candidate_layers(files, self.settings.depth)
        names = tuple(filter(blocks.get, blocks))
        return replace(self, chart_blocks=names, layers=layers, agents=agents)

    @override
    def remove_agents(self) -> Self | None:
        if not self.settings.summaries:
            return None
        return replace(self, settings=self.settings.model_copy(update={"summaries": False}))

    @override
    def omit_unused_texts(self, fitted: FittedMoma) -> Self:
        return replace(self, skips_agents=not any(x["weights"][1:].any() for x in fitted.blends))

    @override
    def locate_models(
        self, cohort: Cohort, fitted: FittedMoma | None = None
    ) -> dict[str, ModelFiles]:
        models = {}
        if self._runs_agents:
            models = locate_agents(self, cohort, fitted.agents if fitted else None)
        features = fitted.features if fitted else self._create_features()
        features = features if self._runs_agents else _select_chart(features)
        return models | features.locate_models(cohort, self.run_context)

    @override
    def prepare(self, cohort: Cohort, fitted: FittedMoma | None = None) -> PreparedInputs:
        features = fitted.features if fitted else self._create_features()
        if not self._runs_agents:
            return PreparedInputs(_select_chart(features).prepare(cohort, self.run_context))
        summaries = summarize_cohort(self, cohort, verified=True)
        inputs = _select_chart(features).prepare(cohort, self.run_context)
        inputs[_SUMMARY] = features.extractors[_SUMMARY].encode_texts(
            summaries.texts, self.run_context
        )
        if self.settings.rank:
            tuned = fitted.tuned if fitted else None
            inputs["tuned"] = self._tuned_learner.encode_cohort(
                cohort.expand_events(), summaries, tuned
            )
        return PreparedInputs(inputs, summaries.generations)

    @override
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[FittedMoma]:
        targets, features = prefer_temporal_folds(targets), self._create_features()
        layers = {
            name: self._select_layer(features.select([name]), inputs, targets)
            for name in features.names
            if name in (_CHART_TEXT, _SUMMARY)
        }
        features = _set_layers(features, layers).fit(inputs, targets.patients)
        chart = _select_chart(features)
        chart_heads, scores = fit_labels(
            AutoHead(chart.names, self.seed, chart.count_ramps()),
            chart.transform(inputs),
            targets,
            self.seed,
        )
        fitted = FittedMoma(features, chart_heads, [], None, [], self.agents)
        description: dict[str, Any] = {"features": chart.names, "layers": layers}
        if self.settings.summaries:
            fitted, scores = self._blend_summaries(fitted, scores, inputs, targets)
            description["weights of the summary"] = {
                label.name: round(float(blend["weights"][1:].sum() / blend["weights"].sum()), 3)
                for label, blend in zip(targets.labels, fitted.blends, strict=True)
                if blend["weights"].any()
            }
        details = features.describe() | {"agents": self.agents, "predictor": description}
        return FitResult(fitted, scores, details)

    @override
    def predict(self, fitted: FittedMoma, inputs: Inputs, labels: tuple[Label, ...]) -> Prediction:
        chart = _select_chart(fitted.features)
        head = AutoHead(chart.names, self.seed)
        scores = predict_labels(head, fitted.chart_heads, chart.transform(inputs), labels)
        if not self.settings.summaries:
            return Prediction(scores)
        members = [scores] * len(fitted.blends[0]["weights"])
        if self._runs_agents:
            summary = fitted.features.select([_SUMMARY]).transform(inputs)
            members[1] = predict_labels(_LINEAR_HEAD, fitted.summary_heads, summary, labels)
        if self._runs_agents and fitted.tuned:
            members[2] = self._tuned_learner.predict(fitted.tuned, inputs["tuned"], labels).values
        return Prediction(StackingEnsemble(BlendHead()).predict(fitted.blends, members, labels))

    @override
    def get_structured_state(self, fitted: FittedMoma) -> StructuredState | None:
        return fitted.features.get_structured_state()

    @override
    def to_state(self, fitted: FittedMoma) -> State:
        blocks = fitted.features.extractors
        states = {name: blocks[name] for name in (_CHART_TEXT, _SUMMARY) if name in blocks}
        return {
            "chart_blocks": _select_chart(fitted.features).names,
            "candidate_layers": next((block.layers for block in states.values()), ()),
            "layers": {name: block.layer for name, block in states.items()},
            "features": fitted.features.to_stored(),
            "chart_heads": fitted.chart_heads,
            "summary_heads": fitted.summary_heads,
            "tuned": fitted.tuned and self._tuned_learner.to_state(fitted.tuned),
            "blends": fitted.blends,
            "agents": fitted.agents,
        }

    @override
    def restore(self, state: State, labels: tuple[Label, ...]) -> FittedMoma:
        names, layers = tuple(state["chart_blocks"]), tuple(state["candidate_layers"])
        features = replace(self, chart_blocks=names, layers=layers)._create_features()
        return FittedMoma(
            _set_layers(features, state["layers"]).restore(state["features"]),
            state["chart_heads"],
            state["summary_heads"],
            state["tuned"] and self._tuned_learner.restore(state["tuned"], labels),
            state["blends"],
            state["agents"],
        )

    @cached_property
    def _tuned_learner(self) -> PaperLearner:
        return PaperLearner(self.settings, self.task, self.run_context, self.seed)

    def _create_features(self) -> FeatureUnion:
        names = [*self.chart_blocks, *[_SUMMARY] * self.settings.summaries]
        states = [name for name in names if name in (_CHART_TEXT, _SUMMARY)]
        others = [name for name in names if name not in states]
        union = create_block_union(others, self.task.language, balanced=True)
        return FeatureUnion(
            {**union.extractors, **dict.fromkeys(states, HiddenStateBlock(self.task, self.layers))},
            {**union.weights, **dict.fromkeys(states, _STATE_NORM)},
        )

    def _select_layer(self, block: FeatureUnion, inputs: Inputs, targets: Targets) -> int:
        """Return the layer at which the one `block` alone best predicts inner held-out rows."""

        def score_layer(layer: int) -> float:
            fitted = _set_layers(block, {block.names[0]: layer}).fit(inputs, targets.patients)
            _, scores = fit_labels(_LINEAR_HEAD, fitted.transform(inputs), targets, self.seed)
            return _sum_selection_scores(scores, targets)

        return max(self.layers, key=score_layer)

    def _blend_summaries(
        self, fitted: FittedMoma, chart_scores: Scores, inputs: Inputs, targets: Targets
    ) -> tuple[FittedMoma, Scores]:
        """Add the heads that read the summary to `fitted`, and blend them with `chart_scores`."""
        summary = fitted.features.select([_SUMMARY]).transform(inputs)
        heads, summary_scores = fit_labels(_LINEAR_HEAD, summary, targets, self.seed)
        members, prior, tuned = [chart_scores, summary_scores], [1.0, 0.0], None
        if self.settings.rank:
            result = self._tuned_learner.fit(inputs["tuned"], targets)
            members.append(result.scores)
            prior, tuned = [1 - _TUNED_PRIOR, 0.0, _TUNED_PRIOR], result.fitted
        # The tuned predictor holds out only one fold, which is too small to cross-fit a blend.
        ensemble = StackingEnsemble(BlendHead(prior, cross_fit=tuned is None))
        blends, scores = ensemble.fit(members, targets, self.seed)
        if tuned is None:
            # A blend also recalibrates, so the reference is a blend of the chart's head alone.
            _, reference = StackingEnsemble(BlendHead([1.0])).fit(members[:1], targets, self.seed)
            for index, blend in enumerate(blends):
                if not _has_lower_loss(scores[index], reference[index], targets, index):
                    blends[index] = {"weights": np.array(prior), "offsets": 0 * blend["offsets"]}
                    scores[index] = chart_scores[index]
        return replace(fitted, summary_heads=heads, tuned=tuned, blends=blends), scores


def _select_chart(features: FeatureUnion) -> FeatureUnion:
    return features.select(name for name in features.names if name != _SUMMARY)


def _set_layers(features: FeatureUnion, layers: dict[str, int]) -> FeatureUnion:
    """Return `features` with the given layer in each block that `layers` names."""
    blocks = {name: replace(features.extractors[name], layer=layers[name]) for name in layers}
    return replace(features, extractors={**features.extractors, **blocks})


def _has_lower_loss(
    scores: np.ndarray, reference: np.ndarray, targets: Targets, label_index: int
) -> bool:
    """Return whether `scores` significantly beat `reference` for one label of `targets`."""
    objective = get_outcome(targets.labels[label_index]).objective
    rows = targets.is_known[:, label_index]
    before, after = (
        objective.compute_loss(objective.apply_link(values[rows]), targets.y[rows, label_index])
        for values in (reference, scores)
    )
    gains = (before - after) * targets.get_training_weights()[rows, label_index]
    patient_gains = np.bincount(np.unique(targets.patients[rows], return_inverse=True)[1], gains)
    return bool(patient_gains.sum() > _MIN_Z_SCORE * np.linalg.norm(patient_gains))


def _sum_selection_scores(scores: Scores, targets: Targets) -> float:
    by_label = zip(
        targets.labels, scores, targets.y.T, targets.get_training_weights().T, strict=True
    )
    return sum(
        get_outcome(label).compute_selection_score(*data) or 0.0 for label, *data in by_label
    )
