"""Tables whose columns have types: pandas and Polars frames, and Parquet files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.readers.files import File, check_expansion, open_bytes
from chartfuse.readers.tables.table import BATCH_ROWS, Table, build_column_names
from chartfuse.runtime.errors import InputError


def open_frame(frame: Any, name: str) -> Table:
    """Open the pandas or Polars `frame`. Error messages call it `name`."""
    if isinstance(frame, pl.LazyFrame):
        return _open_lazy(frame, name)
    converted = frame.clone() if isinstance(frame, pl.DataFrame) else _convert_pandas(frame, name)
    converted.columns = build_column_names(converted.columns, name)

    def read_columns(columns: list[str]) -> Iterator[pl.DataFrame]:
        return map(
            _normalize_dtypes,
            converted[columns].with_row_index(LINE_COLUMN, 1).iter_slices(BATCH_ROWS),
        )

    return Table(name, converted.columns, read_columns)


def open_parquet(file: File) -> Table:
    """Open the Parquet `file`, which may be gzipped or in a zip archive."""
    if isinstance(file, Path) and file.suffix.lower() != ".gz":
        frame, size = pl.scan_parquet(file.absolute(), glob=False), file.stat().st_size
    else:
        with open_bytes(file) as stream:
            frame, size = pl.scan_parquet(content := stream.read()), len(content)
    table = _open_lazy(frame, str(file))
    cell_count = frame.select(pl.len()).collect().item() * len(table.columns)
    check_expansion(file, size, cell_count)  # a cell takes at least a byte
    return table


def _open_lazy(frame: pl.LazyFrame, name: str) -> Table:
    def build_error(error: BaseException) -> InputError:
        return InputError(f"{name} cannot be read: {str(error).splitlines()[0]}. Export it again.")

    def read_columns(columns: list[str]) -> Iterator[pl.DataFrame]:
        selected = (
            frame.rename(names).select(pl.selectors.by_name(columns)).with_row_index(LINE_COLUMN, 1)
        )
        try:
            yield from map(_normalize_dtypes, selected.collect_batches(chunk_size=BATCH_ROWS // 5))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise build_error(error) from None

    try:
        source_names = frame.collect_schema().names()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise build_error(error) from None
    names = dict(zip(source_names, build_column_names(source_names, name), strict=True))
    return Table(name, list(names.values()), read_columns)


def _normalize_dtypes(batch: pl.DataFrame) -> pl.DataFrame:
    # Through text, a 32-bit 7.4 stays 7.4 rather than becoming 7.400000095.
    float32_columns = pl.col(pl.Float32).cast(pl.String).cast(pl.Float64)
    return batch.with_columns(
        float32_columns, pl.col(pl.Categorical, pl.Enum, pl.Null).cast(pl.String)
    )


def _convert_pandas(frame: Any, name: str) -> pl.DataFrame:
    if not hasattr(frame, "iloc") or frame.ndim != 2:
        raise InputError(f"{name} is a {type(frame).__name__}. Pass a pandas or Polars DataFrame.")
    if any(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    names = build_column_names([str(column) for column in frame.columns], name)
    columns = []
    for index, column in enumerate(names):
        cells = frame.iloc[:, index]
        if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "iufbM":
            columns.append(pl.Series(column, cells.to_numpy()))
        elif cells.dtype.kind in "iu":  # pandas' nullable integers
            columns.append(pl.Series(column, cells.to_numpy(object, na_value=None).tolist()))
        else:  # as text, it may mix numbers, words and dates, and needs no pyarrow
            text = cells.astype("string").to_numpy(object, na_value=None)
            columns.append(pl.Series(column, text.tolist(), pl.String))
    return pl.DataFrame(columns)
