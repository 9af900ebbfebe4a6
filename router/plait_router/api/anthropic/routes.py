"""The routes of Anthropic's Messages API."""

from fastapi import FastAPI, Request, Response

from plait_router.api import examples
from plait_router.api.anthropic import jobs
from plait_router.api.anthropic.reply_schema import AssistantMessage, InputTokens, MessageEvent
from plait_router.api.anthropic.schema import CountTokensBody, MessagesBody
from plait_router.api.delivery import Delivery
from plait_router.api.description import AnthropicError, described
from plait_router.api.preparation import Preparation
from plait_router.validation.served_model import ServedModel

BODIES = MessagesBody, CountTokensBody
EVENTS = (MessageEvent,)
_MESSAGES = described(
    "Anthropic", MessagesBody, errors=AnthropicError, reply=AssistantMessage, event=MessageEvent, examples=examples.CHAT
)
_COUNT = described(
    "Anthropic", CountTokensBody, errors=AnthropicError, reply=InputTokens, examples=examples.CHAT_PROMPT
)


def add_routes(app: FastAPI, model: ServedModel, delivery: Delivery, preparation: Preparation) -> None:
    @app.post("/v1/messages", **_MESSAGES)
    async def messages(http: Request) -> Response:
        """The assistant's next turn, as Anthropic's message or its events."""
        return await delivery.respond(http, jobs.messages_job)

    @app.post("/v1/messages/count_tokens", **_COUNT)
    async def count_tokens(http: Request) -> Response:
        """`{input_tokens}`, also of a prompt that is too long for the model."""
        return await preparation.run(http, jobs.count_tokens)
