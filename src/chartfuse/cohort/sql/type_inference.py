"""Rewriting a SQL expression so that each column is read as the type that its use requires.

`age >= 18` reads numbers and `code LIKE '0%'` reads text, whatever else the column holds. Where the
expression does not tell, as in `a - b`, the types of the row's own cells decide.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import permutations, product
from typing import Any, ClassVar

from sqlglot import TokenType, exp, parse_one
from sqlglot.dialects import Postgres

from chartfuse.cohort.sql.operands import ROW_INDEX, ColumnView
from chartfuse.runtime.errors import InputError

NUMBER, TIME, TEXT, BOOLEAN = (
    ColumnView.NUMBER,
    ColumnView.TIME,
    ColumnView.TEXT,
    ColumnView.BOOLEAN,
)
_DATE_LITERAL = re.compile(r"(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)(:\d\d(?:\.\d+)?)?)?")
_NUMBER_LITERAL = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")
_MICROSECONDS_PER_DAY = 86_400_000_000
_ORDERINGS = (exp.GT, exp.GTE, exp.LT, exp.LTE)
_EQUALITIES = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ)
_PATTERN_MATCHES = (exp.Like, exp.ILike, exp.RegexpLike, exp.RegexpILike, exp.SimilarTo)
_CONDITIONS = (exp.Predicate, exp.Connector, exp.Not, exp.Boolean, *_PATTERN_MATCHES)
_SELECTORS = ("coalesce", "ifnull", "nullif", "greatest", "least", "if")
"""Functions that return one of their arguments."""
_AGGREGATES = re.compile(
    r"window|avg|sum|count|min|max|median|first|last|lag|lead|corr|(?:std|var|covar|quantile)\w+"
)
_SIGNATURES = {
    name: types
    for names, types in {
        "lower upper initcap trim ltrim rtrim concat concat_ws dpipe replace reverse left right "
        "substr substring split_part lpad rpad normalize": (TEXT, TEXT),
        "length char_length character_length octet_length bit_length strpos strposition": (
            TEXT,
            NUMBER,
        ),
        "starts_with ends_with regexp_like": (TEXT, BOOLEAN),
        "extract date_part datediff date_diff year quarter month week day hour minute": (
            TIME,
            NUMBER,
        ),
        "date_trunc": (TIME, TIME),
        "strftime": (TIME, TEXT),
        "date strptime": (TEXT, TIME),
    }.items()
    for name in names.split()
}
"""The argument type and the result type of each function that is not numeric."""


class _PolarsSql(Postgres):
    """Keeps each function's name and arguments as written, since Polars evaluates them."""

    class Tokenizer(Postgres.Tokenizer):
        IDENTIFIERS: ClassVar = ['"', "`"]
        KEYWORDS: ClassVar = Postgres.Tokenizer.KEYWORDS | {"//": TokenType.DIV}

    class Parser(Postgres.Parser):
        FUNCTIONS: ClassVar[dict[str, Any]] = {}
        FUNCTION_PARSERS: ClassVar = {
            name: Postgres.Parser.FUNCTION_PARSERS[name]
            for name in ("CAST", "TRY_CAST", "EXTRACT", "POSITION", "SUBSTRING", "TRIM")
        }


@lru_cache(maxsize=256)
def parse_tree(sql: str, key: str) -> exp.Expr:
    """Return the syntax tree of `sql`, with BETWEEN and CASE x spelled as comparisons.

    Raises InputError, which names the study key `key`, if `sql` has no clear value for one row.
    """
    tree = exp.paren(parse_one(sql, dialect=_PolarsSql))
    for node in reversed(list(tree.walk())):
        if isinstance(node, exp.Between):
            low, high = node.args["low"], node.args["high"]
            node.replace(exp.paren(exp.and_(node.this >= low, node.this <= high)))
        elif isinstance(node, exp.Case) and node.this:
            for branch in node.args["ifs"]:
                branch.set("this", node.this.eq(branch.this))
            node.set("this", None)
        elif _get_name(node) == "date" and len(node.expressions) == 1:
            node.replace(exp.cast(node.expressions[0], "date"))
    for node in tree.walk():
        if _AGGREGATES.fullmatch(_get_name(node)):
            raise InputError(
                f"{key} has an aggregate or window function, so a row's value would depend on the "
                "other rows. Compute it beforehand, as a column of the table."
            )
    return tree


