"""Inferring what a column holds from its cells and its name, and which columns give the times."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

import polars as pl

from chartfuse.cohort import column_names
from chartfuse.cohort.sql.expressions import are_mostly_dates
from chartfuse.cohort.variables import NUMBER, infer_variable_kind
from chartfuse.diagnostics.column_names import (
    BIRTH_NAME,
    ENCOUNTER_NAME,
    PATIENT_NAME,
    is_future_name,
    is_history_name,
    is_identifier_name,
    matches_name,
    normalize_name,
)
from chartfuse.diagnostics.future import read_times_leniently
from chartfuse.parsing.clocks import CLOCK_PATTERN, join_clocks, normalize_clocks, strip_midnight
from chartfuse.parsing.conventions import LINE_COLUMN, Conventions
from chartfuse.parsing.text import is_missing_token, read_short_text
from chartfuse.readers.builder.event_cells import resolve_image_paths
from chartfuse.readers.images import load_image
from chartfuse.runtime.errors import InputError

_SAMPLE_ROW_COUNT = 20_000
_SAMPLE_FILE_COUNT = 9
_IMAGE_SUFFIX = r"(?i)\.(?:jpe?g|png|tiff?|dcm|dicom|bmp)$"
_PATH = r"^\S*[/\\]\S*\d\S*$|^\S*\d\S*[/\\]\S*\p{L}{2}\S*$"
_COMPACT_DATE = r"^(?:19|20|21)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])$"
_SERIAL_DATE_RANGE = (25_000, 60_000)
"""A spreadsheet's day numbers from 1968 to 2064."""
_DATE_NAME = (
    r"\w*(date|datum|fecha|time|admit|arriv|disch|collected|released|resulted|signed)\w*(?<!id)"
    r"|\w+_(dt|at|on)"
)
_CLOCK_NAME = r"\w*(time|clock|hhmm|heure|zeit|hora|ora|tijd|_tm)\w*"

_TIME_WORDS = re.compile(r"date|datum|day|fecha|time|clock|heure|(uhr)?zeit|hora|_(dt|tm)$|_")
_UNRELATED_TIME_NAME = (
    r"(\w+_)?(stop|end|expir\w*|due|next|extract\w*|export\w*|etl|load\w*)(_?\w+)?"
)
"""Times of something other than the row: a prescription's end, or the export itself."""

TimeSetting = str | dict[str, str]


