import threading

import pytest
from playwright.sync_api import expect

import chartfuse as cf
from chartfuse.study.study_file import Study
from tests.browsers import list_layout_faults, list_wcag_violations
from tests.engines.openai.conftest import MockServer
from tests.report.conftest import browser  # noqa: F401  (a fixture)
from tests.report.studies import MARKUP
from tests.server.charts import get_risk, make_chart, make_png
from tests.server.conftest import run_server
from tests.study.test_repeated_predictions import TASK, create_ward, describe_data

TOKEN = "a-token-for-the-tests"
FINDING = "Dense opacity in the right lung."


@pytest.fixture(scope="module")
def service(trained_study, start_server):
    return start_server(trained_study[1]("auto"), token=TOKEN)


@pytest.fixture
def page(browser, service):  # noqa: F811
    """The form, signed in. It must request no other host, run no pasted markup, and fit a phone."""
    page, requested_urls, errors = browser.new_page(viewport={"width": 940, "height": 900}), [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(str(service.base_url))
    page.get_by_label("token").fill("wrong")
    page.get_by_role("button", name="Continue").click()
    expect(page.get_by_role("alert")).to_contain_text("not this service's token")
    page.get_by_label("token").fill(TOKEN)
    page.get_by_role("button", name="Continue").click()
    expect(page.locator("h1")).to_have_text("Will this patient die?")
    yield page
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("#result script, [onerror]").count() == 0
    assert [
        url for url in requested_urls if not url.startswith((str(service.base_url), "data:"))
    ] == []
    assert errors == []
    page.close()


def add_result(page, test, value):
    page.get_by_label("Test", exact=True).last.fill(test)
    page.get_by_label("Value").last.fill(value)


def attach_file(page, name, content):
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    page.get_by_label("X-ray").set_input_files(file)


def test_a_note_labs_and_an_xray_give_the_risk_with_its_evidence(page, service):
    # With </pre>, the note would be read as HTML, and its tags would not reach the page.
    note = f"Severe dyspnea at rest. {MARKUP.replace('</pre>', '')}"
    page.get_by_label("Note").fill(note)
    page.get_by_label("age", exact=True).fill("81")
    add_result(page, "sodium", "129")
    page.get_by_role("button", name="Add a result").click()
    add_result(page, "troponin", "2.5")
    attach_file(page, "xray.png", make_png(0.5))
    page.get_by_role("button", name="Show the risk").click()
    equivalent_chart = {
        "notes": [{"text": note}],
        "variables": {"age": 81},
        "measurements": [
            {"name": "sodium", "value": 129, "unit": "mmol/L"},
            {"name": "troponin", "value": 2.5},
        ],
        "images": [{"data": make_chart(1)["images"][0]["data"]}],
    }
    response = service.post(
        "/predict", json=equivalent_chart, headers={"Authorization": f"Bearer {TOKEN}"}
    )
    expect(page.locator(".tiles")).to_contain_text(f"{get_risk(response):.1%}", timeout=60_000)
    for part in (note, "without images", "sodium: 129"):
        assert part in page.text_content("#result")
    assert page.evaluate("document.querySelector('#result img').naturalWidth") == 32
    assert "unlike the training images" not in page.inner_text("#result")


def test_an_input_error_is_shown_and_an_edit_clears_the_risk(page):
    add_result(page, "sodium", "129")
    page.get_by_label("Unit").fill("g")
    page.get_by_role("button", name="Show the risk").click()
    expect(page.locator(".message")).to_contain_text("120 to 150 mmol/L", timeout=60_000)
    page.get_by_label("Unit").fill("mmol/l")
    page.get_by_role("button", name="Show the risk").click()
    expect(page.locator(".tiles")).to_be_visible(timeout=60_000)
    expect(page.get_by_role("alert")).to_be_hidden()
    page.get_by_label("Note").fill("Another patient.")
    expect(page.locator(".tiles")).to_have_count(0)


def test_a_pdf_is_named_and_removed_and_a_screenshot_gets_a_notice(page):
    screenshot = page.screenshot()
    page.set_viewport_size({"width": 390, "height": 600})
    for _ in range(3):
        add_result(page, "sodium", "129")
        page.get_by_role("button", name="Add a result").click()
    attach_file(page, "screen.png", screenshot)
    attach_file(page, "letter.pdf", b"%PDF-1.4")
    page.get_by_role("button", name="Show the risk").click()
    message = page.locator(".message")
    expect(message).to_contain_text("letter.pdf: This file is damaged, or is not", timeout=60_000)
    expect(message).to_be_in_viewport()
    expect(page.get_by_label("X-ray")).to_be_focused()
    page.get_by_role("button", name="Remove letter.pdf").click()
    expect(message).to_have_count(0)
    page.get_by_role("button", name="Show the risk").click()
    notice = page.locator("#result .notice", has_text="unlike the training images")
    expect(notice).to_be_in_viewport(timeout=60_000)


@pytest.fixture
def model_server():
    """A language model's server, which gives one description of any image and repeats it."""
    server = MockServer()
    server.respond = lambda _, body: server.build_completion(body, FINDING)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_moma_marks_generated_text_and_recovers_from_a_failing_model_server(
    browser,  # noqa: F811
    trained_study,
    model_server,
    tiny_llm,
    tmp_path,
):
    study, connection = Study.read(trained_study[0]), {"endpoint": model_server.url, "retries": 0}
    models = {"llm": "clinical", "vision": "clinical", "predictor": str(tiny_llm)}
    model = cf.method("moma", engine="openai", rank=0, **models, **connection)
    model.fit(study.read_cohort(), study.task).save(tmp_path / "model")
    overrides = {f"models.{key}": value for key, value in connection.items()}
    with run_server(tmp_path / "model", overrides) as service:
        page = browser.new_page()
        page.goto(str(service.base_url))
        page.get_by_label("Note").fill("Severe dyspnea at rest.")
        attach_file(page, "xray.png", make_png(0.5))
        respond, model_server.respond = model_server.respond, lambda reply, _: reply.send_json(500)
        page.get_by_role("button", name="Show the risk").click()
        expect(page.get_by_role("alert")).to_contain_text("model is not available", timeout=60_000)
        model_server.respond = respond
        page.get_by_role("button", name="Show the risk").click()
        expect(page.locator("#model")).to_contain_text("moma", timeout=60_000)
        chart = {"images": [{"data": make_chart(1)["images"][0]["data"]}]}
        evidence = service.post("/predict?evidence=true", json=chart).json()["evidence"]
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#summary blockquote")).to_contain_text(f"Generated, not checked {FINDING}")
    for part in page.locator("#summary, .pair > div").filter(has_text=FINDING).all():
        assert "Generated" in part.inner_text()
    assert "specialist" not in page.inner_text("#result")
    (sentence,) = evidence["summaries"]["aggregator"]
    assert (sentence["quotes"], sentence["generated_quotes"]) == ([], [FINDING])
    assert list_wcag_violations(page) == []
    assert list_layout_faults(page) == []


def test_a_model_of_repeated_predictions_asks_for_the_hour(browser, tmp_path):  # noqa: F811
    cohort = cf.Cohort(**describe_data(*create_ward(60)))
    cf.method("structured").fit(cohort, cf.Task(**TASK)).save(tmp_path / "model")
    with run_server(tmp_path / "model") as service:
        page = browser.new_page()
        page.goto(str(service.base_url))
        add_result(page, "pulse", "80")
        page.get_by_label("At hour").fill("3")
        page.get_by_role("button", name="Add a result").click()
        add_result(page, "pulse", "110")
        page.get_by_role("button", name="Show the risk").click()
        expect(page.get_by_label("Hours since")).to_be_focused()
        page.get_by_label("Hours since").fill("7")
        page.get_by_role("button", name="Show the risk").click()
        rows = [{"name": "pulse", "value": x, "time": t} for x, t in ((80, "3h"), (110, "7h"))]
        risks = service.post("/predict", json={"time": "7h", "measurements": rows}).json()["risks"]
        risk = [*risks["sepsis"]["probabilities"].values()][1]
        expect(page.locator(".tiles")).to_contain_text(f"{risk:.1%}", timeout=60_000)
