from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from chartfuse import Cohort, InputError, Task
from chartfuse.evaluation.groups import Subgroup, assign_groups
from chartfuse.evaluation.splits import ValidationSettings, make_splits
from chartfuse.outcomes.targets import build_targets

DIED = Task(labels=["died"])


def make_cohort(row_count=200, **columns):
    """Return a visit every third day from 2020 on. Patients 0 to 49 return 150 visits later."""
    indices = np.arange(row_count)
    frame = pl.DataFrame({
        "patient": indices % 150,
        "day": [date(2020, 1, 1) + timedelta(days=3 * index) for index in range(row_count)],
        "age": indices % 90,
        "died": pl.Series(1 * (indices % 5 == 0)).scatter(7, None),
        **columns,
    })  # fmt: skip
    return Cohort(encounters=frame, patient="patient", time="day", features=["age"])


def split_cohort(cohort, task=DIED, **validation):
    settings = ValidationSettings.parse(validation, "validation")
    return make_splits(cohort, build_targets(task, cohort), settings, seed=0)


def test_folds_hold_out_each_labelled_row_once_with_its_patient_and_share_of_cases():
    splits = split_cohort(make_cohort())
    assert splits.test_rows.tolist() == splits.refit_rows.tolist() == [*range(7), *range(8, 200)]
    for _, train, test, *_ in splits.folds:
        assert not set(train % 150) & set(test % 150)
        assert (test % 5 == 0).sum() == 8
    assert [(step.reason, step.count) for step in splits.flow] == [("no label is known", 1)]


def test_a_temporal_split_leaves_out_and_counts_patients_seen_in_training():
    splits = split_cohort(make_cohort(), test_from=date(2020, 1, 1) + timedelta(days=300))
    ((_, train, test, *_),) = splits.folds
    # The first visit of patient 7 has no label, so no model saw that patient.
    assert test.tolist() == [*range(100, 150), 157]
    assert train.max() == 99
    assert splits.flow[-1].count == 49
    assert splits.refit_rows is None


def test_a_training_row_whose_horizon_reaches_the_test_period_is_left_out():
    deaths = [
        date(2020, 1, 9) + timedelta(days=3 * index) if index % 4 == 0 else None
        for index in range(150)
    ]
    label = {"event": "death", "horizon": "30d", "follow_up_until": date(2030, 1, 1)}
    task = Task(labels=["soon"], label={"soon": label})
    splits = split_cohort(
        make_cohort(150, death=deaths), task, test_from=date(2020, 1, 1) + timedelta(days=300)
    )
    assert splits.folds[0].train.max() == 89
    assert [(step.count, "horizon" in step.reason) for step in splits.flow] == [(10, True)]


def test_a_split_column_is_read_in_any_case_and_blanks_are_counted():
    sides = ["Train"] * 100 + [" TEST"] * 40 + [None] * 10
    splits = split_cohort(make_cohort(150, side=sides), split_column="side")
    assert (len(splits.folds[0].train), len(splits.test_rows), splits.flow[-1].count) == (
        99,
        40,
        10,
    )


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        ({"split_column": "late"}, "50 patient.* both train and test"),
        ({"split_column": "age"}, "must be train, test or blank"),
        ({"split_column": "same"}, "says test for no labelled encounter"),
        ({"split_column": "lat"}, "Did you mean 'late'"),
        ({"test_from": "2031-01-01"}, "nothing to test on.*2020-01-01 to 2021-08-20"),
        ({"test_from": "2019-01-01"}, "nothing to train on"),
        ({"test_from": "2020-01-03"}, "fewer than two classes"),
        ({"folds": 151}, "need as many patients"),
        ({"folds": 3, "test_from": "2021-01-01"}, "different ways to split"),
        ({"subgroups": ["agee"]}, "Did you mean 'age'"),
        ({"subgroups": [{"column": "late", "bands": [1]}]}, "holds text"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused_with_its_cause(validation, message):
    cohort = make_cohort(late=["train"] * 150 + ["test"] * 50, same=["train"] * 200)
    with pytest.raises(InputError, match=message):
        split_cohort(cohort, **validation)


def test_ages_fall_into_bands_and_values_of_few_patients_are_not_named():
    cohort = make_cohort(ward=["north"] * 180 + ["Dr Rare"] * 10 + [None] * 10)
    assert assign_groups(cohort, "age").membership[[17, 18, 80]].tolist() == [
        "under 18",
        "18 to under 45",
        "80 or more",
    ]
    assert assign_groups(cohort, Subgroup(column="age", bands=[65])).names == [
        "under 65",
        "65 or more",
    ]
    assert assign_groups(cohort, "ward").names == ["north", "(other values)", "(missing)"]
