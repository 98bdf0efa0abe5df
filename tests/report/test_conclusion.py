from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from chartfuse.diagnostics.finding import Finding
from chartfuse.outcomes.metrics import MetricKey
from chartfuse.report.content import ReportContent
from chartfuse.report.sections import conclusion
from tests.report.runs import add_method, build_run, render_text


def list_cautions(run):
    return list(conclusion.list_cautions(ReportContent(run)))


def draw_risks(y, skill, seed=0):
    return expit(skill * (y - 0.5) + np.random.default_rng(seed).normal(size=len(y)) - 1)


def test_the_caution_counts_the_held_out_cases():
    y = (np.arange(416) % 4 == 0).astype(int)
    run = build_run({"y": y}, train_count=312)
    run.findings = [Finding("few events", "y", "The class is rare.", 104)]
    add_method(run, draw_risks(y, 2))
    text = " ".join(list_cautions(run))
    assert "rest on 26 held-out patients in the class '1'" in text
    assert "104" not in text


def test_cases_are_counted_by_patient_and_three_patients_give_no_recommendation():
    person = np.r_[np.arange(3).repeat(12), np.arange(3, 203)]
    y = (person < 3).astype(int)
    run = build_run({"y": y, "person": person})
    add_method(run, np.r_[np.repeat([0.45, 0.7, 0.85], 12), np.linspace(0.01, 0.99, 200)])
    assert "<11 held-out patients (36 encounters)" in " ".join(list_cautions(run))
    assert run.evaluation.recommended is None


@pytest.mark.parametrize(("skill", "expected"), [(-1, None), (0, None), (2, "structured")])
def test_only_a_model_that_beats_chance_is_recommended(skill, expected):
    y = (np.arange(300) % 3 == 0).astype(int)
    run = build_run({"y": y}, fold_count=2)
    add_method(run, draw_risks(y, skill), inner_auroc=0.7)
    add_method(run, draw_risks(y, 0, seed=1), "text-ngrams", inner_auroc=0.6)
    text = render_text(run)
    assert (run.evaluation.selected, run.evaluation.recommended) == ("structured", expected)
    assert ("No model is recommended" in text) == (expected is None)
    assert ("Recommended model" in text) == (expected is not None)


def test_classes_too_small_to_judge_are_named():
    y = np.repeat(list("abcd"), [60, 40, 5, 1])
    run = build_run({"y": y}, fold_count=2)
    add_method(run, np.random.default_rng(0).dirichlet(np.ones(4), len(y)))
    assert "fewer than 11 held-out patients each: 'c', 'd'." in " ".join(list_cautions(run))


@pytest.mark.parametrize(
    ("factor", "slope", "expected"),
    [(1 / 1.59, 1, "too low"), (1.6, 1, "too high"), (1, -1, "reversed"), (1, 3, "too extreme")],
)
def test_miscalibration_is_the_first_caution(factor, slope, expected):
    rng = np.random.default_rng(0)
    score = rng.normal(0, 0.6, 1500)
    y = (rng.random(1500) < expit(score - 1.5)).astype(int)
    risk = expit(slope * score - 1.5)
    run = build_run({"y": y})
    run.cautions.append("Another caution.")
    add_method(run, (factor * risk * y.mean() / risk.mean()).clip(0, 0.99))
    assert f"The risks of y are {expected}" in list_cautions(run)[0]
    assert ("risks are too extreme (" in render_text(run)) == (expected == "too extreme")


def test_a_calibrated_model_gets_no_caution():
    rng = np.random.default_rng(0)
    risk = expit(rng.normal(-1, 1, 1500))
    run = build_run({"y": (rng.random(1500) < risk).astype(int)})
    add_method(run, risk)
    assert list_cautions(run) == []


def test_under_cross_validation_each_fold_is_scored_by_its_own_choice_of_method():
    rows = np.arange(400)
    y, fold = (rows // 2 % 2), rows % 2
    # Each method is good on one fold alone, so the other fold's inner validation prefers it.
    first, second = draw_risks(y, 3 * (fold == 0)), draw_risks(y, 2 * (fold == 1), seed=1)
    run = build_run({"y": y}, fold_count=2)
    add_method(run, first, "first", inner_auroc=0.75, inner_auroc_by_fold={"0": 0.5, "1": 1.0})
    add_method(run, second, "second", inner_auroc=0.7, inner_auroc_by_fold={"0": 0.9, "1": 0.5})
    expected = roc_auc_score(y, np.where(fold == 0, second, first))
    metrics = run.evaluation.tabulate_metrics().filter(method="first")
    assert metrics.filter(metric="auroc")["value"].item() > 0.7
    assert metrics.filter(metric="auroc_nested")["value"].item() == pytest.approx(expected)
    assert f"AUROC {expected:.3f} 95% CI" in render_text(run)
    assert run.evaluation.recommended is None


def test_15_of_15_against_21_of_25_is_no_difference():
    site = np.repeat(["a", "b", "a", "b"], [15, 25, 100, 100])
    y = (np.arange(240) < 40).astype(int)
    is_flagged = (np.arange(240) < 36) | ((y == 0) & (np.arange(240) % 5 == 0))
    run = build_run({"y": y, "site": site}, subgroups=("site",))
    add_method(run, np.where(is_flagged, 0.6, 0.05))
    assert "by site" not in " ".join(list_cautions(run))
    assert "1.00 (0.78 to 1.00)" in render_text(run)


def test_the_prevalence_and_the_subgroups_are_weighted_for_censoring():
    y = (np.arange(200) % 5 < 2).astype(int)
    run = build_run({"y": y, "site": np.arange(200) % 2}, subgroups=("site",))
    weights = np.where(y == 1, 1.0, 14 / 9)[:, None]
    run.evaluation.targets = replace(run.evaluation.targets, weights=weights)
    add_method(run, np.full(200, 0.3))
    (breakdown,) = run.evaluation.compute_breakdowns("structured", "y")
    ratios = [group.metrics[MetricKey("observed_expected")].value for group in breakdown.groups]
    assert ratios == pytest.approx([1, 1])
    assert "1, weighted for censoring 30.0%" in render_text(run)
