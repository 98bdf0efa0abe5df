"""One invalid chart among a thousand is named, gets no risk, and changes nobody else's."""

import logging

import numpy as np
import polars as pl
import pytest
from PIL import Image

import chartfuse as cf
from chartfuse.cohort.isolation import run_or_raise_faults
from chartfuse.methods.learners.early_fusion import EarlyFusionLearner
from chartfuse.readers import limits
from chartfuse.runtime.errors import InternalError
from chartfuse.study.study_file import Study
from tests.report.studies import make_encounters, write_study

INVALID_ID, INVALID_ROW = "VISIT00437", 437
TASK = cf.Task(labels=["died"])
DATA = {
    "patient": None,
    "time": "seen",
    "image": ["xray"],
    "measurements": "labs.csv",
}


def set_cells(column, value, ids=(INVALID_ID,)):
    is_selected = pl.col("visit").is_in(ids)
    return (
        pl.when(is_selected).then(pl.lit(value)).otherwise(pl.col(column).cast(str)).alias(column)
    )


def write_test_study(directory, *changes, labs=(), first=0, **tables):
    visits = make_encounters(1000, seed=first, first=first).with_columns(
        seen=pl.lit("2024-03-01 12:00")
    )
    has_image = pl.int_range(pl.len()) % 50 == 0
    visits = visits.with_columns(xray=pl.when(has_image).then(pl.lit("a.png")))
    results = visits.select("visit", name=pl.lit("urea"), value="age", time="seen")
    study = write_study(directory, visits.with_columns(*changes), **({"data": DATA} | tables))
    results.with_columns(*labs).write_csv(directory / "labs.csv")
    Image.effect_noise((32, 32), 60).save(directory / "a.png")
    Image.effect_noise((64, 64), 60).save(directory / "cut.jpg")
    # Its start and end markers are intact, so it fails only when it is decoded.
    content = (directory / "cut.jpg").read_bytes()
    (directory / "cut.jpg").write_bytes(
        content[: content.index(b"\xff\xda") + 14] + b"\xff\xc0\xff\xd9"
    )
    (directory / "text.png").write_text("not an image")
    return study


@pytest.fixture(autouse=True)
def faulty_model(monkeypatch):
    """A library that fails on one note, and quotes it."""
    prepare = EarlyFusionLearner.prepare

    def prepare_or_raise(learner, cohort, *arguments):
        for note in cohort.notes.filter(pl.col("text").str.contains("poison"))["text"]:
            raise ValueError(note)
        return prepare(learner, cohort, *arguments)

    monkeypatch.setattr(EarlyFusionLearner, "prepare", prepare_or_raise)
    monkeypatch.setattr(limits, "MAX_NOTE_BYTES", 10_000)


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory, tiny_vision):
    directory = tmp_path_factory.mktemp("trained")
    study = write_test_study(directory, first=5000, models={"vision": tiny_vision})
    return cf.run(study, directory / "out", methods="text-ngrams,image").out / "models"


