"""An endpoint that disconnects, stalls, rejects or redirects; and where requests and keys go."""

import signal
import subprocess
import sys
import threading
import time

import pytest

from chartfuse import InputError
from chartfuse.engines.openai import endpoint
from chartfuse.runtime.errors import ChartError

CHATS = [[{"role": "user", "content": f"chart {number}"}] for number in range(12)]
EXPECTED = [f"about chart {number}" for number in range(12)]
FAULTS = {
    "drops": (lambda handler: handler.drop_connection(), "dropped the connection"),
    "drops half-way": (
        lambda handler: handler.send_json(200, ["x"] * 9, 0.5),
        "dropped the connection",
    ),
    "stalls": (lambda handler: handler.wait_until_closed(), r"nothing within models\.timeout"),
    "429": (lambda handler: handler.send_json(429, Retry_After="0.5 or so"), "answered 429"),
    "500": (lambda handler: handler.send_json(500, {"error": "bad: chart 7"}), "answered 500"),
}


def generate_texts(client, chats=CHATS):
    return [reply.text for reply in client.generate("agent", chats, 16)]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_transient_fault_loses_no_reply(server, create_client, fault):
    server.respond = lambda handler, body: (
        FAULTS[fault][0](handler)
        if server.requests.count(body) < 2
        else server.build_completion(body)
    )
    assert generate_texts(create_client(timeout=1)) == EXPECTED
    assert len(server.requests) >= 2 * len(CHATS)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_persistent_fault_is_reported_and_a_rerun_requests_only_the_rest(
    server, create_client, fault
):
    respond_normally, (inject_fault, message) = server.respond, FAULTS[fault]
    server.respond = lambda handler, body: (
        inject_fault(handler) if body["messages"] == CHATS[7] else respond_normally(handler, body)
    )
    with pytest.raises(InputError, match=message) as raised:
        generate_texts(create_client(timeout=0.7, retries=1, concurrency=1))
    assert "chart 7" not in str(raised.value)
    assert [body["messages"] for body in server.requests] == [*CHATS[:8], CHATS[7]]
    server.respond, server.requests = respond_normally, []
    assert generate_texts(create_client(concurrency=1)) == EXPECTED
    assert [body["messages"] for body in server.requests] == CHATS[7:]


def test_replies_in_progress_at_a_failure_are_cached(server, create_client):
    respond_normally, all_sent = server.respond, threading.Barrier(4)

    def respond(handler, body):
        all_sent.wait()
        if body["messages"] == CHATS[0]:
            return handler.send_json(400)
        time.sleep(0.2)
        return respond_normally(handler, body)

    server.respond = respond
    with pytest.raises(InputError, match="answered 400"):
        generate_texts(create_client(), CHATS[:4])
    server.respond, server.requests = respond_normally, []
    assert generate_texts(create_client(), CHATS[:4]) == EXPECTED[:4]
    assert len(server.requests) == 1


def test_retry_after_is_honoured(server, create_client):
    times = []

    def respond(handler, body):
        times.append(time.monotonic())
        return (
            handler.send_json(429, Retry_After=1)
            if len(times) == 1
            else server.build_completion(body)
        )

    server.respond = respond
    generate_texts(create_client(), CHATS[:1])
    assert times[1] - times[0] >= 1


def test_the_backoff_doubles(server, create_client, monkeypatch):
    client, waits = create_client(retries=4), []
    monkeypatch.delattr(endpoint._LoggingRetry, "get_backoff_time")
    monkeypatch.setattr("urllib3.util.retry.time.sleep", waits.append)
    server.respond = lambda handler, body: handler.send_json(503)
    with pytest.raises(InputError, match="answered 503"):
        generate_texts(client, CHATS[:1])
    assert [int(wait) for wait in waits] == [2, 4, 8]


def test_concurrency_is_reached_and_not_exceeded(server, create_client):
    barrier, active_handlers, active_counts = threading.Barrier(3, timeout=20), set(), []

    def respond(handler, body):
        active_handlers.add(handler)
        barrier.wait()
        time.sleep(0.05)
        active_counts.append(len(active_handlers))
        active_handlers.discard(handler)
        return server.build_completion(body)

    server.respond = respond
    assert generate_texts(create_client(concurrency=3)) == EXPECTED
    assert max(active_counts) == 3


def test_ctrl_c_does_not_wait_for_a_stalled_server(server):
    reached = threading.Event()
    server.respond = lambda handler, body: (reached.set(), handler.wait_until_closed())[1]
    script = f"""
import signal
from chartfuse.agents.client import LanguageModelClient
from chartfuse.engines.settings import ModelSettings
from chartfuse.run_context import RunContext
signal.signal(signal.SIGINT, signal.default_int_handler)
settings = ModelSettings(engine="openai", endpoint="{server.url}", llm="clinical")
LanguageModelClient(RunContext(settings)).generate("a", {CHATS}, 9)
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        try:
            assert reached.wait(60)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=20)[1]
        finally:
            process.kill()


def test_proxy_variables_and_redirects_are_ignored(
    start_server, server, create_client, monkeypatch
):
    other_server = start_server()
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, other_server.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    assert generate_texts(create_client(), CHATS[:2]) == EXPECTED[:2]
    server.respond = lambda handler, body: handler.send_json(
        307, Location=f"{other_server.url}/elsewhere"
    )
    with pytest.raises(InputError, match="Redirects are not followed"):
        generate_texts(create_client())
    assert not other_server.headers
    assert "private" not in "".join(map(str, server.headers))


def test_an_unreachable_server_is_reported(server, create_client):
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match=f"{server.url} cannot be reached"):
        create_client()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"endpoint": "http://me:private@127.0.0.1/v1"}, "no password"),
        ({"endpoint": "http://127.0.0.1/v1?key=private"}, "no query"),
        ({"endpoint": "127.0.0.1:8000"}, "http://HOST:PORT/v1"),
        ({"api_key_env": "sk-private"}, "not the key itself"),
        ({"api_key_env": "private"}, "holds none"),
        ({"endpoint": None}, r"--set models\.endpoint="),
        ({"engine": "auto"}, 'only with engine = "openai"'),
        ({"engine": "opnai"}, "Did you mean 'openai'"),
    ],
)
def test_an_invalid_setting_is_reported_without_the_key(create_client, settings, message):
    with pytest.raises(InputError, match=message) as raised:
        create_client(**settings)
    assert "private" not in str(raised.value)


def test_a_server_that_lacks_the_model_is_refused(server, create_client):
    with pytest.raises(InputError, match=r"has no model 'other'.*clinical"):
        create_client(llm="other")
    server.models = ["qwen3:latest", "clinical"]
    assert create_client(llm="qwen3").files.revision == "served:qwen3:latest"
    with pytest.raises(InputError, match="Did you mean 'clinical'"):
        create_client(llm="clinicl")


def test_a_chat_that_overflows_a_shared_context_alone_is_a_chart_error(server, create_client):
    server.respond = lambda handler, body: (
        handler.send_json(500, {"error": {"message": "Context size has been exceeded."}})
        if body["messages"] == CHATS[0]
        else server.build_completion(body)
    )
    with pytest.raises(ChartError, match="exceeds its context length"):
        generate_texts(create_client(concurrency=4))
    assert len(server.requests) == len(CHATS) + 2  # It is sent again at concurrency 2 and 1.
