"""Rows with equal times, or with none, are ordered by their content."""

import polars as pl
import pytest

from chartfuse import Cohort
from tests.synthetic_charts import make_tables, make_training_data


@pytest.mark.parametrize("is_timed", [True, False])
def test_no_table_and_no_note_id_depends_on_the_order_of_the_file(is_timed):
    tables = make_tables(5, seed=1)
    encounters = tables.pop("encounters")
    tables["images"] = tables["notes"].select("visit", "time", path=pl.col("kind") + ".png")
    if not is_timed:
        tables = {name: table.drop("time") for name, table in tables.items()}

    def read_shuffled(seed):
        shuffled = {
            name: table.sample(fraction=1, shuffle=True, seed=seed)
            for name, table in tables.items()
        }
        keys = {} if is_timed else {"time": None, "lookback": None}
        cohort = Cohort(encounters, **make_training_data(shuffled, **keys))
        return [getattr(cohort, name).rows() for name in tables]

    assert all(read_shuffled(0)) and read_shuffled(0) == read_shuffled(1) == read_shuffled(2)


def test_text_columns_keep_the_order_of_the_study():
    visits = pl.DataFrame({"z": ["first"], "a": ["second"]})
    assert Cohort(visits, text=["z", "a"]).notes["text"].to_list() == ["first", "second"]
