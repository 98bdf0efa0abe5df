"""The base class and settings of learners whose inputs come from a `FeatureUnion`."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import override

from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.features.extractors.structured import StructuredState
from chartfuse.features.extractors.text import TextSettings
from chartfuse.features.union import FeatureUnion
from chartfuse.methods.learner import Learner, MethodSettings, PreparedInputs

_ENCODER_KEYS = ("pooling", "window", "overlap")
_KEYS_BY_EXTRACTOR = {
    **dict.fromkeys(("structured", "variables"), ("selected",)),
    **dict.fromkeys(("document", "text"), _ENCODER_KEYS),
    **dict.fromkeys(
        ("entities", "entities-average", "entities-concat", "entities-sum"),
        (*_ENCODER_KEYS, "entities"),
    ),
    "concepts": ("entities",),
}


class FeatureSettings(MethodSettings, TextSettings):
    """The settings of the feature extractors."""

    selected: bool | tuple[str, ...] = False
    """The method uses all structured inputs (false), those that LASSO selects (true), or those in
    a list of names."""

    @property
    def selected_names(self) -> tuple[str, ...] | None:
        """The value of `selected`, if it is a list of names."""
        return None if isinstance(self.selected, bool) else self.selected


def list_unused_feature_keys(extractor_names: Iterable[str]) -> set[str]:
    """Return the keys of `FeatureSettings` that none of `extractor_names` reads."""
    used_keys = {key for name in extractor_names for key in _KEYS_BY_EXTRACTOR.get(name, ())}
    return {key for keys in _KEYS_BY_EXTRACTOR.values() for key in keys} - used_keys


@dataclass(frozen=True)
class FittedFeatures:
    """The base class of the fitted state of a `FeatureLearner`."""

    features: FeatureUnion
    """The union, fitted to the training rows."""


class FeatureLearner[F: FittedFeatures](Learner[F]):
    """A learner that delegates `prepare` to a `FeatureUnion`."""

    reads_shared_events = True

    @abstractmethod
    def create_features(self) -> FeatureUnion:
        """Return the unfitted union."""

    @override
    def locate_models(self, cohort: Cohort, fitted: F | None = None) -> dict[str, ModelFiles]:
        features = fitted.features if fitted else self.create_features()
        return features.locate_models(cohort, self.run_context)

    @override
    def prepare(self, cohort: Cohort, fitted: F | None = None) -> PreparedInputs:
        features = fitted.features if fitted else self.create_features()
        return PreparedInputs(features.prepare(cohort, self.run_context))

    @override
    def get_structured_state(self, fitted: F) -> StructuredState | None:
        return fitted.features.get_structured_state()
