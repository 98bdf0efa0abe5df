"""Estimates with 95% score intervals, and tests of differences between them.

With few events the bootstrap underestimates the variance, and at 0% or 100% it finds none. The
intervals therefore use a `VarianceModel`, which the bootstrap only rescales.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

SIGNIFICANCE_LEVEL = 0.05
_TAIL = SIGNIFICANCE_LEVEL / 2
CRITICAL_Z = NormalDist().inv_cdf(1 - _TAIL)
PRIOR_PATIENT_COUNT = 10.0
_MIN_DEFINED_FRACTION = 0.9
_INTEGRATION_GRID = (np.arange(32) + 0.5) / 32


@dataclass(frozen=True)
class VarianceModel:
    """The sampling variance of a metric as a function of its true value."""

    function: Callable[[Any], Any]
    """Maps the true value to the variance, before it is multiplied by `dispersion`."""
    sample_size: float
    """The effective number of patients behind the bootstrap variance."""
    maximum: float = 1.0
    """The metric lies in [0, `maximum`]. Infinity means that it is unbounded on both sides."""
    is_binomial: bool = False
    """Whether the metric is a proportion of rows."""
    prior_size: float = PRIOR_PATIENT_COUNT
    """The number of patients at which the bootstrap has the same weight as `function`."""
    dispersion: float = 1.0

    def __call__(self, value: Any) -> Any:
        return self.dispersion * self.function(value)

    def fit_dispersion(self, estimate: Estimate) -> Self:
        """Return the model rescaled towards the variance of the replicates of `estimate`."""
        value, defined = estimate.value, estimate.replicates[np.isfinite(estimate.replicates)]
        if len(defined) < len(estimate.replicates) / 2 or not self.function(value) > 0:
            return self
        if np.isfinite(self.maximum):
            fraction = value / self.maximum
            variance, size = defined.var(), self.sample_size * 4 * fraction * (1 - fraction)
        else:
            # Regression coefficients diverge in the resamples whose classes nearly separate.
            low, high = np.quantile(defined, scipy.special.ndtr([-1, 1]))
            variance, size = ((high - low) / 2) ** 2, self.sample_size
        if size <= 0:
            return self
        weight = size**2 / (size**2 + self.prior_size**2)
        # One patient has no variance between patients; Bessel's correction is capped at two.
        bessel = self.sample_size / max(self.sample_size - 1, self.sample_size / 2)
        ratio = variance / self.function(value) * (1 if self.is_binomial else bessel)
        return replace(self, dispersion=1 - weight + weight * ratio)


class Difference(NamedTuple):
    """A paired difference with its 95% interval and p-value; NaN where there is no test."""

    value: float
    low: float = np.nan
    high: float = np.nan
    p: float = np.nan
    p_holm: float = np.nan
    """`p` with Holm's correction, if the difference is one of a family of tests."""
    is_withheld: bool = False
    """Whether disclosure control removed `value` and its interval."""


@dataclass(frozen=True)
class Estimate:
    """A metric's value, its bootstrap replicates and its 95% interval; NaN if undefined."""

    value: float
    replicates: np.ndarray
    low: float = np.nan
    high: float = np.nan
    sample_size: float = np.inf
    """The effective number of patients behind the estimate."""
    inflation: float = 1.0
    """The factor by which cross-validation inflates the variance of `replicates`."""
    variance: VarianceModel | None = None
    """None for a combination of other estimates."""

    def excludes(self, value: float) -> bool:
        """Return whether there is an interval and `value` lies outside it."""
        return value < self.low or value > self.high

    def subtract(self, other: Estimate) -> Difference:
        """Return the paired difference from `other`, which was scored on the same resamples.

        The interval and p are the more conservative of Student's t and the percentile method: the
        first resolves a p small enough for Holm's correction, and the second allows for skew.
        """
        value, replicates = self.value - other.value, self.replicates - other.replicates
        defined = replicates[np.isfinite(replicates)]
        size = min(self.sample_size, other.sample_size, 1e9)
        if np.isnan(value) or len(defined) < _MIN_DEFINED_FRACTION * len(replicates) or size < 2:
            return Difference(value)
        error = max(defined.std(ddof=1) * max(self.inflation, other.inflation) ** 0.5, 1e-12)
        margin = scipy.special.stdtrit(size - 1, 1 - _TAIL) * error
        low, high = np.quantile(defined, [_TAIL, 1 - _TAIL], method="weibull")
        tail = max(
            scipy.special.stdtr(size - 1, -abs(value) / error), np.mean(defined * value <= 0)
        )
        limits = float(min(low, value - margin)), float(max(high, value + margin))
        return Difference(value, *limits, min(1.0, 2 * float(tail)))


