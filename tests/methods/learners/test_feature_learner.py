import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from chartfuse.engines.encoders import int8
from tests.methods.planted import make_signal_table, write_cohort

TABLE = make_signal_table(60)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(TABLE, tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="module")
def unannotated():
    return cf.Cohort(TABLE, id="visit", text="note")


def fit_model(name, cohort, label, **settings):
    return cf.method(name, preset="tiny", **settings).fit(cohort, cf.Task(labels=[label]))


def predict_uncalibrated(model, cohort):
    fitted = model.fitted
    inputs = fitted.prepare(cohort).inputs
    return fitted.pipeline.learner.predict(fitted.learner_state, inputs, fitted.labels).values


@pytest.mark.parametrize(
    "name", ["structured", "fusion-early", "fusion-late-average", "fusion-moe"]
)
def test_only_the_selected_inputs_are_read(name, cohort, tiny_encoder, tmp_path):
    settings = {"encoder": tiny_encoder, "modalities": ["notes", "variables", "measurements"]}
    model = fit_model(name, cohort, "in_measurements", selected=["lactate"], **settings)
    modified = write_cohort(TABLE.with_columns(age=1, ward=pl.lit("a")), tmp_path)
    risks = [model.predict_proba(charts)["in_measurements"] for charts in (cohort, modified)]
    np.testing.assert_allclose(*risks)
    assert model.inner_auroc > 0.9


def test_a_network_applies_and_saves_the_lasso_selection(cohort, tiny_encoder, tmp_path):
    model = fit_model(
        "fusion-dual-attention", cohort, "in_codes", encoder=tiny_encoder, selected=True
    )
    model.save(tmp_path / "model")
    modified = write_cohort(TABLE.with_columns(age=1), tmp_path)
    reloaded = cf.load(tmp_path / "model").predict_proba(modified)["in_codes"]
    np.testing.assert_allclose(reloaded, model.predict_proba(cohort)["in_codes"], atol=1e-5)
    assert model.inner_auroc > 0.9


def test_a_misspelt_selection_gets_a_suggestion(cohort):
    with pytest.raises(cf.InputError, match="Did you mean 'lactate'"):
        fit_model("structured", cohort, "in_codes", selected=["lactat"])


def test_a_missing_modality_does_not_affect_a_late_average(cohort):
    late = fit_model("fusion-late-average", cohort, "in_codes", features=["ngrams", "structured"])
    structured = fit_model("structured", cohort, "in_codes")
    without_notes = cohort.only(["variables", "measurements", "codes"])
    np.testing.assert_allclose(
        predict_uncalibrated(late, without_notes), predict_uncalibrated(structured, without_notes)
    )


def test_contributions_name_the_word_and_the_variable(cohort):
    row = TABLE["in_notes"].arg_max()
    for name, label, block, expected in [
        ("text-ngrams", "in_notes", "ngrams", "severe"),
        ("structured-boosted", "in_codes", "structured", "I50"),
    ]:
        model = fit_model(name, cohort, label)
        effects = model.fitted.compute_contributions(cohort.take([row]), 0, TABLE[label][row])[
            block
        ]
        assert max(effects, key=effects.get) == expected


def test_a_model_trained_on_annotations_requires_them_for_scoring(
    cohort, unannotated, tiny_encoder, tiny_tagger
):
    model = fit_model(
        "text-entities-sum", cohort, "in_notes", encoder=tiny_encoder, tagger=tiny_tagger
    )
    with pytest.raises(cf.InputError, match="trained on annotated entities"):
        model.predict_proba(unannotated)


@pytest.mark.parametrize("name", ["text-entities-gated", "text-concept-cnn"])
def test_a_model_trained_with_a_tagger_ignores_annotations(
    name, cohort, unannotated, tiny_encoder, tiny_tagger, tmp_path
):
    settings = {"encoder": tiny_encoder, "tagger": tiny_tagger, "epochs": 1}
    fit_model(name, unannotated, "in_notes", **settings).save(tmp_path / "model")
    model = cf.load(tmp_path / "model")
    np.testing.assert_allclose(
        *(model.predict_proba(charts)["in_notes"] for charts in (cohort, unannotated))
    )
    assert model.details["entities"] == "tagger"


@pytest.mark.skipif(not int8.is_supported(), reason="int8 is for x86 processors")
def test_scoring_in_another_precision_logs_a_warning(unannotated, tiny_encoder, tmp_path, caplog):
    fit_model("text-cls", unannotated, "in_notes", encoder=tiny_encoder).save(tmp_path / "model")
    cf.load(tmp_path / "model", overrides={"models.precision": "fp32"}).predict_proba(unannotated)
    assert "encoded in int8, and is scored in fp32" in caplog.text
