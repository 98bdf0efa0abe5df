from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.calibration import calibration_curve as sklearn_curve
from statsmodels.stats.proportion import proportion_confint

from chartfuse.evaluation.bootstrap import Bootstrap
from chartfuse.outcomes.classification import intervals, metrics
from chartfuse.outcomes.classification.curves import compute_calibration_curve, compute_net_benefit
from chartfuse.outcomes.classification.metrics import ClassificationScorer, compute_metrics
from chartfuse.outcomes.metrics import LabelPredictions, MetricKey
from tests.outcomes.reference_metrics import compute_reference_metrics


def draw_predictions(seed, class_count=2, has_ties=False, row_count=400):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(row_count, class_count))
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    risks = softmax(logits.round() if has_ties else 1.5 * logits, axis=1)
    names = tuple("abcd"[:class_count])
    return LabelPredictions(
        names, truth, risks, risks.argmax(axis=1), rng.integers(150, size=row_count), 150
    )


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(2, 4), st.booleans())
def test_metrics_agree_with_scikit_learn_and_statsmodels(seed, class_count, has_ties):
    predictions = draw_predictions(seed, class_count, has_ties)
    expected, actual = compute_reference_metrics(predictions), compute_metrics(predictions)
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("class_count", "has_ties"), [(2, False), (2, True), (3, False)])
def test_a_resample_is_scored_as_if_its_patients_were_copied(class_count, has_ties):
    predictions = draw_predictions(1, class_count, has_ties)
    weights = next(Bootstrap(150, seed=0).draw_weights())[:, :3]
    actual = ClassificationScorer(predictions)(weights)
    for index, counts in enumerate(weights.T.astype(int)):
        copied = predictions.take(np.repeat(np.arange(400), counts[predictions.patients]))
        for key, expected in compute_reference_metrics(copied).items():
            tolerance = 2e-3 if key.name.startswith("calibration") else 1e-9
            assert actual[key][index] == pytest.approx(expected, abs=tolerance), key


def test_an_undefined_metric_is_nan_and_not_zero():
    predictions = draw_predictions(0)
    no_events = compute_metrics(predictions.take(predictions.y == 0))
    assert np.isnan(
        [no_events[MetricKey(name)] for name in ("auroc", "recall", "calibration_slope")]
    ).all()
    assert np.isnan(list(compute_metrics(predictions.take(predictions.y == 9)).values())).all()
    constant = compute_metrics(replace(predictions, outputs=np.full((400, 2), 0.5)))
    assert constant[MetricKey("auroc")] == 0.5
    assert np.isnan(constant[MetricKey("calibration_slope")])
    certain = compute_metrics(replace(predictions, outputs=np.eye(2)[predictions.y] * 0.8 + 0.1))
    assert certain[MetricKey("auroc")] == 1
    assert np.isnan(certain[MetricKey("calibration_slope")])


def test_a_class_that_never_occurs_is_left_out_of_the_macro_auroc():
    predictions = draw_predictions(0, class_count=3)
    actual = compute_metrics(predictions.take(predictions.y != 2))
    assert actual[MetricKey("auroc")] == pytest.approx(
        np.mean([actual[MetricKey("auroc", name)] for name in "ab"])
    )


def test_net_benefit_counts_a_risk_at_the_threshold_as_positive():
    event, risk = np.array([1, 1, 0, 0, 0], bool), np.array([0.9, 0.2, 0.2, 0.6, 0.1])
    expected = [(2 - 2 * 0.25) / 5, (1 - 1) / 5, 0]
    benefit = compute_net_benefit(event, risk, np.array([0.2, 0.5, 0.95]), np.ones(len(risk)))
    assert benefit == pytest.approx(expected)


def test_the_calibration_curve_agrees_with_scikit_learn_and_statsmodels():
    predictions = draw_predictions(0)
    event, risk = predictions.y == 1, predictions.outputs[:, 1]
    curve = compute_calibration_curve(event, risk, np.ones(len(risk)), np.arange(len(risk)))
    observed, predicted = sklearn_curve(event, risk, n_bins=10, strategy="quantile")
    low, high = proportion_confint(observed * 40, 40, method="wilson")
    assert np.array(curve) == pytest.approx(np.array([predicted, observed, low, high]), abs=1e-6)


@pytest.mark.parametrize("class_count", [2, 3])
def test_a_registered_metric_gets_a_value_and_a_bootstrap_interval(monkeypatch, class_count):
    def compute_mean_risk(sample):
        row_count, _, summed_risk, _ = sample.error_sums
        return summed_risk / row_count

    metric = metrics.ClassificationMetric(
        "risk", "Mean risk", compute_mean_risk, aggregation="mean"
    )
    registry = (*metrics.METRICS, metric)
    for module in (metrics, intervals):
        monkeypatch.setattr(module, "METRICS", registry)
    predictions = draw_predictions(0, class_count)
    (replicates,) = Bootstrap(150, 0, 200).compute_replicates([ClassificationScorer(predictions)])
    key = MetricKey("risk", "b" if class_count > 2 else None)
    estimate = intervals.estimate_metrics(predictions, replicates)[key]
    assert estimate.value == pytest.approx(predictions.outputs[:, 1].mean())
    assert estimate.high - estimate.value == pytest.approx(1.96 * replicates[key].std(), rel=0.2)


def test_a_metric_key_is_spelled_with_its_class():
    assert [str(MetricKey("auroc", name)) for name in (None, "a:b")] == ["auroc", "auroc:a:b"]