@dataclass(frozen=True, eq=False)
class SourceColumn:
    """One column of a source table, with its cells as text."""

    cells: pl.Series
    directories: tuple[Path, ...] = ()
    """The directories that a path in a cell may be relative to."""

    @property
    def name(self) -> str:
        """The column's name."""
        return self.cells.name

    @cached_property
    def values(self) -> pl.Series:
        """The cells of the first rows, without empty cells and missing-value markers."""
        words = read_short_text(self.cells.head(_SAMPLE_ROW_COUNT)).drop_nulls()
        return words.filter(~is_missing_token(words))

    @cached_property
    def numbers(self) -> pl.Series:
        """The cells as plain numbers, null where they are something else."""
        return self.cells.str.strip_chars().str.replace(",", ".").cast(pl.Float64, strict=False)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether nearly all cells are plain numbers, apart from the missing ones."""
        return 0 < 0.98 * len(self.values) <= self.numbers.head(_SAMPLE_ROW_COUNT).count()

    def matches_name(self, pattern: str) -> bool:
        """Return whether the column's name matches the regular expression `pattern`."""
        return matches_name(self.name, pattern)

    @cached_property
    def is_key(self) -> bool:
        """Whether every row has a different, non-empty cell."""
        return not self.cells.has_nulls() and self.cells.is_unique().all()

    @cached_property
    def is_time(self) -> bool:
        """Whether the cells are dates, with or without a time of day."""
        is_dated = are_mostly_dates(self.values) or self._compute_match_rate(_COMPACT_DATE) == 1
        if not is_dated and self.matches_name(_DATE_NAME) and len(self.values):
            numbers = self.values.str.replace(",", ".").cast(pl.Float64, strict=False)
            is_dated = numbers.is_between(*_SERIAL_DATE_RANGE).fill_null(False).all()
        return is_dated and not self.is_clock

    @cached_property
    def is_clock(self) -> bool:
        """Whether the cells are times of day. For bare digits, such as 1430, the name decides."""
        sample = self.values.head(500)
        if sample.is_empty() or normalize_clocks(sample).str.contains(CLOCK_PATTERN).mean() < 0.98:  # type: ignore[operator]
            return False
        if sample.str.contains(r"\d[:hH]\d").all():
            return True
        return (
            self.matches_name(_CLOCK_NAME) and sample.str.contains(r"^(?:1[3-9]|2[0-3])\d\d").any()
        )

    @cached_property
    def is_image(self) -> bool:
        """Whether the cells are paths with an image suffix, or of files that decode as images."""
        if self._compute_match_rate(_IMAGE_SUFFIX) > 0.5:
            return True
        if not self.directories or self.values.is_empty():
            return False
        sample = self.values.gather_every(len(self.values) // _SAMPLE_FILE_COUNT + 1)
        return 2 * sum(map(_is_image_file, resolve_image_paths(sample, self.directories))) > len(
            sample
        )

    @cached_property
    def is_path(self) -> bool:
        """Whether the cells look like file paths."""
        is_varied = 2 * self.values.n_unique() > len(self.values)
        has_letters = self._compute_match_rate(r"\p{L}{2}") > 0.9
        return is_varied and has_letters and self._compute_match_rate(_PATH) > 0.9

    @cached_property
    def is_text(self) -> bool:
        """Whether the cells are sentences, or phrases that vary too much to be categories."""
        if self.values.is_empty() or self.is_time or self.is_image or self.is_path:
            return False
        mean_word_count = self.values.str.count_matches(r"\p{L}{2,}").sum() / len(self.values)
        min_distinct = (min if mean_word_count >= 8 else max)(len(self.values) / 5, 20)
        is_token = self._compute_match_rate(r"^[!-~]*\d[!-~]*$") > 0.9  # such as a UUID
        return mean_word_count >= 1.5 and not is_token and self.values.n_unique() > min_distinct

    @cached_property
    def is_identifier(self) -> bool:
        """Whether the name or the nearly unique cells indicate an identifier."""
        if self.is_image:
            return False
        if is_identifier_name(self.name):
            return True
        if len(self.values) < 20 or self.values.n_unique() < 0.9 * len(self.values):
            return False
        if self.is_time or self.is_clock:
            return False
        if infer_variable_kind(self.values) != NUMBER:
            is_pair = self._compute_match_rate(r"^\d{2,3} ?/ ?\d{2,3}$") > 0.5  # a blood pressure
            return not (self.is_text or is_pair)
        integers = self.values.cast(pl.Int64, strict=False)
        is_sorted = integers.is_sorted() or integers.is_sorted(descending=True)
        has_identifier_name = self.matches_name(f"{PATIENT_NAME}|{ENCOUNTER_NAME}")
        return not integers.has_nulls() and (is_sorted or has_identifier_name)

    def _compute_match_rate(self, pattern: str) -> float:
        return int(self.values.str.contains(pattern).sum()) / max(len(self.values), 1)


def _is_image_file(path: str | None) -> bool:
    try:
        return path is not None and load_image(path) is not None
    except InputError:
        return False


def list_columns(frame: pl.DataFrame, directories: Sequence[Path] = ()) -> list[SourceColumn]:
    """Return the columns of the text table `frame`, whose paths are relative to `directories`."""
    return [SourceColumn(cells, tuple(directories)) for cells in frame.drop(LINE_COLUMN)]


def find_by_name(columns: list[SourceColumn], *patterns: str) -> SourceColumn | None:
    """Return the first of `columns` that matches the earliest possible of `patterns`."""
    return next(
        (column for pattern in patterns for column in columns if column.matches_name(pattern)), None
    )


@dataclass(frozen=True, eq=False)
class Timestamp:
    """A column of times, or of dates together with the column of their times of day."""

    date: SourceColumn
    clock: SourceColumn | None
    conventions: Conventions

    @cached_property
    def values(self) -> pl.Series:
        """The times of the first rows; null where they cannot be read."""
        cells = self.date.cells.head(_SAMPLE_ROW_COUNT)
        if self.clock:
            cells = join_clocks(cells, self.clock.cells.head(_SAMPLE_ROW_COUNT))
        return read_times_leniently(cells, self.conventions)

    @property
    def setting(self) -> TimeSetting:
        """The value that names this time in the study file."""
        if self.clock is None:
            return self.date.name
        return {"column": self.date.name, "clock": self.clock.name}

    def count_later_rows(self, other: Timestamp) -> int:
        """Return the number of rows in which this time is later than `other`."""
        return int((self.values > other.values).sum())


def _find_timestamps(columns: list[SourceColumn], conventions: Conventions) -> list[Timestamp]:
    """Return the times among `columns`, read by `conventions`, except dates of birth.

    Each column of times of day is joined to its date.
    """
    time_columns = [
        column
        for column in columns
        if column.is_time and not column.is_identifier and not column.matches_name(BIRTH_NAME)
    ]
    dates = [
        column
        for column in time_columns
        if not strip_midnight(column.values).str.contains(r"\d:\d").any()
    ]
    clocks = [column for column in columns if column.is_clock]
    joined = [
        Timestamp(date, clock, conventions)
        for clock in clocks
        if (date := _match_date(clock, dates, columns))
    ]
    # `chartdate` beside `charttime` is the same time with less precision.
    precise_stems = {_get_stem(column) for column in time_columns if column not in dates}
    return joined + [
        Timestamp(column, None, conventions)
        for column in time_columns
        if all(column is not time.date for time in joined)
        and not (column in dates and _get_stem(column) in precise_stems)
    ]


def choose_prediction_time(
    columns: list[SourceColumn], conventions: Conventions
) -> TimeSetting | None:
    """Return the time among `columns` that is named as the index time, or else the earliest.

    `conventions` says how ambiguous dates are read.
    """
    times = [
        time
        for time in _find_timestamps(columns, conventions)
        if 10 * time.date.cells.null_count() <= len(time.date.cells)
    ]
    times = [time for time in times if time.date.matches_name(r"(prediction|index)\w*")] or times
    times = [time for time in times if not is_history_name(time.date.name)] or times
    times = [time for time in times if not is_future_name(time.date.name)] or times
    readable = [time for time in times if time.values.count()] or times
    earliest = min(readable, key=lambda time: sum(map(time.count_later_rows, times)), default=None)
    return earliest.setting if earliest else None


def choose_event_times(
    columns: list[SourceColumn], encounter_columns: list[str], conventions: Conventions
) -> list[TimeSetting]:
    """Return the times of which the latest says when a row of an event table became known.

    The first is the one that is usually latest. The others are later than it in some rows.

    Args:
        columns: The event table's columns.
        encounter_columns: The encounters table's column names. An export often repeats them.
        conventions: How ambiguous dates are read.
    """
    times = _find_timestamps(columns, conventions)
    times = [
        time for time in times if not _is_unrelated_time(time.date, encounter_columns)
    ] or times
    # A date that is the same in every row is that of the export.
    times = [time for time in times if time.values.n_unique() > 1] or times
    if not times:
        return []
    # A column that few rows have, such as the time of an amendment, cannot be required.
    max_count = max(time.values.count() for time in times)
    well_filled = [time for time in times if 2 * time.values.count() >= max_count]
    latest = max(well_filled, key=lambda time: sum(map(time.count_later_rows, well_filled)))
    return [latest.setting, *(time.setting for time in times if time.count_later_rows(latest))]


def _is_unrelated_time(column: SourceColumn, encounter_columns: list[str]) -> bool:
    is_repeated = (
        bool(_get_stem(column))
        and column_names.find_column(column.name, encounter_columns) is not None
    )
    is_future = is_future_name(column.name) and not column.matches_name(r".*(final|event).*")
    return is_repeated or is_future or column.matches_name(_UNRELATED_TIME_NAME)


def _match_date(
    clock: SourceColumn, dates: list[SourceColumn], columns: list[SourceColumn]
) -> SourceColumn | None:
    """The date whose name is most like that of `clock`; of equals, the nearest one before it."""

    def rank_date(date: SourceColumn) -> tuple[int, float]:
        shared_length = (
            SequenceMatcher(None, _get_stem(date), _get_stem(clock)).find_longest_match().size
        )
        distance = abs(columns.index(clock) - columns.index(date) - 0.5)
        return shared_length * (shared_length >= 3), -distance

    compatible = [date for date in dates if is_future_name(date.name) >= is_future_name(clock.name)]
    return max(compatible, key=rank_date, default=None)


def _get_stem(column: SourceColumn) -> str:
    return _TIME_WORDS.sub("", normalize_name(column.name))
