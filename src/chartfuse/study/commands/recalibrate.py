"""`chartfuse recalibrate`: adapting a model's risks and thresholds to another population."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from chartfuse.cohort import Cohort
from chartfuse.cohort.flow import FlowStep
from chartfuse.cohort.input_reference import InputReference
from chartfuse.cohort.isolation import run_on_valid_charts
from chartfuse.cohort.training_reference import (
    add_training_patients,
    describe_unchecked_overlap,
    match_training_charts,
    match_training_patients,
)
from chartfuse.diagnostics.patients import infer_patients
from chartfuse.evaluation.assessment import HeldOutPredictions
from chartfuse.evaluation.splits import Splits, make_splits
from chartfuse.explanations.points_table import tabulate_points, tabulate_totals
from chartfuse.labels.targets import Targets
from chartfuse.labels.task import Task
from chartfuse.methods.learner import Scores
from chartfuse.methods.model import Model
from chartfuse.methods.pipeline import FittedPipeline
from chartfuse.methods.recalibration import compute_raw_scores, recalibrate_pipeline
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.targets import build_targets
from chartfuse.report import recalibration_page
from chartfuse.report.blocks import FULL_REPORT_FILE
from chartfuse.report.content import ReportContent
from chartfuse.report.recalibration_page import AFTER, BEFORE, render_recalibration
from chartfuse.report.rendering import embed_in_iframe
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Overrides
from chartfuse.study.fingerprints import fingerprint_validation
from chartfuse.study.results import Results
from chartfuse.study.results_directory import ResultsDirectory
from chartfuse.study.scoring_inputs import (
    DataSource,
    ModelSource,
    ScoringInputs,
    read_scoring_inputs,
    replace_threshold_rules,
)

_MIN_EVENT_COUNT, _ADVISED_EVENT_COUNT = 20, 100


class Recalibration(Results):
    """The results of `recalibrate`, whose two methods are `before` and `after`.

    `model` is the recalibrated `Model`, which is saved in `model_directory`.
    """

    model: Model
    model_directory: Path

    @property
    def recommended(self) -> None:
        """Always None, since no inner validation chooses between the two."""

    def format_headline(self) -> RenderableType:
        """Return the changes in calibration as text that Rich can print."""
        content = ReportContent(self.run, is_full=True)
        return Group(
            *map(Text, recalibration_page.describe_changes(content)),
            *(Text(f"! {text}", "yellow") for text in recalibration_page.list_cautions(content)),
        )

    def _render_files(self) -> dict[str, str]:
        names = {"report.html": False, FULL_REPORT_FILE: True}
        return {name: render_recalibration(self.run, is_full=x) for name, x in names.items()}

    def _repr_html_(self) -> str:
        return embed_in_iframe(render_recalibration(self.run))


def recalibrate(
    model: ModelSource,
    study: DataSource,
    out: str | os.PathLike[str],
    *,
    limit: int | None = None,
    overrides: Overrides | None = None,
    unrelated_ids: bool = False,
    replace: bool = False,
) -> Recalibration:
    """Refit the calibration and the thresholds of `model` on the labelled encounters of `study`.

    `model` is a saved model's directory or a fitted model, and is not changed. `study` is a study,
    a `Cohort`, or a single table as a path or a data frame. The recalibrated model is saved under
    the directory `out`, with the cross-validated metrics before and after. `limit`, `overrides`,
    `unrelated_ids` and `replace` are as in `evaluate`.
    """
    path = Path(out)
    inputs = read_scoring_inputs(model, study, overrides, path / "cache").sample(limit)
    inputs.model.fitted.to_state()  # A model that cannot be saved must fail before any work.
    with inputs.open_results_directory(
        path, replace=replace, methods=[inputs.model.name]
    ) as directory:
        cohort = infer_patients(inputs.cohort, [label.name for label in inputs.model.labels])
        cohort = _remove_training_patients(cohort, inputs.model, unrelated_ids)
        return run_on_valid_charts(
            cohort, partial(_recalibrate_cohort, inputs, directory, unrelated_ids)
        )


def _remove_training_patients(cohort: Cohort, model: Model, unrelated_ids: bool) -> Cohort:
    """The model has fitted the labels of its training patients, so their scores are too good."""
    training = model.extras["training"]
    is_seen = match_training_charts(cohort, training)
    if not unrelated_ids:
        is_seen = is_seen | match_training_patients(cohort, training)
    if is_seen.all():
        raise InputError(
            "The model was trained on every patient of this study, so none is left to recalibrate "
            "it on. If these are others, and only their identifiers coincide, add --unrelated-ids."
        )
    if not is_seen.any():
        return cohort
    step = FlowStep("encounters", "of a patient that the model was trained on", int(is_seen.sum()))
    return replace(cohort.take(np.flatnonzero(~is_seen)), flow=(*cohort.flow, step))


def _recalibrate_cohort(
    inputs: ScoringInputs, directory: ResultsDirectory, unrelated_ids: bool, cohort: Cohort
) -> Recalibration:
    model, study = inputs.model, inputs.study
    targets = build_targets(inputs.task, cohort, model.labels)
    cautions = _check_event_counts(targets)
    validation = study.validation.model_copy(update={"test_from": None, "split_column": None})
    splits = make_splits(cohort, targets, validation, study.run.seed)
    directory.check_study(fingerprint_validation(cohort, targets, splits))
    # In the order of their ids, so that the order of a file's rows changes no result.
    rows = cohort.sort_rows_by_id(splits.test_rows)
    labelled, task = cohort.take(rows), replace_threshold_rules(model.task, study.task)
    with model.run_context.timings.measure_stage(model.name) as stage:
        scores = compute_raw_scores(model.fitted, labelled)
        stage.items = stage.items or len(rows)
    fitted = recalibrate_pipeline(model.fitted, task, scores, targets.take(rows))
    extras = {
        "training": add_training_patients(model.extras["training"], labelled, unrelated_ids),
        "inputs": InputReference.fit(fitted.pipeline.select_inputs(labelled)),
    }

    run = study.run.model_copy(update={"primary": None, "baseline": BEFORE})
    reported_task = replace_threshold_rules(inputs.task, task)
    study = study.model_copy(update={"task": reported_task, "validation": validation, "run": run})
    results = Recalibration(study, cohort, targets, splits, model.run_context, directory.path)
    results.model = model.with_fitted(replace(fitted, extras={**fitted.extras, **extras}))
    results.model_directory = directory.get_model_directory(model.name)
    if reason := describe_unchecked_overlap(cohort, model.extras["training"]):
        cautions.append(f"Overlap with the training patients could not be checked: {reason}.")
    results.run.cautions += cautions
    fold_fits = _fit_folds(model.fitted, task, scores, rows, targets, splits)
    results.add_predictions(_predict_folds(AFTER, fitted, fold_fits, scores, rows, splits))
    originals = [model.fitted] * len(fold_fits)
    results.add_predictions(_predict_folds(BEFORE, model.fitted, originals, scores, rows, splits))
    directory.start_writing(cohort.faults)
    results.model.save(results.model_directory)
    results.write()
    return results


def _check_event_counts(targets: Targets) -> list[str]:
    """Raise InputError if a label of `targets` has too few events. Return cautions for few."""
    cautions = []
    for label, y in zip(targets.labels, targets.y.T, strict=True):
        outcome = get_outcome(label)
        counts = outcome.count_strata(y, targets.patients)
        subject = f"patients outside the largest {outcome.stratum_noun.singular} of {label.name!r}"
        if (count := counts.sum() - counts.max()) < _MIN_EVENT_COUNT:
            raise InputError(
                f"The data has {count} {subject}, and recalibration needs {_MIN_EVENT_COUNT}. "
                "Give it more labelled encounters."
            )
        if count < _ADVISED_EVENT_COUNT:
            cautions.append(
                f"There are under {_ADVISED_EVENT_COUNT} {subject}, so the new calibration is "
                "imprecise."
            )
    return cautions


def _fit_folds(
    fitted: FittedPipeline,
    task: Task,
    scores: Scores,
    rows: np.ndarray,
    targets: Targets,
    splits: Splits,
) -> list[FittedPipeline]:
    """Recalibrate `fitted` on the training side of each fold. `scores` are those of `rows`."""
    fits = []
    for fold in splits.folds:
        mask = np.isin(rows, fold.train)
        weighted = replace(targets, weights=fold.estimate_training_weights(targets))
        fold_scores = [array[mask] for array in scores]
        fits.append(recalibrate_pipeline(fitted, task, fold_scores, weighted.take(rows[mask])))
    return fits


def _predict_folds(
    name: str,
    fitted: FittedPipeline,
    fold_fits: list[FittedPipeline],
    scores: Scores,
    rows: np.ndarray,
    splits: Splits,
) -> HeldOutPredictions:
    """Return the method `name`, whose model is `fitted`: each fold's rows by its own fit."""
    order = np.argsort(rows)
    rows, scores = rows[order], [array[order] for array in scores]
    values = [x.apply(array) for x, array in zip(fitted.calibrators, scores, strict=True)]
    decisions, folds, points = fitted.decide(values), np.empty(len(rows), dtype=object), {}
    for fold, fit in zip(splits.folds, fold_fits, strict=True):
        mask = np.isin(rows, fold.test)
        for array, calibrator, raw in zip(values, fit.calibrators, scores, strict=True):
            array[mask] = calibrator.apply(raw[mask])
        decisions[mask], folds[mask] = fit.decide([array[mask] for array in values]), fold.name
        points[fold.name] = fit.operating_points
    return HeldOutPredictions(
        name,
        rows,
        folds.astype(str),
        values,
        decisions,
        description=fitted.describe(),
        operating_points_by_fold=points,
        tables={"points": [*tabulate_points(fitted)], "points_to_risk": [*tabulate_totals(fitted)]}
        if name == AFTER
        else {},
    )
