"""Structured facts, imputed and scaled, with rare categories pooled."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from chartfuse.cohort import Cohort
from chartfuse.cohort.schema.quantity import Quantity
from chartfuse.cohort.schema.vocabulary import MIN_PATIENT_COUNT
from chartfuse.cohort.variables import SECOND_NUMBER
from chartfuse.features.extractors.base import FeatureBlock, FeatureState
from chartfuse.features.facts import COUNT, MISSING, UNIT_SEPARATOR, ColumnKey, Facts, compute_facts
from chartfuse.features.matrices import count_patients_per_column
from chartfuse.features.series import BASIC_STATISTICS, choose_windows
from chartfuse.parsing.results import NUMBER_PAIR
from chartfuse.parsing.spelling import normalize_code, normalize_name
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError, suggest_name

_RAMPS_PER_COLUMN = 6
_MAX_RAMP_COLUMNS = 120
RARE = "(rare)"
"""Pools the flags of few patients, which are uninformative and whose names could identify them."""
_MAX_SCORE = 8.0
_IS_SERIES_STATISTIC = pl.col("number") & ~pl.col("detail").str.contains(
    f"^($|{'|'.join(BASIC_STATISTICS)})"
)
_MIN_SERIES_PATIENTS = 200
"""With fewer patients, a further statistic of a test adds more noise than information."""
_ENTRIES_PER_BATCH, _ROWS_PER_BATCH = 1_000_000, 4_000


@dataclass(frozen=True)
class Ramps(FeatureState):
    """A piecewise-linear encoding, so that a linear model can learn that both extremes add risk.

    Ramp `i` rises by one as column `columns[i]` goes from `starts[i]` to `ends[i]`.
    """

    columns: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def fit(cls, matrix: sparse.csr_array, is_numeric: np.ndarray) -> Self:
        """Fit ramps between quantiles of the most complete `is_numeric` columns of `matrix`."""
        by_column = matrix.tocsc()
        counts = np.diff(by_column.indptr) * is_numeric
        column_count = min(_MAX_RAMP_COLUMNS, np.count_nonzero(counts))
        levels, ramps = np.linspace(0.01, 0.99, _RAMPS_PER_COLUMN + 1), []
        for column in np.argsort(-counts, kind="stable")[:column_count]:
            values = by_column.data[by_column.indptr[column] : by_column.indptr[column + 1]]
            knots = np.unique(np.quantile(values, levels).round(2))
            ramps += [(column, *bounds) for bounds in itertools.pairwise(knots) if len(knots) > 2]
        columns, starts, ends = np.reshape(ramps, (-1, 3)).T
        return cls(columns.astype(np.int64), starts, ends)

    def append_to(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """Return `matrix` and then its ramps, which are zero for a zero or missing value."""
        batches = []
        for start in range(0, max(matrix.shape[0], 1), _ROWS_PER_BATCH):
            batch = matrix[start : start + _ROWS_PER_BATCH]
            heights = self._compute_heights(batch[:, self.columns].toarray())
            ramps = sparse.csr_array(heights - self._compute_heights(0.0))
            batches.append(sparse.hstack([batch, ramps], format="csr", dtype=np.float32))
        return sparse.vstack(batches, format="csr") if len(batches) > 1 else batches[0]

    def merge_effects(self, effects: np.ndarray) -> np.ndarray:
        """Add the `effects` of the appended ramps to those of their original columns."""
        width = len(effects) - len(self.columns)
        return effects[:width] + np.bincount(self.columns, effects[width:], width)

    def _compute_heights(self, values: np.ndarray | float) -> np.ndarray:
        return np.clip((values - self.starts) / (self.ends - self.starts), 0, 1)


@dataclass(frozen=True)
class StructuredColumns(FeatureState):
    """The parts of each column's `ColumnKey`."""

    sources: list[str] = field(metadata={"key": "source"})
    details: list[str] = field(metadata={"key": "detail"})
    is_numeric: list[bool] = field(metadata={"key": "number"})

    def list_keys(self) -> list[ColumnKey]:
        """Return the key of each column."""
        return list(zip(self.sources, self.details, self.is_numeric, strict=True))


