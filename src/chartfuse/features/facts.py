"""Variables, measurements and codes as one sparse table of named facts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from scipy import sparse

from chartfuse.cohort import Cohort
from chartfuse.cohort.event_spans import SPAN, get_spans, set_spans
from chartfuse.cohort.variables import SECOND_NUMBER
from chartfuse.features.series import EventRanges, compute_statistics
from chartfuse.parsing.results import NUMBER_PAIR

type ColumnKey = tuple[str, str, bool]
"""A column's `source` (a variable, test or kind of code), its `detail` (a statistic, category or
code), and whether it is a `number` (no entry means missing) or a flag (no entry means false)."""
type _Batch = tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame, pl.DataFrame]
MISSING, COUNT, UNIT_SEPARATOR = "(missing)", "count", " in "
ELAPSED_HOURS = "hours since the start"
_KEY_SCHEMA = pl.Schema({"source": pl.String, "detail": pl.String, "number": pl.Boolean})
_ENTRIES_PER_BATCH, _MAX_SHARED_ROWS_PER_BATCH = 250_000, 4_000


@dataclass(frozen=True)
class Facts:
    """The unscaled structured data of a cohort."""

    values: sparse.csr_array
    """Encounters by columns. A stored zero is an observed zero."""
    columns: pl.DataFrame
    """The `ColumnKey` of each column."""
    paired_tests: list[str]
    """The tests with a result of two numbers, such as 120/80."""
    windows: list[int] | None = None
    """The hours of the recent windows, or None if there are no features of time series."""

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, values=self.values[rows])


class _Entries(NamedTuple):
    """Cells of the matrix, whose columns are given as indices of `keys`."""

    keys: Sequence[ColumnKey]
    key_indices: np.ndarray
    rows: np.ndarray
    values: np.ndarray


def compute_facts(cohort: Cohort, windows: list[int] | None = None) -> Facts:
    """Return the facts of `cohort`, with the features of time series if `windows` are given.

    Batches of rows keep peak memory near the result's size.
    """
    index_by_key: dict[ColumnKey, int] = {}
    batches = [
        _build_matrix(_tabulate_batch(*batch, windows), len(batch[0]), index_by_key)
        for batch in _split_cohort(cohort)
    ]
    columns = pl.DataFrame(list(index_by_key), _KEY_SCHEMA, orient="row").with_row_index()
    # The order ignores case, so that LACTATE and Lactate give the same model.
    columns = columns.sort(pl.col("source", "detail").str.to_lowercase(), *_KEY_SCHEMA.names())
    sorted_indices = np.argsort(columns["index"].to_numpy()).astype(np.int32)
    for batch in batches:
        batch.resize(batch.shape[0], len(index_by_key))
        batch.indices = sorted_indices[batch.indices]
        batch.has_sorted_indices = False
        batch.sort_indices()
    values = sparse.vstack(batches, format="csr")
    results = cohort.measurements
    is_pair = results["value"].is_not_null() & results["text"].str.contains(NUMBER_PAIR)
    paired_tests = results["name"].filter(is_pair).unique().to_list()
    return Facts(values, columns.drop("index"), paired_tests, windows)


def _split_cohort(cohort: Cohort) -> Iterator[_Batch]:
    """Yield the encounters, variables, measurements and codes of each batch of rows."""
    tables = cohort.measurements, cohort.codes
    entry_count = sum(map(len, tables)) + len(cohort) * cohort.variables.width
    batch_size = max(len(cohort) * _ENTRIES_PER_BATCH // max(entry_count, 1), 1)
    if cohort.has_shared_events:
        batch_size = min(batch_size, _MAX_SHARED_ROWS_PER_BATCH)
    bounds = np.arange(0, max(len(cohort), 1), batch_size)
    slicers = [_slice_events(table, bounds, batch_size) for table in tables]
    for start, measurements, codes in zip(bounds.tolist(), *slicers, strict=True):
        rows = slice(start, start + batch_size)
        yield cohort.encounters[rows], cohort.variables[rows], measurements, codes


def _slice_events(table: pl.DataFrame, bounds: np.ndarray, size: int) -> Iterator[pl.DataFrame]:
    """Yield the events of the `size` rows from each of `bounds`, with `row` counted from there."""
    starts, stops = get_spans(table)
    lows = np.searchsorted(np.maximum.accumulate(stops), bounds, "right")
    for bound, low, high in zip(bounds, lows, np.searchsorted(starts, bounds + size), strict=True):
        spans = (np.clip(side[low:high] - bound, 0, size) for side in (starts, stops))
        yield set_spans(table[low:high], *spans)


def _build_matrix(
    tables: Iterator[_Entries], row_count: int, index_by_key: dict[ColumnKey, int]
) -> sparse.csr_array:
    """Return the finite entries of `tables`, in the columns of `index_by_key`, which it extends."""
    parts = [(np.zeros(0), np.zeros(0, np.int32), np.zeros(0, np.int32))]
    for keys, key_indices, rows, values in tables:
        is_finite = np.isfinite(values)
        key_indices, columns = key_indices[is_finite], np.zeros(len(keys), np.int32)
        for index in np.flatnonzero(np.bincount(key_indices, minlength=len(keys))).tolist():
            columns[index] = index_by_key.setdefault(keys[index], len(index_by_key))
        parts.append((values[is_finite], rows[is_finite].astype(np.int32), columns[key_indices]))
    values, *coordinates = map(np.concatenate, zip(*parts, strict=True))
    return sparse.csr_array((values, tuple(coordinates)), (row_count, len(index_by_key)))


def _tabulate_batch(
    encounters: pl.DataFrame,
    variables: pl.DataFrame,
    measurements: pl.DataFrame,
    codes: pl.DataFrame,
    windows: list[int] | None,
) -> Iterator[_Entries]:
    if "start" in encounters.columns:
        hours = (encounters["time"] - encounters["start"]).dt.total_seconds() / 3600
        yield _tabulate_columns([hours.alias(ELAPSED_HOURS)])
    if numeric := [column for column in variables if column.dtype != pl.String]:
        yield _tabulate_columns(numeric)
    flags = []
    if categorical := [column for column in variables if column.dtype == pl.String]:
        # The variables are processed together, since each Polars call has a fixed cost.
        indices, rows = np.divmod(np.arange(len(categorical) * len(variables)), len(variables))
        sources = pl.Series([column.name for column in categorical]).gather(indices)
        cells = {"row": rows.astype(np.uint32), "source": sources, "detail": pl.concat(categorical)}
        flags.append(pl.DataFrame(cells))
    if len(measurements):
        yield from _tabulate_statistics(measurements, encounters["time"], windows)
        flags += _list_result_flags(measurements)
    if len(codes):
        flags.append(_select_flags(codes, pl.col("kind").fill_null("codes"), pl.col("code")))
    if flags:
        table = pl.concat(flags, how="diagonal").drop_nulls("detail").fill_null(1)
        ranges = EventRanges.from_events(
            table.sort("row", maintain_order=True), ("source", "detail")
        )
        keys = [(source, detail, False) for source, detail in ranges.keys]
        yield _Entries(keys, ranges.key_indices, ranges.rows, np.ones(len(ranges.rows)))


def _tabulate_columns(columns: list[pl.Series]) -> _Entries:
    """Return the numbers in `columns`, with a flag in place of each missing one."""
    values = pl.concat(columns)
    indices, rows = np.divmod(np.arange(len(values)), len(columns[0]))
    keys = [key for x in columns for key in ((x.name, "", True), (x.name, MISSING, False))]
    key_indices = 2 * indices + values.is_null().to_numpy()
    return _Entries(keys, key_indices, rows, values.fill_null(1).cast(pl.Float64).to_numpy())


def _select_spans(table: pl.DataFrame) -> list[str]:
    return [name for name in ("row", SPAN) if name in table.columns]


def _select_flags(table: pl.DataFrame, source: pl.Expr, detail: pl.Expr) -> pl.DataFrame:
    return table.select(*_select_spans(table), source=source, detail=detail)


def _list_result_flags(measurements: pl.DataFrame) -> list[pl.DataFrame]:
    """Return each test's text results, and whether it left its reference range."""
    name, value = pl.col("name"), pl.col("value")
    return [
        _select_flags(measurements.drop_nulls("text"), name, pl.col("text").str.to_lowercase()),
        _select_flags(measurements.filter(value < pl.col("low")), name, pl.lit("below range")),
        _select_flags(measurements.filter(value > pl.col("high")), name, pl.lit("above range")),
    ]


