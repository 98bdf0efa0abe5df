from collections import Counter
from dataclasses import replace

import pytest

import chartfuse as cf
from chartfuse.report.content import ReportContent
from chartfuse.report.sections.checklist import build_checklist_section
from tests.report.studies import make_encounters, write_study

ENCODER = {"models": {"encoder": {"name": "an/encoder", "revision": "0" * 40}}}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checklist")
    study = write_study(directory, make_encounters(120), validation={"subgroups": None})
    return cf.run(study, directory / "out", methods="structured")


def get_answers(run):
    section = build_checklist_section(ReportContent(run))
    return {row.cells[0]: row.cells[2] for row in section.blocks[0].rows}


@pytest.fixture
def add_method(results):
    """Return a function that adds a method with a `description`, and returns a copy of the run."""
    assessments = results.evaluation.assessments

    def add_described(description):
        held_out = assessments["structured"].held_out
        results.evaluation.add_predictions(
            replace(held_out, method="other", description=description)
        )
        return replace(results.run)

    yield add_described
    del assessments["other"]


def test_one_method_claims_no_comparison_notes_or_subgroups(results):
    answers = get_answers(results.run)
    assert "Baseline" not in answers["12e"]
    assert answers["5a"] == "Inputs: variables."
    assert answers["23a"] == "See the Performance sections."
    assert not any("Subgroups" in answer for answer in answers.values())


def test_an_encoder_claims_no_prompt_summary_or_tuning(add_method):
    answers = get_answers(add_method(ENCODER))
    assert answers["6a"].startswith("an/encoder")
    assert answers["7e"] == "Baseline: structured. Paired bootstrap of patients."
    assert {answers["9a"], answers["9b"]} == {"No prompt was used."}
    assert {answers["6c"], answers["7a"]} == {"No text was generated."}
    assert answers["10"] == "No text was summarised."
    assert answers["11"] == "None was done here."


def test_agents_are_reported_with_the_settings_of_their_own_run(add_method):
    details = {"agents": {"text": {"prompt": "Read."}}, "predictor": {"layers with adapters": 2}}
    run = add_method(ENCODER | {"modalities": ["notes"], "details": details})
    run.evidence, run.token_counts = {"other": {"text": Counter(texts=1)}}, {"other": (9, 3)}
    answers = get_answers(run)
    assert "templates" in answers["9a"] and "Prompts were used in other." in answers["9a"]
    assert "copied forward" in answers["10"] and "Each test" not in answers["10"]
    assert "labels: other" in answers["11"]
    run.earlier_settings = {"other": {"agents": {"verbatim": True, "text": {"prompt": "Read."}}}}
    answers = get_answers(run)
    assert "its own" in answers["9a"] and "copied forward" not in answers["10"]


def test_an_external_validation_claims_no_fitting(results, tmp_path):
    study = write_study(tmp_path, make_encounters(120, seed=1, first=1000))
    answers = get_answers(
        cf.evaluate(results.out / "models/structured", study, tmp_path / "out").run
    )
    assert answers["12c"].startswith("No model was built")
    assert "nothing was fitted" in answers["12g"]
    assert "refitted" not in answers["22"]
    assert answers["25"] == "See Subgroups."
