"""Riley's criteria for the number of patients that developing a regression model requires.

Each function returns a size for each criterion. `parameter_count` counts the candidate predictor
parameters, and `r2` is the expected R², which for a risk is Nagelkerke's.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import scipy

SHRINKAGE, OPTIMISM = "shrinkage", "optimism"
OVERALL_RISK, RESIDUAL_VARIANCE = "overall risk", "residual variance"
_MIN_SHRINKAGE, _MAX_OPTIMISM, _RISK_MARGIN, _Z = 0.9, 0.05, 0.05, 1.96
_RESIDUAL_DEGREES_OF_FREEDOM = 234
"""With this many, the residual standard deviation has a margin of error of 10%."""


def compute_for_classes(prevalences: np.ndarray, parameter_count: int, r2: float) -> dict[str, int]:
    """Return the sizes for classes with `prevalences`. Each pair of classes must be learnable."""
    prevalences = prevalences[prevalences > 0]
    sizes = []
    for pair in map(np.array, combinations(prevalences, 2)):
        log_likelihood = -scipy.special.entr(pair / pair.sum()).sum()
        sizes.append(_limit_overfitting(log_likelihood, parameter_count / pair.sum(), r2))
    return select_largest([*sizes, *map(_limit_risk_error, prevalences)])


def compute_for_event(
    event_fraction: float, risk: float, parameter_count: int, r2: float
) -> dict[str, int]:
    """Return the sizes for a time to an event that `event_fraction` of patients are seen to have.

    `risk` is the cumulative incidence at the horizon.
    """
    log_likelihood = event_fraction * (math.log(event_fraction) - 1)
    return _limit_overfitting(log_likelihood, parameter_count, r2) | _limit_risk_error(risk)


def compute_for_number(parameter_count: int, r2: float) -> dict[str, int]:
    """Return the sizes for a number."""

    def compute_excess_shrinkage(size: float) -> float:
        apparent_r2 = (r2 * (size - parameter_count - 1) + parameter_count) / (size - 1)
        return 1 + (parameter_count - 2) / (size * math.log(1 - apparent_r2)) - _MIN_SHRINKAGE

    size = parameter_count + 2.0
    if compute_excess_shrinkage(size) < 0:
        size = scipy.optimize.brentq(compute_excess_shrinkage, size, 1e15)
    return {
        SHRINKAGE: math.ceil(size),
        OPTIMISM: math.ceil(1 + parameter_count * (1 - r2) / _MAX_OPTIMISM - 1e-9),
        RESIDUAL_VARIANCE: _RESIDUAL_DEGREES_OF_FREEDOM + parameter_count,
    }


def select_largest(sizes: Sequence[dict[str, int]]) -> dict[str, int]:
    """Return the largest of `sizes` for each criterion."""
    names = dict.fromkeys(name for by_name in sizes for name in by_name)
    return {name: max(by_name.get(name, 0) for by_name in sizes) for name in names}


def _limit_overfitting(null_log_likelihood: float, parameters: float, r2: float) -> dict[str, int]:
    """`null_log_likelihood` is that of one patient under a model without predictors."""
    cox_snell_r2 = r2 * (1 - math.exp(2 * null_log_likelihood))
    shrinkages = {SHRINKAGE: _MIN_SHRINKAGE, OPTIMISM: r2 / (r2 + _MAX_OPTIMISM)}
    return {
        name: math.ceil(parameters / ((shrinkage - 1) * math.log(1 - cox_snell_r2 / shrinkage)))
        for name, shrinkage in shrinkages.items()
    }


def _limit_risk_error(risk: float) -> dict[str, int]:
    return {OVERALL_RISK: math.ceil((_Z / _RISK_MARGIN) ** 2 * risk * (1 - risk))}
