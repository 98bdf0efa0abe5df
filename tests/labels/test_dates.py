from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from chartfuse import Cohort, InputError, Task
from chartfuse.labels.targets import Label
from chartfuse.outcomes.targets import build_targets


def read_labels(columns, time="end", **settings):
    cohort = Cohort(pl.DataFrame(columns), patient="patient", time=time)
    task = Task(labels=["y"], label={"y": {"horizon": "30d"} | settings})
    return build_targets(task, cohort, [Label("y", ("0", "1"))]).y.ravel().tolist()


def read_readmissions(stays, extra_columns=None, **settings):
    starts, ends = zip(*stays, strict=True)
    columns = {"patient": "a", "start": starts, "end": ends} | (extra_columns or {})
    defaults = {"event": "readmission", "follow_up_until": "2025-01-01"}
    return read_labels(columns, **defaults | settings)


def make_mortality_extract():
    """Return 400 admissions over 600 days, with the deaths recorded by day 600."""
    generator = np.random.default_rng(0)
    entries = generator.integers(0, 600, 400)
    deaths = entries + 1 + generator.exponential(800, 400).astype(int)

    def format_day(day):
        return str(date(2023, 1, 1) + timedelta(days=int(day)))

    return {
        "patient": [f"P{index}" for index in range(400)],
        "end": [*map(format_day, entries)],
        "death": [format_day(day) if day < 600 else None for day in deaths],
    }


@pytest.mark.parametrize(
    "placeholder", ["9999-12-31", "2099-12-31", "2999-01-01", "2030-06-30", "1900-01-01"]
)
def test_a_placeholder_date_means_alive(placeholder):
    columns = make_mortality_extract()
    expected = read_labels(columns, event="death", horizon="1y")
    assert set(expected) == {-1, 0, 1}
    columns["death"] = [death or placeholder for death in columns["death"]]
    assert read_labels(columns, event="death", horizon="1y") == expected


@pytest.mark.parametrize(
    ("column", "mistyped"),
    [("death", "2042-02-06"), ("death", "2025-06-01"), ("end", "2032-01-05")],
)
def test_a_mistyped_year_changes_no_other_label(column, mistyped):
    columns = make_mortality_extract()
    expected = read_labels(columns, event="death", horizon="1y")
    columns[column][0] = mistyped
    assert read_labels(columns, event="death", horizon="1y")[1:] == expected[1:]


def test_a_death_typed_decades_late_is_not_survival():
    columns = make_mortality_extract()
    columns["end"][0], columns["death"][0] = "2023-01-05", "2042-02-06"
    assert read_labels(columns, event="death", horizon="1y")[0] == -1


def test_an_open_ended_last_contact_lasts_until_the_end_of_the_extract():
    columns = make_mortality_extract()
    expected = read_labels(columns, event="death", horizon="1y")
    columns["follow_up_until"] = [death or "9999-12-31" for death in columns["death"]]
    assert read_labels(columns, event="death", horizon="1y") == expected


@pytest.mark.parametrize("death_column", ["death", "Date of death"])
def test_death_competes_with_another_event(death_column):
    columns = {
        "patient": [*"abcde"],
        "end": "2024-01-01",
        "stroke": [None, "2024-01-10", "2024-01-20", None, None],
        death_column: ["2024-01-10", "2024-01-10", "2024-01-10", None, None],
        "follow_up_until": ["2024-01-10"] * 4 + ["2024-12-01"],
    }
    assert read_labels(columns, event="stroke") == [0, 1, 0, -1, 0]
    assert read_labels(columns, event="stroke", competing=[])[0] == -1


def test_a_death_flag_is_not_read_as_a_competing_time():
    columns = {"patient": [*"ab"], "end": "2024-01-01", "stroke": ["2024-01-09", None]}
    columns["death"] = [0, 1]
    assert read_labels(columns, event="stroke", follow_up_until="2025-01-01") == [1, 0]


@pytest.mark.parametrize(
    ("first_end", "second_start", "expected"),
    [
        ("2024-01-05 10:00", "2024-01-05 10:00", -1),
        ("2024-01-05 10:00", "2024-01-05 10:07", -1),
        ("2024-01-05 23:55", "2024-01-06 00:10", -1),
        ("2024-01-05 10:00", "2024-01-04 09:00", -1),
        ("2024-01-05", "2024-01-05", -1),
        ("2024-01-05 10:00", "2024-01-05", -1),
        ("2024-01-05 10:00", "2024-01-05 19:00", 1),
        ("2024-01-05", "2024-01-06", 1),
        ("2024-01-05", "2024-01-06 00:00", 1),
        ("2024-01-05 23:00", "2024-01-06", 1),
    ],
)
def test_a_transfer_is_not_a_readmission(first_end, second_start, expected):
    stays = [("2024-01-01 08:00", first_end), (second_start, "2024-01-09 12:00")]
    assert read_readmissions(stays) == [expected, 0]
    assert read_readmissions(stays[::-1]) == [0, expected]


EPISODE_THEN_RETURN = [
    ("2024-01-01 08:00", "2024-01-05 10:00"),
    ("2024-01-05 10:05", "2024-01-09 12:00"),
    ("2024-01-20 09:00", "2024-01-22 12:00"),
]


def test_a_readmission_follows_the_entire_episode():
    assert read_readmissions(EPISODE_THEN_RETURN) == [-1, 1, 0]
    assert read_readmissions(EPISODE_THEN_RETURN, time="start") == [1, 1, 0]
    assert read_readmissions(EPISODE_THEN_RETURN[:2], time="start") == [0, 0]
    assert read_readmissions(EPISODE_THEN_RETURN, episode_gap="1min") == [1, 1, 0]


