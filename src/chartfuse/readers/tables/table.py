"""A table that is read in batches, so that only the rows of interest stay in memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import polars as pl

from chartfuse.cohort import column_names
from chartfuse.parsing.conventions import LINE_COLUMN, Conventions
from chartfuse.readers import limits
from chartfuse.runtime.errors import InputError

BATCH_ROWS = 500_000
_PYTHON_BATCH_ROWS = 20_000


@dataclass(frozen=True)
class Table:
    """A table that has been opened, and whose rows are read on request."""

    name: str
    """The path or description of the table, for error messages."""
    columns: list[str]
    read: Callable[[list[str]], Iterator[pl.DataFrame]]
    """Yields batches of the requested columns, and LINE_COLUMN."""
    file_decimal: str | None = None
    """The decimal mark that the file's separator and first rows suggest."""
    typed: bool = False
    """Whether the format stores numbers as numbers, whose text then has a decimal point."""

    @classmethod
    def concatenate(cls, shards: Sequence[Self], name: str) -> Self:
        """Return `shards` as one table called `name`."""
        for shard in shards[1:]:
            if set(shard.columns) != set(shards[0].columns):
                raise InputError(f"{shard.name} and {shards[0].name} must have the same columns.")

        def read_columns(columns: list[str]) -> Iterator[pl.DataFrame]:
            for shard in shards:
                yield from shard.read(columns)

        return shards[0] if len(shards) == 1 else replace(shards[0], name=name, read=read_columns)

    def get_conventions(self, stated: Conventions) -> Conventions:
        """Return the conventions `stated` in the study, with those of this table's format."""
        return replace(stated, file_decimal=self.file_decimal, typed=self.typed)

    def find(self, name: str) -> str | None:
        """Return the column that matches `name`, ignoring case and separators, or None."""
        return column_names.find_column(name, self.columns)

    def require(self, name: str, key: str) -> str:
        """Return the column that matches `name`, or raise an InputError that cites `key`."""
        return column_names.require_column(name, self.columns, self.name, key)

    def read_batches(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Yield batches of `columns` and LINE_COLUMN. An empty table yields one empty batch."""
        names, is_empty = list(dict.fromkeys(columns)), True
        for batch in self.read(names):
            is_empty = False
            for cells in batch.select(pl.col(pl.String)):
                if (cells.str.len_bytes() > limits.MAX_CELL_BYTES).any():
                    raise build_cell_size_error(f"{self.name}, column {cells.name!r},")
            yield batch.select(
                *map(pl.selectors.by_name, names), pl.col(LINE_COLUMN).cast(pl.UInt32)
            )
        if is_empty:
            yield pl.DataFrame(schema=dict.fromkeys(names, pl.String) | {LINE_COLUMN: pl.UInt32})

    def collect(self) -> pl.DataFrame:
        """Return all rows and columns, and LINE_COLUMN."""
        return pl.concat(self.read_batches(self.columns), how="vertical_relaxed")


def build_cell_size_error(location: str) -> InputError:
    """Return the error for a cell over the size limit at `location`."""
    return InputError(
        f"{location} has a cell of over {limits.MAX_CELL_BYTES // 10**6} MB, which is the limit. "
        "Look for a quotation mark that is never closed, or an embedded file."
    )


def batch_rows(
    rows: Iterable[tuple[int, Sequence[Any]]], columns: list[str]
) -> Iterator[pl.DataFrame]:
    """Yield batches of `columns` from `rows`, which are pairs of a line number and values.

    Values are converted to text, because a column may mix numbers and words.
    """
    for batch in itertools.batched(rows, _PYTHON_BATCH_ROWS, strict=False):
        line_numbers, records = zip(*batch, strict=True)
        cells = [
            pl.Series(name, [None if value is None else str(value) for value in values], pl.String)
            for name, values in zip(columns, zip(*records, strict=True), strict=True)
        ]
        yield pl.DataFrame([*cells, pl.Series(LINE_COLUMN, line_numbers)])


def open_records(records: list[dict[str, Any]], name: str) -> Table:
    """Return the table `name` of `records`, a non-empty list of dictionaries with equal keys."""

    def read_columns(columns: list[str]) -> Iterator[pl.DataFrame]:
        rows = ([record[column] for column in columns] for record in records)
        return batch_rows(enumerate(rows, start=1), columns)

    return Table(name, list(records[0]), read_columns)


def build_column_names(cells: Sequence[str | None], source: str) -> list[str]:
    """Return a unique name for each of the header `cells` of the table `source`.

    A repeated name gets a suffix. It is an error only if a study refers to that column.
    """
    if len(cells) > limits.MAX_COLUMNS:
        raise InputError(f"{source} has over {limits.MAX_COLUMNS:,} columns, which is the limit.")
    names: dict[str, None] = {}
    for column_number, cell in enumerate(cells, start=1):
        name = " ".join((cell or "").replace("\ufeff", "").split()).lstrip(
            "_"
        ) or format_default_name(column_number)
        if name == "*" or name[0] + name[-1] == "^$":  # Polars would interpret it as a pattern
            name = f"({name})"
        names[
            f"{name}{column_names.DUPLICATE_SUFFIX}{column_number})" if name in names else name
        ] = None
    return list(names)


def format_default_name(column_number: int) -> str:
    """Return the name of a column with an empty header cell, by its 1-based `column_number`."""
    return f"column_{column_number}"
