"""The `Outcome` of a time to an event."""

from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, override

import numpy as np
import polars as pl
import scipy

from chartfuse.cohort.cohort import Cohort
from chartfuse.labels.event_times import parse_horizons
from chartfuse.labels.settings import LabelSettings
from chartfuse.labels.targets import UNKNOWN, Label, LabelColumn
from chartfuse.outcomes import sample_size
from chartfuse.outcomes.base import Outcome, Output
from chartfuse.outcomes.metrics import LabelPredictions
from chartfuse.outcomes.scales import PROBABILITY_SCALE
from chartfuse.outcomes.survival.baseline import TimeGrid
from chartfuse.outcomes.survival.calibration import HazardCalibrator, select_likeliest_states
from chartfuse.outcomes.survival.concordance import compute_auroc
from chartfuse.outcomes.survival.encoding import NO_EVENT, compute_states
from chartfuse.outcomes.survival.evaluator import SurvivalEvaluator
from chartfuse.outcomes.survival.objective import HazardLikelihood
from chartfuse.outcomes.survival.target import read_survival_target
from chartfuse.outcomes.survival.weights import HorizonWeights, assign_censoring_strata

NO_EVENT_NAME = "no event"


class SurvivalOutcome(Outcome):
    """A target is a duration with a status, and an output is a cause's incidence by a horizon.

    The horizons of one cause are adjacent. A stratum is a status at the last horizon. A censored
    target is known, and the likelihood accounts for it, so no method takes censoring weights.
    """

    output_scale = PROBABILITY_SCALE._replace(
        apply_link=lambda risk: float(np.log(-np.log1p(-risk))),
        effect_title="Log hazard ratio",
        effect_key="log_hazard_ratio",
        coefficient_name="hazard_ratio",
    )

    @classmethod
    @override
    def accepts(cls, cohort: Cohort, name: str, settings: LabelSettings) -> bool:
        return bool(settings.horizons)

    @classmethod
    @override
    def read_target(
        cls, cohort: Cohort, name: str, settings: LabelSettings, saved_label: Label | None
    ) -> LabelColumn:
        return read_survival_target(cohort, name, settings, saved_label)

    @cached_property
    def _horizons(self) -> np.ndarray:
        return np.array(parse_horizons(self.label.horizons))

    @cached_property
    def _grid(self) -> TimeGrid:
        return TimeGrid.from_horizons(self._horizons.tolist())

    @cached_property
    def _hazards(self) -> np.ndarray:
        return np.array(self.label.parameters["hazards"])

    @override
    def fit_label(self, y: np.ndarray) -> Label:
        hazards = self._grid.fit_hazards(y, len(self.label.classes))
        return replace(self.label, parameters={"hazards": hazards.tolist()})

    @cached_property
    @override
    def objective(self) -> HazardLikelihood:
        return HazardLikelihood(self._grid, self._hazards)

    @property
    @override
    def evaluator(self) -> SurvivalEvaluator:
        return SurvivalEvaluator(self.label)

    @property
    @override
    def output_names(self) -> tuple[str, ...]:
        causes, horizons = self.label.classes, self.label.horizons
        return tuple(f"{cause} by {horizon}" for cause in causes for horizon in horizons)

    @property
    @override
    def evaluated_outputs(self) -> list[Output]:
        names = product(self.label.classes, self.label.horizons)
        return [Output(column, *pair) for column, pair in enumerate(names)]

    @override
    def observe_output(
        self, y: np.ndarray, output: Output, censoring_scores: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        cause_index, horizon_index = divmod(output.column, len(self._horizons))
        horizon, strata = self._horizons[horizon_index], None
        if censoring_scores is not None:
            strata = assign_censoring_strata(y, horizon, censoring_scores)
        weights = HorizonWeights(y, horizon, strata)
        return (weights.states == cause_index + 1).astype(float), weights.values

    @override
    def compute_sample_size(self, y: np.ndarray, parameter_count: int, r2: float) -> dict[str, int]:
        """Return the largest requirement of any cause, at the last horizon."""
        sizes = []
        for output in self.main_outputs:
            is_case, weights = self.observe_output(y, output)
            if is_case.any():
                rates = is_case.mean(), np.average(is_case, weights=weights)
                sizes.append(sample_size.compute_for_event(*rates, parameter_count, r2))
        return sample_size.select_largest(sizes)

    @property
    @override
    def stratum_names(self) -> tuple[str, ...]:
        names = f"{NO_EVENT_NAME} seen", *self.label.classes
        return tuple(f"{name} by {self.label.horizons[-1]}" for name in names)

    @override
    def assign_strata(self, y: np.ndarray) -> np.ndarray:
        return np.where(y == UNKNOWN, UNKNOWN, compute_states(y, self._horizons[-1]).clip(NO_EVENT))

    @property
    @override
    def agreement_shape(self) -> tuple[int, int]:
        return len(self.stratum_names), 1

    @override
    def assign_agreement_cells(
        self, predictions: LabelPredictions
    ) -> tuple[np.ndarray, np.ndarray]:
        # No metric depends on the decisions.
        return self.assign_strata(predictions.y), np.zeros_like(predictions.y)

    @override
    def select_contrast_strata(self, counts: np.ndarray) -> list[int]:
        return [stratum for stratum in np.flatnonzero(counts).tolist() if stratum != NO_EVENT]

    @override
    def is_event_stratum(self, stratum: int) -> bool:
        return stratum != NO_EVENT

    @override
    def balance_weights(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        # Weights that depend on the status would distort how the hazards change over time.
        return weights

    @override
    def compute_selection_score(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
    ) -> float | None:
        """Return the mean AUROC over the causes and horizons, with Kaplan-Meier weights."""
        is_usable = (y != UNKNOWN) & np.isfinite(predictions).all(axis=1)
        incidences, aurocs = self._compute_incidences(predictions[is_usable]), []
        for index, horizon in enumerate(self._horizons):
            censoring = HorizonWeights(y[is_usable], horizon)
            aurocs += [
                compute_auroc(risk, censoring.states == status, censoring.values)[0]
                for status, risk in enumerate(incidences[:, :, index].T, start=1)
            ]
        return None if np.isnan(aurocs).all() else float(np.nanmean(aurocs))

    @override
    def fit_calibrator(
        self, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
    ) -> HazardCalibrator:
        return HazardCalibrator.fit(self._grid, self._hazards, predictions, y)

    @override
    def load_calibrator(self, parameters: dict[str, Any]) -> HazardCalibrator:
        return HazardCalibrator.from_json(self._grid, parameters)

    @override
    def format_targets(self, y: np.ndarray) -> pl.Series:
        """Return the status at the last horizon; null if it is unknown or censored earlier."""
        return self._format_states(compute_states(y, self._horizons[-1]))

    @override
    def format_truth(self, y: np.ndarray, table: pl.DataFrame) -> pl.Series:
        """Return the status at each row's horizon; null if it is unknown or censored earlier."""
        horizons = table["horizon"].replace_strict(self.label.horizons, self._horizons)
        return self._format_states(compute_states(y[table["row"].to_numpy()], horizons.to_numpy()))

    @override
    def tabulate_predictions(self, predictions: np.ndarray, decisions: np.ndarray) -> pl.DataFrame:
        shape = len(predictions), len(self.label.classes), len(self._horizons)
        rows, causes, horizons = np.indices(shape).reshape(3, -1)
        states = select_likeliest_states(predictions, shape[1])
        columns = {
            "row": rows,
            "predicted": self._format_states(states[rows, horizons]),
            "class": self._format_states(causes + 1),
            "probability": pl.Series(predictions.ravel(), dtype=pl.Float64, nan_to_null=True),
            "horizon": pl.Series(self.label.horizons).gather(horizons),
        }
        return pl.DataFrame(columns)

    @override
    def select_explained_output(self, decision: int) -> int:
        """Return the predicted cause, or else the first, at the last horizon."""
        status = max(int(self.assign_strata(np.array(decision))), 1)
        return status * len(self._horizons) - 1

    @override
    def compute_uncertainty(self, predictions: np.ndarray) -> np.ndarray:
        """Return the entropy of the status at the last horizon."""
        incidences = self._compute_incidences(predictions)[:, :, -1]
        return scipy.special.entr(np.c_[incidences, 1 - incidences.sum(axis=1)]).sum(axis=1)

    def _compute_incidences(self, predictions: np.ndarray) -> np.ndarray:
        log_ratios = predictions.reshape(-1, len(self.label.classes), len(self._horizons) + 1)
        return self._grid.compute_incidences(self._hazards, log_ratios)

    def _format_states(self, states: np.ndarray) -> pl.Series:
        names = pl.Series([NO_EVENT_NAME, *self.label.classes])
        return names.gather(pl.Series(states).replace(UNKNOWN, None))
