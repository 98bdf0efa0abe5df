"""The contract of a feature extractor: `prepare` runs once for all folds, and `fit` inside each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self, get_args

import numpy as np

from chartfuse.cohort import Cohort
from chartfuse.cohort.event_spans import get_spans
from chartfuse.engines.hub import ModelFiles
from chartfuse.features.matrices import Matrix
from chartfuse.run_context import RunContext

type TokenBatcher = Callable[[np.ndarray], dict[str, np.ndarray]]
"""Maps an array of rows to the named arrays that a network reads."""


@dataclass(frozen=True)
class FeatureState:
    """Statistics of the training rows. Fields hold JSON values, arrays or other states.

    A saved model stores each field under `metadata["key"]`, or else under the field's name.
    """

    def describe(self) -> dict[str, Any]:
        """Return the values that the report shows about this state."""
        return {}

    def to_stored(self) -> dict[str, Any]:
        """Convert this state to a dictionary, without the optional fields that are unset."""
        return {
            field.metadata.get("key", field.name): (
                value.to_stored() if isinstance(value, FeatureState) else value
            )
            for field in fields(self)
            if (value := getattr(self, field.name)) is not field.default
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_stored`. Keys of `stored` that only earlier formats use are ignored."""
        values = {}
        for field in fields(cls):
            if (key := field.metadata.get("key", field.name)) in stored:
                value_type: Any = (get_args(field.type) or [field.type])[0]
                is_state = hasattr(value_type, "from_stored")
                values[field.name] = (
                    value_type.from_stored(stored[key]) if is_state else stored[key]
                )
        return cls(**values)


class FeatureExtractor(ABC):
    """Computes one kind of input. It is immutable: `fit` returns the state that it learns."""

    state_class: ClassVar[type[FeatureState]]
    """The type that `fit` returns."""

    def locate_models(
        self, cohort: Cohort, run_context: RunContext, state: Any = None
    ) -> dict[str, ModelFiles]:
        """Return, by role, the pretrained models that `prepare` needs with the same arguments."""
        return {}

    @abstractmethod
    def prepare(self, cohort: Cohort, run_context: RunContext, state: Any = None) -> Any:
        """Return values that can be indexed by rows of `cohort`, and use no statistic of it.

        `run_context` provides the models and the cache. A fitted model passes its `state`, so
        that new encounters are read like the training encounters.
        """

    def prepare_shared(self, cohort: Cohort, run_context: RunContext, state: Any = None) -> Any:
        """Like `prepare`, for a `cohort` whose rows share events.

        By default, an extractor reads only notes and images, and so is run only on the rows at
        which these change.
        """
        changes, indices = run_context.memoize(cohort, "changes", lambda: _select_changes(cohort))
        return self.prepare(changes, run_context, state)[indices]

    @abstractmethod
    def fit(self, values: Any, patients: np.ndarray) -> FeatureState:
        """Learn statistics from prepared `values` and the `patients` of their rows."""


class FeatureBlock(FeatureExtractor):
    """Produces columns for a head. All blocks have similar scales, so one penalty suits them."""

    @abstractmethod
    def get_presence_mask(self, values: Any) -> np.ndarray:
        """Return whether each row of `values` has the block's modality."""

    @abstractmethod
    def transform(self, values: Any, state: Any) -> Matrix:
        """Return the float32 matrix, encounters by columns, of `values` under `state`."""

    def attribute_effects(
        self, cohort: Cohort, state: Any, effects: np.ndarray
    ) -> dict[str, float]:
        """Sum `effects`, one per column of `state`, by word or variable of a one-row `cohort`."""
        return {}


class TokenExtractor(FeatureExtractor):
    """Produces padded, masked tokens for a network."""

    @abstractmethod
    def get_sizes(self, state: Any) -> dict[str, int]:
        """Return the widths and vocabulary sizes of the tokens under `state`."""

    @abstractmethod
    def create_batcher(self, values: Any, state: Any) -> TokenBatcher:
        """Return the function that converts rows of `values` to tokens under `state`."""


def _select_changes(cohort: Cohort) -> tuple[Cohort, np.ndarray]:
    """Return the rows of `cohort` at which its notes or images change, and each row's index."""
    is_change = np.zeros(len(cohort) + 1, dtype=bool)
    is_change[np.r_[0, *get_spans(cohort.notes), *get_spans(cohort.images)]] = True
    changes = cohort.only(["notes", "images"]).take(np.flatnonzero(is_change[:-1]))
    return changes.expand_events(), np.cumsum(is_change[:-1]) - 1
