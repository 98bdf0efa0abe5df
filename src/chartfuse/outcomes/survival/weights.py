"""Inverse probability of censoring weights at one horizon, and their effect on a variance."""

import numpy as np

from chartfuse.labels.censoring import CensoringDistribution
from chartfuse.outcomes.survival.encoding import NO_EVENT, compute_states, decode_event_times

_MAX_STRATUM_COUNT = 20
_MIN_STRATUM_SIZE = 50
_MIN_FOLLOWED_COUNT = 5
"""The rows of a stratum that reach the horizon, which stand in for those that are censored."""


class HorizonWeights:
    """The weights that make the known states of `y` at `horizon` seconds stand for all rows.

    Censoring has a Kaplan-Meier estimate in each of `strata`, which by default is one. The weighted
    fraction of a stratum's rows that have a cause is its Aalen-Johansen estimate.
    """

    def __init__(self, y: np.ndarray, horizon: int, strata: np.ndarray | None = None) -> None:
        seconds, states = decode_event_times(y)[0].clip(max=horizon), compute_states(y, horizon)
        self.is_identified = bool((states == NO_EVENT).any() or (states >= 0).all())
        """False if some rows are censored and none is followed to the horizon."""
        self.values, self._strata = np.zeros(len(y)), []
        strata = np.zeros(len(y), np.int64) if strata is None else strata
        for stratum in np.unique(strata):
            rows = np.flatnonzero(strata == stratum)
            # As in the Aalen-Johansen estimate, no event is assumed after all follow-up has ended.
            is_censored = (states[rows] < 0) & (seconds[rows] < seconds[rows].max())
            distribution = CensoringDistribution(seconds[rows], is_censored)
            self.values[rows] = ~is_censored / distribution.probabilities
            if is_censored.any():
                self._strata.append((rows, distribution))
        self.states = states.clip(NO_EVENT)
        """Each row's status at the horizon. A censored row has `NO_EVENT`."""

    def compute_indirect_influence(self, influence: np.ndarray) -> np.ndarray:
        """Return each row's influence on a statistic through the weights of the other rows.

        `influence` is the derivative of the statistic by the logarithm of each row's weight.
        """
        indirect = np.zeros(len(influence))
        for rows, distribution in self._strata:
            indirect[rows] = distribution.compute_indirect_influence(influence[rows])
        return indirect


def assign_censoring_strata(y: np.ndarray, horizon: int, scores: np.ndarray) -> np.ndarray:
    """Return strata of rows with similar censoring `scores`. Equal scores share a stratum.

    Each stratum has enough targets `y` that are followed to `horizon` seconds.
    """
    _, ranks, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    row_counts = sizes.cumsum()
    followed_counts = np.bincount(ranks, compute_states(y, horizon) == NO_EVENT).cumsum()
    min_size, ends = max(_MIN_STRATUM_SIZE, len(y) // _MAX_STRATUM_COUNT), list[int]()
    while True:
        row_count, followed_count = (
            counts[ends[-1]] if ends else 0 for counts in (row_counts, followed_counts)
        )
        end = max(
            int(np.searchsorted(row_counts, row_count + min_size)),
            int(np.searchsorted(followed_counts, followed_count + _MIN_FOLLOWED_COUNT)),
        )
        if end == len(sizes):
            return np.searchsorted(ends[:-1], ranks)  # The remainder joins the last stratum.
        ends.append(end)
