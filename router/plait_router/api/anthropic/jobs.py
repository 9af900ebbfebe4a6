"""Turns the bodies of the Messages routes into what the engine runs, or into a count."""

from dataclasses import replace

from starlette.responses import Response

from plait_router.api.anthropic.conversation import conversation_of
from plait_router.api.anthropic.reply import MessagesReply
from plait_router.api.anthropic.schema import CountTokensBody, MessagesBody
from plait_router.api.reply import Job
from plait_router.api.tokenizing import token_limit
from plait_router.api.wire import json_response
from plait_router.chat.conversation import Conversation
from plait_router.chat.prompt import render_prompt, with_default_variables
from plait_router.chat.requests import ChatRequests, chat_requests
from plait_router.validation.errors import ApiError, renaming
from plait_router.validation.fields import Fields
from plait_router.validation.requests import check_counts
from plait_router.validation.sampling_fields import Sampling
from plait_router.validation.served_model import TOO_LONG, ServedModel

_FIELD_NAMES = {"stop": "stop_sequences"}


def messages_job(model: ServedModel, fields: Fields) -> Job:
    body = MessagesBody.parse(fields)
    name = model.name_for(body.model)
    only_fills_the_cache = body.max_tokens == 0
    sampling = body.sampling().model_copy(update={"max_tokens": max(body.max_tokens, 1)})
    with renaming(_FIELD_NAMES):
        check_counts(model, sampling)
        chat = _chat_requests(model, conversation_of(body), sampling)
    [request] = chat.requests
    if only_fills_the_cache:
        request = replace(request, max_tokens=0)
    reply = MessagesReply(
        name,
        chat.expected,
        streamed=body.stream,
        hides_thoughts=body.hides_thoughts,
        is_capped=request.max_tokens < body.max_tokens,
    )
    return Job([request], reply, chat.wanted, chat.expected)


def count_tokens(model: ServedModel, fields: Fields) -> Response:
    body = CountTokensBody.parse(fields)
    model.name_for(body.model)
    return json_response({"input_tokens": _prompt_length(model, conversation_of(body))})


def _chat_requests(model: ServedModel, chat: Conversation, sampling: Sampling) -> ChatRequests:
    """An overflow gets Anthropic's very words, from which Claude Code reads how much it must compact."""
    try:
        return chat_requests(model, chat, sampling, cap=True)
    except ApiError as error:
        if error.code != TOO_LONG:
            raise
    length = _prompt_length(model, chat)
    cause = f"prompt is too long: {length} tokens > {model.limits.max_input_tokens} maximum"
    raise ApiError(f"{cause}; shorten it{model.limits.or_raise_input(length)}", "messages", code=TOO_LONG)


def _prompt_length(model: ServedModel, chat: Conversation) -> int:
    """Also of a prompt that is too long for the model."""
    tokenizer = model.tokenizer_for("messages")
    chat = with_default_variables(chat, model.settings.template_variables)
    text = render_prompt(chat, tokenizer, model.settings.allow_control_tokens).text
    with model.encoding("messages", token_limit(model)):
        return len(tokenizer.encode(text, chat.add_special_tokens, token_limit(model)))
