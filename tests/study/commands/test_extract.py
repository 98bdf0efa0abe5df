"""Chart review from the command to the service, with a model whose weights are random."""

import re
import shutil

import polars as pl
import pytest
from safetensors.numpy import load_file, save_file

import chartfuse as cf
from tests.cli.invocation import run_command
from tests.server.conftest import start_server  # noqa: F401

CHART_COUNT = 60
QUESTIONS = {
    "wheeze": {"question": "Does the patient wheeze?", "default": "no"},
    "nyha": {"question": "What is the NYHA class?", "classes": ["C1", "C2", "C3"]},
    "weight": {"question": "What is the weight?", "kind": "number", "unit": "kg"},
}


def make_charts():
    rows = [
        {
            "id": f"e{index}",
            "admitted": "2024-01-10",
            "age": 50 + index % 7,
            "note": f"{'Audible whistling' if index % 2 else 'Quiet chest'}. "
            + f"<b>NYHA class {1 + index % 3} & stable. Weight {60 + index % 4}.5 kg."
            * (index > 2),
            "died": int(index % 3 == 2),
        }
        for index in range(CHART_COUNT)
    ]
    return pl.DataFrame(rows)


def make_reviews():
    answers = ["no", "YES"] * (CHART_COUNT // 2)
    return pl.DataFrame({"id": make_charts()["id"], "name": "wheeze", "reviewed": answers})


@pytest.fixture(scope="module")
def undecided_llm(tiny_llm, tmp_path_factory):
    """A random model with logits near 0, so that the words of a note decide the answer."""
    directory = shutil.copytree(tiny_llm, tmp_path_factory.mktemp("undecided") / "model")
    weights = load_file(directory / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] / 100
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return str(directory)


@pytest.fixture(scope="module")
def make_study(undecided_llm, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))

    def build_study(*names, task=None, **data):
        questions = {name: QUESTIONS[name] for name in names}
        keys = {"encounters": make_charts(), "id": "id", "time": "admitted", "text": ["note"]}
        return {
            "data": keys | {"extract": questions} | data,
            "task": task or {},
            "models": {"llm": undecided_llm, "engine": "transformers"},
            "run": {"cache": cache, "methods": ["structured"]},
        }

    return build_study


def test_answers_have_verbatim_quotes_and_do_not_depend_on_the_batch(make_study, tmp_path):
    table = cf.extract(make_study(*QUESTIONS), tmp_path)
    assert pl.read_csv(tmp_path / "extracted.csv", schema=table.schema).equals(table)
    assert table.columns == ["id", "name", "value", "probability", "quote"]
    assert table["name"][:3].to_list() == list(QUESTIONS)
    rows = table.join(make_charts(), on="id").drop_nulls("quote")
    assert rows["note"].str.contains(rows["quote"], literal=True).all()
    assert table.filter(id="e5", name="nyha")["value"].item() == "C3"
    assert table.filter(id="e0", name="weight").row(0)[2:] == (None, 1.0, None)
    study = make_study(*QUESTIONS, encounters=make_charts()[5]) | {"run": {}}
    assert cf.extract(study, tmp_path / "alone").equals(table.filter(id="e5"))


def test_a_note_after_the_prediction_time_is_not_read(make_study, tmp_path):
    times, texts = ["2024-01-09", "2024-01-11"], ["NYHA class 2.", "Correction: NYHA class 3."]
    notes = pl.DataFrame({"id": "e0", "time": times, "text": texts})
    study = make_study("nyha", encounters=make_charts()[0], text=[], notes=notes)
    assert cf.extract(study, tmp_path).select("value", "quote").row(0) == ("C2", texts[0])


