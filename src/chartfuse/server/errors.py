"""Strict parsing of request bodies, and the response for each kind of error."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic_core import from_json

from chartfuse.readers.requests.fields import FieldProblem, InvalidFieldsError
from chartfuse.runtime.errors import InputError, InternalError
from chartfuse.runtime.progress import log
from chartfuse.server.scoring import BackendUnavailableError

_MAX_ERROR_COUNT, _MAX_ERROR_LENGTH = 30, 2000


class _StrictJsonRequest(Request):
    async def json(self) -> Any:
        """Unlike the standard library's parser, reject NaN and unpaired surrogates."""
        try:
            return from_json((await self.body()).decode("utf-8-sig"), allow_inf_nan=False)
        except ValueError as error:
            raise HTTPException(422, f"The body is not JSON in UTF-8 ({error}).") from None


class StrictJsonRoute(APIRoute):
    """A route whose request body must be strict JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Return the route's handler, with the strict parser."""
        handle_request = super().get_route_handler()

        async def handle_strict_request(request: Request) -> Response:
            return await handle_request(_StrictJsonRequest(request.scope, request.receive))

        return handle_strict_request


def add_error_handlers(app: FastAPI) -> None:
    """Make every error of `app` a `{"detail": TEXT}`. FastAPI's default would echo the chart."""

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        if isinstance(error.body, bytes):
            return _make_error_response(
                415, "Send JSON, with the header 'Content-Type: application/json'."
            )
        problems = [
            FieldProblem(
                detail["loc"][1:] or detail["loc"], detail["msg"].removeprefix("Value error, ")
            )
            for detail in error.errors()
        ]
        return _make_fields_response(problems)

    @app.exception_handler(InvalidFieldsError)
    async def handle_invalid_fields(request: Request, error: InvalidFieldsError) -> Response:
        return _make_fields_response(error.problems)

    @app.exception_handler(InputError)
    async def handle_input_error(request: Request, error: InputError) -> Response:
        return _make_error_response(422, str(error))

    @app.exception_handler(BackendUnavailableError)
    async def handle_unavailable_backend(
        request: Request, error: BackendUnavailableError
    ) -> Response:
        log.error("%s", error)
        return _make_error_response(503, "The language model's server has failed. Try again later.")

    @app.exception_handler(InternalError)
    async def handle_internal_error(request: Request, error: InternalError) -> Response:
        log.error("A chart could not be scored: %s", error)
        return _make_error_response(
            500, "The chart could not be scored. The service's log says where."
        )


def _make_fields_response(problems: Sequence[FieldProblem]) -> Response:
    listed = [
        FieldProblem(
            tuple(key[:_MAX_ERROR_LENGTH] if isinstance(key, str) else key for key in location),
            message[:_MAX_ERROR_LENGTH],
        )
        for location, message in problems[:_MAX_ERROR_COUNT]
    ]
    detail = "\n".join(map(str, listed))
    return JSONResponse({"detail": detail, "problems": [x._asdict() for x in listed]}, 422)


def _make_error_response(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)
