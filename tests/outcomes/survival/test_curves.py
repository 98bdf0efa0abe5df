import numpy as np
import pytest

from chartfuse.outcomes.survival.curves import format_at_risk, select_disclosable
from tests.outcomes.survival.simulation import fit_outcome, simulate_targets


@pytest.mark.parametrize("seed", range(5))
def test_no_two_shown_counts_differ_by_a_small_count(seed):
    counts = np.r_[0, np.random.default_rng(seed).poisson(2, 60).cumsum()]
    shown = counts[select_disclosable(counts)]
    assert (shown[0], shown[-1]) == (0, counts[-1])
    assert np.diff(np.unique(shown)).min() >= 11


def test_small_numbers_at_risk_and_small_differences_are_suppressed():
    texts = format_at_risk(np.array([1200, 1195, 40, 40, 7, 0]))
    assert texts == ["1,200", "–", "40", "40", "<11", "0"]


def test_a_patients_curves_rise_through_the_predicted_risks():
    outcome = fit_outcome(simulate_targets(0, 200)[1])
    relapse, death = outcome.evaluator.plot_prediction(np.array([0.1, 0.3, 0.2, 0.25])).curves
    assert np.interp([0, 5, 10], relapse.x, relapse.y) == pytest.approx([0, 0.1, 0.3])
    assert (death.name, death.y[-1]) == ("death", 0.25)
    assert (np.diff(relapse.y) > 0).all()
