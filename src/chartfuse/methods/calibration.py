"""Fitting each label's calibrator and thresholds to held-out scores."""

import numpy as np

from chartfuse.labels.targets import Targets
from chartfuse.labels.task import Task
from chartfuse.methods.learner import Scores
from chartfuse.outcomes.base import Calibrator
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.targets import select_label
from chartfuse.outcomes.thresholds import OperatingPoint, fit_operating_points

type OperatingPoints = dict[str, list[OperatingPoint]]
"""By the name of the label."""


def calibrate_labels(
    task: Task, targets: Targets, scores: Scores, final_scores: Scores | None = None
) -> tuple[tuple[Calibrator, ...], OperatingPoints]:
    """Fit a calibrator to the held-out `scores` of each label of `targets`, then its thresholds.

    `task` has the rules of the thresholds. The labels must be those that gave `scores`. With
    `final_scores`, the final model's for the same rows, the share flagged is counted on those.
    """
    calibrators, points, weights = [], {}, targets.get_training_weights()
    for index, label in enumerate(targets.labels):
        outcome, rule = get_outcome(label), task.get_threshold_rule(label.name)
        calibrator = outcome.fit_calibrator(scores[index], targets.y[:, index], weights[:, index])
        rows = np.flatnonzero(np.isfinite(scores[index]).all(axis=1))
        points[label.name] = fit_operating_points(
            select_label(targets, index).take(rows),
            rule,
            calibrator.apply(scores[index][rows]),
            calibrator.threshold,
            calibrator.apply(final_scores[index][rows]) if final_scores else None,
        )
        chosen = [point.threshold for point in points[label.name] if point.is_chosen]
        calibrators.append(calibrator.with_threshold(chosen[0]) if rule else calibrator)
    return tuple(calibrators), points
