"""JSON Lines files, with one object for each row."""

from collections.abc import Iterator

import polars as pl

from chartfuse.readers.files import File, read_json_lines
from chartfuse.readers.tables.table import Table, batch_rows, build_column_names
from chartfuse.runtime.errors import InputError


def open_json_lines(file: File) -> Table:
    """Open `file`. Its columns are the keys of all its objects."""
    # Writers omit empty fields, so any line may bring a new column.
    keys = list(dict.fromkeys(key for _, record in read_json_lines(file) for key in record))
    if not keys:
        raise InputError(f"{file} is empty. Export it again.")
    key_by_column = dict(zip(build_column_names(keys, str(file)), keys, strict=True))

    def read_columns(columns: list[str]) -> Iterator[pl.DataFrame]:
        selected_keys = [key_by_column[column] for column in columns]
        rows = (
            (line_number, [*map(record.get, selected_keys)])
            for line_number, record in read_json_lines(file)
        )
        return batch_rows(rows, columns)

    return Table(str(file), list(key_by_column), read_columns, typed=True)
