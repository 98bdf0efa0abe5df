"""The service's form as a clinician uses it, with a model of every kind of label."""

import re

import pytest
from playwright.sync_api import expect

from tests.browsers import DESKTOP, PHONE, list_layout_faults, list_wcag_violations
from tests.firefox import launch_firefox
from tests.report.conftest import browser  # noqa: F401  (a fixture)
from tests.server.conftest import run_server
from tests.server.ward import HEART_FAILURE, LABELS, save_ward_model

SCORING = {"timeout": 60_000}


@pytest.fixture(scope="module")
def service(ward_model, start_server):
    return start_server(ward_model)


@pytest.fixture(scope="module")
def shared_page(browser):  # noqa: F811
    return browser.new_page()


@pytest.fixture
def page(shared_page, service):
    shared_page.unroute_all(behavior="ignoreErrors")
    shared_page.set_viewport_size(DESKTOP)
    shared_page.goto(str(service.base_url))
    expect(shared_page.locator("#form")).to_be_visible()
    return shared_page


def fill_fields(page, fields):
    for label, text in fields.items():
        page.get_by_label(label, exact=True).last.fill(text)


def submit_form(page):
    page.locator("#score").click()
    expect(page.locator("#cancel")).to_be_hidden(**SCORING)


def test_an_invalid_field_has_a_message_until_it_is_corrected(page):
    valid = {"age": "68", "Test": "Lactate", "Value": "4.1", "Unit": "mmol/L", "Normal to": "2"}
    fill_fields(page, valid)
    for label, text, expected in [
        ("Value", "4..1", "'4..1' is not a number"),
        ("Value", "4.l", "'4.l' is not a number"),
        ("Normal to", "2.o", "'2.o' is not a number"),
        ("age", "680", "680 is not plausible for age"),
        ("age", "-68", "-68 is not plausible for age"),
        ("age", "n", "'n' is not a number"),
        ("Value", "-4.1", "-4.1 mmol/L is not plausible for Lactate"),
        ("Value", "", "Enter the result, or remove this row."),
        ("Value", "1,250", "Write 1250 or 1.25."),
        ("Unit", "kg", "'kg' is not a unit of Lactate that converts to mmol/L"),
    ]:
        field = page.get_by_label(label, exact=True)
        field.fill(text)
        submit_form(page)
        expect(field).to_be_focused()
        expect(field).to_have_accessible_description(re.compile(re.escape(expected)))
        expect(page.locator("#result > *")).to_have_count(0)
        assert not re.search(r"\[data\]|measurements\.|encounters", page.inner_text("main"))
        field.fill(valid[label])
        expect(page.locator(".message, [aria-invalid], #problem:visible")).to_have_count(0)


def test_an_empty_form_has_no_risk(page):
    submit_form(page)
    expect(page.get_by_role("alert")).to_contain_text("The chart is empty")
    expect(page.locator(".tiles")).to_have_count(0)


def test_the_form_offers_the_models_tests_units_codes_and_categories(page):
    def list_options(label):
        field = page.get_by_label(label, exact=True)
        return field.evaluate("input => [...input.list.options].map(option => option.value)")

    fill_fields(page, {"Test": "Lactate", "Normal to": "2", "Code": "I50.9"})
    expect(page.get_by_label("Unit")).to_have_value("mmol/L")
    expect(page.get_by_label("Description")).to_have_value(HEART_FAILURE)
    fill_fields(page, {"Test": "Creatinine"})
    expect(page.get_by_label("Unit")).to_have_value("mg/dL")
    expect(page.get_by_label("Normal to")).to_have_value("")
    assert list(map(list_options, ["Test", "Unit", "Code", "blood group"])) == [
        ["Creatinine", "Lactate"],
        ["mg/dL"],
        ["I50.9", "Z00.0"],
        ["AB+", "O-"],
    ]


