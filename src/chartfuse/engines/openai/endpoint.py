"""JSON requests to one server, with retries. No request goes to any other host.

A single-host connection pool reads no proxy variable and no .netrc, and redirects are disabled. A
server's error message can quote the chart, so it is never shown.
"""

import os
import posixpath
import re
from typing import Any, Self

import urllib3
from urllib3.exceptions import (
    HTTPError,
    InvalidHeader,
    MaxRetryError,
    NewConnectionError,
    ProtocolError,
    ReadTimeoutError,
    SSLError,
)

from chartfuse.engines.settings import ModelSettings
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.progress import log

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_CONNECT_TIMEOUT = 10
_CONTEXT_ERROR_PATTERN = re.compile(
    rb"context.(size|length|window)|(model|allowed) length|too long", re.IGNORECASE
)
_SHARED_CONTEXT_MESSAGE = b"Context size has been exceeded"
_ERROR_DESCRIPTIONS = {
    NewConnectionError: "cannot be reached",
    ReadTimeoutError: "sent nothing within models.timeout",
    ProtocolError: "dropped the connection",
    SSLError: "failed the TLS check (SSL_CERT_FILE can name your own authority's certificate)",
}
CONTEXT_HINT = "Give the server a longer context, or lower agents.context."
RESUME_HINT = "Run again when the server has recovered: finished work is kept."


class ServerError(InputError):
    """The server at `url` failed as `problem` describes, with an optional HTTP `status`."""

    def __init__(self, url: str, problem: str, status: int | None = None) -> None:
        super().__init__(f"The server {url} {problem}")
        self.status = status

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status is None or self.status in _TRANSIENT_STATUSES


class ContextLengthError(ServerError):
    """The server rejected a chat that exceeds its context length."""


class SharedContextError(ContextLengthError):
    """The running chats together exceed the one context that llama.cpp's slots share by default."""


class _LoggingRetry(urllib3.Retry):
    def increment(self, *request: Any, **outcome: Any) -> Self:
        if (response := outcome.get("response")) and _SHARED_CONTEXT_MESSAGE in response.data:
            # This makes urllib3 return the response. Equally many requests would overflow again.
            raise MaxRetryError(outcome["_pool"], None)
        retry = super().increment(*request, **outcome)
        error, status = retry.history[-1].error, retry.history[-1].status
        if len(retry.history) == 2 or isinstance(error, ReadTimeoutError):
            problem = _describe_connection_error(error) if error else f"answered {status}"
            log.warning("The server %s. Retrying.", problem)
        return retry

    def parse_retry_after(self, retry_after: str) -> float:
        try:
            return super().parse_retry_after(retry_after)
        except InvalidHeader:
            return 1


class Endpoint:
    """A client for the API at `url`, with the key, timeout and retries in `settings`."""

    def __init__(self, url: str, settings: ModelSettings) -> None:
        self.url, self._path = url, urllib3.util.parse_url(url).path
        self._key_variable = settings.api_key_env
        self._headers = (
            {"Authorization": f"Bearer {self._read_api_key()}"} if self._key_variable else {}
        )
        self._retry = _LoggingRetry(
            settings.retries,
            other=0,
            allowed_methods=None,
            status_forcelist=_TRANSIENT_STATUSES,
            backoff_factor=1,
            backoff_jitter=1,
            raise_on_status=False,
        )
        self._pool = urllib3.connection_from_url(
            url,
            maxsize=settings.concurrency,
            timeout=urllib3.Timeout(connect=_CONNECT_TIMEOUT, read=settings.timeout),
        )

    def get(self, route: str) -> Any:
        """Return the JSON at `route`.

        This is the first request, when a connection error most likely means a wrong address, so
        connecting is retried only once.
        """
        return self._send_request("GET", route, None, self._retry.new(connect=1))

    def post(self, route: str, body: dict[str, Any]) -> Any:
        """Send `body` to `route`, and return the JSON response."""
        return self._send_request("POST", route, body, self._retry)

    def _send_request(self, method: str, route: str, body: Any, retries: urllib3.Retry) -> Any:
        try:
            response = self._pool.request(
                method,
                posixpath.normpath(f"{self._path}/{route}"),
                json=body,
                headers=self._headers,
                retries=retries,
                redirect=False,
            )
        except HTTPError as error:
            problem = _describe_connection_error(getattr(error, "reason", error))
            raise ServerError(
                self.url, f"{problem}. Check models.endpoint. {RESUME_HINT}"
            ) from None
        if response.status != 200:
            raise self._build_status_error(response.status, response.data)
        try:
            return response.json()
        except ValueError:
            raise ServerError(self.url, "sent no JSON. Check models.endpoint.", 200) from None

    def _build_status_error(self, status: int, body: bytes) -> ServerError:
        if _CONTEXT_ERROR_PATTERN.search(body):
            is_shared = _SHARED_CONTEXT_MESSAGE in body
            return (SharedContextError if is_shared else ContextLengthError)(
                self.url, f"rejected a chat that exceeds its context length. {CONTEXT_HINT}", status
            )
        if 300 <= status < 400:
            hint = "Redirects are not followed: name the right address as models.endpoint."
        elif status in (401, 403) and self._key_variable:
            hint = f"It refuses the key in {self._key_variable}."
        elif status in (401, 403):
            hint = "It requires an API key. Name the variable that holds it as models.api_key_env."
        elif status == 404:
            hint = "Check the model's name, and models.endpoint, which usually ends in /v1."
        else:
            hint = f"See its log. {RESUME_HINT}"
        return ServerError(self.url, f"answered {status}. {hint}", status)

    def _read_api_key(self) -> str:
        key = os.environ.get(self._key_variable or "", "").strip()
        if not (key and key.isascii() and key.isprintable()):
            # The name is not repeated, in case it is the key itself.
            raise InputError(
                "models.api_key_env must name an environment variable that holds the server's "
                "key, and the one that it names holds none. Set it."
            )
        return key


def _describe_connection_error(error: object) -> str:
    descriptions = (
        description
        for error_type, description in _ERROR_DESCRIPTIONS.items()
        if isinstance(error, error_type)
    )
    return next(descriptions, "cannot be reached")
