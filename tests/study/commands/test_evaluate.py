import shutil

import polars as pl
import pytest

import chartfuse as cf
from chartfuse.cli import main
from tests.report.studies import make_encounters, write_study


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    cf.run(write_study(directory, make_encounters()), directory / "out", methods="structured")
    return directory / "out/models/structured"


def get_evaluated_ids(results):
    return set(results.predictions["id"])


def test_the_command_scores_as_predict_does_and_shows_the_shift(model, tmp_path, capsys):
    older = make_encounters(seed=1, first=1000, older_by=20).with_columns(
        pl.col("age").clip(0, 105)
    )
    study = write_study(tmp_path, older)
    with pytest.raises(SystemExit, match="0"):
        main(["evaluate", str(model), str(study), "--out", str(tmp_path / "out")])
    written = pl.read_csv(tmp_path / "out/predictions.csv")
    assert written["probability"].to_list() == cf.predict(model, study)["probability"].to_list()
    assert "shifted since training: age." in capsys.readouterr().out
    page = (tmp_path / "out/report.html").read_text()
    assert "Its risks run too high" in page
    assert "shifted most since training" in page


def test_training_patients_are_left_out_and_counted(model, tmp_path):
    later = make_encounters(seed=1, first=300).with_columns(visit="new" + pl.col("visit"))
    results = cf.evaluate(model, write_study(tmp_path, later), tmp_path / "out")
    assert get_evaluated_ids(results) == set(later["visit"][100:])
    assert (
        "100: of a patient that the model was trained on"
        in (results.out / "report.html").read_text()
    )


def test_the_report_says_when_overlap_could_not_be_checked(model, tmp_path):
    copy = shutil.copytree(model.parent, tmp_path / "models") / model.name
    study = write_study(tmp_path, make_encounters(60))
    results = cf.evaluate(copy, study, tmp_path / "out")
    assert "could not be checked" in (results.out / "report.html").read_text()
    assert cf.explain(model, study, "VISIT00001").trained_on is True
    assert cf.explain(copy, study, "VISIT00001").trained_on is None


def test_a_training_chart_is_found_under_a_new_identifier(model, tmp_path):
    renamed = make_encounters().head(40).with_columns(pl.col("visit", "person") + "x")
    new = make_encounters(seed=1, first=1000)
    results = cf.evaluate(model, write_study(tmp_path, pl.concat([renamed, new])), tmp_path / "out")
    assert get_evaluated_ids(results) == set(new["visit"])


def test_sparse_charts_that_are_equal_by_chance_are_not_treated_as_one_patient(tmp_path):
    sparse_data, ages = {"text": None, "features": ["age"]}, pl.int_range(20, 60)
    first = write_study(
        tmp_path / "a", make_encounters(40).with_columns(age=ages), data=sparse_data
    )
    others = make_encounters(40, seed=1, first=1000).with_columns(age=ages)
    cf.run(first, tmp_path / "run", methods="structured")
    second = write_study(tmp_path / "b", others, data=sparse_data)
    results = cf.evaluate(tmp_path / "run/models/structured", second, tmp_path / "out")
    assert len(get_evaluated_ids(results)) == 40


def test_identifiers_that_only_coincide_can_be_declared_unrelated(model, tmp_path):
    study = write_study(tmp_path, make_encounters(seed=1))
    with pytest.raises(cf.InputError, match=r"trained on every .* --unrelated-ids"):
        cf.evaluate(model, study, tmp_path / "out")
    assert (
        len(get_evaluated_ids(cf.evaluate(model, study, tmp_path / "out", unrelated_ids=True)))
        == 400
    )


def test_row_numbers_are_not_treated_as_identifiers(tmp_path):
    unnamed = {"id": None, "patient": None}
    first = write_study(tmp_path / "a", make_encounters(), data=unnamed)
    second = write_study(tmp_path / "b", make_encounters(seed=1), data=unnamed)
    cf.run(first, tmp_path / "run", methods="structured")
    assert (
        len(
            get_evaluated_ids(
                cf.evaluate(tmp_path / "run/models/structured", second, tmp_path / "out")
            )
        )
        == 400
    )


def test_the_saved_model_holds_no_identifier_or_rare_value(model):
    saved = b"".join(path.read_bytes() for path in model.iterdir()).lower()
    assert b"female" in saved
    assert not any(word in saved for word in (b"person0", b"visit0", b"secret"))


def test_the_results_of_a_run_are_not_overwritten(model, tmp_path):
    run, study = model.parents[1], write_study(tmp_path, make_encounters(seed=1, first=1000))
    before = (run / "metrics.csv").read_bytes()
    with pytest.raises(cf.InputError, match="holds the results of"):
        cf.evaluate(model, study, run)
    assert (run / "metrics.csv").read_bytes() == before
