from datetime import date, datetime

import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from chartfuse.evaluation.splits import ValidationSettings, make_splits
from chartfuse.outcomes.targets import build_targets
from chartfuse.study.cross_validator import CrossValidator

LABEL = {"event": "death", "horizon": "180d", "follow_up_until": "contact"}
TASK = cf.Task(labels=["y"], label={"y": LABEL})


def simulate_encounters(
    row_count=4000, seed=0, loss_probability=lambda age, entry: 0.5, extract_day=900
):
    """Return encounters with a risk near 0.30 by 180 days, and their uncensored `truth`."""
    generator = np.random.default_rng(seed)
    age, entry = generator.normal(size=row_count), generator.integers(0, 700, row_count)
    death = 1 + generator.exponential(620 * np.exp(-0.8 * age))
    is_lost = generator.random(row_count) < loss_probability(age, entry)
    loss = np.where(is_lost, generator.uniform(1, 120, row_count), np.inf)
    contact = np.minimum.reduce([loss, death, extract_day - entry])

    def to_times(days):
        return np.datetime64("2020-01-01", "us") + ((entry + days) * 1440).astype("timedelta64[m]")

    return pl.DataFrame(
        {
            "visit": [f"V{index:05}" for index in range(row_count)],
            "age": (65 + 10 * age).round(),
            "entry": to_times(0),
            "death": to_times(np.where(death == contact, death, np.nan)),
            "registry_death": to_times(np.where(death < extract_day - entry, death, np.nan)),
            "contact": to_times(contact),
            "truth": death <= 180,
        }
    )


def make_cohort(encounters):
    return cf.Cohort(encounters, id="visit", time="entry", features=["age"])


def get_prevalence(targets):
    return np.average(targets.y == 1, weights=targets.get_training_weights())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "scenario",
    [
        {},
        {"extract_day": 701},
        {"loss_probability": lambda age, entry: 0.1 + 0.7 * (age < 0)},
    ],
    ids=["independent loss", "staggered entry", "loss by age"],
)
def test_weighted_prevalence_is_the_true_risk(scenario, seed):
    encounters = simulate_encounters(10_000, seed, **scenario)
    targets = build_targets(TASK, make_cohort(encounters))
    true_risk = encounters["truth"].mean()
    assert targets.y[targets.y >= 0].mean() > true_risk + 0.05
    assert get_prevalence(targets) == pytest.approx(true_risk, abs=0.02)


def test_weighted_prevalence_is_the_aalen_johansen_estimate_with_ties():
    # Day 2 has a stroke, a death and a loss among 6 at risk; day 5 has a stroke among 3.
    encounters = pl.DataFrame(
        {
            "entry": [date(2024, 1, 1)] * 6,
            "stroke": [date(2024, 1, 3), None, None, date(2024, 1, 6), None, None],
            "death": [None, date(2024, 1, 3), None, None, None, None],
            "contact": [date(2024, 1, 3)] * 3 + [date(2024, 1, 6)] + [date(2024, 9, 1)] * 2,
        }
    )
    task = cf.Task(labels=["y"], label={"y": LABEL | {"event": "stroke"}})
    targets = build_targets(task, cf.Cohort(encounters, time="entry"))
    assert targets.y.ravel().tolist() == [1, 0, -1, 1, 0, 0]
    assert get_prevalence(targets) == pytest.approx(1 / 6 + 4 / 6 / 3)


@pytest.mark.parametrize(
    "change",
    [
        pl.col("registry_death").alias("death"),
        pl.when(pl.col("death").is_null()).then("contact").alias("contact"),
        pl.min_horizontal("contact", pl.col("death") - pl.duration(days=3)).alias("contact"),
    ],
    ids=["deaths recorded after loss", "no contact for the dead", "contact precedes each death"],
)
def test_each_convention_for_the_last_contact_gives_the_true_risk(change):
    encounters = simulate_encounters(10_000).with_columns(change)
    prevalence = get_prevalence(build_targets(TASK, make_cohort(encounters)))
    assert prevalence == pytest.approx(encounters["truth"].mean(), abs=0.02)


def test_a_site_that_is_never_followed_to_the_horizon_adds_no_events():
    encounters = simulate_encounters(loss_probability=lambda age, entry: entry % 2)
    encounters = encounters.with_columns(
        site=(pl.col("entry").dt.epoch("d") % 2).replace_strict({0: "north", 1: "south"})
    )
    targets = build_targets(TASK, cf.Cohort(encounters, time="entry", features=["site"]))
    followed = encounters.filter(site="north")
    assert get_prevalence(targets) == pytest.approx(followed["truth"].mean(), abs=0.005)


def test_there_are_no_weights_without_loss_to_follow_up():
    targets = build_targets(
        TASK, make_cohort(simulate_encounters(500, loss_probability=lambda age, entry: 0))
    )
    assert targets.weights is None


def test_each_label_has_its_own_weights():
    encounters = simulate_encounters(1000)
    task = cf.Task(labels=["truth", "y"], label={"y": LABEL})
    weights = build_targets(task, make_cohort(encounters)).weights
    assert (weights[:, 0] == 1).all()
    assert np.array_equal(weights[:, 1:], build_targets(TASK, make_cohort(encounters)).weights)


def test_a_temporal_test_set_has_its_own_censoring_distribution():
    encounters = simulate_encounters(8000, loss_probability=lambda age, entry: 0.6 * (entry >= 500))
    cohort = make_cohort(encounters)
    targets = build_targets(TASK, cohort)
    splits = make_splits(cohort, targets, ValidationSettings(test_from=date(2021, 5, 15)), 0)
    (fold,) = splits.folds
    true_risk = encounters.filter(pl.col("entry") >= datetime(2021, 5, 15))["truth"].mean()
    test_targets = splits.reweight_targets(targets).take(fold.test)
    assert get_prevalence(test_targets) == pytest.approx(true_risk, abs=0.025)
    assert fold.estimate_training_weights(targets) is None


@pytest.mark.parametrize("method", ["structured", "structured-boosted", "auto"])
def test_mean_predicted_risk_is_the_true_risk(method):
    encounters = simulate_encounters()
    cohort = make_cohort(encounters)
    risks = cf.method(method).fit(cohort, TASK).predict_proba(cohort)["y"][:, 1]
    assert risks.mean() == pytest.approx(encounters["truth"].mean(), abs=0.02)


def test_cross_validated_risks_are_unbiased_and_ignore_held_out_follow_up():
    encounters = simulate_encounters()
    cohort = make_cohort(encounters)
    splits = make_splits(cohort, build_targets(TASK, cohort), ValidationSettings(folds=2), 0)

    def predict_held_out(encounters):
        cohort = make_cohort(encounters)
        validator, model = (
            CrossValidator(cohort, build_targets(TASK, cohort), splits),
            cf.method("structured"),
        )
        return validator.cross_validate(model.build_pipeline(validator.cohort, TASK))[0]

    before = predict_held_out(encounters)
    weights = build_targets(TASK, cohort).weights[before.rows, 0]
    mean_risk = np.average(before.probabilities[0][:, 1], weights=weights)
    assert mean_risk == pytest.approx(encounters["truth"].mean(), abs=0.02)
    is_changed = pl.int_range(pl.len()).is_in(splits.folds[0].censored_test.tolist())
    contact = pl.when(is_changed).then("entry").otherwise("contact")
    after = predict_held_out(encounters.with_columns(contact=contact))
    is_equal = (before.probabilities[0] == after.probabilities[0]).all(axis=1)
    assert np.array_equal(is_equal, before.folds == "1")