def test_a_review_sheet_is_learned_from_and_never_overwritten(undecided_llm, tmp_path, capsys):
    make_charts().write_csv(tmp_path / "charts.csv")
    (tmp_path / "study.toml").write_text(
        '[data]\nencounters = "charts.csv"\nid = "id"\ntext = ["note"]\n'
        '[data.extract.wheeze]\nquestion = "Does the patient wheeze?"\n'
        f'[models]\nllm = "{undecided_llm}"\nengine = "transformers"\n'
    )
    command, sheet = ("extract", tmp_path, "--out", tmp_path / "out"), tmp_path / "out/review.csv"
    assert run_command(capsys, *command, "--sample", 30)[0] == 0
    rows = pl.read_csv(sheet)
    assert (len(rows), rows["reviewed"].count()) == (30, 0)
    rows.drop("reviewed").join(make_reviews(), on=["id", "name"]).write_csv(sheet)
    status, stdout, _ = run_command(capsys, *command, "--reviewed", sheet, "--sample", 10)
    assert status == 0 and re.search(r"kappa: 1.0 \(0.\d+ to 1.0\) on \d+ random charts", stdout)
    values = pl.read_csv(tmp_path / "out/extracted.csv")["value"]
    assert values.to_list() == [None, "yes"] * (CHART_COUNT // 2)
    rows = pl.read_csv(sheet)
    assert (rows["id"].n_unique(), rows["reviewed"].count()) == (40, 30)
    run_command(capsys, *command)
    assert not (tmp_path / "out/agreement.csv").exists()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("e1", "wheeze", "maybe")], "row 1: 'maybe' is not an answer to wheeze. Write no, yes"),
        ([("e1", "wheez", "no")], "no question 'wheez'. Did you mean 'wheeze'"),
        ([("e1", "wheeze", "no"), ("e1", "wheeze", "1")], "another answer"),
        ([("x", "wheeze", "no")], "No review of wheeze has the id"),
        ([("e1", "wheeze", None)], "'reviewed' is empty"),
    ],
)
def test_a_bad_review_is_explained(make_study, tmp_path, rows, message):
    reviews = pl.DataFrame(rows, dict.fromkeys(["id", "name", "reviewed"], pl.String), orient="row")
    with pytest.raises(cf.InputError, match=message):
        cf.extract(make_study("wheeze"), tmp_path, reviewed=reviews)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"extract": {}}, "The study has no question"),
        ({"extract": {"age": {"question": "Age?"}}}, "data.extract.age: .* has that column"),
        ({"extract": {"x": {"question": "X?", "classes": ["a", "A"]}}}, "distinct name"),
        ({"extract": {"x": {"question": "X?", "unit": "kg"}}}, "unit is for a number"),
        ({"extract": {"x": {"question": "X?", "default": "a"}}}, "one of the classes"),
        ({"text": []}, "no encounter has a note"),
    ],
)
def test_a_bad_question_is_explained(make_study, tmp_path, data, message):
    with pytest.raises(cf.InputError, match=message):
        cf.extract(make_study("wheeze", **data), tmp_path)


@pytest.fixture(scope="module")
def trained(make_study, tmp_path_factory):
    """A study whose variables are extracted, and its output directory."""
    study = make_study("nyha", "weight", task={"labels": ["died"]}, features=["nyha", "weight"])
    return study, cf.run(study, tmp_path_factory.mktemp("run")).out


def test_a_saved_model_extracts_its_variables_from_new_charts(trained, start_server, tmp_path):  # noqa: F811
    study, out = trained
    model, charts = out / "models/structured", make_charts()[3:6].drop("died")
    risks = cf.predict(model, charts).filter(pl.col("class") == "1")["probability"]
    assert risks[2] > 0.5 > max(risks[:2])
    assert cf.load(model).predict_proba(charts[2])["died"][0, 1] == pytest.approx(risks[2])
    assert "whistling" not in (model / "model.json").read_text()

    explanation = cf.explain(model, study, "e5", tmp_path / "e5.html")
    assert explanation.risks[0].probabilities[1] == pytest.approx(risks[2])
    assert "&lt;b&gt;NYHA class 3 &amp; stable." in (tmp_path / "e5.html").read_text()

    client = start_server(model)
    inputs = client.get("/model").json()["inputs"]
    reply = client.post(
        "/predict?evidence=true", json={"notes": [{"text": charts["note"][2]}]}
    ).json()
    assert "notes" in inputs["modalities"] and not inputs["variables"] and not reply["warnings"]
    assert reply["risks"]["died"]["probabilities"]["1"] == pytest.approx(risks[2])
    assert reply["evidence"]["extracted"][0]["value"] == "C3"


def test_a_saved_model_refuses_another_language_model(trained, tiny_decoder):
    overrides = {"models.llm": tiny_decoder("llama")}
    with pytest.raises(cf.InputError, match="as its extractor model"):
        cf.predict(trained[1] / "models/structured", make_charts()[5], overrides=overrides)


def test_an_extracted_name_is_a_label_and_a_condition(make_study, tmp_path):
    make_reviews().write_csv(tmp_path / "reviews.csv")
    study = make_study(
        "nyha", task={"labels": ["wheeze"]}, features=["age"], where="age < 56 AND nyha <> 'C1'"
    )
    study["data"]["extract"]["wheeze"] = QUESTIONS["wheeze"] | {
        "reviewed": tmp_path / "reviews.csv"
    }
    assert cf.check(study).labels == {}
    out = cf.run(study, tmp_path / "out").out
    expected = {f"e{x}": x % 2 for x in range(3, CHART_COUNT) if x % 3 and x % 7 < 6}
    truth = pl.read_csv(out / "predictions.csv").select("id", pl.col("truth") == "yes")
    assert dict(truth.rows()) == expected
    report = (out / "report.html").read_text()
    assert "Does the patient wheeze?" in report and "on 52 random charts" in report
    assert "no chart was reviewed" in report and "whistling" not in report
    study["data"]["encounters"] = make_charts().with_columns(age=pl.col("age") - 0.5)
    evaluated = cf.evaluate(out / "models/structured", study, tmp_path / "new", unrelated_ids=True)
    assert "Does the patient wheeze?" in (evaluated.out / "report.html").read_text()
