import numpy as np
import pytest

from chartfuse import InputError
from tests.evaluation.test_splits import make_cohort, split_cohort

PATIENTS = np.arange(200) % 150


def test_each_value_is_a_fold_and_a_blank_is_in_no_fit():
    sites = [["10", "2", "north", None][patient % 4] for patient in PATIENTS]
    splits = split_cohort(make_cohort(site=sites), fold_column="site")
    assert [fold.name for fold in splits.folds] == ["2", "10", "north"]
    for name, train, test, *_ in splits.folds:
        assert {sites[row] for row in test} == {name}
        assert {sites[row] for row in train} == {"2", "10", "north"} - {name}
    assert splits.refit_rows.tolist() == [row for row, site in enumerate(sites) if site]
    assert splits.flow[-1].reason == "in no fold of the fold column"


@pytest.mark.parametrize(
    ("sites", "keys", "message"),
    [
        (np.arange(200) % 4, {}, r"puts 49 patient\(s\) in several folds"),
        (np.ones(200), {}, r"has 1 distinct value\(s\)"),
        (PATIENTS % 3, {"folds": 3}, "folds and fold_column are different ways to split"),
    ],
)
def test_an_invalid_fold_column_is_refused(sites, keys, message):
    with pytest.raises(InputError, match=message):
        split_cohort(make_cohort(site=sites), fold_column="site", **keys)
