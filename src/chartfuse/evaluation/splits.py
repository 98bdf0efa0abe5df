"""The `[validation]` settings, and splits by fold, by date or by a column."""

from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import Literal, NamedTuple, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.flow import FlowStep
from chartfuse.evaluation.groups import Subgroup, assign_groups
from chartfuse.labels.censoring import estimate_weights
from chartfuse.labels.targets import UNKNOWN, Targets
from chartfuse.outcomes.folds import assign_folds
from chartfuse.outcomes.registry import get_outcome
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Settings

DEFAULT_FOLD_COUNT = 5
_MAX_NAMED_FOLDS = 250
"""A column with more values is probably an identifier or a measurement."""
_NO_ROWS = np.empty(0, dtype=np.int64)


class ValidationSettings(Settings):
    """How held-out rows are chosen. Set at most one of the first four keys."""

    folds: int | None = Field(default=None, ge=2)
    """The number of cross-validation folds, which are stratified and grouped by patient. If no kind
    of split is set, 5 folds are used."""
    test_from: date | datetime | None = None
    """Encounters from this day on are the test set, and earlier ones are the training set."""
    split_column: str | None = None
    """The column that assigns each encounter to `train` or `test`."""
    fold_column: str | None = None
    """The column that assigns each encounter to a cross-validation fold, such as its hospital."""
    subgroups: tuple[str | Subgroup, ...] = ()
    """The columns by which performance is compared. For a numeric column,
    `{ column = "age", bands = [18, 65] }` sets the bands."""
    expected_r2: float = Field(default=0.15, gt=0, lt=0.9)
    """The R² that the model is expected to reach, from which `check` computes the sample size. For
    a risk it is Nagelkerke's."""

    @model_validator(mode="after")
    def _check_single_split_kind(self) -> Self:
        split_keys = "folds", "test_from", "split_column", "fold_column"
        if len(keys := [key for key in split_keys if getattr(self, key)]) > 1:
            raise ValueError(f"{' and '.join(keys)} are different ways to split. Keep one.")
        return self


class Fold(NamedTuple):
    """The row indices of one split. Censored rows have no label, and only determine weights."""

    name: str
    train: np.ndarray
    test: np.ndarray
    censored_train: np.ndarray = _NO_ROWS
    censored_test: np.ndarray = _NO_ROWS

    def estimate_training_weights(self, targets: Targets) -> np.ndarray | None:
        """Return the censoring weights of `targets`, estimated from the training side alone."""
        return estimate_weights(targets, np.r_[self.train, self.censored_train])


@dataclass(frozen=True)
class Splits:
    """The folds of a validation design. Every `kind` but "folds" has exactly one."""

    kind: Literal["folds", "temporal", "column", "external"]
    folds: list[Fold]
    labelled_rows: np.ndarray
    """The rows with at least one known label."""
    flow: list[FlowStep]
    """The encounters that are in no fold, by reason."""

    @property
    def refit_rows(self) -> np.ndarray | None:
        """The rows on which the saved model is refitted; None if the tested model is saved."""
        return self.test_rows if self.kind == "folds" else None

    @property
    def test_rows(self) -> np.ndarray:
        """The sorted test rows of all folds."""
        return np.sort(np.concatenate([fold.test for fold in self.folds]))

    def reweight_targets(self, targets: Targets) -> Targets:
        """Return `targets` with the censoring weights for evaluation.

        A single test set has its own censoring distribution, and so do its training rows.
        """
        if self.kind == "folds" or targets.weights is None:
            return targets
        fold, weights = self.folds[0], np.ones(targets.y.shape)
        for rows in (np.r_[fold.train, fold.censored_train], np.r_[fold.test, fold.censored_test]):
            if (estimated := estimate_weights(targets, rows)) is not None:
                weights[rows] = estimated[rows]
        return replace(targets, weights=weights)