@dataclass(frozen=True)
class StructuredState(FeatureState):
    """The `columns` that enough patients have, with the robust `center` and `spread` of each."""

    columns: StructuredColumns
    center: np.ndarray = field(metadata={"key": "centre"})
    spread: np.ndarray
    ramps: Ramps | None = None
    """The piecewise-linear encoding that follows the columns, if there is one."""
    norm_factor: float | None = field(default=None, metadata={"key": "shrink"})
    """The multiplier of the columns and their `ramps`, if there are ramps."""
    selection_mask: np.ndarray | None = field(default=None, metadata={"key": "kept"})
    """Which columns a network reads. By default it reads all."""
    windows: list[int] | None = None
    """The hours of the recent windows, if there are features of time series."""

    def list_categories(self, variable: str) -> list[str]:
        """Return the categories of `variable` that have a column."""
        keys = self.columns.list_keys()
        return [detail for source, detail, _ in keys if source == variable and detail != RARE]

    def list_test_units(
        self, tests: Mapping[str, Quantity], variables: Collection[str]
    ) -> dict[str, list[str]]:
        """Return each test that has columns, other than `variables`, with their lowercase units.

        `tests` are those of the model's input schema. An empty string means no unit.
        """
        keys = dict.fromkeys(self.columns.list_keys())
        units = {
            name: {scale.unit.lower() for scale in test.scales if scale.unit}
            for name, test in tests.items()
        }
        return {
            name: [
                unit
                for unit in ["", *sorted(units.get(name, ()))]
                if (name, f"last{UNIT_SEPARATOR}{unit}" if unit else "last", True) in keys
            ]
            for name, detail, _ in keys
            if detail == COUNT and name not in variables
        }


