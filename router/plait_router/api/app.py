"""The application: every group of routes, and those that tell a server's state."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.middleware.cors import CORSMiddleware

from plait_router.adapters.updates import AdapterUpdates
from plait_router.api import adapters, tokenizing
from plait_router.api.access import RequireKey
from plait_router.api.anthropic import routes as anthropic
from plait_router.api.delivery import Delivery
from plait_router.api.description import Version, add_key_scheme, add_schemas, replying
from plait_router.api.errors import EXPECTED_ERRORS, answer_error
from plait_router.api.openai import routes as openai
from plait_router.api.preparation import Preparation
from plait_router.api.request_log import LogRequests, Trace
from plait_router.api.responses import routes as responses
from plait_router.api.tgi import routes as tgi
from plait_router.api.vllm_metrics import VllmCollector
from plait_router.api.web import playground, swagger
from plait_router.api.wire import json_response
from plait_router.generation import Generator
from plait_router.metrics import Metrics
from plait_router.text.tokenizer import Tokenizer
from plait_router.validation.served_model import ServedModel
from plait_router.validation.settings import ApiSettings


def create_app(
    generator: Generator,
    tokenizer: Tokenizer | None,
    settings: ApiSettings,
    metrics: Metrics,
    updates: AdapterUpdates | None = None,
) -> FastAPI:
    """With `updates`, clients may load and unload adapters."""
    model = ServedModel(generator, tokenizer, settings, updates.loaded if updates else None)
    preparation = Preparation(model)
    app = FastAPI(
        title="Plait",
        version=version("plait"),
        openapi_url="/api-doc/openapi.json" if settings.docs else None,
        docs_url=None,
        redoc_url=None,
        exception_handlers=dict.fromkeys(EXPECTED_ERRORS, answer_error),
        lifespan=preparation.lifespan,
    )
    delivery = Delivery(generator, model, metrics, preparation)
    openai.add_routes(app, model, delivery)
    responses.add_routes(app, model, delivery, preparation)
    anthropic.add_routes(app, model, delivery, preparation)
    tgi.add_routes(app, model, delivery)
    tokenizing.add_routes(app, model, preparation)
    if updates:
        adapters.add_routes(app, preparation, updates)
    playground.add_routes(app)

    async def health() -> Response:
        """An empty 200, or 503 if the shards do not answer, are restarting, or the server is stopping."""
        if await generator.healthy():
            return Response()
        return json_response({"error": "unhealthy", "error_type": "healthcheck"}, 503)

    for path in "/health", "/ping":
        app.get(path, tags=["State"], response_class=Response)(health)
    for path in "/health", "/ping", "/":
        app.head(path, include_in_schema=False)(health)

    @app.get("/", tags=["State"], response_class=Response, name="health")
    async def root(http: Request) -> Response:
        """As `/health`, but a browser that opens it is sent to the playground."""
        return playground.redirect_from_root() if playground.is_navigation(http.headers) else await health()

    @app.get("/live", tags=["State"], response_class=Response)
    async def live() -> Response:
        """An empty 200 whenever the router runs, also while it restarts the shards or drains."""
        return Response()

    @app.get("/server_info", include_in_schema=False)
    async def read_server_info() -> Response:
        """sglang-router learns the model's name here, and would otherwise list it as "unknown"."""
        return json_response({"served_model_name": settings.names[0]})

    vllm_metrics = VllmCollector(metrics, model)

    @app.get("/metrics", tags=["State"], response_class=PlainTextResponse)
    async def read_metrics() -> Response:
        """Prometheus's text format."""
        return Response(metrics.render() + generate_latest(vllm_metrics), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version", **replying("State", Version))
    async def read_version() -> Response:
        """Plait's version, where vLLM has its own."""
        return json_response({"version": app.version})

    async def read_openapi() -> Response:
        return json_response(app.openapi())

    if settings.docs:
        swagger.add_routes(app)
        app.get("/openapi.json", include_in_schema=False)(read_openapi)  # where vLLM has it

    add_schemas(app, [*openai.BODIES, *responses.BODIES, *anthropic.BODIES, *tgi.BODIES, *tokenizing.BODIES])
    if updates:
        add_schemas(app, adapters.BODIES)
    add_schemas(app, [*openai.EVENTS, *responses.EVENTS, *anthropic.EVENTS, *tgi.EVENTS])
    add_key_scheme(app.openapi(), is_required=bool(settings.api_key))
    if settings.api_key:
        app.add_middleware(RequireKey, key=settings.api_key, extra_keys=settings.extra_api_keys)
    methods = ["GET", "POST", "DELETE"]
    app.add_middleware(CORSMiddleware, allow_origins=settings.cors_origins, allow_methods=methods, allow_headers=["*"])
    paths = frozenset(route.path for route in app.routes if isinstance(route, APIRoute))
    app.add_middleware(LogRequests, paths=paths, trace=_tracing(settings))
    return app


def _tracing(settings: ApiSettings) -> Trace | None:
    if not settings.otlp_endpoint:
        return None
    from plait_router.api.tracing import Tracing  # slow to import

    return Tracing(settings.otlp_endpoint, settings.otlp_service_name)
