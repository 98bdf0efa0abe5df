"""`chartfuse evaluate`: external validation of a saved model."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chartfuse.agents.generation import ReindexedGenerations
from chartfuse.cohort import Cohort
from chartfuse.cohort.isolation import run_on_valid_charts
from chartfuse.cohort.profile import select_modalities
from chartfuse.cohort.training_reference import (
    describe_unchecked_overlap,
    match_training_charts,
    match_training_patients,
)
from chartfuse.diagnostics.patients import infer_patients
from chartfuse.evaluation.assessment import HeldOutPredictions
from chartfuse.evaluation.groups import assign_groups
from chartfuse.evaluation.splits import RowFilter, Splits
from chartfuse.labels.targets import Targets
from chartfuse.methods.model import Model
from chartfuse.outcomes.targets import build_targets
from chartfuse.report.input import ReportInput
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Overrides
from chartfuse.study.comparators import check_comparator_names, read_comparators
from chartfuse.study.fingerprints import fingerprint_validation
from chartfuse.study.results import Results
from chartfuse.study.results_directory import ResultsDirectory
from chartfuse.study.scoring_inputs import (
    DataSource,
    ModelSource,
    ScoringInputs,
    read_scoring_inputs,
)

_FOLD_NAME = "external"


def evaluate(
    model: ModelSource,
    study: DataSource,
    out: str | os.PathLike[str],
    *,
    limit: int | None = None,
    overrides: Overrides | None = None,
    unrelated_ids: bool = False,
    replace: bool = False,
) -> Results:
    """Validate `model`, a saved model's directory or a fitted one, on labelled encounters.

    `study` is a study, a `Cohort`, or a single table as a path or a data frame.

    The report, the metrics and the predictions are written to the directory `out`. `limit` is the
    size of a seeded sample of encounters, and `overrides` sets study keys. Patients that the model
    was trained on are left out and counted. Set `unrelated_ids` if the study numbers its patients
    independently, so that an equal identifier does not mean the same patient. Results of another
    model or study in `out` raise `InputError`, unless `replace` is true, which deletes them.
    """
    path = Path(out)
    inputs = read_scoring_inputs(model, study, overrides, path / "cache").sample(limit)
    with inputs.open_results_directory(path, replace=replace) as directory:
        cohort = infer_patients(inputs.cohort, [label.name for label in inputs.model.labels])
        return run_on_valid_charts(
            cohort, partial(_evaluate_cohort, inputs, directory, unrelated_ids)
        )


def _evaluate_cohort(
    inputs: ScoringInputs, directory: ResultsDirectory, unrelated_ids: bool, cohort: Cohort
) -> Results:
    model, study, task = inputs.model, inputs.study, inputs.task
    for subgroup in study.validation.subgroups:
        assign_groups(cohort, subgroup)  # An invalid subgroup must fail before the slow stages.
    targets = build_targets(task, cohort, model.labels)
    splits = _split_unseen_patients(cohort, targets, model.extras["training"], unrelated_ids)
    cohort = cohort.with_variables(model.variable_kinds) if model.variable_kinds else cohort
    directory.check_study(fingerprint_validation(cohort, targets, splits))
    task = task.model_copy(update={"scores": study.task.scores, "risks": study.task.risks})
    check_comparator_names(task, [model.name])
    read_comparators(task, cohort, targets, splits)
    study = study.model_copy(update={"task": task})
    results = Results(study, cohort, targets, splits, model.run_context, directory.path)
    _adapt_report(results.run, model)
    held_out = _predict_held_out(model, cohort, splits.test_rows)
    results.add_predictions(held_out)
    results.add_comparators()
    directory.start_writing(cohort.faults)
    directory.write_summaries(model.name, cohort, held_out.generations)
    directory.write_record("external", results.make_record(model.name))
    results.write()
    return results


def _split_unseen_patients(
    cohort: Cohort, targets: Targets, training: dict[str, Any], unrelated_ids: bool
) -> Splits:
    rows = RowFilter(targets)
    if not unrelated_ids:
        rows.exclude_rows(
            match_training_patients(cohort, training), "of a patient that the model was trained on"
        )
    rows.exclude_rows(
        match_training_charts(cohort, training),
        "of a patient with a chart that the model was trained on",
    )
    if not rows.is_included.any():
        raise InputError(
            "The model was trained on every labelled patient of this study, so none is left to "
            "evaluate it on. Give it other patients. If these are others, and only their "
            "identifiers coincide, add --unrelated-ids."
        )
    return Splits(
        "external",
        [rows.build_fold(_FOLD_NAME, np.ones(len(targets), dtype=bool))],
        rows.labelled_rows,
        rows.flow,
    )


def _adapt_report(run: ReportInput, model: Model) -> None:
    """Keep only the settings and findings of `run` that apply to the already fitted `model`."""
    run.training = select_modalities(model.extras["training"]["profile"], model.modalities)
    run.findings = [finding for finding in run.findings if finding.kind != "few events"]
    subgroups = {"subgroups": run.settings["validation"]["subgroups"]}
    run.settings = {key: run.settings[key] for key in ("data", "task")}
    run.settings["validation"] = subgroups if subgroups["subgroups"] else {}
    run.settings["agents"] = model.run_context.agents.model_dump(
        include={"max_tokens", "context", "verbatim"}
    )
    if len(run.evaluation.splits.test_rows) < len(run.evaluation.splits.labelled_rows):
        run.cautions.append("Patients that the model was trained on were found, and left out.")
    if reason := describe_unchecked_overlap(run.evaluation.cohort, model.extras["training"]):
        run.cautions.append(
            f"Overlap with the model's training patients could not be checked: {reason}. If this "
            "cohort includes any of them, the figures are too optimistic."
        )


def _predict_held_out(model: Model, cohort: Cohort, rows: np.ndarray) -> HeldOutPredictions:
    with model.run_context.timings.measure_stage(model.name) as stage:
        prediction = model.fitted.predict(cohort.take(rows))
        stage.items = stage.items or len(rows)
    generations = ReindexedGenerations(prediction.generations, rows)
    folds, decisions = [_FOLD_NAME] * len(rows), model.fitted.decide(prediction.values)
    return HeldOutPredictions(
        model.name,
        rows,
        folds,
        prediction.values,
        decisions,
        model.inner_auroc,
        model.describe(),
        generations,
    )
