"""Labels made from dates: whether an event occurs between the prediction time and a horizon."""

from dataclasses import replace
from datetime import datetime, timedelta

import polars as pl

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.column_names import normalize_column_name
from chartfuse.cohort.faults import InvalidChartsError, emit_warning
from chartfuse.cohort.raw_encounter_table import RawEncounterTable, SourceEncounters
from chartfuse.labels.episodes import link_episodes
from chartfuse.labels.event_times import EventTimes
from chartfuse.labels.follow_up import (
    find_extract_end,
    find_last_date,
    find_placeholders,
    is_last_contact_before_event,
)
from chartfuse.labels.settings import LabelSettings
from chartfuse.labels.targets import UNKNOWN, Label, LabelColumn
from chartfuse.parsing.conventions import InvalidCellError
from chartfuse.parsing.durations import DURATION_HINT, parse_duration
from chartfuse.parsing.text import YES
from chartfuse.parsing.times import TIME, Times, read_times
from chartfuse.runtime.errors import InputError

READMISSION = "readmission"
FOLLOW_UP, _COMPLETE = "follow_up_until", "complete"
_DEATH_COLUMNS = (
    "death", "death_date", "death_datetime", "death_time", "date_of_death", "deathdate",
    "deathtime", "dod", "died_at", "died_on", "deceased_date", "date_deces", "date_décès",
)  # fmt: skip
_MIMIC_FOLLOW_UP = timedelta(days=365)
_MISTYPED_YEAR_GAP = timedelta(days=10 * 365)
_CENSORED = "lost to follow-up before the horizon, and accounted for by weights"


def read_event_indicator(cohort: Cohort, label: Label, settings: LabelSettings) -> LabelColumn:
    """Return `label` for `cohort`: 1 if the event of `settings` occurred by the horizon, else 0.

    An encounter whose horizon is after the end of the extract is unknown regardless of its outcome.
    If its own follow-up ends earlier, it is censored. A competing event gives 0.
    """
    dates, _ = _read_label_dates(cohort, settings, f"task.label.{label.name}")
    time, horizon, until, outcome = map(pl.col, ("time", "horizon", "until", "outcome"))
    stop = pl.min_horizontal(outcome, horizon)
    is_truncated = until.is_null() | (horizon > pl.col("extract_end"))
    reasons = _list_unknown_reasons({"follow-up ends before the horizon": is_truncated})
    reasons[_CENSORED] = until < stop
    is_known = pl.col("reason").is_null() & time.is_not_null()
    is_censored = pl.col("reason").eq_missing(_CENSORED)
    days = (pl.min_horizontal(stop, until) - time).dt.total_microseconds().clip(0) / 86_400e6
    result = _add_first_reason(dates, reasons).select(
        "reason",
        y=pl.when(is_known)
        .then((pl.col("event") <= horizon).fill_null(False).cast(pl.Int64))
        .otherwise(UNKNOWN),
        days=pl.when(is_known | is_censored).then(days),
        censored=is_censored,
        reached_horizon=is_known & (stop == horizon),
    )
    return LabelColumn(
        label,
        result["y"].to_numpy(),
        _count_reasons(result, reasons),
        dates["horizon"].to_numpy(),
        result.select("days", "censored", "reached_horizon"),
    )


