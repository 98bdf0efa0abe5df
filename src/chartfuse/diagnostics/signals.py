"""Univariate statistics: how well a single input separates one stratum from the others."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from chartfuse.labels.targets import UNKNOWN, Targets
from chartfuse.outcomes.registry import get_outcome

MIN_LEAK_AUROC = 0.9
"""The AUROC from which a single input is reported. Legitimate predictors seldom reach it."""
_MIN_RATE_DIFFERENCE = 0.2
_MIN_LEAK_PRECISION = 0.95
_MIN_TRUE_POSITIVES = 20
_MIN_Z_SCORE = 3.5
"""High, because many inputs are tested."""


@dataclass(frozen=True)
class Contrast:
    """One stratum of a label against the others, among the rows of a sample."""

    label: str
    rows: pl.DataFrame
    """The labeled rows: `row`, `case` and `half`. All of a patient's rows are in one half."""
    prevalence: float
    """The stratum's share of the whole cohort."""
    is_event: bool
    """Whether the stratum is an event, rather than the absence of one."""

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of cases and of controls."""
        case_count = int(self.rows["case"].sum())
        return case_count, len(self.rows) - case_count

    def select_rows(self, rows: pl.Series) -> Self:
        """Return the contrast among the row indices `rows`."""
        return replace(self, rows=self.rows.filter(pl.col("row").is_in(rows.unique().implode())))


def assign_halves(targets: Targets) -> np.ndarray:
    """Return 0 or 1 for each row of `targets`, with the same value for all of a patient's rows."""
    return np.unique(targets.patients, return_inverse=True)[1] % 2


def build_contrasts(sample: Targets, population: Targets) -> Iterator[Contrast]:
    """Yield the contrasts that have cases and controls in `sample`, a subset of `population`."""
    half = assign_halves(sample)
    for label, y, population_y in zip(sample.labels, sample.y.T, population.y.T, strict=True):
        outcome = get_outcome(label)
        strata, counts = outcome.assign_strata(y), outcome.count_strata(population_y)
        for stratum in outcome.select_contrast_strata(counts):
            rows = pl.DataFrame({"case": strata == stratum, "half": half}).with_row_index("row")
            contrast = Contrast(
                label.name,
                rows.filter(strata != UNKNOWN),
                prevalence=counts[stratum] / max(counts.sum(), 1),
                is_event=outcome.is_event_stratum(stratum),
            )
            if min(contrast.sizes):
                yield contrast


def score_presence(pairs: pl.DataFrame, contrast: Contrast) -> pl.DataFrame:
    """Return `key`, `auroc` and `is_leak` for the keys whose presence predicts `contrast`.

    `pairs` has distinct rows of `row` and `key`. The result is sorted by decreasing AUROC.
    """
    case_count, control_count = contrast.sizes
    counts = (
        pairs.join(contrast.rows, on="row")
        .group_by("key")
        .agg(count=pl.len(), true_positives=pl.col("case").sum())
    )
    count, true_positives = pl.col("count"), pl.col("true_positives")
    sensitivity = true_positives / case_count
    false_positive_rate = (count - true_positives) / control_count
    rate = count / (case_count + control_count)
    difference = (sensitivity - false_positive_rate).abs()
    standard_error = (rate * (1 - rate) * (1 / case_count + 1 / control_count)).sqrt()
    odds = sensitivity / false_positive_rate * (contrast.prevalence / (1 - contrast.prevalence))
    is_frequent = (sensitivity >= 0.5) & (true_positives >= _MIN_TRUE_POSITIVES)
    is_precise = odds >= _MIN_LEAK_PRECISION / (1 - _MIN_LEAK_PRECISION)
    auroc = 0.5 + difference / 2
    return (
        counts.filter(
            difference >= _MIN_RATE_DIFFERENCE, difference > _MIN_Z_SCORE * standard_error
        )
        .select("key", auroc=auroc, is_leak=(is_frequent & is_precise) | (auroc >= MIN_LEAK_AUROC))
        .sort("auroc", "key", descending=[True, False])
    )


def score_values(
    values: pl.DataFrame, contrast: Contrast, min_auroc: float = MIN_LEAK_AUROC
) -> pl.DataFrame:
    """Return `key` and `auroc` for the keys whose values reach `min_auroc` for `contrast`.

    `values` has `row`, `key` and `value`. The result is sorted by decreasing AUROC.
    """
    case = pl.col("case")
    counts = (
        values.drop_nulls()
        .join(contrast.rows, on="row")
        .group_by("key")
        .agg(
            cases=case.sum().cast(pl.Float64),
            controls=(~case).sum().cast(pl.Float64),
            rank_sum=pl.col("value").rank().filter(case).sum(),
        )
    )
    cases, controls = pl.col("cases"), pl.col("controls")
    excess = ((pl.col("rank_sum") - cases * (cases + 1) / 2) / (cases * controls) - 0.5).abs()
    standard_error = ((cases + controls + 1) / (12 * cases * controls)).sqrt()
    is_significant = excess > _MIN_Z_SCORE * standard_error
    return (
        counts.filter(2 * cases >= contrast.sizes[0], controls > 0, is_significant)
        .select("key", auroc=0.5 + excess)
        .filter(pl.col("auroc") >= min_auroc)
        .sort("auroc", "key", descending=[True, False])
    )


def target_encode(levels: pl.DataFrame, contrast: Contrast) -> pl.DataFrame:
    """Convert `levels` (`row`, `key`, `level`) to input for `score_values`.

    Each level becomes its smoothed case rate in the other half of `contrast`.
    """
    rows, case = levels.join(contrast.rows, on="row"), pl.col("case").cast(pl.Float64)
    case_count, count = (
        total.over("key", "level") - total.over("key", "level", "half")
        for total in (case.sum(), pl.len())
    )
    return rows.select("row", "key", value=(case_count + case.mean()) / (count + 1))
