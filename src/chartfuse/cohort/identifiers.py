"""The type of the identifiers in the frames that the Python API returns."""

import polars as pl

from chartfuse.cohort import column_names
from chartfuse.cohort.cohort import Cohort


def restore_id_type(table: pl.DataFrame, cohort: Cohort) -> pl.DataFrame:
    """Return `table` with its column `id` as integers, if the source of `cohort` stores it so.

    A text file has no types, so its identifiers stay text, in which 007 is not 7.
    """
    dtypes, name = cohort.raw_encounters.dtypes, cohort.layout.get("id")
    column = name and column_names.find_column(name, dtypes)
    return table.cast({"id": dtypes[column]}) if column and dtypes[column].is_integer() else table
