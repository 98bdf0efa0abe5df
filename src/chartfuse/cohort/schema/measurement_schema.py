"""The tests that a model knows, with their units and text results."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from chartfuse.cohort.event_spans import SPAN, expand_events, get_spans, merge_spans, take_events
from chartfuse.cohort.schema.quantity import MISSING_CODES, PatientExtremes, Quantity
from chartfuse.cohort.schema.vocabulary import Vocabulary, group_patients
from chartfuse.parsing.analytes import find_analyte, find_synonym
from chartfuse.parsing.results import MALFORMED_NUMBER, restate_result
from chartfuse.parsing.spelling import normalize_category, normalize_name
from chartfuse.parsing.units import Conversion, normalize_unit

_NAME_WITH_UNIT = re.compile(r"(.+?) *[(\[](.+)[)\]]")
_MAX_ENTRY_ERRORS = 2
"""More implausible results than this, and no other, suggest a unit and not a typing error."""


class ConvertedMeasurements(NamedTuple):
    """A table of measurements as a model reads it, with the counts of dropped and unknown rows."""

    table: pl.DataFrame
    faults: dict[int, str]
    """By encounter index, the reason why its chart cannot be used."""
    missing_count: int
    artifact_count: int
    unknown_count: int


class MeasurementSchema(BaseModel, frozen=True):
    """The known `tests` by name, and the known `words` among the results of each."""

    tests: dict[str, Quantity] = {}
    words: dict[str, list[str]] = {}
    is_verbatim: bool = False
    """Whether unmatched names and text keep their spelling, as version 1 models require."""

    @classmethod
    def fit(cls, measurements: pl.DataFrame, patients: pl.Series) -> Self:
        """Return the schema of the table `measurements`, whose rows belong to `patients`."""
        table = measurements.select("name", "unit", "value", "text", patient=patients)
        value = pl.when(~pl.col("value").is_in(MISSING_CODES)).then("value")
        extremes = (
            table.with_columns(value, is_numeric=pl.col("value").is_not_null())
            .group_by("name", "unit", "patient")
            .agg(pl.col("is_numeric").any(), minimum=pl.min("value"), maximum=pl.max("value"))
        )
        patients_by_name = group_patients(extremes["name"], extremes["patient"])
        names = Vocabulary.fit(patients_by_name, normalize_name)
        matches = {
            name: names.match(name) or find_synonym(name, names.spellings)
            for name in patients_by_name
        }
        known_name = pl.col("name").replace_strict(matches, default=None, return_dtype=pl.String)
        samples: dict[str, dict[str | None, PatientExtremes]] = {
            name: {} for name in names.spellings
        }
        numeric = extremes.filter("is_numeric").with_columns(known_name).drop_nulls("name")
        for (name, unit), part in numeric.group_by("name", "unit"):
            sides = part.select("minimum", "maximum").drop_nulls()
            samples[name][unit] = PatientExtremes(*(side.to_numpy() for side in sides))
        textual = (
            table.filter(pl.col("value").is_null()).with_columns(known_name).drop_nulls("name")
        )
        words = {
            name: Vocabulary.fit(group_patients(part["text"], part["patient"]), normalize_category)
            for (name,), part in textual.group_by("name")
        }
        return cls(
            tests={name: Quantity.fit(name, by_unit) for name, by_unit in samples.items()},
            words={name: words[name].spellings for name in sorted(words) if words[name].spellings},
        )

    def apply(self, measurements: pl.DataFrame) -> ConvertedMeasurements:
        """Return `measurements` with the known names, units and words."""
        groups = (
            measurements.select("name", "unit")
            .with_row_index()
            .group_by("name", "unit")
            .agg("index")
            .sort("name", "unit")
        )
        values = measurements["value"].to_numpy()
        has_text = measurements["text"].is_not_null().to_numpy()
        is_missing, is_invalid, is_entry_error = np.zeros((3, len(values)), dtype=bool)
        edits, unknown_count = _CellEdits(measurements), 0
        for name, unit, members in zip(*groups, strict=True):
            indices = members.to_numpy()
            quantity, effective_unit = self.resolve_test(name, unit)
            unknown_count += 0 if quantity.name in self.tests else len(indices)
            converted = quantity.convert_values(values[indices], effective_unit)
            is_missing[indices] = converted.is_missing & ~has_text[indices]
            is_invalid[indices] = converted.is_invalid
            is_entry_error[indices] = converted.is_entry_error
            if quantity.name != name:
                edits.set_cells("name", indices, quantity.name)
            # A row that cannot be used keeps its unit, so that `apply` is idempotent.
            valid = indices[~converted.is_invalid]
            if converted.conversion != Conversion():
                edits.set_cells(
                    "value",
                    valid,
                    pl.Series(converted.values[~converted.is_invalid], nan_to_null=True),
                )
                for limit in ("low", "high"):
                    limits = measurements[limit].gather(valid)
                    factor, offset = converted.conversion
                    edits.set_cells(limit, valid, (limits * factor + offset).round_sig_figs(12))
            is_respelled = self.is_verbatim and (unit or "").lower() == converted.unit
            if converted.unit != unit and not is_respelled:
                edits.set_cells("unit", valid[~np.isnan(values[valid])], converted.unit)
            if len(textual := valid[has_text[valid]]):
                results = measurements.select("text", "value")[textual]
                edits.set_cells(
                    "text", textual, self._match_texts(quantity.name, results, converted.conversion)
                )
        table = edits.apply()
        if SPAN in table.columns and is_invalid.any():
            # A prediction either ignores an invalid result or is refused, by its other results.
            is_artifact, names = is_invalid, table["name"]
            rows = merge_spans(*get_spans(table.filter(is_invalid)))
            suspects = measurements.filter(names.is_in(names.filter(is_invalid).implode()))
            charts = self.apply(expand_events(take_events(suspects, rows)))
            faults = {int(rows[index]): cause for index, cause in charts.faults.items()}
        else:
            is_artifact = _find_artifacts(table, is_invalid, is_entry_error, is_missing)
            faults = self._describe_invalid(measurements.filter(is_invalid & ~is_artifact))
        if (is_dropped := is_missing | is_artifact).any():
            table = table.filter(~is_dropped)
        missing_count, artifact_count = int(is_missing.sum()), int(is_artifact.sum())
        return ConvertedMeasurements(table, faults, missing_count, artifact_count, unknown_count)

    def _describe_invalid(self, results: pl.DataFrame) -> dict[int, str]:
        """Return a fault for each encounter index among the invalid `results`."""
        causes = results.sort("name", "value", "unit").unique("row", keep="first")
        return {
            row: "The measurement " + quantity.describe_invalid(value, effective_unit)
            for row, name, value, unit in causes.select("row", "name", "value", "unit").iter_rows()
            for quantity, effective_unit in [self.resolve_test(name, unit)]
        }

    def find_malformed_numbers(self, measurements: pl.DataFrame) -> dict[int, str]:
        """Return a fault, by encounter index, for each mistyped result of a numeric test.

        `measurements` is an output of `apply`.
        """
        is_malformed = pl.col("value").is_null() & pl.col("text").str.contains(MALFORMED_NUMBER)
        rows = expand_events(measurements.filter(is_malformed)).select("row", "name", "text")
        return {
            row: f"The measurement {name!r} is {text!r}, which is not a number. Correct it."
            for row, name, text in rows.iter_rows()
            if name in self.tests
            and self.tests[name].scales
            and text not in self.words.get(name, ())
        }

    def resolve_test(self, name: str, unit: str | None) -> tuple[Quantity, str | None]:
        """Return the test `name` and its `unit`, which may be in brackets: "Lactate (mmol/L)"."""
        if known_name := self._match_name(name, self._names):
            return self.tests[known_name], unit
        if match := _NAME_WITH_UNIT.fullmatch(name):
            known_name = self._match_name(match[1], self._names)
            # The unit must convert, since "Neutrophils (%)" is not the count "Neutrophils".
            if known_name and self.tests[known_name].accepts_unit(match[2]):
                return self.tests[known_name], unit or match[2]
            if quantity := self._find_by_stem(match[1], match[2]):
                return quantity, unit or match[2]
        if unit and (quantity := self._find_by_stem(name, unit)):
            return quantity, unit
        return Quantity(name=name if self.is_verbatim else name.lower()), unit

    def _match_name(self, name: str, names: Vocabulary) -> str | None:
        """Return the one of `names` that is a spelling or a synonym of `name`, or None."""
        synonym_candidates = () if self.is_verbatim else names.spellings
        return names.match(name) or find_synonym(name, synonym_candidates)

    def _find_by_stem(self, stem: str, unit: str) -> Quantity | None:
        """Return the test named `stem` and a unit in brackets to which `unit` converts, or None."""
        tests = self._tests_by_stem.get(self._match_name(stem, self._stems) or "", {})
        for known_unit, quantity in tests.items():
            if normalize_unit(known_unit) == normalize_unit(unit):
                return quantity
        for known_unit, quantity in tests.items():
            if find_analyte(stem).find_conversion(unit, known_unit) and quantity.accepts_unit(unit):
                return quantity
        return None

    def _match_texts(self, name: str, results: pl.DataFrame, conversion: Conversion) -> pl.Series:
        """Return the known spelling of the `text` of each of `results` of the test `name`."""
        words = Vocabulary(self.words.get(name, ()), normalize_category)
        bounds = self._bounds.get(name, {})

        def match_text(text: str, value: float | None) -> str:
            if self.is_verbatim and conversion == Conversion() and text.lower() in words.spellings:
                return text
            if value is None:
                return words.match(text) or (text if self.is_verbatim else text.lower())
            restated = restate_result(text, conversion, value)
            return bounds.get(restated, restated)

        distinct = results.unique("text")
        matches = [match_text(*result) for result in distinct.iter_rows()]
        return results["text"].replace_strict(distinct["text"], matches, return_dtype=pl.String)

    @cached_property
    def _names(self) -> Vocabulary:
        return Vocabulary(self.tests, normalize_name)

    @cached_property
    def _stems(self) -> Vocabulary:
        return Vocabulary(self._tests_by_stem, normalize_name)

    @cached_property
    def _tests_by_stem(self) -> Mapping[str, dict[str, Quantity]]:
        """The tests with a name such as "Lactate (mmol/L)", by "Lactate" and then by "mmol/L"."""
        tests: dict[str, dict[str, Quantity]] = {}
        for match in filter(None, map(_NAME_WITH_UNIT.fullmatch, self.tests)):
            tests.setdefault(match[1], {})[match[2]] = self.tests[match[0]]
        return tests

    @cached_property
    def _bounds(self) -> Mapping[str, dict[str, str]]:
        """By test, the spelling that a version 1 model saved for each bound, such as "< 0,01"."""
        return {
            name: {restate_result(word, Conversion()): word for word in words}
            for name, words in self.words.items()
            if self.is_verbatim
        }


class _CellEdits:
    """Assignments to cells of `table`, collected so that each column is copied at most once."""

    def __init__(self, table: pl.DataFrame) -> None:
        self._table = table
        self._pending: dict[str, list[tuple[np.ndarray, pl.Series]]] = {}

    def set_cells(self, column: str, indices: np.ndarray, cells: pl.Series | str | None) -> None:
        if not isinstance(cells, pl.Series):
            cells = pl.repeat(cells, len(indices), dtype=pl.String, eager=True)
        if not cells.equals(self._table[column].gather(indices)):
            self._pending.setdefault(column, []).append((indices, cells))

    def apply(self) -> pl.DataFrame:
        columns = []
        for name, edits in self._pending.items():
            indices, cells = zip(*edits, strict=True)
            sources = np.arange(len(self._table), dtype=np.uint32)
            targets = np.concatenate(indices)
            sources[targets] = len(sources) + np.arange(len(targets))
            columns.append(pl.concat([self._table[name], *cells]).gather(sources))
        return self._table.with_columns(columns)


def _find_artifacts(
    table: pl.DataFrame, is_invalid: np.ndarray, is_entry_error: np.ndarray, is_missing: np.ndarray
) -> np.ndarray:
    """Return the invalid rows that are entry errors, or a minority of their chart's test."""
    is_artifact = np.zeros(len(table), dtype=bool)
    if is_invalid.any():
        invalid, error = pl.col("is_invalid"), pl.col("is_error")
        is_minority = 2 * invalid.sum() < pl.len()
        is_consistent = invalid.all() & (pl.col("value").n_unique() > _MAX_ENTRY_ERRORS)
        artifacts = (
            table.select("row", "name", "value", is_invalid=is_invalid, is_error=is_entry_error)
            .with_row_index()
            .filter(~is_missing, pl.col("row").is_in(pl.col("row").filter(invalid).implode()))
            .drop_nulls("value")
            .filter(invalid & (is_minority | (error & ~is_consistent)).over("row", "name"))
        )
        is_artifact[artifacts["index"].to_numpy()] = True
    return is_artifact
