"""Checks of a request's fields, with messages for the clinician who filled them in.

In a file of many charts, a cell that cannot be used counts as missing and is reported in the
cohort flow. The sender of one chart can correct it, so that chart is refused instead.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.cohort.schema.quantity import Quantity
from chartfuse.cohort.schema.value_schema import VariableSchema
from chartfuse.cohort.table_rules import ENCOUNTERS
from chartfuse.cohort.variables import CATEGORY, NUMBER, YES_NO, read_variable
from chartfuse.parsing.conventions import Conventions, InvalidCellError
from chartfuse.parsing.results import MALFORMED_NUMBER, is_missing_marker, parse_results
from chartfuse.parsing.text import NO, YES
from chartfuse.readers.requests.schemas import RequestMeasurement, format_cell
from chartfuse.runtime.errors import InputError, quote_cell

type Location = tuple[str | int, ...]
_PLAIN_NUMBER = re.compile(r"-?\d{1,15}(\.\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"(?<![\d.,])([1-9]\d{0,2})([.,])(\d{3})(?![\d.,])")
_MAX_LISTED_CATEGORIES = 10


class FieldProblem(NamedTuple):
    """Why the field at `location`, such as ("measurements", 0, "value"), cannot be used."""

    location: Location
    message: str

    def __str__(self) -> str:
        return ": ".join(filter(None, [".".join(map(str, self.location)), self.message]))


class InvalidFieldsError(InputError):
    """A request has `problems`."""

    def __init__(self, problems: Sequence[FieldProblem]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


class _Cell(NamedTuple):
    """The `text` of a field that should hold a number. Blank text stands for a missing value."""

    text: str
    value: float | None = None
    unit: str | None = None
    ambiguity: str | None = None

    @property
    def is_unparsed(self) -> bool:
        return bool(self.text) and self.value is None

    def describe_unparsed(self) -> str:
        return self.ambiguity or f"{quote_cell(self.text)} is not a number. Check the digits."


@dataclass(frozen=True)
class FieldChecker:
    """Finds the fields that a model with the input `schema` cannot use.

    `conventions` are those of the model's layout. If `is_strict`, as for a chart that is typed by
    hand, it also refuses what is normal in a data feed: words for a numeric test, codes for a
    missing value, and an artifact among a test's plausible results.
    """

    schema: InputSchema
    conventions: Conventions
    is_strict: bool
    spellings: Mapping[str, Mapping[str, str]]
    """By variable, how messages spell its categories."""

    def check_variables(self, variables: Mapping[str, Any]) -> Iterator[FieldProblem]:
        """Yield the problems of `variables`, which are by the model's names."""
        schemas, kinds = self.schema.values.variables, self.schema.variable_kinds
        numbers = [name for name in variables if kinds[name] == NUMBER]
        cells = self._parse_cells([variables[name] for name in numbers], ENCOUNTERS)
        cell_by_name = dict(zip(numbers, cells, strict=True))
        for name, value in variables.items():
            variable = schemas.get(name) or VariableSchema(kind=kinds[name])
            if name in cell_by_name:
                message = self._check_number(cell_by_name[name], variable)
            else:
                message = (
                    None if value is None else self._check_category(name, str(value), variable)
                )
            if message:
                yield FieldProblem(("variables", name), message)

    def check_measurements(self, rows: Mapping[int, RequestMeasurement]) -> list[FieldProblem]:
        """Return the problems of `rows`, which are by their index in the request."""
        values, lows, highs = (
            self._parse_cells([getattr(row, field) for row in rows.values()], "measurements")
            for field in ("value", "low", "high")
        )
        messages: dict[tuple[int, str], str] = {}
        groups: dict[tuple[str, str | None], dict[int, _Cell]] = defaultdict(dict)
        for (index, row), cell, low, high in zip(rows.items(), values, lows, highs, strict=True):
            # "5 h" beside a unit is flagged as high, and is not in hours.
            unit = row.unit if cell.unit in (None, "h") and row.unit else cell.unit
            groups[row.name.strip(), (unit or "").strip() or None][index] = cell
            messages |= {(index, field): text for field, text in self._check_range(low, high)}
        implausible: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
        counts: Counter[str] = Counter()
        for (name, stated_unit), cells in groups.items():
            quantity, unit = self.schema.values.measurements.resolve_test(name, stated_unit)
            for index, cell in cells.items():
                if self.is_strict and not name:
                    messages[index, "name"] = "Name the test, or remove this row."
                elif cell.value is None and (text := self._check_text_result(cell, quantity)):
                    messages[index, "value"] = text
            numbers = {index: x.value for index, x in cells.items() if x.value is not None}
            counts[quantity.name] += len(numbers)
            for index, field, text in self._check_values(quantity, unit, numbers):
                implausible[quantity.name][index, field] = text
        for name, found in implausible.items():
            # As in a file, a minority of a test's results is left out as artifacts.
            if self.is_strict or 2 * len(found) >= counts[name]:
                messages |= found
        order = list(RequestMeasurement.model_fields)
        keys = sorted(messages, key=lambda key: (key[0], order.index(key[1])))
        return [FieldProblem(("measurements", *key), messages[key]) for key in keys]

    def _check_number(self, cell: _Cell, variable: VariableSchema) -> str | None:
        if cell.is_unparsed:
            is_answer = variable.is_binary and cell.text.lower() in (*YES, *NO)
            return None if is_answer else cell.describe_unparsed()
        if cell.value is None or variable.quantity is None:
            return None
        problems = self._check_values(variable.quantity, cell.unit, {0: cell.value})
        return next((message for *_, message in problems), None)

    def _check_category(self, name: str, text: str, variable: VariableSchema) -> str | None:
        if variable.vocabulary.match(text.strip().lower()):  # The usual case needs no parser.
            return None
        cells = pl.Series([text.strip()])
        category = read_variable(cells, variable.kind, self.conventions)[0]
        if variable.kind == YES_NO and category is None and not is_missing_marker(cells)[0]:
            return f"{quote_cell(text)} is neither yes nor no."
        if variable.kind != CATEGORY or category is None or variable.vocabulary.match(category):
            return None
        if not variable.is_recoded(category) and not (self.is_strict and variable.is_closed):
            return None
        spellings = self.spellings.get(name, {})
        choices = [spellings.get(x, x) for x in variable.categories[:_MAX_LISTED_CATEGORIES]]
        suffix = ", ..." if len(choices) < len(variable.categories) else "."
        return f"The model does not know {quote_cell(text)}. It knows: {', '.join(choices)}{suffix}"

    def _check_text_result(self, cell: _Cell, quantity: Quantity) -> str | None:
        if not cell.text:
            return "Enter the result, or remove this row." if self.is_strict else None
        words = self.schema.values.measurements.words.get(quantity.name, ())
        if cell.text.lower() in map(str.lower, words):
            return None
        is_numeric = bool(quantity.scales)
        is_malformed = bool(re.match(MALFORMED_NUMBER, cell.text))
        if self.is_strict:
            is_refused = is_numeric or is_malformed
        else:  # A test with text results in training may have others, such as "3+" or "5-10".
            is_refused = is_numeric and (is_malformed or (not words and cell.text[0].isdigit()))
        return cell.describe_unparsed() if is_refused or cell.ambiguity else None

    def _check_range(self, low: _Cell, high: _Cell) -> Iterator[tuple[str, str]]:
        for field, cell in (("low", low), ("high", high)):
            # The normal result of a feed's qualitative test is a word, such as "negative".
            if cell.is_unparsed and (self.is_strict or any(map(str.isdigit, cell.text))):
                yield field, cell.describe_unparsed()
        if self.is_strict and None not in (low.value, high.value) and low.value > high.value:  # type: ignore[operator]
            yield "high", f"The normal range ends below its start, {low.text}."

    def _check_values(
        self, quantity: Quantity, unit: str | None, values: Mapping[int, float]
    ) -> Iterator[tuple[int, str, str]]:
        """Yield the index, the field and the message for each of `values` that cannot be used."""
        converted = quantity.convert_values(np.array([*values.values()], dtype=float), unit)
        known_units = [x for scale in quantity.scales if (x := scale.unit or scale.inferred_unit)]
        is_wrong_unit = bool(unit and known_units and not quantity.accepts_unit(unit))
        is_refused = converted.is_invalid | (self.is_strict and is_wrong_unit)
        if self.is_strict:
            lows = [scale.low for scale in quantity.scales]
            is_nonnegative = bool(lows) and all(low is not None and low >= 0 for low in lows)
            is_refused |= converted.is_missing | (is_nonnegative & (converted.values < 0))
        if not is_refused.any():
            return
        ranges = " or ".join(scale.format_range() for scale in quantity.scales)
        has_range = any(scale.low is not None for scale in quantity.scales)
        hint = f" Most patients in training had {ranges}." if has_range else ""
        for (index, value), is_flagged in zip(values.items(), is_refused, strict=True):
            if is_flagged and unit and is_wrong_unit:
                known = " or ".join(known_units)
                subject = f"{quote_cell(unit)} is not a unit of {quantity.name}"
                yield index, "unit", f"{subject} that converts to {known}.{hint}"
            elif is_flagged:
                subject = f"{value:g} {unit or ''}".strip()
                yield index, "value", f"{subject} is not plausible for {quantity.name}.{hint}"

    def _parse_cells(self, fields: Sequence[Any], table: str) -> list[_Cell]:
        """Return the JSON values `fields`, parsed by the model's rule for `table`."""
        conventions = self.schema.get_rule(table).complete_conventions(self.conventions)
        texts = [(format_cell(field) or "").strip() for field in fields]
        marks = "" if conventions.decimal else ","
        if self.is_strict:  # A person who types 1,250 or 1.250 does not know the model's rule.
            has_comma = conventions.decimal == "," or any("," in text for text in texts)
            marks = ".," if has_comma else ","
        cells = {text: _parse_simple_cell(text, marks, conventions) for text in set(texts)}
        if self.is_strict:  # Typed by hand, 4l is more likely 41 than a 4 that is flagged as low.
            cells |= {text: _Cell(text) for text in cells if re.fullmatch(r"[\d.,]+l", text)}
        if others := [text for text, cell in cells.items() if cell is None]:
            cells |= _parse_irregular_cells(others, conventions)
        return [cells[text] or _Cell(text) for text in texts]


