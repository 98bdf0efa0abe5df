"""The parser for a result or a variable: a number with its bound, unit and flag, or words."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np
import polars as pl

from chartfuse.parsing.conventions import Conventions, InvalidCellError
from chartfuse.parsing.numbers import (
    AMBIGUOUS_NUMERAL,
    cast_numbers,
    find_irregular_cells,
    parse_numerals,
)
from chartfuse.parsing.text import cast_to_text, is_missing_token, read_short_text
from chartfuse.parsing.units import Conversion, is_known_unit

FIELDS = pl.Schema(
    dict.fromkeys(("value", "second"), pl.Float64())
    | dict.fromkeys(("bound", "unit", "flag", "comment", "text"), pl.String())
)
SPECIAL_MISSING = r"(?i)^\.[a-z_]$"
"""The extended missing values of Stata and SAS."""
NUMBER_PAIR = r"^[<>=~]*[\d.]+[/:]([\d.]+)$"
"""The `text` of a result that has a `second` number, which is the group."""
MALFORMED_NUMBER = r"^[<>=+-]*[.,lIOo]*\d[\d.,lIOo]*$"
"""A result without a `value` that matches this is a mistyped number, such as 4..1 or 1O.5."""

_BOUNDS = {
    "<=": "<=|=<|≤|⩽|< ?or ?=|less than or equal to|at most|up to|or (?:less|fewer|under|below)",
    ">=": ">=|=>|≥|⩾|> ?or ?=|(?:greater|more) than or equal to|at least|"
    "(?:or|and) (?:more|greater|over|above|older)",
    "<": "<|(?:less|lower|fewer) than|below|under|lt|inf(?:[eé]rieure?|\\.)? [aà]|moins de",
    ">": ">|(?:greater|more|higher) than|above|over|gt|sup(?:[eé]rieure?|\\.)? [aà]|plus de",
    "~": "~|≈|approx(?:\\.|imately)?|about",
}
_ANY_BOUND = "|".join(_BOUNDS.values())
_FLAG = (
    r"\*+|!+|[↑↓]+|[*!]?(?:hh?|ll?|hi|lo|high|low|abn(?:ormal)?|normal|crit(?:ical)?|panic)[*!]*"
)
_LETTER_FLAGS = ("a", "aa", "n")
_NUMERAL = r"(?:\d{1,3}(?:[ '’]\d{3})+\b(?:[.,]\d+)?|[.,]?\d+(?:[.,]\d+)*\.?)(?:e[+-]?\d+)?"
_GRAMMAR = (
    rf"(?i)^(?:(?P<flag>{_FLAG}) |[*!↑↓]+)?(?:=|(?P<bound>{_ANY_BOUND}))? ?"
    rf"(?P<sign>[+-])? ?(?P<currency>[$€£])? ?(?P<value>[+-]?{_NUMERAL})"
    r"(?: ?(?P<separator>[/:]) ?(?P<second>[1-9]\d*(?:[.,]\d+)?))?"
    r"(?P<suffix>.*)$"
)
_SUFFIX_TOKEN = r"[(\[][^)\]]*[)\]](?!\S)|[*!↑↓]+(?!\d)|\S+?(?=[*!↑↓]*(?:[\s(]|$))"
_PARENTHESIZED = r"^([$€£]?) ?\(([$€£]?[\d.,' ]*\d)\)"
_TRAILING_MINUS = r"^([$€£]?[\d.,']*\d)-$"
_SUFFIX_FIELDS = dict.fromkeys(
    ("suffix", "suffix_bound", "unit", "suffix_flag", "comment"), pl.String
)


def parse_results(
    cells: pl.Series, conventions: Conventions, fields: Sequence[str] = tuple(FIELDS)
) -> pl.DataFrame:
    """Return a row for each of `cells`, with the columns `fields`. A missing result is all null.

    - `value`: the number, the limit of a bound, or the first of two numbers.
    - `second`: the 80 of "120/80".
    - `bound`: "<", "<=", ">", ">=" or "~". "LESS THAN 10" has "<", and "90+" has ">=".
    - `unit`, `flag`, `comment`: what follows the number, as in "5.0 mmol/L H (hemolyzed)".
    - `text`: the result for display, if it is more than `value`. A text result has only this.

    Raises InvalidCellError where a numeral is ambiguous under `conventions`.
    """
    cells = cells if cells.dtype.is_numeric() or cells.dtype == pl.String else cast_to_text(cells)
    cast_values = cast_numbers(cells)
    indices = find_irregular_cells(cells, cast_values, conventions)
    columns = {name: pl.Series(dtype=FIELDS[name]).clear(len(cells)) for name in fields}
    if len(indices):
        irregular = cells.gather(indices)
        distinct = irregular.unique(maintain_order=True)
        parsed = _parse_distinct(distinct, conventions)
        lookup = irregular.replace_strict(distinct, pl.int_range(len(distinct), eager=True))
        rows = pl.Series(dtype=pl.UInt32).clear(len(cells)).scatter(indices, lookup.cast(pl.UInt32))
        columns |= {name: parsed[name].gather(rows) for name in fields if parsed[name].count()}
    if "value" in columns:
        columns["value"] = columns["value"].fill_null(cast_values) if len(indices) else cast_values
    return pl.DataFrame(columns)


def read_numbers(cells: pl.Series, conventions: Conventions) -> pl.Series:
    """Return the `value` of `parse_results` for `cells` under `conventions`."""
    return parse_results(cells, conventions, ("value",)).to_series().alias(cells.name)


def is_missing_marker(words: pl.Series) -> pl.Series:
    """Return whether each of `words` stands for a missing value in a column of numbers."""
    return is_missing_token(words) | words.str.contains(SPECIAL_MISSING).fill_null(True)


def format_number(value: pl.Expr) -> pl.Expr:
    """Return `value` as text with at most six significant digits, and no trailing ".0"."""
    return value.round_sig_figs(6).cast(pl.String).str.strip_suffix(".0")


def restate_result(text: str, conversion: Conversion, value: float | None = None) -> str:
    """Return the `text` of a numeric result after `conversion`, with one spelling for its bound.

    `value` is its first number before the conversion; by default it is read from `text`.
    """
    match = re.fullmatch(
        rf"(?i)({_ANY_BOUND})? ?([+-]?{_NUMERAL})(?:([/:])([\d.]+))?(\+?) ?%?", text
    )
    if match is None:  # a number with a comment
        return text if conversion == Conversion() else text.lstrip("0123456789., ")
    bound, numeral, separator, second, plus = match.groups()
    if value is None:
        value = parse_numerals(pl.Series([numeral]), Conventions(decimal="."))[0] or 0.0
    numbers = [
        np.format_float_positional(
            number * conversion.factor + conversion.offset, 6, fractional=False, trim="-"
        )
        for number in ([value, float(second)] if second else [value])
    ]
    return (">=" if plus else _normalize_bound(bound or "")) + (separator or "").join(numbers)


def _parse_distinct(cells: pl.Series, conventions: Conventions) -> pl.DataFrame:
    words = read_short_text(cells).alias("words")
    # Among results, "none" and a bare minus sign are findings.
    is_missing = is_missing_marker(words) & ~words.str.contains(r"(?i)^(?:none|-|nr|nd)$")
    text_results = words.set(is_missing.fill_null(True), None)
    if not words.str.contains(r"\d").any():
        return FIELDS.to_frame().clear(len(words)).with_columns(text=text_results)
    parts = _split_cells(words)
    bounds = {*parts["bound"].drop_nulls(), *parts["suffix_bound"].drop_nulls()}
    symbols = {bound: _normalize_bound(bound) for bound in bounds}
    value, second, comment = pl.col("value"), pl.col("second"), pl.col("comment")
    is_commented = comment.is_not_null()
    is_numeric = (
        pl.coalesce("suffix_bound", "unit", "suffix_flag", comment).is_not_null()
        | (pl.col("suffix") == "")
    ) & ~pl.any_horizontal(
        is_commented & value.str.contains(AMBIGUOUS_NUMERAL),
        # "2+" is a grade, "12:30" is a time and "03/2020" is a date, but "1:160" is a titer.
        pl.col("words").str.contains(r"^\d ?\+|^0\d+/"),
        pl.col("words").str.contains(r"^\d+\.l$"),  # a mistyped 4.1, and not 4 with a flag
        (pl.col("separator") == ":") & (value != "1"),
    ).fill_null(False)
    parts = parts.select(pl.when(is_numeric).then(pl.exclude("words")).name.keep(), "words")
    numerals = parse_numerals(pl.concat([parts["value"], parts["second"]]), conventions)
    parts = parts.with_columns(value=numerals[: len(parts)], second=numerals[len(parts) :])
    parts = parts.select(
        pl.when(value.is_not_null()).then(pl.exclude("words")).name.keep(), "words"
    ).with_columns(
        value=pl.when(pl.col("sign") == "-").then(-value).otherwise(value),
        bound=pl.coalesce("bound", "suffix_bound").replace(symbols),
        unit=pl.coalesce("unit", "currency"),
        flag=pl.coalesce("flag", "suffix_flag"),
    )
    formatted_value = format_number(value)
    text = (
        pl.when(value.is_null() | is_commented)
        .then(text_results)
        .when(second.is_not_null())
        .then(
            pl.col("bound").fill_null("")
            + formatted_value
            + pl.col("separator")
            + format_number(second)
        )
        .when(pl.col("bound").is_not_null() & pl.col("words").str.contains(r"^[^\p{L}]+$"))
        .then("words")
        .otherwise(pl.col("bound") + formatted_value)
    )
    return parts.with_columns(text=text).select(FIELDS.names())


def _split_cells(words: pl.Series) -> pl.DataFrame:
    """Return `words`, the groups of `_GRAMMAR`, and the parts of each suffix."""
    has_trailing_minus = words.str.contains(_TRAILING_MINUS)
    if has_trailing_minus.any() and words.str.contains(r"^\d+[.,]\d+\+$").any():
        raise InvalidCellError(
            words.filter(has_trailing_minus)[0],
            "could be negative or flagged as low, since other numbers in the column end in +. "
            "Write a negative number as -6.5, and a flag as 6.5 L.",
        )
    text = (
        words.str.replace_all(r"[⁰¹²³⁴-⁹]+|[½¼¾]", "^${0}")  # NFKC alone turns 10³ into 103
        .str.replace_all("º", "°")
        .str.normalize("NFKC")
        .str.replace_all(r"[−–]", "-")
        .str.replace(_PARENTHESIZED, "-${1}${2}")
        .str.replace(_TRAILING_MINUS, "-${1}")
    )
    parts = text.str.extract_groups(_GRAMMAR).struct.unnest().with_columns(words)
    suffixes = [
        (suffix, *_split_suffix(suffix)) for suffix in parts["suffix"].drop_nulls().unique()
    ]
    table = pl.DataFrame(suffixes, _SUFFIX_FIELDS, orient="row")
    return parts.join(table, on="suffix", how="left", maintain_order="left")


def _split_suffix(suffix: str) -> tuple[str | None, str | None, str | None, str | None]:
    """Return the bound, unit, flag and comment in `suffix`; all None if it has another form."""
    text, bound, flags, unit = suffix, None, [], None
    match = re.search(r"(?i)^\+|\b(?:or|and) \w+$", text)
    if match and re.fullmatch(rf"(?i)\+|{_ANY_BOUND}", match[0]):
        bound = ">=" if match[0] == "+" else match[0]
        text = text[: match.start()] + text[match.end() :]
    remaining = []
    for token in re.findall(_SUFFIX_TOKEN, text):
        stripped = token.strip("()[],;")
        is_letter_flag = stripped.lower() in _LETTER_FLAGS and not suffix.startswith(token)
        if is_letter_flag or (re.fullmatch(_FLAG, stripped, re.IGNORECASE) and token != "h"):
            flags.append(stripped)
        else:
            remaining.append(token)
    for token_count in range(min(len(remaining), 3), 0, -1):
        candidate = " ".join(remaining[:token_count]).strip("(),;")
        if _is_unit(candidate):
            unit, remaining = candidate, remaining[token_count:]
            break
    comment = " ".join(remaining)
    is_detached = unit or flags or suffix.startswith((" ", "("))
    if comment and not (is_detached and re.fullmatch(r"[^\d/+-]\D*|[(\[].*[)\]]", comment)):
        return None, None, None, None
    return bound, unit, " ".join(flags) or None, comment or None


def _is_unit(text: str) -> bool:
    if re.fullmatch(r"(?i)a|[\d/]*", text):  # "1A" is a stage, and "1/2/2020" is a date
        return False
    return is_known_unit(text) or bool(re.fullmatch(r"[^\W\d]*/[^\W\d]\S*", text))


@cache
def _normalize_bound(bound: str) -> str:
    """Return the symbol for `bound`, such as "<" for "less than"; "" if it is empty."""
    matches = (key for key, form in _BOUNDS.items() if re.fullmatch(form, bound, re.IGNORECASE))
    return next(matches, "")
