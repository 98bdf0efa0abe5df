"""A wide table of measurements, with a column for each test, read as one result for each row."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from chartfuse.cohort.column_names import DUPLICATE_SUFFIX
from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.readers.builder.time_columns import get_time_roles
from chartfuse.readers.settings import DataSettings
from chartfuse.readers.source import Feed
from chartfuse.readers.tables.raw_table import format_cells
from chartfuse.readers.tables.table import format_default_name
from chartfuse.runtime.errors import InputError

_NAME_COLUMN, _VALUE_COLUMN = "(test)", "(any test)"


def unpivot_feed(feed: Feed, data: DataSettings) -> Feed:
    """Return the wide `feed` with a row for each filled cell of a test's column.

    `data` names the identifiers, which are not tests. Each row keeps its line number.
    """
    table, tests = feed.table, _list_tests(feed, data)

    def read_columns(columns: list[str]) -> Iterator[pl.DataFrame]:
        shared = [name for name in columns if name not in (_NAME_COLUMN, _VALUE_COLUMN)]
        for batch in table.read_batches([*shared, *tests]):
            keys = pl.DataFrame([batch[name] for name in (*shared, LINE_COLUMN)])
            for test in tests:
                is_filled = batch[test].is_not_null()
                values = batch[test].filter(is_filled)
                if values.is_empty():  # its type would turn the other tests' numbers into text
                    continue
                if values.dtype != pl.Float64 and not values.dtype.is_integer():
                    values = format_cells(values)
                yield keys.filter(is_filled).with_columns(
                    pl.lit(test).alias(_NAME_COLUMN), values.alias(_VALUE_COLUMN)
                )

    columns = [*table.columns, _NAME_COLUMN, _VALUE_COLUMN]
    return replace(
        feed,
        table=replace(table, columns=columns, read=read_columns),
        settings=feed.settings.model_copy(update={"name": _NAME_COLUMN, "value": _VALUE_COLUMN}),
    )


def _list_tests(feed: Feed, data: DataSettings) -> list[str]:
    """Return the columns that `columns` names, or else all but the identifiers and the times."""
    table, settings = feed.table, feed.settings
    names = [settings.id, settings.patient, data.id, data.patient]
    names += get_time_roles(settings.time).values() or ["time"]
    keys = {table.find(name) for name in names if name}
    others = [
        name
        for number, name in enumerate(table.columns, start=1)
        if name not in keys and name != format_default_name(number)
    ]
    if settings.columns:
        others = [table.require(name, f"{feed.key}.columns") for name in settings.columns]
    for name in others:
        if DUPLICATE_SUFFIX in name:
            table.require(name.partition(DUPLICATE_SUFFIX)[0], f"{feed.key}.wide")
        if name in keys:
            raise InputError(f"{feed.key}.columns: {name!r} is an identifier or a time. Remove it.")
    if not others:
        raise InputError(f"{table.name} has no column besides identifiers and times ({feed.key}).")
    return list(dict.fromkeys(others))
