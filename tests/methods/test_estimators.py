import numpy as np
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import chartfuse as cf
from tests.study.deployment import make_labs, make_visits

VISITS = make_visits(300, seed=1)
X, Y = VISITS.select("age", "sex", "note").to_pandas(), VISITS["died"].to_pandas()


@parametrize_with_checks([cf.Classifier("structured"), cf.Regressor("structured")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_grid_search_sets_the_settings_of_a_method():
    estimator = cf.Classifier("structured", text=["note"])
    search = GridSearchCV(estimator, {"selected": [["sex"], ["age"]]}, cv=2, scoring="roc_auc")
    assert search.fit(X, Y).best_params_ == {"selected": ["age"]}
    with pytest.raises(cf.InputError, match="unknown key 'selectd'"):
        clone(estimator).set_params(selectd=True).fit(X, Y)


def test_a_regressor_follows_a_transformer_and_gives_intervals():
    pipeline = make_pipeline(StandardScaler(), cf.Regressor("structured"))
    ages, stays = VISITS.select("age").to_numpy(), VISITS["stay"].to_numpy()
    assert cross_val_score(pipeline, ages, stays, cv=2).min() > 0.3
    low, high = cf.Regressor("structured").fit(ages, stays).predict_interval(ages).T
    assert np.mean((low <= stays) & (stays <= high)) == pytest.approx(0.9, abs=0.04)


def test_the_fitted_model_has_the_names_of_the_data_and_the_same_risks(tmp_path):
    frame = X.set_axis(VISITS["visit"].to_pandas())
    classes = Y.map({0: "home", 1: "ICU"})
    estimator = cf.Classifier("text-ngrams", text="note").fit(frame, classes)
    assert estimator.model_.classes == {"died": ("ICU", "home")}
    estimator.model_.save(tmp_path / "model")
    for model in (estimator, tmp_path / "model"):
        risks = cf.predict(model, X)["probability"]
        np.testing.assert_array_equal(risks, estimator.predict_proba(X).ravel())
    assert list(cf.Classifier("structured").fit(frame, Y).model_.variable_kinds) == list(X)


def test_tables_of_events_and_a_threshold_are_parameters():
    labs = make_labs(VISITS).join(VISITS.select("visit", "died"), "visit")
    labs = labs.with_columns(pl.col("value") + pl.col("died")).drop("died")
    keys = {"id": "visit", "time": "admitted", "measurements": labs, "flag_share": 0.4}
    frame = VISITS.select("visit", "admitted", "sex")
    flags = cf.Classifier("structured", **keys).fit(frame[:200], Y[:200]).predict(frame[200:])
    assert flags.mean() == pytest.approx(0.4, abs=0.15)
    assert flags[Y[200:] == 1].all()


def test_a_few_invalid_rows_get_the_prevalence_and_many_are_an_error():
    estimator = cf.Classifier("structured", text="note").fit(X, Y)
    with pytest.warns(UserWarning, match="1 of 300 rows cannot be scored. The variable 'age'"):
        risks = estimator.predict_proba(X.assign(age=[20_000, *X["age"][1:]]))
    assert risks[0, 1] == Y.mean()
    with pytest.raises(cf.InputError, match="100 of 300 rows cannot be scored"):
        estimator.predict(X.assign(age=X["age"].where(X.index >= 100, X["age"] * 365)))


def test_the_label_cannot_be_a_variable():
    with pytest.raises(cf.InputError, match="'died', which is the label"):
        cf.Classifier("structured").fit(X.assign(died=Y), Y)
