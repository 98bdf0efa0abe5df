"""Input shift between two cohorts, as standardized differences."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from chartfuse.cohort.profile import SECTIONS, Profile

LARGE_SHIFT = 0.25
"""The absolute standardized difference from which a report highlights an input."""


class Shift(NamedTuple):
    """The largest difference in one input between two cohorts."""

    name: str
    """The description of what is compared, for display."""
    size: float
    """The standardized difference: the later cohort minus the earlier."""
    variable: str | None = None
    """The variable whose values' shares `size` compares, if it does."""
    counts: tuple[int, ...] = ()
    """The encounters behind the two shares that `size` compares; empty for means."""


def compare_means(first: dict[str, Any], second: dict[str, Any]) -> float:
    """Return the standardized difference between two summaries, `first` and `second`.

    It is NaN if either has no mean.
    """
    if "mean" not in first or "mean" not in second:
        return math.nan
    return _standardize(second["mean"] - first["mean"], first["sd"] ** 2, second["sd"] ** 2)


def compare_proportions(counts: Sequence[float], totals: Sequence[float]) -> float:
    """Return the standardized difference between two `counts` as shares of their `totals`."""
    first, second = (count / total for count, total in zip(counts, totals, strict=True))
    return _standardize(second - first, first * (1 - first), second * (1 - second))


def _standardize(change: float, first_variance: float, second_variance: float) -> float:
    pooled_sd = math.sqrt((first_variance + second_variance) / 2)
    return change / pooled_sd if pooled_sd else math.copysign(math.inf, change) if change else 0.0


def compute_shifts(before: Profile, after: Profile) -> list[Shift]:
    """Return each input's largest change from `before` to `after`, in decreasing order.

    The changes are in the mean, in the share of each level, and in coverage.
    """
    totals = [before["encounters"], after["encounters"]]

    def compare_shares(name: str, variable: str | None, *counts: int) -> Shift:
        return Shift(name, compare_proportions(counts, totals), variable, counts)

    def list_changes(section: str, name: str) -> Iterator[Shift]:
        first, second = before[section][name], after[section].get(name, {"known": 0})
        variable = name if section == "variables" else None
        if not math.isnan(change := compare_means(first, second)):
            yield Shift(name, change)
        for level, count in first.get("levels", {}).items():
            later_count = second.get("levels", {}).get(level, 0)
            yield compare_shares(f"{name}: {level}", variable, count, later_count)
        if section != "volume":
            yield compare_shares(f"{name} is recorded", variable, first["known"], second["known"])

    changes = [
        compare_shares(f"has {modality}", None, count, after["coverage"].get(modality, 0))
        for modality, count in before["coverage"].items()
    ]
    for section in SECTIONS:
        for name in before[section]:
            changes += sorted(list_changes(section, name), key=lambda shift: abs(shift.size))[-1:]
    return sorted(changes, key=lambda shift: -abs(shift.size))
