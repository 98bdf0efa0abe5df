"""The letter case of categories in the user's table. A cohort holds them in lower case."""

import polars as pl

from chartfuse.cohort.cohort import Cohort


def find_spellings(cohort: Cohort, variable: str) -> dict[str, str]:
    """Return the most frequent spelling of each category of `variable`, such as "AB+" for "ab+"."""
    table = cohort.raw_encounters
    values = cohort.variables.get_column(variable, default=None)
    if values is None or values.dtype != pl.String or not table.has_column(variable):
        return {}
    pairs = pl.DataFrame({"value": values, "cell": table.read_text(variable, variable)})
    counts = pairs.filter(pl.col("cell").str.to_lowercase() == pl.col("value")).group_by(pl.all())
    return dict(counts.len().sort("len", "cell").drop("len").iter_rows())
