"""The [task] table, which defines what is predicted."""

from typing import Literal, Self

from pydantic import model_validator

from chartfuse.cohort.column_names import Names
from chartfuse.labels.settings import LabelSettings, ThresholdRule
from chartfuse.runtime.errors import suggest_name
from chartfuse.runtime.settings import Settings


class Task(Settings):
    """The labels to predict, and the instructions that agents receive about them."""

    labels: Names = ()
    """The labels to predict. Each is a column of the encounters table or is made from dates."""
    question: str | None = None
    """The clinical question that the agents are asked."""
    criteria: str | tuple[str, ...] | None = None
    """The findings that the agents should look for."""
    confounders: str | tuple[str, ...] | None = None
    """The findings that could be mistaken for the outcome."""
    language: Literal["en", "fr"] = "en"
    """The language of the prompts. It also selects the preset's text encoder."""
    ready: str | None = None
    """The name of a ready task, which supplies the keys that are not set here."""
    label: dict[str, LabelSettings] = {}  # noqa: RUF012  (pydantic copies defaults)
    """The settings of each label, by its name."""
    scores: Names = ()
    """The columns that hold a score in use today. Each is calibrated inside the fold, and compared
    like a method on the encounters that have it."""
    risks: Names = ()
    """The columns that hold probabilities from another model. They are compared unchanged."""

    @property
    def comparators(self) -> tuple[str, ...]:
        """The columns of `scores` and `risks`."""
        return *self.scores, *self.risks

    def get_threshold_rule(self, label: str) -> ThresholdRule | None:
        """Return the rule that chooses the threshold of `label`, if the task sets one."""
        return self.label[label].threshold_rule if label in self.label else None

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len(set(self.labels)) < len(self.labels):
            raise ValueError("labels names a label twice")
        if len(set(self.comparators)) < len(self.comparators):
            raise ValueError("scores and risks name a column twice")
        for name in self.label:
            if self.labels and name not in self.labels:
                raise ValueError(
                    f"label.{name} is not in labels. {suggest_name(name, self.labels)}"
                )
        return self
