"""Times to an event, as they are read from durations or from dates."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from chartfuse.parsing.durations import parse_duration


class EventTimes(NamedTuple):
    """How long each encounter was followed, and how that ended."""

    causes: tuple[str, ...]
    seconds: np.ndarray
    statuses: np.ndarray
    """0 if censored, `UNKNOWN` if unknown, and otherwise 1 plus the index in `causes`."""
    unknown_counts: dict[str, int]
    """The number of unknown statuses, by reason."""
    known_at: np.ndarray | None = None
    """For a label made from dates: the end of each encounter's last horizon."""


def parse_horizons(horizons: Sequence[str]) -> list[int]:
    """Return the seconds of each of `horizons`, which `LabelSettings` has validated."""
    return [int((parse_duration(text) or timedelta()).total_seconds()) for text in horizons]
