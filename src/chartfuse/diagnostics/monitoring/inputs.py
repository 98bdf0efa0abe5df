"""Missing inputs and input shift, by period."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.input_reference import (
    Condition,
    InputKey,
    InputReference,
    compute_effective_size,
    read_inputs,
)
from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.diagnostics.monitoring.comparison import Comparison, Share, compare_shares
from chartfuse.diagnostics.monitoring.periods import Period

MISSING, SHIFT, MEDIAN = "missing", "shift", "median"
_MIN_RECORDED_RATIO = 0.2
"""A rare input that vanishes has a small standardized difference, so its ratio counts too."""


def name_inputs(reference: InputReference) -> list[str]:
    """Return a distinct name for each input of `reference`."""
    names = [key.name or key.modality for key, *_ in reference.inputs]
    return [
        f"{name} ({key.modality})" if key.name and names.count(name) > 1 else name
        for name, (key, *_) in zip(names, reference.inputs, strict=True)
    ]


def compare_inputs(
    cohort: Cohort, periods: Sequence[Period], reference: InputReference
) -> Iterator[Comparison]:
    """Compare each input of `cohort` in each of `periods` with `reference`.

    Of repeated predictions, each encounter's last is read.
    """
    charts = cohort.select_last_predictions()
    is_chart = cohort.encounters["id"].is_in(charts.encounters["id"].implode()).to_numpy()
    patients = charts.encounters["patient"].rank("dense").to_numpy()
    masks = {name: mask[is_chart] for name, mask in periods if mask[is_chart].any()}
    weights = {name: compute_effective_size(patients[x]) / x.sum() for name, x in masks.items()}
    training_weight = reference.effective_size / reference.encounter_count
    columns = read_inputs(charts, [summary.key for summary in reference.inputs])
    for name, summary in zip(name_inputs(reference), reference.inputs, strict=True):
        rows, values = columns[summary.key]
        has_value = values.is_not_null().to_numpy()
        matches = [condition.evaluate(values) for condition in summary.conditions]
        for period, mask in masks.items():
            is_selected, weight = mask[rows], weights[period]
            recorded = compare_shares(
                (period, MISSING, name, "share missing"),
                Share(int(is_selected.sum()), int(mask.sum()), weight),
                Share(summary.row_count, reference.encounter_count, training_weight),
                (_MIN_RECORDED_RATIO, math.inf),
            )
            yield recorded._replace(
                value=1 - recorded.value,
                expected=1 - recorded.expected,
                shift=0 - recorded.shift,
                shares=tuple(x._replace(part=x.total - x.part) for x in recorded.shares),
            )
            is_selected = is_selected & has_value
            if not (value_count := int(is_selected.sum())):
                continue
            for condition, is_match in zip(summary.conditions, matches, strict=True):
                yield compare_shares(
                    (period, SHIFT, name, _describe_condition(summary.key, condition)),
                    Share(int(is_match[is_selected].sum()), value_count, weight),
                    Share(condition.match_count, summary.value_count, training_weight),
                    only_increase=reference.has_upper_bounds and condition.operator in "<>",
                )
            if summary.median is not None and _is_shown(patients[rows[is_selected]]):
                median = float(np.median(values.filter(is_selected)))
                statistic = f"median {_name_value(summary.key)}"
                yield Comparison(period, MEDIAN, name, statistic, median, summary.median)


def _is_shown(patients: np.ndarray) -> bool:
    return len(np.unique(patients)) >= MIN_CELL_COUNT


def _name_value(key: InputKey) -> str:
    return "length" if key.modality == "notes" else "value" if key.name else "count"


def _describe_condition(key: InputKey, condition: Condition) -> str:
    if condition.operator == "not in":
        return "share in rare or new categories"
    if condition.operator == "=":
        return f"share in the category {condition.operand!r}"
    side = "below" if condition.operator == "<" else "above"
    return f"share with a {_name_value(key)} {side} {condition.operand:g}"
