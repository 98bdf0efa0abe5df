"""The categories, units and ranges of the training data, and their application to new charts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.flow import FlowReason, FlowStep, merge_flow_steps
from chartfuse.cohort.schema.measurement_schema import MeasurementSchema
from chartfuse.cohort.schema.quantity import MISSING_CODES, PatientExtremes, Quantity
from chartfuse.cohort.schema.vocabulary import CodeSchema, Vocabulary, group_patients
from chartfuse.cohort.variables import CATEGORY, NUMBER, SECOND_NUMBER, YES_NO, are_plain_numbers
from chartfuse.parsing.results import MALFORMED_NUMBER
from chartfuse.parsing.spelling import normalize_category

_KEY = "the model reads it"
_MISSING_CODE = "a code for a missing value, such as 999"
_IMPLAUSIBLE = "an implausible value"
_UNKNOWN_KIND = "are of a kind that was rare or unseen in training"
_MIN_EMPTY_ROWS = 5
_EMPTY_PROBABILITY = 1e-6
"""A column is not empty by chance if the missing rate of training makes that less likely."""


class VariableSchema(BaseModel, frozen=True):
    """The kind of one variable, and its categories or range in the training data."""

    kind: str
    missing_rate: float | None = None
    quantity: Quantity | None = None
    is_binary: bool = False
    """Whether a number was always 0 or 1, so that "yes" and "no" can stand for it."""
    categories: list[str] = []
    is_closed: bool = False
    """Whether `categories` are all the categories of the training data."""

    @classmethod
    def fit(cls, cohort: Cohort, name: str, patients: pl.Series) -> Self:
        """Return the variable `name` of `cohort`, whose encounters belong to `patients`."""
        column, kind = cohort.variables[name], cohort.variable_kinds[name]
        missing_rate = round(column.null_count() / max(len(column), 1), 2)
        if kind != NUMBER:
            patient_sets = group_patients(column, patients)
            vocabulary = Vocabulary.fit(patient_sets, normalize_category)
            is_closed = all(map(vocabulary.match, patient_sets))
            return cls(
                kind=kind,
                missing_rate=missing_rate,
                categories=vocabulary.spellings,
                is_closed=is_closed,
            )
        table = pl.DataFrame(
            {"value": column, "patient": patients, "unit": _read_units(cohort, name)}
        )
        table = table.filter(~pl.col("value").is_in(MISSING_CODES))
        extremes = table.group_by("unit", "patient").agg(
            minimum=pl.min("value"), maximum=pl.max("value")
        )
        samples = {
            unit: PatientExtremes(part["minimum"].to_numpy(), part["maximum"].to_numpy())
            for (unit,), part in extremes.group_by("unit")
        }
        values = table["value"].to_numpy()
        quantity = Quantity.fit(name, samples, is_integer=bool((values % 1 == 0).all()))
        return cls(
            kind=kind,
            missing_rate=missing_rate,
            # A variable is one feature, so it cannot hold units that do not convert.
            quantity=Quantity(name=name, scales=quantity.scales[:1]),
            is_binary=bool(np.isin(values, (0, 1)).all()),
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The known `categories`."""
        return Vocabulary(self.categories, normalize_category)

    def is_recoded(self, category: str) -> bool:
        """Return whether the unknown `category` may be a number or abbreviation for a known one."""
        key, known_keys = normalize_category(category), map(normalize_category, self.categories)
        if not self.is_closed or not self.categories:
            return False
        if any(character.isdigit() for character in "".join(self.categories)):
            return False
        return key.isdigit() or any(
            key.startswith(known_key) or known_key.startswith(key) for known_key in known_keys
        )


