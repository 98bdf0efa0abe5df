"""The two reports as a reader sees them, for every kind of outcome."""

import csv
import io
import re
from datetime import date
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, softmax

import chartfuse as cf
from chartfuse.report.report import render_report_files
from tests.browsers import DESKTOP, PHONE, list_layout_faults, list_wcag_violations
from tests.firefox import launch_firefox
from tests.report.runs import add_method, build_run

LABELS = ["died", "acuity", "stay", "relapse"]
_LIST_BROKEN_WORDS = """cells => cells.flatMap(cell => {
    const node = cell.firstChild, range = new Range();
    return [...(node?.data ?? '').matchAll(/[A-Za-z]{2,}/g)].filter(word => {
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        return range.getClientRects().length > 1;
    }).map(word => word[0]);
})"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A run with each kind of label. Age predicts death only among women."""
    rng, size = np.random.default_rng(0), 500
    age, is_female = rng.normal(size=size), rng.random(size) < 0.5
    days = rng.exponential(400 * np.exp(-0.7 * age))
    acuity = np.digitize(age + rng.normal(size=size), [0, 1])
    encounters = pl.DataFrame({
        "age": (60 + 12 * age).round(),
        "year": rng.integers(2012, 2023, size),
        "sex": np.where(is_female, "Female", "Male"),
        "blood": rng.choice(["AB+", "O-"], size),
        "died": 1 * (rng.random(size) < expit(4 * age * is_female - 1.5)),
        "acuity": np.array(["low", "middle", "high"])[acuity],
        "stay": (6 + 2 * age + rng.normal(size=size)).round(1),
        "days": days.clip(1, 700).round(),
        "status": 1 * (days < 700),
    })  # fmt: skip
    relapse = {"duration": {"column": "days", "unit": "d"}, "status": "status", "horizons": ["1y"]}
    study = {
        "data": {"encounters": encounters, "features": ["age", "year", "sex", "blood"]},
        "task": {"labels": LABELS, "label": {"relapse": relapse}},
        "validation": {"folds": 2, "subgroups": ["sex"]},
    }
    return cf.run(study, tmp_path_factory.mktemp("kinds") / "out", methods="structured")


def write_files(run, directory):
    for name, text in render_report_files(run).items():
        (directory / name).write_text(text)
    return directory / "report.html", directory / "report-full.html"


def download_rows(page, figure_text):
    with page.expect_download() as download:
        page.locator("figure", has_text=figure_text).first.get_by_text("CSV").first.click()
    return list(csv.reader(io.StringIO(Path(download.value.path()).read_text("utf-8-sig"))))


def test_a_figure_is_true_or_withheld_with_its_reason(tmp_path, open_page):
    y = np.repeat([0, 0, 1, 1], [150, 30, 9, 31])
    run = build_run({"y": y})
    add_method(run, np.repeat([0.1, 0.6, 0.3, 0.8], [150, 30, 9, 31]))
    shareable, full = map(open_page, write_files(run, tmp_path))
    assert "it finds 78% of the cases" in full.inner_text(".answer")
    assert re.search(r"0\.78\s+0\.6\d to 0\.[89]\d", full.inner_text("main"))
    assert "9 (22.5%)" in full.text_content("main")
    assert "inside the hospital" in full.inner_text("header")
    assert not re.search("withheld|<11|≥", full.text_content("main"))
    assert "withheld share of the cases" in shareable.inner_text(".answer")
    assert "would reveal a count under 11" in shareable.inner_text(".tiles")
    assert not re.search(r"\[0\.|between \d+%|0\.78 0\.6|22\.5%", shareable.text_content("main"))
    for figure in shareable.locator("figure", has_text=re.compile("withheld|<11")).all():
        assert "where it would reveal a count of 1 to 10" in figure.inner_text()


def test_with_few_cases_only_the_full_report_has_curves_and_the_other_says_why(tmp_path, open_page):
    y = (np.arange(200) < 8).astype(int)
    run = build_run({"y": y})
    add_method(run, expit(2 * y + np.random.default_rng(0).normal(size=200) - 3))
    shareable, full = map(open_page, write_files(run, tmp_path))
    assert "The curves are withheld: a class has fewer than 11" in shareable.inner_text("main")
    assert ["(a) ROC" in page.inner_text("main") for page in (shareable, full)] == [False, True]
    assert "rest on 8 held-out patients" in full.inner_text("#cautions")


def test_subgroups_and_curves_are_in_files(results):
    subgroups = pl.read_csv(results.out / "subgroups.csv", infer_schema_length=None)
    assert set(subgroups["label"]) == set(LABELS)
    is_female = results.evaluation.cohort.variables["sex"] == "female"
    rows = results.predictions.filter(label="died", **{"class": "1"}).filter(
        pl.col("id").is_in(results.evaluation.cohort.encounters["id"].filter(is_female).implode())
    )
    ppv = subgroups.filter(label="died", group="Female", metric="ppv").row(0, named=True)
    assert ppv["value"] == pytest.approx((rows.filter(predicted="1")["truth"] == "1").mean())
    assert (ppv["encounters"], ppv["cases"]) == (len(rows), (rows["truth"] == "1").sum())
    curves = pl.read_csv(results.out / "curves.csv", infer_schema_length=None)
    assert set(LABELS) <= set(curves["label"])
    roc = curves.filter(label="died", panel="(a) ROC", curve="structured")
    auroc = results.metrics.filter(label="died", metric="auroc")["value"].item()
    assert np.trapezoid(roc["y"], roc["x"]) == pytest.approx(auroc, abs=1e-3)


