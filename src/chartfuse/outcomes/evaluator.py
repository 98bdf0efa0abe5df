"""The interface through which a label of any kind is evaluated and reported."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from string.templatelib import Template
from typing import ClassVar, NamedTuple

import numpy as np

from chartfuse.labels.targets import Label
from chartfuse.outcomes.estimates import Estimate
from chartfuse.outcomes.metrics import LabelPredictions, Metric, MetricKey, MetricValues, Scorer
from chartfuse.outcomes.plots import LinePlot, PlotGroup

type Estimates = dict[MetricKey, Estimate]


class MetricTable(NamedTuple):
    """A report table with a row for each method, or for each of `class_names` and `horizons`."""

    title: str
    metrics: Sequence[Metric]
    note: str
    class_names: Sequence[str] = ()
    horizons: Sequence[str] = ()


class ChecklistAnswers(NamedTuple):
    """The sentences of the reporting checklist that depend on the kind of label."""

    outputs: str
    calibration: str
    utility: str


class ReportLayout(NamedTuple):
    """What the report shows for one label."""

    primary_title: str
    """The title of the primary metric, including how it is averaged."""
    tile_titles: dict[MetricKey, str]
    """The metrics at the top of the report."""
    terminal_titles: dict[MetricKey, str]
    """The metrics that follow the primary one in the table on the terminal."""
    tables: Sequence[MetricTable]
    difference_metrics: Sequence[Metric]
    """The columns of the table of paired differences, which omits the primary metric."""
    difference_note: str
    subgroup_note: str
    case_stratum: int | None
    """The stratum that subgroup tables count as cases; None if they show no count by stratum."""
    checklist: ChecklistAnswers
    has_confusion_matrix: bool = True
    """Whether the report counts the encounters by true and predicted stratum."""


@dataclass(frozen=True)
class Evaluator(ABC):
    """The metrics, curves and report text of `label`. `Outcome.evaluator` returns one.

    A sentence about metrics is a template string that interpolates a `MetricKey` with the format
    `percent`, `value` or `interval`. The report substitutes the value after disclosure control.
    """

    label: Label
    metrics: ClassVar[Sequence[Metric]]
    """The metric registry. Methods are compared on the first entry, where higher is better."""
    chance_level: ClassVar[float]
    """The value of the primary metric for predictions that are unrelated to the target."""

    @property
    def primary_metric(self) -> Metric:
        """The metric on which methods are compared."""
        return self.metrics[0]

    def select_metrics(self, table: str) -> list[Metric]:
        """Return the registered metrics that name `table` in `Metric.tables`."""
        return [metric for metric in self.metrics if table in metric.tables]

    def tabulate_key(self, key: MetricKey) -> dict[str, str | None]:
        """Return the cells that identify `key` in metrics.csv: `metric`, and any last columns."""
        return {"metric": str(key)}

    def plot_prediction(self, outputs: np.ndarray) -> LinePlot | None:
        """Return the figure of one encounter's calibrated `outputs`, if this kind has one."""
        return None

    @abstractmethod
    def select_ranking_folds(
        self, predictions: LabelPredictions, folds: np.ndarray
    ) -> np.ndarray | None:
        """Return fold indices if pooling the `folds` of `predictions` biases ranks, else None."""

    @abstractmethod
    def build_scorer(self, predictions: LabelPredictions, *, include_slow: bool = True) -> Scorer:
        """Return the scorer of `predictions`. Without `include_slow` it may omit slow metrics."""

    @abstractmethod
    def compute_metrics(self, predictions: LabelPredictions) -> dict[MetricKey, float]:
        """Return every metric of `predictions`, without resampling."""

    @abstractmethod
    def estimate_metrics(
        self, predictions: LabelPredictions, replicates: MetricValues, training_overlap: float
    ) -> Estimates:
        """Return the metrics of `predictions` that have bootstrap `replicates`, with intervals.

        `training_overlap` is the fraction of the models' training rows that are in `predictions`:
        1 under cross-validation, 0 with a test set.
        """

    @abstractmethod
    def bound_metrics(
        self, cell_bounds: np.ndarray, row_bounds: np.ndarray
    ) -> dict[MetricKey, tuple[float, float]]:
        """Return the range of each metric that could disclose a cell of a confusion matrix.

        `Outcome.assign_agreement_cells` defines the matrix. `cell_bounds` and `row_bounds` have a
        last axis with the least and greatest count that a reader can infer. A NaN range withholds
        the metric.
        """

    @property
    @abstractmethod
    def layout(self) -> ReportLayout:
        """The tables of the report."""

    @abstractmethod
    def compute_plots(
        self, results: Mapping[str, tuple[LabelPredictions, Estimates]], *, is_full: bool = False
    ) -> PlotGroup | None:
        """Return the curves of `results`, which are by method with the selected method first.

        If `is_full`, they are for the full report, and may show small counts.
        """

    @abstractmethod
    def describe_performance(
        self, estimates: Estimates, threshold: float | None, *, is_cross_validated: bool
    ) -> Iterator[str | Template]:
        """Yield a paragraph that interprets `estimates` for a model with a decision `threshold`.

        If `is_cross_validated`, each fold had a threshold of its own.
        """

    @abstractmethod
    def describe_miscalibration(self, estimates: Estimates) -> Iterator[Template]:
        """Yield a caution for each large and significant calibration error in `estimates`."""

    @abstractmethod
    def describe_prediction(
        self, outputs: np.ndarray, decision: int, threshold: float | None
    ) -> tuple[list[tuple[str, float | str, str]], str]:
        """Return tiles and a sentence for one encounter's `outputs`, `decision` and `threshold`.

        A tile is a title, a probability or a text, and a caption.
        """
