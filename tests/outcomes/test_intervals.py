from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from statsmodels.stats.proportion import proportion_confint

from benchmarks import evaluation_coverage as coverage
from benchmarks.evaluation_data import censor_models, simulate_models
from chartfuse.evaluation.assessment import HeldOutPredictions, assess_predictions
from chartfuse.labels.targets import Label, Targets
from chartfuse.outcomes.classification.curves import compute_calibration_curve, compute_net_benefit
from chartfuse.outcomes.classification.metrics import compute_metrics
from chartfuse.outcomes.estimates import compute_heterogeneity_p
from chartfuse.outcomes.metrics import LabelPredictions, MetricKey


def get_limits(estimate):
    return estimate.low, estimate.high


def estimate_recall(hit_count, case_count, visits=1):
    truth = np.repeat([1, 0], [case_count, 60]).repeat(visits)
    predicted = (np.arange(case_count + 60) < hit_count).astype(int).repeat(visits)
    patient = np.arange(case_count + 60).repeat(visits)
    risks = np.eye(2)[predicted] * 0.6 + 0.2
    predictions = LabelPredictions(("no", "yes"), truth, risks, predicted, patient, case_count + 60)
    return coverage.score_models([predictions], 0, include_slow=False)[0]


def test_a_rate_of_100_percent_has_the_exact_interval():
    metrics = estimate_recall(15, 15)
    assert get_limits(metrics["recall"]) == pytest.approx(proportion_confint(15, 15, method="beta"))
    assert metrics["recall"].low == pytest.approx(0.78, abs=0.005)
    assert all(metrics[name].low < 0.99 for name in ("auroc", "auprc", "f1", "macro_f1"))
    assert get_limits(estimate_recall(0, 8)["recall"]) == pytest.approx((0, 0.3694), abs=1e-4)


def test_other_rates_have_wilsons_interval():
    expected = proportion_confint(21, 25, method="wilson")
    assert get_limits(estimate_recall(21, 25)["recall"]) == pytest.approx(expected, abs=0.02)


def test_repeated_visits_of_the_same_patients_do_not_narrow_an_interval():
    single, repeated = estimate_recall(2, 3), estimate_recall(2, 3, visits=12)
    for name, estimate in single.items():
        assert get_limits(repeated[name]) == pytest.approx(get_limits(estimate)), name


@pytest.mark.parametrize(
    ("groups", "is_different"),
    [
        ([(15, 15), (21, 25)], False),
        ([(0, 6), (4, 20)], False),
        ([(12, 12), (30, 30)], False),
        ([(15, 15), (10, 25)], True),
        ([(0, 12), (30, 30), (10, 20)], True),
    ],
)
def test_a_group_at_0_or_100_percent_still_has_variance(groups, is_different):
    p = compute_heterogeneity_p([estimate_recall(*group)["recall"] for group in groups])
    assert p < 0.001 if is_different else p > 0.09


@pytest.mark.parametrize(
    ("run_study", "design", "cases"),
    [
        (coverage.run_noise_test_set, "two classes", 4),
        (coverage.run_cross_validation, "noise", 30),
    ],
)
def test_the_interval_of_pure_noise_covers_one_half(run_study, design, cases):
    covered = [dict(run_study(seed, design, cases))["`auroc`"] for seed in range(250)]
    assert 0.92 <= np.mean(covered) <= 0.985


def assess_folds(truth, risks, folds, patients=None):
    rows = np.arange(len(truth))
    label = Label("y", tuple("abcdef"[: risks.shape[1]]))
    targets = Targets((label,), truth[:, None], rows if patients is None else patients)
    held_out = HeldOutPredictions("method", rows, folds, [risks], risks.argmax(axis=1)[:, None])
    metrics = assess_predictions(held_out, targets, 0, resample_count=100).labels["y"].metrics
    return {str(key): estimate for key, estimate in metrics.items()}


def test_a_model_that_predicts_its_training_prevalence_scores_one_half():
    truth = np.repeat(np.arange(6), [40, 1, 2, 3, 4, 5])
    folds = np.arange(len(truth)) % 5
    risks = np.array([np.bincount(truth[folds != fold], minlength=6) / 44 for fold in folds])
    assert roc_auc_score(truth, risks, multi_class="ovr") < 0.35
    metrics = assess_folds(truth, risks, folds)
    assert metrics["auroc"].value == pytest.approx(0.5)
    assert metrics["auroc"].low < 0.5 < metrics["auroc"].high


def test_offsets_between_unequal_folds_change_neither_auroc_nor_slope():
    rng = np.random.default_rng(0)
    folds = np.arange(500) % 5
    truth = ((np.arange(500) < 60) & (folds < 3)).astype(int)
    log_odds = rng.normal(size=500) + 1.5 * truth - 3
    plain, shifted = (
        assess_folds(truth, np.c_[1 - risk, risk], folds)
        for risk in (expit(log_odds), expit(log_odds + (folds >= 3)))
    )
    by_fold = [roc_auc_score(truth[folds == fold], log_odds[folds == fold]) for fold in range(3)]
    assert shifted["auroc"].value == pytest.approx(np.mean(by_fold), abs=0.005)
    for name in ("auroc", "auprc", "calibration_slope"):
        assert shifted[name].value == pytest.approx(plain[name].value)


def test_a_weight_counts_as_that_many_copies_in_every_metric_and_curve():
    predictions, _, _ = simulate_models(150, np.random.default_rng(0))
    weights = np.random.default_rng(1).integers(1, 4, len(predictions.y))
    copied = predictions.take(np.repeat(np.arange(len(weights)), weights))
    assert compute_metrics(replace(predictions, weights=weights / 7)) == pytest.approx(
        compute_metrics(copied)
    )
    thresholds = np.array([0.1, 0.3, 0.6])
    event, risk = predictions.y == 1, predictions.outputs[:, 1]
    expected = compute_net_benefit(copied.y == 1, copied.outputs[:, 1], thresholds, copied.weights)
    assert compute_net_benefit(event, risk, thresholds, weights) == pytest.approx(expected)
    curve = compute_calibration_curve(event, np.full(len(risk), 0.2), weights, predictions.patients)
    assert curve.observed == pytest.approx([copied.y.mean()])


def test_censoring_weights_restore_the_metrics_of_the_whole_cohort():
    rng = np.random.default_rng(0)
    predictions, _, _ = simulate_models(20_000, rng, visits=1, prevalence=0.3)
    (observed,), _ = censor_models([predictions], rng)
    expected, weighted = compute_metrics(predictions), compute_metrics(observed)
    assert weighted == pytest.approx(expected, abs=0.04)
    ratio = MetricKey("observed_expected")
    unweighted = compute_metrics(replace(observed, weights=np.ones(len(observed.y))))
    assert unweighted[ratio] > expected[ratio] + 0.1
