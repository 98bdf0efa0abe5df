"""A summary of the training cohort, for detecting input shift and patient overlap later."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.profile import compute_profile

HASH_ARRAYS = ("patients", "charts")
_NO_HASHES = np.zeros(0, dtype=np.int64)
# Short charts are often equal by chance, so a match between them is no evidence of overlap.
_MIN_DISTINCT_FRACTION = 0.99
_MIN_VALUE_COUNT = 8
"""Each variable, each measurement and each word of a note counts as one value."""


def describe_training(cohort: Cohort) -> dict[str, Any]:
    """Return the profile of `cohort`, and salted hashes of its patients and of their charts."""
    cohort = cohort.select_last_predictions()
    return {"profile": compute_profile(cohort)} | _hash_cohort(cohort, cohort.variables.columns)


def add_training_patients(
    training: dict[str, Any], cohort: Cohort, unrelated_ids: bool
) -> dict[str, Any]:
    """Return `training` with the hashes of `cohort` too, whose labels the model has now seen.

    With `unrelated_ids`, the earlier identifiers are dropped, since they name other patients here.
    """
    cohort, variables = cohort.select_last_predictions(), list(training["profile"]["variables"])
    hashes = _hash_cohort(cohort, variables, training.get("salt"))
    if not has_hashes(training):
        return training | hashes | {"is_partial": True}
    for name in ("charts",) if unrelated_ids else HASH_ARRAYS:
        hashes[name] = np.union1d(hashes[name], training[name])
    return training | hashes


def _hash_cohort(cohort: Cohort, variables: list[str], salt: str | None = None) -> dict[str, Any]:
    patients = cohort.encounters["patient"].unique().sort()
    salt = salt or hashlib.sha256(patients.str.join("\0").item().encode()).hexdigest()[:32]
    hashes = _hash_charts(cohort, variables, salt)[_count_values(cohort) >= _MIN_VALUE_COUNT]
    distinct_hashes = np.unique(hashes)
    return {
        "salt": salt,
        "patients": np.sort(_hash_texts(patients, salt))
        if _has_identifiers(cohort)
        else _NO_HASHES,
        "charts": distinct_hashes
        if len(distinct_hashes) >= _MIN_DISTINCT_FRACTION * len(hashes)
        else _NO_HASHES,
    }


def remove_hashes(training: dict[str, Any]) -> dict[str, Any]:
    """Return `training` without its hashes, or its salt, which is a hash of all identifiers."""
    return {key: value for key, value in training.items() if key not in ("salt", *HASH_ARRAYS)}


def has_hashes(training: dict[str, Any]) -> bool:
    """Return whether `training` includes its hashes, which are stored outside a saved model."""
    return bool(training.get("salt"))


def describe_unchecked_overlap(cohort: Cohort, training: dict[str, Any]) -> str | None:
    """Return why `cohort` cannot be checked for patients of `training`, or None if it can be."""
    if not has_hashes(training) or training.get("is_partial"):
        return (
            "the hashes of its training patients were not found. They are kept beside the results "
            "of the run that trained it, and are not copied with the model"
        )
    has_identifiers = len(training["patients"]) and _has_identifiers(cohort)
    if not has_identifiers and not len(training["charts"]):
        return "a cohort has no identifiers, and the charts are too short to be told apart"
    return None


def match_training_patients(cohort: Cohort, training: dict[str, Any]) -> np.ndarray:
    """Return whether each encounter of `cohort` has the id of a patient in `training`."""
    if not has_hashes(training):
        return np.zeros(len(cohort), dtype=bool)
    hashes = _hash_texts(cohort.encounters["patient"], training["salt"])
    return np.isin(hashes, training["patients"]) & _has_identifiers(cohort)


def match_training_charts(cohort: Cohort, training: dict[str, Any]) -> np.ndarray:
    """Return whether each encounter's patient has a chart that `training` has, under any id."""
    if not has_hashes(training):
        return np.zeros(len(cohort), dtype=bool)
    charts = cohort.select_last_predictions()
    hashes = _hash_charts(charts, list(training["profile"]["variables"]), training["salt"])
    matched = charts.encounters["patient"].filter(np.isin(hashes, training["charts"]))
    return cohort.encounters["patient"].is_in(matched.implode()).to_numpy()


def _has_identifiers(cohort: Cohort) -> bool:
    """Return False if the ids of `cohort` are row numbers, which are equal in every table."""
    return any(cohort.layout.get(key) for key in ("patient", "id", "format"))


def _count_values(cohort: Cohort) -> np.ndarray:
    word_counts = cohort.notes["text"].str.count_matches(r"\S+")
    value_counts = np.bincount(cohort.notes["row"], word_counts, len(cohort)).astype(float)
    value_counts += np.bincount(cohort.measurements["row"], minlength=len(cohort))
    return sum((column.is_not_null().to_numpy() for column in cohort.variables), value_counts)


def _hash_charts(cohort: Cohort, variables: list[str], salt: str) -> np.ndarray:
    columns = sorted(set(variables) & set(cohort.variables.columns))
    charts = [*map(repr, cohort.variables[columns].iter_rows() if columns else [()] * len(cohort))]
    for row, text in cohort.notes.select("row", "text").sort("row", "text").iter_rows():
        charts[row] += hashlib.sha256(text.encode()).hexdigest()
    totals = cohort.measurements.group_by("row").agg(pl.len(), pl.col("value").sum())
    for row, count, total in totals.iter_rows():
        charts[row] += f" {count} {total:.8g}"
    return _hash_texts(charts, salt)


def _hash_texts(texts: Iterable[str], salt: str) -> np.ndarray:
    key = salt.encode()
    digests = (hashlib.blake2b(text.encode(), digest_size=8, key=key).digest() for text in texts)
    return np.frombuffer(b"".join(digests), dtype="<i8")
