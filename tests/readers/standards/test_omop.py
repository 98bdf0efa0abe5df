"""When OMOP rows become known, and the columns of its visits."""

from datetime import date, datetime, time, timezone

import pytest

from chartfuse import Cohort
from tests.readers.layouts import DAY, HOUR, write_table

START, END = datetime(2020, 3, 1, 9), datetime(2020, 3, 6, 15)
LATER = {"column": "start", "offset": "100d"}
TABLES = {
    "observation": ("observation", "observation"),
    "measurement": ("measurement", "measurement"),
    "procedure_occurrence": ("procedure", "procedure"),
    "drug_exposure": ("drug", "drug_exposure_start"),
    "condition_occurrence": ("condition", "condition_start"),
}


def write_visits(directory, visits=((9201, START, END, None),)):
    write_table(directory / "person.csv", "person_id year_of_birth", [(1, 1950)])
    write_table(
        directory / "visit_occurrence.csv",
        "visit_occurrence_id person_id visit_concept_id visit_start_date visit_start_datetime "
        "visit_end_date visit_end_datetime visit_source_value",
        [
            (number, 1, concept, start.date(), start, end and end.date(), end, source_value)
            for number, (concept, start, end, source_value) in enumerate(visits, 1)
        ],
    )
    return {"format": "omop", "path": directory}


def write_event(directory, table, *, concept=5, type_concept=32817, visit=1, **cells):
    prefix, time_prefix = TABLES[table]
    event_time = cells.pop("event_time", START + HOUR)
    row = {
        "person_id": 1,
        f"{prefix}_concept_id": concept,
        f"{prefix}_type_concept_id": type_concept,
        f"{time_prefix}_date": event_time.date(),
        f"{time_prefix}_datetime": event_time,
        "visit_occurrence_id": visit,
        "value_as_number": 1,
    } | cells
    write_table(directory / f"{table}.csv", " ".join(row), [row.values()])


def get_known_times(keys):
    cohort = Cohort(**keys, time=LATER, where="id = 1")
    return [*cohort.measurements["time"], *cohort.codes["time"]]


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(("type_concept", "visit"), [(32821, 1), (32855, None)])
def test_billed_rows_are_known_after_the_stay(tmp_path, table, type_concept, visit):
    keys = write_visits(tmp_path)
    write_event(tmp_path, table, type_concept=type_concept, visit=visit)
    assert get_known_times(keys) == [END + DAY]


@pytest.mark.parametrize(
    ("table", "cells", "expected"),
    [
        ("observation", {}, START + HOUR),
        ("observation", {"concept": 4296248}, END + DAY),
        ("observation", {"value_as_concept_id": 6}, END + DAY),
        ("observation", {"observation_source_concept_id": 7}, END + DAY),
        ("procedure_occurrence", {"type_concept": 38000251}, END + DAY),
        ("measurement", {"type_concept": 38000267}, START + HOUR),
        ("condition_occurrence", {"visit": None, "event_time": END + 9 * DAY}, END + 9 * DAY),
    ],
)
def test_concepts_identify_billed_rows(tmp_path, table, cells, expected):
    keys = write_visits(tmp_path)
    concepts = [(6, "Septicemia w MCC", "DRG"), (7, "Do not resuscitate", "ICD10CM")]
    write_table(tmp_path / "concept.csv", "concept_id concept_name vocabulary_id", concepts)
    write_event(tmp_path, table, **cells)
    assert get_known_times(keys) == [expected]


def test_a_claim_with_its_own_visit_waits_for_the_enclosing_stay(tmp_path):
    visits = [(9201, START, END, None), (9202, START + HOUR, START + 2 * HOUR, None)]
    keys = write_visits(tmp_path, visits)
    write_event(tmp_path, "procedure_occurrence", type_concept=32871, visit=2)
    assert get_known_times(keys) == [END + DAY]


def test_a_billed_row_of_an_open_visit_is_unknown(tmp_path):
    keys = write_visits(tmp_path, [(9201, START, None, None)])
    write_event(tmp_path, "observation", type_concept=32821)
    assert get_known_times(keys) == []


@pytest.mark.parametrize(
    ("cells", "delay_days"),
    [
        ({"measurement_source_value": "URINE CULTURE"}, 3),
        ({"concept": 3023368}, 5),
        ({"type_concept": 32878}, 7),
        ({"value_as_number": None, "value_source_value": "No growth"}, 3),
    ],
)
def test_slow_results_are_delayed(tmp_path, cells, delay_days):
    keys = write_visits(tmp_path)
    write_event(tmp_path, "measurement", **cells)
    assert get_known_times(keys) == [START + HOUR + delay_days * DAY]


def test_result_delays_replaces_the_default(tmp_path):
    keys = write_visits(tmp_path) | {"result_delays": {"Culture": "12h"}}
    write_event(tmp_path, "measurement", measurement_source_value="URINE CULTURE")
    assert get_known_times(keys) == [START + 13 * HOUR]


@pytest.mark.parametrize(
    ("periods", "expected"),
    [
        ([("2019-01-01", "2020-03-20"), ("2020-06-01", "2021-01-01")], date(2020, 3, 20)),
        ([("2020-04-01", "2020-12-31"), ("2020-01-01", "2020-03-31")], date(2020, 12, 31)),
        ([("2018-01-01", "2018-12-31")], END),
        ([("2019-01-01", "2099-12-31")], END + 400 * DAY),
    ],
    ids=["gap", "adjacent", "outside", "open"],
)
def test_the_observation_period_ends_follow_up(tmp_path, periods, expected):
    visits = [(9201, START, END, None), (9202, END + 400 * DAY, END + 400 * DAY, None)]
    keys = write_visits(tmp_path, visits)
    columns = "person_id observation_period_start_date observation_period_end_date"
    write_table(tmp_path / "observation_period.csv", columns, [(1, *row) for row in periods])
    if not isinstance(expected, datetime):
        expected = datetime.combine(expected, time.max)
    assert Cohort(**keys).raw_encounters.read_times("follow_up_until", "test").values[0] == expected


def test_visits_have_admission_columns_from_earlier_stays_only(tmp_path):
    visits = [
        (9201, START + 410 * DAY, START + 411 * DAY, "Non-elective"),
        (9201, START, START + 2 * DAY, "ELECTIVE"),
        (8870, START + 10 * DAY, START + 10 * DAY + 6 * HOUR, None),
        (8870, START + 100 * DAY, START + 103 * DAY, "unplanned"),
    ]
    names = ["length_of_stay_days", "prior_admissions_365d", "days_since_last_discharge"]
    cohort = Cohort(**write_visits(tmp_path, visits), features=names)
    assert cohort.variables.rows() == [(1, 1, 307), (2, 0, None), (0.25, 1, 8), (3, 1, 98)]
    assert cohort.columns["inpatient"].to_list() == ["1", "1", "0", "1"]
    assert cohort.columns["planned"].to_list() == ["0", "1", "0", "0"]


def test_local_midnight_with_a_zone_is_the_end_of_that_day(tmp_path):
    zone = timezone(-5 * HOUR)
    start = datetime(2020, 3, 1, tzinfo=zone)
    keys = write_visits(tmp_path, [(9201, start, start + 3 * DAY + HOUR, None)])
    write_event(tmp_path, "procedure_occurrence", event_time=start + DAY)
    assert get_known_times(keys) == [datetime(2020, 3, 3, 4, 59, 59, 999999)]
    assert Cohort(**keys).encounters["time"].to_list() == [datetime(2020, 3, 1, 5)]
