"""Detecting summary rows in an encounters table: totals, and units below the header."""

import numpy as np
import polars as pl

from chartfuse.cohort.flow import FlowStep
from chartfuse.cohort.raw_encounter_table import RawEncounterTable
from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.parsing.text import is_missing_token

_TOTAL_LABEL = (
    r"(?i)^\W*(?:(?:grand|sub|overall|sous)\W?)?(?:totals?|totaux|totale|sum|summe|somme|gesamt\w*"
    r"|mean|average|median|moyenne|count)(?: \pL+)?(?: ?[(:=].*)?\W*$"
)
_NUMBER = r"^\s*[<>+-]?\d[\d.,:/T -]*$"
_SAMPLE_ROWS, _MAX_CANDIDATES = 200, 50


def drop_summary_rows(
    table: RawEncounterTable, id_column: str | None = None, flow: list[FlowStep] | None = None
) -> RawEncounterTable:
    """Return `table` without its rows of totals or units, which are counted in `flow`.

    The candidates are the first two rows, the last, and those in which the first column or
    `id_column` is empty or says "Total".
    """
    if len(table) < 2:
        return table
    cells = table.frame.drop(LINE_COLUMN)
    keys = [cells.to_series(0), *([table.get_cells(id_column, "data.id")] if id_column else [])]
    candidates = {0, 1, len(cells) - 1}
    for key in keys:
        is_candidate = key.str.contains(_TOTAL_LABEL).fill_null(True)
        candidates.update(is_candidate.arg_true().head(_MAX_CANDIDATES))
    dropped = []
    for index in sorted(candidates):
        if id_column and _is_identifier(keys[-1][index]):
            continue
        row = pl.Series(cells.row(index), dtype=pl.String)
        if _is_totals_row(cells, row, index) or _is_units_row(cells, row, index):
            dropped.append(index)
    if not dropped or len(dropped) == len(table):
        return table
    if flow is not None:
        flow.append(FlowStep("encounters", "rows read", len(dropped), "read"))
        flow.append(FlowStep("encounters", "a row of totals or units", len(dropped)))
    return table.take(np.delete(np.arange(len(table)), dropped))


def _is_identifier(cell: str | None) -> bool:
    if cell is None or pl.Series([cell]).str.contains(_TOTAL_LABEL)[0]:
        return False
    return any(map(str.isdigit, cell))


def _is_totals_row(cells: pl.DataFrame, row: pl.Series, index: int) -> bool:
    """Return whether `row` has a label such as "Total", or a missing cell and a column's sum.

    A label counts only in a column of identifiers or numbers, or together with a missing cell.
    """
    has_gap = any(
        cells.to_series(column_index).null_count() == 1 for column_index in row.is_null().arg_true()
    )
    if row.count() and row.drop_nulls().head(1).str.contains(_TOTAL_LABEL)[0]:
        column = cells.to_series(row.is_not_null().arg_true()[0]).drop_nulls()
        is_label = column.str.contains(_TOTAL_LABEL)
        is_code = column.filter(~is_label).str.contains(r"^\S*\d")
        if 2 * is_code.sum() > len(is_code) or (has_gap and is_label.sum() == 1):
            return True
    if not has_gap:
        return False
    matches = []
    for column_index in row.cast(pl.Float64, strict=False).is_not_null().arg_true():
        numbers = cells.to_series(column_index).cast(pl.Float64, strict=False)
        value, others = numbers[index], numbers.clone().scatter(index, None)
        if (others > 0).sum() >= 3:
            matches.append(abs(others.sum() - value) <= 1e-6 * abs(value))
    return 2 * sum(matches) > len(matches)


def _is_units_row(cells: pl.DataFrame, row: pl.Series, index: int) -> bool:
    """Return whether `row` has words where the other rows have numbers or dates."""
    if row.str.contains(_NUMBER).any() and not row.str.contains("^0/1$").any():
        return False
    sample = cells.filter(pl.int_range(pl.len()) != index).head(_SAMPLE_ROWS)
    numeric_rates = sample.select(pl.all().str.contains(_NUMBER).mean().fill_null(0)).row(0)
    numeric = row.filter(pl.Series(numeric_rates) > 0.8)
    if numeric.str.contains(_NUMBER).sum() > numeric.str.contains("^0/1$").sum():
        return False
    word_count = (~is_missing_token(numeric)).sum()
    has_common_value = any(
        cell in sample.to_series(column_index) for column_index, cell in enumerate(row) if cell
    )
    return word_count >= (1 if row[0] is None else 2) and not has_common_value