def add_score_interval(estimate: Estimate, model: VarianceModel) -> Estimate:
    """Return `estimate` with the interval of the true values that `model` does not reject."""
    value = float(np.clip(estimate.value, 0, model.maximum))

    def compute_excess(true_value: float) -> float:
        return (value - true_value) ** 2 - CRITICAL_Z**2 * model(true_value)

    def find_limit(bound: float) -> float:
        start = value + 1e-6 * (bound - value)
        if not compute_excess(start) < 0 < compute_excess(bound):
            return bound
        return scipy.optimize.brentq(compute_excess, start, bound, xtol=1e-9)

    if np.isinf(model.maximum):
        margin = CRITICAL_Z * np.sqrt(model(estimate.value))
        low, high = estimate.value - margin, estimate.value + margin
    elif model.is_binomial and min(value, 1 - value) < 1e-12:
        # At 0% and 100% Wilson's interval is too short, and the exact limit has a closed form.
        limit = _TAIL ** (4 * model.function(0.5))
        low, high = (limit, 1.0) if value > 0.5 else (0.0, 1 - limit)
    else:
        low, high = find_limit(0.0), find_limit(model.maximum)
    return replace(
        estimate, low=float(low), high=float(high), sample_size=model.sample_size, variance=model
    )


def add_combined_interval(
    estimate: Estimate, terms: Sequence[Estimate], *, is_sum: bool = False
) -> Estimate:
    """Return `estimate`, the mean of `terms` or their sum if `is_sum`, with an interval.

    This is the method of variance estimates recovery (MOVER). Undefined terms are skipped.
    """
    terms = [term for term in terms if np.isfinite(term.value)]
    if not terms or np.isnan(estimate.value):
        return estimate
    centered = np.nan_to_num([term.replicates - term.value for term in terms])
    covariance = np.atleast_2d(np.cov(centered))
    errors = np.sqrt(covariance.diagonal()).clip(1e-9)
    correlation = covariance / np.outer(errors, errors)
    np.fill_diagonal(correlation, 1)
    margins = np.array([(term.value - term.low, term.high - term.value) for term in terms])
    margins /= 1 if is_sum else len(terms)
    below, above = np.sqrt(np.einsum("km,kl,lm->m", margins, correlation, margins).clip(0))
    # Satterthwaite's approximation of the degrees of freedom.
    variances = margins.sum(axis=1) ** 2
    size = variances.sum() ** 2 / (variances**2 / [term.sample_size for term in terms]).sum()
    limits = max(float(estimate.value - below), 0.0), float(estimate.value + above)
    inflation = np.average([term.inflation for term in terms], weights=variances)
    return Estimate(estimate.value, estimate.replicates, *limits, size, inflation)


def correct_holm(p: np.ndarray) -> np.ndarray:
    """Return the p-values `p` with Holm's step-down correction. NaN stays NaN and is no test."""
    order = np.argsort(p)[: np.isfinite(p).sum()]
    corrected = np.full(len(p), np.nan)
    corrected[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected


@np.errstate(divide="ignore", invalid="ignore")
def compute_heterogeneity_p(groups: Sequence[Estimate]) -> float:
    """Return the p-value of the hypothesis that all `groups` share one true value.

    Variances are taken at the pooled value, so a group at 0% or 100% has one. Each group adds the
    lesser of its Pearson and its deviance statistic, since they overstate opposite tails.
    """
    groups = [group for group in groups if np.isfinite([group.low, group.high]).all()]
    if len(groups) < 2:
        return np.nan
    values = np.array([group.value for group in groups])
    if np.ptp(values) < 1e-12:
        return 1.0
    models = [group.variance or _recover_variance(group) for group in groups]
    pooled = min(values.mean(), 0.99 * min(model.maximum for model in models))
    pooled = np.average(values, weights=[1 / model(pooled) for model in models])
    statistic = 0.0
    for value, model in zip(values, models, strict=True):
        path = value + (pooled - value) * _INTEGRATION_GRID
        precision = min(1 / model(pooled), 2 * np.mean(_INTEGRATION_GRID / model(path)))
        statistic += (value - pooled) ** 2 * precision
    return float(scipy.special.chdtrc(len(groups) - 1, statistic))


def _recover_variance(estimate: Estimate) -> VarianceModel:
    """Return the binomial variance whose Wilson interval is as wide as that of `estimate`."""
    low, high = limits = np.clip([estimate.low, estimate.high], 1e-9, 1 - 1e-9)
    scale = (high - low) ** 2 / (CRITICAL_Z * np.sqrt(limits * (1 - limits)).sum()) ** 2
    return VarianceModel(lambda value: scale * value * (1 - value), estimate.sample_size)
