"""Synthetic encounters with every kind of label, for tests of a model after its training."""

from datetime import date, timedelta

import numpy as np
import polars as pl
from scipy.special import expit

import chartfuse as cf

DATA_KEYS = {"id": "visit", "time": "admitted", "features": ["age", "weight", "sex"]}
SURVIVAL = {
    "duration": {"column": "days", "unit": "d"},
    "status": "relapsed",
    "horizons": ["30d", "90d"],
    "flag_share": 0.2,
}
TASK_OF_EVERY_KIND = {"labels": ["grade", "stay", "relapse"], "label": {"relapse": SURVIVAL}}


def make_visits(count, seed, shift=0.0):
    """Return `count` visits over three months. `shift` raises every outcome, and no input."""
    rng = np.random.default_rng(seed)
    age, is_short_of_breath = rng.normal(60, 12, count).round(), rng.random(count) < 0.3
    score = (age - 60) / 10 + shift
    days = rng.exponential(150 * np.exp(-score / 2))
    phrases = np.where(is_short_of_breath, "Severe dyspnea at rest.", "Walks well.")
    return pl.DataFrame({
        "visit": 100_000 * seed + np.arange(count),
        "admitted": [date(2026, 1, 1) + timedelta(90 * index // count) for index in range(count)],
        "age": age,
        "weight": rng.normal(75, 12, count).round(1),
        "sex": rng.choice(["female", "male"], count),
        "note": [text + " No change." * rng.integers(6) for text in phrases],
        "died": 1 * (rng.random(count) < expit(score + 1.5 * is_short_of_breath - 2.3)),
        "grade": np.digitize(score + rng.logistic(size=count), [-0.5, 1]),
        "stay": np.exp(1.5 + score / 3 + rng.normal(0, 0.3, count)).round(2),
        "days": days.clip(1, 120).round(),
        "relapsed": 1 * (days < 120),
    })  # fmt: skip


def make_labs(visits):
    """Return a creatinine for each of `visits`, and a troponin for about one in thirty."""
    rng = np.random.default_rng(visits["visit"][0])
    labs = visits.select("visit", time=pl.col("admitted") - timedelta(1))
    values = pl.Series(rng.lognormal(0, 0.4, len(labs)).round(2))
    labs = labs.with_columns(name=pl.lit("creatinine"), value=values)
    troponin = labs.filter(rng.random(len(labs)) < 0.03).with_columns(name=pl.lit("troponin"))
    return pl.concat([labs, troponin])


def fit_model(visits, task):
    return cf.method("structured").fit(visits, task, **DATA_KEYS)
