"""Reading a numeric target, and dividing its range into strata."""

import numpy as np
import polars as pl

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.faults import InvalidChartsError
from chartfuse.labels.cells import clear_missing_markers
from chartfuse.labels.targets import Label, LabelColumn
from chartfuse.outcomes.regression.encoding import encode_numbers
from chartfuse.parsing.conventions import locate_cell_errors
from chartfuse.parsing.numbers import parse_numerals
from chartfuse.parsing.text import read_short_text
from chartfuse.runtime.errors import InputError, quote_cell

KIND = "regression"
_MAX_NUMERIC_CLASSES = 10
_MIN_NUMERIC_FRACTION = 0.9
"""A few cells of text in a column of numbers are errors to report, and not classes."""


def has_many_numbers(cohort: Cohort, name: str) -> bool:
    """Return whether the column `name` of the source of `cohort` has too many numbers for classes.

    All of the source counts, so that sampling and filtering do not change the kind of a label.
    """
    words, values = _parse_source_column(cohort, name)
    is_numeric = values.count() >= _MIN_NUMERIC_FRACTION * words.count()
    return is_numeric and values.drop_nulls().n_unique() > _MAX_NUMERIC_CLASSES


def read_number_target(cohort: Cohort, name: str, saved_label: Label | None) -> LabelColumn:
    """Read the column `name` of `cohort`. Without `saved_label`, it needs two distinct values."""
    words, values = (
        column.gather(cohort.source_indices) for column in _parse_source_column(cohort, name)
    )
    location = f"{cohort.raw_encounters.source}: the label {name!r}"
    invalid = cohort.encounters.select("id", cell=words).filter(
        words.is_not_null() & values.is_null()
    )
    if len(invalid):
        raise InvalidChartsError(
            {
                encounter: f"{location} has the value {quote_cell(cell)}, which is not a number. "
                "Correct it, or leave the cell blank."
                for encounter, cell in invalid.rows()
            }
        )
    if not saved_label and values.drop_nulls().n_unique() < 2:
        raise InputError(
            f"{location} has {'only one' if values.count() else 'no'} value in these "
            f"{len(cohort):,} encounters, and a model needs several to learn from. Check the "
            "column, data.where and any --limit."
        )
    label = saved_label or Label(name, (), kind=KIND)
    return LabelColumn(label, encode_numbers(values.to_numpy()), {"blank": values.null_count()})


def select_cut_points(values: np.ndarray) -> list[float]:
    """Return the rounded tertiles of `values`, as inclusive upper limits of non-empty strata."""
    distinct = np.unique(values)
    if len(distinct) < 2:
        return []
    spread = np.subtract(*np.quantile(distinct, [0.75, 0.25]))
    tertiles = np.quantile(values, [1 / 3, 2 / 3]).round(1 - int(np.floor(np.log10(spread))))
    cut_points = tertiles.clip(distinct[0], distinct[-2])
    first_indices = np.unique(np.searchsorted(distinct, cut_points, "right"), return_index=True)[1]
    return cut_points[first_indices].tolist()


def _parse_source_column(cohort: Cohort, name: str) -> tuple[pl.Series, pl.Series]:
    """Return the cells as text, null where missing, and as numbers, null where not numeric."""
    table = cohort.source_encounters.raw_encounters
    cells = table.get_cells(name, "task.labels")
    words = clear_missing_markers(read_short_text(cells))
    with locate_cell_errors(table.source, table.frame, cells.name):
        return words, parse_numerals(
            cells if cells.dtype.is_numeric() else words, table.conventions
        )