class TypedSqlWriter:
    """Writes a syntax tree as SQL over typed views of its columns.

    Args:
        reference: Returns the SQL name of a column's view.
        get_cell_type: Returns a column's `Operand.cell_type` in the rows being evaluated.
        has_bounds: Returns whether a column holds a bound such as "<0.04".
    """

    def __init__(
        self,
        reference: Callable[[str, ColumnView], str],
        get_cell_type: Callable[[str], str | None],
        has_bounds: Callable[[str], bool],
    ) -> None:
        self._reference, self._get_cell_type = reference, get_cell_type
        self._has_bounds = has_bounds

    def write(
        self, node: exp.Expr, expected: ColumnView, ends: Mapping[str, ColumnView] = {}
    ) -> str:
        """Return `node` as SQL of the type `expected`. `ends` picks an end of each bound."""
        match node:
            case exp.Column():
                view = ends.get(node.name, NUMBER) if expected == NUMBER else expected
                return self._reference(node.name, view)
            case exp.Literal(is_string=True) if expected == TIME and _is_date(node):
                day, clock, seconds = _DATE_LITERAL.findall(node.name)[0]
                return f"TIMESTAMP '{day} {clock or '00:00'}{seconds or ':00'}'"
            case exp.Literal(is_int=True) if expected in (TEXT, ColumnView.PRESENT):
                return f"'{node.name}'"
            case exp.Interval():
                interval = f"INTERVAL '{node.name} {node.text('unit').lower()}'"
                days = _write_division(f"CAST({interval} AS BIGINT)", 1000 * _MICROSECONDS_PER_DAY)
                return days if expected == NUMBER else interval
            case exp.Add() | exp.Sub():
                return self._write_sum(node, expected, ends)
            case exp.Div() | exp.IntDiv():
                quotient = _write_division(
                    *(self.write(operand, NUMBER, ends) for operand in _get_operands(node))
                )
                return quotient if isinstance(node, exp.Div) else f"FLOOR({quotient})"
            case _ if isinstance(node, (exp.In, *_ORDERINGS, *_EQUALITIES)):
                return self._write_comparison(node)
            case exp.Like():
                node = exp.ILike(**node.copy().args)
        template = node.copy()
        for child, copy in zip(_get_operands(node), _get_operands(template), strict=True):
            child_sql = self.write(child, self._get_operand_type(node, child, expected), ends)
            if _get_name(node) in ("starts_with", "ends_with"):
                child_sql = f"LOWER({child_sql})"
            copy.replace(exp.var(child_sql))
        return template.sql(dialect=_PolarsSql)

    def infer_type(self, nodes: Sequence[exp.Expr], priority: Sequence[ColumnView]) -> ColumnView:
        """Return the common type of `nodes`: as the SQL states it, or else as their cells have.

        If they have several types, the first in `priority` is chosen.
        """
        for by_cells in (False, True):
            types = {view for node in nodes for view in self._iter_types(node, by_cells)}
            if types:
                return next(view for view in (*priority, BOOLEAN) if view in types)
        return priority[1]

    def infer_result(self, tree: exp.Expr) -> ColumnView:
        """Return the type of `tree`. Cells that it only selects stay text, as they were written."""
        if _is_selection(tree):
            return TEXT
        return self.infer_type([tree], (TIME, NUMBER, TEXT))

    def write_ends(self, node: exp.Expr) -> list[str]:
        """Return the number `node` at each combination of the ends of its bounds."""
        return [self.write(node, NUMBER, ends) for ends in self._combine_ends([node])]

    def _iter_types(self, node: exp.Expr, by_cells: bool) -> Iterator[ColumnView]:
        if isinstance(node, exp.Column):
            if cell_type := by_cells and self._get_cell_type(node.name):
                yield NUMBER if cell_type == "serial" else ColumnView(cell_type)
        elif isinstance(node, exp.Literal):
            is_long = node.is_int and len(node.name) > 15  # a float would round this identifier
            yield TIME if _is_date(node) else TEXT if node.is_string or is_long else NUMBER
        elif isinstance(node, exp.Add | exp.Sub):
            if by_cells or node.find(exp.Interval):
                yield TIME if self._get_sum_types(node).count(TIME) == 1 else NUMBER
        elif isinstance(node, _CONDITIONS):
            yield BOOLEAN
        elif isinstance(node, exp.Cast):
            yield _get_cast_type(node)
        elif choices := _get_choices(node):
            for choice in choices:
                yield from self._iter_types(choice, by_cells)
        elif not isinstance(node, exp.Null):
            yield _SIGNATURES.get(_get_name(node), (NUMBER, NUMBER))[1]

    def _get_operand_type(
        self, node: exp.Expr, operand: exp.Expr, expected: ColumnView
    ) -> ColumnView:
        name = _get_name(node)
        if any(operand is choice for choice in _get_choices(node)):
            return (
                ColumnView.PRESENT
                if expected == TEXT and name in ("coalesce", "ifnull")
                else expected
            )
        if isinstance(node, exp.Is) and isinstance(node.expression, exp.Null):
            is_column = isinstance(operand.unnest(), exp.Column)
            return (
                ColumnView.PRESENT
                if is_column
                else self.infer_type([operand], (TIME, NUMBER, TEXT))
            )
        if isinstance(node, _PATTERN_MATCHES):
            return TEXT
        if isinstance(node, exp.Connector | exp.Not | exp.Is | exp.Case) or name == "if":
            return BOOLEAN
        if isinstance(node, exp.Cast):
            return next(self._iter_types(operand, by_cells=False), _get_cast_type(node))
        if isinstance(operand, exp.Literal) and not operand.is_string:
            return NUMBER  # a length or an index, in a function of text
        return _SIGNATURES.get(name, (NUMBER, NUMBER))[0]

    def _get_sum_types(self, node: exp.Expr) -> tuple[ColumnView, ColumnView]:
        left, right = (
            self.infer_type([operand], (TIME, NUMBER, TEXT)) == TIME
            for operand in (node.this, node.expression)
        )
        subtrahend = node.expression.unnest()
        if isinstance(node, exp.Sub) and isinstance(subtrahend, exp.Column):
            right |= left and self._get_cell_type(subtrahend.name) == "serial"
        left |= isinstance(node, exp.Sub) and right
        if isinstance(subtrahend, exp.Interval):
            left |= NUMBER not in self._iter_types(node.this, by_cells=False) and not isinstance(
                node.this.unnest(), exp.Sub
            )
        return (TIME if left else NUMBER), (TIME if right else NUMBER)

    def _write_sum(
        self, node: exp.Expr, expected: ColumnView, ends: Mapping[str, ColumnView]
    ) -> str:
        """Write a sum or a difference. Between times, and added to a time, a number counts days."""
        types = self._get_sum_types(node)
        operator = "+" if isinstance(node, exp.Add) else "-"
        if (types.count(TIME) == 1) != (expected == TIME):
            if expected == TIME:
                return "CAST(NULL AS TIMESTAMP)"
            if types.count(TIME) == 1:
                types = (NUMBER, NUMBER)
        operands = (node.this, node.expression)
        # An interval is added as it is, since a month has no fixed number of days.
        if TIME not in types or isinstance(node.expression, exp.Interval):
            common_type = TIME if TIME in types else NUMBER
            left, right = (self.write(operand, common_type, ends) for operand in operands)
            return f"({left} {operator} {right})"
        left, right = (
            f"CAST(CAST({self.write(operand, TIME, ends)} AS TIMESTAMP) AS BIGINT)"
            if view == TIME
            else f"CAST(CAST({self.write(operand, NUMBER, ends)} AS DOUBLE) * "
            f"{_MICROSECONDS_PER_DAY} AS BIGINT)"
            for operand, view in zip(operands, types, strict=True)
        )
        if expected == TIME:
            return f"CAST({left} {operator} {right} AS TIMESTAMP)"
        return _write_division(f"{left} {operator} {right}", _MICROSECONDS_PER_DAY)

    def _write_comparison(self, node: exp.Expr) -> str:
        """A comparison with a bound is null unless all the values that it allows agree."""
        is_ordering = isinstance(node, _ORDERINGS)
        node = self._unquote_number(node) if is_ordering else node
        operands = _get_operands(node)
        view = self.infer_type(
            operands, (TIME, NUMBER, TEXT) if is_ordering else (TIME, TEXT, NUMBER)
        )
        corners = self._combine_ends(operands) if view == NUMBER else [{}]
        if len(corners) > 1 and isinstance(node, exp.In | exp.EQ | exp.NEQ):
            left, *others = operands
            equal = exp.or_(*(exp.and_(left >= other, left <= other) for other in others))
            return f"({self.write(equal.not_() if isinstance(node, exp.NEQ) else equal, BOOLEAN)})"
        results = []
        for ends in corners:
            template = node.copy()
            for operand, copy in zip(operands, _get_operands(template), strict=True):
                sql = self.write(operand, view, ends)
                if view == TEXT:  # IN takes only literals
                    is_literal = isinstance(operand, exp.Literal)
                    sql = sql.lower() if is_literal else f"LOWER({sql})"
                copy.replace(exp.var(sql))
            results.append(f"({template.sql(dialect=_PolarsSql)})")
        if len(results) == 1:
            return results[0]
        all_true, any_true = " AND ".join(results), " OR ".join(results)
        return f"(CASE WHEN {all_true} THEN TRUE WHEN NOT ({any_true}) THEN FALSE END)"

    def _unquote_number(self, ordering: exp.Expr) -> exp.Expr:
        """Return `age >= '18'` as `age >= 18` unless the cell is text: as text, '9' > '18'."""
        ordering = ordering.copy()
        for column, literal in permutations(_get_operands(ordering)):
            if (
                isinstance(column, exp.Column)
                and literal.is_string
                and _NUMBER_LITERAL.fullmatch(literal.name)
                and self._get_cell_type(column.name) not in ("text", "time")
            ):
                literal.replace(exp.Literal.number(literal.name))
        return ordering

    def _combine_ends(self, nodes: Sequence[exp.Expr]) -> list[dict[str, ColumnView]]:
        names = {
            part.name
            for node in nodes
            for part in node.walk(prune=lambda part: isinstance(part, _CONDITIONS))
            if isinstance(part, exp.Column)
        }
        bounded = sorted(filter(self._has_bounds, names))
        combinations = product((ColumnView.NEAR, ColumnView.FAR), repeat=len(bounded))
        return [dict(zip(bounded, ends, strict=True)) for ends in combinations]


