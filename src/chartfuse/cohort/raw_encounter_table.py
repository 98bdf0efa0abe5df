"""The user's encounters table as text, and the encounters that are read from it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from chartfuse.cohort import column_names
from chartfuse.cohort.faults import Faults
from chartfuse.cohort.sql import expressions
from chartfuse.cohort.variables import (
    CATEGORY,
    NUMBER,
    SECOND_NUMBER,
    has_number_pairs,
    infer_variable_kind,
    read_variable,
)
from chartfuse.parsing.conventions import Conventions, locate_cell_errors
from chartfuse.parsing.identifiers import read_identifiers
from chartfuse.parsing.offsets import read_offsets, rebase_offsets
from chartfuse.parsing.results import parse_results
from chartfuse.parsing.text import read_short_text
from chartfuse.parsing.times import TIME_ZONE_HINT, Times, read_times, read_valid_times
from chartfuse.runtime.errors import InputError


@dataclass(frozen=True, eq=False)
class RawEncounterTable:
    """The user's encounters table as text, with the conventions for parsing its columns.

    In each method, `name` is a column, matched regardless of letter case and separators, and `key`
    is the study key that refers to it, for error messages.
    """

    source: str
    """The name of the table, for error messages."""
    frame: pl.DataFrame
    conventions: Conventions
    is_converted: bool = False
    """Whether a ValueSchema has applied the units in these cells to the cohort's variables."""
    dtypes: dict[str, pl.DataType] = field(default_factory=dict)
    """The type of each column in the source, before it became text."""

    def __len__(self) -> int:
        return len(self.frame)

    def has_column(self, name: str) -> bool:
        """Return whether the table has the column `name`."""
        return (
            column_names.find_column(
                name, self._columns_by_key.get(column_names.normalize_column_name(name), ())
            )
            is not None
        )

    def take(self, rows: np.ndarray) -> Self:
        """Return the rows at the indices `rows`."""
        return replace(self, frame=self.frame[rows])

    def get_cells(self, name: str, key: str) -> pl.Series:
        """Return the unparsed cells of the column `name`."""
        candidates = (
            self._columns_by_key[column_names.normalize_column_name(name)]
            if self.has_column(name)
            else self.frame.columns
        )
        return self.frame.get_column(
            column_names.require_column(name, candidates, self.source, key)
        )

    @cached_property
    def _columns_by_key(self) -> dict[str, list[str]]:
        """The columns by their normalized names, so that a lookup does not scan a wide table."""
        columns: dict[str, list[str]] = {}
        for column in self.frame.columns:
            name = column.partition(column_names.DUPLICATE_SUFFIX)[0]
            columns.setdefault(column_names.normalize_column_name(name), []).append(column)
        return columns

    def read_text(self, name: str, key: str) -> pl.Series:
        """Return the column `name` as trimmed text, null where a cell is empty."""
        return read_short_text(self.get_cells(name, key)).alias(name)

    def read_identifiers(self, name: str, key: str) -> pl.Series:
        """Return the column `name` as identifiers."""
        cells = self.get_cells(name, key)
        with locate_cell_errors(self.source, self.frame, cells.name):
            return read_identifiers(cells)

    def infer_kinds(self, name: str, key: str, is_category: bool = False) -> dict[str, str]:
        """Return the kind of each variable in the column `name`: two for cells such as 120/80."""
        cells = self.get_cells(name, key)
        kind = CATEGORY if is_category else infer_variable_kind(cells)
        is_pair = kind == NUMBER and has_number_pairs(cells)
        return {name: kind} | ({name + SECOND_NUMBER: NUMBER} if is_pair else {})

    def parse_results(self, name: str, key: str, *fields: str) -> pl.DataFrame:
        """Return the `fields` of `parse_results` for the column behind the variable `name`."""
        cells = self.get_cells(name.removesuffix(SECOND_NUMBER), key)
        with locate_cell_errors(self.source, self.frame, cells.name):
            return parse_results(cells, self.conventions, fields)

    def read_variable(self, name: str, kind: str, key: str) -> pl.Series:
        """Return the variable `name`, parsed as `kind`."""
        if name.endswith(SECOND_NUMBER):
            return self.parse_results(name, key, "second").to_series().alias(name)
        cells = self.get_cells(name, key)
        with locate_cell_errors(self.source, self.frame, cells.name):
            return read_variable(cells, kind, self.conventions).alias(name)

    def read_times(self, name: str, key: str, is_zoned: bool | None = None) -> Times:
        """Return the column `name` as times.

        `is_zoned` says whether the times that these will be compared with have a time zone. A
        mismatch is an InputError.
        """
        cells = self.get_cells(name, key)
        with locate_cell_errors(self.source, self.frame, cells.name):
            times = read_times(cells, self.conventions)
        if None not in (is_zoned, times.is_zoned) and is_zoned != times.is_zoned:
            raise InputError(
                f"{self.source}: of {name!r} and the prediction time, only one has a time zone. "
                + TIME_ZONE_HINT
            )
        return times

    def clear_invalid_times(self, name: str, key: str) -> tuple[Self, dict[int, str]]:
        """Return the table with the invalid times of `name` cleared, and their errors by index."""
        cells = self.get_cells(name, key)
        _, errors = read_valid_times(self.frame, cells.name, self.conventions, self.source)
        cleared = cells.clone().scatter(list(errors), None) if errors else cells
        return replace(self, frame=self.frame.with_columns(cleared)), errors

    def evaluate(self, sql: str, key: str) -> pl.Series:
        """Return the value of the expression `sql` for each row."""
        return expressions.evaluate_expression(sql, self.frame, self.conventions, self.source, key)

    def evaluate_condition(self, sql: str, key: str) -> pl.Series:
        """Return whether each row meets the condition `sql`."""
        return expressions.evaluate_condition(sql, self.frame, self.conventions, self.source, key)


