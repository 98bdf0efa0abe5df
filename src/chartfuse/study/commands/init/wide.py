"""Recognizing a wide table of measurements, and the columns of it that are tests."""

from collections.abc import Collection

from chartfuse.cohort.variables import NUMBER, infer_variable_kind
from chartfuse.diagnostics.column_names import is_future_name, is_identifier_name, normalize_name
from chartfuse.study.commands.init.columns import SourceColumn


def is_wide_table(owners: SourceColumn, columns: list[SourceColumn]) -> bool:
    """Return whether `owners` repeat and most `columns`, which omit keys and times, are numbers."""
    filled = [column for column in columns if len(column.values)]
    return not owners.is_key and 2 * sum(map(_is_number, filled)) > len(filled)


def explain_non_tests(columns: list[SourceColumn], labels: Collection[str]) -> dict[str, str]:
    """Return, by name, why some `columns` of a wide table are not tests in a study of `labels`."""
    reasons = {}
    for column in columns:
        words = f"_{normalize_name(column.name)}_"
        if any(f"_{normalize_name(label)}_" in words for label in (*labels, "label", "target")):
            reasons[column.name] = "by its name, a label"
        elif is_future_name(column.name):
            reasons[column.name] = "by its name, known only afterwards"
        elif is_identifier_name(column.name):
            reasons[column.name] = "an identifier"
        elif column.is_time or column.is_clock or not _is_number(column):
            reasons[column.name] = "not numbers"
    return reasons


def _is_number(column: SourceColumn) -> bool:
    return infer_variable_kind(column.values) == NUMBER
