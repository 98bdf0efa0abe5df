from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from chartfuse import Cohort, Task
from chartfuse.diagnostics.checks import collect_findings
from chartfuse.outcomes.targets import build_targets
from tests.diagnostics import tables

ROW_COUNT = 400
DIED = np.arange(ROW_COUNT) % 3 == 0


def list_future_features(table, features, label="died", **keys):
    cohort = Cohort(table, features=features, **keys)
    results = collect_findings(cohort, build_targets(Task(labels=[label]), cohort))
    return [
        finding.subject for finding in results if "after the prediction time" in finding.message
    ]


def test_names_of_later_durations_are_reported_and_those_of_history_are_not():
    later = [
        *("days_in_hospital", "time", "hospitaldischargeoffset", "ICU days", "futime", "BedDays"),
        *("lengthofstay", "fu_months", "Durée de séjour", "Verweildauer", "time_days", "iculos"),
        *("days_to_last_followup", "extubationoffset", "hours_on_ventilator", "obs_time"),
    ]
    earlier = [
        *("days_since_last_admission", "prior_los", "hours_in_hospital_before", "pre_icu_los_days"),
        *("hospital_days_last_year", "symptom_duration", "prothrombin_time", "diabetes_years"),
        *("days_since_discharge", "vaginal_discharge", "pack_years", "time_of_day", "days_ill"),
        *("duration_pain", "sleep_hours", "cigarettes_per_day", "kilos", "admission_hour"),
    ]
    values = np.random.default_rng(0).integers(1, 60, ROW_COUNT)
    table = pl.DataFrame({"died": DIED, **dict.fromkeys(later + earlier, values)})
    assert list_future_features(table, later + earlier) == later


@pytest.mark.parametrize(("time", "expected"), [("t0", ["x"]), (None, ["x"]), ("t1", [])])
def test_the_time_until_a_later_date_is_reported_under_any_name(time, expected):
    rng = np.random.default_rng(0)
    starts = [datetime(2024, 1, 1) + timedelta(hours=n) for n in rng.uniform(0, 9000, ROW_COUNT)]
    stay, gap = rng.exponential(4, ROW_COUNT), rng.exponential(90, ROW_COUNT)
    columns = {
        "t_earlier": [start - timedelta(days) for start, days in zip(starts, gap, strict=True)],
        "t0": starts,
        "t1": [start + timedelta(days) for start, days in zip(starts, stay, strict=True)],
        **{"x": stay.round(), "z": gap.round(), "died": DIED},
    }
    if time is None:
        del columns["t_earlier"]
    assert list_future_features(pl.DataFrame(columns), ["x", "z"], time=time) == expected


@pytest.mark.parametrize(("time", "expected"), [("admitted", ["los"]), ("discharged", [])])
def test_the_length_of_stay_is_known_at_discharge(time, expected):
    table = pl.DataFrame({"died": DIED, "los": np.arange(ROW_COUNT) % 7, time: "2024-01-01"})
    assert list_future_features(table, ["los"], time=time) == expected


def test_a_follow_up_time_is_reported_under_any_name():
    table = tables.make_heart_failure_table().rename({"time": "x"})
    features = table.columns[:-1]
    assert list_future_features(table, features, "DEATH_EVENT") == ["x"]
    rng = np.random.default_rng(0)
    censored = np.where(DIED | (rng.random(ROW_COUNT) < 0.6), rng.uniform(0, 364, ROW_COUNT), 365)
    cd4_count = rng.gamma(np.where(DIED, 1.5, 3), 120)
    table = pl.DataFrame({"died": DIED, "x": censored.round(), "cd4": cd4_count.round()})
    assert list_future_features(table, ["x", "cd4"]) == ["x"]
