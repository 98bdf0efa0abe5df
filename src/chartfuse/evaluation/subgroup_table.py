"""The rows of subgroups.csv, without disclosure control."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from chartfuse.evaluation.evaluation import Evaluation
from chartfuse.evaluation.subgroups import Breakdown
from chartfuse.outcomes.base import Outcome

_SCHEMA = (
    dict.fromkeys(("method", "label", "column", "group"), pl.String)
    | dict.fromkeys(("encounters", "patients", "cases"), pl.Int64)
    | {"metric": pl.String}
    | dict.fromkeys(("value", "low", "high", "p_holm"), pl.Float64)
)


def tabulate_subgroups(evaluation: Evaluation) -> pl.DataFrame:
    """Return the metrics of the selected and the primary method of `evaluation` in each subgroup.

    A group that is too small for any metric has one row, with only its size.
    """
    rows = [
        {"method": method, "label": outcome.label.name, "column": breakdown.column} | row
        for method in evaluation.subgroup_methods
        for outcome in evaluation.outcomes
        for breakdown in evaluation.compute_breakdowns(method, outcome.label.name)
        for row in _iter_rows(outcome, breakdown)
    ]
    schema = _SCHEMA | {name: pl.String for row in rows for name in row if name not in _SCHEMA}
    return pl.DataFrame(rows, schema).fill_nan(None)


def _iter_rows(outcome: Outcome, breakdown: Breakdown) -> Iterator[dict[str, Any]]:
    stratum = outcome.evaluator.layout.case_stratum
    p_values = {metric.key: p for metric, p in breakdown.p_values.items()}
    for group in breakdown.groups:
        sizes = {
            "group": group.name,
            "encounters": len(group.rows),
            "patients": len(set(group.predictions.patients)),
            "cases": stratum and int(outcome.count_strata(group.predictions.y)[stratum]),
        }
        if not group.metrics:
            yield sizes
        for key, estimate in group.metrics.items():
            numbers = {"value": estimate.value, "low": estimate.low, "high": estimate.high}
            # Precision is repeated under its clinical name, which thresholds.csv uses.
            for name in (key.name, "ppv") if key.name == "precision" else (key.name,):
                cells = outcome.evaluator.tabulate_key(key._replace(name=name))
                yield sizes | cells | numbers | {"p_holm": p_values.get(key)}
