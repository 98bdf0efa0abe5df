"""The interface through which the rest of the package handles a label of any kind."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import polars as pl
import scipy

from chartfuse.cohort.cohort import Cohort
from chartfuse.labels.settings import LabelSettings
from chartfuse.labels.targets import UNKNOWN, Label, LabelColumn
from chartfuse.outcomes.evaluator import Evaluator
from chartfuse.outcomes.metrics import LabelPredictions
from chartfuse.outcomes.objective import Objective
from chartfuse.outcomes.scales import PROBABILITY_SCALE, OutputScale

_MIN_RISK = 1e-6


class Noun(NamedTuple):
    """Both forms of a noun."""

    singular: str
    plural: str


class Output(NamedTuple):
    """One column of a calibrated prediction, which can be judged alone."""

    column: int
    class_name: str | None = None
    horizon: str | None = None


class Calibrator(ABC):
    """The fitted calibration and decision rule of one label."""

    slope: float
    """The factor by which calibration multiplies a difference between raw scores."""

    @property
    @abstractmethod
    def threshold(self) -> float | None:
        """The risk above which an event is predicted; None if the rule is not one threshold."""

    @abstractmethod
    def apply(self, predictions: np.ndarray) -> np.ndarray:
        """Return the calibrated form of a learner's `predictions`."""

    @abstractmethod
    def apply_decision_rule(self, calibrated: np.ndarray) -> np.ndarray:
        """Return the predicted target for each row of `calibrated`; `UNKNOWN` for a NaN row."""

    def with_threshold(self, threshold: float) -> Self:
        """Return the calibrator with `threshold` as its decision rule, if that is one threshold."""
        return self

    def compute_local_slope(self, outputs: np.ndarray) -> float:
        """Return the factor from a learner's effects to those on the calibrated row `outputs`."""
        return self.slope

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return the parameters that `Outcome.load_calibrator` reads."""


@dataclass(frozen=True)
class Outcome(ABC):
    """Everything that depends on the kind of `label`. `registry.get_outcome` returns one.

    In all methods, `y` is the label's column of `Targets.y`, `predictions` has one row for each
    encounter and one column for each output, and `weights` are censoring weights with a mean of 1,
    or None for all ones.

    A learner's predictions have `objective.output_width` columns. Calibrated predictions have one
    for each of `output_names`, which can be a different number.
    """

    label: Label
    output_scale: ClassVar[OutputScale] = PROBABILITY_SCALE
    stratum_noun: ClassVar[Noun] = Noun("group", "groups")
    """What a sentence calls a stratum."""
    predicts_risks: ClassVar[bool] = True
    """Whether the calibrated outputs are probabilities, to which a threshold can apply."""

    @classmethod
    @abstractmethod
    def accepts(cls, cohort: Cohort, name: str, settings: LabelSettings) -> bool:
        """Return whether the label `name` of `cohort` is of this kind, under `settings`."""

    @classmethod
    @abstractmethod
    def read_target(
        cls, cohort: Cohort, name: str, settings: LabelSettings, saved_label: Label | None
    ) -> LabelColumn:
        """Read the label `name` of `cohort` as `settings` define it.

        With `saved_label`, use a fitted model's encoding. Without it, raise `InputError` if a
        model could not learn from the target.
        """

    def fit_label(self, y: np.ndarray) -> Label:
        """Return the label with `parameters` learned from `y`, which can have unknown targets.

        Each fit calls this on its training rows before the learner, and saves the result.
        """
        return self.label

    @property
    @abstractmethod
    def objective(self) -> Objective:
        """The loss and link function with which models are trained."""

    @property
    @abstractmethod
    def evaluator(self) -> Evaluator:
        """The metrics, curves and report text with which held-out predictions are evaluated."""

    @property
    @abstractmethod
    def output_names(self) -> tuple[str, ...]:
        """The name of each column of a calibrated prediction."""

    @property
    @abstractmethod
    def evaluated_outputs(self) -> list[Output]:
        """The outputs that are judged one by one. None is the complement of another."""

    @property
    def main_outputs(self) -> list[Output]:
        """The `evaluated_outputs` at the last horizon, or all of them if there is no horizon."""
        outputs = self.evaluated_outputs
        return [output for output in outputs if output.horizon == outputs[-1].horizon]

    @abstractmethod
    def observe_output(
        self, y: np.ndarray, output: Output, censoring_scores: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return what `output` predicts for each known target in `y`, and a weight for each.

        The weights correct for censoring that `y` itself encodes, given any `censoring_scores`.
        """

    @property
    def has_single_risk(self) -> bool:
        """Whether one probability is a whole prediction."""
        return self.predicts_risks and len(self.evaluated_outputs) == 1

    def expand_risks(self, risks: np.ndarray) -> np.ndarray:
        """Return `risks` as calibrated predictions. It requires `has_single_risk`."""
        return risks[:, None]

    def fit_decision_rule(
        self, calibrated: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> Calibrator:
        """Return a calibrator whose decision rule suits the `calibrated` predictions of `y`.

        `weights` are the rows' weights. By default, the rule has no parameters.
        """
        return self.fit_calibrator(np.zeros((0, self.objective.output_width)), y[:0])

    def link_outputs(self, values: np.ndarray) -> np.ndarray:
        """Map calibrated `values` to the scale on which the effects of inputs are added."""
        return scipy.special.logit(values.clip(_MIN_RISK, 1 - _MIN_RISK))

    def unlink_outputs(self, linked: np.ndarray) -> np.ndarray:
        """Return the values whose `link_outputs` are `linked`."""
        return scipy.special.expit(linked)

    def compute_output_losses(self, linked: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Return the loss of each of the `linked` outputs, for values from `observe_output`."""
        return np.logaddexp(0, linked) - observed * linked

    def compute_null_loss(self, observed: np.ndarray, weights: np.ndarray) -> float:
        """Return the mean loss of the best constant for `observed`, under row `weights`."""
        risk = np.average(observed, weights=weights)
        return float(scipy.special.entr([risk, 1 - risk]).sum())

    @abstractmethod
    def compute_sample_size(self, y: np.ndarray, parameter_count: int, r2: float) -> dict[str, int]:
        """Return the patients that each of Riley's criteria requires, for the known targets `y`.

        The model has `parameter_count` candidate parameters, and is expected to reach `r2`.
        """

    @property
    @abstractmethod
    def stratum_names(self) -> tuple[str, ...]:
        """The name of each stratum: a group of targets that folds and samples keep balanced."""

    @abstractmethod
    def assign_strata(self, y: np.ndarray) -> np.ndarray:
        """Return the stratum index of each target in `y`, or `UNKNOWN`."""

    @abstractmethod
    def select_contrast_strata(self, counts: np.ndarray) -> list[int]:
        """Return the strata to compare one-vs-rest in order to find features related to the label.

        `counts` is a result of `count_strata`.
        """

    @abstractmethod
    def is_event_stratum(self, stratum: int) -> bool:
        """Return whether `stratum` stands for an event, and not for its absence."""

    @abstractmethod
    def balance_weights(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return `weights` rescaled so that rare known targets in `y` count like frequent ones."""

    @abstractmethod
    def compute_selection_score(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
    ) -> float | None:
        """Score held-out `predictions` of `y` under `weights`, for choices made inside a fold.

        Higher is better, 1 is perfect, and None is undefined. NaN and unknown rows are skipped.
        """

    @abstractmethod
    def fit_calibrator(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
    ) -> Calibrator:
        """Fit to held-out `predictions` of `y` under `weights`, skipping NaN and unknown rows."""

    @abstractmethod
    def load_calibrator(self, parameters: dict[str, Any]) -> Calibrator:
        """Return the calibrator whose `to_json` returned `parameters`."""

    @abstractmethod
    def format_targets(self, y: np.ndarray) -> pl.Series:
        """Return the true or predicted targets `y` as users see them; null where unknown."""

    @abstractmethod
    def tabulate_predictions(self, predictions: np.ndarray, decisions: np.ndarray) -> pl.DataFrame:
        """Return the outcome's columns of predictions.csv, after a column `row`.

        `row` indexes the calibrated `predictions` and their `decisions`. NaN becomes null.
        """

    @abstractmethod
    def select_explained_output(self, decision: int) -> int:
        """Return the index of the output to explain for an encounter with that `decision`."""

    @abstractmethod
    def compute_uncertainty(self, predictions: np.ndarray) -> np.ndarray:
        """Return a non-negative measure of uncertainty for each row of `predictions`."""

    @property
    def answer_names(self) -> tuple[str, ...]:
        """The answer that each output stands for; none unless the label is a choice of answers."""
        return ()

    def describe_output(self, output_index: int) -> str:
        """Return the label and its output `output_index`, as in "died = 1"."""
        return f"{self.label.name} = {self.output_names[output_index]}"

    def serialize_prediction(self, outputs: np.ndarray) -> dict[str, Any]:
        """Return the fields of the service's response that hold one encounter's `outputs`."""
        return {"probabilities": dict(zip(self.output_names, outputs.tolist(), strict=True))}

    @property
    def agreement_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns of the table of `assign_agreement_cells`."""
        return len(self.stratum_names), len(self.stratum_names)

    def assign_agreement_cells(
        self, predictions: LabelPredictions
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each encounter's row and column in the table whose counts metrics can disclose.

        By default it is the confusion matrix of the strata.
        """
        return self.assign_strata(predictions.y), self.assign_strata(predictions.decisions)

    def format_truth(self, y: np.ndarray, table: pl.DataFrame) -> pl.Series:
        """Return the column `truth` for `table`, a result of `tabulate_predictions`, from `y`."""
        return self.format_targets(y).gather(table["row"])

    def compute_selection_responses(self, y: np.ndarray) -> np.ndarray:
        """Return the columns, Boolean or real, on which the LASSO regresses the known targets `y`.

        The default is the residuals of a model without features.
        """
        raw_scores = np.zeros((len(y), self.objective.compact_width))
        return -self.objective.compute_gradient_and_curvature(raw_scores, y)[0]

    def count_strata(self, y: np.ndarray, patients: np.ndarray | None = None) -> np.ndarray:
        """Count the rows of `y` in each stratum or, given each row's `patients`, the patients."""
        strata, stratum_count = self.assign_strata(y), len(self.stratum_names)
        if patients is None:
            return np.bincount(strata[strata != UNKNOWN], minlength=stratum_count)
        return np.array([len(set(patients[strata == index])) for index in range(stratum_count)])

    def count_events(self, y: np.ndarray) -> int:
        """Count the rows of `y` outside its largest stratum, which limit what can be learned."""
        counts = self.count_strata(y)
        return int(counts.sum() - counts.max())
