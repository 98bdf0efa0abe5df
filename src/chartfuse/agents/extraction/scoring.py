"""Chooses among the candidate answers of a chart, by a conditional logit model.

Without reviews its weights are fixed. Reviewed charts move them, under a Gaussian prior.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from chartfuse.agents.extraction.candidates import (
    LOG_PROBABILITY,
    NAMED,
    NEGATED,
    UNMENTIONED,
    Candidate,
)

_MIN_PATIENT_COUNT = 3
"""A feature of fewer patients gets no weight, so the weights hold nothing about one patient."""
_WORD_PRIOR_SD, _GENERAL_PRIOR_SD = 1.0, 1.5


@lru_cache(maxsize=100_000)
def _hash_feature(name: str) -> str:
    return f"{zlib.crc32(name.encode()):08x}"


# A small model tends to answer even when the note is silent, and to say yes.
PRIOR_WEIGHTS = {
    _hash_feature(name): weight
    for name, weight in {LOG_PROBABILITY: 1.0, NAMED: 4.0, NEGATED: -2.0, UNMENTIONED: -1.2}.items()
}


class ReviewedChart(NamedTuple):
    """The `candidates` of a chart of `patient`, and the index of the reviewer's answer."""

    candidates: Sequence[Candidate]
    correct_index: int
    patient: str


def choose_candidate(
    candidates: Sequence[Candidate], weights: Mapping[str, float]
) -> tuple[Candidate, float]:
    """Return the most probable of `candidates` under `weights`, and its probability."""
    scores = [
        math.fsum(weights.get(_hash_feature(name), 0) * value for name, value in features.items())
        for _, _, features in candidates
    ]
    top_score = max(scores)
    total = math.fsum(math.exp(score - top_score) for score in scores)
    return candidates[scores.index(top_score)], 1 / total


def fit_weights(charts: Sequence[ReviewedChart]) -> dict[str, float]:
    """Return the most probable weights given the reviewed `charts`."""
    from scipy import optimize, sparse

    keys = sorted({*PRIOR_WEIGHTS, *_list_common_features(charts)})
    columns = {key: column for column, key in enumerate(keys)}
    candidates = [candidate for chart in charts for candidate in chart.candidates]
    entries = [
        (value, row, columns[key])
        for row, candidate in enumerate(candidates)
        for name, value in candidate.features.items()
        if (key := _hash_feature(name)) in columns
    ]
    if not entries:
        return PRIOR_WEIGHTS
    values, *indices = zip(*entries, strict=True)
    matrix = sparse.csr_array((values, indices), (len(candidates), len(keys)), dtype=float)
    sizes = np.array([len(chart.candidates) for chart in charts])
    starts = np.cumsum(sizes) - sizes
    correct_rows = starts + np.array([chart.correct_index for chart in charts], int)
    means = np.array([PRIOR_WEIGHTS.get(key, 0) for key in keys])
    deviations = np.where(means != 0, _GENERAL_PRIOR_SD, _WORD_PRIOR_SD)

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores, distances = matrix @ weights, (weights - means) / deviations
        log_probabilities = scores - np.repeat(np.logaddexp.reduceat(scores, starts), sizes)
        residuals = np.exp(log_probabilities)
        residuals[correct_rows] -= 1
        loss = distances @ distances / 2 - log_probabilities[correct_rows].sum()
        return loss, matrix.T @ residuals + distances / deviations

    weights = optimize.minimize(compute_loss, means, jac=True, method="L-BFGS-B").x
    return dict(zip(keys, weights.round(4).tolist(), strict=True))


def _list_common_features(charts: Sequence[ReviewedChart]) -> list[str]:
    patients: dict[str, set[str]] = defaultdict(set)
    for chart in charts:
        for candidate in chart.candidates:
            for name in candidate.features:
                patients[_hash_feature(name)].add(chart.patient)
    return [key for key in patients if len(patients[key]) >= _MIN_PATIENT_COUNT]
