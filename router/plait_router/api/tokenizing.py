"""The routes that tokenize, in TGI's form and in vLLM's."""

from itertools import accumulate
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field

from plait_router.api import examples
from plait_router.api.description import OpenAiError, TgiError, described, replying
from plait_router.api.openai.jobs import render_chat
from plait_router.api.openai.schema import Chat
from plait_router.api.openai.unsupported import refuse_unsupported
from plait_router.api.preparation import Preparation
from plait_router.api.tgi.schema import GenerateBody
from plait_router.api.wire import json_response
from plait_router.text.labels import Labels
from plait_router.validation.errors import ApiError
from plait_router.validation.fields import Fields, Object
from plait_router.validation.served_model import ServedModel

_LEAST_LIMIT = 2**18  # tokens: clients tokenize a text to learn that it is too long for the model


class TokenizeBody(Object):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Object):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class TokenSpan(BaseModel):
    """`start` and `stop` count bytes."""

    id: int
    text: str
    start: int
    stop: int


class TokenizedChat(BaseModel):
    tokenize_response: list[TokenSpan]
    templated_text: str


class Detokenized(BaseModel):
    prompt: str


BODIES = TokenizeBody, DetokenizeBody, Chat
_TOKENIZE = described(
    "Tokens",
    GenerateBody,
    TokenizeBody,
    Chat,
    errors=TgiError | OpenAiError,
    reply=Tokenized | list[TokenSpan],
    examples=examples.TOKENIZE,
)
_CHAT_TOKENIZE = described("Tokens", Chat, errors=TgiError, reply=TokenizedChat, examples=examples.CHAT_PROMPT)
_DETOKENIZE = described("Tokens", DetokenizeBody, errors=OpenAiError, reply=Detokenized, examples=examples.DETOKENIZE)


def add_routes(app: FastAPI, model: ServedModel, preparation: Preparation | None = None) -> None:
    prepare = (preparation or Preparation(model)).run

    @app.post("/tokenize", **_TOKENIZE)
    async def tokenize(http: Request) -> Response:
        """TGI's `[{id, text, start, stop}]` for `inputs`; vLLM's `{count, max_model_len, tokens}` for the others."""
        return await prepare(http, _tokenize)

    @app.post("/chat_tokenize", **_CHAT_TOKENIZE)
    async def chat_tokenize(http: Request) -> Response:
        """`{tokenize_response, templated_text}`"""
        return await prepare(http, _chat_tokenize)

    @app.post("/detokenize", **_DETOKENIZE)
    async def detokenize(http: Request) -> Response:
        """`{prompt}`, with special tokens."""
        return await prepare(http, _detokenize)

    @app.get("/tokenizer_info", **replying("Tokens", dict[str, str | None]))
    async def tokenizer_info() -> Response:
        """The special tokens by role, and the chat template."""
        tokenizer = model.tokenizer_for("tokenizer")
        template = tokenizer.template.source if tokenizer.template else None
        return json_response({**tokenizer.special_tokens, "chat_template": template})


def _tokenize(model: ServedModel, fields: Fields) -> Response:
    if "inputs" in fields or not fields.keys() & {"prompt", "messages"}:
        body = GenerateBody.parse(fields)
        tokens = _with_spans(model, body.inputs, body.add_special_tokens, "inputs")
        return json_response(tokens[-(body.parameters.truncate or len(tokens)) :])
    try:
        return _tokenize_as_vllm(model, fields)
    except ApiError as error:
        return error.response(tgi=False)


def _tokenize_as_vllm(model: ServedModel, fields: Fields) -> Response:
    field = "prompt" if fields.get("messages") is None else "messages"
    body = TokenizeBody.parse(fields) if field == "prompt" else _chat(fields)
    model.name_for(body.model)
    tokenizer = model.tokenizer_for(field)
    text = body.prompt if isinstance(body, TokenizeBody) else _chat_text(model, body)
    with model.encoding(field, token_limit(model)):
        tokens = tokenizer.encode(text, body.add_special_tokens, token_limit(model))
    reply = {"count": len(tokens), "max_model_len": model.limits.max_total_tokens, "tokens": tokens}
    labels = list(map(Labels(tokenizer).label, tokens)) if fields.get("return_token_strs") else None
    return json_response(reply | {"token_strs": labels})


def _chat_tokenize(model: ServedModel, fields: Fields) -> Response:
    chat = _chat(fields)
    model.name_for(chat.model)
    text = _chat_text(model, chat)
    tokens = _with_spans(model, text, chat.add_special_tokens, "messages")
    return json_response({"tokenize_response": tokens, "templated_text": text})


def _detokenize(model: ServedModel, fields: Fields) -> Response:
    body = DetokenizeBody.parse(fields)
    model.name_for(body.model)
    count = len(body.tokens)
    if count > token_limit(model):
        advice = f"send fewer{model.limits.or_raise_input(count)}"
        raise ApiError(f"{count:,} is over the limit of {token_limit(model):,}; {advice}", "tokens")
    model.check_tokens(body.tokens, "tokens")
    return json_response({"prompt": model.tokenizer_for("tokens").decode(body.tokens, skip_special_tokens=False)})


def _chat(fields: Fields) -> Chat:
    refuse_unsupported(fields, {"chat_template": (), "tool_prompt": ()})
    return Chat.parse(fields)


def _chat_text(model: ServedModel, chat: Chat) -> str:
    tokenizer = model.tokenizer_for("messages")
    return render_chat(chat, tokenizer, model.settings.allow_control_tokens, model.settings.template_variables).text


def _with_spans(model: ServedModel, text: str, add_special_tokens: bool, field: str) -> list[dict[str, Any]]:
    """TGI counts a span in bytes."""
    with model.encoding(field, token_limit(model)):
        spans = model.tokenizer_for(field).encode_with_spans(text, add_special_tokens, token_limit(model))
    at = range(len(text) + 1) if text.isascii() else list(accumulate((len(each.encode()) for each in text), initial=0))
    return [
        {"id": token, "text": text[start:stop], "start": at[start], "stop": at[stop]} for token, start, stop in spans
    ]


def token_limit(model: ServedModel) -> int:
    return max(model.limits.max_input_tokens, _LEAST_LIMIT)
