from datetime import date, datetime, timedelta

import polars as pl
import pytest

from chartfuse import Cohort
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.parsing.offsets import OFFSET_ORIGIN, format_offset
from chartfuse.readers.builder.scoring import conform_cohort, override_schema
from chartfuse.readers.requests.chart import ChartReader
from chartfuse.readers.requests.schemas import ChartRequest
from chartfuse.readers.settings import DataSettings
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import apply_overrides

IDS = [f"s{index}" for index in range(12)]
STAYS = pl.DataFrame({"id": IDS, "admitted": "2024-03-20 00:00", "hour": 24, "first": -1})
HOURS = [-2, 0, 24, 48, 49]
IN_HOURS = {"column": "at", "unit": "h"}


def read_cohort(cells=HOURS, column=IN_HOURS, stays=STAYS, **keys):
    results = pl.DataFrame({"at": cells}).with_columns(name=pl.lit("Na"), value=pl.row_index())
    measurements = {"frame": stays.select("id").join(results, how="cross"), "time": column}
    return Cohort(stays, id="id", measurements=measurements, **{"time": "48h", **keys})


def get_values(cohort):
    return cohort.measurements.filter(row=0)["value"].to_list()


@pytest.mark.parametrize(
    ("cells", "unit"),
    [
        (HOURS, "h"),
        ([-120, 0, 1440, 2880, 2881], "minutes"),
        ([-1 / 12, 0, 1, 2, 2.001], "d"),
        (["-2", " 0", "24,0", "48.0", "48,5"], "h"),
        (["-02:00", "00:00", "24:00", "48:00", "48:01"], "h"),
        ([timedelta(hours=hour) for hour in HOURS], "min"),
    ],
)
def test_offsets_are_exact_and_whole_days_are_not_dates(cells, unit):
    cohort = read_cohort(cells, {"column": "at", "unit": unit})
    times = cohort.measurements.filter(row=0)["time"]
    assert [*map(format_offset, times)] == ["-2h", "0h", "24h", "48h"]
    assert cohort.uses_offsets


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"time": "0h"}, [0, 1]),
        ({"time": "-1h"}, [0]),
        ({"time": None}, [0, 1, 2, 3, 4]),
        ({"time": {"column": "hour", "unit": "h"}}, [0, 1, 2]),
        ({"time": {"column": "hour", "unit": "h", "offset": "1d"}}, [0, 1, 2, 3]),
        ({"time": {"column": "admitted", "offset": "24h"}}, [0, 1, 2]),
        ({"lookback": "1d"}, [2, 3]),
        ({"lookback": {"column": "first", "unit": "h"}}, [1, 2, 3]),
    ],
)
def test_the_prediction_time_applies_in_training_and_at_scoring(keys, expected):
    cohort = read_cohort(**keys)
    schema = InputSchema.from_json(InputSchema.fit(cohort).to_json())
    assert get_values(cohort) == expected
    assert get_values(conform_cohort(read_cohort(time=None), schema)) == expected


def test_offsets_count_from_a_dated_start():
    cohort = read_cohort(time={"column": "admitted", "offset": "24h"})
    assert cohort.measurements["time"][0] == datetime(2024, 3, 19, 22)
    assert not cohort.uses_offsets


def test_the_latest_of_several_offsets_counts():
    results = pl.DataFrame({"id": "s0", "name": "Na", "value": [0, 1], "a": 48, "b": [0, 3]})
    time = [{"column": "a", "unit": "h"}, {"column": "b", "unit": "d"}]
    cohort = Cohort(STAYS, id="id", time="48h", measurements={"frame": results, "time": time})
    assert cohort.measurements["time"].to_list() == [OFFSET_ORIGIN + timedelta(hours=48)]


def test_an_override_replaces_the_offset():
    tables = {"data": {"encounters": "stays.csv", "time": "48h"}}
    data = DataSettings.parse(apply_overrides(tables, ["data.time.offset=1h"])["data"], "study")
    assert (data.time.column, data.time.offset) == (None, "1h")
    schema = override_schema(InputSchema.fit(read_cohort()), {"data.time.offset": "0h"})
    assert get_values(conform_cohort(read_cohort(time=None), schema)) == [0, 1]


def test_a_model_of_offsets_scores_a_study_with_dates():
    schema = InputSchema.fit(read_cohort())
    dates = [datetime(2024, 3, 20, 1) + timedelta(hours=hour) for hour in HOURS]
    stays = STAYS.with_columns(admitted=pl.lit("2024-03-20 01:00"))
    dated = read_cohort(dates, "at", stays, time={"column": "admitted", "offset": "2d"})
    assert get_values(conform_cohort(dated, schema)) == [0, 1, 2, 3]
    with pytest.raises(InputError, match=r"trained at the encounter's start \+ 48h"):
        conform_cohort(read_cohort(dates, "at", stays, time="admitted"), schema)


@pytest.mark.parametrize("cell", ["soon", "2,900", "1e12", "<5"])
def test_an_invalid_offset_makes_only_its_chart_invalid(cell):
    results = pl.DataFrame({"id": IDS, "name": "Na", "value": 1, "at": [cell, "NA", *"1" * 10]})
    cohort = Cohort(STAYS, id="id", time="48h", measurements={"frame": results, "time": IN_HOURS})
    assert list(cohort.faults) == ["s0"]
    assert f"'{cell}' is not an offset" in cohort.faults["s0"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"column": "at"}, "column 'at' .* has no unit"),
        ({"lookback": "admitted"}, "column 'admitted' .* has no unit"),
        ({"time": "admitted"}, "has offsets, and the prediction time is a date"),
        ({"cells": [date(2024, 3, 20)]}, "'2024-03-20' is not an offset"),
        ({"column": {"column": "at", "unit": "m"}}, "'m' is not a unit of time"),
        ({"column": [IN_HOURS, "at"]}, "mixes offsets and dates"),
        ({"column": IN_HOURS | {"clock": "at"}}, "clock is for a column of dates"),
        ({"time": {"unit": "h"}}, "give a column"),
        ({"time": {"offset": "6h", "every": "1h"}}, "repeated predictions need both keys"),
    ],
)
def test_a_mistake_in_the_times_is_explained(keys, message):
    with pytest.raises(InputError, match=message):
        read_cohort(**keys)


def test_offsets_cannot_be_linked_to_several_encounters_of_a_patient():
    results = pl.DataFrame({"patient": ["p"], "name": "Na", "value": 1, "at": 1})
    stays, measurements = STAYS.with_columns(patient=pl.lit("p")), {"frame": results}
    with pytest.raises(InputError, match="no single start"):
        Cohort(stays, patient="patient", time="48h", measurements=measurements | {"time": IN_HOURS})


@pytest.mark.parametrize(
    ("time", "fields", "expected"),
    [
        ("48h", {}, [0, 1, 2, 3]),
        ("48h", {"time": "0min"}, [0, 1]),
        ("48h", {"since": "0h"}, [1, 2, 3]),
        (None, {}, [0, 1, 2, 3, 4]),
    ],
)
def test_a_request_has_offsets(time, fields, expected, tmp_path):
    reader = ChartReader(InputSchema.fit(read_cohort(time=time)), ["measurements"])
    rows = [{"name": "Na", "value": index, "time": f"{hour}h"} for index, hour in enumerate(HOURS)]
    chart = reader.read(ChartRequest(measurements=rows, **fields), tmp_path)
    assert get_values(chart) == expected
    assert chart.uses_offsets
    with pytest.raises(InputError, match="every time as an offset"):
        reader.read(ChartRequest(measurements=rows, time="2024-03-20"), tmp_path)
