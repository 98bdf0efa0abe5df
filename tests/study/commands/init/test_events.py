import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from tests.study.commands.init.test_columns import ENCOUNTERS, INDICES, run_init, shift_starts

IN_HOURS = {"column": "hour", "unit": "h"}


def make_events(name="hour", first=0, last=10 + INDICES, **columns):
    """Return two rows for each encounter, with the offsets `first` and `last` in `name`."""
    offsets = np.r_[np.broadcast_to(first, 60), np.broadcast_to(last, 60)]
    columns = columns or {"test": "Na", "value": 140}
    return pl.DataFrame({"visit": np.tile(INDICES, 2), name: offsets, **columns})


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("Minute", "min"),
        ("labresultoffset", "min"),
        ("time_h", "h"),
        ("hours_since_admission", "h"),
        ("day", "d"),
    ],
)
def test_the_name_of_an_offset_gives_its_unit(tmp_path, name, unit):
    study, _ = run_init(tmp_path, encounters=ENCOUNTERS, labs=make_events(name))
    assert study["data"]["measurements"]["time"] == {"column": name, "unit": unit}


@pytest.mark.parametrize(
    ("offsets", "expected", "result_count"),
    [({"last": 48 - INDICES % 2}, "48h", 120), ({}, "24h", 75), ({"first": -5}, "0h", 60)],
)
def test_the_prediction_time_follows_the_offsets(tmp_path, offsets, expected, result_count):
    study, _ = run_init(tmp_path, encounters=ENCOUNTERS, labs=make_events(**offsets))
    assert study["data"]["time"] == expected
    assert cf.check(tmp_path).modalities["measurements"].items == result_count


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (shift_starts(0).alias("admitted"), {"column": "admitted", "offset": "24h"}),
        (pl.Series("prediction_hour", INDICES % 7), {"column": "prediction_hour", "unit": "h"}),
    ],
)
def test_a_time_of_the_encounters_is_used_with_offsets(tmp_path, column, expected):
    study, _ = run_init(tmp_path, encounters=ENCOUNTERS.with_columns(column), labs=make_events())
    assert (study["data"]["time"], study["data"]["features"]) == (expected, ["age"])


def test_the_unit_of_an_offset_is_never_guessed(tmp_path):
    study, text = run_init(tmp_path, encounters=ENCOUNTERS, labs=make_events("time"))
    assert "measurements" not in study["data"]
    assert "Not used: labs.csv. Its offsets have no unit" in text


@pytest.mark.parametrize(
    ("others", "keys"),
    [
        ({}, {}),
        ({"DiedLabel": 0, "ICULOS": 3, "nurse": "Ann"}, {"columns": ["HR", "map_min", "urine_h"]}),
    ],
)
def test_a_wide_table_is_read_without_labels_and_later_columns(tmp_path, others, keys):
    hourly = make_events(HR=80, map_min=60, urine_h=50, **others)
    study, text = run_init(tmp_path, encounters=ENCOUNTERS, hourly=hourly)
    expected = {"path": "hourly.csv", "wide": True, **keys, "time": IN_HOURS}
    assert study["data"]["measurements"] == expected
    assert all(f"Left out {name!r} of hourly.csv" in text for name in others)
