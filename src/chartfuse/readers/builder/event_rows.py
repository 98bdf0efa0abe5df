"""Streaming a table of events, and selecting its rows by owner, SQL condition and kind.

The filters of a modality are recorded in training, and applied again at scoring.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from chartfuse.cohort import column_names
from chartfuse.cohort.flow import FlowReason, FlowStep
from chartfuse.cohort.sql.conditions import find_literals, replace_columns, split_conjuncts
from chartfuse.cohort.sql.expressions import evaluate_condition, list_referenced_columns
from chartfuse.cohort.table_rules import ROLE_PREFIX, TableRule
from chartfuse.parsing.conventions import LINE_COLUMN, Conventions, locate_cell_errors
from chartfuse.parsing.identifiers import IdentifierIndex
from chartfuse.parsing.text import cast_to_text, map_distinct, read_free_text, read_short_text
from chartfuse.readers.source import Feed
from chartfuse.runtime.errors import InputError

OWNER = "__owner"
_SAMPLE_ROWS, _MAX_CHARTS_WITHOUT_ROWS = 1000, 10
_CATEGORICAL_ROLES = ("name", "unit", "low", "high", "kind", "code", "description")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True)
class Owners:
    """The encounters or patients that the identifiers in a table's `column` may refer to."""

    column: str
    cohort_ids: pl.Series
    """The distinct identifiers in the cohort. An owner's index is its index here."""
    source_ids: pl.Series
    """The identifiers in the source, including those that the study excludes."""
    is_scoring: bool = False


def stream_rows(
    feed: Feed,
    roles: dict[str, str],
    owners: Owners | None,
    where: str | None,
    conventions: Conventions,
    flow: list[FlowStep],
) -> Iterator[pl.DataFrame]:
    """Yield batches of the rows of `feed` that have one of `owners` and meet the SQL `where`.

    Their columns are OWNER, LINE_COLUMN and `roles`. Without `owners`, every row has the owner 0.
    """
    table, key = feed.table, f"{feed.key}.where"
    condition_columns = (
        [table.require(name, key) for name in list_referenced_columns(where, key)] if where else []
    )
    columns = [*roles.values(), *condition_columns]
    if owners:
        batches = _select_owned_rows(feed, columns, owners, flow)
    else:
        batches = (
            batch.with_columns(pl.lit(0, pl.UInt32).alias(OWNER)) for batch in table.read(columns)
        )
    for batch in batches:
        if where:
            passes = evaluate_condition(where, batch, conventions, table.name, key)
            batch = _filter_rows(batch, passes, feed.modality, f"do not meet {key}", flow)
        yield _select_roles(batch, roles, as_categorical=bool(owners))


def _select_owned_rows(
    feed: Feed, columns: list[str], owners: Owners, flow: list[FlowStep]
) -> Iterator[pl.DataFrame]:
    table = feed.table
    # The cohort's identifiers come first, so that an index in `lookup` is also an owner's index.
    lookup = IdentifierIndex(
        pl.concat([owners.cohort_ids, owners.source_ids]).unique(maintain_order=True)
    )
    row_count = match_count = 0
    samples = []
    for batch in table.read_batches([owners.column, *columns]):
        batch = batch.filter(~pl.all_horizontal(pl.exclude(LINE_COLUMN).is_null()))
        with locate_cell_errors(table.name, batch, owners.column):
            owner = lookup.find_indices(batch[owners.column])
            lookup.reject_near_matches(batch[owners.column].filter(owner.is_null()))
        row_count, match_count = row_count + len(batch), match_count + owner.count()
        if not match_count:
            samples.append(cast_to_text(batch[owners.column].head(_SAMPLE_ROWS)))
        flow.append(FlowStep(feed.modality, "rows read", len(batch), "read"))
        is_in_cohort = (owner < len(owners.cohort_ids)).fill_null(False)
        yield _filter_rows(
            batch.with_columns(owner.alias(OWNER)),
            is_in_cohort,
            feed.modality,
            FlowReason.UNMATCHED_OWNER,
            flow,
        )
    if row_count and not (match_count or feed.is_standard or _may_have_no_rows(owners, samples)):
        raise InputError(
            f"{table.name}: no value of {owners.column!r} matches an encounter or a patient, "
            f"whose identifiers look like {owners.cohort_ids[0]!r}. Check id and patient in "
            f"{feed.key}."
        )


