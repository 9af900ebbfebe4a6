"""The routes under /v1."""

import time
from typing import Annotated, Any

from fastapi import FastAPI, Path, Request, Response

from plait_router.api import examples
from plait_router.api.delivery import Delivery
from plait_router.api.description import OpenAiError, described, replying
from plait_router.api.openai.jobs import chat_job, completion_job
from plait_router.api.openai.reply_schema import (
    ChatCompletion,
    ChatCompletionChunk,
    CompletionChunk,
    ModelCard,
    ModelList,
    TextCompletion,
)
from plait_router.api.openai.schema import ChatBody, CompletionBody
from plait_router.api.wire import json_response
from plait_router.validation.served_model import ServedModel

BODIES = ChatBody, CompletionBody
EVENTS = ChatCompletionChunk, CompletionChunk
_CHAT = described(
    "OpenAI", ChatBody, errors=OpenAiError, reply=ChatCompletion, event=ChatCompletionChunk, examples=examples.CHAT
)
_COMPLETION = described(
    "OpenAI",
    CompletionBody,
    errors=OpenAiError,
    reply=TextCompletion,
    event=CompletionChunk,
    examples=examples.COMPLETION,
)


def add_routes(app: FastAPI, model: ServedModel, delivery: Delivery) -> None:
    created = int(time.time())

    def card(name: str) -> dict[str, Any]:
        details = {"root": model.settings.model_id, "max_model_len": model.limits.max_total_tokens}
        if model.adapter(name):
            details |= {"root": name, "parent": model.settings.names[0]}
        anthropic = {
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
            "lifecycle": "active",
            "max_input_tokens": model.limits.max_input_tokens,
        }
        return {"id": name, "object": "model", "created": created, "owned_by": "plait", **details, **anthropic}

    @app.post("/v1/chat/completions", **_CHAT)
    async def chat_completions(http: Request) -> Response:
        """The assistant's next turn, as OpenAI's chat completion or its chunks."""
        return await delivery.respond(http, chat_job)

    @app.post("/v1/completions", **_COMPLETION)
    async def completions(http: Request) -> Response:
        """The continuation of texts or token ids, as OpenAI's completion or its chunks."""
        return await delivery.respond(http, completion_job)

    @app.get("/v1/models", **replying("OpenAI", ModelList))
    async def list_models() -> Response:
        """A card for each name of the served model, and for each adapter."""
        names = [*model.settings.names, *model.adapters]
        anthropic = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"object": "list", "data": list(map(card, names)), **anthropic})

    served_name = Path(openapi_examples={"The served model": {"value": model.settings.names[0]}})

    @app.get("/v1/models/{name:path}", **replying("OpenAI", ModelCard, errors=OpenAiError))
    async def retrieve_model(name: Annotated[str, served_name]) -> Response:
        return json_response(card(model.name_for(name)))
