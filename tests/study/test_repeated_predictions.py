"""A prediction every hour, which reads only what was known by then."""

from collections import defaultdict
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chartfuse as cf
from chartfuse.cohort.event_spans import expand_events
from chartfuse.features.facts import compute_facts
from chartfuse.outcomes.targets import build_targets
from chartfuse.readers.requests.chart import ChartReader
from chartfuse.readers.requests.schemas import ChartRequest
from chartfuse.runtime.cache import Cache
from chartfuse.runtime.errors import InputError

HOUR = {"column": "hour", "unit": "h"}
HOURLY = {"offset": "2h", "every": "1h", "until": {"column": "last_hour", "unit": "h"}}
LABEL = {"event": {"column": "onset", "unit": "h"}, "horizon": "3h", "follow_up_until": "complete"}
TASK = {"labels": ["sepsis"], "label": {"sepsis": LABEL}}
ADMITTED = datetime(2024, 3, 1, 8, 30)


def create_ward(stay_count):
    """Return stays, results and notes. The pulse rises, and a note says so, before an onset."""
    generator, stays, results, notes = np.random.default_rng(0), [], [], []
    for stay in range(stay_count):
        last_hour = int(generator.integers(8, 14))
        onset = last_hour - 1 if stay % 3 == 0 else None
        stays.append((f"s{stay}", int(generator.integers(20, 90)), last_hour, onset))
        for hour in range(last_hour + 1):
            is_ill = onset is not None and hour >= onset - 3
            results.append((f"s{stay}", hour, "pulse", generator.normal(80 + 25 * is_ill, 10)))
            if generator.random() < 0.3:
                results.append((f"s{stay}", hour - 0.5, "lactate", generator.uniform(1, 3)))
            if hour % 4 == 0:
                notes.append((f"s{stay}", hour, "Rigors and fever." if is_ill else "Resting."))
    return (
        pl.DataFrame(stays, ["stay", "age", "last_hour", "onset"], orient="row"),
        pl.DataFrame(
            results, {"stay": str, "hour": float, "name": str, "value": float}, orient="row"
        ).with_columns(pl.col("value").round(1)),
        pl.DataFrame(notes, {"stay": str, "hour": float, "text": str}, orient="row"),
    )


def describe_data(stays, results, notes, **keys):
    return {
        "encounters": stays,
        "id": "stay",
        "features": ["age"],
        "time": HOURLY,
        "measurements": {"frame": results, "time": HOUR},
        "notes": {"frame": notes, "time": HOUR},
    } | keys


WARD = create_ward(300)
SMALL_WARD = [table.filter(pl.col("stay").is_in(["s0", "s1", "s2"])) for table in WARD]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    split = pl.when(pl.int_range(pl.len()) < 220).then(pl.lit("train")).otherwise(pl.lit("test"))
    study = {
        "data": describe_data(WARD[0].with_columns(split=split), *WARD[1:]),
        "task": TASK,
        "validation": {"split_column": "split"},
        "methods": {"auto": {"effort": "low"}},
    }
    return cf.run(study, tmp_path_factory.mktemp("hourly"))


@pytest.fixture(scope="module")
def model(results):
    return cf.load(results.out / "models/auto")


def score_ward(model, *tables, **keys):
    cohort = cf.Cohort(**describe_data(*tables, **keys))
    risks = model.predict_proba(cohort)["sepsis"][:, 1]
    return dict(zip(cohort.encounters["id"], risks, strict=True))


def test_predictions_run_from_the_offset_to_the_end_and_stop_at_the_event(results):
    assert set(results.metrics["method"]) == {"structured", "text-ngrams", "auto"}
    table = pl.read_csv(results.out / "predictions.csv")
    assert table.columns[-1] == "time"
    table = table.filter(method="auto", **{"class": 1})
    for stay, _, last_hour, onset in WARD[0][220:].iter_rows():
        rows = table.filter(id=stay)
        hours = list(range(2, onset or last_hour + 1))
        assert rows["time"].to_list() == hours
        assert rows["truth"].to_list() == [bool(onset) and hour >= onset - 3 for hour in hours]
    assert results.metrics.filter(method="auto", metric="auroc")["value"][0] > 0.9


def test_the_model_reads_the_series_and_the_time_since_the_start(model):
    keys = set(model.fitted.get_structured_state().columns.list_keys())
    assert {("pulse", "6h mean", True), ("hours since the start", "", True)} <= keys


@settings(max_examples=12, deadline=None, derandomize=True)
@given(hour=st.integers(2, 7), extension=st.integers(0, 30), seed=st.integers(0, 99))
def test_nothing_after_an_hour_moves_a_risk_up_to_it(model, hour, extension, seed):
    stays, results, notes = SMALL_WARD
    generator, is_later = np.random.default_rng(seed), pl.col("hour") > hour
    later = results.sample(40, with_replacement=True, seed=seed).with_columns(
        hour=hour + generator.uniform(0.01, 20, 40), value=generator.choice([2, 150, 1e7], 40)
    )
    changed = score_ward(
        model,
        stays.with_columns(last_hour=hour + extension, onset=None),
        pl.concat([later, results.filter(~is_later)]),
        notes.with_columns(text=pl.when(is_later).then(pl.lit("Septic.")).otherwise("text")),
    )
    expected = score_ward(model, *SMALL_WARD)
    for key in (f"s{stay} at {time}h" for stay in range(3) for time in range(2, hour + 1)):
        assert changed[key] == pytest.approx(expected[key], abs=1e-12)