def read_event_dates(
    cohort: Cohort, name: str, settings: LabelSettings, saved_causes: tuple[str, ...] | None
) -> EventTimes:
    """Read the label `name` of `cohort` as the time to the first of the events of `settings`.

    The causes are the event and any competing event, or else `saved_causes`. Follow-up is cut at
    the last horizon, so that a target depends on nothing after it is known.
    """
    key = f"task.label.{name}"
    last_horizon = settings.model_copy(update={"horizon": settings.horizons[-1]})
    dates, settings = _read_label_dates(cohort, last_horizon, key)
    names = (" or ".join(columns) for columns in (settings.event, settings.competing) if columns)
    causes = saved_causes or tuple(names)
    time, horizon, until, outcome = map(pl.col, ("time", "horizon", "until", "outcome"))
    end = pl.min_horizontal(until, horizon)
    # A competing event that the saved model lacks can only end the follow-up.
    cause = pl.when(pl.col("event").is_not_null()).then(1).otherwise(2 if causes[1:] else 0)
    reasons = _list_unknown_reasons({"the end of follow-up is not known": until.is_null()})
    is_known = pl.col("reason").is_null() & time.is_not_null()
    dates = _add_first_reason(dates, reasons)
    _warn_of_late_events(dates.filter(is_known, outcome <= horizon), key)
    result = dates.select(
        seconds=(pl.min_horizontal(outcome, end) - time).dt.total_seconds().clip(0).fill_null(0),
        status=pl.when(~is_known).then(UNKNOWN).when(outcome <= end).then(cause).otherwise(0),
    )
    return EventTimes(
        causes,
        result["seconds"].to_numpy(),
        result["status"].to_numpy(),
        _count_reasons(dates, reasons),
        dates["horizon"].to_numpy(),
    )


def _read_label_dates(
    cohort: Cohort, settings: LabelSettings, key: str
) -> tuple[pl.DataFrame, LabelSettings]:
    """Return `_read_dates` for the rows of `cohort`, and `settings` with its default columns."""
    if cohort.source_encounters.encounters["time"].is_null().all():
        raise InputError(f"{key} is made from dates, so the study needs a time under [data].")
    _check_mimic_horizon(cohort, settings, key)
    settings = _resolve_columns(cohort.source_encounters, settings, key)
    dates = _read_dates(_validate_times(cohort, settings, key), settings, key)
    dates = dates[cohort.source_indices]
    if cohort.is_repeated:
        dates = _add_prediction_times(dates, cohort.encounters["time"], settings)
    return dates, settings


def read_outcome_times(cohort: Cohort, name: str, settings: LabelSettings) -> pl.Series:
    """Return when the event of the label `name` occurred in each row of `cohort`, or null."""
    return _read_label_dates(cohort, settings, f"task.label.{name}")[0]["event"]


def _add_prediction_times(
    dates: pl.DataFrame, times: pl.Series, settings: LabelSettings
) -> pl.DataFrame:
    """Return `dates` with the columns that depend on the prediction `times`."""
    time, length = pl.col("time"), parse_duration(str(settings.horizon))
    return dates.with_columns(time=times).with_columns(
        horizon=pl.col("horizon") if length is None else time + length,
        # A death dated on the day of discharge is a death in hospital: too late to predict.
        is_past=(pl.col("recorded") < time) | (pl.col("recorded_end") <= time),
        is_transfer=time.is_between("transfer_start", "transfer_end", "left").fill_null(False),
    )


def _list_unknown_reasons(follow_up_reasons: dict[str, pl.Expr]) -> dict[str, pl.Expr]:
    """Return the conditions that make a label unknown, with `follow_up_reasons`, by precedence."""
    event, horizon = pl.col("event"), pl.col("horizon")
    last_date = pl.max_horizontal("last_record", "extract_end")
    is_mistyped = (event > last_date + _MISTYPED_YEAR_GAP) & event.is_unique()
    return {
        "the event, or death, was not after the prediction time": pl.col("is_past"),
        "the event has no date": pl.col("is_undated"),
        "the episode of care continues in another stay": pl.col("is_transfer"),
        "the horizon is not known": horizon.is_null(),
        "the horizon ended before the prediction time": horizon <= pl.col("time"),
        **follow_up_reasons,
        "the event's date is over 10 years after all others": is_mistyped,
    }


def _add_first_reason(dates: pl.DataFrame, reasons: dict[str, pl.Expr]) -> pl.DataFrame:
    matches = (pl.when(test).then(pl.lit(text)) for text, test in reasons.items())
    return dates.with_columns(reason=pl.coalesce(matches))


def _count_reasons(dates: pl.DataFrame, reasons: dict[str, pl.Expr]) -> dict[str, int]:
    return {text: int((dates["reason"] == text).sum()) for text in reasons}


