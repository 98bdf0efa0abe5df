"""`moma-cascade`: `auto` scores every encounter, and MoMA rescores only the uncertain ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, override

import numpy as np
from pydantic import Field

from chartfuse.agents.generation import ReindexedGenerations
from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.features.extractors.structured import StructuredState
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.heads.base import FittedHead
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
from chartfuse.methods.learners.moma import MomaSettings
from chartfuse.methods.registry import create_member, get_method
from chartfuse.outcomes.registry import get_outcome

_MIN_STRATUM_PATIENTS = 5
_PRIOR_WEIGHTS = (1.0, 0.1)
"""The prior weights of the first and second stage."""


class CascadeSettings(MomaSettings):
    """The settings of `CascadeLearner`."""

    share: float = Field(default=0.25, gt=0, le=1)
    """This fraction of the training encounters counts as uncertain, which sets the threshold."""
    second_stage: Literal["moma", "moma-paper"] = "moma"
    """This method scores the uncertain encounters."""

    @override
    def list_ignored_keys(self) -> set[str]:
        return (
            super().list_ignored_keys() if self.second_stage == "moma" else {"summaries", "depth"}
        )


@dataclass(frozen=True)
class FittedCascade:
    """The fitted state of `CascadeLearner`."""

    first_stage: Any
    threshold: float | None = None
    """The minimum uncertainty for the second stage, or None if too few rows reached it."""
    second_stage: Any = None
    blends: Sequence[FittedHead] = ()
    """For each label, the weights of the two stages."""


@dataclass(frozen=True)
class _CohortRows:
    """A row-indexable view of a cohort, which defers the agents until a row needs them."""

    cohort: Cohort
    rows: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> _CohortRows:
        return _CohortRows(self.cohort, self.rows[rows])


@dataclass(frozen=True)
class CascadeLearner(Learner[FittedCascade]):
    """Runs `auto` as the first stage, and `moma` as the second where the first is uncertain."""

    reads_shared_events = True
    Settings = CascadeSettings
    uses_cache_in_fit = True

    configured_stages: tuple[Learner[Any], ...] = ()
    """The learners of the two stages, once `configure` has run."""

    @override
    def configure(self, cohort: Cohort) -> Self:
        stages = tuple(stage.configure(cohort) for stage in self._get_stages())
        return replace(self, configured_stages=stages)

    @override
    def locate_models(
        self, cohort: Cohort, fitted: FittedCascade | None = None
    ) -> dict[str, ModelFiles]:
        first, second = self._get_stages()
        models = first.locate_models(cohort, fitted and fitted.first_stage)
        return models | second.locate_models(cohort, fitted and fitted.second_stage)

    @override
    def prepare(self, cohort: Cohort, fitted: FittedCascade | None = None) -> PreparedInputs:
        inputs = self._get_stages()[0].prepare_cohort(cohort, fitted and fitted.first_stage).inputs
        charts = _CohortRows(cohort, np.arange(len(cohort)))
        return PreparedInputs({"first stage": inputs, "charts": charts})

    @override
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[FittedCascade]:
        first = self._get_stages()[0].fit(inputs["first stage"], targets)
        uncertainty, share = _compute_uncertainty(first.scores, targets.labels), self.settings.share
        threshold = float(np.quantile(uncertainty, 1 - share)) if share < 1 else 0.0
        rows = np.flatnonzero(uncertainty >= threshold)
        uncertain = targets.take(rows)
        details = {"cheap model": first.details, "doubt cut-off": None}
        if not _has_enough_patients(uncertain):
            return FitResult(FittedCascade(first.fitted), first.scores, details)
        prepared = self._prepare_second_stage(inputs["charts"][rows], None)
        second = self._get_stages()[1].fit(prepared.inputs, uncertain)
        blends, combined = StackingEnsemble(BlendHead(_PRIOR_WEIGHTS)).fit(
            [[array[rows] for array in first.scores], second.scores], uncertain, self.seed
        )
        for array, values in zip(first.scores, combined, strict=True):
            array[rows] = values
        return FitResult(
            FittedCascade(first.fitted, threshold, second.fitted, blends),
            first.scores,
            details | {"doubt cut-off": threshold} | second.details,
            prepared.generations,
        )

    @override
    def predict(
        self, fitted: FittedCascade, inputs: Inputs, labels: tuple[Label, ...]
    ) -> Prediction:
        first, second = self._get_stages()
        scores = first.predict(fitted.first_stage, inputs["first stage"], labels).values
        if fitted.threshold is None or not len(
            rows := np.flatnonzero(_compute_uncertainty(scores, labels) >= fitted.threshold)
        ):
            return Prediction(scores)
        prepared = self._prepare_second_stage(inputs["charts"][rows], fitted.second_stage)
        second_scores = second.predict(fitted.second_stage, prepared.inputs, labels).values
        combined = StackingEnsemble(BlendHead()).predict(
            fitted.blends, [[array[rows] for array in scores], second_scores], labels
        )
        for array, values in zip(scores, combined, strict=True):
            array[rows] = values
        return Prediction(scores, prepared.generations)

    @override
    def get_structured_state(self, fitted: FittedCascade) -> StructuredState | None:
        return self._get_stages()[0].get_structured_state(fitted.first_stage)

    @override
    def to_state(self, fitted: FittedCascade) -> State:
        first, second = self._get_stages()
        return {
            "cheap": first.to_state(fitted.first_stage),
            "cut-off": fitted.threshold,
            "moma": fitted.second_stage and second.to_state(fitted.second_stage),
            "blends": fitted.blends,
        }

    @override
    def restore(self, state: State, labels: tuple[Label, ...]) -> FittedCascade:
        first, second = self._get_stages()
        return FittedCascade(
            first.restore(state["cheap"], labels),
            state["cut-off"],
            state["moma"] and second.restore(state["moma"], labels),
            state["blends"],
        )

    def _get_stages(self) -> tuple[Learner[Any], ...]:
        if self.configured_stages:
            return self.configured_stages
        name = self.settings.second_stage
        keys = get_method(name).import_learner().Settings.model_fields.keys()
        settings = self.settings.model_dump(include=set(keys))
        return create_member("auto", self), create_member(name, self, **settings)

    def _prepare_second_stage(self, charts: _CohortRows, fitted: Any) -> PreparedInputs:
        prepared = self._get_stages()[1].prepare_cohort(charts.cohort.take(charts.rows), fitted)
        return replace(
            prepared, generations=ReindexedGenerations(prepared.generations, charts.rows)
        )


def _compute_uncertainty(scores: Scores, labels: Sequence[Label]) -> np.ndarray:
    """Return each row's uncertainty, averaged over those of `labels` that have `scores`."""
    pairs = zip(map(get_outcome, labels), scores, strict=True)
    return np.nanmean([outcome.compute_uncertainty(array) for outcome, array in pairs], axis=0)


def _has_enough_patients(targets: Targets) -> bool:
    """Return whether each label has two strata of at least `_MIN_STRATUM_PATIENTS` patients."""
    return all(
        (get_outcome(label).count_strata(y, targets.patients) >= _MIN_STRATUM_PATIENTS).sum() >= 2
        for label, y in zip(targets.labels, targets.y.T, strict=True)
    )
