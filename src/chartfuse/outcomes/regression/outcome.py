"""The `Outcome` of a numeric label."""

from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any, override

import numpy as np
import polars as pl
import scipy

from chartfuse.cohort.cohort import Cohort
from chartfuse.labels.settings import LabelSettings
from chartfuse.labels.targets import UNKNOWN, Label, LabelColumn
from chartfuse.outcomes import sample_size
from chartfuse.outcomes.base import Noun, Outcome, Output
from chartfuse.outcomes.metrics import LabelPredictions
from chartfuse.outcomes.regression import target
from chartfuse.outcomes.regression.calibration import ConformalCalibrator
from chartfuse.outcomes.regression.encoding import decode_numbers
from chartfuse.outcomes.regression.evaluator import RegressionEvaluator
from chartfuse.outcomes.regression.metrics import find_covered_rows
from chartfuse.outcomes.regression.objective import SquaredError
from chartfuse.outcomes.regression.transform import TargetTransform
from chartfuse.outcomes.scales import NUMBER_SCALE


class RegressionOutcome(Outcome):
    """A target is a number, and the strata are thirds of its training values."""

    output_names = ("estimate", "low", "high")
    output_scale, stratum_noun = NUMBER_SCALE, Noun("range", "ranges")
    predicts_risks = False

    @classmethod
    @override
    def accepts(cls, cohort: Cohort, name: str, settings: LabelSettings) -> bool:
        if settings.kind:
            return settings.kind == "number"
        has_classes = settings.classes or settings.groups or settings.positive
        is_from_times = settings.event or settings.duration
        return not (has_classes or is_from_times) and target.has_many_numbers(cohort, name)

    @classmethod
    @override
    def read_target(
        cls, cohort: Cohort, name: str, settings: LabelSettings, saved_label: Label | None
    ) -> LabelColumn:
        return target.read_number_target(cohort, name, saved_label)

    @override
    def fit_label(self, y: np.ndarray) -> Label:
        values = decode_numbers(y[y != UNKNOWN])
        parameters = {
            "transform": asdict(TargetTransform.fit(values)),
            "cut_points": target.select_cut_points(values),
        }
        return replace(self.label, parameters=parameters)

    @property
    def _transform(self) -> TargetTransform:
        return TargetTransform(**self.label.parameters["transform"])

    @property
    @override
    def objective(self) -> SquaredError:
        return SquaredError(self._transform)

    @property
    @override
    def evaluator(self) -> RegressionEvaluator:
        return RegressionEvaluator(self.label)

    @property
    @override
    def evaluated_outputs(self) -> list[Output]:
        return [Output(0)]

    @override
    def observe_output(
        self, y: np.ndarray, output: Output, censoring_scores: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        return decode_numbers(y), np.ones(len(y))

    @override
    def link_outputs(self, values: np.ndarray) -> np.ndarray:
        return self._transform.apply(values)

    @override
    def unlink_outputs(self, linked: np.ndarray) -> np.ndarray:
        return self._transform.invert(linked)

    @override
    def compute_output_losses(self, linked: np.ndarray, observed: np.ndarray) -> np.ndarray:
        # On the original scale, a few extreme values would determine the mean.
        return (linked - self.link_outputs(observed)) ** 2

    @override
    def compute_null_loss(self, observed: np.ndarray, weights: np.ndarray) -> float:
        return float(np.cov(self.link_outputs(observed), aweights=weights, ddof=0))

    @override
    def compute_sample_size(self, y: np.ndarray, parameter_count: int, r2: float) -> dict[str, int]:
        return sample_size.compute_for_number(parameter_count, r2)

    @property
    @override
    def stratum_names(self) -> tuple[str, ...]:
        if not (limits := [f"{limit:z.10g}" for limit in self.label.parameters["cut_points"]]):
            return ("all",)
        middle = (f"> {low} and ≤ {high}" for low, high in pairwise(limits))
        return f"≤ {limits[0]}", *middle, f"> {limits[-1]}"

    @override
    def assign_strata(self, y: np.ndarray) -> np.ndarray:
        strata = np.searchsorted(self.label.parameters["cut_points"], decode_numbers(y))
        return np.where(y == UNKNOWN, UNKNOWN, strata)

    @override
    def select_contrast_strata(self, counts: np.ndarray) -> list[int]:
        return [len(counts) - 1]

    @override
    def is_event_stratum(self, stratum: int) -> bool:
        return False

    @override
    def balance_weights(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights

    @override
    def compute_selection_score(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
    ) -> float | None:
        """Return the correlation with the standard scores, mapped to the range of an AUROC."""
        is_usable = (y != UNKNOWN) & np.isfinite(predictions[:, 0])
        scores, values = predictions[is_usable, 0], decode_numbers(y[is_usable])
        if not len(values) or not np.ptp(values):
            return None
        if not np.ptp(scores):
            return 0.5
        return float(1 + np.corrcoef(scores, self._transform.apply(values))[0, 1]) / 2

    @override
    def fit_calibrator(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
    ) -> ConformalCalibrator:
        return ConformalCalibrator.fit(self._transform, predictions, decode_numbers(y))

    @override
    def load_calibrator(self, parameters: dict[str, Any]) -> ConformalCalibrator:
        return ConformalCalibrator(self._transform, **parameters)

    @override
    def format_targets(self, y: np.ndarray) -> pl.Series:
        return pl.Series(decode_numbers(y), nan_to_null=True)

    @override
    def tabulate_predictions(self, predictions: np.ndarray, decisions: np.ndarray) -> pl.DataFrame:
        table = pl.DataFrame(predictions, ["predicted", "low", "high"], orient="row").fill_nan(None)
        blanks = {"class": pl.lit(None, pl.String), "probability": pl.lit(None, pl.Float64)}
        return table.with_columns(**blanks).with_row_index("row")

    @override
    def serialize_prediction(self, outputs: np.ndarray) -> dict[str, Any]:
        return {"probabilities": {}, "low": float(outputs[1]), "high": float(outputs[2])}

    @override
    def select_explained_output(self, decision: int) -> int:
        return 0

    @override
    def describe_output(self, output_index: int) -> str:
        return self.label.name

    @override
    def compute_uncertainty(self, predictions: np.ndarray) -> np.ndarray:
        # A learner predicts no variance, and the errors of most clinical quantities grow with them.
        return scipy.special.expit(predictions[:, 0])

    @property
    @override
    def agreement_shape(self) -> tuple[int, int]:
        return 1, 2

    @override
    def assign_agreement_cells(
        self, predictions: LabelPredictions
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return one row, whose columns are the values outside and inside their intervals."""
        return np.zeros(len(predictions.y), int), find_covered_rows(predictions).astype(int)
