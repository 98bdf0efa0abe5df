"""SQL expressions over a table whose cells are still text. A row's value depends on it alone."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import polars as pl

from chartfuse.cohort import column_names
from chartfuse.cohort.faults import emit_warning
from chartfuse.cohort.sql.operands import DATE_PATTERN, ROW_INDEX, ColumnView, Operand
from chartfuse.parsing.conventions import Conventions, locate_cell_errors
from chartfuse.parsing.text import NO, YES, cast_to_text
from chartfuse.runtime.errors import InputError

if TYPE_CHECKING:
    from sqlglot.exp import Expr

_MIN_CELLS_TO_WARN = 2


def list_referenced_columns(sql: str, key: str) -> list[str]:
    """Return the names of the columns that `sql`, the value of the study key `key`, reads."""
    try:
        return pl.sql_expr(_quote_end_column(sql)).meta.root_names()
    except pl.exceptions.PolarsError as error:
        raise _make_syntax_error(key, error) from None


def evaluate_expression(
    sql: str, frame: pl.DataFrame, conventions: Conventions, source: str, key: str
) -> pl.Series:
    """Return the value of `sql` for each row of `frame`.

    Args:
        sql: The expression. A cell that does not have the type which it requires is null.
        frame: The table.
        conventions: How ambiguous numbers and dates are read.
        source: The table's name, for error messages.
        key: The study key that holds `sql`, for error messages.
    """
    from sqlglot.errors import SqlglotError

    from chartfuse.cohort.sql.type_inference import parse_tree

    operands = {
        name: Operand(
            frame[column_names.require_column(name, frame.columns, source, key)], conventions
        )
        for name in dict.fromkeys(list_referenced_columns(sql, key))
    }
    try:
        return _ExpressionEvaluator(
            parse_tree(_quote_end_column(sql), key), operands, frame, source, key
        ).run()
    except SqlglotError as error:
        raise _make_syntax_error(key, error) from None
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"{key} cannot be applied to {source}: {str(error).splitlines()[0]}. "
            "Put text and dates in single quotes, and numbers in none."
        ) from None


def evaluate_condition(
    sql: str, frame: pl.DataFrame, conventions: Conventions, source: str, key: str
) -> pl.Series:
    """Return whether each row meets the condition `sql`; False where it is null.

    The parameters are those of `evaluate_expression`.
    """
    values = evaluate_expression(sql, frame, conventions, source, key)
    if values.dtype == pl.String:
        answers = Operand(values, conventions).read(ColumnView.PRESENT).str.to_lowercase()
        if answers.is_in([*YES, *NO]).all():
            values = answers.is_in(YES)
    if values.dtype != pl.Boolean:
        raise InputError(f'{key} must be true or false for each row, as "age >= 18" is.')
    return values.fill_null(False)


def are_mostly_dates(words: pl.Series) -> bool:
    """Return whether most of the non-empty `words` start with a date."""
    non_null = words.drop_nulls()
    return 2 * non_null.str.contains(DATE_PATTERN).sum() > len(non_null)


class _ExpressionEvaluator:
    """Evaluates a syntax tree once for each combination of cell types that its meaning needs."""

    def __init__(
        self, tree: Expr, operands: dict[str, Operand], frame: pl.DataFrame, source: str, key: str
    ) -> None:
        self._tree, self._operands, self._frame = tree, operands, frame
        self._source, self._key = source, key
        self._views = {ROW_INDEX: pl.int_range(len(frame), dtype=pl.UInt32, eager=True)}
        self._untyped = self._find_untyped_columns()

    def run(self) -> pl.Series:
        untyped = self._untyped
        if not untyped or self._frame.is_empty():
            value = self._compile_expression({})
            return pl.DataFrame(self._views).with_columns(__value=value)["__value"]
        cell_types = {name: self._read_view(name, ColumnView.CELL_TYPE) for name in untyped}
        groups = pl.DataFrame(cell_types | {ROW_INDEX: self._views[ROW_INDEX]}).partition_by(
            untyped, as_dict=True
        )
        parts = []
        for types, group in groups.items():
            value = self._compile_expression(dict(zip(untyped, types, strict=True)))
            rows = pl.DataFrame(self._views)[group[ROW_INDEX]]
            parts.append(rows.with_columns(__value=value).select(ROW_INDEX, "__value"))
        non_null = [part for part in parts if part["__value"].count()] or parts[:1]
        if len({part["__value"].dtype for part in non_null}) > 1:
            non_null = [part.with_columns(_format_values(part["__value"])) for part in non_null]
        rows = self._views[ROW_INDEX].alias(ROW_INDEX).to_frame()
        return rows.join(pl.concat(non_null), on=ROW_INDEX, how="left", maintain_order="left")[
            "__value"
        ]

    def _find_untyped_columns(self) -> list[str]:
        """Return the columns whose type the SQL leaves to their cells."""
        from chartfuse.cohort.sql.type_inference import TypedSqlWriter

        lookups: dict[str, None] = {}
        writer = TypedSqlWriter(lambda *_: ROW_INDEX, lookups.setdefault, lambda _: False)
        writer.write(self._tree, writer.infer_result(self._tree))
        return list(lookups)

    def _compile_expression(self, cell_types: Mapping[str, str | None]) -> pl.Expr:
        from chartfuse.cohort.sql.type_inference import TypedSqlWriter

        writer = TypedSqlWriter(self._reference_view, cell_types.get, self._has_bounds)
        view = writer.infer_result(self._tree)
        value = pl.sql_expr(writer.write(self._tree, view))
        if view != ColumnView.NUMBER or len(ends := writer.write_ends(self._tree)) == 1:
            return value
        return _restore_bound(value.cast(pl.Float64), [pl.sql_expr(end) for end in ends])

    def _reference_view(self, name: str, view: ColumnView) -> str:
        alias = f"{view}_{list(self._operands).index(name)}"
        if alias not in self._views:
            self._views[alias] = values = self._read_view(name, view)
            if (
                not values.count()
                and name not in self._untyped
                and self._operands[name].present.count() >= _MIN_CELLS_TO_WARN
            ):
                emit_warning(
                    f"{self._key} reads {name!r} as a {view}, and no cell of it in {self._source} "
                    "is one. Text goes in single quotes."
                )
        return f'"{alias}"'

    def _read_view(self, name: str, view: ColumnView) -> pl.Series:
        with locate_cell_errors(self._source, self._frame, self._operands[name].name):
            return self._operands[name].read(view)

    def _has_bounds(self, name: str) -> bool:
        with locate_cell_errors(self._source, self._frame, self._operands[name].name):
            return self._operands[name].has_bounds


def _restore_bound(limit: pl.Expr, ends: list[pl.Expr]) -> pl.Expr:
    """Return `limit` as text, with its comparator where all `ends` lie on one side of it."""
    low, high = pl.min_horizontal(ends), pl.max_horizontal(ends)
    comparator = pl.coalesce(
        pl.when(high < limit).then(pl.lit("<")),
        pl.when(low > limit).then(pl.lit(">")),
        pl.when(low < limit, high == limit).then(pl.lit("<=")),
        pl.when(high > limit, low == limit).then(pl.lit(">=")),
        pl.lit(""),
    )
    return comparator + limit.map_batches(_format_values, pl.String)


def _format_values(values: pl.Series) -> pl.Series:
    """Return `values` as text. A fourth decimal keeps 1.234 from being read as thousands."""
    text = cast_to_text(values)
    if values.dtype.is_numeric():
        return text.str.replace(r"^-?[1-9]\d{0,2}\.\d{3}$", "${0}0")
    return text


def _quote_end_column(sql: str) -> str:
    if re.search(r"(?i)\bwhen\b", sql):
        return sql
    # Outside CASE, `end` can only be the column.
    return re.sub(
        r"""(?i)('[^']*'|"[^"]*")|\bend\b""", lambda match: match[1] or f'"{match[0]}"', sql
    )


def _make_syntax_error(key: str, error: Exception) -> InputError:
    cause = str(error).splitlines()[0][:200]
    return InputError(f'{key} is not a SQL expression such as "age >= 18": {cause}')
