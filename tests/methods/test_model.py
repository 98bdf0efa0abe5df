import json

import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from chartfuse.methods.pipeline import Pipeline
from tests.methods.planted import make_signal_table

TABLE = make_signal_table(48)
COHORT = cf.Cohort(TABLE, id="visit", features=["age", "lactate"])
TASK = cf.Task(labels=["in_measurements"])


def test_an_unfitted_model_raises_an_input_error(tmp_path):
    model = cf.method("structured")
    assert repr(model) == "<Model structured, not fitted>"
    with pytest.raises(cf.InputError, match="not fitted"):
        model.save(tmp_path / "model")
    with pytest.raises(cf.InputError, match="not fitted"):
        model.predict_proba(COHORT)


def test_a_failed_refit_keeps_the_earlier_fit():
    model = cf.method("structured").fit(COHORT, TASK)
    expected_risks, expected_description = model.predict_proba(COHORT), model.describe()
    # With a single patient the fit fails late, after the features have been fitted.
    one_patient = cf.Cohort(
        TABLE.with_columns(patient=pl.lit("p0")), patient="patient", features=["ward"]
    )
    with pytest.raises(cf.InputError, match="Too few training patients"):
        model.fit(one_patient, cf.Task(labels=["in_variables"]))
    assert repr(model) == "<Model structured, fitted to in_measurements>"
    assert model.describe() == expected_description
    np.testing.assert_equal(model.predict_proba(COHORT), expected_risks)


def test_an_interrupted_first_fit_leaves_the_model_unfitted(monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Pipeline, "fit", raise_interrupt)
    model = cf.method("structured")
    with pytest.raises(KeyboardInterrupt):
        model.fit(COHORT, TASK)
    assert repr(model) == "<Model structured, not fitted>"


def test_a_refit_does_not_modify_the_earlier_fitted_pipeline():
    model = cf.method("structured").fit(COHORT, TASK)
    earlier = model.fitted
    expected = earlier.predict(COHORT).values
    model.fit(COHORT.take(np.arange(30)), cf.Task(labels=["in_variables"]))
    np.testing.assert_equal(earlier.predict(COHORT).values, expected)


@pytest.mark.parametrize(
    ("name", "settings", "ignored_keys"),
    [
        ("structured", {"window": 512, "selected": True}, ["window"]),
        ("structured", {"window": 64, "features": ["structured", "document"]}, []),
        ("text-ngrams", {"selected": True}, ["selected"]),
        ("text-cls", {"entities": "tagger", "pooling": "cls"}, ["entities"]),
        ("fusion-gated", {"experts": 1, "heads": 3, "width": 32}, ["experts", "heads"]),
        ("fusion-moe", {"experts": 8, "top_k": 1}, []),
        ("text-concept-cnn", {"entities": "tagger", "overlap": 0}, ["overlap"]),
    ],
)
def test_each_ignored_setting_is_named_in_a_warning(name, settings, ignored_keys, caplog):
    cf.method(name, **settings).warn_about_ignored_settings()
    assert [message.split()[0] for message in caplog.messages] == [
        f"methods.{name}.{key}" for key in ignored_keys
    ]


def test_an_ignored_setting_warns_in_a_fit_and_not_in_a_saved_model(tmp_path, caplog):
    cf.method("structured", window=64).fit(COHORT, TASK).save(tmp_path / "model")
    assert caplog.text.count("methods.structured.window has no effect") == 1
    caplog.clear()
    cf.load(tmp_path / "model").fit(COHORT, TASK)
    assert "no effect" not in caplog.text


def test_a_model_opens_whatever_learner_class_it_names(tmp_path):
    model = cf.method("structured").fit(COHORT, TASK)
    model.save(tmp_path / "model")
    content = json.loads((tmp_path / "model/model.json").read_text())
    del content["checksum"]
    content |= {"format_version": 1, "learner": "chartfuse.methods.removed:Removed"}
    (tmp_path / "model/model.json").write_text(json.dumps(content))
    assert cf.load(tmp_path / "model").describe()["learner"] == model.spec.learner
