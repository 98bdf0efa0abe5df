"""How a model's training data was read, so that new charts are read in the same way."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import polars as pl

from chartfuse.cohort import column_names
from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.faults import Exclusion, Faults
from chartfuse.cohort.question import FittedQuestion
from chartfuse.cohort.raw_encounter_table import SourceEncounters
from chartfuse.cohort.schema.value_schema import ValueSchema
from chartfuse.cohort.schema.value_schema_v1 import recover_value_schema
from chartfuse.cohort.sql.conditions import (
    find_literals,
    map_strings,
    remove_comments,
    replace_columns,
    split_conjuncts,
)
from chartfuse.cohort.sql.expressions import evaluate_condition, list_referenced_columns
from chartfuse.cohort.table_rules import TableRule, get_consensus
from chartfuse.cohort.variables import NUMBER, SECOND_NUMBER, YES_NO, read_variable
from chartfuse.parsing.conventions import Conventions
from chartfuse.parsing.text import cast_to_text
from chartfuse.runtime.errors import InputError

_KEY = "the model's data.where"
_EQUALITY = re.compile(r"(?i)(?<![<>])=|<>|\b(?:in|like|ilike|case)\b")


@dataclass(frozen=True, eq=False)
class InputSchema:
    """The reading rules that are saved with a model. They contain no patient's data."""

    layout: dict[str, Any]
    """The [data] keys of the prediction time, the lookback, the columns and the conventions."""
    variable_kinds: dict[str, str]
    """The kind of each variable that the model reads."""
    values: ValueSchema
    """The names, units and ranges of the variables and the tests."""
    rules: dict[str, TableRule]
    """By modality, and for the encounters table, the filters and the parsing decisions."""
    conditions: tuple[str, ...] = ()
    """The conjuncts of `data.where` that test only the model's variables."""
    is_version_1: bool = False
    """Whether the model was saved without `rules` and `conditions`."""
    questions: dict[str, FittedQuestion] = field(default_factory=dict)
    """By name, the variables that are extracted from the notes."""
    extract: Callable[[Cohort], Cohort] | None = None
    """Adds the answers to `questions` to a cohort. The model supplies it, and it is not saved."""

    @classmethod
    def fit(cls, cohort: Cohort) -> Self:
        """Return the schema of `cohort`, which holds only the modalities that the model reads."""
        layout, source_encounters = cohort.layout, cohort.source_encounters
        conditions = [
            _rewrite_on_variables(sql, layout.get("derive", {}), cohort.variable_kinds)
            for sql in split_conjuncts(cohort.origin.data.where if cohort.origin else None)
        ]
        keys = _get_identifier_columns(layout)
        return cls(
            _remove_private_keys(layout, cohort.variable_kinds, source_encounters),
            cohort.variable_kinds,
            ValueSchema.fit(cohort),
            cohort.rules,
            tuple(
                sql
                for sql in conditions
                if sql and not _is_identifying(sql, keys, source_encounters)
            ),
            questions=cohort.extraction.select_questions(cohort.variable_kinds),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the keys of a saved model that `from_json` reads."""
        schema = {
            "values": self.values.to_json(),
            "rules": {
                name: rule.model_dump(mode="json", exclude_defaults=True)
                for name, rule in self.rules.items()
            },
            "conditions": list(self.conditions),
            "is_version_1": self.is_version_1,
        }
        if self.questions:
            schema["questions"] = {
                name: question.model_dump(mode="json") for name, question in self.questions.items()
            }
        return {
            "layout": self.layout,
            "variable_kinds": self.variable_kinds,
            "input_schema": schema,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Return the schema of the model `saved`. That of a version 1 model is derived."""
        layout, kinds = saved["layout"], saved["variable_kinds"]
        if (schema := saved.get("input_schema")) is None:
            values = recover_value_schema(saved)
            return cls(_remove_private_keys(layout, kinds), kinds, values, {}, is_version_1=True)
        return cls(
            layout,
            kinds,
            ValueSchema.model_validate(schema["values"]),
            {name: TableRule.parse(rule, "the model") for name, rule in schema["rules"].items()},
            tuple(schema["conditions"]),
            schema["is_version_1"],
            {
                name: FittedQuestion.parse(question, "the model")
                for name, question in schema.get("questions", {}).items()
            },
        )

    @property
    def variable_columns(self) -> list[str]:
        """The columns of the encounters table that the variables are read from."""
        columns = _get_variable_columns(self.variable_kinds)
        return [name for name in columns if not column_names.find_column(name, self.questions)]

    def defer_extraction(self) -> Self:
        """Return a schema that reads charts, and leaves the slow part to `complete_extraction`."""
        return replace(self, extract=None) if self.questions else self

    def complete_extraction(self, cohort: Cohort) -> Cohort:
        """Return `cohort`, which was read by `defer_extraction()`, as this schema reads it."""
        return self.apply(cohort) if self.questions else cohort

    def get_rule(self, table: str) -> TableRule:
        """Return the rule for `table`: a modality, or the encounters table."""
        include_undated = "time" not in self.layout
        if self.is_version_1:
            return TableRule(clock_kinds=None, dates_only=True, known=include_undated)
        rule = self.rules.get(table) or TableRule(known=include_undated)
        if rule.day_first is None:
            day_first = get_consensus(other.day_first for other in self.rules.values())
            return rule.model_copy(update={"day_first": day_first})
        return rule

    def without_filters(self, modality: str, keys: Iterable[str]) -> Self:
        """Return the schema without the filters `keys` of `modality`."""
        if modality not in self.rules:
            return self
        rule = self.rules[modality].model_dump(exclude={*keys, "requires_kind"})
        return replace(self, rules=self.rules | {modality: TableRule.model_validate(rule)})

    def apply(self, cohort: Cohort) -> Cohort:
        """Return `cohort` with the model's variables, in its spellings and units.

        A chart that does not meet `conditions`, or has an impossible value, is marked in `faults`.
        """
        cohort = replace(cohort, input_schema=self)
        if self.questions:
            if self.extract is None:
                return cohort
            cohort = self.extract(cohort)
        if self.variable_kinds:
            cohort = cohort.with_variables(self.variable_kinds)
        cohort = self.values.apply(cohort)
        return cohort.with_faults(_find_ineligible(cohort, self.conditions, self.values))

    def reject_missing_time(self, source: str) -> None:
        """Raise InputError for the dated rows of `source` if the model has a prediction time."""
        if (time := self.layout.get("time", {})).get("column"):
            rule = f"{time['column']!r} + {time.get('offset', '0h')}"
            raise InputError(
                f"{source} has dated rows, and the model reads a chart only up to {rule}. The "
                f"encounters have no column {time['column']!r}. Add it, or name the column that "
                "stands for it: --set data.time.column=NAME."
            )


def select_derivations(derive: Mapping[str, str], columns: Iterable[str]) -> dict[str, str]:
    """Return the entries of `derive` that `columns` need. The others may need the outcome."""
    needed = set(map(column_names.normalize_column_name, columns))
    for name, sql in reversed(list(derive.items())):
        if column_names.normalize_column_name(name) in needed:
            needed.update(
                map(
                    column_names.normalize_column_name,
                    list_referenced_columns(sql, f"data.derive.{name}"),
                )
            )
    return {
        name: sql
        for name, sql in derive.items()
        if column_names.normalize_column_name(name) in needed
    }


def _get_variable_columns(variables: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.removesuffix(SECOND_NUMBER) for name in variables))


