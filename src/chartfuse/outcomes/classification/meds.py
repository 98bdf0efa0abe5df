"""The predictions of binary labels, in the columns that meds-evaluation reads."""

from pathlib import Path

import polars as pl

from chartfuse.runtime.errors import InputError


def select_positive_rows(rows: pl.DataFrame, file: Path) -> pl.DataFrame:
    """Return the `rows` for the positive class of each binary label; `file` is their source."""
    if "horizon" in rows:
        rows = rows.filter(pl.col("horizon").is_null()).drop("horizon")
    class_count = pl.col("class").n_unique().over("label")
    rows = rows.filter(class_count == 2, pl.col("class") == pl.col("class").last().over("label"))
    if rows.is_empty():
        raise InputError(f"{file} has no label of two classes, and MEDS predictions hold no other.")
    return rows


def convert_to_meds(rows: pl.DataFrame) -> pl.DataFrame:
    """Convert positive `rows` that have `subject_id` and `prediction_time` to the MEDS schema."""
    truth = {"boolean_value": pl.col("truth") == pl.col("class")} if "truth" in rows else {}
    return rows.select(
        "subject_id",
        "prediction_time",
        **truth,
        predicted_boolean_value=pl.col("predicted") == pl.col("class"),
        predicted_boolean_probability=pl.col("probability").cast(pl.Float32),
    ).drop_nulls()
