from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from tests.cli.invocation import run_command
from tests.report.studies import MARKUP
from tests.study.deployment import DATA_KEYS, TASK_OF_EVERY_KIND, fit_model, make_labs, make_visits

VISITS = make_visits(900, seed=2)
UNLABELLED, LABS = VISITS.drop("died"), make_labs(VISITS)
IS_MARCH = pl.col("admitted") >= date(2026, 3, 1)


def make_study(visits, labs):
    return {"data": {"encounters": visits, "measurements": labs, "text": "note", **DATA_KEYS}}


def change_march(column, values):
    return UNLABELLED.with_columns(pl.when(IS_MARCH).then(values).otherwise(column).alias(column))


def list_alarms(result):
    return set(result.table.filter("alarm").select("period", "check", "name").rows())


@pytest.fixture(scope="module")
def model():
    visits = make_visits(1000, seed=1)
    cohort = cf.Cohort(**make_study(visits, make_labs(visits))["data"])
    task = {"labels": "died", "label": {"died": {"flag_share": 0.15}}}
    return cf.method("fusion-early", features=["ngrams", "structured"]).fit(cohort, task)


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    """A run's model, whose training data spells each sex in two ways."""
    directory, is_third = tmp_path_factory.mktemp("run"), pl.int_range(pl.len()) % 3 == 0
    visits = make_visits(600, seed=1).with_columns(
        sex=pl.when(is_third).then(pl.col("sex").str.head(1)).otherwise("sex")
    )
    study = {"data": {"encounters": visits, **DATA_KEYS}, "task": {"labels": "died"}}
    cf.run(study | {"validation": {"folds": 2}}, directory, methods="structured")
    return directory / "models/structured"


def test_unchanged_data_has_no_alarm_and_the_alert_rate_of_the_saved_threshold(model):
    study = make_study(UNLABELLED, LABS)
    result = cf.monitor(model, study)
    assert (result.alarms, result.cautions) == ([], [])
    rates = result.table.filter(check="alert_rate")
    assert rates["period"].to_list() == ["2026-01", "2026-02", "2026-03", "all"]
    assert rates["expected"][0] == pytest.approx(0.15, abs=0.005)
    assert rates["value"][-1] == (cf.predict(model, study)["predicted"] == "1").mean()
    assert "performance" not in result.table["check"]


@pytest.mark.parametrize(
    ("visits", "check", "name"),
    [
        (change_march("note", pl.lit("SEE CHART")), "shift", "notes"),
        (change_march("note", pl.lit(None)), "missing", "notes"),
        (change_march("weight", pl.col("weight") * 2.2), "shift", "weight"),
        (change_march("age", pl.lit(60)), "shift", "age"),
        (change_march("sex", pl.lit("not stated")), "shift", "sex"),
    ],
)
def test_a_changed_column_raises_an_alarm_in_its_period_only(model, visits, check, name):
    alarms = list_alarms(cf.monitor(model, make_study(visits, LABS)))
    assert ("2026-03", check, name) in alarms
    assert {period for period, *_ in alarms} <= {"2026-03", "all"}


def test_a_rare_test_that_vanishes_and_a_test_in_another_unit_raise_alarms(model):
    labs = LABS.filter(name="creatinine").with_columns(pl.col("value") * 2)
    alarms = list_alarms(cf.monitor(model, make_study(UNLABELLED, labs)))
    assert {("all", "missing", "troponin"), ("all", "shift", "creatinine")} <= alarms


def test_feeds_that_stop_are_one_alarm(model):
    study = {"data": {"encounters": UNLABELLED.drop("note"), **DATA_KEYS}}
    alarm = "notes, measurements, creatinine, troponin: no encounter has a value"
    assert any(text.startswith(alarm) for text in cf.monitor(model, study, period="year").alarms)


def test_the_command_exits_with_1_only_on_an_alarm(saved_model, tmp_path, capsys):
    table, out = tmp_path / "new.csv", tmp_path / "out"
    UNLABELLED.with_columns(pl.col("age") * 365).write_csv(table)
    status, output, _ = run_command(capsys, "monitor", saved_model, table, "--out", out)
    assert status == 1
    assert "invalid charts: the share without a prediction is 100.0%" in output
    assert "Alarm: age:" in output
    assert len(pl.read_csv(out / "unscored.csv")) == len(VISITS)
    UNLABELLED.write_csv(table)
    assert run_command(capsys, "monitor", saved_model, table, "--out", out)[0] == 0
    assert not pl.read_csv(out / "monitor.csv")["alarm"].any()
    assert "No alarm." in (out / "monitor.html").read_text()
    assert not (out / "unscored.csv").exists()


