"""How each table of a cohort was read: the study's filters, and the inferred conventions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

from chartfuse.parsing.conventions import Conventions
from chartfuse.runtime.settings import Settings

ENCOUNTERS = "encounters"
ROLE_PREFIX = "__"
"""Marks a column of `TableRule.where` that is named by its role, such as `__kind`."""


class TableRule(Settings):
    """The rule for the encounters table, or for all the tables of one modality."""

    day_first: bool | None = None
    """The order of dates such as 01/02/2024. None if the table had no such date."""
    decimal: str | None = None
    """The decimal mark. None if no number of the table had a comma."""
    clock_kinds: tuple[str, ...] | None = ()
    """The kinds whose 00:00 is a time of day and not a date. None in a version 1 model."""
    dates_only: bool = False
    """Whether neither the rows nor the prediction times had a time of day."""
    known: bool = False
    """Whether undated rows are read."""
    kinds: tuple[str, ...] = ()
    """The kinds that are read. An empty tuple stands for all."""
    exclude_kinds: tuple[str, ...] = ()
    """The kinds that are left out."""
    requires_kind: bool = False
    """Whether a table without a column of kinds is rejected."""
    where: tuple[str, ...] = ()
    """The conjuncts of the table's condition."""

    def complete_conventions(self, stated: Conventions) -> Conventions:
        """Return `stated`, with this rule's decisions where it states none."""
        day_first = self.day_first if stated.day_first is None else stated.day_first
        return replace(stated, day_first=day_first, decimal=stated.decimal or self.decimal)

    @classmethod
    def merge(cls, rules: Sequence[Self], **filters: object) -> Self:
        """Return one rule for the `rules` of several tables, with the fields in `filters`."""
        decisions = {
            "day_first": get_consensus(rule.day_first for rule in rules),
            "decimal": get_consensus(rule.decimal for rule in rules),
            "clock_kinds": sorted({kind for rule in rules for kind in rule.clock_kinds or ()}),
            "dates_only": all(rule.dates_only for rule in rules),
            "known": all(rule.known for rule in rules),
        }
        return cls.model_validate(decisions | filters)


def get_consensus[T](decisions: Iterable[T | None]) -> T | None:
    """Return the one value in `decisions` other than None, or None if there are several."""
    distinct = set(decisions) - {None}
    return distinct.pop() if len(distinct) == 1 else None