def _warn_of_late_events(events: pl.DataFrame, key: str) -> None:
    """Say what becomes of the `events` that are dated after their stated end of follow-up."""
    outcome = pl.col("outcome")
    events = events.filter(outcome.dt.date() > pl.col("stated_until").dt.date())
    censored_count = len(events.filter(outcome > pl.col("until")))
    treatments = {
        "They are censored at that end, and their events do not count.": censored_count,
        "Their events count, because the end of follow-up is often just before the event, as a "
        "last visit is.": len(events) - censored_count,
    }
    for treatment, count in treatments.items():
        if count:
            emit_warning(
                f"{key}: {count:,} encounter(s) have an event after the end of follow-up in "
                f"{FOLLOW_UP}. {treatment}"
            )


def _check_mimic_horizon(cohort: Cohort, settings: LabelSettings, key: str) -> None:
    length = parse_duration(str(settings.horizon))
    is_mimic = cohort.layout.get("format") == "mimic-iv" and not settings.follow_up_until
    if is_mimic and length is not None and length > _MIMIC_FOLLOW_UP:
        raise InputError(
            f"{key}.horizon is {settings.horizon!r}, but MIMIC-IV follows a patient for only 365 "
            "days after the last discharge. Only readmitted patients are followed for longer, so "
            f'the risk would be biased. Set horizon to "365d" or less, or give {key}.{FOLLOW_UP}.'
        )


def _resolve_columns(source: SourceEncounters, settings: LabelSettings, key: str) -> LabelSettings:
    """Return `settings` with the default columns that `source` has filled in."""
    table, competing = source.raw_encounters, settings.competing
    if source.uses_offsets:
        if not settings.follow_up_until:
            raise InputError(
                f"{key}: offsets do not show when the extract ends. Add {FOLLOW_UP} = "
                f'"{_COMPLETE}" if a blank event never happened, or else the end of each follow-up '
                f'as {FOLLOW_UP} = {{ column = "...", unit = "h" }}.'
            )
        return settings  # The default columns have no unit.
    if competing is None:
        competing = ()
        if not any(normalize_column_name(event) in _DEATH_COLUMNS for event in settings.event):
            competing = tuple(name for name in _DEATH_COLUMNS if _has_times(table, name, key))[:1]
    defaults = {
        "competing": competing,
        "end": settings.end or ("end" if table.has_column("end") else None),
        FOLLOW_UP: settings.follow_up_until or (FOLLOW_UP if table.has_column(FOLLOW_UP) else None),
    }
    return settings.model_copy(update=defaults)


def _has_times(table: RawEncounterTable, column: str, key: str) -> bool:
    """Whether `column` exists and holds times. A column named `death` may hold a 0/1 flag."""
    return table.has_column(column) and bool(
        table.get_cells(column, key).cast(pl.String).str.contains(r"\d{4}|\d\W\d\d?\W\d").any()
    )


def _ends_with_episode(table: RawEncounterTable, settings: LabelSettings, key: str) -> bool:
    """Whether the horizon is the end of the stay, which a transfer postpones."""
    is_end = normalize_column_name(str(settings.horizon)) == normalize_column_name(
        settings.end or ""
    )
    return is_end and _has_times(table, settings.start, key)


