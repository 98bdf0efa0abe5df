"""Summary statistics of a cohort's inputs, without patient text, for Table 1 and input shift."""

from collections.abc import Collection
from typing import Any

import polars as pl

from chartfuse.cohort.cohort import Cohort

Profile = dict[str, Any]
"""JSON that is saved with a model. Its keys are `encounters`, `patients`, `coverage` (the count of
encounters by modality) and `SECTIONS`, which hold inputs by name. An input has `known` (a count),
and either `levels` (counts by value) or, if enough are known, `mean`, `sd` and `quartiles`."""

SECTIONS = ("variables", "measurements", "volume")
MIN_CELL_COUNT = 11
"""A smaller count of patients is suppressed, and so is a value that fewer patients share."""
MAX_LEVEL_COUNT = 60
_MAX_MEASUREMENT_COUNT = 40


def compute_profile(cohort: Cohort, like: Profile | None = None) -> Profile:
    """Return the profile of `cohort`.

    It names the categories and tests that `MIN_CELL_COUNT` patients share or, if the profile
    `like` is given, those that are named there. Of repeated predictions, it reads each encounter's
    last.
    """
    cohort = cohort.select_last_predictions()
    patients = cohort.encounters["patient"]
    volumes = _measure_volumes(cohort)
    coverage = {modality: len(volume) for modality, volume in volumes.items()}
    if cohort.variables.width:
        covered_count = pl.any_horizontal(pl.all().is_not_null()).sum()
        coverage["variables"] = cohort.variables.select(covered_count).item()
    return {
        "encounters": len(cohort),
        "patients": patients.n_unique(),
        "coverage": coverage,
        "variables": {
            column.name: _summarize_variable(column, patients, like) for column in cohort.variables
        },
        "measurements": _summarize_measurements(cohort, like),
        "volume": {
            format_volume_key(modality): _summarize_numbers(volume)
            for modality, volume in volumes.items()
        },
    }


def format_volume_key(modality: str) -> str:
    """Return the key of `modality` in the `volume` section of a profile."""
    return "characters of notes" if modality == "notes" else f"number of {modality}"


def select_modalities(source: Profile, modalities: Collection[str]) -> Profile:
    """Return the profile `source` restricted to the inputs of `modalities`."""
    keys = {"coverage": modalities, "volume": {*map(format_volume_key, modalities)}}
    selected = {
        section: {key: value for key, value in source[section].items() if key in keys[section]}
        for section in keys
    }
    emptied = [section for section in ("variables", "measurements") if section not in modalities]
    return source | selected | {section: {} for section in emptied}


def list_frequent_values(values: pl.Series, patients: pl.Series) -> list[str]:
    """Return the `values` that at least `MIN_CELL_COUNT` `patients` share, most frequent first."""
    pairs = pl.DataFrame({"value": values, "patient": patients}).drop_nulls().unique()
    counts = pairs.group_by("value").len().filter(pl.col("len") >= MIN_CELL_COUNT)
    return counts.sort("len", "value", descending=[True, False])["value"].to_list()


def _measure_volumes(cohort: Cohort) -> dict[str, pl.Series]:
    """Return, by modality, the count of characters or rows in each encounter that has any."""
    tables = {"measurements": cohort.measurements, "codes": cohort.codes, "images": cohort.images}
    lengths = cohort.notes.group_by("row").agg(pl.col("text").str.len_chars().sum())["text"]
    volumes = {"notes": lengths} | {
        name: table.group_by("row").len()["len"] for name, table in (tables | cohort.extras).items()
    }
    return {modality: volume for modality, volume in volumes.items() if len(volume)}


def _summarize_variable(
    column: pl.Series, patients: pl.Series, reference: Profile | None
) -> dict[str, Any]:
    reference_summary = reference["variables"].get(column.name, {}) if reference else {}
    if column.dtype.is_numeric():
        is_binary = column.drop_nulls().is_in([0.0, 1.0]).all()
        if not ("levels" in reference_summary if reference else is_binary):
            return _summarize_numbers(column)
        column = column.cast(pl.String).str.strip_suffix(".0")
    counts = dict(column.rename("value").value_counts().iter_rows())
    levels = (
        reference_summary.get("levels", ())
        if reference
        else list_frequent_values(column, patients)[:MAX_LEVEL_COUNT]
    )
    return {"known": column.count(), "levels": {level: counts.get(level, 0) for level in levels}}


def _summarize_measurements(cohort: Cohort, reference: Profile | None) -> dict[str, dict[str, Any]]:
    """Summarize each encounter's last value of the most frequent tests."""
    numeric = cohort.measurements.lazy().filter(pl.col("value").is_not_null())
    last = numeric.group_by("name", "row").agg(pl.col("value").last()).collect()
    if reference:
        names = list(reference["measurements"])
    else:
        patients = cohort.encounters["patient"].gather(last["row"])
        names = list_frequent_values(last["name"], patients)[:_MAX_MEASUREMENT_COUNT]
    return {name: _summarize_numbers(last.filter(name=name)["value"]) for name in names}


def _summarize_numbers(values: pl.Series) -> dict[str, Any]:
    values = values.drop_nulls().cast(pl.Float64).sort()
    if len(values) < MIN_CELL_COUNT:
        return {"known": len(values)}
    quartiles = [values.quantile(quantile, "linear") for quantile in (0.25, 0.5, 0.75)]
    return {"known": len(values), "mean": values.mean(), "sd": values.std(), "quartiles": quartiles}
