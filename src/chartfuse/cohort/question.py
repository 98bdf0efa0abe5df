"""A `[data.extract.NAME]` table: a question whose answer is read from the notes."""

import os
import re
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from chartfuse.cohort.variables import CATEGORY, NUMBER, YES_NO
from chartfuse.runtime.settings import Settings

YES_NO_CLASSES = ("no", "yes")
_YES_NO_SPELLINGS = ({"no", "yes"}, {"non", "oui"})
_MAX_CLASS_COUNT = 19
"""A server reports the probabilities of 20 tokens, one of which stands for no answer."""


class QuestionSettings(Settings):
    """The keys of one question's table, such as `[data.extract.smoker]`."""

    question: str = Field(min_length=1)
    """The question, in the language of the notes."""
    kind: Literal["class", "number"] = "class"
    """Whether the answer is one of `classes`, or a number that the notes state."""
    classes: tuple[str, ...] = YES_NO_CLASSES
    """The possible answers."""
    unit: str | None = None
    """The unit of a number. A number that is followed by another unit is not an answer."""
    keywords: tuple[str, ...] = ()
    """Further words that mark a passage as relevant, such as local abbreviations."""
    default: str | None = None
    """The class of a chart that does not state an answer. By default its value is empty."""
    reviewed: str | None = None
    """A table of reviewed charts to learn from, with the columns `id`, `name` and `reviewed`."""
    excerpt_length: int = Field(default=240, ge=80, le=4000)
    """The number of characters that the language model reads of a long note. A note of up to twice
    this length is read whole."""

    @property
    def yes_no_classes(self) -> tuple[str, str] | None:
        """The negative and the positive class, or None if this is not a yes/no question."""
        if self.kind == "number" or {*map(str.lower, self.classes)} not in _YES_NO_SPELLINGS:
            return None
        negative, positive = sorted(self.classes, key=str.lower)
        return negative, positive

    @property
    def variable_kind(self) -> str:
        """The kind of the answer as a variable."""
        return NUMBER if self.kind == "number" else YES_NO if self.yes_no_classes else CATEGORY

    @field_validator("reviewed", mode="before")
    @classmethod
    def _accept_path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("classes", "default", mode="before")
    @classmethod
    def _accept_integers(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [str(item) if type(item) is int else item for item in value]
        return str(value) if type(value) is int else value

    @field_validator("question")
    @classmethod
    def _require_words(cls, question: str) -> str:
        if not re.search(r"\w", question):
            raise ValueError('write a question, such as "Does the patient smoke?"')
        return " ".join(question.split())

    @field_validator("classes")
    @classmethod
    def _check_classes(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(" ".join(name.split()) for name in classes)
        if not 2 <= len(names) <= _MAX_CLASS_COUNT:
            raise ValueError(f"give between 2 and {_MAX_CLASS_COUNT} classes")
        if not all(names) or len({*map(str.lower, names)}) < len(names):
            raise ValueError("each class needs a distinct name that is not empty")
        if "unknown" in map(str.lower, names):
            raise ValueError('remove "unknown": a chart that does not say has an empty value')
        return names

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.kind == "number" and (self.classes != YES_NO_CLASSES or self.default):
            raise ValueError('kind = "number" takes neither classes nor default')
        if self.kind != "number" and self.unit:
            raise ValueError('unit is for a number: add kind = "number"')
        if self.default is not None and self.default not in self.classes:
            raise ValueError(f"default must be one of the classes: {', '.join(self.classes)}")
        return self


class AgreementMetric(NamedTuple):
    """The metric `name`, of one class or of all, with the limits of its 95% interval."""

    name: str
    class_name: str | None
    value: float
    low: float
    high: float


class Agreement(Settings):
    """How far the extracted values of one question agree with reviewed charts."""

    chart_count: int
    """The number of reviewed charts that were compared, each predicted without its own review."""
    is_random: bool
    """Whether they are the random part of a review sheet."""
    metrics: tuple[AgreementMetric, ...]
    min_cell_count: int
    """The smallest nonzero count of their confusion matrix, for disclosure control."""


class FittedQuestion(Settings):
    """All that determines the answer to a question for a chart. It holds no patient's data."""

    settings: QuestionSettings
    model: dict[str, str]
    """The `name` and `revision` of the language model."""
    prompt: list[dict[str, str]]
    """The instructions and the examples that precede each excerpt."""
    synonyms: tuple[str, ...]
    """Other words for the answers, which the language model wrote from the question alone."""
    weights: dict[str, float]
    """The weight of each feature of an answer, by the hash of its name."""
    review_count: int = 0
    """The number of reviewed charts that `weights` were learned from."""
    agreement: Agreement | None = None
