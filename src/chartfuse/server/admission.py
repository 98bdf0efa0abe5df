"""Admission control, before a body is read, and the metrics of the requests."""

import asyncio
import hmac
import time
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chartfuse.runtime.errors import InternalError
from chartfuse.server.responses import ModelVersion
from chartfuse.server.settings import ServiceSettings

_PUBLIC_PATHS = ("/", "/page.js", "/health", "/ready", "/openapi.json")
"""These reveal nothing about the model, and need no token."""
BODY_TIMEOUT_SECONDS = 60.0
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'unsafe-inline'; img-src data:; form-action 'none'; frame-ancestors 'none'",
}

_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class ServiceMetrics:
    """The metrics of the service for `model`, in their own `registry`.

    No label value comes from a client.
    """

    def __init__(self, model: ModelVersion) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Info("chartfuse_model", "The model served.", registry=registry).info(model.model_dump())
        self.request_count = Counter(
            "chartfuse_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "chartfuse_request_seconds",
            "Request latency.",
            ["route"],
            registry=registry,
            buckets=_LATENCY_BUCKETS,
        )
        self.batch_size = Histogram(
            "chartfuse_batch_size",
            "Charts in a batch.",
            registry=registry,
            buckets=(1, 2, 4, 8, 16, 32),
        )
        self.queue_length = Gauge("chartfuse_queue_length", "Pending requests.", registry=registry)


@dataclass
class RequestQueue:
    """The number of pending requests, `length`, and its `limit`."""

    limit: int
    length: int = 0

    @property
    def is_full(self) -> bool:
        """Whether a further request must be rejected."""
        return self.length >= self.limit


@dataclass
class AdmissionMiddleware:
    """Admits requests to `app` by the token in `settings` and by `queue`, and records `metrics`."""

    app: ASGIApp
    settings: ServiceSettings
    queue: RequestQueue
    metrics: ServiceMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status = time.perf_counter(), 500

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        async def receive_with_timeout() -> Message:
            """A stalled client must not occupy the queue indefinitely."""
            try:
                async with asyncio.timeout(start_time + BODY_TIMEOUT_SECONDS - time.perf_counter()):
                    return await receive()
            except TimeoutError:
                raise HTTPException(
                    408, f"The body took over {BODY_TIMEOUT_SECONDS:g} s."
                ) from None

        rejection = self._build_rejection(scope)
        is_queued = scope["method"] == "POST" and rejection is None
        self.queue.length += is_queued
        try:
            await (rejection or self.app)(scope, receive_with_timeout, send_with_headers)
        except Exception as error:
            # uvicorn logs the error, and the original message may quote a chart.
            raise InternalError.from_error(error) from None
        finally:
            self.queue.length -= is_queued
            route = getattr(scope.get("route"), "path", "none")
            self.metrics.request_count.labels(route, status).inc()
            self.metrics.request_seconds.labels(route).observe(time.perf_counter() - start_time)

    def _build_rejection(self, scope: Scope) -> Response | None:
        if scope["path"] not in _PUBLIC_PATHS and not self._is_authorized(Headers(scope=scope)):
            detail = "Send the service's token, as the header 'Authorization: Bearer TOKEN'."
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        if scope["method"] == "POST" and self.queue.is_full:
            detail = f"{self.queue.limit} requests are waiting, which is the limit. Try again."
            return JSONResponse({"detail": detail}, 429, {"Retry-After": "1"})
        return None

    def _is_authorized(self, headers: Headers) -> bool:
        if self.settings.token is None:
            return True
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        token = self.settings.token.get_secret_value().encode()
        return scheme.lower() == "bearer" and hmac.compare_digest(
            credentials.encode("latin-1"), token
        )
