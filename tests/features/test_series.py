import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from chartfuse.features.facts import compute_facts
from chartfuse.features.series import choose_windows
from chartfuse.labels.targets import Label, Targets
from chartfuse.outcomes.thinning import thin_rows


def read_series(time):
    results = {"stay": 1, "hour": [1, 30, 44, 44, 44, 50], "pulse": [60, 70, 120, 80, 90, 200]}
    times = {"column": "hour", "unit": "h"}
    measurements = {"frame": pl.DataFrame(results), "wide": True, "time": times}
    return cf.Cohort(pl.DataFrame({"stay": [1]}), id="stay", time=time, measurements=measurements)


def test_the_statistics_of_a_worked_example():
    cohort = read_series("48h")
    facts = compute_facts(cohort, choose_windows(cohort))
    assert dict(
        zip(facts.columns["detail"], facts.values.toarray()[0], strict=True)
    ) == pytest.approx(
        {"last": 90, "least": 60, "greatest": 120, "mean": 84, "trend": 30, "count": np.log(6)}
        | {"deviation": np.std([60, 70, 120, 80, 90]), "change": 20, "hours since last": 4}
        | {"6h mean": 290 / 3, "24h mean": 90, "24h count": 4, "24h total": 360, "24h change": 30}
    )


def test_without_a_prediction_time_there_are_no_windows():
    assert choose_windows(read_series(None)) is None


def test_thinning_keeps_the_cases_and_the_prevalence():
    y = (np.arange(60_000) % 100 == 0).astype(np.int64)[:, None]
    targets = Targets((Label("x", ("0", "1")),), y, (np.arange(60_000) // 200).astype(str))
    rows, thinned = thin_rows(targets)
    assert len(rows) == pytest.approx(10_600, abs=1)
    assert thinned.y.sum() == 600
    assert np.average(thinned.y, weights=thinned.weights) == pytest.approx(0.01, rel=1e-3)
