"""Held-out predictions from the columns of `task.scores` and `task.risks`."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chartfuse.cohort import Cohort
from chartfuse.cohort.variables import CATEGORY, NUMBER
from chartfuse.evaluation.assessment import HeldOutPredictions
from chartfuse.evaluation.splits import Splits
from chartfuse.labels.targets import UNKNOWN, Label, Targets
from chartfuse.labels.task import Task
from chartfuse.methods.calibration import OperatingPoints, calibrate_labels
from chartfuse.methods.heads.base import fit_labels, predict_labels
from chartfuse.methods.heads.linear import LinearHead
from chartfuse.outcomes.folds import INNER_FOLDS, assign_folds
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.targets import fit_target_labels, select_label
from chartfuse.outcomes.thresholds import fit_operating_points
from chartfuse.runtime.errors import InputError

_MIN_TRAINING_PATIENTS = 10
_HEAD = LinearHead(balanced=False)


class _LabelFit(NamedTuple):
    """The predictions of one label for some rows, and the thresholds of their fit."""

    outputs: np.ndarray
    decisions: np.ndarray
    points: OperatingPoints


def read_comparators(
    task: Task, cohort: Cohort, targets: Targets, splits: Splits
) -> dict[str, np.ndarray]:
    """Return each comparator of `task` for the rows of `cohort`, with NaN where it is missing.

    Raise `InputError` if one cannot be judged against `targets` under `splits`.
    """
    columns = {}
    for name in task.comparators:
        key = "task.scores" if name in task.scores else "task.risks"
        columns[name] = values = _read_numbers(cohort, name, key)
        context, is_present = f"{key}: the column {name!r}", ~np.isnan(values)
        if name in task.labels:
            raise InputError(f"{context} is a label. Name a prediction of the label.")
        if not is_present[splits.test_rows].any():
            raise InputError(f"{context} has a number for no held-out encounter.")
        if name in task.risks:
            _check_risks(context, values[is_present], targets.labels)
            continue
        for train, _ in _split_rows(targets, splits, seed=0):
            for label, is_known in zip(targets.labels, targets.is_known.T, strict=True):
                count = len(set(targets.patients[train[(is_present & is_known)[train]]]))
                if count < _MIN_TRAINING_PATIENTS:
                    raise InputError(
                        f"{context} has a number for {count} training patients with the label "
                        f"{label.name!r}. Calibrating it needs {_MIN_TRAINING_PATIENTS}."
                    )
    return columns


def check_comparator_names(task: Task, method_names: Collection[str]) -> None:
    """Raise `InputError` if a comparator of `task` has one of `method_names`."""
    for name in filter(method_names.__contains__, task.comparators):
        raise InputError(
            f"task.scores, task.risks: the column {name!r} has the name of a method of this run. "
            "Give it another name under [data.derive]."
        )


def predict_comparators(
    task: Task, cohort: Cohort, targets: Targets, splits: Splits, seed: int
) -> Iterator[HeldOutPredictions]:
    """Yield the predictions of each comparator of `task` for the test rows of `splits`.

    A score's calibration and every threshold are fitted to the training rows of `cohort` and
    `targets` that have the column, with inner folds from `seed`.
    """
    for name, values in read_comparators(task, cohort, targets, splits).items():
        fit_label = _calibrate_score if name in task.scores else _judge_risk
        outcomes, is_present = [*map(get_outcome, targets.labels)], ~np.isnan(values)
        outputs = [np.full((len(values), len(x.output_names)), np.nan) for x in outcomes]
        decisions, folds = np.full(targets.y.shape, UNKNOWN), np.full(len(values), "", object)
        points_by_fold: dict[str, OperatingPoints] = {}
        for number, (train, test) in enumerate(_split_rows(targets, splits, seed)):
            fold = splits.folds[number] if splits.kind != "external" else None
            weights = fold.estimate_training_weights(targets) if fold else targets.weights
            folds[test] = fold_name = fold.name if fold else str(number + 1)
            test, points_by_fold[fold_name] = test[is_present[test]], {}
            for index, outcome in enumerate(outcomes):
                if name in task.risks and not outcome.has_single_risk:
                    continue
                rows = cohort.sort_rows_by_id(
                    train[(is_present & targets.is_known[:, index])[train]]
                )
                training = select_label(replace(targets, weights=weights), index).take(rows)
                fit = fit_label(task, training, values[rows], values[test], seed)
                outputs[index][test], decisions[test, index] = fit.outputs, fit.decisions
                points_by_fold[fold_name] |= fit.points
        rows = splits.test_rows
        yield HeldOutPredictions(
            name,
            rows,
            np.full(len(rows), splits.folds[0].name)
            if splits.kind == "external"
            else folds[rows].astype(str),
            [array[rows] for array in outputs],
            decisions[rows],
            description={
                "comparator": "score" if name in task.scores else "risk",
                "operating_points": _average_thresholds([*points_by_fold.values()]),
            },
            operating_points_by_fold=points_by_fold,
        )


def _read_numbers(cohort: Cohort, name: str, key: str) -> np.ndarray:
    table = cohort.raw_encounters
    if (kind := table.infer_kinds(name, key)[name]) == CATEGORY:
        raise InputError(
            f"{key}: the column {name!r} holds categories, and must hold numbers. Convert it under "
            "[data.derive]."
        )
    values = table.read_variable(name, kind, key)
    numbers = values if kind == NUMBER else values == "yes"
    return numbers.cast(float).to_numpy()


def _check_risks(context: str, risks: np.ndarray, labels: tuple[Label, ...]) -> None:
    if risks.min() < 0 or risks.max() > 1:
        raise InputError(
            f"{context} has values outside 0 to 1, so they are not probabilities. Divide "
            "percentages by 100 under [data.derive], or list a score under task.scores."
        )
    if not any(get_outcome(label).has_single_risk for label in labels):
        raise InputError(
            f"{context} is one probability, which needs a label with two classes, or with one "
            "cause and one horizon. List it under task.scores to have it calibrated."
        )


def _split_rows(targets: Targets, splits: Splits, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return training and test rows. An external cohort has none to train on, so it is divided."""
    if splits.kind != "external":
        return [(fold.train, fold.test) for fold in splits.folds]
    rows = splits.test_rows
    folds = assign_folds(targets.take(rows), INNER_FOLDS, seed)
    return [(rows[folds != index], rows[folds == index]) for index in np.unique(folds)]