class RowFilter:
    """The labelled rows of `targets` that are not excluded, and the exclusions by first reason."""

    def __init__(self, targets: Targets) -> None:
        self.is_included = np.ones(len(targets), dtype=bool)
        self.censored = np.zeros(len(targets), dtype=bool)
        """The rows without a label that still contribute to a censoring distribution."""
        self.flow: list[FlowStep] = []
        self.exclude_rows(~targets.is_known.any(axis=1), "no label is known")
        self.labelled_rows = np.flatnonzero(self.is_included)
        if not len(self.labelled_rows):
            names = ", ".join(label.name for label in targets.labels)
            raise InputError(f"No encounter has a known label ({names}). Check task.labels.")
        if targets.follow_up is not None:
            self.censored = targets.follow_up.censored.any(axis=1) & ~self.is_included

    def exclude_rows(self, rows: np.ndarray, reason: str) -> None:
        """Exclude the mask `rows`, and count under `reason` those that were still included."""
        if count := int((self.is_included & rows).sum()):
            self.flow.append(FlowStep("encounters", reason, count, "left out"))
        self.is_included &= ~rows
        self.censored &= ~rows

    def build_fold(self, name: str, test: np.ndarray) -> Fold:
        """Return the fold `name`: the included and censored rows, split by the mask `test`."""
        sides = [
            rows & side for rows in (self.is_included, self.censored) for side in (~test, test)
        ]
        return Fold(name, *map(np.flatnonzero, sides))


def make_splits(
    cohort: Cohort, targets: Targets, validation: ValidationSettings, seed: int
) -> Splits:
    """Split the rows of `cohort` with known `targets`, as `validation` specifies.

    No patient is on both sides of a fold. `seed` determines the cross-validation folds. Raises
    `InputError` if the split or a subgroup is impossible, before any model is trained.
    """
    for subgroup in validation.subgroups:
        assign_groups(cohort, subgroup)
    rows = RowFilter(targets)
    if validation.test_from:
        folds = [_split_by_time(rows, cohort, targets, validation.test_from)]
        splits = Splits("temporal", folds, rows.labelled_rows, rows.flow)
    elif validation.split_column:
        column = cohort.read_column(validation.split_column, "validation.split_column")
        splits = Splits(
            "column", [_split_by_column(rows, targets, column)], rows.labelled_rows, rows.flow
        )
    elif validation.fold_column:
        column = cohort.read_column(validation.fold_column, "validation.fold_column")
        folds = _split_by_fold_column(rows, targets, column)
        splits = Splits("folds", folds, rows.labelled_rows, rows.flow)
    else:
        folds = _split_into_folds(rows, targets, validation.folds or DEFAULT_FOLD_COUNT, seed)
        splits = Splits("folds", folds, rows.labelled_rows, rows.flow)
    for fold in splits.folds:
        _check_training_strata(targets, fold.train)
    return splits


def _split_into_folds(rows: RowFilter, targets: Targets, fold_count: int, seed: int) -> list[Fold]:
    labelled = targets.take(rows.labelled_rows)
    if (patient_count := len(set(labelled.patients))) < fold_count:
        raise InputError(
            f"validation.folds: {fold_count} folds need as many patients with a label, and there "
            f"are {patient_count}. Use fewer folds or more data."
        )
    patient_ids, patients = np.unique(targets.patients, return_inverse=True)
    patient_folds = np.full(len(patient_ids), -1)
    if rows.censored.any():
        censored = targets.take(rows.censored)
        patient_folds[patients[rows.censored]] = assign_folds(censored, fold_count, seed)
    # A censored row follows its patient, if that patient also has a labelled row.
    patient_folds[patients[rows.labelled_rows]] = assign_folds(labelled, fold_count, seed)
    folds = patient_folds[patients]
    return [rows.build_fold(str(index + 1), folds == index) for index in range(fold_count)]