def test_an_empty_variable_is_an_alarm_that_can_be_ignored(saved_model):
    visits = UNLABELLED.with_columns(weight=None)
    assert ("all", "missing", "weight") in list_alarms(cf.monitor(saved_model, visits))
    assert cf.monitor(saved_model, visits, ignore="Weight").alarms == []
    with pytest.raises(cf.InputError, match=r"'wieght' is not monitored.*weight"):
        cf.monitor(saved_model, visits, ignore="wieght")


def test_performance_is_shown_once_labels_exist_and_its_loss_is_an_alarm(saved_model):
    assert cf.monitor(saved_model, VISITS).alarms == []
    shuffled = pl.when(~IS_MARCH).then(pl.col("died").shuffle(seed=0))
    result = cf.monitor(saved_model, VISITS.with_columns(died=shuffled))
    aurocs = result.table.filter(statistic="auroc")
    assert aurocs["period"].to_list() == ["2026-01", "2026-02", "all"]
    assert aurocs["alarm"].all()
    assert (aurocs["low"] < aurocs["value"]).all()


def test_each_kind_of_label_is_monitored():
    model = fit_model(make_visits(600, seed=1), TASK_OF_EVERY_KIND)
    unchanged = cf.monitor(model, VISITS, period="year")
    assert unchanged.alarms == []
    assert unchanged.table.filter(check="alert_rate")["name"].to_list() == [
        "relapse = 1 by 30d",
        "relapse = 1 by 90d",
    ]
    alarms = cf.monitor(model, make_visits(900, seed=2, shift=2), period="year").table.filter(
        "alarm"
    )
    assert {
        ("grade", "observed_expected:2"),
        ("stay", "coverage"),
        ("relapse", "observed_expected"),
    } <= set(alarms.select("name", "statistic").rows())


def test_many_encounters_of_one_patient_count_as_one_patient():
    keys = DATA_KEYS | {"patient": "person"}
    training = make_visits(300, seed=1).with_columns(person="visit")
    model = cf.method("structured").fit(training, "died", **keys)
    visits = pl.concat([UNLABELLED, *[UNLABELLED.sort("age").tail(1)] * 600])
    visits = visits.with_columns(person="visit", visit=np.arange(len(visits)))
    assert cf.monitor(model, visits).alarms == []
    assert cf.monitor(model, visits.with_columns(person="visit")).alarms


def test_periods_come_from_a_column_and_small_ones_are_merged(saved_model):
    def list_periods(visits, **options):
        return cf.monitor(saved_model, visits, **options).table.filter(check="size")["period"]

    assert list_periods(UNLABELLED[:20], period="day").to_list() == ["2026-01-01 to 2026-01-02"]
    assert list_periods(UNLABELLED, since="2026-02-01").to_list() == ["2026-02", "2026-03", "all"]
    assert list_periods(UNLABELLED, by="sex").to_list() == ["female", "male", "all"]
    renamed = UNLABELLED.rename({"admitted": "seen"})
    assert list_periods(renamed, by="seen", period="quarter").to_list() == ["2026-Q1"]
    assert "no dates" in cf.monitor(saved_model, renamed).cautions[0]
    with pytest.raises(cf.InputError, match="only 5 patients"):
        cf.monitor(saved_model, UNLABELLED[:5])


def test_the_page_escapes_text_and_shows_no_small_count(saved_model, tmp_path):
    site = pl.when(IS_MARCH).then(pl.lit(MARKUP)).otherwise(pl.lit("=1+1"))
    weight = pl.when(pl.int_range(pl.len()) >= 3).then("weight")
    result = cf.monitor(
        saved_model, UNLABELLED.with_columns(site=site, weight=weight), tmp_path, by="site"
    )
    assert "<script>" not in result.page
    assert "\n'=1+1," in (tmp_path / "monitor.csv").read_text()
    assert result.table.filter(check="missing", name="weight")["value"][-1] == pytest.approx(
        3 / 900
    )
    assert "under 2%" in result.page
    assert "0.3%" not in result.page


def test_a_model_of_an_earlier_release_is_compared_with_its_profile():
    stored = Path(__file__).parents[2] / "stored"
    visits = pl.concat([pl.read_csv(stored / "new.csv")] * 20)
    visits = visits.with_columns(visit=np.arange(len(visits)), age=pl.col("age") + 25)
    result = cf.monitor(stored / "v2/structured-boosted", visits)
    assert ("all", "shift", "age") in list_alarms(result)
    assert any("earlier release" in caution for caution in result.cautions)
