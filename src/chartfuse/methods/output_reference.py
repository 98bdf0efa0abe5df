"""A model's mean risks, alert rates and AUROC on held-out rows, which `monitor` compares with."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from chartfuse.cohort.input_reference import compute_effective_size
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.learner import Scores
from chartfuse.outcomes.base import Calibrator
from chartfuse.outcomes.registry import get_outcome

ALERT_RATE = "alert_rate"


class CalibratedModel(Protocol):
    """The part of a `FittedPipeline` that turns scores into risks and alerts."""

    @property
    def labels(self) -> tuple[Label, ...]: ...
    @property
    def calibrators(self) -> tuple[Calibrator, ...]: ...
    def decide(self, values: Scores) -> np.ndarray: ...
    def flag(self, values: Scores) -> list[np.ndarray | None]: ...


class OutputColumn(NamedTuple):
    """The `values` of the output `name` of `label`. Their mean is called `statistic`."""

    label: str
    statistic: str
    name: str
    values: np.ndarray


def list_output_columns(model: CalibratedModel, values: Scores) -> Iterator[OutputColumn]:
    """Yield the risks or estimates in the calibrated `values`, and the alerts of `model` as 0 or 1.

    Of two classes only the positive one is listed, and of a number only the estimate.
    """
    decisions, flags = model.decide(values), model.flag(values)
    for index, outcome in enumerate(map(get_outcome, model.labels)):
        label, statistic = outcome.label.name, f"mean_{outcome.output_scale.noun}"
        for column in (output.column for output in outcome.evaluated_outputs):
            name = outcome.describe_output(column)
            yield OutputColumn(label, statistic, name, values[index][:, column])
            if (label_flags := flags[index]) is not None:
                yield OutputColumn(label, ALERT_RATE, name, label_flags[:, column])
            elif model.calibrators[index].threshold is not None:
                yield OutputColumn(label, ALERT_RATE, name, 1.0 * (decisions[:, index] == column))


def describe_outputs(
    model: CalibratedModel, scores: Scores, targets: Targets, final_scores: Scores | None = None
) -> dict[str, Any]:
    """Summarize, by label, what `model` makes of the raw `scores` of held-out rows with `targets`.

    A label has its `effective_size`, its `selection_score`, and under each statistic and output
    name the mean and the standard deviation. Rows that have no scores are skipped. Any
    `final_scores`, the final model's for the same rows, give the means in place of `scores`.
    """
    reference, pairs = {}, zip(model.calibrators, final_scores or scores, strict=True)
    values = [calibrator.apply(np.nan_to_num(array)) for calibrator, array in pairs]
    columns = list(list_output_columns(model, values))
    for index, label in enumerate(model.labels):
        weights = targets.get_training_weights()[:, index] * np.isfinite(scores[index]).all(axis=1)
        if not weights.any():
            continue
        score = get_outcome(label).compute_selection_score(
            scores[index], targets.y[:, index], weights
        )
        summary: dict[str, Any] = {
            "effective_size": compute_effective_size(targets.patients, weights),
            "selection_score": score,
        }
        for column in (x for x in columns if x.label == label.name):
            mean = np.average(column.values, weights=weights)
            sd = np.sqrt(np.average((column.values - mean) ** 2, weights=weights))
            summary.setdefault(column.statistic, {})[column.name] = [float(mean), float(sd)]
        reference[label.name] = summary
    return reference
