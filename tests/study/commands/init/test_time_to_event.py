import numpy as np
import polars as pl
import pytest

from chartfuse.study.commands.init.columns import SourceColumn
from chartfuse.study.commands.init.draft import StudyDraft
from chartfuse.study.commands.init.time_to_event import draft_time_to_event
from tests.study.commands.init.test_columns import run_init

INDICES = np.arange(200)
DAYS, BINARY = 1 + INDICES * 37 % 200 * 12, INDICES % 3 // 2
CAUSES = np.array(["Censored", "death", "Censored", "relapse"])[INDICES % 4]


def draft_labels(labels, overrides=None, **columns):
    draft = StudyDraft(None, {} if overrides is None else {"task": {"label": overrides}})
    sources = [SourceColumn(cells) for cells in pl.DataFrame(columns).cast(pl.String)]
    return draft_time_to_event(draft, labels, sources), draft.get_table("task").get("label", {})


@pytest.mark.parametrize(
    ("duration", "status", "values", "censored"),
    [
        ("duration", "status", CAUSES, "Censored"),
        ("follow_up_days", "died", BINARY, "0"),
        ("OS.time", "OS", BINARY, "0"),
        ("days_to_relapse", "relapse", np.where(BINARY, "yes", "no"), "no"),
        ("time", "censored", 1 - BINARY, "1"),
    ],
)
def test_either_column_of_a_pair_defines_a_time_to_an_event(duration, status, values, censored):
    columns = {duration: DAYS, status: values, "diabetes": BINARY, "year": 2000 + INDICES % 20}
    expected = {
        "duration": {"column": duration, "unit": "d"},
        "status": status,
        "censored": censored,
        "horizons": ["1y", "2y", "5y"],
    }
    for labels in ([status], [duration], [duration, status]):
        assert draft_labels(labels, **columns) == (labels[-1:], {labels[-1]: expected})


@pytest.mark.parametrize(
    ("label", "columns"),
    [
        ("died", {"days_in_hospital": DAYS}),
        ("died", {"days_to_readmission": DAYS}),
        ("died", {"days_since_last_visit": DAYS}),
        ("died", {"days_to_death": np.where(BINARY, DAYS.astype(str), "NA")}),
        ("died", {"time": DAYS, "follow_up_days": DAYS}),
        ("died", {"time_of_day": INDICES % 24, "years": INDICES % 90}),
        ("died_30d", {"follow_up_days": DAYS}),
        ("status", {"time": DAYS, "status": 1 + BINARY}),
        ("survived", {"time": DAYS}),
    ],
)
def test_an_unrelated_or_ambiguous_duration_leaves_the_label_as_classes(label, columns):
    assert draft_labels([label], **{label: BINARY} | columns) == ([label], {})


def test_overrides_complete_or_replace_the_guess():
    columns = {"time": DAYS // 12, "status": BINARY}
    _, settings = draft_labels(["status"], {"status": {"duration": {"unit": "d"}}}, **columns)
    assert settings["status"]["duration"] == {"column": "time", "unit": "d"}
    assert settings["status"]["horizons"] == ["30d", "90d", "180d"]
    assert draft_labels(["status"], {}, **columns)[1] == {}


@pytest.mark.parametrize("label", ["status", "duration"])
def test_neither_the_duration_nor_the_status_is_a_feature(tmp_path, label):
    table = pl.DataFrame({"age": INDICES * 7 % 40, "status": CAUSES, "duration": DAYS // 12})
    study, text = run_init(tmp_path, label, encounters=table)
    assert study["data"]["features"] == ["age"]
    assert study["task"]["label"][label]["horizons"] == ["60mo", "120mo", "180mo"]
    assert "THE UNIT IS A GUESS" in text


def test_a_label_of_many_distinct_numbers_is_a_number(tmp_path):
    table = pl.DataFrame({"age": INDICES * 7 % 40, "days_in_hospital": INDICES**2 % 23})
    study, _ = run_init(tmp_path, "days_in_hospital", encounters=table)
    assert study["task"]["label"] == {"days_in_hospital": {"kind": "number"}}
    assert study["data"]["features"] == ["age"]
