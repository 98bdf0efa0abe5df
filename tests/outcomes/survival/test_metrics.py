import numpy as np
import polars as pl
import pytest
from statsmodels.duration.survfunc import CumIncidenceRight

from chartfuse.evaluation.bootstrap import Bootstrap
from chartfuse.labels.censoring import compute_censoring_scores
from chartfuse.outcomes.metrics import MetricKey
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.survival.encoding import compute_states, decode_event_times
from chartfuse.outcomes.survival.metrics import compute_statistics
from tests.outcomes.survival.simulation import DAY, LABEL, build_predictions, simulate_targets

EVALUATOR, HORIZON = get_outcome(LABEL).evaluator, 10 * DAY


def compute_reference_metrics(y, risk):
    """Return the metrics of the first cause at `HORIZON`, from their definitions."""
    seconds, statuses = decode_event_times(y)
    is_lost = (statuses == 0) & (seconds < HORIZON)
    weights = 1.0 * ~is_lost
    for time in np.unique(seconds[is_lost]):
        later_count, lost_count = (seconds > time).sum(), (is_lost & (seconds == time)).sum()
        weights[seconds > time] *= (later_count + lost_count) / later_count
    is_case = (statuses == 1) & (seconds <= HORIZON)
    concordance = (np.sign(risk[:, None] - risk) + 1) / 2
    is_later = (seconds > seconds[:, None]) | ((seconds == seconds[:, None]) & (statuses == 0))
    brier, observed = np.mean(weights * (is_case - risk) ** 2), np.mean(weights * is_case)
    return {
        "auroc": np.average(concordance, weights=np.outer(weights * is_case, weights * ~is_case)),
        "c_index": concordance[is_case[:, None] & (is_later | (statuses == 2))].mean(),
        "brier": brier,
        "scaled_brier": 1 - brier / np.mean(weights * (is_case - observed) ** 2),
        "observed_expected": observed / risk.mean(),
    }


def estimate_metrics(predictions):
    scorer = EVALUATOR.build_scorer(predictions)
    (replicates,) = Bootstrap(predictions.patient_count, 0, 300).compute_replicates([scorer])
    return EVALUATOR.estimate_metrics(predictions, replicates, 0.0)


@pytest.mark.parametrize("seed", range(6))
def test_metrics_equal_their_definitions(seed):
    _, y, risks = simulate_targets(seed, 150, has_ties=seed % 2)
    risks = risks.round(1 if seed % 3 else 9)
    values = EVALUATOR.compute_metrics(build_predictions(y, risks))
    for name, expected in compute_reference_metrics(y, risks[:, 1]).items():
        assert values[MetricKey(name, "relapse", "10d")] == pytest.approx(expected, abs=1e-9)
    aurocs = [value for key, value in values.items() if key.name == "auroc" and key.horizon]
    assert values[MetricKey("auroc")] == pytest.approx(np.mean(aurocs))


def test_the_observed_incidence_is_the_aalen_johansen_estimate():
    _, y, risks = simulate_targets(0, 300, has_ties=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        curve = CumIncidenceRight(*decode_event_times(y))
    values = EVALUATOR.compute_metrics(build_predictions(y, risks))
    observed = values[MetricKey("observed_expected", "death", "10d")] * risks[:, 3].mean()
    assert observed == pytest.approx(curve.cinc[1][curve.times == HORIZON].item(), abs=1e-9)


def test_an_influence_is_the_derivative_by_a_rows_count():
    _, y, risks = simulate_targets(1, 60, has_ties=True)
    predictions, copy_count = build_predictions(y, risks), 40
    statistics, rows = compute_statistics(LABEL, predictions), np.tile(np.arange(60), copy_count)
    for row in np.unique(compute_states(y, HORIZON), return_index=True)[1]:
        more, fewer = (
            EVALUATOR.compute_metrics(predictions.take(indices))
            for indices in (np.r_[rows, row], np.delete(rows, row))
        )
        for key, statistic in statistics.items():
            expected = (more[key] - fewer[key]) * copy_count / 2
            assert statistic.influence[row] == pytest.approx(expected, abs=2e-5), key


def test_weights_correct_for_censoring_that_depends_on_a_variable():
    x, y, risks = simulate_targets(0, 20_000, censoring_effect=1.0)
    is_censored, seconds = compute_states(y, HORIZON) < 0, decode_event_times(y)[0]
    scores = compute_censoring_scores(pl.DataFrame({"x": x}), seconds.clip(0, HORIZON), is_censored)
    marginal, stratified = (
        compute_statistics(
            LABEL, build_predictions(y, risks, censoring_scores=values), include_slow=False
        )[MetricKey("observed_expected", "relapse", "10d")].value
        for values in (None, scores)
    )
    assert marginal < 0.95
    assert stratified == pytest.approx(1, abs=0.03)


def test_intervals_resample_patients():
    _, y, risks = simulate_targets(2, 400)
    predictions = build_predictions(y, risks)
    once, repeated = map(estimate_metrics, (predictions, predictions.take(np.tile(range(400), 4))))
    for key, estimate in once.items():
        assert estimate.low < estimate.value < estimate.high, key
        width = repeated[key].high - repeated[key].low
        assert width == pytest.approx(estimate.high - estimate.low, rel=0.1), key


def test_a_cause_without_events_is_left_out_of_the_mean():
    _, y, risks = simulate_targets(3, 200)
    estimates = estimate_metrics(build_predictions(y, risks).take(decode_event_times(y)[1] != 2))
    assert np.isnan(estimates[MetricKey("auroc", "death", "5d")].value)
    assert 0.5 < estimates[MetricKey("auroc")].low < 1


@pytest.mark.parametrize("max_days", [0, 8])
def test_a_horizon_beyond_all_follow_up_has_no_value(max_days):
    _, y, risks = simulate_targets(3, 200)
    predictions = build_predictions(y, risks).take(decode_event_times(y)[0] < max_days * DAY)
    assert np.isnan(estimate_metrics(predictions)[MetricKey("brier", "death", "10d")].value)


def test_each_cause_has_three_plots_and_risk_groups_with_few_events_are_merged():
    _, y, risks = simulate_targets(4, 600)
    predictions = build_predictions(y, risks)
    plots = EVALUATOR.compute_plots({"m": (predictions, estimate_metrics(predictions))}).plots
    assert [plot.title for plot in plots[:3]] == [
        f"{title}: relapse" for title in ("Incidence", "Calibration", "Decision curve")
    ]
    high, *_, low = plots[0].curves
    assert high.y[-1] > 2 * low.y[-1] > 0
    assert sum(int(texts[0][1]) for _, texts in plots[0].footer) == 600
    few = predictions.take(np.arange(70))
    plots = EVALUATOR.compute_plots({"m": (few, estimate_metrics(few))}).plots
    assert [curve.name for curve in plots[0].curves] == ["All"]