def test_the_reasons_describe_codes_and_list_only_what_was_used(page, service):
    fill_fields(page, {"blood group": "AB+", "Test": "Lactate", "Value": "4.1", "Code": "I50.9"})
    page.get_by_role("button", name="Add a result").click()
    fill_fields(page, {"Test": "Lactose", "Value": "3"})
    submit_form(page)
    assert page.locator("#result .answer h2").all_inner_texts() == LABELS
    expected = {f"icd10 I50.9: {HEART_FAILURE}", "Lactate: 4.1 mmol/L", "blood_group: AB+"}
    reasons = page.locator("figure", has_text="with the most effect")
    assert reasons.count() == len(LABELS)
    for figure in reasons.all():
        assert set(figure.locator("td:first-child").all_text_contents()) == expected
    expect(page.locator("#result")).to_contain_text("Did you mean 'Lactate'?")
    expect(page.locator("#missing")).to_contain_text("Not known: age.")
    assert list_wcag_violations(page) == []
    assert list_layout_faults(page) == []


def test_the_form_with_messages_meets_wcag_on_a_phone(page):
    page.set_viewport_size(PHONE)
    fill_fields(page, {"age": "n", "Test": "Lactate"})
    submit_form(page)
    expect(page.locator(".message")).to_have_count(2)
    assert list_wcag_violations(page) == []
    fill_fields(page, {"blood group": "C"})
    submit_form(page)
    expect(page.locator(".message", has_text="It knows: AB+, O-.")).to_be_visible()


def test_a_stopped_service_is_reported_and_the_next_result_names_its_model(
    page, ward_model, tmp_path
):
    with run_server(ward_model) as first:
        page.goto(str(first.base_url))
        fill_fields(page, {"age": "68"})
        submit_form(page)
        first_version = first.get("/model").json()["version"]
        expect(page.locator("#model")).to_contain_text(first_version)
    submit_form(page)
    expect(page.get_by_role("alert")).to_contain_text("The service does not answer")
    with run_server(save_ward_model(tmp_path, ["stay"]), port=first.base_url.port) as second:
        submit_form(page)
        expect(page.locator("#model")).to_contain_text(second.get("/model").json()["version"])
    expect(page.locator("#result")).to_contain_text("now runs another model")
    expect(page.locator("h1")).to_have_text("Prediction of “stay”")
    expect(page.get_by_role("alert")).to_be_hidden()
    assert first_version not in page.inner_text("body")


def test_a_hanging_service_can_be_cancelled_and_times_out(browser, service):  # noqa: F811
    page = browser.new_page()
    page.clock.install()
    page.goto(str(service.base_url))
    fill_fields(page, {"age": "68"})
    held_routes = []
    page.route("**/explain*", lambda route: held_routes.append(route))
    for milliseconds, locator, expected in [
        (11_000, page.get_by_role("status"), "has not answered yet"),
        (601_000, page.get_by_role("alert"), "The service does not answer"),
    ]:
        with page.expect_request("**/explain*"):
            page.locator("#score").click()
        page.clock.fast_forward(milliseconds)
        expect(locator).to_contain_text(expected)
        if milliseconds < 600_000:
            page.get_by_role("button", name="Cancel").click()
            expect(locator).to_have_text("Stopped, with no result.")
    for route in held_routes:
        route.abort()
    page.unroute_all(behavior="ignoreErrors")
    submit_form(page)
    expect(page.locator(".tiles").first).to_be_visible()
    page.close()


def test_the_form_works_in_firefox(service):
    with launch_firefox() as page:
        page.goto(str(service.base_url))
        page.type("[data-name=age]", "68n")
        page.type("[name=name]", "Lactate")
        page.type("[name=value]", "4.1")
        page.click("#score")
        assert "'68n' is not a number" in page.inner_text(".message")
        page.type("[data-name=age]", "\ue003")  # WebDriver's code for Backspace
        page.click("#score")
        row = {"name": "Lactate", "value": 4.1, "unit": "mmol/L"}
        response = service.post("/predict", json={"variables": {"age": 68}, "measurements": [row]})
        risk = response.json()["risks"]["died"]["probabilities"]["1"]
        assert f"{risk:.1%}" in page.inner_text(".tiles")
        assert list_layout_faults(page) == []
