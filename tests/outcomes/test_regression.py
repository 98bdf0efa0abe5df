"""A numeric label: how it is read, calibrated and evaluated."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from sklearn import metrics

from chartfuse import Cohort, InputError, Task
from chartfuse.evaluation.bootstrap import Bootstrap
from chartfuse.labels.targets import UNKNOWN, Label
from chartfuse.outcomes.metrics import LabelPredictions
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.regression.curves import group_predictions
from chartfuse.outcomes.regression.encoding import decode_numbers, encode_numbers
from chartfuse.outcomes.targets import build_targets

GENERATORS = {
    "normal": lambda signal, noise: 1e6 + 30 * signal + 20 * noise,
    "skewed": lambda signal, noise: np.exp(1 + 0.6 * signal + 0.7 * noise),
    "heteroscedastic": lambda signal, noise: 2 * signal + np.exp(-0.6 * signal) * noise,
    "whole days": lambda signal, noise: np.ceil(np.exp(1.5 + 0.5 * signal + 0.6 * noise)),
    "tiny and negative": lambda signal, noise: -1e-7 * np.exp(0.6 * signal + 0.7 * noise),
}


def read_targets(cells, saved_labels=None, **settings):
    cohort = Cohort(pl.DataFrame({"n": range(len(cells)), "y": cells}))
    task = Task.parse({"labels": ["y"], "label": {"y": settings}}, "task")
    return build_targets(task, cohort, saved_labels)


def fit_outcome(values):
    return get_outcome(
        get_outcome(Label("y", (), kind="regression")).fit_label(encode_numbers(values))
    )


def make_predictions(row_count=300, seed=0):
    """Each patient has two rows, which share half of the variance of their errors."""
    rng, patients = np.random.default_rng(seed), np.arange(row_count) // 2
    estimates = rng.normal(10, 2, row_count)
    values = (
        estimates + (rng.normal(size=row_count)[patients] + rng.normal(size=row_count)) / 2**0.5
    )
    outputs = estimates[:, None] + [0, -1.645, 1.645]
    y, decisions = encode_numbers(values), encode_numbers(estimates)
    return LabelPredictions((), y, outputs, decisions, patients, row_count // 2)


@pytest.mark.parametrize(
    ("value_count", "settings", "kind"),
    [
        (10, {}, "classification"),
        (11, {}, "regression"),
        (3, {"kind": "number"}, "regression"),
        (11, {"kind": "classes"}, "classification"),
        (11, {"classes": list(range(11))}, "classification"),
        (11, {"groups": {"low": [0, 1], "high": list(range(2, 11))}}, "classification"),
    ],
)
def test_over_ten_distinct_numbers_are_a_number_by_default(value_count, settings, kind):
    assert read_targets(list(range(value_count)) * 2, **settings).labels[0].kind == kind


def test_values_are_kept_exactly_and_only_blanks_are_unknown():
    targets = read_targets(["-1", "0.1", "", "NA", "?", "1,234.5", "-0"], kind="number")
    truth = get_outcome(targets.labels[0]).format_targets(targets.y[:, 0])
    assert truth.to_list() == [-1, 0.1, None, None, None, 1234.5, 0]
    assert targets.is_known.sum() == 4


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        ([*map(str, range(30)), ">30"], {}, "'>30', which is not a number"),
        (["1", "inf", "2"], {"kind": "number"}, "'inf', which is not a number"),
        ([5, 5], {"kind": "number"}, "has only one value"),
        ([1, 2], {"kind": "number", "positive": 1}, "cannot be combined with positive"),
        ([1, 2], {"horizons": ["1y"]}, "horizons needs event"),
        ([1, 2], {"event": "y", "horizons": ["1y", "365d"]}, "are the same horizon"),
        ([1, 2], {"event": "y", "horizons": ["-1y"]}, "is not positive"),
        ([1, 2], {"status": "y", "horizons": ["1y"]}, "needs duration, status and horizons"),
    ],
)
def test_an_invalid_label_is_explained(cells, settings, message):
    with pytest.raises(InputError, match=message):
        read_targets(cells, **settings)


def test_a_saved_label_stays_a_number_in_a_cohort_with_few_values():
    (label,) = read_targets(list(range(20))).labels
    assert read_targets([3, 3], [label]).labels == (label,)


@pytest.mark.parametrize(
    "values", [[0] * 90 + [1, 2, 9], [1, 2] + [28] * 90, [0.5, 0.6], range(99)]
)
def test_there_are_several_strata_and_none_is_empty(values):
    counts = fit_outcome(np.array(values)).count_strata(encode_numbers(np.array(values)))
    assert len(counts) > 1
    assert counts.min() > 0


def test_the_derivatives_and_the_torch_loss_agree_with_the_loss():
    values = np.random.default_rng(0).lognormal(size=50)
    objective, y, scores = fit_outcome(values).objective, encode_numbers(values), values[::-1, None]
    loss, step = objective.compute_loss(scores, y), 1e-3
    above, below = (objective.compute_loss(scores + shift, y) for shift in (step, -step))
    gradient, curvature = objective.compute_gradient_and_curvature(scores, y)
    np.testing.assert_allclose(gradient[:, 0], (above - below) / (2 * step), atol=1e-8)
    np.testing.assert_allclose(curvature[:, 0], (above + below - 2 * loss) / step**2, atol=1e-5)
    y[0], loss[0], tensor = UNKNOWN, 0, torch.tensor(scores.copy(), requires_grad=True)
    torch_loss = objective.compute_torch_loss(tensor, torch.tensor(y))
    torch_loss.sum().backward()
    np.testing.assert_allclose(torch_loss.detach(), loss)
    np.testing.assert_allclose(tensor.grad[:, 0], np.r_[0, gradient[1:, 0]])


@pytest.mark.parametrize("name", GENERATORS)
def test_intervals_cover_new_values_in_each_third_of_the_estimates(name):
    signal, noise = np.random.default_rng(0).normal(size=(2, 24_000))
    values, split = GENERATORS[name](signal, noise), 4_000
    scores = 0.1 * np.sign(np.corrcoef(signal, values)[0, 1]) * signal[:, None]
    outcome = fit_outcome(values[:split])
    calibrator = outcome.fit_calibrator(scores[:split], encode_numbers(values[:split]))
    estimates, low, high = outcome.load_calibrator(calibrator.to_json()).apply(scores[split:]).T
    values = values[split:]
    is_covered = (low <= values) & (values <= high)
    assert ((low <= estimates) & (estimates <= high)).all()
    for rows in np.array_split(estimates.argsort(), 3):
        assert 0.88 < is_covered[rows].mean() < 0.93
        assert (values[rows] < estimates[rows]).mean() == pytest.approx(0.5, abs=0.04)


def test_a_dozen_held_out_rows_rescale_the_estimates_and_give_valid_intervals():
    signals, noises = np.random.default_rng(0).normal(size=(2, 300, 100))
    outcome, errors, coverages = fit_outcome(signals[0]), [], []
    for signal, values in zip(signals, signals + 0.3 * noises, strict=True):
        calibrator = outcome.fit_calibrator(signal[:12, None] / 20, encode_numbers(values[:12]))
        estimates, low, high = calibrator.apply(signal[12:, None] / 20).T
        errors.append(np.abs(values[12:] - estimates))
        coverages.append((low <= values[12:]) & (values[12:] <= high))
    assert np.mean(errors) < 0.3
    assert 0.88 < np.mean(coverages) < 0.93


@pytest.mark.parametrize("held_out_count", [0, 5, 200])
def test_a_label_without_negative_values_gets_no_negative_limit(held_out_count):
    values = np.random.default_rng(0).normal(size=200).clip(0)
    scores = np.where(np.arange(200) < held_out_count, 0.0, np.nan)[:, None]
    calibrator = fit_outcome(values).fit_calibrator(scores, encode_numbers(values))
    outputs = calibrator.apply(np.array([[-1e9], [0], [1e9]]))
    assert np.isfinite(outputs).all()
    assert outputs.min() == 0 < outputs[1, 2]


def test_metrics_agree_with_scikit_learn():
    predictions = make_predictions()
    values, (estimates, low, high) = decode_numbers(predictions.y), predictions.outputs.T
    results = fit_outcome(values).evaluator.compute_metrics(predictions)
    assert {key.name: value for key, value in results.items()} == pytest.approx(
        {
            "mae_reduction": metrics.d2_absolute_error_score(values, estimates),
            "mae": metrics.mean_absolute_error(values, estimates),
            "rmse": metrics.root_mean_squared_error(values, estimates),
            "r2": metrics.r2_score(values, estimates),
            "coverage": np.mean((low <= values) & (values <= high)),
            "interval_width": 3.29,
        },
        abs=1e-9,
    )


def test_confidence_intervals_cover_the_true_metrics_of_clustered_rows():
    evaluator, mae = fit_outcome(np.arange(9.0)).evaluator, (2 / np.pi) ** 0.5
    expected = {"mae_reduction": 1 - 0.2**0.5, "mae": mae, "rmse": 1, "r2": 0.8, "coverage": 0.9}
    misses = []
    for seed in range(200):
        predictions = make_predictions(seed=seed)
        scorer = evaluator.build_scorer(predictions)
        (replicates,) = Bootstrap(150, seed, 200).compute_replicates([scorer])
        estimates = evaluator.estimate_metrics(predictions, replicates, 0.0).items()
        misses.append(
            [x.excludes(expected[key.name]) for key, x in estimates if key.name in expected]
        )
    assert np.mean(misses, axis=0) == pytest.approx(0.05, abs=0.035)


def test_the_figure_shows_no_value_of_one_patient():
    predictions = make_predictions()
    groups = group_predictions(predictions)
    assert groups.quartiles.shape == (3, 10)
    assert not np.isin(groups.quartiles, decode_numbers(predictions.y)).any()
    assert group_predictions(replace(predictions, patients=predictions.patients % 19)) is None