def _validate_times(cohort: Cohort, settings: LabelSettings, key: str) -> SourceEncounters:
    """A label can depend on the patient's other encounters, so one invalid date affects all."""
    source = cohort.source_encounters
    table, patients = source.raw_encounters, source.encounters["patient"]
    causes: dict[str, str] = {}
    columns = [
        *settings.event,
        *(settings.competing or ()),
        settings.horizon,
        settings.follow_up_until,
    ]
    if READMISSION in settings.event or _ends_with_episode(table, settings, key):
        columns += [settings.start, settings.end]
    dated = [name for name in columns if name and name not in (*settings.units, _COMPLETE)]
    for column in filter(table.has_column, dated):
        table, row_errors = table.clear_invalid_times(column, key)
        causes |= {patients[index]: cause for index, cause in row_errors.items()}
    if READMISSION in settings.event:  # The prediction time may have been an admission's start.
        faulty = source.encounters.filter(pl.col("id").is_in(list(source.faults)))
        causes |= {
            patient: source.faults[encounter] for encounter, patient, _ in faulty.iter_rows()
        }
    invalid = cohort.encounters.filter(pl.col("patient").is_in(list(causes)))
    if len(invalid):
        raise InvalidChartsError(
            {encounter: causes[patient] for encounter, patient, *_ in invalid.iter_rows()}
        )
    return replace(source, raw_encounters=table)


def _read_dates(source: SourceEncounters, settings: LabelSettings, key: str) -> pl.DataFrame:
    """Return, for each row of `source`, the times and masks that determine its label."""
    table, time = source.raw_encounters, source.encounters["time"]
    has_readmissions = READMISSION in settings.event and not table.has_column(READMISSION)
    columns = [name for name in settings.event if name != READMISSION or not has_readmissions]
    events = [_read_times(source, settings, name, f"{key}.event") for name in columns]
    competing = [
        _read_times(source, settings, name, f"{key}.competing") for name in settings.competing or ()
    ]
    recorded = _find_earliest([*events, *competing], len(time))
    horizon = _read_horizon(source, settings, f"{key}.horizon")
    is_undated = pl.repeat(False, len(time), eager=True)
    transfer_start = transfer_end = time.clear(len(time))
    for name in settings.event:
        if table.has_column(f"{name}_undated"):
            is_undated |= table.evaluate_condition(f'"{name}_undated" = 1', key)
    if has_readmissions or _ends_with_episode(table, settings, key):
        stays = _read_stays(source, settings, key)
        episodes = link_episodes(stays, parse_duration(settings.episode_gap) or timedelta())
        if has_readmissions:
            events.append(episodes["readmission"])
            transfer_start = stays["end"]
            transfer_end = episodes["episode_end"].zip_with(episodes["is_continued"], transfer_end)
        else:
            horizon = episodes["episode_end"].zip_with(episodes["is_continued"], horizon)
    event = Times(_find_earliest(events, len(time)), None).earliest
    competing_time = _find_earliest(competing, len(time))
    dates = pl.DataFrame(
        {
            "horizon": horizon,
            "event": event.set((event > competing_time).fill_null(False), None),
            "outcome": _find_earliest([event, Times(competing_time, None).earliest], len(time)),
            "recorded": Times(recorded, None).earliest,
            "recorded_end": recorded,
            "is_undated": is_undated,
            "transfer_start": transfer_start,
            "transfer_end": transfer_end,
        }
    )
    dates = _add_prediction_times(dates, time, settings)
    dates = dates.with_columns(last_record=find_extract_end(time, event))
    return _add_follow_up(dates, source, settings, f"{key}.{FOLLOW_UP}")


def _find_earliest(columns: list[pl.Series], row_count: int) -> pl.Series:
    nulls = pl.repeat(None, row_count, dtype=TIME, eager=True)
    frame = pl.DataFrame({str(index): times for index, times in enumerate([nulls, *columns])})
    return frame.min_horizontal()


def _read_times(
    source: SourceEncounters, settings: LabelSettings, column: str, key: str
) -> pl.Series:
    """Return the times of `column`, null where it holds a placeholder."""
    times = source.read_times(column, settings.units.get(column), key).values
    if column in settings.units:
        return times
    return times.set(find_placeholders(times, source.encounters["time"]), None)


def _read_horizon(source: SourceEncounters, settings: LabelSettings, key: str) -> pl.Series:
    horizon = str(settings.horizon)
    if (length := parse_duration(horizon)) is not None:
        return source.encounters["time"] + length
    if horizon[:1].isdigit():
        raise InputError(f"{key} must be {DURATION_HINT}, or a column of times.")
    return _read_times(source, settings, horizon, key)