@dataclass(frozen=True)
class StructuredBlock(FeatureBlock):
    """Centers numbers on their median, so a missing one is zero and the matrix is sparse."""

    state_class = StructuredState

    selected: Sequence[str] | None = None
    """The variables, tests, codes or kinds of code to keep. By default all are kept."""
    piecewise_norm: float | None = None
    """If set, `Ramps` are appended, and rows are scaled to this root mean square norm."""

    def prepare(
        self, cohort: Cohort, run_context: RunContext, state: StructuredState | None = None
    ) -> Facts:
        """Return the facts of `cohort`, with the windows of `state` or else suitable ones."""
        windows = state.windows if state else choose_windows(cohort)
        key = "facts", str(windows)
        return run_context.memoize(cohort, key, lambda: compute_facts(cohort, windows))

    def prepare_shared(
        self, cohort: Cohort, run_context: RunContext, state: StructuredState | None = None
    ) -> Facts:
        """Call `prepare`, which reads shared events as they are stored."""
        return self.prepare(cohort, run_context, state)

    def get_presence_mask(self, values: Facts) -> np.ndarray:
        """Return whether each row of `values` has a fact other than a missing-value flag."""
        observed = values.values[:, (values.columns["detail"] != MISSING).to_numpy()]
        return np.diff(observed.indptr) > 0

    def fit(self, values: Facts, patients: np.ndarray) -> StructuredState:
        """Select the columns of `values` that enough `patients` have, and fit their scaling."""
        columns = self._select_columns(values, patients)
        by_column = _align_columns(values, columns.rows()).tocsc()
        center, spread = np.zeros(len(columns)), np.ones(len(columns))
        for index in np.flatnonzero(columns["number"].to_numpy()):
            observed = by_column.data[by_column.indptr[index] : by_column.indptr[index + 1]]
            low, center[index], high = np.quantile(observed, [0.1, 0.5, 0.9])
            # For a normal distribution, the interdecile range is 2.56 standard deviations.
            spread[index] = (high - low) / 2.56 or observed.std() or np.inf
        del by_column  # The second pass below allocates matrices of the same size.
        keys = StructuredColumns.from_stored(columns.to_dict(as_series=False))
        has_series = columns.select(_IS_SERIES_STATISTIC.any()).item()
        state = StructuredState(
            keys, center, spread, windows=values.windows if has_series else None
        )
        if self.piecewise_norm is None:
            return state
        matrix = self.transform(values, state)
        is_eligible = columns["number"]
        if has_series:  # There are too many statistics to encode all.
            is_eligible &= columns["detail"].str.contains(r"^($|last|\d+h mean|mean)")
        ramps = Ramps.fit(matrix, is_eligible.to_numpy())
        norm = np.linalg.norm(ramps.append_to(matrix).data) / np.sqrt(len(values))
        return replace(state, ramps=ramps, norm_factor=float(self.piecewise_norm / max(norm, 1)))

    def transform(self, values: Facts, state: StructuredState) -> sparse.csr_array:
        """Return `values` in the columns of `state`, with numbers as compressed z-scores."""
        matrix = _align_columns(values, state.columns.list_keys())
        is_numeric = np.array(state.columns.is_numeric, dtype=bool)
        for start in range(0, matrix.nnz, _ENTRIES_PER_BATCH):
            batch = slice(start, start + _ENTRIES_PER_BATCH)
            entries, columns = matrix.data[batch], matrix.indices[batch]
            scores = (entries - state.center[columns]) / state.spread[columns]
            # Lab values have long tails and entry errors, which would dominate a linear model.
            compressed = np.clip(2 * np.arcsinh(scores / 2), -_MAX_SCORE, _MAX_SCORE)
            np.copyto(entries, compressed, where=is_numeric[columns])
        matrix = matrix.astype(np.float32)
        return state.ramps.append_to(matrix) * state.norm_factor if state.ramps else matrix

    def attribute_effects(
        self, cohort: Cohort, state: StructuredState, effects: np.ndarray
    ) -> dict[str, float]:
        """Sum `effects` by the variable, test or code of each column in `state`."""
        effects = state.ramps.merge_effects(effects) if state.ramps else effects
        totals: dict[str, float] = defaultdict(float)
        code_kinds = set(cohort.codes["kind"].fill_null("codes"))
        for (source, detail, _), effect in zip(state.columns.list_keys(), effects, strict=True):
            totals[detail if source in code_kinds else source] += float(effect)
        return dict(totals)

    def _select_columns(self, facts: Facts, patients: np.ndarray) -> pl.DataFrame:
        """Return the keys of the frequent columns, and then those of the pooled rare flags."""
        counts = count_patients_per_column(facts.values, patients)
        is_selected = self._match_selected(facts.columns, counts > 0)
        # A result such as 120/80 is two numbers. Only version 1 models also have it as a flag.
        is_pair = facts.columns["detail"].str.contains(NUMBER_PAIR)
        is_selected &= ~(is_pair & facts.columns["source"].is_in(facts.paired_tests)).to_numpy()
        is_series = facts.columns.select(_IS_SERIES_STATISTIC).to_series().to_numpy()
        is_selected &= ~is_series | (counts >= _MIN_SERIES_PATIENTS)
        frequent = facts.columns.filter(is_selected & (counts >= MIN_PATIENT_COUNT))
        rare = facts.columns.filter(is_selected & (counts > 0) & (counts < MIN_PATIENT_COUNT))
        pooled = rare.filter(~pl.col("number")).with_columns(detail=pl.lit(RARE))
        columns = pl.concat([frequent, pooled]).unique(maintain_order=True)
        counts = count_patients_per_column(_align_columns(facts, columns.rows()), patients)
        return columns.filter(counts >= MIN_PATIENT_COUNT)

    def _match_selected(self, columns: pl.DataFrame, is_observed: np.ndarray) -> np.ndarray:
        """Return which `columns` `selected` names. An error suggests only observed columns."""
        if self.selected is None:
            return np.ones(len(columns), dtype=bool)
        sources = np.array(
            [_normalize_key(name.removesuffix(SECOND_NUMBER)) for name in columns["source"]], str
        )
        details = np.array([*map(_normalize_key, columns["detail"])], str)
        is_selected = np.zeros(len(columns), dtype=bool)
        for name in self.selected:
            matches = (sources == _normalize_key(name)) | (details == _normalize_key(name))
            if not matches.any():
                raise InputError(
                    f"selected: the cohort has no variable, measurement or code {name!r}. "
                    + suggest_name(
                        name, columns["source"].filter(is_observed).unique(maintain_order=True)
                    )
                )
            is_selected |= matches
        return is_selected


def _normalize_key(name: str) -> str:
    return normalize_name(normalize_code(name))


def _align_columns(facts: Facts, keys: Iterable[ColumnKey]) -> sparse.csr_array:
    """Return `facts` with one column per key. Any other flag goes to its source's rare column."""
    index_by_key = {key: index for index, key in enumerate(keys)}
    destinations = np.array(
        [
            index_by_key.get(key, index_by_key.get((key[0], RARE, key[2]), -1))
            for key in facts.columns.iter_rows()
        ],
        dtype=np.int32,
    )
    selected = facts.values[:, destinations >= 0]
    entries = (selected.data, destinations[destinations >= 0][selected.indices], selected.indptr)
    matrix = sparse.csr_array(entries, (len(facts), len(index_by_key)))
    matrix.sum_duplicates()
    return matrix
