"""The distribution of each input in training, as the counts that `monitor` compares with.

A number is described by how many values lie beyond its quantiles. Unlike a mean, those counts are
robust to outliers, and one exact test compares them, the categories and the missing values.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.profile import (
    MAX_LEVEL_COUNT,
    MIN_CELL_COUNT,
    Profile,
    format_volume_key,
    list_frequent_values,
)
from chartfuse.parsing.text import cast_to_text

_TAIL_FRACTIONS = (0.05, 0.25, 0.5)
_MAX_NAME_COUNTS = {"notes": 50, "measurements": 300, "codes": 100, "images": 50}
_NAME_COLUMNS = {"notes": "kind", "measurements": "name", "codes": "code", "images": "kind"}


class InputKey(NamedTuple):
    """A variable, a test, a code, or a kind of note or image. No `name` means all of `modality`."""

    modality: str
    name: str = ""


class InputColumn(NamedTuple):
    """The `rows` that have an input, and their `values`: for notes, the length in characters."""

    rows: np.ndarray
    values: pl.Series


class Condition(NamedTuple):
    """A comparison with `operand` that `match_count` training values satisfy."""

    operator: Literal["<", ">", "=", "not in"]
    operand: Any
    match_count: float

    def evaluate(self, values: pl.Series) -> np.ndarray:
        """Return whether each of `values` satisfies the condition. A null does not."""
        if self.operator in ("=", "not in"):
            levels = [self.operand] if self.operator == "=" else self.operand
            is_listed = cast_to_text(values).is_in(levels)
            matches = is_listed if self.operator == "=" else ~is_listed
        else:
            matches = values < self.operand if self.operator == "<" else values > self.operand
        return matches.fill_null(False).to_numpy()


class InputSummary(NamedTuple):
    """One input in training. `value_count` of the `row_count` encounters with it have a value."""

    key: InputKey
    row_count: int
    value_count: int
    median: float | None
    conditions: list[Condition]


class InputReference(NamedTuple):
    """The `inputs` of the training encounters. A saved model stores it as nested lists."""

    encounter_count: int
    effective_size: float
    inputs: list[InputSummary]
    has_upper_bounds: bool = False
    """Whether the `match_count` of a quantile's condition is only an upper bound."""

    @classmethod
    def fit(cls, cohort: Cohort) -> InputReference:
        """Describe `cohort`, which is in a model's spellings and units.

        Only the inputs and categories that `MIN_CELL_COUNT` patients share are named. Of repeated
        predictions, each encounter's last is read.
        """
        cohort = cohort.select_last_predictions()
        patients = cohort.encounters["patient"].rank("dense")
        inputs = [
            _summarize_input(key, column.values, patients.gather(column.rows))
            for key, column in read_inputs(cohort, _select_keys(cohort, patients)).items()
        ]
        return cls(len(cohort), compute_effective_size(patients.to_numpy()), inputs)

    @classmethod
    def from_json(cls, stored: list[Any]) -> InputReference:
        """Return the reference that was saved as `stored`."""
        reference = cls(*stored)
        inputs = [
            InputSummary(InputKey(*key), rows, values, median, [Condition(*x) for x in conditions])
            for key, rows, values, median, conditions in reference.inputs
        ]
        return reference._replace(inputs=inputs)

    @classmethod
    def from_profile(cls, profile: Profile) -> InputReference:
        """Return what follows from `profile`, which is all that earlier releases saved."""
        summaries = {
            InputKey(modality): profile["volume"][format_volume_key(modality)]
            for modality in profile["coverage"]
            if modality != "variables"
        }
        for modality in ("variables", "measurements"):
            summaries |= {InputKey(modality, name): x for name, x in profile[modality].items()}
        inputs = [_convert_summary(*item) for item in summaries.items()]
        return cls(profile["encounters"], profile["patients"], inputs, has_upper_bounds=True)


