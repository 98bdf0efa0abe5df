"""What a ward asks of repeated predictions: events caught, how early, and how often it alarms."""

from datetime import timedelta

import numpy as np
import polars as pl

from chartfuse.cohort.cohort import Cohort
from chartfuse.evaluation.assessment import Assessment

FLAG_SHARES = (0.01, 0.02, 0.05, 0.1)
"""The shares of predictions that the operating points other than the model's own flag."""
MODEL_POINT = "model"
ALARM_METRICS = ("events_caught", "median_hours_early", "alarms_per_100_days", "true_alarm_share")
ALARM_SCHEMA = pl.Schema(
    dict.fromkeys(("method", "label", "operating_point", "metric"), pl.String())
    | dict.fromkeys(("value", "low", "high"), pl.Float64())
    | dict.fromkeys(("events", "caught"), pl.Int64())
)
_PATIENT_TOTALS = ("events", "caught", "alarms", "true_alarms", "days")


def tabulate_alarms(
    cohort: Cohort,
    assessment: Assessment,
    label: str,
    event_times: pl.Series | None,
    interval: timedelta,
) -> pl.DataFrame:
    """Return the `ALARM_METRICS` of `assessment` for the binary `label`, at each operating point.

    An alarm is a run of consecutive flagged predictions, which are `interval` apart. It is true,
    and catches the event, if it includes a prediction whose label is positive. `event_times` has
    the time of the event for each row of `cohort`, if the label has one.
    """
    result = assessment.labels[label]
    predictions, risks = result.predictions, result.predictions.outputs[:, 1]
    rows = cohort.encounters.select("encounter", "time", event_time=event_times)[result.rows]
    rows = rows.with_columns(
        pl.col("event_time").cast(rows["time"].dtype),
        patient=predictions.patients,
        is_case=predictions.y == 1,
    )
    points = {MODEL_POINT: predictions.decisions == 1} | {
        f"{share:.0%} flagged": risks > np.quantile(risks, 1 - share) for share in FLAG_SHARES
    }
    stays = {
        name: _summarize_stays(rows.with_columns(is_flagged=flags), interval)
        for name, flags in points.items()
    }
    bootstrap = assessment.bootstrap
    blocks = [
        [_compute_metrics(table, weights) for table in stays.values()]
        for weights in (np.ones((bootstrap.patient_count, 1)), *bootstrap.draw_weights())
    ]
    table = []
    for (point, totals), metrics in zip(stays.items(), np.concatenate(blocks, axis=2), strict=True):
        counts = totals["events"].sum(), totals["caught"].sum()
        for name, values in zip(ALARM_METRICS, metrics, strict=True):
            defined = values[1:][np.isfinite(values[1:])]
            limits = np.quantile(defined, [0.025, 0.975]) if len(defined) else (np.nan, np.nan)
            table.append(
                (assessment.held_out.method, label, point, name, values[0], *limits, *counts)
            )
    return pl.DataFrame(table, ALARM_SCHEMA, orient="row").fill_nan(None)


def _summarize_stays(rows: pl.DataFrame, interval: timedelta) -> pl.DataFrame:
    """Return each encounter's `_PATIENT_TOTALS`, and the `hours_early` of its first true alarm."""
    is_flagged, time = pl.col("is_flagged"), pl.col("time")
    is_continued = is_flagged.shift() & (pl.col("encounter") == pl.col("encounter").shift())
    is_onset = is_flagged & ~is_continued.fill_null(False)
    is_true = is_flagged & pl.col("is_case")
    lead_time = (pl.col("event_time") - pl.col("onset")).filter(is_true).first()
    return (
        rows.sort("encounter", "time")
        .with_columns(is_onset=is_onset, onset=pl.when(is_onset).then(time).forward_fill())
        .group_by("encounter")
        .agg(
            pl.first("patient"),
            events=pl.any("is_case"),
            caught=is_true.any(),
            alarms=pl.sum("is_onset"),
            true_alarms=pl.col("onset").filter(is_true).n_unique(),
            days=pl.len() * (interval / timedelta(days=1)),
            hours_early=lead_time.dt.total_seconds() / 3600,
        )
        .sort("hours_early", "encounter")
    )


def _compute_metrics(stays: pl.DataFrame, weights: np.ndarray) -> np.ndarray:
    """Return `ALARM_METRICS` by resamples, for the `weights` of patients by resamples."""
    weights = weights[stays["patient"].to_numpy()]
    totals = stays.select(_PATIENT_TOTALS).cast(pl.Float64).to_numpy().T @ weights
    events, caught, alarms, true_alarms, days = totals
    hours, medians = stays["hours_early"], np.full(weights.shape[1], np.nan)
    timed_weights = weights[hours.is_not_null().to_numpy()]
    for column in np.flatnonzero(timed_weights.any(axis=0)):
        counts = timed_weights[:, column].astype(int)
        medians[column] = np.median(np.repeat(hours.drop_nulls().to_numpy(), counts))
    with np.errstate(invalid="ignore"):
        return np.stack([caught / events, medians, 100 * alarms / days, true_alarms / alarms])
