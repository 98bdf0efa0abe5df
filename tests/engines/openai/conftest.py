import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from chartfuse.agents.client import LanguageModelClient
from chartfuse.engines.openai import endpoint, fingerprint
from chartfuse.engines.settings import ModelSettings
from chartfuse.run_context import RunContext


class MockServer(ThreadingHTTPServer):
    """Simulates the faults that a real server cannot be made to show. Each word is one token."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _MockHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.models, self.requests, self.headers = ["clinical"], [], []
        self.respond = lambda handler, body: self.build_completion(body)
        self.respond_to_probe = lambda handler, body: self.build_completion(body)
        self.tokenize = lambda handler, body: handler.send_json(404)
        self.model_fields = {}
        self.closing = threading.Event()

    @staticmethod
    def build_completion(
        body,
        content=None,
        finish="stop",
        max_prompt_tokens=None,
        completion_tokens=1,
        **choice_fields,
    ):
        text = body["messages"][-1]["content"]
        message = {"content": f"about {text[:40]}" if content is None else content}
        word_count = sum(len(str(turn["content"]).split()) + 4 for turn in body["messages"])
        return {
            "choices": [
                {
                    "message": message | choice_fields.pop("message", {}),
                    "finish_reason": finish,
                    **choice_fields,
                }
            ],
            "usage": {
                "prompt_tokens": min(word_count, max_prompt_tokens or word_count),
                "completion_tokens": completion_tokens,
            },
        }

    def handle_error(self, *_):
        """Ignore the error: some tests make the client disconnect."""


class _MockHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.headers.append(self.headers)
        self.send_json(
            200, {"data": [{"id": name, **self.server.model_fields} for name in self.server.models]}
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers.append(self.headers)
        if self.path == "/tokenize":
            respond = self.server.tokenize
        elif body["messages"][0]["content"] in fingerprint.PROBES:
            respond = self.server.respond_to_probe
        else:
            respond = self.server.respond
            self.server.requests.append(body)
        if answer := respond(self, body):
            self.send_json(200, answer)

    def send_json(self, status, content=None, fraction=1, **headers):
        data = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data[: int(fraction * len(data))])
        self.close_connection = fraction < 1

    def drop_connection(self):
        self.close_connection = True

    def wait_until_closed(self):
        self.server.closing.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def start_server():
    servers = []

    def start_mock():
        servers.append(MockServer())
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return servers[-1]

    yield start_mock
    for mock in servers:
        mock.closing.set()
        mock.shutdown()
        with suppress(OSError):
            mock.server_close()


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def create_client(server, tmp_path, monkeypatch):
    """A factory of clients of `server`, from model settings. Retries have no backoff."""
    monkeypatch.setattr(endpoint._LoggingRetry, "get_backoff_time", lambda _: 0)

    def create_llm(**settings):
        defaults = {
            "engine": "openai",
            "endpoint": server.url,
            "llm": "clinical",
            "vision": "clinical",
        }
        return LanguageModelClient(
            RunContext(ModelSettings.parse(defaults | settings, "models"), cache=tmp_path)
        )

    return create_llm
