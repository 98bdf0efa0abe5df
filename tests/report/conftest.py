import pytest
from playwright.sync_api import sync_playwright

from tests.browsers import DESKTOP, launch_chromium


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        yield launch_chromium(driver)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a page. Teardown checks for requests and executed scripts.

    The page's content policy is bypassed, so that only the escaping protects it.
    """
    context, requests = browser.new_context(bypass_csp=True, viewport=DESKTOP), []

    def load_page(path):
        page = context.new_page()
        page.goto(path.as_uri())
        page.on("request", lambda request: requests.append(request.url))
        page.reload()
        requests.remove(path.as_uri())
        return page

    yield load_page
    for page in context.pages:
        assert page.evaluate("window.ran") is None
        assert page.locator("script, [onerror]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert [url for url in requests if not url.startswith("data:")] == []
    context.close()
