"""The variables, tests, codes and words of sampled encounters, as named columns."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from chartfuse.cohort import Cohort
from chartfuse.features.extractors.structured import StructuredBlock
from chartfuse.features.facts import ELAPSED_HOURS, Facts
from chartfuse.features.matrices import count_pairs, count_patients_per_column

MIN_PATIENT_COUNT = 25
"""A word, code or category is named only if this many patients have it."""
MODALITY_BY_KIND = {
    "variable": "variables",
    "test": "measurements",
    "code": "codes",
    "word": "notes",
}
_WORD_PATTERN = r"[\p{L}\p{M}]{2,}"
_MAX_WORD_COUNT = 2000
_SCHEMA = pl.Schema(
    {"kind": pl.String(), "name": pl.String(), "detail": pl.String()}
    | dict.fromkeys(("number", "is_frequent"), pl.Boolean())
)


@dataclass(frozen=True)
class InputTable:
    """Columns that people can read. All columns with one `kind` and `name` are one input."""

    columns: pl.DataFrame
    """The `kind`, `name` and `detail` of each, and the flags `number` and `is_frequent`."""
    values: sparse.csr_array
    """Rows by columns: flags, and numbers as z-scores."""

    @classmethod
    def concatenate(cls, tables: list[InputTable], row_count: int) -> InputTable:
        """Return the columns of all `tables`, which have `row_count` rows."""
        empty = cls(_SCHEMA.to_frame(), sparse.csr_array((row_count, 0), dtype=np.float32))
        columns = pl.concat(table.columns for table in (empty, *tables))
        return cls(columns, sparse.hstack([table.values for table in (empty, *tables)], "csr"))


def classify_sources(sources: pl.Series, cohort: Cohort) -> pl.Series:
    """Return "variable", "test" or "code" for each of the `sources` of the facts of `cohort`."""
    kinds = dict.fromkeys(cohort.measurements["name"].unique(), "test")
    kinds |= dict.fromkeys([*cohort.variable_kinds, ELAPSED_HOURS], "variable")
    return sources.replace_strict(kinds, default="code", return_dtype=pl.String)


def tabulate_facts(facts: Facts, cohort: Cohort, patients: np.ndarray) -> InputTable:
    """Return the scaled `facts` of some rows of `cohort`, which belong to `patients`."""
    block = StructuredBlock()
    state = block.fit(facts, patients)
    values = block.transform(facts, state)
    keys = pl.DataFrame(state.columns.list_keys(), facts.columns.schema, orient="row")
    is_code = pl.col("kind") == "code"
    columns = keys.with_columns(kind=classify_sources(keys["source"], cohort)).select(
        "kind",
        name=pl.when(is_code).then("detail").otherwise("source"),
        detail=pl.when(is_code).then("source").otherwise("detail"),
        number="number",
        is_frequent=pl.Series(count_patients_per_column(values, patients) >= MIN_PATIENT_COUNT),
    )
    is_kept = columns.select(~is_code | pl.col("is_frequent")).to_series()
    return InputTable(columns.filter(is_kept), values[:, is_kept.to_numpy()])


def tabulate_words(cohort: Cohort) -> InputTable:
    """Return the words of each row of `cohort`, of those that many patients have and many lack."""
    words = pl.col("text").str.normalize("NFKC").str.to_lowercase().str.extract_all(_WORD_PATTERN)
    patients = cohort.encounters["patient"].rank("dense")
    occurrences = (
        cohort.expand_events()
        .notes.select("row", word=words)
        .explode("word")
        .drop_nulls()
        .unique()
        .with_columns(patient=pl.lit(patients).gather(pl.col("row")))
    )
    max_count = patients.n_unique() - MIN_PATIENT_COUNT
    vocabulary = (
        occurrences.group_by("word")
        .agg(count=pl.n_unique("patient"))
        .filter(pl.col("count").is_between(MIN_PATIENT_COUNT, max_count))
        .sort("count", "word", descending=True)
        .head(_MAX_WORD_COUNT)
        .with_row_index("column")
    )
    cells, shape = occurrences.join(vocabulary, "word"), (len(cohort), len(vocabulary))
    rows = [("word", word, "", False, True) for word in vocabulary["word"]]
    return InputTable(
        pl.DataFrame(rows, _SCHEMA, orient="row"),
        count_pairs(cells["row"].to_numpy(), cells["column"].to_numpy(), shape),
    )
