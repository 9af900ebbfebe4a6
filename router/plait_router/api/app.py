"""The routes."""

import asyncio
import time

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest

from plait_router.api.delivery import GenerationResponse
from plait_router.api.errors import EXPECTED_ERRORS, ApiError, answer_error
from plait_router.api.replies import ChatReply, CompletionReply, Reply
from plait_router.api.schema import ChatBody, CompletionBody
from plait_router.api.served_model import ServedModel
from plait_router.api.wire import json_response
from plait_router.generation import EngineFailed, Generator
from plait_router.text.tokenizer import Tokenizer

MAX_BODY_BYTES = 8 * 2**20
# Up to this size, tokenizing is quicker than the trip to a thread on busy cores.
INLINE_BODY_BYTES = 2048


def create_app(generator: Generator, tokenizer: Tokenizer | None, model_id: str) -> FastAPI:
    # The routes parse their own bodies, so FastAPI's generated docs would be empty.
    app = FastAPI(title="Plait", openapi_url=None, exception_handlers=dict.fromkeys(EXPECTED_ERRORS, answer_error))
    model = ServedModel(model_id, tokenizer, generator.limits)
    card = {
        "id": model_id,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "plait",
        "root": model_id,
        "max_model_len": model.limits.max_total_tokens,
    }

    async def generate(http: HttpRequest, schema: type[ChatBody | CompletionBody], reply: type[Reply]) -> Response:
        try:
            raw = await _read_body(http)
        except asyncio.CancelledError:  # only a shutdown cancels a request
            raise EngineFailed("the server is shutting down") from None

        def prepare() -> Response:
            body = schema.parse(raw)
            return GenerationResponse(generator, model.request_for(body), reply(body, model_id))

        return prepare() if len(raw) <= INLINE_BODY_BYTES else await asyncio.to_thread(prepare)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: HttpRequest) -> Response:
        return await generate(http, ChatBody, ChatReply)

    @app.post("/v1/completions")
    async def completions(http: HttpRequest) -> Response:
        return await generate(http, CompletionBody, CompletionReply)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        model.check_name(name)
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if await generator.healthy():
            return Response()
        return json_response({"error": "unhealthy", "error_type": "healthcheck"}, 503)

    return app


async def _read_body(http: HttpRequest) -> bytes:
    body = bytearray()
    async for piece in http.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(f"the body is over the limit of {MAX_BODY_BYTES:,} bytes", status=413, code="body_too_large")
    return bytes(body)
