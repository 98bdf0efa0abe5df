"""A second command into an output directory adds to its study's results, or is refused."""

import shutil

import polars as pl
import pytest

import chartfuse as cf
from chartfuse.cli import main
from chartfuse.cohort.faults import InvalidChartsError
from chartfuse.engines.hub import ModelUnavailableError
from chartfuse.engines.model_pool import ModelPool
from chartfuse.study.cross_validator import CrossValidator
from tests.report.studies import make_encounters, write_study

ENCOUNTERS = make_encounters(80).with_columns(other=1 - pl.col("died"))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    study = write_study(directory, ENCOUNTERS, validation={"subgroups": None})
    cf.run(study, directory / "out", methods="text-ngrams")
    return directory


@pytest.fixture
def study(template, tmp_path):
    """A moved copy of a study, whose directory `out` holds the results of text-ngrams."""
    shutil.copytree(template, tmp_path / "study")
    shutil.rmtree(tmp_path / "study/out/cache", ignore_errors=True)
    return tmp_path / "study"


def read_results(out):
    files = [path for path in out.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in files if "cache" not in path.parts}


def read_rows(path, method):
    return pl.read_csv(path, infer_schema=False).filter(method=method)


def list_methods(out):
    return pl.read_csv(out / "metrics.csv")["method"].unique(maintain_order=True).to_list()


def patch_validation(monkeypatch, method, get_error):
    validate = CrossValidator.cross_validate

    def validate_or_raise(validator, pipeline):
        if pipeline.name == method and (error := get_error(validator.cohort)):
            raise error
        return validate(validator, pipeline)

    monkeypatch.setattr(CrossValidator, "cross_validate", validate_or_raise)


def test_the_same_study_in_another_row_order_adds_its_methods(study):
    out = study / "out"
    before = read_rows(out / "predictions.csv", "text-ngrams").sort("id", "class")
    ENCOUNTERS.reverse().write_csv(study / "encounters.csv")
    results = cf.run(study, out, methods="structured")
    assert list_methods(out) == ["structured", "text-ngrams"]
    assert read_rows(out / "predictions.csv", "text-ngrams").sort("id", "class").equals(before)
    assert set(results.differences["method"]) == {"text-ngrams"}
    assert "text-ngrams" in pl.read_csv(out / "timings.csv")["stage"]
    assert cf.load(out / "models/text-ngrams").name == "text-ngrams"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"limit": 60}, "other data"),
        ({"overrides": {"data.features": ["age"]}}, "other data"),
        ({"overrides": {"task.labels": ["other"]}}, "other labels"),
        ({"overrides": {"run.seed": 1}}, "another validation split"),
    ],
)
def test_another_study_is_refused(study, options, cause):
    before = read_results(study / "out")
    with pytest.raises(cf.InputError, match=f"{cause}.*--replace"):
        cf.run(study, study / "out", methods="structured", **options)
    assert read_results(study / "out") == before


def test_replace_leaves_no_stale_model_and_keeps_other_files(study):
    out = study / "out"
    (out / "models/notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(study), f"--out={out}", "--methods=structured", "--limit=60", "--replace"])
    assert list_methods(out) == ["structured"]
    assert {path.name for path in (out / "models").iterdir()} == {"structured", "notes.txt"}
    assert not list(out.rglob("text-ngrams*"))


def test_replace_deletes_nothing_if_the_new_study_is_invalid(study):
    before = read_results(study / "out")
    with pytest.raises(cf.InputError, match="needs images"):
        cf.run(study, study / "out", methods="image", replace=True)
    assert read_results(study / "out") == before


@pytest.mark.parametrize("state", ["absent, as in release 0.1.0", "damaged"])
def test_results_without_a_readable_state_are_not_overwritten(study, state):
    if state == "damaged":
        (study / "out/run-state/manifest.json").write_text("{")
    else:
        shutil.rmtree(study / "out/run-state")
    before = read_results(study / "out")
    for command in (cf.run, cf.summarize):
        with pytest.raises(cf.InputError, match="--replace"):
            command(study, study / "out")
    assert read_results(study / "out") == before


def test_evaluate_repeats_its_own_results_and_refuses_others(study, tmp_path):
    model, out = study / "out/models/text-ngrams", tmp_path / "external"
    external = write_study(tmp_path / "later", make_encounters(60, seed=1, first=1000))
    assert cf.evaluate(model, external, out).metrics.equals(
        cf.evaluate(model, external, out).metrics
    )
    with pytest.raises(cf.InputError, match="other data"):
        cf.evaluate(model, external, out, limit=50)
    with pytest.raises(cf.InputError, match="another command"):
        cf.run(external, out)
    with pytest.raises(cf.InputError, match="the input"):
        cf.evaluate(model, external, study / "out", replace=True)


def test_a_chart_that_a_later_method_finds_invalid_is_left_out_of_all(study, monkeypatch):
    error = InvalidChartsError({"VISIT00007": "It is damaged."})
    patch_validation(
        monkeypatch, "structured", lambda cohort: "VISIT00007" in cohort.encounters["id"] and error
    )
    for method in ("structured", "text-ngrams"):
        results = cf.run(study, study / "out", methods=method)
        assert results.predictions.group_by("method").len()["len"].to_list() == [2 * 79] * 2
        assert list(results.left_out) == ["VISIT00007"]


def test_a_failed_refit_keeps_the_earlier_results(study, monkeypatch):
    before = (study / "out/metrics.csv").read_bytes()
    patch_validation(monkeypatch, "text-ngrams", lambda _: MemoryError())
    overrides = {"task.question": "Will the patient die?"}
    results = cf.run(study, study / "out", methods="text-ngrams", overrides=overrides)
    assert list(results.failures) == ["text-ngrams"]
    assert (study / "out/metrics.csv").read_bytes() == before
    assert "from an earlier one" in (study / "out/report.html").read_text()


def test_an_interrupted_run_names_the_missing_methods_first(study, monkeypatch):
    patch_validation(monkeypatch, "auto", lambda _: KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        cf.run(study, study / "out", methods="structured,auto")
    body = (study / "out/report.html").read_text().split("<body>")[1]
    assert body.index("auto") < body.index("structured")
    assert "Incomplete" in body
    assert "Recommended model" not in body and "recommended model is" not in body


def test_an_unavailable_pretrained_model_stops_only_its_methods(study, monkeypatch, caplog):
    def raise_unavailable(model_pool, name):
        raise ModelUnavailableError(f"{name} cannot be downloaded.")

    monkeypatch.setattr(ModelPool, "locate", raise_unavailable)
    with pytest.raises(ModelUnavailableError):
        cf.run(study, study / "out", methods="text-cls")
    results = cf.run(study, study / "out", methods="text-cls,structured")
    assert list(results.failures) == ["text-cls"]
    assert list_methods(study / "out") == ["structured", "text-ngrams"]
    assert "text-cls cannot run" in caplog.text