FAULTS = {
    "does not exist": ("image", [set_cells("xray", "gone.png")], []),
    "text.png cannot be read": ("image", [set_cells("xray", "text.png")], []),
    "cut.jpg cannot be read": ("image", [set_cells("xray", "cut.jpg")], []),
    "'2024-02-30' is not a date": ("text-ngrams", [set_cells("seen", "2024-02-30")], []),
    "'yesterday' is not a date": ("text-ngrams", [], [set_cells("time", "yesterday")]),
    "a note of over": ("text-ngrams", [set_cells("note", "word " * 3000)], []),
    "ValueError in prepare_or_raise": ("text-ngrams", [set_cells("note", "Secretword poison")], []),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_predict_leaves_its_row_empty_and_the_others_as_they_were(
    models_directory, tmp_path, caplog, cause
):
    method, changes, labs = FAULTS[cause]
    expected = cf.predict(models_directory / method, write_test_study(tmp_path))
    actual = cf.predict(models_directory / method, write_test_study(tmp_path, *changes, labs=labs))
    assert actual["id"].equals(expected["id"])
    assert actual.filter(id=INVALID_ID)["predicted", "probability"].rows() == [(None, None)] * 2
    others = pl.col("id") != INVALID_ID
    np.testing.assert_allclose(
        *(table.filter(others)["probability"] for table in (actual, expected))
    )
    assert INVALID_ID in caplog.text and cause in caplog.text and "Secretword" not in caplog.text


def write_study_with_every_fault(directory, **tables):
    ids = {cause: f"VISIT{100 * index + 1:05}" for index, cause in enumerate([*FAULTS, "classes"])}
    id_lists = [[name] for name in ids.values()]
    xray = set_cells("xray", "gone.png", id_lists[0]), set_cells("xray", "text.png", id_lists[1])
    study = write_test_study(
        directory, labs=[set_cells("time", "yesterday", id_lists[4])], **tables
    )
    visits = pl.read_csv(directory / "encounters.csv")
    for change in (
        *xray,
        set_cells("xray", "cut.jpg", id_lists[2]),
        set_cells("seen", "2024-02-30", id_lists[3]),
        set_cells("note", "word " * 3000, id_lists[5]),
        set_cells("note", "poison", id_lists[6]),
        set_cells("died", "11", id_lists[7]),
    ):
        visits = visits.with_columns(change)
    visits.write_csv(directory / "encounters.csv")
    return study, ids


def test_a_run_equals_the_run_without_the_invalid_charts(tmp_path, tiny_vision):
    study, ids = write_study_with_every_fault(tmp_path, models={"vision": tiny_vision})
    actual = cf.run(study, tmp_path / "out", methods="structured,text-ngrams,image")
    assert not actual.failures
    left_out = dict(pl.read_csv(actual.out / "left_out.csv").rows())
    assert left_out.keys() == set(ids.values())
    assert all(cause in left_out[name] for cause, name in ids.items())
    page = (actual.out / "report.html").read_text()
    assert "Bad charts were left out" in page and "VISIT" not in page
    where = {"data.where": f"visit NOT IN {tuple(ids.values())}"}
    methods = "structured,text-ngrams,image"
    without = cf.run(study, actual.out, methods=methods, overrides=where, replace=True)
    assert actual.predictions.equals(without.predictions)
    assert not (actual.out / "left_out.csv").exists()


def test_evaluate_and_check_list_the_invalid_charts(models_directory, tmp_path):
    study, ids = write_study_with_every_fault(tmp_path)
    actual = cf.evaluate(models_directory / "text-ngrams", study, tmp_path / "out")
    # This model reads no image.
    assert actual.left_out.keys() == set([*ids.values()][3:])
    assert actual.predictions["id"].n_unique() == 995
    assert len(cf.check(study).bad_charts) == 6


def test_summarize_skips_the_invalid_charts(tmp_path, tiny_llm, tiny_vision):
    models = {"llm": tiny_llm, "vision": tiny_vision, "engine": "transformers"}
    changes = [
        set_cells("xray", "cut.jpg", ["VISIT00007"]),
        set_cells("seen", "soon", ["VISIT00011"]),
    ]
    study = write_test_study(tmp_path, *changes, models=models, agents={"max_tokens": 2})
    pl.read_csv(tmp_path / "encounters.csv").head(24).write_csv(tmp_path / "encounters.csv")
    actual = cf.summarize(study, tmp_path / "out")
    assert len(actual) == 24
    assert actual["summary"].is_null().arg_true().to_list() == [7, 11]
    assert len(pl.read_csv(tmp_path / "out/left_out.csv")) == 2


def test_predicted_arrays_keep_a_row_for_an_invalid_chart(models_directory, tmp_path):
    cohort = Study.read(write_test_study(tmp_path, set_cells("seen", "2024-13-45"))).read_cohort()
    model = cf.load(models_directory / "text-ngrams")
    assert np.isnan(model.predict_proba(cohort)["died"]).any(axis=1).nonzero()[0] == [INVALID_ROW]
    assert (model.predict(cohort)["died"] == "").nonzero()[0] == [INVALID_ROW]
    refitted = cf.method("structured").fit(cohort, cf.Task(labels=["died"]))
    assert refitted.extras["training"]["profile"]["encounters"] == 999
    with pytest.raises(cf.InputError, match=INVALID_ID):
        cf.explain(models_directory / "text-ngrams", tmp_path, INVALID_ID)


def test_a_frame_is_scored_as_its_file_is(models_directory, tmp_path):
    write_test_study(tmp_path, set_cells("seen", "soon"))
    file = tmp_path / "encounters.csv"
    by_file, by_frame = (
        cf.predict(models_directory / "text-ngrams", data) for data in (file, pl.read_csv(file))
    )
    assert by_frame.equals(by_file) and by_frame["probability"].null_count() == 2


def test_an_invalid_date_of_death_is_not_treated_as_survival(tmp_path):
    death = pl.when(pl.col("died") == 1).then(pl.lit("2024-03-09")).alias("death")
    study = write_test_study(tmp_path, death)
    visits = pl.read_csv(tmp_path / "encounters.csv").with_columns(set_cells("death", "2024-03-99"))
    visits.write_csv(tmp_path / "encounters.csv")
    label = {"event": "death", "horizon": "30d", "follow_up_until": "2025-01-01"}
    assert [*cf.check(study, overrides={"task.label.died": label}).bad_charts] == [
        "VISIT00436",
        INVALID_ID,
    ]


def test_an_impossible_number_is_missing(tmp_path, caplog):
    caplog.set_level(logging.INFO, "chartfuse")
    study = write_test_study(
        tmp_path, set_cells("age", "1e308"), labs=[set_cells("value", "-1e308")]
    )
    cohort = Study.read(study).read_cohort()
    assert cohort.variables["age"][INVALID_ROW] is cohort.measurements["value"][INVALID_ROW] is None
    assert INVALID_ID in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("seen", "soon"), "21 of the 1,000 charts are bad.*'soon' is not a date"),
        (("xray", "gone.png"), "21 of the 1,000 charts are bad.*gone.png does not exist"),
        (("note", "poison"), "21 of the 1,000 charts are bad.*ValueError in prepare_or_raise"),
    ],
)
def test_many_invalid_charts_stop_training_and_not_scoring(
    models_directory, tmp_path, tiny_vision, change, message
):
    invalid_ids = [f"VISIT{index:05}" for index in range(1, 22)]
    study = write_test_study(
        tmp_path, set_cells(*change, invalid_ids), models={"vision": tiny_vision}
    )
    method = "image" if "xray" in change else "text-ngrams"
    with pytest.raises(cf.InputError, match=message):
        cf.method(method, vision=str(tiny_vision)).fit(Study.read(study).read_cohort(), TASK)
    risks = cf.predict(models_directory / method, study)
    assert sorted(set(risks.filter(pl.col("probability").is_null())["id"])) == invalid_ids


def test_one_date_in_another_field_order_rejects_the_column(tmp_path):
    study = write_test_study(tmp_path, pl.lit("25/03/2024").alias("seen"))
    visits = pl.read_csv(tmp_path / "encounters.csv").with_columns(set_cells("seen", "03/25/2024"))
    visits.write_csv(tmp_path / "encounters.csv")
    with pytest.raises(cf.InputError, match="row 439: '03/25/2024' has the month first"):
        cf.check(study)


def test_a_failure_on_every_chart_is_not_bisected():
    calls = []

    def raise_key_error(cohort):
        calls.append(len(cohort))
        raise KeyError("Secretword")

    with pytest.raises(InternalError, match="KeyError in raise_key_error") as raised:
        run_or_raise_faults(cf.Cohort(make_encounters(1000)), raise_key_error)
    assert calls == [1000, 1, 1, 1] and "Secretword" not in str(raised.value)
