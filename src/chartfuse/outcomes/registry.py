"""The registered kinds of outcome."""

from collections.abc import Iterable

from chartfuse.cohort.cohort import Cohort
from chartfuse.labels.settings import LabelSettings
from chartfuse.labels.targets import Label
from chartfuse.outcomes.base import Outcome
from chartfuse.outcomes.classification.outcome import ClassificationOutcome
from chartfuse.outcomes.objective import Objective
from chartfuse.outcomes.regression.outcome import RegressionOutcome
from chartfuse.outcomes.survival.outcome import SurvivalOutcome

OUTCOME_CLASSES: dict[str, type[Outcome]] = {
    "survival": SurvivalOutcome,
    "regression": RegressionOutcome,
    "classification": ClassificationOutcome,
}
"""By `Label.kind`. Classification accepts every label, so it is last."""


def select_outcome_class(cohort: Cohort, name: str, settings: LabelSettings) -> type[Outcome]:
    """Return the first kind that accepts the label `name` of `cohort` under `settings`."""
    return next(kind for kind in OUTCOME_CLASSES.values() if kind.accepts(cohort, name, settings))


def get_outcome(label: Label) -> Outcome:
    """Return the outcome of `label`."""
    return OUTCOME_CLASSES[label.kind](label)


def get_objectives(labels: Iterable[Label]) -> list[Objective]:
    """Return the objective of each of `labels`."""
    return [get_outcome(label).objective for label in labels]
