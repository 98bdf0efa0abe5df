"""Simulated predictions for patients with repeated, correlated visits."""

from dataclasses import replace

import numpy as np
from scipy.special import expit, ndtri

from chartfuse.outcomes.metrics import LabelPredictions


def simulate_models(
    patient_count: int,
    rng: np.random.Generator,
    visits: float = 2.5,
    prevalence: float = 0.195,
    noise: float = 0.7,
) -> tuple[LabelPredictions, LabelPredictions, np.ndarray]:
    """Return two equally good models on `patient_count` patients, and an unrelated group by row.

    A patient has `visits` rows on average, of which a fraction `prevalence` have the event. `noise`
    is the standard deviation of the models' error.
    """
    patient = np.repeat(np.arange(patient_count), rng.geometric(1 / visits, patient_count))

    def draw_trait() -> np.ndarray:
        """Standard normal, with 70% of its variance shared by a patient's visits."""
        shared, individual = rng.normal(size=patient_count)[patient], rng.normal(size=len(patient))
        return 0.7**0.5 * shared + 0.3**0.5 * individual

    severity, cutoff = draw_trait(), -ndtri(prevalence) * 1.64**0.5
    truth = (severity + 0.8 * draw_trait() > cutoff).astype(np.int64)

    def draw_model() -> LabelPredictions:
        explained = 1 / (1 + noise**2)
        expected = explained * (severity + noise * draw_trait())
        risk = expit(1.8 * (expected - cutoff) / (1.64 - explained) ** 0.5)
        decisions = (risk > min(1.25 * prevalence, 0.5)).astype(np.int64)
        return LabelPredictions(
            ("no", "yes"), truth, np.c_[1 - risk, risk], decisions, patient, patient_count
        )

    return draw_model(), draw_model(), rng.choice(3, patient_count, p=[0.6, 0.25, 0.15])[patient]


def censor_models(
    models: list[LabelPredictions], rng: np.random.Generator, rate: float = 0.7
) -> tuple[list[LabelPredictions], np.ndarray]:
    """Return `models` without the rows lost to follow-up, and the mask of the rows that remain.

    Losses have the hazard `rate` per horizon. The weights come from their Kaplan-Meier curve.
    """
    truth = models[0].y
    outcome_time = np.where(truth == 1, rng.random(len(truth)), 1.0)
    loss_time = rng.exponential(1 / rate, len(truth))
    is_known = outcome_time < loss_time
    order = np.argsort(np.minimum(outcome_time, loss_time))
    weights = np.empty(len(truth))
    hazard = ~is_known[order] / np.arange(len(truth), 0, -1)
    weights[order] = 1 / np.cumprod(1 - hazard).clip(1e-9)
    return [replace(model, weights=weights).take(is_known) for model in models], is_known
