import numpy as np
import pytest

from chartfuse import InputError, Task
from chartfuse.labels.settings import ThresholdRule
from chartfuse.labels.targets import Label, Targets
from chartfuse.outcomes.thresholds import fit_operating_points, flag_risks


def choose_threshold(name, target, risks, y, **fields):
    risks = np.array(risks, float)
    targets = Targets((Label("y", ("0", "1")),), np.c_[y], np.arange(len(y)).astype(str), **fields)
    points = fit_operating_points(
        targets, ThresholdRule(name, target), np.c_[1 - risks, risks], 0.5
    )
    [chosen] = [point for point in points if point.is_chosen]
    return chosen.threshold


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        ("flag_share", 0.4, 0.6),
        ("sensitivity", 0.6, 0.4),
        ("sensitivity", 1.0, 0.2),
        ("threshold", 0.33, 0.33),
    ],
)
def test_a_rule_puts_the_threshold_between_two_risks(name, target, expected):
    threshold = choose_threshold(name, target, [0.1, 0.3, 0.5, 0.7, 0.9], [0, 1, 1, 0, 1])
    assert threshold == pytest.approx(expected)


def test_tied_risks_give_the_nearest_share():
    risks, y = [0.2] * 6 + [0.4] * 3 + [0.8], [0] * 9 + [1]
    assert choose_threshold("flag_share", 0.2, risks, y) == pytest.approx(0.6)
    assert choose_threshold("flag_share", 0.3, risks, y) == pytest.approx(0.3)


def test_rows_count_by_their_weights_and_unknown_rows_not_at_all():
    risks, y = [0.1, 0.3, 0.5, 0.7, 0.9, np.nan], [0, 0, 1, 1, -1, 1]
    weights = np.c_[[5.0, 3, 1, 1, 1, 1]]
    assert choose_threshold("flag_share", 0.2, risks, y, weights=weights) == pytest.approx(0.4)


def test_a_share_is_counted_on_the_latest_rows_when_the_case_mix_drifts():
    risks = np.tile(np.linspace(0, 0.5, 2000), 3) + np.repeat([0, 0, 0.3], 2000)
    times = np.repeat(np.array(["2019", "2020", "2021"], "datetime64[us]"), 2000)
    threshold = choose_threshold("flag_share", 0.1, risks, np.arange(6000) % 2, times=times)
    assert (risks[4000:] >= threshold).mean() == pytest.approx(0.1)


def test_a_risk_at_the_threshold_is_flagged():
    targets = Targets((Label("y", ("0", "1")),), np.c_[[0, 1]], np.array(["a", "b"]))
    risks = np.array([[0.8, 0.2], [0.9, 0.1], [np.nan, np.nan]])
    points = fit_operating_points(targets, ThresholdRule("threshold", 0.2), risks[:2], 0.5)
    np.testing.assert_equal(flag_risks(points, risks), np.c_[[np.nan] * 3, [1, 0, np.nan]])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"flag_share": 0.1, "threshold": 0.2}, "flag_share cannot be combined with threshold"),
        ({"flag_share": 10}, "flag_share: Input should be less than 1"),
        ({"sensitivity": 0}, "sensitivity: Input should be greater than 0"),
    ],
)
def test_an_invalid_rule_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        Task.parse({"labels": ["y"], "label": {"y": keys}}, "task")