def _may_have_no_rows(owners: Owners, samples: list[pl.Series]) -> bool:
    """Return whether a few charts to score have identifiers of the same form as the `samples`."""
    if not owners.is_scoring or len(owners.cohort_ids) > _MAX_CHARTS_WITHOUT_ROWS:
        return False
    cohort_patterns, table_patterns = (
        ids.str.replace_all(r"\d", "0").str.replace_all(r"\p{L}", "a")
        for ids in (owners.cohort_ids, pl.concat(samples))
    )
    return bool(cohort_patterns.is_in(table_patterns.implode()).any())


def _filter_rows(
    batch: pl.DataFrame, mask: pl.Series, table: str, reason: str, flow: list[FlowStep]
) -> pl.DataFrame:
    """Return the rows of `batch` where `mask` is true.

    The others are counted in `flow`, under `table` and `reason`.
    """
    flow.append(FlowStep(table, reason, len(batch) - int(mask.sum())))
    return batch.filter(mask)


def _select_roles(batch: pl.DataFrame, roles: dict[str, str], as_categorical: bool) -> pl.DataFrame:
    columns = [batch[OWNER], batch[LINE_COLUMN]]
    for role, column in roles.items():
        cells = batch[column].alias(role)
        is_number = role in ("low", "high") and cells.dtype.is_numeric()
        if as_categorical and role in _CATEGORICAL_ROLES and not is_number:
            cells = cast_to_text(cells).cast(pl.Categorical)
        elif role == "report" or (role == "text" and roles.keys().isdisjoint(("line", "note_id"))):
            # A batch at a time, or all notes would be in memory twice.
            cells = read_free_text(cells)
        columns.append(cells)
    return pl.DataFrame(columns)


@dataclass
class EventFilter:
    """Filters the feeds of one modality, and counts the dropped rows in `flow`.

    `model_rule` is the model's rule at scoring, and None in training.
    """

    model_rule: TableRule | None
    flow: list[FlowStep]
    _feeds: list[tuple[Feed, dict[str, str]]] = field(default_factory=list)
    _seen_kinds: set[str] = field(default_factory=set)
    _dropped_kinds: set[str] = field(default_factory=set)

    def add_feed(self, feed: Feed, roles: dict[str, str]) -> str | None:
        """Register `feed`, whose columns fill `roles`, and return its SQL condition, if any."""
        self._feeds.append((feed, roles))
        conditions = [feed.settings.where] if feed.settings.where else []
        for conjunct in self.model_rule.where if self.model_rule and not feed.is_column else ():
            columns = {ROLE_PREFIX + role: f'"{name}"' for role, name in roles.items()}
            sql = replace_columns(conjunct, columns)
            if all(map(feed.table.find, list_referenced_columns(sql, feed.key))):
                conditions.append(sql)
            else:
                reason = f"table lacks a column of the model's condition {sql}"
                self.flow.append(FlowStep(feed.modality, reason, 1, "note"))
        if len(conditions) < 2:
            return next(iter(conditions), None)
        return " AND ".join(f"({sql}\n)" for sql in conditions)

    def requires_kind(self, feed: Feed) -> bool:
        """Return whether `feed` must have a column of kinds."""
        return _has_kind_filter(feed) or bool(self.model_rule and self.model_rule.requires_kind)

    def filter_kinds(self, batch: pl.DataFrame, feed: Feed) -> pl.DataFrame:
        """Return the rows of `batch` whose kind both `feed` and the model's rule allow."""
        role, rule = get_kind_role(feed.modality), self.model_rule or TableRule()
        if role not in batch.columns or feed.is_column:
            return batch
        if not (_has_kind_filter(feed) or rule.kinds or rule.exclude_kinds):
            return batch
        row_kinds = normalize_kinds(batch[role])
        passes = _match_kinds(row_kinds, feed.settings.kinds, feed.settings.exclude_kinds)
        if rule.kinds or rule.exclude_kinds:
            passes &= _match_kinds(row_kinds, rule.kinds, rule.exclude_kinds)
        self._seen_kinds.update(row_kinds.drop_nulls().unique())
        self._dropped_kinds.update(row_kinds.filter(~passes).drop_nulls().unique())
        return _filter_rows(
            batch, passes, feed.modality, "of a kind that the study leaves out", self.flow
        )

    def check_spelling(self) -> None:
        """Raise InputError for a kind in the study that no row has, if it resembles a row's kind.

        A misspelt exclusion would let in the notes that state the label. A kind that resembles none
        may simply be absent, and the kinds in `model_rule` were checked in training.
        """
        rule = self.model_rule or TableRule()
        for feed, _ in self._feeds:
            configured = normalize_names((*feed.settings.kinds, *feed.settings.exclude_kinds))
            others = sorted(self._seen_kinds - configured)
            for kind in sorted(configured - self._seen_kinds - {*rule.kinds, *rule.exclude_kinds}):
                matches = difflib.get_close_matches(kind, others, cutoff=0.85)
                if matches := matches or [other for other in others if other.startswith(kind)]:
                    raise InputError(
                        f"{feed.key}: no row is of the kind {kind!r}. Did you mean {matches[0]!r}?"
                    )

    def build_rule_fields(
        self, tables: list[pl.DataFrame], key_columns: list[str]
    ) -> dict[str, Any]:
        """Return the filter fields of a `TableRule` for all the feeds together.

        `tables` are the rows that were kept. A condition on `key_columns` is omitted.
        """
        feeds = [feed for feed, _ in self._feeds]
        included = normalize_names(kind for feed in feeds for kind in feed.settings.kinds)
        excluded = normalize_names(kind for feed in feeds for kind in feed.settings.exclude_kinds)
        if included and not all(feed.settings.kinds for feed in feeds):
            included, excluded = set(), excluded | self._dropped_kinds
        role = get_kind_role(feeds[0].modality)
        if excluded and len(feeds) > 1:
            retained = (kind for table in tables for kind in table[role].drop_nulls().unique())
            excluded -= normalize_names(retained)
        return {
            "kinds": sorted(included),
            "exclude_kinds": sorted(excluded),
            "requires_kind": bool(included or excluded) and all(map(_has_kind_filter, feeds)),
            "where": self._find_shared_conjuncts(key_columns),
        }

    def _find_shared_conjuncts(self, key_columns: list[str]) -> list[str]:
        """Return the conjuncts that each feed either has, or lacks the columns for."""
        conjuncts = [_get_conjuncts(feed, roles, key_columns) for feed, roles in self._feeds]

        def is_shared(sql: str) -> bool:
            for (feed, roles), feed_conjuncts in zip(self._feeds, conjuncts, strict=True):
                columns = [*feed.table.columns, *(ROLE_PREFIX + role for role in roles)]
                if sql not in feed_conjuncts and all(
                    column_names.find_column(name, columns)
                    for name in list_referenced_columns(sql, "")
                ):
                    return False
            return True

        return sorted(
            filter(is_shared, {sql for feed_conjuncts in conjuncts for sql in feed_conjuncts})
        )