@pytest.mark.parametrize("uses_dates", [False, True])
def test_a_request_for_one_time_gets_the_risk_of_that_prediction(model, uses_dates):
    def format_time(hour):
        return (ADMITTED + timedelta(hours=hour)).isoformat() if uses_dates else f"{hour}h"

    stays, results, notes = (table.filter(stay="s0") for table in WARD)
    chart = {
        "variables": {"age": stays["age"][0]},
        "measurements": [
            {"time": format_time(hour), "name": name, "value": value}
            for _, hour, name, value in results.iter_rows()
        ],
        "notes": [{"time": format_time(hour), "text": text} for _, hour, text in notes.iter_rows()],
    }
    reader = ChartReader(model.input_schema, model.modalities)
    expected = score_ward(model, *SMALL_WARD)
    for hour in (2, 5, 8):
        times = {"time": format_time(hour), "start": ADMITTED.isoformat() if uses_dates else None}
        cohort = reader.read(ChartRequest.model_validate(chart | times), Path())
        risk = model.predict_proba(cohort)["sepsis"][0, 1]
        assert risk == pytest.approx(expected[f"s0 at {hour}h"], abs=1e-12)
    with pytest.raises(InputError, match="time since the encounter's start"):
        reader.read(ChartRequest.model_validate(chart), Path())


def test_implausible_results_are_judged_by_what_each_prediction_reads(model):
    stays, results, notes = SMALL_WARD
    results = results.filter((pl.col("name") != "pulse") | (pl.col("hour") > 3))
    wrong = {"stay": "s1", "hour": [1.0, 2, 3], "name": "pulse", "value": [9000.0, 9100, 9200]}
    tables = stays, pl.concat([results, pl.DataFrame(wrong)]), notes
    risks = score_ward(model, *tables)
    refused = [key for key, risk in risks.items() if np.isnan(risk)]
    assert refused == [f"s1 at {hour}h" for hour in range(2, 7)]  # until most results are valid
    for hour in (6, 7):
        single = score_ward(model, *tables, time=f"{hour}h")["s1"]
        assert single == pytest.approx(risks[f"s1 at {hour}h"], nan_ok=True, abs=1e-12)


@pytest.mark.parametrize("lookback", [None, "90min", "4h"])
def test_shared_events_give_the_charts_and_facts_of_separate_predictions(lookback):
    stays, results, notes = SMALL_WARD
    undated = results.head(1).with_columns(hour=pl.lit(None, pl.Float64))
    results = pl.concat([results, undated, results.head(4).with_columns(pl.col("value") + 1)])
    measurements = {"frame": results, "time": HOUR, "known": True}
    data = describe_data(stays, results, notes, lookback=lookback, measurements=measurements)
    cohort = cf.Cohort(**data)
    assert len(cohort.measurements) <= len(results)
    facts = compute_facts(cohort, [1, 6])
    for hour in (2, 5, 7):
        single = cf.Cohort(**data | {"time": f"{hour}h"})
        rows = cohort.encounters["id"].str.ends_with(f" {hour}h").arg_true().to_numpy()
        assert cohort.take(rows).measurements.equals(single.measurements)
        expected = compute_facts(single, [1, 6])
        columns = [facts.columns.rows().index(key) for key in expected.columns.rows()]
        assert (facts.values[rows][:, columns] != expected.values).nnz == 0
        assert facts.values[rows].nnz == expected.values.nnz + len(
            rows
        )  # the hours since the start


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 20), max_size=25), st.booleans())
def test_taking_rows_commutes_with_expanding_events(rows, is_sorted):
    rows = sorted(rows) if is_sorted else rows
    cohort = cf.Cohort(**describe_data(*SMALL_WARD, lookback="3h"))
    expected = cohort.expand_events().take(rows).measurements
    assert expand_events(cohort.take(rows).measurements).equals(expected)


def test_dates_give_the_labels_of_offsets():
    stays, results, notes = SMALL_WARD

    def convert_hours(name):
        return (ADMITTED + pl.duration(minutes=pl.col(name) * 60)).alias(name)

    cohort = cf.Cohort(
        stays.with_columns(*map(convert_hours, ("last_hour", "onset")), admitted=ADMITTED),
        id="stay",
        time={"column": "admitted", "offset": "2h", "every": "1h", "until": "last_hour"},
        measurements={"frame": results.with_columns(convert_hours("hour")), "time": "hour"},
    )
    task = cf.Task(labels=["sepsis"], label={"sepsis": LABEL | {"event": "onset"}})
    expected = cf.Cohort(**describe_data(stays, results, notes))
    assert cohort.encounters["id"][0] == "s0 at 2024-03-01 10:30:00"
    assert cohort.measurements.drop("time").equals(expected.measurements.drop("time"))
    assert np.array_equal(build_targets(task, cohort).y, build_targets(cf.Task(**TASK), expected).y)