def test_the_cautions_are_in_the_first_screen_and_give_the_group_direction_and_size(
    results, open_page
):
    page = open_page(results.out / "report-full.html")
    subgroups = pl.read_csv(results.out / "subgroups.csv", infer_schema_length=None)
    female, male = subgroups.filter(label="died", metric="auroc")["value"].round(2)
    caution = page.locator("#cautions li", has_text="For died, by sex")
    expected = f"AUROC is {female - male:.2f} lower in 'Male' ({male:.2f}) than in 'Female'"
    assert expected in caution.inner_text()
    for viewport in (DESKTOP, PHONE):
        page.set_viewport_size(viewport)
        box = page.locator("#cautions").bounding_box()
        assert box["y"] + box["height"] < viewport["height"]


def test_every_figure_is_readable_and_has_its_numbers(results, open_page):
    page = open_page(results.out / "report.html")
    figures = page.locator("figure:has(svg)")
    assert figures.count() == page.locator("figure:has(svg):has(details td)").count() > 12
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    assert list_layout_faults(page) == []
    checklist = page.locator("figure", has_text="Reporting checklist")
    assert checklist.locator("td").evaluate_all(_LIST_BROKEN_WORDS) == []
    cell = page.locator("figure", has_text="Ranking and decisions for died").locator("td").nth(2)
    assert cell.evaluate("cell => getComputedStyle(cell, '::before').content") == '"Precision"'


def test_the_report_meets_wcag_on_a_phone_and_a_desktop(tmp_path, open_page):
    y = np.arange(200) % 2
    run = build_run({"y": y, "site": np.arange(200) % 3}, fold_count=2, subgroups=("site",))
    for name in ("structured", "auto"):
        add_method(run, expit(y + np.random.default_rng(len(name)).normal(size=200)), name)
    for path, viewport in zip(write_files(run, tmp_path), (PHONE, DESKTOP), strict=True):
        page = open_page(path)
        page.set_viewport_size(viewport)
        page.locator("summary").first.click()
        assert list_wcag_violations(page) == []


def test_the_report_is_readable_in_firefox(results):
    with launch_firefox() as page:
        page.goto((results.out / "report-full.html").as_uri())
        assert list_layout_faults(page) == []
        page.click("summary")
        assert "500 encounters" in page.inner_text("details table")


def test_the_title_date_years_categories_and_checklist(results, open_page):
    page = open_page(results.out / "report.html")
    assert page.inner_text("h1") == "Prediction of “died”, “acuity”, “stay”, “relapse”"
    assert 0 <= (date.today() - results.run.run_date).days <= 1
    assert f"Run on {results.run.run_date:%Y-%m-%d}" in page.inner_text("header")
    rows = download_rows(page, "Table 1. The cohort")
    cells = dict(rows)
    assert re.fullmatch(r"2017 \(201\d to 20\d\d\)", cells["year"])
    assert {"AB+", "O-", "Female"} <= cells.keys()
    assert rows[-1][0].startswith("Note: Numbers are median (quartiles)")
    text = page.inner_text("main")
    assert "TRIPOD+AI checklist" in text
    assert "TRIPOD-LLM" not in text


def test_exported_differences_are_numbers(tmp_path, open_page):
    y = np.arange(300) % 2
    run = build_run({"y": y})
    for name, skill in (("structured", 1), ("better", 2), ("worse", 0)):
        add_method(run, expit(skill * (y - 0.5) + np.random.default_rng(0).normal(size=300)), name)
    header, *rows, _ = download_rows(open_page(write_files(run, tmp_path)[0]), "of each method")
    start = header.index("Difference from baseline")
    expected = run.evaluation.tabulate_differences().filter(metric="auroc")
    exported = [[float(cell) for cell in row[start : start + 3]] for row in rows[1:]]
    assert exported == pytest.approx(expected["value", "low", "high"].to_numpy(), abs=6e-4)
    assert not any(cell.startswith("'") for row in rows for cell in row)


def test_ten_classes_do_not_collide(tmp_path, open_page):
    indices = np.arange(1200) % 10
    run = build_run({"y": [f"Diagnosis group {index}" for index in indices]})
    scores = 1.5 * np.eye(10)[indices] + np.random.default_rng(0).normal(size=(1200, 10))
    add_method(run, softmax(scores, axis=1))
    page = open_page(write_files(run, tmp_path)[0])
    assert list_layout_faults(page) == []
    matrix = page.locator("figure", has_text="Confusion matrices").locator("svg")
    assert "9 (10)" in matrix.text_content()


def test_each_figure_shows_in_a_notebook(results):
    figures = results.figures
    assert len(figures) == (results.out / "report-full.html").read_text().count("<b>Figure ")
    for title, figure in figures.items():
        assert ElementTree.fromstring(figure._repr_svg_())[0].text == title
        assert figure._repr_svg_() in figure._repr_html_()
    assert "(d) Decision curve" in figures["Curves for died"]._repr_svg_()
