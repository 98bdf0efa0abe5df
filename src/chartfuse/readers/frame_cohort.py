"""One data frame as a cohort, with a row for each of its rows, to fit a model or to score."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from chartfuse.cohort import Cohort, column_names
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.readers.builder.cohort_builder import read_every_encounter
from chartfuse.readers.builder.scoring import read_for_scoring, read_study_for_scoring
from chartfuse.readers.settings import DataSettings
from chartfuse.readers.tables.frames import open_frame
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.progress import log

_ROW_COLUMN = "chartfuse row number"


def is_frame(value: object) -> bool:
    """Return whether `value` is a pandas or Polars frame."""
    return isinstance(value, pl.DataFrame | pl.LazyFrame) or (
        hasattr(value, "iloc") and getattr(value, "ndim", 0) == 2
    )


def list_frame_columns(frame: Any) -> list[str]:
    """Return the names of the columns of `frame`, without those of a pandas index."""
    return [*map(str, frame.collect_schema() if isinstance(frame, pl.LazyFrame) else frame.columns)]


def convert_frame(frame: Any) -> pl.DataFrame:
    """Return `frame` in Polars, with row numbers first, so that no empty row is dropped."""
    if not is_frame(frame):
        raise InputError(
            f"The data is a {type(frame).__name__}. Pass a pandas or Polars DataFrame, or a "
            "chartfuse.Cohort."
        )
    if not len(frame.head(1).collect() if isinstance(frame, pl.LazyFrame) else frame):
        raise InputError("The data frame has no rows.")
    table = open_frame(frame, "the data frame").collect().drop(LINE_COLUMN)
    return table if _ROW_COLUMN in table else table.with_row_index(_ROW_COLUMN, 1)


def read_training_frame(frame: Any, keys: Mapping[str, Any], labels: Iterable[str] = ()) -> Cohort:
    """Return the cohort of `frame`, which is read by the [data] `keys`.

    Unless `keys` has `features`, they are all the columns that neither a key nor `labels` names.
    """
    data = DataSettings.parse(
        {"features": keys.get("categories", ()), **keys, "encounters": convert_frame(frame)},
        "the data keys",
    )
    if "features" not in keys:
        others = [*data.key_columns.values(), *data.time_columns, *data.text, *data.image, *labels]
        features = [
            name
            for name in list_frame_columns(frame)
            if not column_names.find_column(name, [*others, _ROW_COLUMN])
        ]
        log.info("The variables are: %s.", ", ".join(features) or "none")
        data = data.model_copy(update={"features": tuple(features)})
    return read_every_encounter(data, Path.cwd())


def read_scoring_frame(
    frame: Any, schema: InputSchema, keys: Mapping[str, Any] | None = None
) -> Cohort:
    """Return the cohort of `frame`, or of the table at that path, as a model's `schema` reads it.

    The [data] `keys` can name tables of events.
    """
    if isinstance(frame, str | os.PathLike):
        return read_for_scoring(Path(frame), schema)
    table = convert_frame(frame)
    if keys:
        data = DataSettings.parse({**keys, "encounters": table}, "the data keys")
        cohort = read_study_for_scoring(data, Path.cwd(), schema)
    else:
        cohort = read_for_scoring(table, schema)
    if len(cohort) != len(table) and not cohort.is_repeated:
        raise InputError(
            f"Only {len(cohort):,} of the {len(table):,} rows of the data frame are encounters to "
            "score. Remove its rows of totals, and any that data.where excludes."
        )
    return cohort
