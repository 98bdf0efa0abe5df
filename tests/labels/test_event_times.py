import numpy as np
import polars as pl
import pytest

from chartfuse import Cohort, InputError, Task
from chartfuse.cohort.faults import InvalidChartsError, collect_warnings
from chartfuse.labels.targets import Label
from chartfuse.outcomes.survival.encoding import decode_event_times
from chartfuse.outcomes.targets import build_targets

DURATION = {"duration": {"column": "days", "unit": "d"}, "status": "status", "horizons": ["30d"]}
DAYS = list(range(1, 61))


def read_durations(days=DAYS, statuses=(0, 1), features=("age",), labels=None, **settings):
    status = [statuses[index % len(statuses)] for index in range(len(days))]
    table = pl.DataFrame({"days": days, "status": status, "age": 50})
    task = Task(labels=["y"], label={"y": DURATION | settings})
    return build_targets(task, Cohort(table, features=list(features)), labels)


def decode_days(targets):
    seconds, statuses = decode_event_times(targets.y[:, 0])
    return list(zip((seconds / 86_400).round().tolist(), statuses.tolist(), strict=True))


def test_each_status_but_the_censored_one_is_a_cause_in_any_letter_case():
    targets = read_durations(
        statuses=["Alive", "relapse", "death", "Death", None], censored="alive"
    )
    assert [cause.lower() for cause in targets.labels[0].classes] == ["death", "relapse"]
    assert decode_days(targets)[:5] == [(1, 0), (2, 2), (3, 1), (4, 1), (0, -1)]
    assert [step.count for step in targets.flow] == [12]
    assert targets.weights is None


@pytest.mark.parametrize("statuses", [(0, 1), (0.0, 1.0), (False, True), ("no", "Yes")])
def test_a_boolean_status_needs_no_censored_value(statuses):
    assert decode_days(read_durations(statuses=statuses))[:2] == [(1, 0), (2, 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"statuses": (1, 2)}, "Say which one means no event"),
        ({"statuses": (0,)}, "censored in every encounter"),
        ({"statuses": range(20)}, "has 19 causes"),
        ({"horizons": ["30d", "1y"]}, "the horizon '1y', which is beyond nearly all follow-up"),
        ({"statuses": [0, 1] * 5 + [2]}, "too few events of the cause '2': 2 by 30d"),
        ({"features": ["days"]}, "'days' gives the label"),
        ({"features": ["status"]}, "'status' gives the label"),
        ({"days": [None] * 60}, "60 unknown: blank duration or status"),
    ],
)
def test_an_unusable_label_is_refused_with_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        read_durations(**arguments)


def test_a_negative_duration_is_a_bad_chart():
    with pytest.raises(InvalidChartsError, match=r"'days' is negative \('-3'\)"):
        read_durations([-3, *DAYS])


def test_a_saved_model_keeps_its_causes_and_refuses_a_new_one():
    labels = [Label("y", ("1", "2"), kind="survival", horizons=("30d",))]
    assert decode_days(read_durations([4, 9], (2, 0), labels=labels)) == [(4, 2), (9, 0)]
    with pytest.raises(InvalidChartsError, match="'3', which is neither a cause"):
        read_durations([4, 9], (2, 3), labels=labels)


def test_dates_give_the_first_cause_and_the_end_of_follow_up_censors():
    rows = [
        ("2024-01-11", "2024-01-21", "2024-01-21"),
        ("2024-02-20", "2024-01-16", "2024-01-16"),
        (None, None, "2024-01-08"),
        ("2024-03-20", None, "2024-06-01"),
        ("2023-12-01", None, "2024-06-01"),
        (None, None, None),
    ]
    table = pl.DataFrame(rows, ["stroke", "death", "last_contact"], orient="row")
    cohort = Cohort(table.with_columns(time=pl.lit("2024-01-01 00:30")), time="time")
    settings = {"event": "stroke", "horizons": ["7d", "30d"], "follow_up_until": "last_contact"}
    labels = [Label("y", ("stroke", "death"), kind="survival", horizons=("7d", "30d"))]
    targets = build_targets(Task(labels=["y"], label={"y": settings}), cohort, labels)
    assert decode_days(targets) == [(10, 1), (15, 2), (8, 0), (30, 0), (0, -1), (0, -1)]


def test_an_event_after_the_end_of_follow_up_is_censored_with_a_warning():
    start, days = np.datetime64("2024-01-01"), np.arange(1, 61).astype("timedelta64[D]")
    until = start + np.where(days == days[19], days[4], days[-1])
    table = pl.DataFrame({"time": np.full(60, start), "stroke": start + days, "until": until})
    settings = {"event": "stroke", "horizons": ["30d"], "follow_up_until": "until"}
    with collect_warnings() as warnings:
        targets = build_targets(
            Task(labels=["y"], label={"y": settings}), Cohort(table, time="time")
        )
    assert targets.labels[0].classes == ("stroke",)
    assert decode_days(targets)[19][1] == 0
    (warning,) = warnings
    assert "1 encounter(s) have an event after the end of follow-up" in warning
