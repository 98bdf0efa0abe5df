"""A synthetic ward with every kind of label, whose model reads variables, tests and codes."""

import numpy as np
import polars as pl
from scipy.special import expit

import chartfuse as cf

LABELS = ["died", "acuity", "stay", "relapse"]
HEART_FAILURE = "Heart failure, unspecified"


def save_ward_model(directory, labels=LABELS):
    """Fit `structured` to `labels`. Two ages are entry errors, which training counts as missing."""
    rng, size = np.random.default_rng(0), 300
    visits, has_failure = np.arange(size).astype(str), rng.random(size) < 0.4
    age, lactate = rng.normal(65, 12, size).round(), rng.lognormal(0.6, 0.5, size).round(1)
    severity = (age - 65) / 15 + 2 * np.log(lactate / 1.8) + 2 * has_failure - 1
    days = rng.exponential(400 * np.exp(-0.5 * severity))
    acuity = np.digitize(severity + rng.normal(size=size), [-1, 1])
    encounters = pl.DataFrame({
        "visit": visits,
        "age": np.r_[650, 720, age[2:]],
        "blood_group": np.where(severity + rng.normal(size=size) > 0, "AB+", "O-"),
        "died": 1 * (rng.random(size) < expit(severity)),
        "acuity": np.array(["low", "middle", "high"])[acuity],
        "stay": (9 + severity + rng.normal(size=size)).round(1),
        "days": days.clip(1, 700).round(),
        "status": 1 * (days < 700),
    })  # fmt: skip
    tests = {"Lactate": (lactate, "mmol/L"), "Creatinine": (rng.uniform(0.6, 2, size), "mg/dL")}
    measurements = pl.concat(
        pl.DataFrame({"visit": visits, "name": name, "value": values.round(1), "unit": unit})
        for name, (values, unit) in tests.items()
    )
    codes = pl.DataFrame({
        "visit": visits,
        "kind": "icd10",
        "code": np.where(has_failure, "I50.9", "Z00.0"),
        "description": np.where(has_failure, HEART_FAILURE, "General examination"),
    })  # fmt: skip
    features = ["age", "blood_group"]
    cohort = cf.Cohort(
        encounters, id="visit", features=features, measurements=measurements, codes=codes
    )
    relapse = {"duration": {"column": "days", "unit": "d"}, "status": "status", "horizons": ["1y"]}
    task = cf.Task(labels=labels, label={"relapse": relapse} if "relapse" in labels else {})
    cf.method("structured").fit(cohort, task).save(directory)
    return directory
