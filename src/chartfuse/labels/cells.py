"""The markers of a missing value in a label's column."""

from collections.abc import Sequence

import polars as pl

from chartfuse.parsing.text import is_null_text

_MISSING_LABEL_PATTERN = r"(?i)^(?:\?+|\[(?:not .*|unknown|discrepancy)\]|#.*[!?])$"


def clear_missing_markers(words: pl.Series, declared_values: Sequence[str] = ()) -> pl.Series:
    """Return `words` with null for each marker of a missing value, except `declared_values`."""
    is_missing = is_null_text(words) | words.str.contains(_MISSING_LABEL_PATTERN)
    return words.set(is_missing & ~words.is_in(list(declared_values)), None)
