"""A frame, a cohort or a fitted model is accepted in place of a file."""

import pickle

import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from tests.study.deployment import DATA_KEYS, fit_model, make_visits

TRAINING, NEW = make_visits(200, seed=1), make_visits(100, seed=2)


@pytest.fixture(scope="module")
def model():
    return fit_model(TRAINING, "died")


def test_every_form_of_model_and_data_gives_the_same_risks(model, tmp_path):
    model.save(tmp_path / "model")
    NEW.write_csv(path := tmp_path / "new.csv")
    cohort = cf.Cohort(NEW, **DATA_KEYS)
    expected = model.predict_proba(cohort)["died"]
    for data in (NEW, NEW.lazy(), NEW.to_pandas(), path, cohort):
        np.testing.assert_array_equal(model.predict_proba(data)["died"], expected)
        for source in (model, tmp_path / "model", pickle.loads(pickle.dumps(model))):
            np.testing.assert_array_equal(cf.predict(source, data)["probability"], expected.ravel())


def test_an_empty_row_of_a_frame_keeps_its_position():
    model = cf.method("structured").fit(TRAINING.select("age", "sex", "died"), "died")
    assert list(model.variable_kinds) == ["age", "sex"]
    frame = pl.DataFrame({"age": [40, None, 80], "sex": ["male", None, "male"]})
    assert np.diff(model.predict_proba(frame)["died"][:, 1]).min() > 0


def test_identifiers_keep_their_type(model, tmp_path):
    NEW.write_parquet(parquet := tmp_path / "new.parquet")
    narrow, text = NEW.cast({"visit": pl.Int32}), NEW.cast({"visit": pl.String})
    nullable = NEW.to_pandas().astype({"visit": "Int64"})
    for data, source in [(narrow, narrow), (text, text), (nullable, NEW), (parquet, NEW)]:
        ids = cf.predict(model, data)["id"].unique(maintain_order=True)
        assert ids.equals(source["visit"], check_dtypes=True)


def test_evaluate_takes_one_table_and_a_fitted_model(model, tmp_path):
    visits, overrides = pl.concat([TRAINING[:10], NEW]), {"validation.subgroups": ["sex"]}
    results = cf.evaluate(model, visits, tmp_path, overrides=overrides)
    assert results.predictions["id"].unique(maintain_order=True).equals(NEW["visit"])
    assert results.predictions["probability"].equals(cf.predict(model, NEW)["probability"])
    assert [grouping.column for grouping in results.evaluation.groupings] == ["sex"]


def test_other_objects_and_overrides_get_a_clear_error(model):
    for call, message in [
        (lambda: model.predict_proba(NEW.to_numpy()), "is a ndarray. Pass a pandas"),
        (lambda: model.predict_proba(NEW[:0]), "has no rows"),
        (lambda: cf.predict(model, [1]), "is a list. Pass a study"),
        (lambda: cf.predict(NEW, NEW), "model is a DataFrame"),
        (lambda: cf.predict(cf.Classifier(), NEW), "after its fit"),
        (lambda: cf.predict(model, NEW, overrides=["models.llm=x"]), "model in memory"),
        (lambda: cf.predict(model, NEW, overrides=["data.id=x"]), "needs a study file"),
        (lambda: model.fit(cf.Cohort(NEW), "died", id="visit"), "Give the keys to Cohort"),
    ]:
        with pytest.raises(cf.InputError, match=message):
            call()
