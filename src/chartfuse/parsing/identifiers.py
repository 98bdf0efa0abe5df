"""Identifiers, which are text: 007 is not 7. One that a spreadsheet has altered is an error."""

from functools import cached_property

import polars as pl

from chartfuse.parsing.conventions import InvalidCellError
from chartfuse.parsing.text import cast_to_text, is_null_text, read_short_text

_EXPORT_HINT = "Export the identifiers again as text."


def read_identifiers(cells: pl.Series) -> pl.Series:
    """Return `cells` as identifiers, null where a cell is empty.

    12.0 gives 12, since pandas writes integers in that way if one is missing. Raises
    InvalidCellError for an identifier that has lost digits.
    """
    if cells.dtype.is_integer():
        return cells.cast(pl.String)
    if cells.dtype.is_float() and len(imprecise := cells.filter(cells.abs().fill_nan(0) >= 2**53)):
        raise InvalidCellError(
            str(imprecise[0]), f"has lost digits as a floating-point number. {_EXPORT_HINT}"
        )
    words = read_short_text(cells).str.normalize("NFKC")
    if len(rows := words.str.contains(r"^-?\d(?:[.,]\d+)?[eE]\+\d\d?$").arg_true()):
        words = words.scatter(rows, _expand_exponents(words.gather(rows)))
    return words.set(is_null_text(words), None).str.replace(r"^(-?\d+)\.0$", "$1")


def _expand_exponents(words: pl.Series) -> pl.Series:
    """R writes 100000 as 1e+05, and loses nothing. A spreadsheet rounds from twelve digits on."""
    numbers = words.str.replace(",", ".").cast(pl.Float64, strict=False)
    if len(rounded := words.filter((numbers.abs() >= 1e11).fill_null(True))):
        raise InvalidCellError(
            rounded[0], f"is an identifier that a spreadsheet has rounded. {_EXPORT_HINT}"
        )
    return cast_to_text(numbers)


class IdentifierIndex:
    """An index of distinct `identifiers`, hashed once so that a lookup is linear in its batch."""

    def __init__(self, identifiers: pl.Series) -> None:
        self._identifiers = identifiers
        self._enum = pl.Enum(identifiers)

    def find_indices(self, cells: pl.Series) -> pl.Series:
        """Return the index of each of `cells` among the identifiers, or null if it is not one."""
        exact = self._find_exact(cast_to_text(cells))
        unmatched = cells.filter(exact.is_null()).drop_nulls().unique()
        if unmatched.is_empty():
            return exact
        return cells.replace_strict(
            unmatched, self._find_exact(read_identifiers(unmatched)), default=exact
        )

    def reject_near_matches(self, unmatched_cells: pl.Series) -> None:
        """Raise InvalidCellError if one of `unmatched_cells` is an identifier in another format."""
        identifiers = read_identifiers(unmatched_cells.unique()).drop_nulls().sort()
        if identifiers.is_empty():
            return
        normalized = _normalize_identifiers(identifiers)
        if len(
            indices := normalized.cast(self._normalized_enum, strict=False).is_not_null().arg_true()
        ):
            similar = self._identifiers.filter(
                _normalize_identifiers(self._identifiers) == normalized[indices[0]]
            )[0]
            raise InvalidCellError(
                identifiers[indices[0]],
                f"matches no encounter, but {similar!r} does. Leading zeros, thousands marks or "
                "capitals differ between the files. Write the identifiers the same way in both.",
            )

    @cached_property
    def _normalized_enum(self) -> pl.Enum:
        return pl.Enum(_normalize_identifiers(self._identifiers).unique())

    def _find_exact(self, text: pl.Series) -> pl.Series:
        return text.cast(self._enum, strict=False).to_physical().cast(pl.UInt32)


def _normalize_identifiers(identifiers: pl.Series) -> pl.Series:
    is_grouped = identifiers.str.contains(r"^\d{1,3}(?:[,. ']\d{3})+$")
    ungrouped = identifiers.str.replace_all(r"\D", "").zip_with(is_grouped, identifiers)
    return ungrouped.str.strip_chars_start("0").str.to_lowercase()
