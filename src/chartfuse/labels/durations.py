"""Times to an event that are read from a column of durations and a column of statuses."""

import numpy as np
import polars as pl

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.faults import InvalidChartsError, emit_warning
from chartfuse.labels.cells import clear_missing_markers
from chartfuse.labels.event_times import EventTimes
from chartfuse.labels.settings import LabelSettings
from chartfuse.labels.targets import UNKNOWN
from chartfuse.parsing.offsets import OFFSET_ORIGIN, read_offsets
from chartfuse.parsing.text import NO, YES, read_short_text
from chartfuse.readers.settings import OffsetColumn
from chartfuse.runtime.errors import InputError, quote_cell, suggest_name

MAX_CAUSES = 10


def read_durations(
    cohort: Cohort, name: str, settings: LabelSettings, saved_causes: tuple[str, ...] | None
) -> EventTimes:
    """Read the label `name` of `cohort` from the `duration` and `status` of `settings`.

    `saved_causes` are those of a fitted model. A blank duration or status is unknown. A negative
    duration, or a status that is not in `saved_causes`, raises `InvalidChartsError`.
    """
    assert settings.duration  # `LabelSettings` requires it together with `status`.
    key = f"task.label.{name}"
    if cohort.is_repeated:
        raise InputError(
            f"{key}.duration counts from one prediction time, and data.time repeats predictions. "
            f'Give the time of the event instead: event = {{ column = "...", unit = "d" }}.'
        )
    seconds, errors = _read_seconds(cohort, settings.duration, f"{key}.duration")
    cells = cohort.raw_encounters.get_cells(str(settings.status), f"{key}.status")
    location = f"{cohort.raw_encounters.source}: the status {cells.name!r}"
    words = read_short_text(cells).str.replace(r"^(-?\d+)[.,]0+$", "$1")
    words = clear_missing_markers(words, [*settings.censored, *(saved_causes or ())])
    causes = saved_causes or _infer_causes(words, settings, location, key)
    codes = {_normalize_status(cause): code for code, cause in enumerate(causes, start=1)}
    codes |= dict.fromkeys(_list_censored(settings), 0)
    statuses = words.replace_strict(
        {word: codes.get(_normalize_status(word)) for word in words.drop_nulls().unique()},
        default=None,
        return_dtype=pl.Int64,
    )
    for index in (words.is_not_null() & statuses.is_null()).arg_true():
        errors[index] = (
            f"{location} has the value {quote_cell(words[index])}, which is neither a cause of the "
            f"model nor in {key}.censored. {suggest_name(words[index], causes)}"
        )
    if errors:
        ids = cohort.encounters["id"]
        raise InvalidChartsError({ids[index]: errors[index] for index in sorted(errors)})
    is_blank = (seconds.is_null() | statuses.is_null()).to_numpy()
    return EventTimes(
        causes,
        seconds.fill_null(0).to_numpy(),
        np.where(is_blank, UNKNOWN, statuses.fill_null(0).to_numpy()),
        {"blank duration or status": int(is_blank.sum())},
    )


def _read_seconds(
    cohort: Cohort, duration: OffsetColumn, key: str
) -> tuple[pl.Series, dict[int, str]]:
    """Return the durations, null where blank, and the errors by row index."""
    table = cohort.raw_encounters
    cells = table.get_cells(duration.column, key)
    times, errors = read_offsets(
        table.frame, cells.name, table.conventions, table.source, unit=duration.unit
    )
    seconds = (times.values - OFFSET_ORIGIN).dt.total_seconds()
    return seconds, errors | {
        index: f"{table.source}: the duration {cells.name!r} is negative "
        f"({quote_cell(str(cells[index]))}). A duration runs from the prediction time to the "
        "event or to censoring. Correct the cell, or leave it blank."
        for index in (seconds < 0).arg_true()
    }


def _normalize_status(word: str) -> str:
    """Return one spelling for `word` in any case, and for all synonyms of yes and of no."""
    word = word.casefold()
    return "1" if word in YES else "0" if word in NO else word


def _list_censored(settings: LabelSettings) -> set[str]:
    return {*map(_normalize_status, settings.censored or ("0",))}


def _infer_causes(
    words: pl.Series, settings: LabelSettings, location: str, key: str
) -> tuple[str, ...]:
    """Return the most frequent spelling of each status in `words` that is not censored, sorted."""
    spellings: dict[str, str] = {}
    counts = words.drop_nulls().alias("status").value_counts()
    for word in counts.sort("count", "status", descending=[True, False])["status"]:
        spellings.setdefault(_normalize_status(word), word)
    censored = _list_censored(settings)
    causes = [spellings[status] for status in sorted(spellings) if status not in censored]
    if len(causes) > MAX_CAUSES:
        raise InputError(
            f"{location} has {len(causes):,} causes, and the limit is {MAX_CAUSES}. Check "
            f"{key}.status, or merge causes under [data.derive]."
        )
    values = ", ".join(map(quote_cell, causes))
    if spellings and not causes:
        raise InputError(f"{location} is censored in every encounter, so there is no event.")
    if causes and censored.isdisjoint(spellings):
        if settings.censored:
            emit_warning(
                f"{location} never has a value in {key}.censored, so each of {values} is a cause."
            )
        elif "censored" not in settings.model_fields_set and set(spellings) != {"1"}:
            raise InputError(
                f"{location} has the values {values}. Say which one means no event: "
                f'censored = "..." under [{key}], or censored = [] if each is a cause.'
            )
    return tuple(causes)
