"""Compare the estimated risk under censoring with the simulated truth.

python benchmarks/censoring.py [--seeds 10] [--patients 3000] [--method structured]
"""

import argparse

import numpy as np
import polars as pl

import chartfuse as cf
from chartfuse.outcomes.targets import build_targets

HORIZON_DAYS = 180
SCENARIOS = ("independent loss", "loss by age", "staggered entry", "competing death")


def simulate_cohort(scenario: str, patient_count: int, seed: int) -> pl.DataFrame:
    """Return encounters with a `stroke` date, a `last_contact` and the uncensored `truth`."""
    generator = np.random.default_rng(seed)
    age = generator.normal(size=patient_count)
    event = generator.exponential(620 * np.exp(-0.8 * age))
    death, loss = np.full((2, patient_count), np.inf)
    if scenario == "competing death":
        death = generator.exponential(600 * np.exp(-0.5 * age))
    loss_probability = 1 / (1 + np.exp(1.5 * age)) if scenario == "loss by age" else 0.5
    is_lost = generator.random(patient_count) < loss_probability
    loss[is_lost] = generator.uniform(1, 120, is_lost.sum())
    entry = generator.integers(0, 700 if scenario == "staggered entry" else 365, patient_count)
    contact = np.minimum.reduce([loss, death, 700 - entry])

    def to_times(days: np.ndarray, is_observed: np.ndarray | bool = True) -> np.ndarray:
        minutes = (entry + np.where(is_observed, days, np.nan)) * 1440
        return np.datetime64("2020-01-01", "us") + minutes.astype("timedelta64[m]")

    return pl.DataFrame(
        {
            "age": (65 + 10 * age).round(),
            "entry": to_times(np.zeros(patient_count)),
            "stroke": to_times(event, event <= contact),
            "death": to_times(death, death <= contact),
            "last_contact": to_times(contact),
            "truth": (event <= HORIZON_DAYS) & (event <= death),
        }
    )


def estimate_risks(encounters: pl.DataFrame, method: str) -> dict[str, float]:
    """Return the true risk of `encounters` and its estimates, among them the mean of `method`."""
    label = {"event": "stroke", "horizon": f"{HORIZON_DAYS}d", "follow_up_until": "last_contact"}
    task = cf.Task(labels=["y"], label={"y": label})
    cohort = cf.Cohort(encounters, time="entry", features=["age"])
    targets = build_targets(task, cohort)
    is_known = targets.is_known
    return {
        "truth": encounters["truth"].to_numpy().mean(),
        "unweighted": targets.y[is_known].mean(),
        "weighted": np.average(
            targets.y[is_known], weights=targets.get_training_weights()[is_known]
        ),
        "mean risk": cf.method(method).fit(cohort, task).predict_proba(cohort)["y"][:, 1].mean(),
    }


def main() -> None:
    """Print the mean of each estimate over the seeds, for each scenario."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--patients", type=int, default=3000)
    parser.add_argument("--method", default="structured")
    options = parser.parse_args()
    for scenario in SCENARIOS:
        cohorts = (
            simulate_cohort(scenario, options.patients, seed) for seed in range(options.seeds)
        )
        means = pl.DataFrame([estimate_risks(cohort, options.method) for cohort in cohorts]).mean()
        print(f"{scenario}:", ", ".join(f"{column.name} {column[0]:.3f}" for column in means))


if __name__ == "__main__":
    main()
