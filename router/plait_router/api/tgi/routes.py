"""TGI's routes for generating, and /info."""

from fastapi import FastAPI, Request, Response

from plait_router.api import examples
from plait_router.api.delivery import Delivery
from plait_router.api.description import TgiError, described, replying
from plait_router.api.tgi.jobs import generate_job, root_job, stream_job
from plait_router.api.tgi.reply_schema import GenerateReply, Info, TokenEvent
from plait_router.api.tgi.schema import GenerateBody, RootBody
from plait_router.api.wire import json_response
from plait_router.validation.served_model import ServedModel

BODIES = GenerateBody, RootBody
EVENTS = (TokenEvent,)
_ROOT = described("TGI", RootBody, errors=TgiError, reply=list[GenerateReply], event=TokenEvent, examples=examples.ROOT)
_GENERATE = described("TGI", GenerateBody, errors=TgiError, reply=GenerateReply, examples=examples.GENERATE)
_STREAM = described("TGI", GenerateBody, errors=TgiError, event=TokenEvent, examples=examples.GENERATE)


def add_routes(app: FastAPI, model: ServedModel, delivery: Delivery) -> None:
    @app.post("/", **_ROOT)
    async def generate_or_stream(http: Request) -> Response:
        """`/generate`'s reply in an array of one, or with `stream` the events of `/generate_stream`."""
        return await delivery.respond(http, root_job)

    @app.post("/generate", **_GENERATE)
    async def generate(http: Request) -> Response:
        """`{generated_text, details}`"""
        return await delivery.respond(http, generate_job)

    @app.post("/generate_stream", **_STREAM)
    async def generate_stream(http: Request) -> Response:
        """An event for each token: `{index, token, top_tokens, generated_text, details}`."""
        return await delivery.respond(http, stream_job)

    @app.get("/info", **replying("TGI", Info))
    async def info() -> Response:
        """The model and the limits."""
        settings = model.settings
        limits = model.limits
        return json_response(
            {
                "model_id": settings.model_id,
                "model_sha": settings.model_sha,
                "model_pipeline_tag": "text-generation",
                "max_concurrent_requests": limits.max_concurrent_requests,
                "max_best_of": settings.max_best_of,
                "max_stop_sequences": settings.max_stop_sequences,
                "max_input_tokens": limits.max_input_tokens,
                "max_total_tokens": limits.max_total_tokens,
                "validation_workers": max(settings.validation_workers, 1),  # TGI's clients refuse 0
                "max_client_batch_size": settings.max_client_batch_size,
                "router": "plait",
                "version": app.version,
                "sha": None,
                "docker_label": None,
            }
        )
