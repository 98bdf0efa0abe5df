import json

import numpy as np
import pytest

from chartfuse.methods.heads.auto import AutoHead
from chartfuse.methods.heads.base import TrainingSet
from chartfuse.outcomes.survival.encoding import encode_event_times
from tests.outcomes.survival.simulation import DAY, fit_outcome, simulate_targets


@pytest.mark.parametrize("width", [2, 4, 6], ids=["proportional", "trend", "full"])
def test_derivatives_equal_finite_differences(width):
    y = np.r_[simulate_targets(0, 50)[1], encode_event_times(np.zeros(2), np.arange(2))]
    objective = fit_outcome(y).objective
    scores, direction = np.random.default_rng(0).normal(size=(2, len(y), 3, width))
    gradient, multiply_by_hessian = objective.compute_derivatives(scores, y, np.ones(1))
    points = [scores + step * direction for step in (1e-5, -1e-5)]
    losses = [objective.compute_loss(point, y) for point in points]
    gradients = [objective.compute_derivatives(point, y, np.ones(1))[0] for point in points]
    assert np.min(losses) >= 0
    assert (gradient * direction).sum(axis=2) == pytest.approx(
        np.subtract(*losses) / 2e-5, abs=1e-6
    )
    assert multiply_by_hessian(direction) == pytest.approx(np.subtract(*gradients) / 2e-5, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_incidences_rise_with_the_horizon_and_sum_to_at_most_one(seed):
    rng, y = np.random.default_rng(seed), simulate_targets(seed, 10 * 3**seed)[1]
    outcome = fit_outcome(y)
    calibrator = outcome.fit_calibrator(rng.normal(size=(len(y), 6)), y)
    scores = rng.normal(size=(500, 6)) * rng.choice([1, 30, 1e4], (500, 1))
    incidences = calibrator.apply(scores).reshape(-1, 2, 2)
    assert (np.diff(incidences, prepend=0) >= 0).all()
    assert (incidences.sum(axis=1) <= 1).all()
    restored = outcome.load_calibrator(json.loads(json.dumps(calibrator.to_json())))
    assert restored.apply(scores[:1]) == pytest.approx(incidences[:1].reshape(1, 4), abs=1e-15)


def test_calibration_recovers_the_true_incidences_under_dependent_censoring():
    x, y, expected = simulate_targets(0, 8000, censoring_effect=1.0)
    scores = np.repeat(np.outer(x, [1.6, -0.6]) + 1, 3, axis=1)
    calibrator = fit_outcome(y).fit_calibrator(scores, y)
    assert calibrator.slope == pytest.approx(0.5, abs=0.05)
    assert calibrator.apply(scores).mean(axis=0) == pytest.approx(expected.mean(axis=0), abs=0.015)


def test_auto_learns_an_effect_that_fades():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 1)).astype(np.float32)
    early_days = rng.exponential(12 * np.exp(-1.5 * x[:, 0]))
    days = np.where(early_days < 5, early_days, 5 + rng.exponential(12, 500))
    y = encode_event_times(days * DAY, rng.integers(1, 3, 500))
    outcome, head = fit_outcome(y), AutoHead(["structured"], 0)
    fitted, _ = head.fit(TrainingSet([x], y, outcome, np.arange(500) % 3))
    low, high = head.predict(fitted, [np.array([[-1], [1]], np.float32)], outcome)
    assert (high - low)[0] > (high - low)[2] + 1
