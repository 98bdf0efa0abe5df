"""The contract of a learner. Calibration, decision rules and saving are common to all methods."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import numpy as np

from chartfuse.agents.generation import Generation, Transcript
from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.features.extractors.structured import StructuredState
from chartfuse.labels.targets import Label, Targets
from chartfuse.labels.task import Task
from chartfuse.run_context import RunContext
from chartfuse.runtime.settings import Settings

type Inputs = dict[str, Any]
"""Label-free features by name. A value has one row per encounter and can be indexed by an array of
rows (a NumPy array, a sparse matrix or a Polars frame), or is itself an `Inputs` dictionary."""
type Scores = list[np.ndarray]
"""One array for each label: encounters by the outputs of the label's `Objective`."""
type State = dict[str, Any]
"""Nested dictionaries and lists of JSON values and NumPy arrays. It contains no patient text."""
type Contributions = dict[str, dict[str, float]]
"""By feature block, what each word or variable adds to a score."""
_ROWS_PER_BATCH = 20_000


@dataclass(frozen=True)
class PreparedInputs:
    """The result of `Learner.prepare`."""

    inputs: Inputs
    generations: Sequence[Generation] = ()
    """The text that language models generated to make `inputs`."""


@dataclass(frozen=True)
class FitResult[F]:
    """The result of `Learner.fit`."""

    fitted: F
    """The immutable fitted state."""
    scores: Scores
    """Scores of the inner held-out rows, and NaN for the other rows."""
    details: dict[str, Any] = field(default_factory=dict)
    """JSON values that describe the fit in the saved model and the report, such as its prompts."""
    generations: Sequence[Generation] = ()
    """The text that language models generated during the fit."""


@dataclass(frozen=True)
class Prediction:
    """The result of `Learner.predict`, and of the calibrated pipeline around a learner."""

    values: Scores
    generations: Sequence[Generation] = ()
    """The text that language models generated to make `values`."""


class MethodSettings(Settings):
    """The keys of a `[methods.NAME]` table."""

    modalities: tuple[str, ...] | None = None
    """The method reads only these of notes, variables, measurements, codes and images."""

    def list_ignored_keys(self) -> set[str]:
        """Return the keys that have no effect, given the values of the other keys."""
        return set()


