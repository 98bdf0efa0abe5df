"""The JSON that the service returns: the model's inputs, risks, warnings and evidence."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from chartfuse.explanations.explanation import Explanation
from chartfuse.explanations.model_inputs import ModelInputs
from chartfuse.methods.model import Model
from chartfuse.outcomes.registry import get_outcome
from chartfuse.report.explanation_page import link_generations
from chartfuse.report.linking import PassageLinker

_OptionalNumber = Annotated[float | None, Field(exclude_if=lambda value: value is None)]
"""A field that only some kinds of label have."""


class _DocumentedModel(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class InvalidField(_DocumentedModel):
    """A part of the request that cannot be used."""

    location: list[str | int]
    """Its path, such as ["measurements", 0, "value"]. It is empty for the chart as a whole."""
    message: str


class ErrorResponse(_DocumentedModel):
    """The reason why a request failed."""

    detail: str
    problems: list[InvalidField] = []
    """The same reason by field, if it is known."""


class ModelVersion(_DocumentedModel):
    """The identity of the served model."""

    name: str
    version: str
    """A hash of the saved model's files."""


class ModelDescription(ModelVersion):
    """What the served model predicts, and from which inputs."""

    question: str | None
    title: str
    """The question, or else a title that names the labels."""
    labels: dict[str, tuple[str, ...]]
    """The outputs of each label: its classes, each cause by each horizon, or a number's estimate
    and limits."""
    kinds: dict[str, str]
    """The kind of each label: "classification", "survival" or "regression"."""
    inputs: ModelInputs


class LabelRisk(_DocumentedModel):
    """The prediction for one label."""

    probabilities: dict[str, float]
    """The calibrated probability of each class, or of each cause by each horizon. A number has
    none."""
    predicted: str | float
    """The predicted class or cause, or the estimate of a number."""
    threshold: float | None
    """For a binary label, the risk above which the second class is predicted."""
    low: _OptionalNumber = None
    """For a number, the lower limit of the 90% prediction interval."""
    high: _OptionalNumber = None
    """For a number, the upper limit."""


class InputEffect(_DocumentedModel):
    """What one part of the chart adds to the prediction."""

    name: str
    log_odds: _OptionalNumber = None
    """The effect on a risk."""
    change: _OptionalNumber = None
    """The effect on the estimate of a number, in its units."""


class LabelEvidence(_DocumentedModel):
    """The inputs that move the risk of one label."""

    explained: str
    """The explained output, such as the positive class of a binary label."""
    without: dict[str, float]
    """That output without each modality."""
    drivers: dict[str, list[InputEffect]]
    """The largest effects, by kind of input."""


class SummarySentence(_DocumentedModel):
    """One sentence that a language model generated."""

    text: str
    flags: list[str]
    quotes: list[str]
    """The passages of the chart that support the sentence."""
    generated_quotes: list[str]
    """The supporting passages that a model wrote, such as its description of an image."""


class ExtractedValue(_DocumentedModel):
    """A variable that a language model extracted from the notes."""

    name: str
    question: str
    value: str | None
    """Null if the notes do not say."""
    probability: float
    quote: str | None


class PredictionEvidence(_DocumentedModel):
    """The evidence for one chart's risks."""

    labels: dict[str, LabelEvidence]
    summaries: dict[str, list[SummarySentence]]
    """The sentences that each agent wrote."""
    images: list[str]
    """The descriptions that the image specialist generated, which are not checked."""
    extracted: list[ExtractedValue] = Field(default=[], exclude_if=lambda values: not values)


class PredictionResponse(_DocumentedModel):
    """The risks of one chart."""

    id: str | None
    model: ModelVersion
    risks: dict[str, LabelRisk]
    """The prediction for each label."""
    warnings: list[str]
    """The parts of the chart that were left out, or that the model does not recognise."""
    evidence: PredictionEvidence | None = None


def build_risks(model: Model, predictions: Sequence[np.ndarray]) -> dict[str, LabelRisk]:
    """Return the risk of each label of `model` from one encounter's `predictions`."""
    decisions, risks = model.fitted.decide([values[None] for values in predictions]), {}
    for index, outcome in enumerate(map(get_outcome, model.labels)):
        risks[outcome.label.name] = LabelRisk(
            **outcome.serialize_prediction(predictions[index]),
            predicted=outcome.format_targets(decisions[:, index]).item(),
            threshold=model.fitted.calibrators[index].threshold,
        )
    return risks


def build_evidence(explanation: Explanation) -> PredictionEvidence:
    """Return the attributions and the checked summaries of `explanation`."""
    labels = {
        risk.label.name: LabelEvidence(
            explained=risk.output_name,
            without=dict(risk.without),
            drivers={
                attributions.title: [
                    InputEffect(name=name, **{risk.scale.effect_key: effect})
                    for name, effect in attributions.largest_effects
                ]
                for attributions in risk.drivers
            },
        )
        for risk in explanation.risks
    }
    summaries = {
        agent: [
            SummarySentence(
                text="".join(text for text, _ in sentence.segments),
                flags=sentence.flags,
                quotes=[quote.text for quote in sentence.quotes if not quote.is_generated],
                generated_quotes=[quote.text for quote in sentence.quotes if quote.is_generated],
            )
            for sentence in sentences
        ]
        for agent, sentences in link_generations(explanation, PassageLinker(explanation)).items()
    }
    images = [generation.text for generation in explanation.generations if generation.image]
    extracted = [ExtractedValue(**answer) for answer in explanation.extracted]
    return PredictionEvidence(
        labels=labels, summaries=summaries, images=images, extracted=extracted
    )
