"""Firefox through geckodriver's WebDriver API. Playwright needs a patched or unreleased build."""

import shutil
import subprocess
from contextlib import contextmanager

import httpx2
import psutil
import pytest

from tests.server.charts import wait_until
from tests.sources import ROOT

_DRIVER = ROOT / ".tools/geckodriver/bin/geckodriver"
_PREFERENCES = {
    "network.dns.disabled": True,  # The tests use only files and 127.0.0.1.
    "network.trr.mode": 5,
    "browser.region.network.url": "",
    "services.settings.server": "data:,#remote-settings-dummy/v1",
} | dict.fromkeys(
    [
        "app.normandy.enabled",
        "app.shield.optoutstudies.enabled",
        "app.update.auto",
        "nimbus.rollouts.enabled",
        "browser.newtabpage.enabled",
        "browser.region.update.enabled",
        "datareporting.healthreport.uploadEnabled",
        "datareporting.policy.dataSubmissionEnabled",
        "datareporting.usage.uploadEnabled",
        "dom.push.connection.enabled",
        "extensions.systemAddon.update.enabled",
        "extensions.update.enabled",
        "media.gmp-manager.updateEnabled",
        "network.captive-portal-service.enabled",
        "network.connectivity-service.enabled",
        "toolkit.telemetry.enabled",
        "toolkit.telemetry.unified",
    ],
    False,
)


class FirefoxPage:
    """The window of a WebDriver session, with the methods of Playwright's page that checks use."""

    def __init__(self, client, session_path):
        self._client, self._session_path = client, session_path

    def goto(self, url):
        self._send("url", url=url)

    def set_viewport_size(self, size):
        """Firefox widens a window to at least 500 pixels."""
        self._send("window/rect", **size)

    def evaluate(self, function, argument=None):
        return self._send(
            "execute/sync", script=f"return ({function})(...arguments)", args=[argument]
        )

    def click(self, selector):
        self._send(f"element/{self._find_element(selector)}/click")

    def type(self, selector, text):
        """Type `text` into a field, or choose the file at that path."""
        self._send(f"element/{self._find_element(selector)}/value", text=text)

    def inner_text(self, selector):
        """Wait for the element `selector`, and return its visible text."""
        self._find_element(selector)
        return self.evaluate("selector => document.querySelector(selector).innerText", selector)

    def _find_element(self, selector):
        return next(iter(self._send("element", using="css selector", value=selector).values()))

    def _send(self, command, **body):
        response = self._client.post(f"{self._session_path}/{command}", json=body)
        assert response.is_success, response.text
        return response.json()["value"]


@contextmanager
def launch_firefox():
    """Yield a page of Debian's Firefox, without telemetry, updates or portal checks."""
    if not (_DRIVER.exists() and (program := shutil.which("firefox-esr"))):
        pytest.fail("Firefox is not installed: run `make browser`.")
    command = [_DRIVER, "--port", "0", "--log", "fatal"]
    options = {
        "binary": program,
        "args": ["-headless"],
        "prefs": _PREFERENCES,
    }
    capabilities = {"moz:firefoxOptions": options, "timeouts": {"implicit": 60_000}}
    with subprocess.Popen(command) as process:
        try:
            address = f"http://127.0.0.1:{_wait_for_port(process)}"
            with httpx2.Client(base_url=address, timeout=120, trust_env=False) as client:
                reply = client.post(
                    "/session", json={"capabilities": {"alwaysMatch": capabilities}}
                )
                assert reply.is_success, reply.text
                session_path = f"/session/{reply.json()['value']['sessionId']}"
                try:
                    yield FirefoxPage(client, session_path)
                finally:
                    client.delete(session_path)
        finally:
            process.terminate()


def _wait_for_port(process):
    list_sockets = psutil.Process(process.pid).net_connections
    wait_until(list_sockets)
    return list_sockets()[0].laddr.port
