"""The columns that a SQL expression reads, each cell parsed as the type that its use requires."""

from enum import StrEnum
from functools import cached_property

import polars as pl

from chartfuse.parsing.conventions import Conventions
from chartfuse.parsing.results import is_missing_marker, parse_results
from chartfuse.parsing.text import NO, YES, cast_to_text, read_short_text
from chartfuse.parsing.times import InvalidTimesError, read_times

ROW_INDEX = "__row"
DATE_PATTERN = (
    r"^(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{1,4}|\d\d?[- ]?[A-Za-z]{3,9}[- ]?\d\d"
    r"|[A-Za-z]{3,9}\.? \d\d?,? \d{4})"
)
_ANSWERS = dict.fromkeys(YES, True) | dict.fromkeys(NO, False)
_CATEGORY_NAMES = r"(?i)^(?:none|n[cdrs])$"
"""Missing among numbers, but also a category: no insurance, or North Carolina."""
_MIN_SERIAL_DATE = 25_000
_STRICT_MARGIN = 1e-9
_FAR_DISTANCE = 1e9


class ColumnView(StrEnum):
    """A way to read a column. Each value is the name of a property of `Operand`."""

    NUMBER = "number"
    NEAR = "near"
    FAR = "far"
    TIME = "time"
    TEXT = "text"
    PRESENT = "present"
    BOOLEAN = "boolean"
    CELL_TYPE = "cell_type"


class Operand:
    """One column. Every view has a value for each distinct cell, and null where it does not fit.

    Args:
        cells: The column, of any type.
        conventions: How ambiguous numbers and dates are read.
    """

    def __init__(self, cells: pl.Series, conventions: Conventions) -> None:
        self.name = cells.name
        self._cells = cells if cells.dtype.is_numeric() else cast_to_text(cells)
        self._conventions = conventions
        self._distinct = self._cells.unique(maintain_order=True)

    def read(self, view: ColumnView) -> pl.Series:
        """Return `view` for each row. Raises InvalidCellError for an ambiguous number or date."""
        return getattr(self, view).gather(self._indices)

    @cached_property
    def text(self) -> pl.Series:
        """The trimmed text."""
        return read_short_text(self._distinct)

    @cached_property
    def present(self) -> pl.Series:
        """The text, and null for a marker of a missing value."""
        is_missing = is_missing_marker(self.text) & ~self.text.str.contains(_CATEGORY_NAMES)
        return self.text.set(is_missing.fill_null(True), None)

    @cached_property
    def boolean(self) -> pl.Series:
        """True for yes and False for no, in any of their spellings."""
        answers = self.text.str.to_lowercase()
        return answers.replace_strict(_ANSWERS, default=None, return_dtype=pl.Boolean)

    @cached_property
    def number(self) -> pl.Series:
        """The number, the limit of a bound, or 1 for yes and 0 for no."""
        return self._results["value"].fill_null(self.boolean.cast(pl.Float64))

    @cached_property
    def has_bounds(self) -> bool:
        """Whether any cell is a bound, such as <0.04."""
        return bool((self._direction != 0).any())

    @cached_property
    def near(self) -> pl.Series:
        """Of the values that a bound allows, the nearest to its limit."""
        is_strict = self._results["bound"].is_in(["<", ">"]).fill_null(False).cast(pl.Float64)
        margin = self.number.abs().clip(_STRICT_MARGIN) * _STRICT_MARGIN
        return self.number + self._direction * is_strict * margin

    @cached_property
    def far(self) -> pl.Series:
        """The opposite end of a bound. A result below a positive limit is still positive."""
        far = self.number + self._direction * _FAR_DISTANCE
        is_below_positive = (self._direction < 0) & (self.number > 0)
        return (self.number * _STRICT_MARGIN).zip_with(is_below_positive.fill_null(False), far)

    @cached_property
    def time(self) -> pl.Series:
        """The time, with a date-only value as the start of its day."""
        try:
            return read_times(self.text, self._conventions).earliest
        except InvalidTimesError as error:
            mistyped = error.cells.filter(error.cells.str.contains(DATE_PATTERN))
            if len(mistyped):
                raise InvalidTimesError(mistyped) from None
            times = self.text.set(self.text.is_in(error.cells.implode()).fill_null(False), None)
            return read_times(times, self._conventions).earliest

    @cached_property
    def cell_type(self) -> pl.Series:
        """The type of each cell: "time", "number", "serial" (either of those) or "text"."""
        text, number = pl.col("text"), pl.col("number")
        cell_type = (
            pl.when(text.str.contains(DATE_PATTERN))
            .then(pl.lit("time"))
            .when(number.is_null() | text.str.contains(r"^\d{16,}$"))  # beyond a float's digits
            .then(pl.lit("text"))
            .when(number >= _MIN_SERIAL_DATE)
            .then(pl.lit("serial"))
            .otherwise(pl.lit("number"))
        )
        cells = pl.DataFrame({"text": self.present, "number": self._results["value"]})
        return cells.select(pl.when(text.is_not_null()).then(cell_type)).to_series()

    @cached_property
    def _results(self) -> pl.DataFrame:
        """The parsed results. A pair of numbers, such as 120/80, has no single value."""
        cells = self._distinct if self._distinct.dtype.is_numeric() else self.text
        results = parse_results(cells, self._conventions, ("value", "second", "bound"))
        return results.with_columns(value=pl.when(pl.col("second").is_null()).then("value"))

    @cached_property
    def _direction(self) -> pl.Series:
        signs = {"<": -1.0, "<=": -1.0, ">": 1.0, ">=": 1.0}
        return self._results["bound"].replace_strict(signs, default=0.0, return_dtype=pl.Float64)

    @cached_property
    def _indices(self) -> pl.Series:
        indices = pl.int_range(len(self._distinct), dtype=pl.UInt32, eager=True)
        return self._cells.replace_strict(self._distinct, indices).cast(pl.UInt32)
