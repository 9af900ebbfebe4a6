"""The routes of OpenAI's Responses API."""

import asyncio
from dataclasses import replace

from fastapi import FastAPI, Request, Response

from plait_router.api import examples
from plait_router.api.delivery import Delivery
from plait_router.api.description import OpenAiError, described, replying
from plait_router.api.preparation import Preparation
from plait_router.api.reply import Job
from plait_router.api.responses.jobs import Lookup, continued_job, response_job
from plait_router.api.responses.recall import Recall, input_page
from plait_router.api.responses.reply import ResponseReply
from plait_router.api.responses.reply_schema import DeletedResponse, InputItems, ModelResponse, ResponseEvent
from plait_router.api.responses.schema import ResponsesBody
from plait_router.api.responses.store import ResponseStore
from plait_router.api.wire import json_response, long_json_response
from plait_router.validation.errors import ApiError
from plait_router.validation.served_model import ServedModel

BODIES = (ResponsesBody,)
EVENTS = (ResponseEvent,)
_CREATE = described(
    "OpenAI", ResponsesBody, errors=OpenAiError, reply=ModelResponse, event=ResponseEvent, examples=examples.RESPONSE
)
_PAGE_SIZES = {str(size): size for size in range(1, 101)}


def add_routes(app: FastAPI, model: ServedModel, delivery: Delivery, preparation: Preparation) -> None:
    store = ResponseStore(model.settings.response_store_bytes, model.settings.response_store_seconds)
    recall = Recall(store, model.settings)

    async def prepared(http: Request) -> Job:
        previous = None
        job = await preparation.run(http, response_job)
        if isinstance(job, Lookup):
            previous = recall.previous(job)
            job = await preparation.run_again(http, await recall.whole_body(job, previous), continued_job)
        assert isinstance(job.reply, ResponseReply)
        job.reply.keep_in(store, previous)
        return replace(job, requests=[replace(job.requests[0], reply_bytes=job.reply.held_bytes)])

    @app.post("/v1/responses", **_CREATE)
    async def create_response(http: Request) -> Response:
        """The assistant's next turn, as OpenAI's response or its events."""
        return await delivery.respond_with(http, lambda: prepared(http))

    @app.get("/v1/responses/{response_id}", **replying("OpenAI", ModelResponse, errors=OpenAiError))
    async def retrieve_response(response_id: str, http: Request) -> Response:
        """A stored response, as it ended."""
        if http.query_params.get("stream", "false").lower() != "false":
            raise ApiError("a stored response is not streamed again", "stream", code="unsupported_parameter")
        return json_response(recall.response(response_id).body)

    @app.delete("/v1/responses/{response_id}", **replying("OpenAI", DeletedResponse, errors=OpenAiError))
    async def delete_response(response_id: str) -> Response:
        store.delete(recall.response(response_id))
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    @app.get("/v1/responses/{response_id}/input_items", **replying("OpenAI", InputItems, errors=OpenAiError))
    async def list_input_items(
        response_id: str, order: str = "desc", limit: str = "20", after: str | None = None
    ) -> Response:
        """A page of the items that a stored response was generated from, with those of earlier responses."""
        if order not in ("asc", "desc"):
            raise ApiError('expected "asc" or "desc"', "order")
        if limit not in _PAGE_SIZES:
            raise ApiError(f"expected a number from 1 to {len(_PAGE_SIZES)}", "limit")
        turn = recall.response(response_id).turn
        return await asyncio.to_thread(
            lambda: long_json_response(input_page(turn, order=order, after=after, limit=_PAGE_SIZES[limit]))
        )
