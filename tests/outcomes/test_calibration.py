import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax
from sklearn.metrics import f1_score

from chartfuse.labels.targets import UNKNOWN, Label
from chartfuse.outcomes.classification.calibration import SoftmaxCalibrator
from chartfuse.outcomes.registry import get_outcome

OUTCOME = get_outcome(Label("y", ("0", "1")))


def to_probabilities(risk):
    return np.c_[1 - risk, risk]


def simulate_scores(row_count, seed=0):
    """Return true risks, targets, and the scores of an overconfident, class-weighted learner."""
    generator = np.random.default_rng(seed)
    risk = expit(generator.normal(-2.8, 1.4, row_count))
    return (
        risk,
        1 * (generator.random(row_count) < risk),
        to_probabilities(expit(2 * logit(risk) + 4)),
    )


def test_overconfident_scores_are_calibrated_to_the_true_risks():
    risk, y, scores = simulate_scores(20_000)
    assert np.abs(SoftmaxCalibrator.fit(scores, y).apply(scores)[:, 1] - risk).mean() < 0.005


def test_several_classes_are_calibrated_to_their_prevalence():
    generator = np.random.default_rng(0)
    logits = generator.normal([2, 0, -1], 1.5, (5000, 3))
    y = (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)
    scores = softmax(3 * (logits - logits.mean(axis=0)), axis=1)
    calibrator = SoftmaxCalibrator.fit(scores, y)
    assert calibrator.apply(scores).mean(axis=0) == pytest.approx(np.bincount(y) / 5000, abs=1e-4)
    assert calibrator.slope == pytest.approx(1 / 3, abs=0.02)
    assert calibrator.threshold is None


def test_only_the_offset_is_fitted_with_few_events():
    _, y, scores = simulate_scores(60)
    calibrator = SoftmaxCalibrator.fit(scores, y)
    assert 0 < y.sum() < 10
    assert calibrator.slope == 1
    assert calibrator.apply(scores)[:, 1].mean() == pytest.approx(y.mean(), rel=0.01)


def test_rows_without_a_score_or_a_label_are_ignored():
    _, y, scores = simulate_scores(900)
    scores[:300], y[300:400] = np.nan, UNKNOWN
    expected = SoftmaxCalibrator.fit(scores, y).to_json()
    scores[300:400] = [0.01, 0.99]
    assert SoftmaxCalibrator.fit(scores, y).to_json() == expected


def test_the_ranking_is_preserved_when_scores_are_anticorrelated():
    _, y, scores = simulate_scores(500)
    risks = SoftmaxCalibrator.fit(scores, 1 - y).apply(scores)[:, 1]
    assert (np.argsort(risks) == np.argsort(scores[:, 1])).all()


def test_a_rare_outcome_gets_a_better_threshold_than_a_half():
    _, y, scores = simulate_scores(3000)
    _, new_y, new_scores = simulate_scores(20_000, seed=1)
    calibrator = SoftmaxCalibrator.fit(scores, y)
    risks = calibrator.apply(new_scores)
    decisions = calibrator.apply_decision_rule(risks)
    assert (decisions == (risks[:, 1] > calibrator.threshold)).all()
    assert f1_score(new_y, decisions) > f1_score(new_y, risks[:, 1] > 0.5) + 0.1


@given(
    st.lists(st.tuples(st.sampled_from([0, 1e-30, 0.5, 1, np.nan]), st.integers(-1, 1)), min_size=1)
)
def test_any_scores_give_finite_risks_and_round_trip_through_json(rows):
    risk, y = map(np.array, zip(*rows, strict=True))
    calibrator = SoftmaxCalibrator.fit(to_probabilities(risk), y)
    restored = OUTCOME.load_calibrator(
        json.loads(json.dumps(calibrator.to_json(), allow_nan=False))
    )
    scores = to_probabilities(np.array([0, 0.3, 1]))
    assert restored.apply(scores).sum(axis=1) == pytest.approx(1)
    assert (restored.apply(scores) == calibrator.apply(scores)).all()
    assert restored.threshold == calibrator.threshold


def test_calibration_and_the_selection_score_treat_a_weight_as_repeated_rows():
    generator = np.random.default_rng(0)
    risks = generator.uniform(0.05, 0.95, 2000).round(2)
    scores, y = to_probabilities(risks), (generator.random(2000) < risks) * 1

    def repeat_rows(counts):
        return np.repeat(scores, counts, axis=0), np.repeat(y, counts)

    counts = 3 - 2 * y
    weighted = SoftmaxCalibrator.fit(scores, y, counts * 1.0)
    expected = SoftmaxCalibrator.fit(*repeat_rows(counts))
    assert weighted.apply(scores) == pytest.approx(expected.apply(scores), abs=2e-3)
    assert weighted.threshold == pytest.approx(expected.threshold, abs=0.01)
    counts = 1 + (risks > 0.5) * y
    assert OUTCOME.compute_selection_score(scores, y, counts * 1.0) == pytest.approx(
        OUTCOME.compute_selection_score(*repeat_rows(counts))
    )
