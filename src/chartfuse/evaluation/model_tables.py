"""The tables that describe each method's model, which are stored with its held-out predictions."""

import polars as pl

from chartfuse.evaluation.evaluation import Evaluation


def _build_schema(*columns: str | tuple[str, type[pl.DataType]]) -> pl.Schema:
    names = "method", "label", *columns
    return pl.Schema((name, pl.String) if isinstance(name, str) else name for name in names)


_INPUT = "class", "horizon", "kind", "name", "detail"
_LIMITS = ("low", pl.Float64), ("high", pl.Float64)
MODEL_TABLES = {
    "importance": _build_schema(
        *_INPUT, ("importance", pl.Float64), *_LIMITS, ("direction", pl.Int64), "basis"
    ),
    "effects": _build_schema(*_INPUT, ("value", pl.Float64), ("prediction", pl.Float64)),
    "coefficients": _build_schema(
        "class", "name", "detail", "contrast", "measure", ("value", pl.Float64), *_LIMITS
    ),
    "points": _build_schema("item", ("points", pl.Int64)),
    "points_to_risk": _build_schema(
        ("total", pl.Int64), "output", ("value", pl.Float64), ("flagged", pl.Boolean)
    ),
}
"""The columns of each table, by the stem of its output file."""


def tabulate_models(evaluation: Evaluation, name: str) -> pl.DataFrame:
    """Return the table `name` of `MODEL_TABLES` for all methods of `evaluation`."""
    rows = [
        row | {"method": method}
        for method, assessment in evaluation.assessments.items()
        for row in assessment.held_out.tables.get(name, ())
    ]
    return pl.DataFrame(rows, MODEL_TABLES[name]).fill_nan(None)
