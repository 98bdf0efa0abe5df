import base64
import csv
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.special import expit

import chartfuse as cf
from chartfuse.evaluation.assessment import HeldOutPredictions
from chartfuse.evaluation.evaluation import Evaluation
from chartfuse.evaluation.splits import Fold, Splits, make_splits
from chartfuse.outcomes.targets import build_targets
from chartfuse.report.input import ReportInput
from chartfuse.report.report import render_report
from chartfuse.runtime.timings import Timings
from chartfuse.study.results import Results
from chartfuse.study.study_file import Study
from tests.browsers import list_layout_faults
from tests.report.studies import MARKUP, make_encounters, write_study


def build_results(study_file, skills, inner=None):
    """Return results for methods whose held-out predictions have a chosen skill."""
    study = Study.read(study_file)
    cohort = study.read_cohort()
    targets = build_targets(study.task, cohort)
    splits = make_splits(cohort, targets, study.validation, 0)
    results = Results(
        study, cohort, targets, splits, study.create_run_context(), study_file.parent / "out"
    )
    rows, rng = splits.test_rows, np.random.default_rng(9)
    for name, skill in skills.items():
        risk = expit(skill * (targets.y[rows, 0] - 0.5) + rng.normal(size=len(rows)) - 0.7)
        decisions, score = 1 * (risk > 0.4)[:, None], (inner or {}).get(name, float(expit(skill)))
        inputs = {"modalities": ["notes"] if "only" in name else ["notes", "variables"]}
        description = inputs | {"learner": name.removesuffix("-text-only")}
        results.add_predictions(
            HeldOutPredictions(
                name, rows, rows % 2 + 1, [np.c_[1 - risk, risk]], decisions, score, description
            )
        )
    results.write()
    return results


def read_page_with_exports(path):
    page = path.read_text()
    files = re.findall(r"base64,([^\"]+)", page)
    return page + "".join(base64.b64decode(file).decode() for file in files)


@pytest.fixture(scope="module")
def finished_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    data = {"where": "visit NOT IN ('VISIT00010', 'VISIT00011', 'VISIT00012')"}
    examples = {"agents.aggregator.examples": [{"input": "Secretword", "output": "x"}]}
    study = write_study(
        directory,
        make_encounters(),
        data=data,
        validation={"subgroups": ["sex", "ward", "person", "note"]},
    )
    return cf.run(study, directory / "out", overrides=examples | {"synthetic": True})


def test_the_page_opens_with_the_answer_and_has_every_part(finished_results, open_page):
    page = open_page(finished_results.out / "report.html")
    metrics = finished_results.metrics.filter(method=finished_results.recommended)
    auroc = metrics.filter(pl.col("metric").is_in(["auroc", "auroc_nested"]))["value"].min()
    assert f"Recommended model: {finished_results.recommended}" in page.inner_text(".answer")
    assert f"{auroc:.3f}" in page.inner_text(".tiles")
    assert "The data is synthetic" in page.inner_text("header")
    text = page.inner_text("main")
    for part in (
        "Flow of encounters", "Table 1. The cohort", "What each modality covers", "(a) ROC",
        "Precision and recall", "(c) Calibration", "Decision curve", "Confusion matrices",
        "over the folds", "too small to judge", "Time and tokens", "scikit-learn 1.", "TRIPOD+AI",
    ):  # fmt: skip
        assert part in text
    assert page.locator("tr.open").count() > 20
    assert list_layout_faults(page) == []
    assert page.pdf().startswith(b"%PDF")


def test_neither_the_page_nor_its_exports_hold_patient_text_identifiers_or_small_counts(
    finished_results,
):
    everything = read_page_with_exports(finished_results.out / "report.html")
    assert not re.search(
        r"secretwor|secretward|VISIT\d|PERSON\d|dyspnea", everything, re.IGNORECASE
    )
    assert "&lt;11: do not meet data.where" in everything
    assert "Read: ≥398 encounters" in everything
    assert "(other values),<11" in everything


def test_tables_download_as_csv_and_figures_as_svg(finished_results, open_page):
    page = open_page(finished_results.out / "report.html")
    assert page.locator("figure").count() == page.locator("figure:has(a[download])").count()
    files = {}
    for name in ("table-1.csv", "figure-2.svg"):
        with page.expect_download() as download:
            page.click(f"a[download='{name}']")
        files[name] = Path(download.value.path()).read_text("utf-8-sig")
    assert ["Encounters", "397"] in list(csv.reader(files["table-1.csv"].splitlines()))
    assert "text-ngrams" in list(ElementTree.fromstring(files["figure-2.svg"]).itertext())