@dataclass(frozen=True, eq=False)
class SourceEncounters:
    """Every encounter in the source, including those that the study leaves out.

    Labels are computed from these, since a readmission counts even if it is not in the cohort.
    """

    raw_encounters: RawEncounterTable
    encounters: pl.DataFrame
    """The columns id, patient and time."""
    is_zoned: bool | None
    """Whether the prediction times are in UTC. None if none has a time of day."""
    faults: Faults = field(default_factory=dict)
    """The encounters whose prediction time cannot be parsed."""
    uses_offsets: bool = False
    """Whether all times are offsets, which are counted from `OFFSET_ORIGIN` and are not dates."""
    starts: pl.Series | None = None
    """In a study with dates, each encounter's start, if the prediction time is counted from it."""
    first_times: pl.Series | None = None
    """With repeated predictions, the time of each encounter's first. `encounters` has the last."""

    def take(self, rows: np.ndarray) -> Self:
        """Return the encounters at the indices `rows`."""
        return replace(
            self,
            raw_encounters=self.raw_encounters.take(rows),
            encounters=self.encounters[rows],
            starts=None if self.starts is None else self.starts.gather(rows),
            first_times=None if self.first_times is None else self.first_times.gather(rows),
        )

    def check_time_kind(self, is_offset: bool, name: str) -> None:
        """Raise InputError unless the times `name` can be compared with the study's other times.

        `is_offset` says whether they are offsets from the encounter's start.
        """
        if self.uses_offsets and not is_offset:
            raise InputError(
                f"{name} has no unit, and the study's other times are offsets from the encounter's "
                'start. For offsets, write { column = "...", unit = "min" }. For dates, name the '
                'start under [data]: time = { column = "admitted", offset = "48h" }.'
            )
        if is_offset and not self.uses_offsets and self.starts is None:
            raise InputError(
                f"{name} has offsets, and the prediction time is a date that does not show the "
                'encounter\'s start. Under [data], write time = "48h", or count from the start: '
                'time = { column = "admitted", offset = "48h" }.'
            )

    def read_times(self, name: str, unit: str | None, key: str) -> Times:
        """Return the column `name` as times that can be compared with the prediction times.

        With a `unit`, the column has offsets from the encounter's start. Errors cite `key`.
        """
        table = self.raw_encounters
        column = table.get_cells(name, key).name
        self.check_time_kind(unit is not None, f"{table.source}, column {column!r} ({key}),")
        if unit is None:
            return table.read_times(name, key, self.is_zoned)
        times, errors = read_offsets(
            table.frame, column, table.conventions, table.source, unit=unit
        )
        for message in errors.values():
            raise InputError(message)
        if self.starts is None:
            return times
        return Times(rebase_offsets(times.values, self.starts), None)
