"""Dates and numbers that can be read in two ways.

In training, a column's other cells decide, and the decision is saved. At scoring, each cell is
read by that decision alone, and a cell that remains ambiguous makes its own chart invalid.
"""

from contextlib import suppress
from dataclasses import replace

import polars as pl

from chartfuse.parsing.conventions import (
    Causes,
    Conventions,
    InvalidCellError,
    describe_cells,
    locate_cell_errors,
)
from chartfuse.parsing.dates import INVALID_TIME_MESSAGE, parse_dates
from chartfuse.parsing.numbers import find_decimal_marks
from chartfuse.parsing.results import read_numbers
from chartfuse.parsing.text import cast_to_text
from chartfuse.parsing.times import InvalidTimesError, Times, read_times

_YEAR_LAST = r"^\s*(\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d))(\D|$)"
_SAMPLE_CELLS = 50_000
"""A longer column is searched for such dates only if a sample of this size has one."""
_DAY_ORDER_HINT = "Set day_first = true or false under [data], or with --set data.day_first=..."
_AMBIGUOUS_NUMBER = (
    "could have a decimal mark or a thousands mark, and the model's training data does not show "
    'which. Set decimal = "," or "." under [data], or with --set data.decimal=...'
)


def detect_day_first(cells: pl.Series, conventions: Conventions) -> bool | None:
    """Return the order in which the dates of `cells` are read, or None if it does not matter."""
    sample = cells.gather_every(len(cells) // _SAMPLE_CELLS + 1)
    if not (_find_year_last_dates(sample) and (texts := _find_year_last_dates(cells))):
        return None
    if conventions.day_first is not None:
        return conventions.day_first
    orders = []
    for day_first in (True, False):
        with suppress(InvalidCellError):
            if parse_dates(texts, day_first) == parse_dates(texts, None):
                orders.append(day_first)
    return orders[0] if len(orders) == 1 else None


def detect_decimal(cells: pl.Series, conventions: Conventions) -> str | None:
    """Return the decimal mark of the numbers in `cells`, or None if none of them has a comma."""
    if cells.dtype != pl.String or not cells.str.contains(",", literal=True).any():
        return None
    digits = cells.unique().str.extract(r"(\d[\d.,]*\d)").drop_nulls()
    if not digits.str.contains(",", literal=True).any():
        return None
    marks = find_decimal_marks(digits)
    mark = conventions.decimal or (marks.pop() if len(marks) == 1 else conventions.file_decimal)
    return mark if mark in (".", ",") else None


def find_ambiguous_numbers(
    frame: pl.DataFrame, column: str, conventions: Conventions, source: str, title: str = ""
) -> Causes:
    """Return the cells of `frame[column]` whose value depends on the decimal mark.

    A cell with points only counts where `conventions.file_decimal` is not the point. `source`
    and `title` name the table and the column in the messages.
    """
    if frame[column].dtype.is_numeric():
        return {}
    cells = cast_to_text(frame[column])
    marks = "," if conventions.file_decimal in (None, ".") else ",."
    if not (is_candidate := cells.str.contains(rf"\d[{marks}]\d{{3}}")).any():
        return {}
    candidates = cells.filter(is_candidate).unique()
    point, comma = (read_numbers(candidates, replace(conventions, decimal=mark)) for mark in ".,")
    causes = dict.fromkeys(candidates.filter(point.ne_missing(comma)), _AMBIGUOUS_NUMBER)
    return describe_cells(frame, cells, causes, source, title or column)


def resolve_dates(
    frame: pl.DataFrame, column: str, day_first: bool | None, source: str, title: str = ""
) -> tuple[pl.Series, Causes]:
    """Return `frame[column]` with dates such as 01/02/2024 in ISO 8601, each read independently.

    A date that is ambiguous under `day_first`, or contradicts it, becomes null and has a cause.
    """
    cells = frame[column]
    if not (texts := _find_year_last_dates(cells)):
        return cells, {}
    iso_dates: dict[str, str] = {}
    rejected = []
    for text in texts:
        try:
            iso_dates[text] = str(parse_dates([text], day_first)[0] or text)
        except InvalidCellError:
            rejected.append(text)
    days = cells.str.extract(_YEAR_LAST)
    iso_days = days.replace_strict(iso_dates, default=None, return_dtype=pl.String)
    resolved = (iso_days + cells.str.replace(_YEAR_LAST, "${2}")).zip_with(
        days.is_not_null(), cells
    )
    problem = (
        "could have the day or the month first, and the model's training data does not show which"
        if day_first is None
        else f"contradicts day_first = {str(day_first).lower()}, by which these dates are read"
    )
    causes = dict.fromkeys(cells.filter(days.is_in(rejected)), f"{problem}. {_DAY_ORDER_HINT}")
    return resolved.alias(column), describe_cells(frame, cells, causes, source, title or column)


def read_times_independently(
    frame: pl.DataFrame, column: str, conventions: Conventions, source: str, title: str = ""
) -> tuple[Times, Causes]:
    """Return the times of `frame[column]`, null where a cell is unreadable, however many are."""
    cells, causes = resolve_dates(frame, column, conventions.day_first, source, title)
    with locate_cell_errors(source, frame, column, title):
        try:
            return read_times(cells, conventions), causes
        except InvalidTimesError as error:
            text = cast_to_text(cells)
            unreadable = dict.fromkeys(error.cells, INVALID_TIME_MESSAGE)
            causes |= describe_cells(frame, text, unreadable, source, title or column)
            return read_times(text.clone().scatter(sorted(causes), None), conventions), causes


def _find_year_last_dates(cells: pl.Series) -> list[str]:
    if cells.dtype != pl.String:
        return []
    matches = cells.filter(cells.str.contains(r"^\s*\d\d?[-/.]"))
    return matches.str.extract(_YEAR_LAST).drop_nulls().unique().to_list() if len(matches) else []
