from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.stats.multitest import multipletests

from benchmarks.evaluation_data import simulate_models
from chartfuse.evaluation.assessment import LabelAssessment
from chartfuse.evaluation.bootstrap import Bootstrap
from chartfuse.evaluation.groups import Grouping
from chartfuse.evaluation.subgroups import compute_breakdowns
from chartfuse.labels.targets import Label
from chartfuse.outcomes.classification.intervals import estimate_metrics
from chartfuse.outcomes.classification.metrics import AUROC, ClassificationScorer, compute_metrics
from chartfuse.outcomes.estimates import Estimate, correct_holm
from chartfuse.outcomes.registry import get_outcome


def estimate_aurocs(bootstrap, *models):
    resampled = bootstrap.compute_replicates(
        [ClassificationScorer(model, include_slow=False) for model in models]
    )
    return [
        estimate_metrics(model, values)[AUROC]
        for model, values in zip(models, resampled, strict=True)
    ]


def test_intervals_cover_and_tests_keep_their_level_with_repeated_visits():
    population, _, _ = simulate_models(100_000, np.random.default_rng(0))
    truth, covered, rejected = compute_metrics(population, include_slow=False)[AUROC], [], []
    for seed in range(400):
        first, second, _ = simulate_models(300, np.random.default_rng([seed, 1]))
        estimate, other = estimate_aurocs(Bootstrap(300, seed, resample_count=200), first, second)
        covered.append(estimate.low <= truth <= estimate.high)
        rejected.append(estimate.subtract(other).p < 0.05)
    # Three standard errors of this simulation either way. Resampling rows covers about 85%.
    assert 0.917 < np.mean(covered) < 0.983
    assert 0.017 < np.mean(rejected) < 0.083


def test_pairing_finds_a_difference_that_overlapping_intervals_hide():
    better, _, _ = simulate_models(600, np.random.default_rng(0))
    noise = np.exp(np.random.default_rng(1).normal(0, 0.5, len(better.y)))
    risk = better.outputs[:, 1] ** noise
    worse = replace(better, outputs=np.c_[1 - risk, risk])
    estimate, other = (
        estimate_aurocs(Bootstrap(600, 0, 500), model)[0] for model in (better, worse)
    )
    assert estimate.low < other.high
    assert estimate.subtract(other).p < 0.01
    assert estimate.subtract(other).low > 0
    assert estimate.subtract(estimate).p == 1


def test_there_is_no_paired_test_when_many_resamples_lack_the_metric():
    replicates = np.where(np.arange(100) < 30, np.nan, np.linspace(0, 1, 100))
    assert np.isnan(Estimate(0.5, replicates).subtract(Estimate(0.4, np.zeros(100))).p)


@settings(max_examples=6)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=8).map(np.array))
def test_holm_agrees_with_statsmodels_and_skips_missing_tests(p):
    corrected = correct_holm(np.r_[np.nan, p])
    assert np.isnan(corrected[0])
    assert corrected[1:] == pytest.approx(multipletests(p, method="holm")[1])


def test_a_subgroup_where_the_model_fails_is_found_and_a_small_one_is_not_tested():
    predictions, _, group = simulate_models(1200, np.random.default_rng(0))
    risks = predictions.outputs.copy()
    risks[group == 1] = np.random.default_rng(0).permutation(risks[group == 1])
    predictions = replace(predictions, outputs=risks)
    metrics = {
        name: Estimate(value, np.zeros(1)) for name, value in compute_metrics(predictions).items()
    }
    columns = [
        Grouping(
            "site",
            ["0", "1", "2", "few"],
            np.where(predictions.patients < 8, "few", group.astype(str)),
        ),
        Grouping("parity", ["0", "1"], (predictions.patients % 2).astype(str)),
    ]
    outcome = get_outcome(Label("y", ("no", "yes")))
    assessment = LabelAssessment(outcome, np.arange(len(group)), predictions, metrics, [])
    site, parity = compute_breakdowns(assessment, columns, Bootstrap(1200, 0, 300))
    auroc = outcome.evaluator.primary_metric
    assert site.p_values[auroc] < 0.001 < 0.05 < parity.p_values[auroc]
    assert [bool(part.metrics) for part in site.groups] == [True, True, True, False]