def _split_by_time(rows: RowFilter, cohort: Cohort, targets: Targets, start: date) -> Fold:
    if cohort.layout.get("format") == "mimic-iv":
        raise InputError(
            "validation.test_from: MIMIC-IV shifts each patient's dates, so they cannot order "
            "patients. Derive a column from anchor_year_group under [data.derive], and name it as "
            "validation.split_column."
        )
    if targets.times is None:
        raise InputError(
            "validation.test_from needs each encounter's prediction time as a date, not an offset. "
            "Name its column as data.time, or split by folds."
        )
    cutoff = pl.Series([start]).cast(pl.Datetime("us")).to_numpy()[0]
    rows.exclude_rows(np.isnat(targets.times), "no prediction time to split by")
    test = targets.times >= cutoff
    if targets.label_known_at is not None:
        overlaps_test = ~test & (targets.label_known_at >= cutoff)
        rows.exclude_rows(
            overlaps_test, "before the test period, with a label horizon that reaches into it"
        )
    training_patients = targets.patients[(rows.is_included | rows.censored) & ~test]
    is_in_training = pl.Series(targets.patients).is_in(training_patients.tolist())
    rows.exclude_rows(
        test & is_in_training.to_numpy(), "in the test period, of a patient seen in training"
    )
    fold = rows.build_fold("test", test)
    if not len(fold.train) or not len(fold.test):
        first, last = (f"{pl.Series(targets.times).quantile(end)}"[:10] for end in (0, 1))
        exclusions = "".join(f" Left out: {step.count}, {step.reason}." for step in rows.flow)
        raise InputError(
            f"validation.test_from = {start} leaves nothing to "
            f"{'test' if len(fold.train) else 'train'} on. The encounters run from "
            f"{first} to {last}.{exclusions} Choose another day, or split by folds."
        )
    return fold


def _split_by_column(rows: RowFilter, targets: Targets, column: pl.Series) -> Fold:
    context = f"validation.split_column: the column {column.name!r}"
    side = column.str.strip_chars().str.to_lowercase().fill_null("").to_numpy()
    if invalid := sorted(set(side) - {"train", "test", ""}):
        raise InputError(
            f"{context} holds {invalid[0]!r}. Each cell must be train, test or blank. "
            "Chartfuse takes its own validation rows from train."
        )
    if shared := set(targets.patients[side == "train"]) & set(targets.patients[side == "test"]):
        raise InputError(
            f"{context} puts {len(shared)} patient(s) in both train and test, which would bias "
            "the results. Keep all of a patient's encounters on one side."
        )
    rows.exclude_rows(side == "", "neither train nor test in the split column")
    fold = rows.build_fold("test", side == "test")
    if not len(fold.train) or not len(fold.test):
        missing = "test" if len(fold.train) else "train"
        raise InputError(f"{context} says {missing} for no labelled encounter. Both are needed.")
    return fold


def _split_by_fold_column(rows: RowFilter, targets: Targets, column: pl.Series) -> list[Fold]:
    context = f"validation.fold_column: the column {column.name!r}"
    names = column.str.replace(r"^(\d+)\.0$", "${1}").fill_null("").to_numpy()
    rows.exclude_rows(names == "", "in no fold of the fold column")
    pairs = pl.DataFrame({"patient": targets.patients, "fold": names.astype(str)})
    patients = pairs.filter(rows.is_included | rows.censored).unique()["patient"]
    if shared_count := patients.filter(patients.is_duplicated()).n_unique():
        raise InputError(
            f"{context} puts {shared_count} patient(s) in several folds, which would bias the "
            "results. Keep all of a patient's encounters in one fold."
        )
    fold_names = sorted(set(names[rows.is_included]), key=lambda name: (len(name), name))
    if not 2 <= len(fold_names) <= _MAX_NAMED_FOLDS:
        raise InputError(
            f"{context} has {len(fold_names)} distinct value(s) among the labelled encounters, "
            f"and must name from 2 to {_MAX_NAMED_FOLDS} folds."
        )
    return [rows.build_fold(name, names == name) for name in fold_names]


def _check_training_strata(targets: Targets, train: np.ndarray) -> None:
    for label, y in zip(targets.labels, targets.y[train].T, strict=True):
        outcome = get_outcome(label)
        if (y != UNKNOWN).any():  # The strata can depend on the training targets.
            outcome = get_outcome(outcome.fit_label(y))
        if np.count_nonzero(outcome.count_strata(y)) < 2:
            raise InputError(
                f"The label {label.name!r} has fewer than two {outcome.stratum_noun.plural} in the "
                f"{len(train)} training encounters, so no model can be fitted. Use more data or "
                "another split."
            )