def _write_division(dividend: str, divisor: str | int) -> str:
    """Polars multiplies by a constant's reciprocal, which rounds differently from a single row."""
    return f'(CAST({dividend} AS DOUBLE) / (CAST({divisor} AS DOUBLE) + 0 * "{ROW_INDEX}"))'


def _get_name(node: exp.Expr) -> str:
    return node.name.lower() if isinstance(node, exp.Anonymous) else node.key


def _get_operands(node: exp.Expr) -> list[exp.Expr]:
    if isinstance(node, exp.Case):
        branches = [part for branch in node.args["ifs"] for part in branch.iter_expressions()]
        return [*branches, *filter(None, [node.args.get("default")])]
    keywords = exp.Var | exp.DataType | exp.Identifier
    return [child for child in node.iter_expressions() if not isinstance(child, keywords)]


def _get_choices(node: exp.Expr) -> list[exp.Expr]:
    """Return the operands that `node` may evaluate to."""
    if isinstance(node, exp.Case):
        results = [branch.args["true"] for branch in node.args["ifs"]]
        return [*results, *filter(None, [node.args.get("default")])]
    if isinstance(node, exp.Paren) or _get_name(node) in _SELECTORS:
        return _get_operands(node)[_get_name(node) == "if" :]
    return []


def _is_selection(node: exp.Expr) -> bool:
    choices = _get_choices(node) if _get_name(node) in ("paren", "case", "if", "coalesce") else []
    is_leaf = isinstance(node, exp.Column | exp.Null) or node.is_string
    return is_leaf or (bool(choices) and all(map(_is_selection, choices)))


def _get_cast_type(node: exp.Cast) -> ColumnView:
    if node.to.is_type(*exp.DataType.TEMPORAL_TYPES):
        return TIME
    if node.to.is_type(*exp.DataType.TEXT_TYPES):
        return TEXT
    return BOOLEAN if node.to.is_type("boolean") else NUMBER


def _is_date(literal: exp.Literal) -> bool:
    return literal.is_string and bool(_DATE_LITERAL.fullmatch(literal.name))
