"""Recognizing a duration with a status, and choosing the horizons at which to predict it."""

from datetime import timedelta
from typing import Any

import polars as pl

from chartfuse.diagnostics.column_names import is_history_name, normalize_name
from chartfuse.parsing.durations import parse_duration, parse_unit
from chartfuse.parsing.text import NO, YES, read_non_null_text
from chartfuse.readers.settings import OffsetColumn
from chartfuse.study.commands.init.columns import SourceColumn
from chartfuse.study.commands.init.draft import StudyDraft
from chartfuse.study.commands.init.offsets import find_unit

_KEYS = {"duration", "status", "censored", "horizons"}
_DURATION_WORDS = {"time", "duration", "futime", "tte", "survtime", "followup", "follow", "fu"}
_GENERIC_WORDS = {
    *_DURATION_WORDS,
    *("up", "to", "of", "in", "or", "until", "total", "last", "observed", "obs", "overall"),
    *("event", "status", "fustat", "outcome", "cause", "indicator", "censor", "censored", "cens"),
    *("censoring", "survival", "surv"),
}
"""Words that do not say which event a duration or a status is about."""
_DEATH_WORDS = {"death", "died", "dead", "deceased", "mortality", "vital", "os"}
_AMBIGUOUS_NAME = r"month|day|(year|week|hour|minute)s?|hrs?|yrs?|min|[a-z]|\w+_of_(day|week|year)"
"""Such a column may be a part of a date, an age or a heart rate."""
_CENSORED_VALUE = r"(0:)?(censored|censor|censuré|alive|living|event[ _-]free|no event|none)"
_MAX_STATUS_VALUES, _MIN_DISTINCT_DURATIONS = 6, 11
_HORIZONS = ("6h", "24h", "3d", "7d", "30d", "90d", "180d", "1y", "2y", "5y", "10y", "15y")
_HORIZON_COUNT = 3
_MIN_FRACTION = 0.1
"""At a horizon, this fraction of the encounters is still followed, and of the events is past."""


def draft_time_to_event(
    draft: StudyDraft, labels: list[str], columns: list[SourceColumn]
) -> list[str]:
    """Define in `draft` each of `labels` that is a status with a duration, or the reverse.

    `columns` are those of the encounters table. The result is `labels` without any duration whose
    status is a label too. The user's overrides of such a label are merged with the inferred keys.
    """
    overrides, merged = draft.overrides.get("task", {}).get("label"), set()
    pairs = [
        (status, duration, censored)
        for status in columns
        if (censored := _find_censored_value(status)) is not None
        for duration in columns
        if {status.name, duration.name} & {*labels} and _is_duration_of(duration, status)
    ]
    for name in labels:
        matches = [pair for pair in pairs if name in (pair[0].name, pair[1].name)]
        stated = overrides.get(name, {}) if isinstance(overrides, dict) else overrides or {}
        if len(matches) != 1 or overrides == {} or not _can_complete(stated):
            continue
        status, duration, censored = matches[0]
        if name == duration.name and status.name in labels:
            merged.add(name)
            continue
        stated_duration = stated.get("duration", {})
        known_unit = stated_duration.get("unit") or find_unit(duration.name)
        source = {"column": duration.name, "unit": known_unit or _guess_unit(duration.numbers)}
        unit = OffsetColumn.parse(source | stated_duration, f"--set task.label.{name}").unit
        is_event = status.cells.str.strip_chars().str.to_lowercase() != censored.lower()
        if not (horizons := _choose_horizons(duration.numbers, is_event, unit)):
            continue
        settings = {"duration": source, "status": status.name, "censored": censored}
        settings |= {"horizons": horizons} | stated | {"duration": source | stated_duration}
        reason = (
            f"{status.name!r} and {duration.name!r} are read as a time to an event. To predict "
            f"{name!r} as it is, remove this key."
        )
        if not known_unit:
            reason += (
                " THE UNIT IS A GUESS from the size of the durations. If it is wrong, correct it "
                "and the horizons."
            )
        draft.set_label(name, settings, reason)
        if overrides:  # an overridden key is written without its comment
            overrides[name] = settings
            draft.add_comments("task", reason)
    return [name for name in labels if name not in merged]


