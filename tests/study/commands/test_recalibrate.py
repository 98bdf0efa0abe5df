import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from tests.cli.invocation import run_command
from tests.study.deployment import DATA_KEYS, TASK_OF_EVERY_KIND, fit_model, make_visits

TRAINING, SITE = make_visits(600, seed=1), make_visits(800, seed=2, shift=1.1)
LATER = make_visits(4000, seed=3, shift=1.1)


@pytest.fixture(scope="module")
def model():
    return fit_model(TRAINING, {"labels": "died", "label": {"died": {"sensitivity": 0.8}}})


@pytest.fixture(scope="module")
def results(model, tmp_path_factory):
    return cf.recalibrate(model, SITE, tmp_path_factory.mktemp("recalibrated"))


def get_metrics(results, metric, **columns):
    rows = results.metrics.filter(metric=metric, **columns).unique("method", keep="first")
    return dict(rows.select("method", "value").rows())


def test_a_doubled_prevalence_is_corrected_for_later_patients_too(model, results):
    ratios = get_metrics(results, "observed_expected")
    assert ratios["before"] > 1.6
    assert 0.9 < ratios["after"] < 1.1
    old, new = (x.predict_proba(LATER)["died"][:, 1] for x in (model, cf.load(results.out)))
    assert LATER["died"].sum() / old.sum() > 1.6
    assert 0.9 < LATER["died"].sum() / new.sum() < 1.1
    assert (np.diff(new[old.argsort()]) >= 0).all()
    assert "observed over expected goes from" in (results.out / "report.html").read_text()


def test_the_threshold_follows_the_models_rule_or_else_the_studys(model, results, tmp_path):
    is_flagged = results.model.predict(SITE)["died"] == "1"
    assert is_flagged[SITE["died"] == 1].mean() == pytest.approx(0.8, abs=0.01)
    overrides = {"task.label.died.flag_share": 0.1}
    cf.recalibrate(model, SITE, tmp_path, overrides=overrides)
    rate = cf.monitor(tmp_path, SITE).table.filter(check="alert_rate", period="all")
    assert rate.select("value", "expected").row(0) == pytest.approx((0.1, 0.1), abs=0.005)


def test_a_folds_predictions_come_from_a_calibration_that_did_not_see_it(model, results, tmp_path):
    held_out = results.predictions.filter(method="after", fold="1", **{"class": "1"})
    is_held_out = SITE["visit"].is_in(held_out["id"].implode())
    others = cf.recalibrate(model, SITE.filter(~is_held_out).reverse(), tmp_path).model
    expected = others.predict_proba(SITE.filter(is_held_out))["died"][:, 1]
    np.testing.assert_allclose(held_out["probability"], expected)


def test_evaluate_leaves_out_the_patients_of_both_fits(results, tmp_path):
    visits = pl.concat([TRAINING[:50], SITE[:50], LATER[:200]])
    evaluated = cf.evaluate(results.model_directory, visits, tmp_path)
    assert set(evaluated.predictions["id"]) == set(LATER["visit"][:200])


def test_each_kind_of_label_is_recalibrated(tmp_path):
    results = cf.recalibrate(fit_model(TRAINING, TASK_OF_EVERY_KIND), SITE[:400], tmp_path)
    for label, metric, ideal in [
        ("grade", "observed_expected:2", 1),
        ("stay", "coverage", 0.9),
        ("relapse", "observed_expected", 1),
    ]:
        values = get_metrics(results, metric, label=label)
        assert abs(values["after"] - ideal) < 0.05 < 0.1 < abs(values["before"] - ideal)
    np.testing.assert_equal(
        cf.load(tmp_path).predict_proba(LATER), results.model.predict_proba(LATER)
    )


def test_the_command_saves_a_copy_and_never_overwrites_the_model(model, tmp_path, capsys):
    path, table = tmp_path / "site/models/structured", tmp_path / "site.csv"
    model.save(path, hashes=False)
    SITE[:200].write_csv(table)
    status, output, _ = run_command(capsys, "recalibrate", path, table, "--out", tmp_path / "new")
    output = " ".join(output.split())
    assert status == 0
    assert "the new calibration is imprecise" in output
    assert "could not be checked" in output
    arguments = "recalibrate", path, table, "--out", tmp_path / "site", "--replace"
    status, _, errors = run_command(capsys, *arguments)
    assert (status, "Choose another --out" in errors) == (2, True)
    assert cf.load(path).describe()["thresholds"] == model.describe()["thresholds"]


@pytest.mark.parametrize(
    ("visits", "message"),
    [(TRAINING, "trained on every patient"), (SITE[:30], "recalibration needs 20")],
)
def test_unsuitable_data_is_refused(model, tmp_path, visits, message):
    with pytest.raises(cf.InputError, match=message):
        cf.recalibrate(model, visits, tmp_path)


def test_a_bedside_score_keeps_its_points_and_gets_a_new_table_of_risks(tmp_path):
    model = cf.method("points").fit(TRAINING, "died", **DATA_KEYS)
    results = cf.recalibrate(model, SITE[:300], tmp_path)
    risks = results.model.predict_proba(SITE)["died"][:, 1]
    assert set(risks.round(9)) <= set(results.points_to_risk["value"].round(9))
    assert (tmp_path / "points.html").exists()
