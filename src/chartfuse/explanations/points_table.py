"""The tables of a `points` model: its items, and the prediction for each total."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from chartfuse.methods.heads.points import predict_totals
from chartfuse.methods.learners.points import FittedPoints
from chartfuse.methods.pipeline import FittedPipeline
from chartfuse.outcomes.registry import get_outcome


def tabulate_points(fitted: FittedPipeline) -> Iterator[dict[str, Any]]:
    """Yield the rows of points.csv for `fitted`; none unless it is a `points` model."""
    state = fitted.learner_state
    for index, score in enumerate(state.scores if isinstance(state, FittedPoints) else ()):
        for item, points in zip(score.items, score.points, strict=True):
            yield {"label": fitted.labels[index].name, "item": str(item), "points": points}


def tabulate_totals(fitted: FittedPipeline) -> Iterator[dict[str, Any]]:
    """Yield the rows of points_to_risk.csv for `fitted`; none unless it is a `points` model."""
    state = fitted.learner_state
    for index, score in enumerate(state.scores if isinstance(state, FittedPoints) else ()):
        outcome, totals = get_outcome(fitted.labels[index]), np.zeros(1, dtype=int)
        for points in score.points:  # Only sums of the items' points can occur.
            totals = np.union1d(totals, totals + points)
        outputs = fitted.calibrators[index].apply(predict_totals(score.weights, totals, outcome))
        operating_points = fitted.operating_points[outcome.label.name]
        thresholds = {x.output_index: x.threshold for x in operating_points if x.is_chosen}
        columns = [output.column for output in outcome.evaluated_outputs]
        for total, values in zip(totals.tolist(), outputs.tolist(), strict=True):
            for column in columns if outcome.predicts_risks else range(len(values)):
                yield {
                    "label": outcome.label.name,
                    "total": total,
                    "output": outcome.output_names[column],
                    "value": values[column],
                    "flagged": values[column] >= thresholds[column] if thresholds else None,
                }