def test_without_an_end_column_the_prediction_time_ends_the_stay():
    starts, ends = zip(*EPISODE_THEN_RETURN, strict=True)
    columns = {"patient": "a", "admitted": starts, "discharged": ends}
    settings = {"event": "readmission", "start": "admitted", "follow_up_until": "2025-01-01"}
    assert read_labels(columns, "discharged", **settings) == [-1, 1, 0]


def test_a_planned_episode_is_not_a_readmission_even_after_a_transfer():
    stays = [("2023-12-20 08:00", "2023-12-22 08:00"), *EPISODE_THEN_RETURN[:2]]
    assert read_readmissions(stays, {"planned": [0, 1, 0]}) == [0, -1, 0]
    assert read_readmissions(stays, {"planned": [0, 0, 1]}) == [1, -1, 0]
    assert read_readmissions(stays, {"planned": [0, 1, 0]}, among="planned = 1") == [1, -1, 0]


def test_a_long_outpatient_encounter_does_not_join_two_admissions():
    stays = [("2023-06-01 08:00", "2024-06-01 08:00"), *EPISODE_THEN_RETURN[1:]]
    assert read_readmissions(stays, {"inpatient": [0, 1, 1]}) == [0, 1, 0]


def test_death_in_hospital_includes_the_stay_after_a_transfer():
    starts, ends = zip(*EPISODE_THEN_RETURN, strict=True)
    columns = {"patient": "a", "start": starts, "end": ends}
    for death, expected in [(ends[1], [1, 1, -1]), (ends[2], [0, 0, 1])]:
        labels = read_labels(columns | {"death": death}, "start", event="death", horizon="end")
        assert labels == expected


def test_a_horizon_beyond_mimic_follow_up_is_rejected(tmp_path):
    (tmp_path / "patients.csv").write_text(
        "subject_id,gender,anchor_age,anchor_year,dod\n1,F,70,2150,2150-03-01\n2,M,60,2160,\n"
    )
    (tmp_path / "admissions.csv").write_text(
        "subject_id,hadm_id,admittime,dischtime\n"
        "1,11,2150-01-01 08:00:00,2150-01-05 08:00:00\n"
        "2,21,2160-01-01 08:00:00,2160-01-05 08:00:00\n"
    )
    cohort = Cohort(format="mimic-iv", path=tmp_path, time="end", features=["age"])

    def read_targets(horizon):
        task = Task(labels=["y"], label={"y": {"event": "death", "horizon": horizon}})
        return build_targets(task, cohort)

    assert read_targets("1y").y.ravel().tolist() == [1, 0]
    with pytest.raises(InputError, match=r"task\.label\.y\.horizon is '2y'.*365 days"):
        read_targets("2y")


def build_visit_targets(rows, where=None, **settings):
    columns = ["patient", "start", "end", "death", "contact"]
    visits = pl.DataFrame(
        [(*row, None, None)[:5] for row in rows], dict.fromkeys(columns, pl.String), orient="row"
    )
    cohort = Cohort(visits, patient="patient", time="end", where=where)
    task = Task(labels=["y"], label={"y": {"horizon": "30d"} | settings})
    return build_targets(task, cohort, [Label("y", ("0", "1"))])


def test_the_horizon_is_inclusive_and_a_death_in_hospital_is_not_predicted():
    deaths = ["2024-01-10", "2024-01-11", "2024-02-09", "2024-02-10", None]
    rows = [(str(index), "2024-01-01", "2024-01-10 15:00", day) for index, day in enumerate(deaths)]
    targets = build_visit_targets(rows, event="death")
    assert targets.y.ravel().tolist() == [-1, 1, 1, 0, 0]
    assert str(targets.label_known_at[0]) == "2024-02-09T15:00:00.000000"


@pytest.mark.parametrize("until", ["2024-06-30", None])
def test_both_classes_are_unknown_until_the_horizon_has_passed(until):
    rows = [
        ("a", None, "2024-06-20", "2024-06-30"),
        ("b", None, "2024-06-20"),
        ("c", None, "2024-05-31"),
    ]
    targets = build_visit_targets(rows, event="death", follow_up_until=until)
    assert targets.y.ravel().tolist() == [-1, -1, 0]


def test_a_death_on_the_day_of_the_last_contact_is_an_event():
    rows = [
        ("died", None, "2024-01-01", "2024-01-05", "2024-01-05"),
        ("lost", None, "2024-01-01", None, "2024-01-05"),
        ("alive", None, "2024-01-01", None, "2024-12-01"),
    ]
    targets = build_visit_targets(rows, event="death", follow_up_until="contact")
    assert targets.y.ravel().tolist() == [1, -1, 0]


@pytest.mark.parametrize(
    ("event", "expected"), [("readmission", [1, 0, -1]), (["readmission", "death"], [1, 1, -1])]
)
def test_a_readmission_counts_even_if_it_is_not_in_the_cohort(event, expected):
    rows = [
        ("a", "2024-01-01", "2024-01-05"),
        ("b", "2024-01-01", "2024-01-01", "2024-01-20"),
        ("c", "2024-01-01", "2024-01-05", "2024-01-05"),
        ("a", "2024-01-25", "2024-01-28"),
        ("b", "2024-06-01", "2024-06-02"),
    ]
    targets = build_visit_targets(rows, "start < '2024-01-02'", event=event)
    assert targets.y.ravel().tolist() == expected
