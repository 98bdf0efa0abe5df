"""What a saved model keeps of its training inputs for the form and the patient's page."""

from contextlib import suppress
from typing import Any

import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.cohort.profile import MIN_CELL_COUNT, list_frequent_values
from chartfuse.cohort.spellings import find_spellings
from chartfuse.parsing.spelling import normalize_code
from chartfuse.readers.images import load_image
from chartfuse.readers.images.statistics import (
    ImageRanges,
    compute_image_statistics,
    fit_image_ranges,
)
from chartfuse.runtime.errors import InputError

_MAX_IMAGES_PER_KIND, _MAX_IMAGE_KINDS = 60, 5


def build_display_reference(cohort: Cohort) -> dict[str, Any]:
    """Return the `spellings`, `code_descriptions` and `image_ranges` of `cohort`, as JSON values.

    Each entry rests on at least `MIN_CELL_COUNT` patients.
    """
    patients = cohort.encounters["patient"]
    spellings = {
        column.name: {
            value: found[value]
            for value in list_frequent_values(column, patients)
            if found.get(value, value) != value
        }
        for column in cohort.variables
        if (found := find_spellings(cohort, column.name))
    }
    return {
        "spellings": spellings,
        "code_descriptions": _list_code_descriptions(cohort),
        "image_ranges": _fit_ranges_by_kind(cohort),
    }


def _add_patients(table: pl.DataFrame, cohort: Cohort) -> pl.DataFrame:
    return table.with_columns(patient=cohort.encounters["patient"].gather(table["row"]))


def _list_code_descriptions(cohort: Cohort) -> dict[str, str]:
    """Return the description of each normalized code, unless two kinds of code disagree on it."""
    counts = (
        _add_patients(cohort.codes, cohort)
        .drop_nulls("description")
        .group_by("kind", "code", "description")
        .agg(pl.col("patient").n_unique())
        .filter(pl.col("patient") >= MIN_CELL_COUNT)
        .sort("patient", "description")
        .unique(["kind", "code"], keep="last")
        .filter(pl.col("description").n_unique().over("code") == 1)
        .sort("code")
    )
    return {normalize_code(code): text for code, text in counts["code", "description"].iter_rows()}


def _fit_ranges_by_kind(cohort: Cohort) -> list[ImageRanges]:
    """Return the ranges of the most frequent kinds of image, or else those of all images."""
    images = _add_patients(cohort.images, cohort).sort("patient", "path")
    kinds = list_frequent_values(images["kind"], images["patient"])[:_MAX_IMAGE_KINDS]
    group = pl.when(pl.col("kind").is_in(kinds)).then("kind").alias("group")
    ranges = []
    for part in images.with_columns(group).sort("group", maintain_order=True).partition_by("group"):
        paths = part.unique("patient", keep="first", maintain_order=True)["path"]
        statistics = []
        for path in paths.gather_every(-(-len(paths) // _MAX_IMAGES_PER_KIND)):
            with suppress(InputError):  # The method that reads it reports an unreadable image.
                statistics.append(compute_image_statistics(load_image(path)))
        if len(statistics) >= MIN_CELL_COUNT:
            ranges.append(fit_image_ranges(statistics))
    return ranges
