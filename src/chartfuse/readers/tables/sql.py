"""A SQL query as a table. Nothing is committed, and the password is never written out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl

from chartfuse.readers.settings import DataSettings
from chartfuse.readers.tables.table import Table, batch_rows, build_column_names
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.extras import require_extra


def open_query(query: str, key: str, data: DataSettings) -> Table:
    """Open `query`, the value of the study key `key`, on the database `data.database`."""
    name = f"the query of {key}"
    with _execute_query(query, name, data) as results:
        names = build_column_names(list(results.keys()), name)

    def read_columns(columns: list[str]) -> Iterator[pl.DataFrame]:
        indices = [names.index(column) for column in columns]
        with _execute_query(query, name, data) as results:
            rows = ([row[index] for index in indices] for row in results)
            yield from batch_rows(enumerate(rows, start=1), columns)

    return Table(name, names, read_columns, typed=True)


@contextmanager
def _execute_query(query: str, name: str, data: DataSettings) -> Iterator[Any]:
    if data.database is None:
        raise InputError(f'{name} needs database = "postgresql://user@host/name" under [data].')
    password = os.environ.get(data.password_env)
    with require_extra("sql"):
        import sqlalchemy
    try:
        url = sqlalchemy.make_url(data.database)
        if url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
        url = url.set(password=password) if url.username else url
        with require_extra("sql"):
            engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        options = {"postgresql_readonly": True, "yield_per": 10_000, "no_parameters": True}
        with (
            engine.connect() as connection,
            connection.execution_options(**options).exec_driver_sql(query) as results,
        ):
            yield results
    except sqlalchemy.exc.SQLAlchemyError as error:
        cause = str(getattr(error, "orig", None) or error).strip().splitlines()[0]
        hint = f" The password is read from {data.password_env}." if "password" in cause else ""
        cause = cause.replace(password, "***") if password else cause
        raise InputError(f"{name} failed: {cause}.{hint}") from None
