"""Finding the row of column names under titles, export details and group names."""

import re
from collections.abc import Iterator, Sequence

from chartfuse.cohort.column_names import normalize_column_name
from chartfuse.runtime.errors import InputError

HEADER_SEARCH_ROWS = 30
_NUMBER_OR_TIME = re.compile(r"[_+<>]?\d[\d_.,:/t]*")
_DIGIT = re.compile(r"\d")
_MIN_NOTE_LENGTH = 40

type Row = dict[int, str]
"""The non-empty cells of a row by column index, normalized as column names are."""


def find_header(rows: Sequence[Sequence[str | None]], expected: Sequence[str], source: str) -> int:
    """Return the index of the header among `rows`, the first rows of the table named `source`.

    The header is the row with the most `expected` names, or else the first that spans the table.
    A data row is never chosen, even where one of its cells equals an expected name.
    """
    table = [
        {
            index: normalize_column_name(cell)
            for index, cell in enumerate(row)
            if cell and cell.strip()
        }
        for row in rows
    ]
    row_indices = [index for index, row in enumerate(table) if row]
    if not row_indices:
        raise InputError(f"{source} is empty. Export it again.")
    table = [table[index] for index in row_indices]
    if any(cell.count("\0") > max(2, len(cell) / 3) for cell in table[0].values()):
        raise InputError(
            f"{source} is not text, or is UTF-16 without a byte order mark. Save it as UTF-8, or "
            'name its encoding: { path = "...", encoding = "utf-16-le" }.'
        )
    names = set(map(normalize_column_name, expected))
    match_counts = [len(names.intersection(row.values())) for row in table]
    header = max(
        _find_candidates(table, match_counts),
        key=lambda index: (match_counts[index], _spans_table(table[index], table)),
    )
    if match_counts[header] < 2 and _resembles_data(table[header], table[header + 1 :]):
        raise InputError(
            f"{source} has no header: its first row has values like those of the rows below. "
            "Add a row of column names."
        )
    return row_indices[header]


def _find_candidates(table: list[Row], match_counts: list[int]) -> Iterator[int]:
    """Yield the indices of the rows that may be the header."""
    first = next(index for index, row in enumerate(table) if _spans_table(row, table))
    yield from range(first + 1)
    # The first full row may hold group names or descriptions, above the names themselves.
    first_data = next((i for i in range(first + 1, len(table)) if _has_value(table[i])), 0)
    for index in range(first + 1, len(table)):
        is_above_data = index < first_data and len(table[index]) >= len(table[first])
        if match_counts[index] >= (1 if is_above_data else 2) and not _has_value(table[index]):
            yield index


def _spans_table(row: Row, table: list[Row]) -> bool:
    """Return whether `row` is about as wide as the widest row, unlike a title."""
    widest = max(table, key=len)
    return 2 * len(row) > len(widest) and 4 * (max(row) + 1) >= 3 * (max(widest) + 1)


def _has_value(row: Row) -> bool:
    return any(map(_NUMBER_OR_TIME.fullmatch, row.values()))


def _resembles_data(row: Row, following: list[Row]) -> bool:
    """Return whether `row` has a value, and digits in each column where `following` rows have."""
    has_digit = [
        bool(_DIGIT.search(cell))
        for index, cell in row.items()
        if (below := [other[index] for other in following if index in other])
        and all(len(value) < _MIN_NOTE_LENGTH and _DIGIT.search(value) for value in below)
    ]
    return _has_value(row) and len(has_digit) > 1 and all(has_digit)
