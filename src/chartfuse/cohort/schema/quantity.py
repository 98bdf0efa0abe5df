"""A numeric variable or test: its units, its training range, and the conversion of new values."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from chartfuse.cohort.schema.vocabulary import MIN_PATIENT_COUNT
from chartfuse.parsing.analytes import (
    TEMPERATURE,
    UNBOUNDED,
    Analyte,
    find_analyte,
    find_unit_in_name,
)
from chartfuse.parsing.units import Conversion, normalize_unit

_MAX_UNIT_LENGTH = 12
"""A longer unit that few patients have may be free text, and is not saved."""
_NINES = [10.0**digit_count - 1 for digit_count in range(1, 13)]
MISSING_CODES = [
    *(-1.0, 99.9, 777.0, 888.0, 7777.0, 8888.0),
    *_NINES[1:],
    *(-code for code in _NINES),
    *(
        sign * (code + decimals)
        for code in _NINES[2:7]
        for decimals in (0.9, 0.99)
        for sign in (1, -1)
    ),
]
"""Numbers that registries write for "no result". `Scale` decides where each is one."""
_MAX_ERROR_FRACTION = 0.1
_TAIL_FRACTION = 0.01
_MIN_PATIENTS_FOR_LIMITS = 20
_LIMIT_DEVIATIONS = 9.3
"""How far beyond the training range a value is plausible, in standard deviations of its log."""
_LIMIT_WIDTHS = 100
"""The same where the range includes zero, in widths of the range."""
_SKEWED_LIMIT_MEDIANS = 2000


class PatientExtremes(NamedTuple):
    """Each patient's minimum and maximum in one unit, without MISSING_CODES."""

    minima: np.ndarray
    maxima: np.ndarray

    def get_median(self) -> float:
        """Return the median of all extremes, or NaN if there are none."""
        return float(np.median(np.concatenate(self))) if len(self.minima) else math.nan


class Scale(BaseModel, frozen=True):
    """One unit in which a model reads a quantity, with the training range in that unit."""

    unit: str | None = None
    """The unit, as the training data spelled it."""
    inferred_unit: str | None = None
    """The unit that the name or the values imply, if the training data gave none."""
    low: float | None = None
    high: float | None = None
    """The training range: the 1st and 99th percentiles by patient, rounded outwards."""
    minimum: float | None = None
    maximum: float | None = None
    """The limits of a plausible value."""
    is_physiological: bool = False
    """Whether the limits are those of a known analyte, which hold even for a stated unit."""
    is_integer: bool = False
    has_entry_errors: bool = False
    """Whether the training data had a few implausible values, as from typing errors."""

    def is_missing_code(self, code: float, value: float) -> bool:
        """Return whether `code`, which converts to `value`, stands for "no result"."""
        if self.low is None or self.high is None:
            return abs(code) >= 999_999 or (abs(code) >= 777 and self._is_implausible(value))
        if code < 0:
            return (
                value < 3 * self.low
                if code <= -99
                else self.low > 0 or (code == -9 and not self.low)
            )
        is_distant = value > 3 * abs(self.high)
        if code < 100:  # elsewhere, 99 is more likely to be in another unit
            is_score = self.is_integer and self.high <= 20 and not self.is_physiological
            return is_score and code == 99
        if self.is_physiological and code < 9999:
            return self._is_implausible(value)
        return is_distant or self._is_implausible(value)

    def find_implausible(self, values: np.ndarray) -> np.ndarray:
        """Return which `values` are outside the limits. Zero is in no particular unit."""
        minimum = -math.inf if self.minimum is None else self.minimum
        maximum = math.inf if self.maximum is None else self.maximum
        is_outside = (values != 0) & ((values < minimum) | (values > maximum))
        if self.is_physiological or self.low is None or self.high is None or self.low <= 0:
            return is_outside
        return is_outside & ~((values < 0) & (values > self.low - 3 * (self.high - self.low)))

    def format_range(self) -> str:
        """Return the training range and unit, for messages."""
        unit = f" {self.unit}" if self.unit else ""
        if self.low is not None:
            return f"{self.low:g} to {self.high:g}{unit}"
        return f"in{unit}" if unit else "without a unit"

    def _is_implausible(self, value: float) -> bool:
        return bool(self.find_implausible(np.array([value]))[0])


def _fit_scale(scale: Scale, sample: PatientExtremes, analyte: Analyte, is_integer: bool) -> Scale:
    """Return `scale` with the range of `sample`, and the limits that follow from it or `analyte`.

    `is_integer` says whether all training values were whole numbers.
    """
    scale = _add_range(scale, sample, analyte, is_integer)
    has_error = scale.find_implausible(sample.minima) | scale.find_implausible(sample.maxima)
    max_count = max(MIN_PATIENT_COUNT, _MAX_ERROR_FRACTION * len(has_error))
    return scale.model_copy(update={"has_entry_errors": bool(0 < has_error.sum() <= max_count)})