def get_prediction_interval(layout: Mapping[str, Any]) -> str:
    """Return the duration between repeated predictions in `layout`, or "" if there are none."""
    return str(layout.get("time", {}).get("every") or "")


def _get_identifier_columns(layout: Mapping[str, Any]) -> list[str]:
    standard = ["id", "patient"] if layout.get("format") else []
    return [*standard, *filter(None, map(layout.get, ("id", "patient")))]


def _remove_private_keys(
    layout: Mapping[str, Any],
    variables: Iterable[str],
    source_encounters: SourceEncounters | None = None,
) -> dict[str, Any]:
    """Return `layout` with only the derivations that the inputs need and that name no patient."""
    time = layout.get("time", {})
    inputs = [*_get_variable_columns(variables), *layout.get("text", ()), *layout.get("image", ())]
    lookback, until = layout.get("lookback"), time.get("until", {}).get("column")
    lookback = lookback["column"] if isinstance(lookback, Mapping) else lookback
    inputs += filter(None, (time.get("column"), time.get("clock"), until, lookback))
    inputs += (keys := _get_identifier_columns(layout))
    public = {
        name: remove_comments(sql)
        for name, sql in layout.get("derive", {}).items()
        if not _is_identifying(sql, keys, source_encounters)
    }
    derive = select_derivations(public, inputs)
    others = {key: value for key, value in layout.items() if key != "derive"}
    return others | ({"derive": derive} if derive else {})


