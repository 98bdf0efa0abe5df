import dataclasses

import numpy as np
import polars as pl
import pytest
from PIL import Image

import chartfuse as cf
from chartfuse.cli import main
from chartfuse.report.explanation_page import render_explanation
from chartfuse.study.study_file import Study
from tests.browsers import list_layout_faults
from tests.report.studies import MARKUP, make_encounters, write_study

NOTE = f"Severe dyspnea at rest. No fever. The heart rate is 112. {MARKUP}"


@pytest.fixture(scope="module")
def charts(tmp_path_factory, tiny_llm, tiny_vision, tiny_encoder):
    """A run on notes, variables, labs and an image, with markup in the first chart."""
    directory, frame = tmp_path_factory.mktemp("charts"), make_encounters(40)
    frame[0, "note"] = NOTE
    labs = frame.select("visit", name=pl.lit(f"sodium{MARKUP}"), value=140 - 9 * pl.col("died"))
    labs.write_csv(directory / "labs.csv")
    frame.head(1).select("visit", path=pl.lit("xray.png")).write_csv(directory / "images.csv")
    Image.linear_gradient("L").save(directory / "xray.png")
    study = write_study(
        directory,
        frame,
        data={"measurements": "labs.csv", "images": "images.csv"},
        task={"question": f"Will the patient die? {MARKUP}"},
        models={
            "llm": str(tiny_llm),
            "vision": str(tiny_vision),
            "encoder": str(tiny_encoder),
            "engine": "transformers",
        },
        agents={"max_tokens": 8},
    )
    methods = "structured,text-ngrams,fusion-late-average,moma"
    results = cf.run(study, directory / "out", methods=methods, overrides={"methods.moma.rank": 0})
    assert results.failures == {}
    return study, results.out / "models"


def test_the_command_writes_a_private_page_with_the_risk_that_predict_gives(
    charts, tmp_path, open_page
):
    study, models = charts
    out = tmp_path / "patient.html"
    with pytest.raises(SystemExit, match="0"):
        main(["explain", str(models / "moma"), str(study), "--id", "VISIT00000", "--out", str(out)])
    risk = cf.predict(models / "moma", study, cache=models.parent / "cache")["probability"][1]
    page = open_page(out)
    assert f"{risk:.1%}" in page.inner_text(".tiles")
    assert "trained on this patient" in page.inner_text("header")
    assert NOTE in page.inner_text("#chart")
    assert page.evaluate("document.querySelector('#chart img').naturalWidth") == 256
    for part in ("by a vision model", "by a language model", "without notes", "without images"):
        assert part in page.text_content("main")
    assert out.stat().st_mode & 0o077 == 0
    assert (
        "Sentences that the chart does not support" in (models.parent / "report.html").read_text()
    )


def test_the_report_gives_the_rate_of_flags_the_prompts_and_the_modalities(charts, open_page):
    page = open_page(charts[1].parent / "report.html")
    flags = page.locator("figure", has_text="the chart does not support")
    assert flags.locator("tr", has_text="aggregator").locator("td").nth(1).inner_text() == "40"
    assert "Prompt in moma: aggregator" in page.inner_text("main")
    assert MARKUP in page.locator("pre").last.inner_text()
    assert "Adding images, notes" in page.text_content("main")
    assert "TRIPOD-LLM checklist" in page.inner_text("main")
    assert list_layout_faults(page) == []


def test_sentences_link_to_their_passages_and_unsupported_claims_are_flagged(
    charts, tmp_path, open_page
):
    study, models = charts
    explanation = cf.explain(models / "moma", study, "VISIT00000")
    summary = "There is severe dyspnea. The heart rate is 85. She has a fever. Insulin was begun."
    generation = dataclasses.replace(explanation.generations[-1], text=f"{summary} {MARKUP}")
    (tmp_path / "page.html").write_text(
        render_explanation(dataclasses.replace(explanation, generations=[generation]))
    )
    page = open_page(tmp_path / "page.html")
    assert page.locator("#summary mark.flag").all_inner_texts()[:3] == [
        "85",
        "fever",
        "Insulin was begun.",
    ]
    page.locator("#summary a").first.click()
    assert page.inner_text("mark:target") == "Severe dyspnea at rest."
    assert MARKUP in page.inner_text("#summary")


def test_the_risk_without_a_modality_is_that_of_a_chart_that_lacks_it(charts):
    study, models = charts
    (risk,) = cf.explain(models / "fusion-late-average", study, "VISIT00003").risks
    model, chart = (
        cf.load(models / "fusion-late-average"),
        Study.read(study).read_cohort().take([3]),
    )
    assert [name for name, _ in risk.without] == ["notes", "variables", "measurements"]
    for name in ("notes", "measurements"):
        lacking = chart.only(set(chart.modalities) - {name})
        assert dict(risk.without)[name] == pytest.approx(
            model.predict_proba(lacking)["died"][0, 1], abs=1e-3
        )
    assert [(part.title, part.by_omission) for part in risk.drivers if part.effects] == [
        ("Variables and results", True),
        ("Text", True),
    ]


def test_the_word_and_the_variable_that_carry_the_outcome_come_first(tmp_path, open_page):
    frame = make_encounters()
    study = write_study(tmp_path, frame)
    cf.run(study, tmp_path / "out")
    oldest = frame.filter(pl.col("note").str.contains("dyspnea")).sort("age").row(-1, named=True)
    for method, expected in (
        ("structured", {f"age: {oldest['age']:g}"}),
        ("text-ngrams", {"severe", "dyspnea", "rest"}),
    ):
        out = tmp_path / f"{method}.html"
        (risk,) = cf.explain(tmp_path / "out/models" / method, study, oldest["visit"], out).risks
        (effects,) = [dict(part.effects) for part in risk.drivers if part.effects]
        strongest = list(effects)[np.argmax(list(effects.values()))]
        assert strongest in expected
        assert strongest in open_page(out).text_content("figure")


def test_annotated_entities_are_left_out_in_turn(tmp_path, tiny_encoder):
    frame = make_encounters(60)
    for visit, note in frame.select("visit", "note").iter_rows():
        (tmp_path / f"{visit}.txt").write_text(note)
        (tmp_path / f"{visit}.ann").write_text(f"T1\tSign 0 {note.index(' ')}\t{note.split()[0]}\n")
    study = write_study(
        tmp_path, frame, data={"entities": "."}, models={"encoder": str(tiny_encoder)}
    )
    cf.run(study, tmp_path / "out", methods="text-entities-concat")
    visit = frame.filter(pl.col("note").str.contains("dyspnea"))["visit"][0]
    (risk,) = cf.explain(tmp_path / "out/models/text-entities-concat", study, visit).risks
    ((name, effect),) = next(part.effects for part in risk.drivers if part.title == "Entities")
    assert name.lower() == "severe (sign)"
    assert effect > 0


@pytest.mark.parametrize(
    ("encounter_id", "out", "message"),
    [
        ("VISIT9", "a.html", "no encounter 'VISIT9'. Give the 'visit'"),
        ("PERSON00001", "a.html", "encounters are: VISIT00002, VISIT00003"),
        ("VISIT00002", "labs.csv", "not the name of an HTML file"),
    ],
)
def test_a_wrong_identifier_or_file_is_rejected_with_a_suggestion(
    charts, encounter_id, out, message
):
    study, models = charts
    with pytest.raises(cf.InputError, match=message):
        cf.explain(models / "structured", study, encounter_id, study.parent / out)
