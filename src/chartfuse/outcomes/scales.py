"""How explanations measure and print one output of a prediction."""

from collections.abc import Callable
from typing import NamedTuple

import scipy


class OutputScale(NamedTuple):
    """The scale of an output, and that of the effects on it."""

    noun: str
    """What a sentence calls the output."""
    format_value: Callable[[float], str]
    format_change: Callable[[float], str]
    axis_title: str
    axis_factor: float
    """The factor by which a figure multiplies the output."""
    apply_link: Callable[[float], float]
    """Maps an output to the scale on which effects are differences."""
    format_effect: Callable[[float], str]
    effect_title: str
    effect_key: str
    """The name of an effect in the service's responses."""
    coefficient_name: str
    """What coefficients.csv calls the effect of an input in a regression."""


def _format_probability(risk: float) -> str:
    return "<0.1%" if risk < 0.001 else ">99.9%" if risk > 0.999 else f"{risk:.1%}"


def format_measurement(value: float) -> str:
    """Return `value` with three significant digits, or as an integer if it has more.

    Four digits get no thousands separator, since they may be a year.
    """
    spec = ",.0f" if abs(value) >= 10_000 else ".0f" if abs(value) >= 100 else "z.3g"
    return format(value, spec).replace("-", "−")


def _add_plus_sign(text: str) -> str:
    return text.replace("-", "−") if text[0] in "-−" or not text.strip("0.") else f"+{text}"


PROBABILITY_SCALE = OutputScale(
    noun="risk",
    format_value=_format_probability,
    format_change=lambda change: _add_plus_sign(f"{100 * change:z.1f}") + " points",
    axis_title="Risk (%)",
    axis_factor=100,
    apply_link=lambda risk: float(scipy.special.logit(risk)),
    format_effect=lambda effect: _add_plus_sign(f"{effect:z.2f}"),
    effect_title="Log odds",
    effect_key="log_odds",
    coefficient_name="odds_ratio",
)
NUMBER_SCALE = OutputScale(
    noun="estimate",
    format_value=format_measurement,
    format_change=lambda change: _add_plus_sign(format_measurement(change)),
    axis_title="Estimate",
    axis_factor=1,
    apply_link=float,
    format_effect=lambda effect: _add_plus_sign(format_measurement(effect)),
    effect_title="Change in the estimate",
    effect_key="change",
    coefficient_name="difference",
)
