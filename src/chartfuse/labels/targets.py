"""Labels and their encoded targets, with the patients, times and weights that splitting needs."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from chartfuse.cohort.flow import FlowStep

UNKNOWN = -1
"""The target of an encounter whose label is not known."""
DEFAULT_OUTCOME_KIND = "classification"


@dataclass(frozen=True)
class Label:
    """The definition of one predicted variable. `outcomes.registry.get_outcome` interprets it."""

    name: str
    classes: tuple[str, ...]
    """The classes in order, as the user spells them. Of two classes, the positive one is last.
    A time to an event has its causes here, and a number has none."""
    descriptions: tuple[str, ...] = ()
    """The meaning of each class, for prompts; empty if the study gives none."""
    kind: str = DEFAULT_OUTCOME_KIND
    """The name under which the label's `Outcome` is registered."""
    horizons: tuple[str, ...] = ()
    """The horizons of a time to an event, from the shortest, as the study spells them."""
    parameters: dict[str, Any] = field(default_factory=dict, hash=False)
    """The JSON values that `Outcome.fit_label` learned from training targets."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the label whose `asdict` was saved as `fields`. Older models omit some fields."""
        tuples = {
            key: tuple(fields.get(key, ())) for key in ("classes", "descriptions", "horizons")
        }
        arguments: dict[str, Any] = fields | tuples
        return cls(**arguments)


class LabelColumn(NamedTuple):
    """The targets of one label, as read from a cohort."""

    label: Label
    y: np.ndarray
    unknown_counts: dict[str, int]
    """The number of unknown targets, by reason."""
    known_at: np.ndarray | None = None
    """For a label made from dates: the end of each encounter's horizon."""
    follow_up: pl.DataFrame | None = None
    """For a label made from dates: its columns of `FollowUp`, except the covariates."""
    censoring_scores: np.ndarray | None = None
    """For a time to an event: its column of `Targets.censoring_scores`."""


@dataclass(frozen=True)
class FollowUp:
    """The observations from which a censoring distribution is estimated."""

    days: np.ndarray
    """Encounters by labels: from the prediction time to the first of the event, a competing event,
    censoring and the horizon. NaN where the label is unknown for a reason other than censoring."""
    censored: np.ndarray
    """Encounters by labels: whether follow-up ended first, which makes the label unknown."""
    reached_horizon: np.ndarray
    """Encounters by labels: whether the horizon came first."""
    covariates: pl.DataFrame
    """The columns on which censoring may depend."""

    def take(self, rows: np.ndarray) -> FollowUp:
        """Return the follow-up of the encounters at the indices `rows`."""
        return FollowUp(
            self.days[rows], self.censored[rows], self.reached_horizon[rows], self.covariates[rows]
        )


@dataclass(frozen=True)
class Targets:
    """The targets of all labels, with one row per encounter in the cohort's order."""

    labels: tuple[Label, ...]
    y: np.ndarray
    """Encounters by labels: `UNKNOWN`, or an int64 code that only the label's outcome decodes,
    such as a class index, the bits of a number, or a duration packed with its cause."""
    patients: np.ndarray
    """Each encounter's patient identifier, as text."""
    times: np.ndarray | None = None
    """Prediction times, if the study has them."""
    label_known_at: np.ndarray | None = None
    """The time by which all labels made from dates were known, if the study has such labels."""
    flow: tuple[FlowStep, ...] = ()
    """The reasons for unknown targets, with counts."""
    weights: np.ndarray | None = None
    """Encounters by labels: inverse probability of censoring weights. None means all ones."""
    follow_up: FollowUp | None = None
    """None unless some encounter is censored."""
    censoring_scores: np.ndarray | None = None
    """Encounters by labels: a score that rises with the hazard of censoring of a time to an event.
    It is estimated from all rows, so only evaluation may read it."""
    has_temporal_folds: bool = False
    """Whether `assign_folds` splits these rows by `times` instead of stratifying them."""

    def __len__(self) -> int:
        return len(self.y)

    @property
    def is_known(self) -> np.ndarray:
        """Encounters by labels: whether the target is known."""
        return self.y != UNKNOWN

    def take(self, rows: np.ndarray) -> Self:
        """Return the targets of `rows`, an array of indices or a boolean mask."""
        fields: dict[str, Any] = {
            name: values[rows]
            for name in ("y", "patients", "times", "label_known_at", "weights", "censoring_scores")
            if (values := getattr(self, name)) is not None
        }
        if self.follow_up is not None:
            fields["follow_up"] = self.follow_up.take(np.arange(len(self))[rows])
        return replace(self, **fields)

    def get_training_weights(self) -> np.ndarray:
        """Return `weights` with a mean of 1 over each label's known rows, and 0 in the others.

        The scaling keeps the strength of a learner's penalties independent of the censoring rate.
        """
        weights = self.is_known * (1.0 if self.weights is None else self.weights)
        return weights * self.is_known.sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-30)
