import polars as pl
import pytest
from polars.testing import assert_frame_equal

from chartfuse import Cohort
from chartfuse.runtime.errors import InputError

STAYS = pl.DataFrame({"stay": ["a", "b"], "patient": ["p", "q"]})
HOURLY = pl.DataFrame(
    {
        "stay": ["a", "a", "a", "b"],
        "patient": ["p", "p", "p", "q"],
        "hour": [1, 2, 7, 1],
        "HR": [80, None, 120, 0],
        "low": [1.234, float("nan"), 2.0, None],
        "BP": ["120/80", "NA", None, "<60"],
        "EtCO2": pl.Series([None] * 4, dtype=pl.String),
    }
)


def read_measurements(**keys):
    table = {"time": {"column": "hour", "unit": "h"}, **keys}
    return Cohort(STAYS, id="stay", patient="patient", time="6h", measurements=table).measurements


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_wide_table_gives_the_same_results_as_a_long_one(suffix, tmp_path):
    path = tmp_path / f"hourly.{suffix}"
    getattr(HOURLY, f"write_{suffix}")(path)
    long = HOURLY.unpivot(index=["stay", "patient", "hour"], variable_name="name")
    results = read_measurements(path=path, wide=True)
    assert_frame_equal(results, read_measurements(frame=long))
    assert results["name"].to_list() == ["BP", "HR", "low", "BP", "HR"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"columns": ["hr"]}, [80, 0]),
        ({"exclude_kinds": ["BP", "low"]}, [80, 0]),
        ({"columns": "HR", "where": "low > 1"}, [80]),
        ({"columns": "EtCO2"}, []),
    ],
)
def test_a_wide_table_is_filtered(keys, expected):
    assert read_measurements(frame=HOURLY, wide=True, **keys)["value"].to_list() == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"columns": ["HRR"]}, r"no column 'HRR' \(data.measurements.columns\). Did you mean 'HR'"),
        ({"columns": ["hour"]}, "'hour' is an identifier or a time"),
        ({"columns": ["HR"], "wide": False}, "add wide = true"),
        ({"value": "HR"}, "remove value"),
        ({"frame": HOURLY.select("stay", "hour")}, "no column besides"),
    ],
)
def test_a_mistake_in_a_wide_table_is_explained(keys, message):
    with pytest.raises(InputError, match=message):
        read_measurements(**{"frame": HOURLY, "wide": True, **keys})
