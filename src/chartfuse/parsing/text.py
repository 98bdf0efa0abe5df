"""Text cells, normalized so that the file's format and encoding do not change them."""

from collections.abc import Callable

import numpy as np
import polars as pl

from chartfuse.parsing.markup import strip_markup

_NULL_SPELLINGS = ["", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat", "\\n"]
_MISSING_MARKER = (
    r"(?i)^(?:[^\p{L}\p{N}+]*|\[.*\]|#.*|n\.?[/ ]?[acdrs]\.?|nan|nat|null|none|<na>|\\n|[+-]?inf"
    r"(?:inity)?|unk(?:nown)?|missing|not (?:available|applicable|done|recorded|measured|known)"
    r"|inconnue?|manquante?|non (?:fait|renseignée?))$"
)
YES = ("yes", "y", "true", "t", "oui", "vrai", "1")
NO = ("no", "n", "false", "f", "non", "faux", "0")


def cast_to_text(cells: pl.Series) -> pl.Series:
    """Return `cells` of any type as a text file would have them: 3.0 is "3", and NaN is null."""
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if cells.dtype == pl.Datetime:
        return cells.dt.to_string("iso").str.replace(r"\.0+(\+|-|$)", "$1")
    if cells.dtype == pl.Duration:
        return cells.dt.to_string("iso")
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary):
        return pl.Series(
            cells.name, [cell if cell is None else str(cell) for cell in cells.to_list()], pl.String
        )
    return cells.cast(pl.String)


def read_free_text(cells: pl.Series) -> pl.Series:
    """Return the free text of `cells` with its line breaks and no markup; null when empty."""
    text = strip_markup(cast_to_text(cells))
    # Most notes need none of this, and each step would copy them.
    is_irregular = (
        text.str.contains(r"[^\t\n -~]")
        | text.str.head(1).is_in(["", " ", "\t", "\n"])
        | text.str.tail(1).is_in([" ", "\t", "\n"])
    )
    if len(rows := (is_irregular | (text.str.len_bytes() <= 4)).arg_true()):
        normalized = (
            text.gather(rows)
            .str.replace_all(r"\r\n?", "\n")
            .str.replace_all(r"[\x00\xa0\x{202f}]", " ")
            .str.normalize("NFC")
            .str.strip_chars()
        )
        return text.clone().scatter(rows, normalized.set(is_null_text(normalized), None))
    return text


def read_short_text(cells: pl.Series) -> pl.Series:
    """Return each of `cells` on one line with its whitespace collapsed, or null if it is empty."""
    words = (
        cast_to_text(cells)
        .str.normalize("NFC")
        .str.replace_all(r"[\s\x00]+", " ")
        .str.strip_chars()
    )
    return words.set(words == "", None)


def read_non_null_text(cells: pl.Series) -> pl.Series:
    """Return `read_short_text(cells)`, with null also for spellings of null such as NA."""
    words = read_short_text(cells)
    return words.set(is_null_text(words), None)


def is_null_text(words: pl.Series) -> pl.Series:
    """Return whether each of `words` is null or spells it. "None" and "unknown" are categories."""
    return words.str.to_lowercase().is_in(_NULL_SPELLINGS).fill_null(True)


def is_missing_token(words: pl.Series) -> pl.Series:
    """Return whether each of `words` stands for a missing value among numbers or times."""
    return words.str.contains(_MISSING_MARKER).fill_null(True)


def map_distinct(cells: pl.Series, parse: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Return `parse(cells)`. If `cells` are Categorical, each distinct value is parsed once."""
    if cells.dtype != pl.Categorical:
        return parse(cells)
    distinct = cells.unique()
    codes = (distinct.to_physical() + 1).fill_null(0).to_numpy()
    index_by_code = np.zeros(codes.max(initial=0) + 1, dtype=np.uint32)
    index_by_code[codes] = np.arange(len(codes))
    indices = index_by_code[(cells.to_physical() + 1).fill_null(0).to_numpy()]
    return parse(distinct.cast(pl.String)).gather(indices).alias(cells.name)