def _read_stays(source: SourceEncounters, settings: LabelSettings, key: str) -> pl.DataFrame:
    """Return the columns that `link_episodes` takes. Without `end`, the prediction time is used."""
    table = source.raw_encounters

    def read_flag(column: str, *, default: bool) -> pl.Series:
        if not table.has_column(column):
            return pl.repeat(default, len(table), eager=True)
        words = table.read_text(column, key).str.to_lowercase().str.strip_suffix(".0")
        return words.is_in(YES).fill_null(False)

    inpatient = read_flag("inpatient", default=True)
    return source.encounters.with_columns(
        start=_read_times(source, settings, settings.start, f"{key}.start"),
        end=_read_times(source, settings, settings.end, f"{key}.end")
        if settings.end
        else pl.col("time"),
        inpatient=inpatient,
        eligible=table.evaluate_condition(settings.among, f"{key}.among")
        if settings.among
        else inpatient,
        planned=False if settings.among else read_flag("planned", default=False),
    )


def _add_follow_up(
    dates: pl.DataFrame, source: SourceEncounters, settings: LabelSettings, key: str
) -> pl.DataFrame:
    """Add `until`, the end of each row's follow-up, and `extract_end`, the end of all.

    `stated_until` is `until` before an event extends it.
    """
    until = settings.follow_up_until
    if until == _COMPLETE or until in settings.units:  # No calendar limits the follow-up.
        never = pl.lit(datetime.max, TIME)
        end = never if until == _COMPLETE else pl.lit(_read_times(source, settings, until, key))
        return dates.with_columns(until=end, stated_until=end, extract_end=never)
    if until and not until[:1].isdigit():
        return _add_follow_up_column(dates, source.read_times(until, None, key).values)
    if until:
        try:
            end = pl.lit(
                read_times(pl.Series([until]), source.raw_encounters.conventions).values[0], TIME
            )
        except InvalidCellError as error:
            raise InputError(f"{key}: {error.value!r} {error.cause}") from None
    else:
        # A horizon that is a recorded time, such as the end of the stay, has passed.
        end = pl.col("last_record" if parse_duration(str(settings.horizon)) else "horizon")
    return dates.with_columns(until=end, stated_until=end, extract_end=end)


def _add_follow_up_column(dates: pl.DataFrame, until: pl.Series) -> pl.DataFrame:
    is_placeholder = find_placeholders(until, dates["time"])
    is_open = is_placeholder & (until > dates["time"]).fill_null(False)
    contacts = until.set(is_placeholder, None)
    last_time = dates["time"].drop_nulls().to_numpy().max()
    # An end that is too late is harmless here, since the weights account for staggered entry.
    limit = find_last_date(contacts, floor=last_time, min_gap_days=_MISTYPED_YEAR_GAP.days)
    end = pl.lit(contacts).filter(pl.lit(contacts) <= pl.lit(limit, TIME)).max()
    if is_open.any():
        end = pl.max_horizontal(end, "last_record")
    dates = dates.with_columns(
        extract_end=end, until=pl.when(is_open).then(end).otherwise(contacts)
    )
    recorded, is_blank = pl.col("recorded"), pl.col("until").is_null()
    # Some extracts give a last contact for survivors only.
    is_survivors_only = (is_blank.filter(recorded.is_not_null()).mean() > 0.5) & (
        is_blank.filter(recorded.is_null()).mean() < 0.5
    )
    is_truncated = is_last_contact_before_event(dates.with_columns(outcome=recorded))
    is_extended = pl.when(is_blank).then(is_survivors_only).otherwise(is_truncated)
    # A contact with no time of day that is stored as midnight still covers its day.
    is_same_day = pl.col("until").dt.date() == pl.col("outcome").dt.date()
    return dates.with_columns(
        stated_until="until",
        until=pl.when(is_same_day)
        .then(pl.max_horizontal("until", "outcome"))
        .when(is_extended)
        .then(pl.max_horizontal("until", recorded))
        .otherwise("until"),
    )
