"""The public interface for packages that add a method or a specialist. See docs/extending.md.

Each name is imported at its first use, so a module that only defines a `MethodSpec` is quick to
import, and so is listing the methods.
"""

import importlib
from typing import TYPE_CHECKING, Any

from chartfuse.methods.registry import Cost, MethodSpec

if TYPE_CHECKING:
    from chartfuse.features.union import create_block_union
    from chartfuse.labels.targets import Label, Targets
    from chartfuse.methods.heads.base import fit_labels, predict_labels
    from chartfuse.methods.heads.boosted import BoostedHead
    from chartfuse.methods.heads.linear import LinearHead
    from chartfuse.methods.learner import (
        FitResult,
        Inputs,
        Learner,
        MethodSettings,
        Prediction,
        PreparedInputs,
        State,
    )
    from chartfuse.outcomes.folds import INNER_FOLDS, assign_folds
    from chartfuse.outcomes.registry import get_outcome
    from chartfuse.run_context import RunContext

_MODULES = {
    "BoostedHead": "chartfuse.methods.heads.boosted",
    "FitResult": "chartfuse.methods.learner",
    "INNER_FOLDS": "chartfuse.outcomes.folds",
    "Inputs": "chartfuse.methods.learner",
    "Label": "chartfuse.labels.targets",
    "Learner": "chartfuse.methods.learner",
    "LinearHead": "chartfuse.methods.heads.linear",
    "MethodSettings": "chartfuse.methods.learner",
    "Prediction": "chartfuse.methods.learner",
    "PreparedInputs": "chartfuse.methods.learner",
    "RunContext": "chartfuse.run_context",
    "State": "chartfuse.methods.learner",
    "Targets": "chartfuse.labels.targets",
    "assign_folds": "chartfuse.outcomes.folds",
    "create_block_union": "chartfuse.features.union",
    "fit_labels": "chartfuse.methods.heads.base",
    "get_outcome": "chartfuse.outcomes.registry",
    "predict_labels": "chartfuse.methods.heads.base",
}
__all__ = [
    "INNER_FOLDS",
    "BoostedHead",
    "Cost",
    "FitResult",
    "Inputs",
    "Label",
    "Learner",
    "LinearHead",
    "MethodSettings",
    "MethodSpec",
    "Prediction",
    "PreparedInputs",
    "RunContext",
    "State",
    "Targets",
    "assign_folds",
    "create_block_union",
    "fit_labels",
    "get_outcome",
    "predict_labels",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