@dataclass(frozen=True)
class Learner[F](ABC):
    """An immutable learning algorithm, whose `fit` returns a fitted state of type `F`."""

    Settings: ClassVar[type[MethodSettings]] = MethodSettings
    """The class of `settings`."""
    FittedState: ClassVar[type]
    """The frozen dataclass `F`, whose fields the default `to_state` and `restore` store."""
    uses_cache_in_fit: ClassVar[bool] = False
    """Whether `fit` or `predict` runs a pretrained model through the cache. Such a fit stays in
    the driver process, which distributes its requests to the workers."""
    requires_classes: ClassVar[bool] = False
    """Whether the learner can predict only labels of classes. It is then refused any other."""
    reads_shared_events: ClassVar[bool] = False
    """Whether `prepare` takes a cohort whose repeated predictions share their events. Otherwise
    it is given a copy of each event for each prediction."""

    settings: Any
    task: Task
    run_context: RunContext
    seed: int

    def configure(self, cohort: Cohort) -> Self:
        """Return a learner with the label-free choices that depend on the training `cohort`."""
        return self

    def remove_agents(self) -> Self | None:
        """Return this configured learner without its agents' texts, if it can do without them."""
        return None

    def omit_unused_texts(self, fitted: F) -> Self:
        """Return a learner with the same scores under `fitted`, which may generate no text."""
        return self

    def locate_models(self, cohort: Cohort, fitted: F | None = None) -> dict[str, ModelFiles]:
        """Return the pretrained models that `cohort` requires, by role.

        This runs before any slow stage, so that an invalid name fails early. When scoring,
        `fitted` is the fitted state.
        """
        return {}

    @abstractmethod
    def prepare(self, cohort: Cohort, fitted: F | None = None) -> PreparedInputs:
        """Compute the features of each encounter, without labels or statistics of `cohort`.

        This runs once for all folds. `cohort` has only the modalities that the method may read.
        When scoring, `fitted` is the fitted state.
        """

    def prepare_cohort(self, cohort: Cohort, fitted: F | None = None) -> PreparedInputs:
        """Call `prepare` with `fitted`, and with `cohort` in the form that the learner reads."""
        return self.prepare(cohort if self.reads_shared_events else cohort.expand_events(), fitted)

    @abstractmethod
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[F]:
        """Learn `targets` from `inputs`, and score inner held-out rows for calibration.

        The inner folds are `assign_folds(targets, INNER_FOLDS, self.seed)`. A fast learner holds
        out each in turn and refits on all rows; a slow one holds out only the first. Weighting the
        loss by `targets.get_training_weights()` is optional: calibration applies those weights.
        """

    @abstractmethod
    def predict(self, fitted: F, inputs: Inputs, labels: tuple[Label, ...]) -> Prediction:
        """Return the uncalibrated scores that `fitted` gives `inputs` for each of `labels`.

        The scores of a row must not depend on the other rows.
        """

    def predict_in_batches(
        self, fitted: F, inputs: Inputs, labels: tuple[Label, ...]
    ) -> Prediction:
        """Like `predict`, with a bound on the memory that transformed `inputs` take."""
        row_count = _count_rows(inputs)
        if row_count <= _ROWS_PER_BATCH:
            return self.predict(fitted, inputs, labels)
        batches = np.array_split(np.arange(row_count), -(-row_count // _ROWS_PER_BATCH))
        parts = [self.predict(fitted, take_rows(inputs, rows), labels) for rows in batches]
        return Prediction(
            [*map(np.concatenate, zip(*(part.values for part in parts), strict=True))],
            merge_generations(self.run_context, (part.generations for part in parts)),
        )

    def to_state(self, fitted: F) -> State:
        """Convert `fitted` to the values that a saved model stores."""
        return {item.name: getattr(fitted, item.name) for item in fields(self.FittedState)}

    def restore(self, state: State, labels: tuple[Label, ...]) -> F:
        """Invert `to_state`. `labels` are those that `state` was fitted to."""
        fitted: F = self.FittedState(**state)
        return fitted

    def get_structured_state(self, fitted: F) -> StructuredState | None:
        """Return the state of the structured features in `fitted`, if the learner has any."""
        return None

    def compute_contributions(
        self,
        fitted: F,
        cohort: Cohort,
        labels: tuple[Label, ...],
        label_index: int,
        output_index: int,
    ) -> Contributions:
        """Attribute the score that `fitted` gives the only encounter of `cohort`.

        The score is the column `output_index` of `labels[label_index]`. If the result is empty,
        explanations use occlusion instead.
        """
        return {}


def _count_rows(inputs: Inputs) -> int:
    """Return the number of rows of `inputs`, or 0 if its first feature does not tell."""
    values = next(iter(inputs.values()), None)
    if isinstance(values, dict):
        return _count_rows(values)
    if shape := getattr(values, "shape", None):  # A sparse matrix has no length.
        return int(shape[0])
    return len(values) if isinstance(values, Sized) else 0


def take_rows(inputs: Inputs, rows: np.ndarray) -> Inputs:
    """Select `rows` from every feature of `inputs`."""
    return {
        name: take_rows(values, rows) if isinstance(values, dict) else values[rows]
        for name, values in inputs.items()
    }


def merge_generations(
    run_context: RunContext, batches: Iterable[Sequence[Generation]]
) -> Sequence[Generation]:
    """Concatenate `batches`, without the generations that an earlier batch already has.

    Several folds can request the same generation. A long result is spooled to the cache directory
    of `run_context`.
    """
    nonempty = [batch for batch in batches if batch]
    if len(nonempty) < 2:
        return nonempty[0] if nonempty else ()
    merged, seen_keys = Transcript(run_context.cache.directory), set[int]()
    for batch in nonempty:
        keys = [hash((item.row, item.agent, repr(item.messages))) for item in batch]
        merged.extend(item for item, key in zip(batch, keys, strict=True) if key not in seen_keys)
        seen_keys.update(keys)
    return merged