def _rewrite_on_variables(
    sql: str, derive: Mapping[str, str], variables: Collection[str]
) -> str | None:
    """Return the condition `sql` in terms of `variables`, or None if it tests another column.

    A column of `derive` that is no variable is replaced by its expression.
    """
    for name, expression in reversed(list(derive.items())):
        if not column_names.find_column(name, variables):
            sql = replace_columns(sql, {name: f"({remove_comments(expression)})"})
    columns = list_referenced_columns(sql, "data.where")
    return (
        sql
        if columns and all(column_names.find_column(name, variables) for name in columns)
        else None
    )


def _find_ineligible(cohort: Cohort, conditions: Iterable[str], values: ValueSchema) -> Faults:
    """Return the charts of `cohort` that fail one of `conditions` and have no other fault.

    The conditions test the variables as the model reads them, in the spellings and units of
    `values`. A missing value fails a comparison, as it did in training.
    """
    exclusions: dict[str, str] = {}
    for sql in conditions:
        cause = Exclusion(f"outside the model's training cohort, which required {sql}")
        failing = cohort.encounters["id"].filter(~_check_condition(cohort, sql, values))
        exclusions = dict.fromkeys(failing, cause) | exclusions
    return {
        encounter_id: cause
        for encounter_id, cause in exclusions.items()
        if encounter_id not in cohort.faults
    }


def _check_condition(cohort: Cohort, sql: str, values: ValueSchema) -> pl.Series:
    kinds = {
        name: cohort.variable_kinds[name]
        for column in list_referenced_columns(sql, _KEY)
        for name in [column_names.require_column(column, cohort.variable_kinds, "The model", _KEY)]
    }

    def match_spelling(literal: str) -> str:
        spellings = [
            read_variable(pl.Series([literal]), kind, Conventions())[0]
            if kind == YES_NO
            else values.variables[name].vocabulary.match(literal.lower())
            for name, kind in kinds.items()
            if kind != NUMBER and "%" not in literal
        ]
        return next(
            (spelling for spelling in spellings if spelling and spelling != literal.lower()),
            literal.lower(),
        )

    frame = pl.DataFrame([_format_variable(cohort, name, sql) for name in kinds])
    conventions = replace(cohort.raw_encounters.conventions, decimal=".")
    return evaluate_condition(map_strings(sql, match_spelling), frame, conventions, "a chart", _KEY)


def _format_variable(cohort: Cohort, name: str, sql: str) -> pl.Series:
    """Return the variable `name` as the text cells that `sql` can compare with its literals."""
    cells, kind = cast_to_text(cohort.variables[name]), cohort.variable_kinds[name]
    if kind == NUMBER:  # <0.04 does not meet ">= 0.04", although its value is 0.04
        bounds = cohort.raw_encounters.parse_results(name, _KEY, "bound")["bound"]
        return (cast_to_text(bounds).fill_null("") + cells).alias(name)
    if kind == YES_NO and "'" not in sql:
        is_boolean = not find_literals(sql) or "true" in sql.lower() or "false" in sql.lower()
        return cells.replace(["yes", "no"], ["true", "false"] if is_boolean else ["1", "0"])
    return cells


def _is_identifying(
    sql: str, key_columns: list[str], source: SourceEncounters | None = None
) -> bool:
    """Return whether `sql` reads one of `key_columns`, or quotes another identifier of `source`.

    Another identifier is a column, such as a record number or a name, that has about one value
    for each patient and no decimals. Such an expression must not be saved with a model.
    """
    columns = list_referenced_columns(sql, "a saved expression")
    if not {*map(column_names.normalize_column_name, key_columns)}.isdisjoint(
        map(column_names.normalize_column_name, columns)
    ):
        return True
    if source is None or not _EQUALITY.search(sql):
        return False
    literals = [literal.lower() for literal in find_literals(sql)]
    for name in filter(source.raw_encounters.has_column, columns):
        cells = source.raw_encounters.read_text(name, "a saved expression").str.to_lowercase()
        rows = pl.DataFrame({"cell": cells, "patient": source.encounters["patient"]}).drop_nulls()
        owners = rows.group_by("cell").agg(pl.col("patient").n_unique())
        unique_cells = owners.filter(patient=1)["cell"]
        if (
            len(unique_cells) >= 0.9 * rows["patient"].n_unique()
            and not unique_cells.str.contains(r"^-?\d*[.,]\d+$").any()
            and unique_cells.is_in(literals).any()
        ):
            return True
    return False
