import chartfuse as cf
from tests.browsers import list_layout_faults
from tests.study.commands.test_extract import make_study, trained, undecided_llm  # noqa: F401


def test_extraction_gets_tripod_llm_and_its_values_are_marked(trained, tmp_path, open_page):  # noqa: F811
    study, out = trained
    report = open_page(out / "report.html")
    assert "TRIPOD-LLM checklist" in report.inner_text("main")
    assert "Prompts were used in the extraction of variables." in report.inner_text("main")
    cf.explain(out / "models/structured", study, "e5", tmp_path / "patient.html")
    page = open_page(tmp_path / "patient.html")
    assert (
        "(generated from the notes)" in page.locator("figure", has_text="most effect").inner_text()
    )
    assert list_layout_faults(report) + list_layout_faults(page) == []