def test_markup_in_names_and_values_stays_text(tmp_path, open_page):
    frame = make_encounters().with_columns(
        pl.col("sex").replace("male", f"={MARKUP}").alias(f"a{MARKUP}"),
        pl.col("died").cast(pl.String).replace("1", f"b{MARKUP}").alias(f"c{MARKUP}"),
    )
    study = write_study(
        tmp_path,
        frame,
        data={"features": ["age", f"a{MARKUP}"]},
        task={"labels": [f"c{MARKUP}"], "question": f"d{MARKUP}"},
        validation={"subgroups": [f"a{MARKUP}"]},
    )
    results = cf.run(
        study,
        tmp_path / "out",
        overrides={"task.label": {f"c{MARKUP}": {"positive": f"b{MARKUP}"}}},
    )
    page = open_page(results.out / "report.html")
    assert all(f"{letter}{MARKUP}" in page.inner_text("body") for letter in "abcd")
    for content in re.findall(r"svg\+xml;base64,([^\"]+)", page.content()):
        tags = {
            node.tag.split("}")[1]
            for node in ElementTree.fromstring(base64.b64decode(content)).iter()
        }
        assert not tags & {"script", "img"}
    assert not re.search(
        r'(^|,)"?=<img', read_page_with_exports(results.out / "report.html"), re.MULTILINE
    )


def test_thirty_methods_fit_their_figures(tmp_path, open_page):
    names = [
        "structured",
        "moma",
        "moma-text-only",
        *(f"fusion-gated-attention-sequential-{n}" for n in range(27)),
    ]
    run = {"primary": "moma", "baseline": "structured"}
    skills = dict(zip(names, [1, 2.5, 1.2, *np.linspace(0.2, 2, 27)], strict=True))
    results = build_results(write_study(tmp_path, make_encounters(), run=run), skills)
    page = open_page(results.out / "report.html")
    assert list_layout_faults(page) == []
    forest = page.locator("figure", has_text="AUROC of each method").text_content()
    assert all(name in forest for name in names)
    assert "recommended, primary" in forest
    assert "primary method, and beats the baseline, structured" in page.inner_text(".answer")
    assert (
        "moma − moma-text-only"
        in page.locator("figure", has_text="Adding variables").text_content()
    )
    differences = results.differences.filter(metric="auroc")
    assert (len(differences), differences["p_holm"].min()) == (
        29,
        pytest.approx(29 * differences["p"].min(), abs=0),
    )


def test_the_recommendation_follows_inner_validation_and_not_the_test_rows(tmp_path):
    study = write_study(tmp_path, make_encounters())
    results = build_results(
        study, {"structured": 3, "auto": 1}, inner={"structured": 0.7, "auto": 0.8}
    )
    page = (results.out / "report.html").read_text()
    assert "Recommended model: auto" in page
    assert " does worse than the baseline, structured" in page


def test_the_page_warns_when_the_tiny_language_model_was_used(tmp_path):
    results = build_results(write_study(tmp_path, make_encounters()), {"moma": 1})
    assert "not clinically meaningful" not in render_report(results.run)
    pin = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "revision": "0" * 40}
    results.evaluation.assessments["moma"].held_out.description["models"] = {"aggregator": pin}
    assert "not clinically meaningful" in render_report(results.run).split("</header>")[0]


def test_a_failure_is_named_without_its_message_even_when_nothing_finished(tmp_path):
    results = build_results(write_study(tmp_path, make_encounters()), {})
    results.record_failure("image", "cannot read PERSON00001.png")
    results.write()
    page = (results.out / "report.html").read_text()
    assert "No method finished" in page
    assert "not in the results: image" in page
    assert "PERSON00001" not in page


@pytest.mark.filterwarnings("error")
@settings(max_examples=20, phases=[Phase.generate])
@given(
    seed=st.integers(0, 99),
    tested=st.sampled_from([1, 2, 12, 70]),
    classes=st.sampled_from([2, 3, 8]),
    kind=st.sampled_from(["constant", "certain", "perfect", "tiny", "random"]),
)
def test_any_predictions_on_any_test_set_give_a_page(seed, tested, classes, kind):
    rng, rows = np.random.default_rng(seed), np.arange(100 - tested, 100)
    labels = np.r_[np.arange(classes), rng.integers(classes, size=100 - classes)]
    frame = make_encounters(100).with_columns(died=labels, empty=pl.lit(None, pl.Float64), same=1.5)
    cohort = cf.Cohort(encounters=frame, patient="person", features=["age", "empty", "same"])
    targets = build_targets(cf.Task(labels=["died"]), cohort)
    splits = Splits("column", [Fold("test", np.arange(100 - tested), rows)], np.arange(100), [])
    risks = {
        "constant": np.full((tested, classes), 1 / classes),
        "certain": np.eye(classes)[rng.integers(classes, size=tested)],
        "perfect": np.eye(classes)[targets.y[rows, 0]],
        "tiny": np.c_[np.ones(tested), 1e-20 * rng.random((tested, classes - 1))],
        "random": rng.dirichlet(np.ones(classes), tested),
    }[kind]
    evaluation = Evaluation(cohort, targets, splits, subgroups=("sex", "age", "empty", "same"))
    for name in ("first", "second"):
        evaluation.add_predictions(
            HeldOutPredictions(name, rows, ["test"] * tested, [risks], risks.argmax(1)[:, None])
        )
    page = re.sub(r"base64,[^\"]+", "", render_report(ReportInput(evaluation, None, {}, Timings())))
    assert "TRIPOD+AI" in page
    assert not re.search(
        r"\b(nan|inf|None)\b|[ML](nan|inf)", page.split("TRIPOD+AI checklist</h2>")[0]
    )