def _can_complete(stated: Any) -> bool:
    """Return whether the user's `stated` keys of a label are all those of a time to an event."""
    return (
        isinstance(stated, dict)
        and stated.keys() <= _KEYS
        and isinstance(stated.get("duration", {}), dict)
    )


def _find_censored_value(status: SourceColumn) -> str | None:
    """Return the value of `status` that means no event, or None if it is not such a status."""
    values = {
        value.lower(): value for value in read_non_null_text(status.cells).drop_nulls().unique()
    }
    if not 2 <= len(values) <= _MAX_STATUS_VALUES:
        return None
    spellings = pl.Series(list(values))
    matches = spellings.filter(spellings.str.contains(f"^(?:{_CENSORED_VALUE})$")).to_list()
    if not matches and status.matches_name(r"(is_)?censored"):
        matches = [value for value in values if value in YES]
    elif not matches and not status.matches_name(r"\w*(cens|surviv|alive)\w*(?<!status)"):
        # In a column such as `censor` or `alive`, 0 may stand for the event.
        matches = [value for value in values if value.removesuffix(".0") in NO]
    return values[matches[0]] if len(matches) == 1 else None


def _is_duration_of(duration: SourceColumn, status: SourceColumn) -> bool:
    """Return whether `duration` is the time until the event of `status` or until censoring."""
    words = {*normalize_name(duration.name).split("_")}
    is_named = words & _DURATION_WORDS or any(map(_is_unit_word, words))
    if not is_named or duration.matches_name(_AMBIGUOUS_NAME):
        return False
    if is_history_name(duration.name) or duration.is_time:
        return False
    subject, status_subject = _get_subject(duration.name), _get_subject(status.name)
    # A duration that names no event belongs to the main outcome, not to `diabetes` or `died_30d`.
    if subject != status_subject and (subject, status_subject) != (set(), {"death"}):
        return False
    numbers = duration.numbers.filter(status.cells.is_not_null())
    return (
        numbers.count() >= 0.9 * len(numbers)
        and 50 * (numbers < 0).sum() <= len(numbers)
        and numbers.n_unique() >= _MIN_DISTINCT_DURATIONS
    )


def _is_unit_word(word: str) -> bool:
    return find_unit(word) is not None


def _get_subject(name: str) -> set[str]:
    """Return the words of the column `name` that say which event it is about."""
    words = {*normalize_name(name).split("_")} - _GENERIC_WORDS
    return {"death" if word in _DEATH_WORDS else word for word in words if not _is_unit_word(word)}


def _guess_unit(durations: pl.Series) -> str:
    """Return the unit in which the longest of `durations` is a usual length of follow-up."""
    longest = durations.drop_nulls().to_numpy().max()
    return "y" if longest <= 25 else "d" if longest > 600 or longest in (28, 30, 90, 365) else "mo"


def _choose_horizons(durations: pl.Series, is_event: pl.Series, unit: str) -> list[str]:
    """Return the latest round horizons that `durations` in `unit` and `is_event` can support."""
    horizons, event_durations = [], durations.filter(is_event)
    for horizon in _HORIZONS:
        if unit == "mo" and horizon.endswith("y"):  # twelve months of 30 days are not a year
            horizon = f"{12 * int(horizon[:-1])}mo"
        length = (parse_duration(horizon) or timedelta()) / parse_unit(unit)
        is_followed = (durations >= length).sum() >= _MIN_FRACTION * durations.count()
        if is_followed and (event_durations <= length).sum() > _MIN_FRACTION * len(event_durations):
            horizons.append(horizon)
    return horizons[-_HORIZON_COUNT:]