def _estimate_scale(scale: Scale, analyte: Analyte, median: float, deviation: float) -> Scale:
    """Return `scale` with the limits of `analyte`, if a training `median` and `deviation` fit."""
    limited = _add_physiological_limits(scale, analyte, median)
    low, high = median - 2 * deviation, median + 2 * deviation
    if limited.maximum is None or high > limited.maximum:
        return scale
    estimate = {"low": _round_outwards(max(low, 0), -1), "high": _round_outwards(high, 1)}
    return limited.model_copy(update=estimate)


def _add_range(scale: Scale, sample: PatientExtremes, analyte: Analyte, is_integer: bool) -> Scale:
    patient_count, median = len(sample.minima), sample.get_median()
    if patient_count < MIN_PATIENT_COUNT:
        return scale
    physiological = _add_physiological_limits(scale, analyte, median)
    rank = max(MIN_PATIENT_COUNT, math.ceil(_TAIL_FRACTION * patient_count))
    extremes = np.concatenate(sample)
    outliers = extremes[physiological.find_implausible(extremes)]
    # Many impossible values that are in no other known unit mean a different analyte.
    if len(outliers) < 2 * rank or analyte.infer_unit(float(np.median(outliers))):
        scale = physiological
    minima, maxima = (np.sort(side[~scale.find_implausible(side)]) for side in sample)
    if min(len(minima), len(maxima)) < 2 * rank:
        return scale
    low, high = float(minima[rank - 1]), float(maxima[-rank])
    fields = {"low": _round_outwards(low, -1), "high": _round_outwards(high, 1)}
    if not scale.is_physiological and patient_count >= _MIN_PATIENTS_FOR_LIMITS and low < high:
        minimum, maximum = _estimate_limits(low, median, high, rank / patient_count)
        fields |= {"minimum": _round_outwards(minimum, -1), "maximum": _round_outwards(maximum, 1)}
    return scale.model_copy(update={**fields, "is_integer": is_integer})


def _add_physiological_limits(scale: Scale, analyte: Analyte, median: float) -> Scale:
    if analyte == UNBOUNDED:
        return scale.model_copy(update={"minimum": 0.0, "is_physiological": True})
    unit = scale.unit or scale.inferred_unit
    if not unit or not analyte.is_typical(median, unit):
        return scale
    minimum, maximum = analyte.convert_interval(analyte.possible, unit) or (None, None)
    return scale.model_copy(
        update={"minimum": minimum, "maximum": maximum, "is_physiological": True}
    )


def _estimate_limits(low: float, median: float, high: float, tail: float) -> tuple[float, float]:
    """Return the limits of plausible values, from the quantiles at `tail`, 0.5 and 1 - `tail`."""
    deviations = 2 * NormalDist().inv_cdf(1 - tail)
    if low <= 0:
        margin = _LIMIT_WIDTHS * (high - low) * 4.65 / deviations
        minimum, maximum = low - margin, high + margin
    else:
        factor = max(2, min(high / low, 1e6) ** (_LIMIT_DEVIATIONS / deviations))
        minimum, maximum = low / factor, high * factor
    if high - median > 3 * (median - low):
        maximum = max(maximum, _SKEWED_LIMIT_MEDIANS * (median or high))
    return minimum, maximum


def _round_outwards(value: float, direction: int) -> float:
    """Round `value` to two significant digits: up if `direction` is 1, down if it is -1."""
    if not value:
        return 0.0
    step = 10.0 ** (math.floor(math.log10(abs(value))) - 1)
    return float(f"{direction * math.ceil(round(direction * value / step, 9)) * step:.3g}")


class ConvertedValues(NamedTuple):
    """Values in the `unit` of a model, after `conversion`, and which of them cannot be used."""

    values: np.ndarray
    unit: str | None
    conversion: Conversion
    is_missing: np.ndarray
    is_invalid: np.ndarray
    is_entry_error: np.ndarray
    """Which invalid values resemble the entry errors of training, and suggest no other unit."""


