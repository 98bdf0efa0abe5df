"""Assignment of encounters to subgroups, by a column of the encounters table."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.profile import MAX_LEVEL_COUNT, list_frequent_values
from chartfuse.cohort.spellings import find_spellings
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Settings

MISSING_LEVEL, OTHER_LEVEL = "(missing)", "(other values)"
_AGE_BANDS = (18.0, 45.0, 65.0, 80.0)
_MAX_NUMERIC_LEVELS = 10


class Subgroup(Settings):
    """One entry of `validation.subgroups`."""

    column: str
    """The column of the encounters table that defines the groups."""
    bands: tuple[float, ...] = ()
    """The value at which each band of a numeric column starts. By default, age is cut at 18, 45, 65
    and 80, and any other column with more than 10 distinct values at its quartiles."""


class Grouping(NamedTuple):
    """The non-empty groups of `column` in display order, and each encounter's group name."""

    column: str
    names: list[str]
    membership: np.ndarray


def assign_groups(cohort: Cohort, subgroup: str | Subgroup) -> Grouping:
    """Assign each encounter of `cohort` to a group of `subgroup`, which may be a column name.

    Values that few patients share are pooled, so that no group's name identifies a patient.
    """
    subgroup = Subgroup(column=subgroup) if isinstance(subgroup, str) else subgroup
    column = cohort.read_column(subgroup.column, "validation.subgroups")
    if column.name in cohort.variables.columns:
        column = cohort.variables[column.name].replace(find_spellings(cohort, column.name))
    text = column.cast(pl.String).str.strip_chars().replace("", None)
    numbers = text.cast(pl.Float64, strict=False)
    is_numeric = numbers.null_count() == text.null_count()
    if subgroup.bands and not is_numeric:
        raise InputError(
            f"validation.subgroups: the column {subgroup.column!r} holds text, and "
            f"bands = {list(subgroup.bands)} needs numbers. Remove its bands."
        )
    if subgroup.bands or (is_numeric and numbers.drop_nulls().n_unique() > _MAX_NUMERIC_LEVELS):
        names, membership = _assign_bands(numbers.fill_nan(None), subgroup)
    else:
        text = text.str.strip_suffix(".0") if is_numeric else text
        names = sorted(list_frequent_values(text, cohort.encounters["patient"])[:MAX_LEVEL_COUNT])
        is_listed = text.is_in(names).fill_null(True)
        membership = np.where(is_listed, text.fill_null(MISSING_LEVEL), OTHER_LEVEL)
    non_empty = set(membership)
    names = [name for name in [*names, OTHER_LEVEL, MISSING_LEVEL] if name in non_empty]
    return Grouping(subgroup.column, names, membership)


def _assign_bands(numbers: pl.Series, subgroup: Subgroup) -> tuple[list[str], np.ndarray]:
    starts = sorted(set(subgroup.bands or _choose_default_bands(numbers, subgroup.column)))
    inner_names = [f"{low:g} to under {high:g}" for low, high in pairwise(starts)]
    names = [f"under {starts[0]:g}", *inner_names, f"{starts[-1]:g} or more"]
    membership = np.array(names)[np.searchsorted(starts, numbers.to_numpy(), side="right")]
    return names, np.where(numbers.is_null(), MISSING_LEVEL, membership)


def _choose_default_bands(numbers: pl.Series, column: str) -> tuple[float, ...]:
    values = numbers.drop_nulls().to_numpy()
    is_age = "age" in column.casefold().replace("_", " ").split()
    if is_age and values.min() >= 0 and 25 < values.max() < 130:
        return _AGE_BANDS
    return tuple(float(f"{start:.4g}") for start in np.quantile(values, [0.25, 0.5, 0.75]))