def test_dated_predictions_are_scored_and_exported_with_their_times(results, tmp_path):
    stays = pl.DataFrame({"stay": [7], "age": 50, "admitted": ADMITTED})
    time = {"column": "admitted", "offset": "2h", "every": "1h", "until": "left"}
    stays = stays.with_columns(left=ADMITTED + timedelta(hours=3.5))
    study = {"data": {"encounters": stays, "id": "stay", "time": time}}
    table = cf.predict(results.out / "models/structured", study, tmp_path / "risks.csv")
    expected = [ADMITTED + timedelta(hours=hour) for hour in (2, 3)]
    assert table["time"].unique(maintain_order=True).to_list() == expected
    (path,) = cf.export_meds(tmp_path / "risks.csv", study, tmp_path / "meds")
    assert pl.read_parquet(path)["prediction_time"].to_list() == expected


def test_the_alarms_agree_with_a_count_by_hand(results):
    table = results.predictions.filter(method="auto", **{"class": "1"})
    onsets, alarm_count, lead_times = dict(WARD[0]["stay", "onset"].iter_rows()), 0, {}
    for (stay,), rows in table.sort("time").group_by("id"):
        start = None
        for hour, predicted, truth in rows["time", "predicted", "truth"].iter_rows():
            alarm_count += predicted == "1" and start is None
            start = None if predicted == "0" else start or hour
            if start and truth == "1":
                lead_times.setdefault(stay, onsets[stay] - start)
    alarms = results.alarms.filter(method="auto", operating_point="model")
    values = dict(alarms["metric", "value"].iter_rows())
    assert values["events_caught"] == len(lead_times) / WARD[0][220:]["onset"].count()
    assert values["median_hours_early"] == np.median(list(lead_times.values()))
    assert values["alarms_per_100_days"] == pytest.approx(100 * alarm_count / (len(table) / 24))
    assert (alarms["low"] <= alarms["value"]).all()
    assert pl.read_csv(results.out / "alarms.csv").shape == results.alarms.shape
    assert "Alarms per 100 patient-days" in (results.out / "report.html").read_text()


def test_the_page_shows_the_risk_up_to_the_explained_time(results, model, tmp_path):
    study, page = {"data": describe_data(*SMALL_WARD)}, tmp_path / "page.html"
    explanation = cf.explain(results.out / "models/auto", study, "s0", page, time="6h")
    expected = [score_ward(model, *SMALL_WARD)[f"s0 at {hour}h"] for hour in range(2, 7)]
    assert explanation.history["sepsis"]["1"].to_list() == pytest.approx(expected)
    assert explanation.risks[0].probabilities[1] == pytest.approx(expected[-1])
    assert "Hours since the start" in page.read_text()


def test_a_model_runs_again_only_on_a_changed_input(tiny_llm, tiny_encoder, monkeypatch):
    stays, results, notes = (x.filter(pl.col("stay").str.len_chars() == 2) for x in WARD)
    notes = notes.with_columns(text=pl.format("{} {} {}", "stay", "hour", "text"))
    cohort = cf.Cohort(**describe_data(stays, results, notes, measurements=False))
    models = {"llm": str(tiny_llm), "encoder": str(tiny_encoder), "engine": "transformers"}
    distinct_keys, get_or_compute = defaultdict(set), Cache.get_or_compute

    def record_keys(cache, stage, keys, compute):
        distinct_keys[stage].update(keys)
        return get_or_compute(cache, stage, keys, compute)

    monkeypatch.setattr(Cache, "get_or_compute", record_keys)
    for name, stage in (("text-cls", "text encoder"), ("moma", "aggregator")):
        cf.method(name, **models, agents={"max_tokens": 2}).fit(cohort, cf.Task(**TASK))
        assert 0 < len(distinct_keys[stage]) <= len(notes) < len(cohort) / 2


@pytest.mark.parametrize(
    ("keys", "label", "message"),
    [
        ({"features": ["last_hour"]}, LABEL, "'last_hour' is time.until"),
        ({"time": HOURLY | {"every": "0h"}}, LABEL, "'0h' is not a length of time"),
        ({"time": HOURLY | {"until": "last_hour"}}, LABEL, "data.time.until.* has no unit"),
        (
            {"derive": {"x": "1e6"}, "time": HOURLY | {"until": HOUR | {"column": "x"}}},
            LABEL,
            "limit",
        ),
        ({}, LABEL | {"follow_up_until": None}, "offsets do not show when the extract ends"),
        ({}, {"duration": HOUR, "status": "onset", "horizons": ["3h"]}, "one prediction time"),
    ],
)
def test_a_mistake_is_explained(keys, label, message):
    task = cf.Task(labels=["sepsis"], label={"sepsis": label})
    with pytest.raises(InputError, match=message):
        build_targets(task, cf.Cohort(**describe_data(*SMALL_WARD, **keys)))