def compute_effective_size(patients: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return Kish's effective size of rows with `weights`, if the rows of a patient are alike."""
    totals = np.bincount(np.unique(patients, return_inverse=True)[1], weights)
    return float(totals.sum() ** 2 / (totals @ totals)) if totals.any() else 0.0


def read_inputs(cohort: Cohort, keys: list[InputKey]) -> dict[InputKey, InputColumn]:
    """Return each of `keys` in `cohort`. The value of a test is its last numeric result."""
    tables = {
        key: table
        for modality in dict.fromkeys(key.modality for key in keys)
        for key, table in _tabulate_modality(cohort, modality, keys)
    }
    empty = pl.DataFrame(schema={"row": pl.UInt32, "value": pl.Float64})
    return {
        key: InputColumn(table["row"].to_numpy(), table["value"])
        for key in keys
        for table in [tables.get(key, empty)]
    }


def _tabulate_modality(
    cohort: Cohort, modality: str, keys: list[InputKey]
) -> Iterator[tuple[InputKey, pl.DataFrame]]:
    """Yield the columns `row` and `value` of `modality` as a whole, and of its names in `keys`."""
    if modality == "variables":
        for column in cohort.variables:
            table = column.to_frame("value").with_row_index("row").drop_nulls()
            yield InputKey(modality, column.name), table
        return
    events = getattr(cohort, modality) if modality in _NAME_COLUMNS else cohort.extras.get(modality)
    if events is None:
        return
    size = pl.col("text").str.len_chars().sum() if modality == "notes" else pl.len()
    yield InputKey(modality), events.group_by("row").agg(value=size)
    if names := [key.name for key in keys if key.modality == modality and key.name]:
        values = {"measurements": pl.col("value").drop_nulls().last(), "notes": size}
        name_column = pl.col(_NAME_COLUMNS[modality])
        grouped = events.group_by("row", name_column).agg(
            value=values.get(modality, pl.lit(None, pl.Float64))
        )
        for (name,), table in grouped.filter(name_column.is_in(names)).group_by(name_column):
            yield InputKey(modality, name), table


def _select_keys(cohort: Cohort, patients: pl.Series) -> list[InputKey]:
    keys = [InputKey("variables", name) for name in cohort.variables.columns]
    keys += [InputKey(name) for name in cohort.modalities if name not in ("variables", "entities")]
    for modality, column in _NAME_COLUMNS.items():
        pairs = getattr(cohort, modality).select("row", column).unique()
        if column != "kind" or pairs[column].n_unique() > 1:
            names = list_frequent_values(pairs[column], patients.gather(pairs["row"]))
            keys += [InputKey(modality, name) for name in names[: _MAX_NAME_COUNTS[modality]]]
    return keys


def _summarize_input(key: InputKey, values: pl.Series, patients: pl.Series) -> InputSummary:
    median, conditions = None, []
    patient_count = patients.filter(values.is_not_null()).n_unique()
    if not values.dtype.is_numeric():
        levels = list_frequent_values(values, patients)[:MAX_LEVEL_COUNT]
        conditions = [Condition("=", level, 0) for level in levels]
        conditions += [Condition("not in", levels, 0)] if levels else []
    elif patient_count >= MIN_CELL_COUNT:
        median = _compute_rounded_quantile(values, 0.5)
        for fraction in _TAIL_FRACTIONS:
            if fraction == 0.5 or fraction * patient_count >= MIN_CELL_COUNT:
                conditions += [
                    Condition("<", _compute_rounded_quantile(values, fraction), 0),
                    Condition(">", _compute_rounded_quantile(values, 1 - fraction), 0),
                ]
        conditions = list(dict.fromkeys(conditions))
    conditions = [x._replace(match_count=int(x.evaluate(values).sum())) for x in conditions]
    return InputSummary(key, len(values), values.count(), median, conditions)


def _compute_rounded_quantile(values: pl.Series, fraction: float) -> float:
    return float(f"{values.quantile(fraction, 'linear'):.4g}")


def _convert_summary(key: InputKey, summary: dict[str, Any]) -> InputSummary:
    """Convert an input of a profile. At most a quarter of the values lie beyond a quartile."""
    known, median = summary["known"], None
    levels = summary.get("levels", {})
    # The profile lists a binary number as the levels "0" and "1".
    conditions = [Condition("=", level, count) for level, count in levels.items()]
    if "quartiles" in summary:
        low, median, high = summary["quartiles"]
        conditions += [Condition("<", low, known / 4), Condition(">", high, known / 4)]
        conditions += [Condition("<", median, known / 2), Condition(">", median, known / 2)]
    return InputSummary(key, known, known, median, conditions)
