"""A column of the encounters table as a number, a category or a yes/no variable."""

import polars as pl

from chartfuse.parsing.conventions import Conventions
from chartfuse.parsing.results import (
    SPECIAL_MISSING,
    is_missing_marker,
    parse_results,
    read_numbers,
)
from chartfuse.parsing.text import NO, YES, is_null_text, read_short_text

NUMBER, CATEGORY, YES_NO = "number", "category", "yes/no"
SECOND_NUMBER = " (second number)"
"""The suffix that names the variable made of the 80 in a column of cells such as 120/80."""
_MAX_WORD_FRACTION = 0.2
_MIN_DISTINCT_NUMBERS = 10
_LEADING_ZERO = r"^0\d+$"
_ANSWERS = dict.fromkeys(YES, "yes") | dict.fromkeys(NO, "no")
_ANY_MARK = Conventions(decimal=".")
"""For type inference, where an ambiguous number is a number under either mark."""


def infer_variable_kind(cells: pl.Series) -> str:
    """Return NUMBER, CATEGORY or YES_NO for the text `cells`.

    Numbers may have units, bounds and flags, and missing-value markers or a few words among them.
    """
    if are_plain_numbers(cells):
        return CATEGORY if cells.str.contains(_LEADING_ZERO).any() else NUMBER
    words = read_short_text(cells)
    words = words.filter(~is_missing_marker(words)).str.to_lowercase()
    if words.is_empty():
        return NUMBER
    spellings = set(words.unique())
    if spellings <= _ANSWERS.keys() and not spellings <= {"0", "1"} and spellings != {"f"}:
        return YES_NO
    if words.str.contains(_LEADING_ZERO).any():
        return CATEGORY
    return NUMBER if _are_mostly_numbers(words) else CATEGORY


def has_number_pairs(cells: pl.Series) -> bool:
    """Return whether most numbers among the text `cells` are pairs, such as 120/80."""
    if not cells.str.contains(r"\d ?[/:]").any():
        return False
    results = parse_results(cells, _ANY_MARK, ("value", "second"))
    return 2 * results["second"].count() > results["value"].count()


def read_variable(cells: pl.Series, kind: str, conventions: Conventions) -> pl.Series:
    """Return `cells` as Float64 if `kind` is NUMBER, else as lower-case text.

    A cell that does not fit `kind` is null. `conventions` give the decimal mark.
    """
    if kind == NUMBER:
        return read_numbers(cells, conventions)
    words = read_short_text(cells).str.to_lowercase()
    if kind == YES_NO:
        answers = words.str.strip_suffix(".0")
        return answers.replace_strict(_ANSWERS, default=None, return_dtype=pl.String)
    is_missing = is_null_text(words) | words.str.contains(SPECIAL_MISSING)
    normalized = words.set(is_missing, None).str.normalize("NFKC")
    return normalized.str.replace(r"^(\d+)\.0$|^([^.]+)\.$", "${1}${2}")


def find_unparsed_cells(cells: pl.Series, values: pl.Series) -> list[int]:
    """Return the indices of the `cells` that are not empty but are null in `values`."""
    if values.null_count() == cells.null_count():
        return []
    return (values.is_null() & ~is_null_text(read_short_text(cells))).arg_true().to_list()


def are_plain_numbers(cells: pl.Series) -> bool:
    """Return whether every non-null value of `cells` can be cast to a number."""
    return cells.cast(pl.Float64, strict=False).null_count() == cells.null_count()


def _are_mostly_numbers(words: pl.Series) -> bool:
    if 2 * words.str.contains(r"\d").sum() < len(words):
        return False
    results = parse_results(words, _ANY_MARK).with_columns(cell=words)
    # "5 east" is a ward and "3c" is a stage, but "37c" is a temperature.
    is_number = (
        pl.col("value").is_not_null()
        & pl.col("comment").is_null()
        & ~pl.col("cell").str.contains(r"^\d ?[cdfhjlns]$")
    )
    numbers, others = results.filter(is_number), results.filter(~is_number)
    distinct_count = numbers["value"].n_unique()
    if not numbers["bound"].has_nulls() and distinct_count < results["cell"].n_unique():
        return False  # bands, such as "<65" and ">=65"
    if len(others) <= max(_MAX_WORD_FRACTION * len(words), 1 if len(words) > 2 else 0):
        return True
    # A few recurring words among many distinct numbers are reasons for a missing value.
    return distinct_count >= max(_MIN_DISTINCT_NUMBERS, 4 * others["cell"].n_unique())
