"""Variables that measure time after the prediction, such as a length of stay or of follow-up."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.cohort.sql.expressions import are_mostly_dates
from chartfuse.diagnostics import column_names
from chartfuse.diagnostics.signals import Contrast
from chartfuse.parsing.conventions import LINE_COLUMN, Conventions
from chartfuse.parsing.times import TIME, read_valid_times
from chartfuse.runtime.errors import InputError

_MIN_ROW_COUNT = 20
_MIN_CORRELATION = 0.85
"""Below 1, because a stay in calendar days only approximates the difference of two times."""
_END_OF_STAY_TIME = r"(\w+_)?(end(ed)?|stop|out_?time|left|depart\w*)(_\w+)?"


def find_future_variables(
    cohort: Cohort, contrasts: Sequence[Contrast]
) -> Iterator[tuple[str, str]]:
    """Yield the name of each variable that is not known at the prediction time, and the reason.

    Args:
        cohort: Its encounters table supplies the dates that the variables are compared with.
        contrasts: The labels of the rows of `cohort`.
    """
    intervals = _compute_future_intervals(cohort)
    for values in cohort.variables:
        reason = None
        if values.dtype.is_numeric():
            reason = _match_interval(values, intervals) or _match_duration(values, contrasts)
        if reason := reason or explain_future_name(values.name, cohort):
            yield values.name, reason


def explain_future_name(name: str, cohort: Cohort) -> str | None:
    """Return why the column `name` is unknown at the prediction time of `cohort`, or None."""
    if column_names.is_outcome_name(name):
        return "by its name, known only afterwards"
    if column_names.is_end_of_stay_name(name) and not _is_predicted_at_discharge(cohort):
        return "by its name, known only once the stay has ended"
    return None


def read_times_leniently(cells: pl.Series, conventions: Conventions) -> pl.Series:
    """Return `cells` as times, for comparing columns. What cannot be read is null, not an error."""
    frame = pl.DataFrame({"time": cells, LINE_COLUMN: range(len(cells))})
    for attempt in (conventions, replace(conventions, day_first=True)):
        try:
            return read_valid_times(frame, "time", attempt, "")[0].values
        except InputError:
            continue
    return pl.repeat(None, len(cells), dtype=TIME, eager=True)


def _is_predicted_at_discharge(cohort: Cohort) -> bool:
    time = cohort.layout.get("time") or {}
    column = time.get("column", "")
    is_end = column_names.is_end_of_stay_name(column) or column_names.matches_name(
        column, _END_OF_STAY_TIME
    )
    return is_end and not time.get("offset", "").startswith("-")


def _compute_future_intervals(cohort: Cohort) -> dict[str, pl.Series]:
    """Return the time until each date column that is mostly later than the prediction time."""
    dates = {
        cells.name: read_times_leniently(cells, cohort.raw_encounters.conventions)
        for cells in cohort.columns
        if are_mostly_dates(cells.drop_nulls().head(200))
        and not column_names.matches_name(cells.name, column_names.BIRTH_NAME)
    }
    starts = [cohort.encounters["time"]]
    # Without a prediction time that is a date, any date can be the encounter's start.
    if cohort.uses_offsets or not starts[0].count():
        starts = [times for name, times in dates.items() if not column_names.is_history_name(name)]
    intervals = {}
    for name, times in dates.items():
        # The day alone is compared, since a date without a clock is read as the end of its day.
        earlier_starts = [
            start_times
            for start_times in starts
            if 4 * (times.dt.date() > start_times.dt.date()).sum() > times.count()
        ]
        if earlier_starts:
            start = max(
                earlier_starts,
                key=lambda start_times: float(start_times.to_physical().median() or 0),  # type: ignore[arg-type]
            )
            intervals[name] = (times - start).to_physical()
    return intervals


def _match_interval(values: pl.Series, intervals: dict[str, pl.Series]) -> str | None:
    for name, interval in intervals.items():
        pairs = pl.DataFrame({"value": values, "interval": interval}).drop_nulls()
        if len(pairs) >= _MIN_ROW_COUNT and pairs["value"].n_unique() > 2:
            correlation = pairs.select(pl.corr("value", "interval", method="spearman")).item()
            if correlation >= _MIN_CORRELATION:
                return f"it measures the time until {name!r}, which is after the prediction"
    return None


def _match_duration(values: pl.Series, contrasts: Sequence[Contrast]) -> str | None:
    name, non_null = values.name, values.drop_nulls()
    if column_names.is_history_name(name) or non_null.n_unique() <= 2:
        return None
    if column_names.matches_name(name, r"\w*offset\w*") and 2 * (non_null > 0).sum() > len(
        non_null
    ):
        return "its values are offsets after the start of the encounter"
    if 50 * (non_null < 0).sum() > len(non_null):
        return None
    if column_names.is_bare_duration_name(name):
        return "a duration with no stated start, which is usually the follow-up or the stay"
    if any(_is_follow_up(values, contrast) for contrast in contrasts if contrast.is_event):
        return "it behaves like a follow-up time, which the outcome ends"
    return None


def _is_follow_up(values: pl.Series, contrast: Contrast) -> bool:
    """Return whether `values` start near zero and are shorter for cases, like a time to event."""
    rows = contrast.rows.with_columns(value=values.gather(contrast.rows["row"])).drop_nulls()
    cases, controls = (rows.filter(case=is_case)["value"].to_numpy() for is_case in (True, False))
    if min(len(cases), len(controls), rows["value"].n_unique()) < _MIN_ROW_COUNT:
        return False
    if cases.min() > 0.1 * np.median(controls):
        return False
    # Administrative censoring: controls reach the end of follow-up, and cases do not.
    if np.mean(controls == controls.max()) >= 0.3 and np.mean(cases >= controls.max()) <= 0.02:
        return True
    # Staggered entry: the shortest times are nearly all events.
    cutoff = np.quantile(cases, 1 / 3)
    case_rate, control_rate = np.mean(cases <= cutoff), np.mean(controls <= cutoff)
    likelihood_ratio = case_rate / max(control_rate, 0.5 / len(controls))
    odds = likelihood_ratio * contrast.prevalence / (1 - contrast.prevalence)
    return bool(case_rate * len(cases) >= _MIN_ROW_COUNT and likelihood_ratio >= 15 and odds >= 6)
