"""Metric identifiers and definitions, and the held-out predictions that metrics are computed on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import scipy


class MetricKey(NamedTuple):
    """Identifies one value of a metric. `str(key)` is its spelling in metrics.csv."""

    name: str
    class_name: str | None = None
    """The class that is compared with the rest; None for the label as a whole."""
    horizon: str | None = None
    """The horizon of a time-to-event outcome, as the study spells it."""

    def __str__(self) -> str:
        return ":".join(part for part in self if part is not None)


type MetricValues = dict[MetricKey, np.ndarray]
"""One value for each resample; NaN where the metric is undefined."""
type Scorer = Callable[[np.ndarray], MetricValues]
"""Maps resampling weights, patients by resamples, to the metrics of each resample."""


@dataclass(frozen=True)
class Metric:
    """An entry of an outcome's metric registry."""

    name: str
    """The name in metrics.csv."""
    title: str
    """The column heading in the report."""
    tables: tuple[str, ...] = field(default=(), kw_only=True)
    """The report tables that list the metric: "differences" (with a paired test), "folds",
    "subgroups" (with a heterogeneity test), or tables that the outcome defines."""
    digits: int = field(default=2, kw_only=True)
    """The number of decimals in the report."""
    noun: str = field(default="", kw_only=True)
    """What a sentence calls the metric, if not `name`."""

    @property
    def key(self) -> MetricKey:
        """The key of the metric's value for the label as a whole."""
        return MetricKey(self.name)


@dataclass(frozen=True)
class LabelPredictions:
    """The held-out predictions of one label, for the rows where its target is known."""

    output_names: tuple[str, ...]
    y: np.ndarray
    outputs: np.ndarray
    """The calibrated predictions, rows by outputs."""
    decisions: np.ndarray
    """The predicted targets, encoded like `y`."""
    patients: np.ndarray
    """Each row's patient index, which is less than `patient_count`."""
    patient_count: int
    weights: np.ndarray = field(default_factory=lambda: np.ones(0))
    """Each row's censoring weight. The default is all ones."""
    ranking_folds: np.ndarray | None = None
    """Each row's fold index, if rows may be ranked only within their fold."""
    censoring_scores: np.ndarray | None = None
    """Each row's entry of `Targets.censoring_scores`, if there are any."""

    def __post_init__(self) -> None:
        if not len(self.weights):
            object.__setattr__(self, "weights", np.ones(len(self.y)))

    @property
    def is_weighted(self) -> bool:
        """Whether the censoring weights differ between rows."""
        return len(self.weights) > 0 and bool(np.ptp(self.weights) > 0)

    def take(self, rows: np.ndarray) -> Self:
        """Return the predictions of `rows`, an array of indices or a boolean mask."""
        names = (
            "y",
            "outputs",
            "decisions",
            "patients",
            "weights",
            "ranking_folds",
            "censoring_scores",
        )
        columns = {name: getattr(self, name) for name in names}
        return replace(
            self, **{name: values[rows] for name, values in columns.items() if values is not None}
        )

    def sum_by_patient(self, values: np.ndarray) -> np.ndarray:
        """Return each patient's censoring-weighted sum of the row `values`."""
        return np.bincount(self.patients, values * self.weights, self.patient_count)

    def sum_by_bin(
        self, bins: np.ndarray, bin_count: int, values: np.ndarray | float = 1.0
    ) -> scipy.sparse.spmatrix:
        """Return `sum_by_patient` within each of the rows' `bins`, as `bin_count` by patients."""
        shape = bin_count, self.patient_count
        return scipy.sparse.csc_matrix((values * self.weights, (bins, self.patients)), shape=shape)
