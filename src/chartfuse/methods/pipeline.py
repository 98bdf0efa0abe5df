"""A learner with its input schema and calibration, before and after fitting. Both are immutable."""

import json
from collections.abc import Mapping
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from chartfuse.cohort import Cohort
from chartfuse.cohort.isolation import run_or_raise_faults
from chartfuse.cohort.schema.input_schema import InputSchema, get_prediction_interval
from chartfuse.features.extractors.structured import StructuredState
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods import provenance
from chartfuse.methods.calibration import OperatingPoints, calibrate_labels
from chartfuse.methods.learner import (
    Contributions,
    FitResult,
    Inputs,
    Learner,
    Prediction,
    PreparedInputs,
    Scores,
    State,
    merge_generations,
    take_rows,
)
from chartfuse.methods.output_reference import describe_outputs
from chartfuse.methods.registry import MethodSpec
from chartfuse.outcomes.base import Calibrator
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.targets import fit_target_labels
from chartfuse.outcomes.thinning import thin_rows
from chartfuse.outcomes.thresholds import OperatingPoint, flag_risks
from chartfuse.readers.builder.scoring import conform_cohort
from chartfuse.runtime.errors import ChartError, InputError


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A method that is configured for one cohort and task, and can be fitted to each fold."""

    name: str
    spec: MethodSpec
    learner: Learner[Any]
    modalities: tuple[str, ...]
    """The modalities of the training cohort that the method reads."""
    input_schema: InputSchema
    models: provenance.ModelPins
    """The pretrained models that the training cohort requires."""

    def select_inputs(self, cohort: Cohort) -> Cohort:
        """Return `cohort` with only the pipeline's modalities and variables, in its spellings.

        Methods with the same inputs get the same object, and so share the features made from it.
        """
        modalities = [name for name in self.modalities if name in cohort.modalities]
        values, variable_kinds = self.input_schema.values, self.input_schema.variable_kinds

        def select_columns() -> Cohort:
            return cohort.only(modalities).with_variables(variable_kinds)

        if cohort.input_schema is self.input_schema:  # The builder has applied `values`.
            return select_columns()
        key = ("inputs", *modalities, *variable_kinds.items(), json.dumps(values.to_json()))
        # The cached value must not be `cohort` itself, which it would keep alive.
        return self.learner.run_context.memoize(
            cohort, key, lambda: copy(values.apply(select_columns()))
        )

    def prepare(self, cohort: Cohort) -> PreparedInputs:
        """Compute the label-free inputs of the training `cohort`, once for all folds."""
        selected = self.select_inputs(cohort)
        selected.require_valid_charts()
        return run_or_raise_faults(selected, self.learner.prepare_cohort)

    def select_training_rows(self, inputs: Inputs, targets: Targets) -> tuple[Inputs, Targets]:
        """Return the rows of `inputs` and `targets` that a fit reads, with its fitted labels."""
        targets = fit_target_labels(targets)
        if not get_prediction_interval(self.input_schema.layout):
            return inputs, targets
        rows, targets = thin_rows(targets)
        return take_rows(inputs, rows), targets

    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[FittedPipeline]:
        """Fit the learner to `inputs` and `targets`, and calibrate it on its held-out scores."""
        inputs, targets = self.select_training_rows(inputs, targets)
        result = self.learner.fit(inputs, targets)
        outcomes, row_weights = map(get_outcome, targets.labels), targets.get_training_weights()
        by_label = list(zip(outcomes, result.scores, targets.y.T, row_weights.T, strict=True))
        final_scores = None
        if self.spec.is_discrete:
            final_scores = self.learner.predict(result.fitted, inputs, targets.labels).values
        task = self.learner.task
        calibrators, points = calibrate_labels(task, targets, result.scores, final_scores)
        selection_scores = [outcome.compute_selection_score(*data) for outcome, *data in by_label]
        defined_scores = [score for score in selection_scores if score is not None]
        inner_auroc = float(np.mean(defined_scores)) if defined_scores else None
        fitted = FittedPipeline(
            self,
            targets.labels,
            result.fitted,
            calibrators,
            inner_auroc,
            result.details,
            {},
            points,
        )
        extras = {"outputs": describe_outputs(fitted, result.scores, targets, final_scores)}
        return replace(result, fitted=replace(fitted, extras=extras))

    def restore(self, state: State) -> FittedPipeline:
        """Rebuild the fitted pipeline whose `to_state` returned `state`."""
        labels = tuple(map(Label.from_json, state["labels"]))
        pairs = zip(labels, state["calibrations"], strict=True)
        return FittedPipeline(
            self,
            labels,
            self.learner.restore(state["state"], labels),
            tuple(get_outcome(label).load_calibrator(values) for label, values in pairs),
            state["inner_auroc"],
            state["details"],
            state["extras"],
            {
                label: [OperatingPoint(*point) for point in points]
                for label, points in state.get("operating_points", {}).items()
            },
        )


@dataclass(frozen=True, eq=False)
class FittedPipeline:
    """All that one fit learned, with the operations that score new encounters."""

    pipeline: Pipeline
    labels: tuple[Label, ...]
    learner_state: Any
    """The `fitted` value that the learner's `fit` returned."""
    calibrators: tuple[Calibrator, ...]
    inner_auroc: float | None
    """The mean AUROC of the labels on the inner held-out rows, if it is defined."""
    details: Mapping[str, Any]
    """The learner's description of the fit."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Other values to save. The key `training` describes the training cohort."""
    operating_points: OperatingPoints = field(default_factory=dict)
    """The thresholds that were chosen on the inner held-out rows. Older models have none."""

    def omit_unused_texts(self) -> FittedPipeline:
        """Return a pipeline with the same predictions, for a caller that shows no agent's text."""
        learner = self.pipeline.learner.omit_unused_texts(self.learner_state)
        return replace(self, pipeline=replace(self.pipeline, learner=learner))

    def prepare(self, cohort: Cohort) -> PreparedInputs:
        """Compute the inputs of `predict_prepared` for `cohort`, without isolating failures."""
        return self.pipeline.learner.prepare_cohort(
            self._conform_cohort(cohort), self.learner_state
        )

    def predict_prepared(self, inputs: Inputs) -> Prediction:
        """Return the calibrated predictions for `inputs`."""
        prediction = self.pipeline.learner.predict_in_batches(
            self.learner_state, inputs, self.labels
        )
        pairs = zip(self.calibrators, prediction.values, strict=True)
        values = [calibrator.apply(scores) for calibrator, scores in pairs]
        if not all(np.isfinite(array).all() for array in values):
            raise ChartError(f"The model {self.pipeline.name} gives a risk that is not a number.")
        return replace(prediction, values=values)

    def predict(self, cohort: Cohort) -> Prediction:
        """Return the calibrated predictions for every encounter of `cohort`.

        If only some charts fail, raise `InvalidChartsError` with their ids.
        """
        return run_or_raise_faults(self._conform_cohort(cohort), self._predict_conformed)

    def decide(self, values: Scores) -> np.ndarray:
        """Apply the decision rules to calibrated `values`, giving encounters by labels.

        A row of NaN gives `UNKNOWN`.
        """
        pairs = zip(self.calibrators, values, strict=True)
        return np.column_stack(
            [calibrator.apply_decision_rule(array) for calibrator, array in pairs]
        )

    def flag(self, values: Scores) -> list[np.ndarray | None]:
        """Return, for each label, 1 where the calibrated `values` reach their threshold, or 0.

        An output without a threshold has NaN. A label has None if the task sets no rule for it.
        """
        return [
            flag_risks(self.operating_points[label.name], risks)
            if self.pipeline.learner.task.get_threshold_rule(label.name)
            else None
            for label, risks in zip(self.labels, values, strict=True)
        ]

    def get_structured_state(self) -> StructuredState | None:
        """Return the fitted state of the structured features, if the learner has any."""
        return self.pipeline.learner.get_structured_state(self.learner_state)

    def compute_contributions(
        self, cohort: Cohort, label_index: int, output_index: int
    ) -> Contributions:
        """Call `Learner.compute_contributions` with `cohort`, `label_index` and `output_index`."""
        return self.pipeline.learner.compute_contributions(
            self.learner_state, cohort, self.labels, label_index, output_index
        )

    def describe(self) -> dict[str, Any]:
        """Return the settings, pretrained models and thresholds, as JSON values."""
        pipeline, pairs = self.pipeline, zip(self.labels, self.calibrators, strict=True)
        return {
            "name": pipeline.name,
            "method": pipeline.spec.name,
            "learner": pipeline.spec.learner,
            "modalities": list(pipeline.modalities),
            "settings": pipeline.learner.settings.model_dump(mode="json"),
            "seed": pipeline.learner.seed,
            "models": pipeline.models,
            "details": self.details,
            "thresholds": {label.name: calibrator.threshold for label, calibrator in pairs},
            "operating_points": self._dump_operating_points(),
        }

    def to_state(self) -> State:
        """Return what `Pipeline.restore` needs, as JSON values and NumPy arrays."""
        if not self.pipeline.spec.can_be_saved:
            raise InputError(
                f"The model {self.pipeline.name} cannot be saved: a scikit-learn estimator loads "
                "only by executing code, and may hold training rows. Choose a built-in method."
            )
        return {
            "labels": [asdict(label) for label in self.labels],
            "details": self.details,
            "inner_auroc": self.inner_auroc,
            "calibrations": [calibrator.to_json() for calibrator in self.calibrators],
            "state": self.pipeline.learner.to_state(self.learner_state),
            "extras": self.extras,
            "operating_points": self._dump_operating_points(),
        }

    def _dump_operating_points(self) -> dict[str, list[list[Any]]]:
        return {label: [*map(list, points)] for label, points in self.operating_points.items()}

    def _conform_cohort(self, cohort: Cohort) -> Cohort:
        """Read `cohort` by the input schema, and verify its charts and pretrained models."""
        pipeline = self.pipeline
        cohort = pipeline.select_inputs(conform_cohort(cohort, pipeline.input_schema))
        models = provenance.locate_models(pipeline.learner, cohort, self.learner_state)
        provenance.check_revisions(pipeline.name, pipeline.models, models)
        return cohort

    def _predict_conformed(self, cohort: Cohort) -> Prediction:
        learner = self.pipeline.learner
        prepared = learner.prepare_cohort(cohort, self.learner_state)
        prediction = self.predict_prepared(prepared.inputs)
        batches = [prepared.generations, prediction.generations]
        return replace(prediction, generations=merge_generations(learner.run_context, batches))
