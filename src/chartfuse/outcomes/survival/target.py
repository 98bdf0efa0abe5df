"""Reading the target of a time to an event, and checking that a model can learn from it."""

import numpy as np

from chartfuse.cohort.cohort import Cohort
from chartfuse.labels.censoring import compute_censoring_scores
from chartfuse.labels.dates import read_event_dates
from chartfuse.labels.durations import read_durations
from chartfuse.labels.event_times import parse_horizons
from chartfuse.labels.settings import LabelSettings
from chartfuse.labels.targets import UNKNOWN, Label, LabelColumn
from chartfuse.outcomes.survival.encoding import NO_EVENT, compute_states, encode_event_times
from chartfuse.runtime.errors import InputError

KIND = "survival"
MIN_EVENT_COUNT = 5
_MIN_FOLLOWED_FRACTION = 0.05
_SUFFICIENT_FOLLOWED_COUNT = 100


def read_survival_target(
    cohort: Cohort, name: str, settings: LabelSettings, saved_label: Label | None
) -> LabelColumn:
    """Read the label `name` of `cohort` from the duration or the dates that `settings` name.

    With `saved_label`, use its causes. Without it, raise `InputError` if a horizon has too little
    follow-up or a cause has too few events.
    """
    read_times = read_durations if settings.duration else read_event_dates
    times = read_times(cohort, name, settings, saved_label.classes if saved_label else None)
    label = saved_label or Label(name, times.causes, kind=KIND, horizons=settings.horizons)
    y = encode_event_times(times.seconds, times.statuses)
    if not saved_label:
        location = f"{cohort.raw_encounters.source}: the label {name!r}"
        if (y == UNKNOWN).all():
            reasons = (f" {n:,} unknown: {text}." for text, n in times.unknown_counts.items() if n)
            raise InputError(f"{location} has no value in {len(y):,} encounters.{''.join(reasons)}")
        _check_follow_up(label, y[y != UNKNOWN], location)
        _check_event_counts(label, settings, y, location)
    horizon, is_known = parse_horizons(label.horizons)[-1], y != UNKNOWN
    scores = np.zeros(len(y))
    scores[is_known] = compute_censoring_scores(
        cohort.variables.filter(is_known) if cohort.variables.width else cohort.variables,
        times.seconds[is_known].clip(max=horizon),
        compute_states(y[is_known], horizon) == UNKNOWN,
    )
    return LabelColumn(label, y, times.unknown_counts, times.known_at, censoring_scores=scores)


def _check_follow_up(label: Label, y: np.ndarray, location: str) -> None:
    for horizon, seconds in zip(label.horizons, parse_horizons(label.horizons), strict=True):
        states = compute_states(y, seconds)
        followed_count, censored_count = (int((states == s).sum()) for s in (NO_EVENT, UNKNOWN))
        min_count = _MIN_FOLLOWED_FRACTION * (followed_count + censored_count)
        if followed_count <= min(min_count, _SUFFICIENT_FOLLOWED_COUNT):
            raise InputError(
                f"{location} has the horizon {horizon!r}, which is beyond nearly all follow-up: of "
                f"{len(y):,} encounters, {followed_count:,} are followed that long without an "
                f"event, and {censored_count:,} are censored earlier. Shorten "
                f"task.label.{label.name}.horizons, and check the unit of the times."
            )


def _check_event_counts(
    label: Label, settings: LabelSettings, y: np.ndarray, location: str
) -> None:
    states = compute_states(y, parse_horizons(label.horizons)[-1])
    # A competing event from dates is not what the study asks for, and may be rare.
    for status, cause in enumerate(label.classes[: None if settings.duration else 1], start=1):
        if (event_count := int((states == status).sum())) < MIN_EVENT_COUNT:
            hint = "Use more data or a longer horizon."
            if settings.duration and len(label.classes) > 1:
                hint = (
                    "Correct its spelling, merge it with another cause under [data.derive], or "
                    f"list it in task.label.{label.name}.censored."
                )
            raise InputError(
                f"{location} has too few events of the cause {cause!r}: {event_count} by "
                f"{label.horizons[-1]}, and a model needs at least {MIN_EVENT_COUNT}. {hint}"
            )
