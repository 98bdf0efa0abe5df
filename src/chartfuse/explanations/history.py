"""How the risk of one encounter moved over its repeated predictions."""

import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.methods.model import Model


def compute_history(model: Model, predictions: Cohort) -> dict[str, pl.DataFrame]:
    """Return, by label, the `hours` since the start and the outputs of `model` for `predictions`.

    The outputs are in columns named as in `Model.classes`. A refused prediction has no row.
    """
    elapsed = (pl.col("time") - pl.col("start")).dt.total_seconds() / 3600
    hours = predictions.encounters.select(hours=elapsed)
    return {
        label: hours.hstack(
            pl.DataFrame(values, list(model.classes[label]), orient="row")
        ).drop_nans()
        for label, values in model.predict_proba(predictions).items()
    }
