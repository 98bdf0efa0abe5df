"""Choosing the task, the columns that a model may read, the validation and the methods."""

from collections.abc import Collection

import polars as pl
import tomlkit

from chartfuse.cohort import Cohort
from chartfuse.cohort.column_names import find_column
from chartfuse.cohort.variables import SECOND_NUMBER
from chartfuse.diagnostics.checks import explain_future_variables, find_label_leaks
from chartfuse.diagnostics.column_names import is_diagnosis_name
from chartfuse.diagnostics.future import explain_future_name
from chartfuse.diagnostics.label_words import find_label_words_in_notes
from chartfuse.diagnostics.leaks import score_variable
from chartfuse.diagnostics.signals import build_contrasts
from chartfuse.engines.settings import detect_default_preset
from chartfuse.labels.task import Task
from chartfuse.outcomes.classification.target import suggest_positive_class
from chartfuse.study.commands.init.columns import SourceColumn
from chartfuse.study.commands.init.draft import StudyDraft

_MIN_STRONG_AUROC = 0.75
_MAX_NUMERIC_CLASSES = 10
_SUBGROUP_NAME = r"sex|sexe|gender|race|ethnicity"


def draft_task(draft: StudyDraft, labels: list[str], cohort: Cohort) -> None:
    """Set the `labels` and the question of `draft`. `cohort` holds the labels' columns."""
    for name in labels:
        if name in draft.inferred.get("task", {}).get("label", {}):
            continue
        column = SourceColumn(cohort.raw_encounters.get_cells(name, "--label"))
        if column.is_numeric and column.numbers.drop_nulls().n_unique() > _MAX_NUMERIC_CLASSES:
            reason = f"{name!r} has many distinct numbers, so it gets an estimate with an interval."
            draft.set_label(name, {"kind": "number"}, reason)
        elif rarer_class := suggest_positive_class(cohort, name):
            reason = "The rarer class is taken as the one to predict."
            draft.set_label(name, {"positive": rarer_class}, reason)
    settings = draft.inferred.get("task", {}).get("label", {})
    draft.set_key("task", "labels", labels)
    label_names = ", ".join(name.replace("_", " ") for name in labels)
    question = f"What will be recorded for this patient as: {label_names}?"
    if len(labels) == 1 and (event := settings.get(labels[0], {}).get("event")):
        horizon = settings[labels[0]]["horizon"]
        period = "in hospital" if horizon == "end" else f"within {horizon.removesuffix('d')} days"
        question = f"Will this patient {'die' if event == 'death' else 'be readmitted'} {period}?"
    if len(labels) == 1 and (status := settings.get(labels[0], {}).get("status")):
        question = f"When will this patient have the event that is recorded as: {status}?"
    draft.set_key(
        "task", "question", question, "What the agents are asked. Put it in your own words."
    )


def draft_inputs(
    draft: StudyDraft, candidates: list[SourceColumn], patient_columns: Collection[str] = ()
) -> None:
    """Set the features, text and images, and list each column that is left out with the reason.

    Args:
        draft: The study, whose key columns and task are already set.
        candidates: The columns that a model could read.
        patient_columns: The names of the columns that identify patients.
    """
    encounters = draft.read_cohort(features=[], categories=[])
    reasons = {
        column.name: reason
        for column in candidates
        if (reason := _explain_exclusion(column, encounters, patient_columns))
    }
    for label, settings in Task.parse(draft.get_table("task"), "the study").label.items():
        for column in candidates:
            if find_column(column.name, {*settings.source_columns}):
                reasons[column.name] = f"it gives the label {label!r}"
    usable = [column for column in candidates if column.name not in reasons]
    text = [column.name for column in usable if column.is_text]
    image = [column.name for column in usable if column.is_image]
    features = [column.name for column in usable if column.name not in text + image]
    cohort, targets = draft.read_labelled_cohort(features=features, text=text, categories=[])
    for name, reason in explain_future_variables(cohort, targets).items():
        reasons.setdefault(name.removesuffix(SECOND_NUMBER), reason)
    for finding in find_label_leaks(cohort, targets):
        name = finding.subject.removesuffix(SECOND_NUMBER)
        if finding.kind == "leak" and name in text + features:
            reasons.setdefault(name, f"a likely leak. {finding.evidence}")
    draft.set_key(
        "data",
        "text",
        [name for name in text if name not in reasons],
        "Free text. Keep only what is written by the prediction time.",
    )
    draft.set_key("data", "image", image, "Paths of images.")
    draft.set_key(
        "data",
        "features",
        [name for name in features if name not in reasons],
        "Keep only what is known at the prediction time: no check can see every leak.",
    )
    draft.add_comments(
        "data", *(f"Left out {name!r}: {reason}." for name, reason in reasons.items())
    )
    for finding in find_label_words_in_notes(cohort, targets):
        if finding.subject not in reasons:
            draft.add_comments(
                "data", f"Kept {finding.subject!r}, but see `chartfuse check`. {finding.message}"
            )
    kept_variables = [
        column
        for column in cohort.variables
        if column.name in features and column.name not in reasons
    ]
    if code_names := [cells.name for cells in kept_variables if _may_be_codes(cells)]:
        setting = f"categories = {tomlkit.item(code_names).as_string()}"
        draft.add_comments("data", f"Read as amounts. Add those that are codes: {setting}")
    label_contrasts = list(build_contrasts(targets, targets))
    for cells in kept_variables:
        if any(score_variable(cells, contrast, _MIN_STRONG_AUROC) for contrast in label_contrasts):
            draft.add_comments(
                "data", f"Kept {cells.name!r}, but it is strong alone. When is it known?"
            )


