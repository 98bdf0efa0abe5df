import os
import re
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

import chartfuse as cf
from chartfuse.server import admission
from chartfuse.server.settings import ServiceSettings
from tests.server.charts import get_risk, make_chart, wait_until

TOKEN = "a-token-for-the-tests"
AUTH_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
JSON_HEADERS = AUTH_HEADERS | {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def service(trained_study, start_server):
    limits = {"max_body_mb": 0.1, "max_queue": 2, "allow_hosts": ["risk.test"]}
    return start_server(trained_study[1]("structured"), token=TOKEN, **limits)


def send_stalled_request(service):
    """Send a request whose body never arrives, and return its connection."""
    connection = socket.create_connection(("127.0.0.1", service.base_url.port), timeout=30)
    lines = [f"{name}: {value}" for name, value in JSON_HEADERS.items()]
    head = ["POST /predict HTTP/1.1", "Host: localhost", "Content-Length: 9", *lines, "", "{"]
    connection.sendall("\r\n".join(head).encode())
    return connection


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "ward.test", ""])
def test_an_address_other_than_loopback_requires_a_token(host):
    with pytest.raises(cf.InputError, match="CHARTFUSE_TOKEN"):
        ServiceSettings.parse({"host": host}, "serve")
    assert ServiceSettings(host=host, token=TOKEN).host == host


@pytest.mark.parametrize(
    "settings", [{"token": "short"}, {"allow_hosts": ["*"]}, {"allow_hosts": ["risk.test:80"]}]
)
def test_a_short_token_or_an_invalid_host_name_is_rejected(settings):
    with pytest.raises(cf.InputError, match=r"16 characters|name alone"):
        ServiceSettings.parse(settings, "serve")


def test_every_route_that_reveals_the_model_requires_the_token(service):
    paths = service.get("/openapi.json").json()["paths"]
    protected_routes = [
        (verb, path) for path in paths.keys() - {"/health", "/ready"} for verb in paths[path]
    ]
    assert len(protected_routes) == 5
    for verb, path in protected_routes:
        assert paths[path][verb]["security"]
        for authorization in ("", "Bearer wrong", f"Basic {TOKEN}", f"Bearer {TOKEN}x"):
            assert (
                service.request(verb, path, headers={"Authorization": authorization}).status_code
                == 401
            )
    response = service.post("/predict", json=make_chart(1), headers=AUTH_HEADERS)
    assert 0 < get_risk(response) < 1
    assert response.headers["Cache-Control"] == "no-store"
    assert [service.get(path).status_code for path in ("/health", "/ready", "/")] == [200] * 3


def test_only_allowed_host_headers_are_accepted(service):
    status_by_host = {
        "localhost:1": 200,
        "risk.test": 200,
        "[::1]:80": 200,
        "other.test": 400,
        "": 400,
    }
    assert {
        name: service.get("/health", headers={"Host": name}).status_code for name in status_by_host
    } == status_by_host


def test_a_body_over_the_limit_gets_413_with_or_without_content_length(service):
    body = b'{"notes": [{"text": "' + b"a" * 100_000 + b'"}]}'
    assert service.post("/predict", content=body, headers=JSON_HEADERS).status_code == 413
    assert service.post("/predict", content=iter([body]), headers=JSON_HEADERS).status_code == 413


@pytest.mark.parametrize(
    "body", [b"{", b"\xff\xfe", b'{"id": "\\ud800"}', b'{"id": NaN}', b"[" * 5000, b"[]", b""]
)
def test_a_malformed_body_gets_422(service, body):
    response = service.post("/predict", content=body, headers=JSON_HEADERS)
    assert (response.status_code, type(response.json()["detail"])) == (422, str)


def test_a_byte_order_mark_is_accepted_and_a_cross_site_form_is_rejected(service):
    assert (
        service.post(
            "/predict", content=b'\xef\xbb\xbf{"variables": {"age": 70}}', headers=JSON_HEADERS
        ).status_code
        == 200
    )
    plain_text_headers = AUTH_HEADERS | {"Content-Type": "text/plain"}
    assert service.post("/predict", content=b"{}", headers=plain_text_headers).status_code == 415


def test_a_full_queue_gives_429_until_it_drains(service):
    with send_stalled_request(service), send_stalled_request(service):
        wait_until(lambda: service.get("/ready").status_code == 503)
        response = service.post("/predict", json={}, headers=AUTH_HEADERS)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert service.get("/health").status_code == 200
    wait_until(
        lambda: "chartfuse_queue_length 0.0" in service.get("/metrics", headers=AUTH_HEADERS).text
    )
    assert service.post(
        "/predict", json={"variables": {"age": 70}}, headers=AUTH_HEADERS
    ).is_success


def test_a_stalled_body_times_out_with_408(service, monkeypatch):
    monkeypatch.setattr(admission, "BODY_TIMEOUT_SECONDS", 0.1)
    with send_stalled_request(service) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_a_port_in_use_is_reported(trained_study, service):
    with pytest.raises(cf.InputError, match="Choose another --port"):
        cf.serve(trained_study[1]("structured"), port=service.base_url.port)


def test_the_command_serves_until_interrupted_and_logs_no_request(trained_study):
    command = [
        sys.executable,
        "-m",
        "chartfuse",
        "serve",
        trained_study[1]("structured"),
        "--port",
        "0",
    ]
    environment = os.environ | {"CHARTFUSE_TOKEN": TOKEN}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = re.fullmatch(
                r"Serving on (http://127.0.0.1:\d+)\n", process.stderr.readline()
            )
            with httpx2.Client(base_url=address[1], trust_env=False) as client:
                assert client.post("/predict", json=make_chart(1)).status_code == 401
                assert (
                    0
                    < get_risk(client.post("/predict", json=make_chart(1), headers=AUTH_HEADERS))
                    < 1
                )
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stderr.read().strip() == ""
