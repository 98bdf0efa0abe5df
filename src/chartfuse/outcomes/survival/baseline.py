"""The cause-specific hazards of a model without features, which are constant within intervals.

Time is divided into periods that end at the horizons, and one more after the last horizon. A model
predicts a hazard ratio for each cause and period. The periods are divided into intervals, which
give the baseline hazards their shape. The edges depend on the horizons alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from chartfuse.outcomes.survival.encoding import decode_event_times

_FIRST_PERIOD_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
"""Hazards change fastest just after the prediction time."""
_LATER_PERIOD_FRACTIONS = (1 / 3, 2 / 3, 1)
_TAIL_FACTOR = 2
"""Follow-up informs a model until this multiple of the last horizon."""
_MIN_EXPOSURE_FRACTION = 0.05
"""An event at the start of an interval would otherwise have no exposure, and an infinite hazard."""
PRIOR_EVENT_COUNT = 0.1
"""Keeps the hazard of an interval without events positive."""


@dataclass(frozen=True, eq=False)
class TimeGrid:
    """The intervals of a label's horizons."""

    edges: np.ndarray
    """In seconds, from zero. An interval includes its end."""
    periods: np.ndarray
    """The period index of each interval."""

    @classmethod
    def from_horizons(cls, horizons: Sequence[int]) -> Self:
        """Return the grid of the ascending `horizons`, in seconds."""
        edges, periods = [0.0], []
        for period, end in enumerate([*horizons, _TAIL_FACTOR * horizons[-1]]):
            fractions = np.array(_LATER_PERIOD_FRACTIONS if period else _FIRST_PERIOD_FRACTIONS)
            edges.extend(edges[-1] + (end - edges[-1]) * fractions)
            periods += [period] * len(fractions)
        return cls(np.array(edges), np.array(periods))

    @property
    def period_masks(self) -> np.ndarray:
        """Intervals by periods: 1 where the interval is part of the period, and otherwise 0."""
        return np.eye(self.periods[-1] + 1)[self.periods]

    def split_follow_up(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the exposures of the targets `y`, and each one's last interval and status there.

        The exposures are rows by intervals: the fraction of the interval that the row was at risk.
        They are zero for an unknown target.
        """
        seconds, statuses = decode_event_times(y)
        intervals = (np.searchsorted(self.edges, seconds) - 1).clip(0, len(self.periods) - 1)
        statuses = np.where(seconds <= self.edges[-1], statuses, 0)
        positions = np.interp(seconds, self.edges, np.arange(len(self.edges)))
        positions = np.maximum(positions, (statuses > 0) * (intervals + _MIN_EXPOSURE_FRACTION))
        exposures = (positions[:, None] - np.arange(len(self.periods))).clip(0, 1)
        return exposures, intervals, statuses

    def count_events(
        self, intervals: np.ndarray, statuses: np.ndarray, cause_count: int
    ) -> np.ndarray:
        """Return causes by intervals: the events in a result of `split_follow_up`."""
        cells = ((statuses - 1) * len(self.periods) + intervals)[statuses > 0]
        return np.bincount(cells, minlength=cause_count * len(self.periods)).reshape(
            cause_count, -1
        )

    def fit_hazards(self, y: np.ndarray, cause_count: int) -> np.ndarray:
        """Return causes by intervals: the cumulative hazard over each interval, from `y`."""
        exposures, intervals, statuses = self.split_follow_up(y)
        event_counts = self.count_events(intervals, statuses, cause_count)
        return (event_counts + PRIOR_EVENT_COUNT) / (exposures.sum(axis=0) + PRIOR_EVENT_COUNT)

    def compute_incidences(self, hazards: np.ndarray, log_ratios: np.ndarray) -> np.ndarray:
        """Return rows by causes by horizons: the cumulative incidences.

        `hazards` is causes by intervals, and `log_ratios` is rows by causes by periods.
        """
        ratios, horizon_count = np.exp(log_ratios.clip(-30, 30)), self.periods[-1]
        increments = np.zeros((*ratios.shape[:2], horizon_count))
        survival = np.ones((len(ratios), 1))
        for interval in np.flatnonzero(self.periods < horizon_count):
            rates = ratios[:, :, self.periods[interval]] * hazards[:, interval]
            total = rates.sum(axis=1, keepdims=True)
            increments[:, :, self.periods[interval]] -= survival * np.expm1(-total) * rates / total
            survival *= np.exp(-total)
        # The factor keeps rounding from taking the sum over the causes above 1.
        return increments.cumsum(axis=2) * (1 - 1e-12)
