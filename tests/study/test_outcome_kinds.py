"""The commands on the demo's cohort, with classes, a number and a time to an event together."""

import shutil

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import chartfuse as cf
from chartfuse.study.commands.demo import write_demo
from chartfuse.study.study_file import Study
from tests.methods.contract.test_outcome_kinds import OUTCOME_SETTINGS
from tests.report.conftest import browser, open_page  # noqa: F401  (fixtures)
from tests.server.conftest import start_server  # noqa: F401  (a fixture)

METHOD, STAY = "fusion-early", "days_in_hospital"
OVERRIDES = {
    "task.labels": [STAY, "intensive_care", "outcome"],
    "task.label": {"outcome": OUTCOME_SETTINGS},
    "validation.folds": 2,
    f"methods.{METHOD}.features": ["structured", "ngrams"],
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo"), 130)


@pytest.fixture(scope="module")
def results(study):
    results = cf.run(study, study.parent / "out", methods=METHOD, overrides=OVERRIDES)
    assert results.failures == {}
    return results


@pytest.fixture(scope="module")
def model(results):
    return results.out / "models" / METHOD


@pytest.fixture(scope="module")
def scored(model, study):
    return cf.predict(model, study)


def test_the_files_gain_the_columns_of_each_kind(results, scored):
    predictions, metrics = (
        pl.read_csv(results.out / f"{name}.csv", infer_schema=False)
        for name in ("predictions", "metrics")
    )
    common = ["predicted", "class", "probability", "horizon", "low", "high"]
    assert predictions.columns == ["id", "method", "label", "fold", "truth", *common]
    assert scored.columns == ["id", "label", *common]
    assert metrics.columns == [
        "method",
        "label",
        "metric",
        "value",
        "low",
        "high",
        "class",
        "horizon",
    ]
    stays = predictions.filter(label=STAY).select(pl.col("truth", "predicted").cast(float))
    assert len(stays) == 130
    mae = float(metrics.filter(label=STAY, metric="mae")["value"].item())
    assert (stays["truth"] - stays["predicted"]).abs().mean() == pytest.approx(mae)
    assert len(metrics.filter(pl.col("class") == "death", metric="brier", horizon="90d")) == 1


def test_the_report_has_the_figures_of_each_kind(results, open_page):  # noqa: F811
    text = open_page(results.out / "report.html").text_content("main")
    for part in (
        "Predicted against observed",
        f"MAE reduction of {METHOD} for {STAY}, by subgroup",
    ):
        assert part in text
    assert text.count("Confusion matrices for") == 1
    assert "at risk" in text


def test_a_small_number_of_missed_values_is_not_disclosed(study, tmp_path):
    overrides = {"task.labels": [STAY], "validation.folds": 2}
    results = cf.run(study, tmp_path, methods="structured", limit=60, overrides=overrides)
    stays = results.predictions
    assert 0 < (~stays["truth"].is_between(stays["low"], stays["high"])).sum() < 11
    assert "hold a withheld share of the values" in (tmp_path / "report.html").read_text()


def test_stored_results_are_reopened_beside_a_new_method(results, study, tmp_path):
    output_directory = shutil.copytree(results.out, tmp_path / "out")
    extended = cf.run(study, output_directory, methods="structured", overrides=OVERRIDES)
    assert_frame_equal(extended.predictions.filter(method=METHOD), results.predictions)
    assert set(extended.differences["label"]) == set(OVERRIDES["task.labels"])


def test_held_out_values_change_no_estimate(study, tmp_path):
    table = pl.read_csv(study.parent / "encounters.csv")
    is_test = pl.int_range(pl.len()) >= 100
    table = table.with_columns(
        split=pl.when(is_test).then(pl.lit("test")).otherwise(pl.lit("train"))
    )

    def predict_stays(factor):
        stays = pl.col(STAY) * pl.when(is_test).then(factor).otherwise(1)
        tables = {
            "data": {"encounters": table.with_columns(stays), "features": ["age", "sex"]},
            "task": {"labels": [STAY]},
            "validation": {"split_column": "split"},
        }
        return cf.run(tables, tmp_path / str(factor), methods="structured").predictions.drop(
            "truth"
        )

    assert_frame_equal(predict_stays(1), predict_stays(-50), check_exact=True)


def test_evaluate_judges_each_kind_on_new_patients(model, tmp_path):
    results = cf.evaluate(model, write_demo(tmp_path / "new", 180), tmp_path / "out")
    assert results.predictions["id"].n_unique() == 50
    assert results.metrics.filter(label=STAY, metric="mae_reduction")["value"].item() > 0.1
    assert results.metrics.filter(label="outcome", metric="c_index")["value"].max() > 0.6


def test_export_writes_only_the_binary_label(results, study, tmp_path):
    table = pl.read_csv(study.parent / "encounters.csv").with_columns(
        pl.col("patient").str.slice(1)
    )
    tables = {
        "data": {"encounters": table, "id": "visit", "patient": "patient", "time": "admitted"}
    }
    assert [path.stem for path in cf.export_meds(results.out, tables, tmp_path)] == [
        "intensive_care"
    ]


def test_the_model_gives_the_numbers_of_predict(model, study, scored):
    saved, cohort = cf.load(model), Study.read(study).read_cohort()
    expected = scored.filter(label=STAY).select(pl.col("predicted").cast(float), "low", "high")
    assert saved.classes[STAY] == ("estimate", "low", "high")
    np.testing.assert_array_equal(saved.predict_proba(cohort)[STAY], expected)
    np.testing.assert_array_equal(saved.predict(cohort)[STAY], expected["predicted"])


def test_a_patients_page_has_the_interval_and_the_incidence_curves(
    model,
    study,
    scored,
    tmp_path,
    open_page,  # noqa: F811
):
    explanation = cf.explain(model, study, "V001", tmp_path / "page.html")
    page, stay = open_page(tmp_path / "page.html"), scored.row(0, named=True)
    assert f"{stay['low']:.3g} to {stay['high']:.3g}" in page.inner_text(".answer")
    assert "relapse" in page.text_content(".answer svg")
    assert "Change in the estimate" in page.text_content("main")
    assert f"{STAY}: {float(stay['predicted']):.3g}," in repr(explanation)


def test_the_service_returns_each_kind(model, start_server):  # noqa: F811
    client, chart = start_server(model), {"variables": {"age": 80, "sex": "male"}}
    assert client.get("/model").json()["kinds"][STAY] == "regression"
    response = client.post("/predict?evidence=true", json=chart).json()
    risks, table = response["risks"], cf.predict(model, pl.DataFrame([chart["variables"]]))
    expected = table.select(pl.col("predicted"), "low", "high").row(0)
    assert [risks[STAY][key] for key in ("predicted", "low", "high")] == pytest.approx(
        [*map(float, expected)]
    )
    assert set(risks["intensive_care"]) == {"probabilities", "predicted", "threshold"}
    incidences = table.filter(label="outcome")["probability"].to_list()
    assert list(risks["outcome"]["probabilities"].values()) == pytest.approx(incidences)
    effects = response["evidence"]["labels"][STAY]["drivers"]["Variables and results"]
    assert set(effects[0]) == {"name", "change"}


def test_check_finds_a_feature_that_gives_a_number_away(study):
    overrides = {
        "task.labels": [STAY],
        "data.derive": {"charge": f"900 * {STAY}"},
        "data.features": ["age", "charge"],
    }
    overview = cf.check(study, overrides=overrides)
    assert [finding.subject for finding in overview.findings if finding.kind == "leak"] == [
        "charge"
    ]
    assert sum(overview.labels[STAY].values()) == 130


def test_only_a_request_for_all_methods_skips_those_that_need_classes(study):
    overrides = OVERRIDES | {"run.methods": ["all"]}
    methods = cf.check(study, overrides=overrides).expected_seconds
    assert "auto" in methods
    assert "prompt-text" not in methods
    with pytest.raises(cf.InputError, match="prompt-text only chooses among classes"):
        cf.check(study, overrides=OVERRIDES | {"run.methods": ["prompt-text"]})