def _tabulate_statistics(
    measurements: pl.DataFrame, times: pl.Series, windows: list[int] | None
) -> Iterator[_Entries]:
    """Yield each test's log count and statistics. Different units never share a column."""
    spans = _select_spans(measurements)
    tests = EventRanges.from_events(measurements.select(*spans, "name"), ("name",))
    keys = [(name, COUNT, False) for (name,) in tests.keys]
    yield _Entries(keys, tests.key_indices, tests.rows, np.log1p(tests.stops - tests.starts))
    suffix = (UNIT_SEPARATOR + pl.col("unit").str.to_lowercase()).fill_null("")
    numeric = measurements.drop_nulls("value").select(
        *spans, "time", "name", "value", "text", suffix=suffix
    )
    second_numbers = numeric.drop_nulls("text").with_columns(
        value=pl.col("text").str.extract(NUMBER_PAIR).cast(pl.Float64),
        suffix=SECOND_NUMBER + pl.col("suffix"),
    )
    results = pl.concat([numeric, second_numbers.drop_nulls("value")]).drop("text")
    ranges = EventRanges.from_events(results, ("name", "suffix"))
    for statistic, values in compute_statistics(ranges, times, windows):
        keys = [(name, statistic + suffix, True) for name, suffix in ranges.keys]
        yield _Entries(keys, ranges.key_indices, ranges.rows, values)
