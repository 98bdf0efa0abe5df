"""Assignment of encounters to periods, each with enough patients to be shown."""

from typing import NamedTuple

import numpy as np
import polars as pl

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.evaluation.groups import MISSING_LEVEL, assign_groups
from chartfuse.runtime.errors import InputError, suggest_name

ALL = "all"
"""The name of the period that holds every encounter."""
_PERIOD_FORMATS = {
    "day": "%Y-%m-%d",
    "week": "%G-W%V",
    "month": "%Y-%m",
    "quarter": "%Y-Q%q",
    "year": "%Y",
}
_DATE = r"\d[-/. ](?:\d\d?|\p{L}{3,9})[-/. ]\d|\d\p{L}{3}\d|^(?:19|20)\d{6}$|\p{L}{3} \d\d?, \d{4}"


class Period(NamedTuple):
    """The period `name`, whose encounters are the true entries of `mask`."""

    name: str
    mask: np.ndarray


def read_dates(cohort: Cohort, column: str | None) -> pl.Series | None:
    """Return each row's date from `column`, or else its prediction time. None if it has no dates.

    Repeated predictions have their encounter's start, so that an encounter is in one period.
    """
    if column is not None:
        has_dates = cohort.read_column(column, "--by").str.contains(_DATE).mean() or 0
        return cohort.raw_encounters.read_times(column, "--by").values if has_dates else None
    times = cohort.encounters["start" if cohort.is_repeated else "time"]
    return None if cohort.uses_offsets or not times.count() else times


def assign_periods(cohort: Cohort, length: str, column: str | None) -> list[Period]:
    """Return the periods of `cohort` in order, and then `ALL`, which may be the only one.

    They are calendar periods of `length`, or the values of `column` if it has no dates. One with
    fewer than `MIN_CELL_COUNT` patients is merged with its neighbor.
    """
    if length not in _PERIOD_FORMATS:
        raise InputError(
            f"--period: {length!r} is no period. {suggest_name(length, _PERIOD_FORMATS)}"
        )
    patients = cohort.encounters["patient"]
    if patients.n_unique() < MIN_CELL_COUNT:
        raise InputError(
            f"There are only {patients.n_unique()} patients to monitor, and the minimum is "
            f"{MIN_CELL_COUNT}. Give a longer period of data."
        )
    names, membership = [], np.zeros(0)
    if (dates := read_dates(cohort, column)) is not None:
        keys = dates.dt.to_string(_PERIOD_FORMATS[length])
        names = keys.unique().sort(nulls_last=True).fill_null(MISSING_LEVEL).to_list()
        membership = keys.fill_null(MISSING_LEVEL).to_numpy().astype(str)
    elif column is not None:
        _, names, membership = assign_groups(cohort, column)
    groups: list[list[str]] = [[]]
    for name in names:
        groups[-1].append(name)
        if patients.filter(np.isin(membership, groups[-1])).n_unique() >= MIN_CELL_COUNT:
            groups.append([])
    if (remainder := groups.pop()) and groups:
        groups[-1] += remainder
    periods = [
        Period(" to ".join(dict.fromkeys([group[0], group[-1]])), np.isin(membership, group))
        for group in groups
    ]
    return periods if len(periods) == 1 else [*periods, Period(ALL, np.ones(len(cohort), bool))]