def draft_validation_and_methods(draft: StudyDraft, columns: list[SourceColumn]) -> None:
    """Set the validation, preset and methods of `draft` for encounters with these `columns`."""
    cohort = draft.read_cohort(with_events=True, features=[], categories=[])
    split = next(filter(_is_split_column, columns), None)
    if split and _separates_patients(split, cohort) and "validation" not in draft.overrides:
        draft.set_key("validation", "split_column", split.name, "It says train or test.")
    elif "validation" not in draft.overrides:
        draft.set_key(
            "validation", "folds", 5, "Or test on later encounters: test_from = 2024-01-01"
        )
    draft.set_key(
        "validation",
        "subgroups",
        [column.name for column in columns if column.matches_name(_SUBGROUP_NAME)],
    )
    reason = 'The default on this machine: "small" on a CPU, "standard" with a CUDA GPU.'
    draft.set_key("models", "preset", detect_default_preset(), reason)
    modalities = set(cohort.modalities)
    features = draft.get_table("data").get("features")
    methods = ["structured"] if features or modalities & {"measurements", "codes"} else []
    methods += ["text-ngrams"] if "notes" in modalities else []
    if len(methods) == 2 and "images" not in modalities:
        methods.append("auto-quick")
        reason = "Reads the variables and the notes together, without a pretrained model."
        draft.set_key("methods", "auto-quick", {"method": "auto", "effort": "low"}, reason)
    draft.set_key(
        "run", "methods", methods, 'Quick, with nothing to download. Then add "auto" and "moma".'
    )


def _may_be_codes(values: pl.Series) -> bool:
    """Whether `values` are a few distinct integers. With only two, the kind does not matter."""
    distinct = values.drop_nulls().unique()
    return values.dtype.is_numeric() and 2 < len(distinct) <= 9 and (distinct % 1 == 0).all()


def _is_split_column(column: SourceColumn) -> bool:
    return set(column.values.str.to_lowercase()) == {"train", "test"}


def _separates_patients(split: SourceColumn, cohort: Cohort) -> bool:
    sides = cohort.encounters.with_columns(side=cohort.read_column(split.name, "validation"))
    return bool(sides.select((pl.col("side").n_unique().over("patient") == 1).all()).item())


def _explain_exclusion(
    column: SourceColumn, cohort: Cohort, patient_columns: Collection[str]
) -> str | None:
    """Return why `column` is not an input, or None if it may be one."""
    if column.values.is_empty() or column.cells.n_unique() == 1:
        return "it is empty, or the same in every row"
    if _is_split_column(column):
        return "it says train or test"
    if column.is_path and not column.is_image:
        return "paths, but no images were found at them"
    if column.is_identifier or column.name in patient_columns:
        return "an identifier"
    if reason := explain_future_name(column.name, cohort):
        return reason
    if column.is_time:
        return "a date"
    if column.is_clock:
        return "a time of day"
    if is_diagnosis_name(column.name):
        return "a diagnosis, which is often made later. Add it if it was known in time"
    return None