def _has_kind_filter(feed: Feed) -> bool:
    return bool(feed.settings.kinds or feed.settings.exclude_kinds)


def _get_conjuncts(feed: Feed, roles: dict[str, str], key_columns: list[str]) -> list[str]:
    """Return the conjuncts of the feed's `where`, except those about individuals or periods."""
    keys = [feed.settings.id, feed.settings.patient, *map(roles.get, ("note_id", "time", "image"))]
    private = {column_names.normalize_column_name(name) for name in (*key_columns, *keys) if name}
    placeholders = {name: f'"{ROLE_PREFIX}{role}"' for role, name in roles.items()}
    return [
        replace_columns(sql, placeholders)
        for sql in split_conjuncts(feed.settings.where)
        if private.isdisjoint(
            map(
                column_names.normalize_column_name,
                list_referenced_columns(sql, f"{feed.key}.where"),
            )
        )
        and not any(map(_DATE.match, find_literals(sql)))
    ]


def get_kind_role(modality: str) -> str:
    """Return the role of the column that `kinds` and `exclude_kinds` test in `modality`."""
    return "name" if modality == "measurements" else "kind"


def normalize_kinds(cells: pl.Series) -> pl.Series:
    """Return `cells` in lower case, with one space for each run of spaces, _ and -."""

    def normalize_distinct(distinct: pl.Series) -> pl.Series:
        return (
            read_short_text(distinct).str.to_lowercase().str.replace_all(r"[ _-]+([^ _-])", " $1")
        )

    return map_distinct(cells, normalize_distinct)


def normalize_names(names: Iterable[str]) -> set[str]:
    """Return the spellings that `normalize_kinds` gives `names`."""
    spellings = list(names)
    return set(normalize_kinds(pl.Series(spellings)).drop_nulls()) if spellings else set()


def _match_kinds(kinds: pl.Series, included: Iterable[str], excluded: Iterable[str]) -> pl.Series:
    """Return whether each of the normalized `kinds` passes. An empty `included` allows any."""
    passes = ~kinds.is_in(list(normalize_names(excluded))).fill_null(False)
    if names := normalize_names(included):
        passes &= kinds.is_in(list(names)).fill_null(False)
    return passes