def _calibrate_score(
    task: Task, targets: Targets, train: np.ndarray, test: np.ndarray, seed: int
) -> _LabelFit:
    """Fit a regression on the score alone, and calibrate it like any method."""
    targets = fit_target_labels(targets)
    training_block, test_block = (
        ((values[:, None] - train.mean()) / (train.std() or 1)).astype(np.float32)
        for values in (train, test)
    )
    heads, scores = fit_labels(_HEAD, [training_block], targets, seed)
    final_scores = predict_labels(_HEAD, heads, [training_block], targets.labels)
    [calibrator], points = calibrate_labels(task, targets, scores, final_scores)
    outputs = calibrator.apply(predict_labels(_HEAD, heads, [test_block], targets.labels)[0])
    return _LabelFit(outputs, calibrator.apply_decision_rule(outputs), points)


def _judge_risk(
    task: Task, targets: Targets, train: np.ndarray, test: np.ndarray, seed: int
) -> _LabelFit:
    """Leave the risks unchanged, and only choose their thresholds."""
    [label], y, weights = targets.labels, targets.y[:, 0], targets.get_training_weights()[:, 0]
    outcome, rule = get_outcome(label), task.get_threshold_rule(label.name)
    risks, outputs = outcome.expand_risks(train), outcome.expand_risks(test)
    calibrator = outcome.fit_decision_rule(risks, y, weights)
    points = fit_operating_points(targets, rule, risks, calibrator.threshold)
    for point in points:
        calibrator = calibrator.with_threshold(point.threshold) if point.is_chosen else calibrator
    return _LabelFit(outputs, calibrator.apply_decision_rule(outputs), {label.name: points})


def _average_thresholds(fits: list[OperatingPoints]) -> OperatingPoints:
    """No model is saved, so the mean over the folds stands for each threshold."""
    return {
        label: [
            points[0]._replace(threshold=float(np.mean([point.threshold for point in points])))
            for points in zip(*(fit[label] for fit in fits), strict=True)
        ]
        for label in fits[0]
    }