class ValueSchema(BaseModel, frozen=True):
    """The spelling, type, unit and range of each input. It contains no patient's data."""

    variables: dict[str, VariableSchema] = {}
    measurements: MeasurementSchema = MeasurementSchema()
    codes: CodeSchema = CodeSchema()

    @classmethod
    def fit(cls, cohort: Cohort) -> Self:
        """Return the schema of `cohort`. It reads no label."""
        patients = cohort.encounters["patient"].rank("dense")
        tables = cohort.measurements, cohort.codes
        measurements, codes = ((table, patients.gather(table["row"])) for table in tables)
        return cls(
            variables={
                name: VariableSchema.fit(cohort, name, patients) for name in cohort.variable_kinds
            },
            measurements=MeasurementSchema.fit(*measurements),
            codes=CodeSchema.fit(*codes),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the schema as JSON values, which `model_validate` reads."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def apply(self, cohort: Cohort) -> Cohort:
        """Return `cohort` in the spellings and units of training. No chart affects another.

        Codes for a missing value become missing, and are counted in `flow`. A chart with a value
        in an unknown unit, or far outside the training range, is marked in `faults`. So, at
        scoring, is one with a mistyped number.
        """
        steps: list[FlowStep] = []
        faults: dict[int, str] = {}
        changes: dict[str, Any] = {
            "raw_encounters": replace(cohort.raw_encounters, is_converted=True)
        }
        if len(cohort.codes):
            is_verbatim = self.measurements.is_verbatim
            changes["codes"], faults, unknown_count = self.codes.apply(cohort.codes, is_verbatim)
            steps.append(FlowStep("codes", _UNKNOWN_KIND, unknown_count, "note"))
        if len(cohort.measurements):
            measurements = self.measurements.apply(cohort.measurements)
            changes["measurements"] = measurements.table
            if cohort.input_schema is not None:
                faults |= self.measurements.find_malformed_numbers(measurements.table)
            faults |= measurements.faults
            steps += [
                FlowStep("measurements", _MISSING_CODE, measurements.missing_count),
                FlowStep(
                    "measurements", FlowReason.UNKNOWN_TEST, measurements.unknown_count, "note"
                ),
                FlowStep("measurements", _IMPLAUSIBLE, measurements.artifact_count),
            ]
        if cohort.variables.width:
            columns = self._convert_variables(cohort, faults, steps)
            changes["variables"] = cohort.variables.with_columns(columns)
        if not cohort.raw_encounters.is_converted:
            changes["flow"] = merge_flow_steps([*cohort.flow, *steps])
        ids = cohort.encounters["id"]
        return replace(cohort, **changes).with_faults(
            {ids[row]: faults[row] for row in sorted(faults) if ids[row] not in cohort.faults}
        )

    def find_empty_variables(self, cohort: Cohort) -> dict[str, str]:
        """Return an error message for each column of `cohort` that is empty, and not by chance."""
        messages = {}
        for name, variable in self.variables.items():
            if variable.missing_rate is None or name not in cohort.variables.columns:
                continue
            probability = max(variable.missing_rate, 0.01) ** len(cohort)
            is_improbable = len(cohort) >= _MIN_EMPTY_ROWS and probability < _EMPTY_PROBABILITY
            if (
                is_improbable
                and not cohort.variables[name].count()
                and not name.endswith(SECOND_NUMBER)
            ):
                scales = variable.quantity.scales if variable.quantity else []
                training_range = [scale.format_range() for scale in scales] or variable.categories[
                    :5
                ]
                messages[name] = (
                    f"{cohort.raw_encounters.source}: column {name!r} has no value in any of its "
                    f"{len(cohort):,} rows. In training it was {1 - variable.missing_rate:.0%} "
                    f"filled, with the range {', '.join(training_range)}. Export it again, or set "
                    f'data.allow_empty = ["{name}"] to score without it.'
                )
        return messages

    def _convert_variables(
        self, cohort: Cohort, faults: dict[int, str], steps: list[FlowStep]
    ) -> Iterator[pl.Series]:
        for column in cohort.variables:
            variable = self.variables.get(column.name)
            if variable and variable.kind == CATEGORY:
                yield _match_categories(column, variable, faults)
            elif variable and variable.quantity and not cohort.raw_encounters.is_converted:
                if (
                    variable.is_binary
                    and column.has_nulls()
                    and cohort.raw_encounters.has_column(column.name)
                ):
                    answers = cohort.raw_encounters.read_variable(column.name, YES_NO, _KEY)
                    column = column.fill_null((answers == "yes").cast(pl.Float64))
                if cohort.input_schema is not None:
                    faults |= _find_malformed_numbers(cohort, column)
                units = _read_units(cohort, column.name)
                yield _convert_numbers(column, units, variable.quantity, faults, steps)


def _read_units(cohort: Cohort, name: str) -> pl.Series:
    """Return the unit written in each cell of the variable `name`, or null."""
    raw_table, column = cohort.raw_encounters, name.removesuffix(SECOND_NUMBER)
    if (
        raw_table.is_converted
        or not raw_table.has_column(column)
        or are_plain_numbers(raw_table.get_cells(column, _KEY))
    ):
        return pl.Series("unit", dtype=pl.String).clear(len(cohort))
    return raw_table.parse_results(name, _KEY, "unit").to_series()


def _find_malformed_numbers(cohort: Cohort, column: pl.Series) -> dict[int, str]:
    """Return a fault, by encounter index, for each null in `column` that is a mistyped number."""
    if not column.has_nulls() or not cohort.raw_encounters.has_column(column.name):
        return {}
    cells = cohort.raw_encounters.read_text(column.name, _KEY)
    return {
        row: f"The variable {column.name!r} is {cells[row]!r}, which is not a number. Correct it."
        for row in (column.is_null() & cells.str.contains(MALFORMED_NUMBER)).arg_true()
    }


def _convert_numbers(
    column: pl.Series,
    units: pl.Series,
    quantity: Quantity,
    faults: dict[int, str],
    steps: list[FlowStep],
) -> pl.Series:
    values = column.to_numpy(writable=True)
    for unit in units.unique() if units.count() else [None]:
        rows = np.flatnonzero(units.eq_missing(unit)) if units.count() else np.arange(len(values))
        converted = quantity.convert_values(values[rows], unit)
        for row in rows[converted.is_invalid & ~converted.is_entry_error].tolist():
            faults[row] = "The variable " + quantity.describe_invalid(values[row], unit)
        is_dropped = converted.is_missing | converted.is_entry_error
        values[rows] = np.where(is_dropped, np.nan, converted.values)
        for cause, mask in (
            (_MISSING_CODE, converted.is_missing),
            (_IMPLAUSIBLE, converted.is_entry_error),
        ):
            reason = f"cells of {column.name!r} hold {cause}, and count as missing"
            steps.append(FlowStep("variables", reason, int(mask.sum()), "note"))
    return pl.Series(column.name, values, nan_to_null=True)


def _match_categories(
    column: pl.Series, variable: VariableSchema, faults: dict[int, str]
) -> pl.Series:
    matches = {text: variable.vocabulary.match(text) for text in column.drop_nulls().unique()}
    for category, match in matches.items():
        if match is None and variable.is_recoded(category):
            cause = (
                f"The variable {column.name!r} is {category!r}, which may stand for one of the "
                f"training categories ({', '.join(variable.categories[:10])}). Spell it out."
            )
            faults.update(dict.fromkeys((column == category).arg_true().to_list(), cause))
    respelled = {text: match for text, match in matches.items() if match not in (None, text)}
    return column.replace(respelled) if respelled else column
