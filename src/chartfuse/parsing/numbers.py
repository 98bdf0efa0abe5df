"""Numerals with decimal commas and thousands separators. `results` parses what surrounds them."""

import polars as pl

from chartfuse.parsing.conventions import Conventions, InvalidCellError
from chartfuse.parsing.text import read_short_text

AMBIGUOUS_NUMERAL = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
EITHER_MARK = ".,"
"""A value of `Conventions.file_decimal`: the file may use either decimal mark."""
_MAX_MAGNITUDE = 1e30
"""Beyond any measurement. Larger values would overflow a mean or a 32-bit feature."""
_EXPONENT = r"(?:[eE][+-]?\d+)?$"
_FORMS = {
    ".": r"^[+-]?(?:\d*\.\d+|[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?)" + _EXPONENT,
    ",": r"^[+-]?(?:\d*,\d+|[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?)" + _EXPONENT,
}


def parse_numerals(cells: pl.Series, conventions: Conventions) -> pl.Series:
    """Return `cells` as Float64, null where a cell is anything but a bare numeral.

    Raises InvalidCellError if neither `conventions` nor the column decides what "1,234" means.
    """
    cast_values = cast_numbers(cells)
    irregular = cells.gather(find_irregular_cells(cells, cast_values, conventions))
    if irregular.is_empty():
        return cast_values
    distinct = irregular.unique(maintain_order=True)
    return cells.replace_strict(
        distinct, _parse_irregular(distinct, conventions), default=cast_values
    )


def cast_numbers(cells: pl.Series) -> pl.Series:
    """Return `cells` cast to Float64, null where the cast fails or the value is not finite."""
    values = cells.cast(pl.Float64, strict=False)
    in_range = values.is_between(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    return values if in_range.all() else values.set(~in_range, None)


def find_irregular_cells(
    cells: pl.Series, cast_values: pl.Series, conventions: Conventions
) -> pl.Series:
    """Return the indices of the `cells` for which `cast_values`, their cast, cannot be trusted."""
    if cells.dtype != pl.String:
        return pl.Series(dtype=pl.UInt32)
    if "," in (conventions.decimal or conventions.file_decimal or ""):
        return cells.is_not_null().arg_true()
    if cast_values.null_count() == cells.null_count():
        return pl.Series(dtype=pl.UInt32)
    indices = (cast_values.is_null() & cells.is_not_null()).arg_true()
    has_comma = cells.gather(indices).str.contains(r"\d,\d").any()
    return cells.is_not_null().arg_true() if has_comma else indices


def find_decimal_marks(cells: pl.Series) -> set[str]:
    """Return the decimal marks that `cells` show unambiguously."""
    unambiguous = cells.filter(~cells.str.contains(AMBIGUOUS_NUMERAL))
    return {mark for mark, form in _FORMS.items() if unambiguous.str.contains(form).any()}


def infer_decimal_mark(cells: pl.Series, separator: str) -> str | None:
    """Return `Conventions.file_decimal` for a delimited file with these `cells` and `separator`.

    Spreadsheets write semicolons in locales with a decimal comma, where 3.250 is 3250.
    """
    marks = find_decimal_marks(cells)
    if len(marks) == 1:
        return marks.pop()
    return EITHER_MARK if separator == ";" else None


def _parse_irregular(cells: pl.Series, conventions: Conventions) -> pl.Series:
    digits = read_short_text(cells).str.replace(r"^[−–]", "-")
    is_grouped = digits.str.contains(r"^[+-]?\d{1,3}(?:[ '’]\d{3})+(?:[.,]\d+)?$")
    digits = digits.str.replace_all(r"[ '’]", "").zip_with(is_grouped, digits)
    is_ambiguous = digits.str.contains(AMBIGUOUS_NUMERAL)
    has_decimal_comma = digits.str.contains(_FORMS[","]) & ~is_ambiguous
    if conventions.typed:
        is_ambiguous &= digits.str.contains(",")
    if is_ambiguous.any():
        mark = _choose_mark(cells.filter(is_ambiguous), find_decimal_marks(digits), conventions)
        has_decimal_comma |= is_ambiguous & (mark == ",")
    with_comma = digits.str.replace_all(".", "", literal=True).str.replace(",", ".")
    with_point = digits.str.replace_all(",", "").zip_with(digits.str.contains(_FORMS["."]), digits)
    return cast_numbers(with_comma.zip_with(has_decimal_comma, with_point))


def _choose_mark(ambiguous: pl.Series, column_marks: set[str], conventions: Conventions) -> str:
    """Return the decimal mark of `ambiguous` cells, such as 1,234 and 1.234."""
    if conventions.decimal:
        return conventions.decimal
    if len(column_marks) == 1:
        return column_marks.pop()
    with_commas = ambiguous.filter(ambiguous.str.contains(","))
    file_mark = None if column_marks else conventions.file_decimal
    if with_commas.is_empty() and file_mark in (None, "."):
        return "."
    if file_mark in (".", ",") and len(with_commas) == len(ambiguous):
        return file_mark
    raise InvalidCellError(
        (ambiguous if with_commas.is_empty() else with_commas)[0],
        "could hold a decimal mark or a thousands mark. "
        'Say which mark is the decimal one: decimal = "," or decimal = "." under [data].',
    )
