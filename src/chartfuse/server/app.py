"""The routes of the HTTP service."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from chartfuse.readers.requests.bundle import read_bundle
from chartfuse.readers.requests.fields import InvalidFieldsError
from chartfuse.readers.requests.schemas import BundleRequest, ChartRequest, IsoTime
from chartfuse.report.explanation_page import render_explanation
from chartfuse.report.formatting import format_title
from chartfuse.report.rendering import render_template
from chartfuse.server.admission import AdmissionMiddleware, RequestQueue, ServiceMetrics
from chartfuse.server.batching import RequestBatcher
from chartfuse.server.errors import StrictJsonRoute, add_error_handlers
from chartfuse.server.responses import (
    ErrorResponse,
    ModelDescription,
    ModelVersion,
    PredictionResponse,
    build_evidence,
    build_risks,
)
from chartfuse.server.scoring import BatchScorer, ScoringRequest, ScoringResult
from chartfuse.server.settings import ServiceSettings

WithEvidence = Annotated[bool, Query(description="Also return the evidence, which takes longer.")]
IsStrict = Annotated[
    bool, Query(description="The chart was typed by hand: refuse any value that is not used.")
]
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    401: {"model": ErrorResponse, "description": "The token is absent or wrong."},
    408: {"model": ErrorResponse, "description": "The body did not arrive before the timeout."},
    413: {"description": "The body is over the size limit."},
    415: {"model": ErrorResponse, "description": "The content type is not JSON."},
    422: {"model": ErrorResponse, "description": "The chart is invalid, and cannot be scored."},
    429: {"model": ErrorResponse, "description": "The queue is full."},
    503: {"model": ErrorResponse, "description": "The language model's server has failed."},
}
# On a route that returns a page, FastAPI would document a `model` as HTML.
_ERROR_CONTENT = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorResponse"}}}
_PAGE_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"description": response["description"]}
    | ({"content": _ERROR_CONTENT} if "model" in response else {})
    for status, response in _ERROR_RESPONSES.items()
}


def create_app(
    scorer: BatchScorer, model_version: ModelVersion, settings: ServiceSettings
) -> FastAPI:
    """Return the application that serves the model of `scorer` as `model_version`.

    `settings` holds its token, host names and limits.
    """
    app = FastAPI(
        title="Chartfuse",
        version=version("chartfuse"),
        summary="Calibrated risks for one chart. Research software, not a medical device.",
        docs_url=None,  # These two pages would load their scripts from the internet.
        redoc_url=None,
        # Otherwise an environment variable could export errors, which quote charts.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    metrics, queue = ServiceMetrics(model_version), RequestQueue(settings.max_queue)
    metrics.queue_length.set_function(lambda: queue.length)
    # This only documents the token in the OpenAPI schema. AdmissionMiddleware checks it.
    security = [Depends(HTTPBearer(auto_error=False))] if settings.token else []
    for create_router in (_create_scoring_router, _create_description_router):
        app.include_router(create_router(scorer, model_version, metrics), dependencies=security)
    app.include_router(_create_public_router(queue))
    add_error_handlers(app)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=int(settings.max_body_mb * 1e6))
    app.add_middleware(AdmissionMiddleware, settings=settings, queue=queue, metrics=metrics)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=settings.host_names, www_redirect=False)
    return app


def _create_scoring_router(
    scorer: BatchScorer, model_version: ModelVersion, metrics: ServiceMetrics
) -> APIRouter:
    router = APIRouter(route_class=StrictJsonRoute, responses=_ERROR_RESPONSES)

    def score_batch(requests: Sequence[ScoringRequest]) -> list[ScoringResult]:
        metrics.batch_size.observe(len(requests))
        return scorer.score_batch(requests)

    batcher = RequestBatcher(score_batch)

    async def score_request(request: ScoringRequest) -> ScoringResult:
        result = await batcher.submit(request)
        if result.problems:
            raise InvalidFieldsError(result.problems)
        if result.error:  # Raising the original would make a reference cycle that holds the chart.
            raise type(result.error)(str(result.error))
        return result

    async def build_response(request: ScoringRequest) -> PredictionResponse:
        result = await score_request(request)
        explanation = result.explanation
        return PredictionResponse(
            id=result.id,
            model=model_version,
            risks=build_risks(scorer.model, result.predictions),
            warnings=result.warnings,
            evidence=await run_in_threadpool(build_evidence, explanation) if explanation else None,
        )

    @router.post("/predict")
    async def predict(
        chart: ChartRequest, evidence: WithEvidence = False, strict: IsStrict = False
    ) -> PredictionResponse:
        """Score one chart."""
        read_chart = partial(scorer.reader.read, chart, is_strict=strict)
        return await build_response(ScoringRequest(read_chart, evidence))

    @router.post("/predict/fhir")
    async def predict_fhir(
        bundle: BundleRequest,
        encounter: Annotated[
            str | None, Query(description="The Encounter's id. The default is the latest one.")
        ] = None,
        time: Annotated[IsoTime | None, Query(description="The prediction time.")] = None,
        evidence: WithEvidence = False,
    ) -> PredictionResponse:
        """Score one Encounter of a FHIR R4 Bundle."""
        schema = scorer.model.input_schema
        request = ScoringRequest(lambda _: read_bundle(schema, bundle, encounter, time), evidence)
        return await build_response(request)

    @router.post("/explain", response_class=HTMLResponse, responses=_PAGE_ERROR_RESPONSES)
    async def explain(chart: ChartRequest, strict: IsStrict = False) -> str:
        """Return one chart's risk and evidence, as the page that `chartfuse explain` writes."""
        read_chart = partial(scorer.reader.read, chart, is_strict=strict)
        result = await score_request(ScoringRequest(read_chart, with_explanation=True))
        explanation = replace(result.explanation, model_version=model_version.version)  # type: ignore[type-var]
        return await run_in_threadpool(render_explanation, explanation, result.warnings)  # type: ignore[arg-type]

    return router


def _create_description_router(
    scorer: BatchScorer, model_version: ModelVersion, metrics: ServiceMetrics
) -> APIRouter:
    router, model = APIRouter(responses={401: _ERROR_RESPONSES[401]}), scorer.model
    description = ModelDescription(
        **dict(model_version),
        question=model.task.question,
        title=format_title(model.task.question, model.classes),
        labels=model.classes,
        kinds={label.name: label.kind for label in model.labels},
        inputs=scorer.inputs,
    )

    @router.get("/model")
    async def describe_model() -> ModelDescription:
        """Describe what the model predicts, and from which inputs."""
        return description

    @router.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Return the service's metrics in the Prometheus format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _create_public_router(queue: RequestQueue) -> APIRouter:
    router = APIRouter()
    form, script = render_template("form.html"), (files(__package__) / "page.js").read_bytes()

    @router.get("/health")
    async def check_health() -> dict[str, str]:
        """Report that the process is alive."""
        return {"status": "alive"}

    @router.get("/ready", responses={503: {"model": ErrorResponse}})
    async def check_readiness() -> dict[str, str]:
        """Report that the models are loaded and that the queue is not full."""
        if queue.is_full:
            raise HTTPException(503, "The queue is full.")
        return {"status": "ready"}

    @router.get("/", include_in_schema=False)
    async def get_form() -> Response:
        return HTMLResponse(form)

    @router.get("/page.js", include_in_schema=False)
    async def get_form_script() -> Response:
        return Response(script, media_type="text/javascript")

    return router
