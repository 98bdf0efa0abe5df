"""The columns of a cohort that a language model extracted from its notes."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import polars as pl

from chartfuse.cohort import column_names
from chartfuse.cohort.question import FittedQuestion
from chartfuse.cohort.sql.conditions import split_conjuncts
from chartfuse.cohort.sql.expressions import list_referenced_columns

ANSWER_SCHEMA = pl.Schema({"value": pl.String, "probability": pl.Float64, "quote": pl.String})


@dataclass(frozen=True, eq=False, repr=False)
class Extraction:
    """The `questions` that were asked of a cohort, and their `answers`, both by name."""

    questions: Mapping[str, FittedQuestion] = field(default_factory=dict)
    answers: Mapping[str, pl.DataFrame] = field(default_factory=dict)
    """The columns of `ANSWER_SCHEMA`, with a row for each encounter."""

    def take(self, rows: np.ndarray) -> Self:
        """Return the answers of the encounters at the indices `rows`."""
        return type(self)(self.questions, {name: x[rows] for name, x in self.answers.items()})

    def list_answers(self, row: int, names: Iterable[str]) -> list[dict[str, Any]]:
        """Return the name, the question and the answer of each of `names`, for the index `row`."""
        return [
            {"name": name, "question": self.questions[name].settings.question}
            | self.answers[name].row(row, named=True)
            for name in names
        ]

    def select_questions(self, variables: Collection[str]) -> dict[str, FittedQuestion]:
        """Return the questions whose answers are among `variables`."""
        names = (name for name in self.questions if column_names.find_column(name, variables))
        return {name: self.questions[name] for name in names}


def list_tested_names(where: str | None, names: Iterable[str]) -> list[str]:
    """Return those of the column `names` that the condition `where` tests."""
    columns = list_referenced_columns(where, "data.where") if where else []
    return [name for name in names if column_names.find_column(name, columns)]


def split_condition(where: str | None, names: Collection[str]) -> tuple[str | None, str | None]:
    """Return the part of `where` that tests none of the extracted `names`, and the rest."""
    if not (names and list_tested_names(where, names)):
        return where, None
    parts: dict[bool, list[str]] = {False: [], True: []}
    for sql in split_conjuncts(where):
        parts[bool(list_tested_names(sql, names))].append(f"({sql})")
    return " AND ".join(parts[False]) or None, " AND ".join(parts[True])
