"""A fitted pipeline with new calibrators and thresholds, and the same learner."""

from dataclasses import replace

import numpy as np

from chartfuse.cohort import Cohort
from chartfuse.cohort.isolation import run_or_raise_faults
from chartfuse.labels.targets import Targets
from chartfuse.labels.task import Task
from chartfuse.methods.calibration import calibrate_labels
from chartfuse.methods.learner import Scores
from chartfuse.methods.output_reference import describe_outputs
from chartfuse.methods.pipeline import FittedPipeline
from chartfuse.runtime.errors import ChartError


def compute_raw_scores(fitted: FittedPipeline, cohort: Cohort) -> Scores:
    """Return the scores that `fitted` gives `cohort` before calibration.

    If only some charts fail, raise `InvalidChartsError` with their ids.
    """

    def score_charts(charts: Cohort) -> Scores:
        learner, inputs = fitted.pipeline.learner, fitted.prepare(charts).inputs
        scores = learner.predict(fitted.learner_state, inputs, fitted.labels).values
        if not all(np.isfinite(array).all() for array in scores):
            raise ChartError(f"The model {fitted.pipeline.name} gives a score that is no number.")
        return scores

    return run_or_raise_faults(cohort, score_charts)


def recalibrate_pipeline(
    fitted: FittedPipeline, task: Task, scores: Scores, targets: Targets
) -> FittedPipeline:
    """Return `fitted`, calibrated on its raw `scores` of `targets`, with the thresholds of `task`.

    `targets` must have the labels of `fitted`, whose parameters define the scale of `scores`.
    """
    calibrators, points = calibrate_labels(task, targets, scores)
    pipeline = replace(fitted.pipeline, learner=replace(fitted.pipeline.learner, task=task))
    fitted = replace(fitted, pipeline=pipeline, calibrators=calibrators, operating_points=points)
    outputs = describe_outputs(fitted, scores, targets)
    return replace(fitted, extras={**fitted.extras, "outputs": outputs})