def _parse_simple_cell(text: str, ambiguous_marks: str, conventions: Conventions) -> _Cell | None:
    """Return `text` if it is blank, ambiguous or a plain number, which need no slow parser."""
    if (match := _AMBIGUOUS_NUMBER.search(text)) and match[2] in ambiguous_marks:
        readings = match[1] + match[3], format_cell(float(f"{match[1]}.{match[3]}"))
        ambiguity = "{!r} can be read in two ways. Write {} or {}.".format(match[0], *readings)
        return _Cell(text, ambiguity=ambiguity)
    if _PLAIN_NUMBER.fullmatch(text) and not (match and conventions.decimal == ","):
        return _Cell(text, float(text))
    return None if text else _Cell("")


def _parse_irregular_cells(texts: list[str], conventions: Conventions) -> dict[str, _Cell]:
    cells = pl.Series(texts)
    conventions = replace(conventions, decimal=conventions.decimal or ".")
    try:
        results = parse_results(cells, conventions, ("value", "unit"))
    except InvalidCellError:
        return {text: _Cell("") for text in texts}  # The cohort's builder reports that cell.
    return {
        text: _Cell("") if is_missing else _Cell(text, *result)
        for text, result, is_missing in zip(
            texts, results.iter_rows(), is_missing_marker(cells), strict=True
        )
    }
