"""The settings that resolve ambiguous cells, and the error for a cell that cannot be parsed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date

import polars as pl

from chartfuse.runtime.errors import InputError, quote_cell

LINE_COLUMN = "__line"
"""The column that carries each row's number in its file, for messages."""

type Causes = dict[int, str]
"""By row index, why a cell cannot be read."""


@dataclass(frozen=True)
class Conventions:
    """How to parse ambiguous numbers and dates. None means that the cells decide."""

    decimal: str | None = None
    """The decimal mark."""
    day_first: bool | None = None
    """Whether 01/02/2024 is the first of February."""
    time_zone: str | None = None
    """The zone of the times that state none, to which the others are converted."""
    date_origin: date | None = None
    """The day that serial dates count from; by default that of spreadsheets, 1899-12-30."""
    file_decimal: str | None = None
    """The decimal mark of the file's other columns, used if a column's cells do not show one."""
    typed: bool = False
    """Whether the source has numeric types, so that the dot in 1.234 is a decimal mark."""


class InvalidCellError(Exception):
    """The cell `value` cannot be parsed. `cause` completes a sentence that begins with it."""

    def __init__(self, value: str, cause: str) -> None:
        super().__init__(value, cause)
        self.value, self.cause = value, cause

    def format_message(self, source: str, column: str, row: int | None) -> str:
        """Return the error message for this cell at `row` of `column` in the table `source`."""
        location = f"{source}, column {column!r}" + ("" if row is None else f", row {row}")
        return f"{location}: {quote_cell(self.value)} {self.cause}"


@contextmanager
def locate_cell_errors(
    source: str, frame: pl.DataFrame, column: str, title: str = ""
) -> Iterator[None]:
    """Convert an InvalidCellError from `frame[column]` to an InputError with its location.

    The message names the table `source`, the row, and the column as `title` if that is given.
    """
    try:
        yield
    except InvalidCellError as error:
        row = None
        if LINE_COLUMN in frame.columns:
            has_value = pl.col(column).cast(pl.String).str.contains(error.value, literal=True)
            if len(lines := frame.select(pl.col(LINE_COLUMN).filter(has_value))):
                row = lines.item(0, 0)
        raise InputError(error.format_message(source, title or column, row)) from None


def describe_cells(
    frame: pl.DataFrame, cells: pl.Series, causes: dict[str, str], source: str, title: str
) -> Causes:
    """Return a message for each row of `frame` whose value in `cells` is a key of `causes`.

    The messages name the table `source` and the column `title`.
    """
    if not causes:
        return {}
    rows = frame.select(LINE_COLUMN, cell=cells).with_row_index().filter(cells.is_in(list(causes)))
    return {
        index: InvalidCellError(cell, causes[cell]).format_message(source, title, line)
        for index, line, cell in rows.iter_rows()
    }
