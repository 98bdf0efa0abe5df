"""A specialist that describes the ECG in one sentence for MoMA's aggregator."""

import math

from chartfuse import Cohort, Task
from chartfuse.plugins import RunContext
from chartfuse_ecg.rhythm import compute_rhythms

_MAX_REGULAR_VARIATION = 0.12


def describe_rhythms(cohort: Cohort, task: Task, run_context: RunContext) -> list[str]:
    """Return one sentence for each encounter of `cohort`, or "" if it has no ECG."""
    return [
        "" if math.isnan(rate) else _format_rhythm(rate, variation)
        for rate, variation in compute_rhythms(cohort)
    ]


def _format_rhythm(rate: float, variation: float) -> str:
    rhythm = "Irregular" if variation > _MAX_REGULAR_VARIATION else "Regular"
    return f"{rhythm} rhythm at {rate:.0f} beats a minute."