class Quantity(BaseModel, frozen=True):
    """The variable or test `name`, with a scale for each unit that converts to no other."""

    name: str
    scales: list[Scale] = []

    @classmethod
    def fit(
        cls, name: str, samples: Mapping[str | None, PatientExtremes], is_integer: bool = False
    ) -> Self:
        """Return the quantity `name` from its `samples` by unit, in the most frequent unit.

        `is_integer` says whether all training values were integers.
        """
        analyte = find_analyte(name)
        inferred_unit = _infer_unit(name, analyte, samples) if None in samples else None
        scales: list[Scale] = []
        members: list[list[PatientExtremes]] = []
        for unit in sorted(samples, key=lambda unit: (-len(samples[unit].minima), unit or "")):
            source = unit or inferred_unit
            conversions = (_find_conversion(analyte, source, scale) for scale in scales)
            matches = ((index, match) for index, match in enumerate(conversions) if match)
            if first_match := next(matches, None):
                index, (factor, offset) = first_match
                members[index].append(
                    PatientExtremes(*(side * factor + offset for side in samples[unit]))
                )
            elif (
                len(unit or "") <= _MAX_UNIT_LENGTH
                or len(samples[unit].minima) >= MIN_PATIENT_COUNT
            ):
                scales.append(Scale(unit=unit, inferred_unit=None if unit else inferred_unit))
                members.append([samples[unit]])
        pooled = [
            PatientExtremes(*map(np.concatenate, zip(*parts, strict=True))) for parts in members
        ]
        fitted = [
            _fit_scale(scale, sample, analyte, is_integer)
            for scale, sample in zip(scales, pooled, strict=True)
        ]
        return cls(name=name, scales=fitted)

    @classmethod
    def from_summary(
        cls, name: str, units: list[str | None], summary: tuple[float, float] | None
    ) -> Self:
        """Return the quantity `name` of a version 1 model, which saved `units` but no range.

        `summary` is the training median and standard deviation, if the model saved them.
        """
        if summary is None or len(units) != 1:
            return cls(name=name, scales=[Scale(unit=unit) for unit in units])
        analyte, (median, deviation) = find_analyte(name), summary
        inferred_unit = None if units[0] else find_unit_in_name(name) or analyte.infer_unit(median)
        scale = Scale(unit=units[0], inferred_unit=inferred_unit)
        return cls(name=name, scales=[_estimate_scale(scale, analyte, median, deviation)])

    def convert_values(self, values: np.ndarray, unit: str | None) -> ConvertedValues:
        """Return `values`, given in `unit`, in the model's unit. NaN stands for a missing value."""
        scale, conversion = self._find_scale(unit)
        is_stated = bool(unit and conversion)
        conversion = conversion or Conversion()
        converted = values * conversion.factor + conversion.offset
        if conversion != Conversion():  # so that 98.6 °F and 37 °C fall on one side of any split
            converted = np.array([float(f"{value:.12g}") for value in converted])
        if scale is None:
            is_invalid = ~np.isnan(values) & bool(self.scales)
            scale = Scale(unit=unit)
        else:
            is_invalid = scale.find_implausible(converted) & (
                scale.is_physiological or not is_stated
            )
        codes = [
            code
            for code in np.unique(values[np.isin(values, MISSING_CODES)]).tolist()
            if scale.is_missing_code(code, code * conversion.factor + conversion.offset)
        ]
        is_missing = np.isin(values, codes)
        is_invalid &= ~is_missing
        is_entry_error = is_invalid & scale.has_entry_errors
        if not is_stated and is_entry_error.any():
            analyte = find_analyte(self.name)
            is_entry_error[is_invalid] = [
                not analyte.infer_unit(value) for value in values[is_invalid]
            ]
        return ConvertedValues(
            converted, scale.unit, conversion, is_missing, is_invalid, is_entry_error
        )

    def accepts_unit(self, unit: str) -> bool:
        """Return whether `unit` is known to convert to a unit of the training data."""
        return self._find_scale(unit)[1] is not None

    def describe_invalid(self, value: float, unit: str | None) -> str:
        """Return why `value`, given in `unit`, cannot be used."""
        training_range = " or ".join(scale.format_range() for scale in self.scales)
        subject = f"{self.name!r} is {value:g} " + (unit or "without a unit")
        scale, _ = self._find_scale(unit)
        if scale is None:
            return (
                f"{subject}, which does not convert to the training range, {training_range}. "
                "Convert it."
            )
        return (
            f"{subject}, far outside the training range, {training_range}. If it is in another "
            "unit, convert it, or give its unit beside the number or in the unit column."
        )

    def _find_scale(self, unit: str | None) -> tuple[Scale | None, Conversion | None]:
        """Return the scale for `unit`, and the conversion unless the unit had to be assumed."""
        unlabeled = next((scale for scale in self.scales if scale.unit is None), None)
        if unit is None:
            return unlabeled or next(iter(self.scales), None), None
        for normalize in (str.lower, normalize_unit):
            for scale in self.scales:
                if scale.unit and normalize(scale.unit) == normalize(unit):
                    return scale, Conversion()
        analyte = find_analyte(self.name)
        for scale in self.scales:
            if conversion := _find_conversion(analyte, unit, scale):
                return scale, conversion
        return (unlabeled if len(self.scales) == 1 else None), None


def _find_conversion(analyte: Analyte, unit: str | None, scale: Scale) -> Conversion | None:
    target = scale.unit or scale.inferred_unit
    return analyte.find_conversion(unit, target) if unit and target else None


def _infer_unit(
    name: str, analyte: Analyte, samples: Mapping[str | None, PatientExtremes]
) -> str | None:
    """Return the unit of the values that have none: from `samples`, `name` or their median."""
    median = samples[None].get_median()
    stated = sorted(filter(None, samples), key=lambda unit: (-len(samples[unit].minima), unit))
    if stated and len(samples[None].minima) < min(
        MIN_PATIENT_COUNT, len(samples[stated[0]].minima)
    ):
        return stated[0]
    if inferred_unit := find_unit_in_name(name) or analyte.infer_unit(median):
        return inferred_unit
    for unit in stated:
        if abs(samples[unit].get_median() - median) <= abs(median) / 2:
            return unit
    is_narrow = median > 30 and np.median(np.abs(samples[None].maxima - median)) < 1.5
    return TEMPERATURE.infer_unit(median) if is_narrow and analyte == Analyte() else None
