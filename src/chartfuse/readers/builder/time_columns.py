"""An event's time from several columns: a date with its clock, and the latest of several times."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import polars as pl

from chartfuse.parsing.clocks import join_clocks
from chartfuse.parsing.conventions import LINE_COLUMN, Causes, Conventions
from chartfuse.parsing.offsets import read_offsets
from chartfuse.parsing.times import (
    TIME_ZONE_HINT,
    Times,
    convert_midnights_to_dates,
    read_valid_times,
)
from chartfuse.readers.builder.ambiguity import read_times_independently
from chartfuse.readers.settings import TimeColumn
from chartfuse.runtime.errors import InputError

_EXTRA_ROLE_PREFIX = "__time"


def select_time_reader(unit: str | None, is_scoring: bool) -> Callable[..., tuple[Times, Causes]]:
    """Return the function that reads a column of offsets in `unit`, or else of dates.

    It has the signature of `read_valid_times`. If `is_scoring`, no cell depends on another.
    """
    if unit:
        return partial(read_offsets, unit=unit, is_scoring=is_scoring)
    return read_times_independently if is_scoring else read_valid_times


def get_time_roles(columns: Sequence[TimeColumn]) -> dict[str, str]:
    """Return the column name for each role that `columns` fills. The first role is "time"."""
    roles = {}
    for index, entry in enumerate(columns):
        time_role, clock_role = _get_role_names(index)
        roles[time_role] = entry.column
        if entry.clock:
            roles[clock_role] = entry.clock
    return roles


def drop_extra_time_roles(roles: Mapping[str, str]) -> dict[str, str]:
    """Return `roles` without those that `read_latest_times` has merged into "time"."""
    return {role: name for role, name in roles.items() if not role.startswith(_EXTRA_ROLE_PREFIX)}


def read_latest_times(
    rows: pl.DataFrame,
    roles: Mapping[str, str],
    conventions: Conventions,
    source: str,
    units: Sequence[str],
    is_scoring: bool,
) -> tuple[Times, Causes]:
    """Return each row's latest time, and an error message by row index for unreadable cells.

    A row whose first time is empty is undated: a result that has been collected and not released
    is not known. The other times can only postpone a row.

    Args:
        rows: Has LINE_COLUMN and a column for each of `roles`.
        roles: The table's column name by role, including those from `get_time_roles`.
        conventions: How ambiguous dates are read.
        source: The table's name, for error messages.
        units: The unit of each column, if they have offsets. Otherwise it is empty.
        is_scoring: Whether each cell is read independently of the others.
    """
    columns: list[Times] = []
    errors: Causes = {}
    while (names := _get_role_names(len(columns)))[0] in roles:
        time_role, clock_role = names
        cells, title = rows[time_role], roles[time_role]
        if clock_role in roles:
            cells, title = join_clocks(cells, rows[clock_role]), f"{title} + {roles[clock_role]}"
        frame = pl.DataFrame([cells, rows[LINE_COLUMN]])
        read_column = select_time_reader(units[len(columns)] if units else None, is_scoring)
        times, column_errors = read_column(frame, time_role, conventions, source, title)
        columns.append(times)
        errors |= column_errors
    if len(columns) == 1:
        return columns[0], errors
    zoned = {times.is_zoned for times in columns} - {None}
    if len(zoned) > 1:
        raise InputError(
            f"{source}: only some of its time columns have a time zone. {TIME_ZONE_HINT}"
        )
    values = [times.values for times in columns]
    if not units:  # a date stored as midnight would lose to an earlier time of the same day
        values = [*map(convert_midnights_to_dates, values)]
    latest = pl.DataFrame(values).max_horizontal().set(values[0].is_null(), None)
    return Times(latest.alias("time"), next(iter(zoned), None)), errors


def _get_role_names(index: int) -> tuple[str, str]:
    time_role = f"{_EXTRA_ROLE_PREFIX}_{index}"
    return time_role if index else "time", f"{time_role}_clock"
