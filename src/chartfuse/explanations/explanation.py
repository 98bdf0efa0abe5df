"""The explanation of one encounter's prediction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
from PIL.Image import Image

from chartfuse.agents.evidence.sources import EvidenceSource
from chartfuse.agents.generation import Generation
from chartfuse.labels.targets import Label
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.scales import OutputScale

type NamedValues = list[tuple[str, float]]

_MAX_EFFECT_COUNT, _MIN_EFFECT_SIZE = 10, 0.005


@dataclass(frozen=True)
class FeatureAttributions:
    """The effects of one kind of input on a risk."""

    title: str
    """The kind of input, such as "Text"."""
    effects: NamedValues
    """The name of each part of the chart, and what it adds to the log odds or to a number."""
    by_omission: bool
    """Whether the effects come from leaving out each part, and not from the model's terms."""

    @property
    def largest_effects(self) -> NamedValues:
        """The ten largest effects, starting with the one that raises the risk most."""
        effects = [item for item in self.effects if _MIN_EFFECT_SIZE <= abs(item[1]) < math.inf]
        largest = sorted(effects, key=lambda item: -abs(item[1]))[:_MAX_EFFECT_COUNT]
        return sorted(largest, key=lambda item: -item[1])


@dataclass(frozen=True)
class LabelExplanation:
    """The prediction for one label, with its attributions."""

    label: Label
    """The label that is predicted."""
    probabilities: np.ndarray
    """The calibrated outputs, as in a row of `Model.predict_proba`."""
    predicted: int
    """The index of the predicted class. For another kind of label, it is an internal code."""
    shown: int
    """The index of the explained output: the positive class of two, or else the predicted one."""
    threshold: float | None
    """For a binary label, the risk above which the positive class is predicted."""
    without: NamedValues
    """The name of each modality, and the explained output without it."""
    drivers: list[FeatureAttributions]
    """The attributions for each kind of input. A method with a language model has none."""

    @property
    def output_name(self) -> str:
        """The name of the explained output."""
        return get_outcome(self.label).output_names[self.shown]

    @property
    def outcome(self) -> str:
        """The label and its explained output, as in "died = 1"."""
        return get_outcome(self.label).describe_output(self.shown)

    @property
    def scale(self) -> OutputScale:
        """How the explained output and the effects on it are measured and printed."""
        return get_outcome(self.label).output_scale

    def format_output(self) -> str:
        """Return the explained output with its name, as in "died = 1: 12.5%"."""
        return f"{self.outcome}: {self.scale.format_value(self.probabilities[self.shown])}"


@dataclass(frozen=True, repr=False)
class Explanation:
    """One encounter's risks, and the evidence for them. It contains the patient's chart."""

    id: str
    """The encounter's identifier."""
    question: str | None
    """The question of the model's task."""
    model: dict[str, Any]
    """The description of the model, as `Model.describe` returns it."""
    risks: list[LabelExplanation]
    """The prediction and attributions for each label."""
    generations: Sequence[Generation]
    """The texts that the agents wrote."""
    sources: Sequence[EvidenceSource]
    """The parts of the chart that the generated texts are checked against."""
    images: dict[str, Image]
    """The chart's images, by path."""
    synthetic: bool = False
    """Whether the study declares its data to be synthetic."""
    trained_on: bool | None = False
    """Whether the model was trained on this patient, or None if its hashes were not found."""
    history: dict[str, pl.DataFrame] = field(default_factory=dict)
    """With repeated predictions, each label's outputs by the `hours` since the start, up to now."""
    missing_variables: Sequence[str] = ()
    """The model's variables that have no value in the chart."""
    warnings: Sequence[str] = ()
    """The parts of the chart that are unlike those of training."""
    model_version: str | None = None
    """A hash of the model's files, or None if it was not loaded from any."""
    extracted: Sequence[dict[str, Any]] = ()
    """The `name`, `question`, `value`, `probability` and `quote` of each extracted variable."""

    def __repr__(self) -> str:
        """Omit the chart, which a log or a traceback must not show."""
        risks = (risk.format_output() for risk in self.risks)
        return f"<Explanation of {self.model['name']}: {', '.join(risks)}>"
