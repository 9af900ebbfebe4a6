"""Turns a conversation into what the engine runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from plait_router.chat.conversation import Conversation
from plait_router.chat.dialects import Dialect, spellings
from plait_router.chat.grammar import reply_grammar
from plait_router.chat.parser import Expected
from plait_router.chat.prompt import render_prompt, with_default_variables
from plait_router.generation import Request
from plait_router.text.thinking import Thinking
from plait_router.validation.formats import Wanted
from plait_router.validation.requests import for_prompt, shared_settings, tokens_to_keep
from plait_router.validation.sampling_fields import Sampling
from plait_router.validation.served_model import ServedModel, blaming


@dataclass(frozen=True)
class ChatRequests:
    requests: Sequence[Request]  # one for each choice
    wanted: Wanted | None  # the grammar of a whole reply, not yet compiled
    expected: Expected | None  # None if all that the model writes is content


def chat_requests(
    model: ServedModel, chat: Conversation, sampling: Sampling, *, logprobs: int | None = None, cap: bool = False
) -> ChatRequests:
    """`check_counts` comes first. With `cap`, a token limit that does not fit is lowered rather than refused."""
    chat = with_default_variables(chat, model.settings.template_variables)
    rendered = render_prompt(chat, model.tokenizer_for("messages"), model.settings.allow_control_tokens)
    expected = rendered.expected
    wanted = _reply_grammar(model, chat, expected)

    settings = shared_settings(model, sampling, wanted, may_only_read=False)
    parsed = expected.dialect if expected.tools else replace(expected.dialect, calls=None)
    settings = replace(settings, logprobs=logprobs, markers=frozenset(_token_ids(model, parsed.markers)))
    if chat.tools and not expected.tools and not wanted:
        settings = _without_calls(model, settings, expected.dialect)

    keep = tokens_to_keep(model, sampling)
    prompt = model.prompt(rendered.text, "messages", add_special_tokens=chat.add_special_tokens, keep=keep)
    request = for_prompt(model, sampling, settings, prompt, cap=cap)
    request = replace(request, thinking=_thinking(model, chat, expected, request.max_tokens))
    choices = model.choices([request], sampling.n, "n")
    return ChatRequests(choices, wanted, expected if parsed.markers else None)


def _reply_grammar(model: ServedModel, chat: Conversation, expected: Expected) -> Wanted | None:
    """A model that is free to call tools or not is held to their schemas only if one is strict or not allowed."""
    answer = chat.answer_format
    has_strict_tool = any(tool.strict for tool in expected.tools)
    has_forbidden_tool = 0 < len(expected.tools) < len(chat.tools)
    if not (answer or chat.must_call or has_strict_tool or has_forbidden_tool):
        return None
    if answer and not (expected.tools or expected.dialect.thinking or expected.dialect.answer):
        return answer
    fields = ["tools"] if expected.tools else []
    if answer and not chat.must_call:
        fields.append(answer.field)
    field = " or ".join(fields)
    with blaming(field):
        grammar = reply_grammar(expected, answer.grammar if answer else None, chat.must_call, model.special_token)
    return Wanted(grammar, field)


def _thinking(model: ServedModel, chat: Conversation, expected: Expected, max_tokens: int) -> Thinking | None:
    if not expected.dialect.thinking:
        return None
    budget = chat.thinking_budget
    wants_no_thought = chat.reasoning_effort == "none" or chat.variables.get("enable_thinking") is False
    if wants_no_thought and expected.thinking:  # the template has no switch for it
        budget = 0
    if budget is not None and budget >= max_tokens:  # it cannot bind, and watching it costs a GPU time
        budget = None
    tokenizer = model.tokenizer_for("messages")
    opening, closing = expected.dialect.thinking
    return Thinking(
        tokenizer.spelling,
        openings=() if expected.thinking else tuple(each.encode() for each in spellings(opening)),
        closings=tuple(each.encode() for each in spellings(closing)),
        closing_tokens=tuple(tokenizer.encode(closing, add_special_tokens=False)),
        budget=budget,
    )


def _without_calls(model: ServedModel, settings: Request, dialect: Dialect) -> Request:
    """With `tool_choice: "none"` the prompt shows no tools, but earlier calls in the chat may still tempt the model."""
    openers = _token_ids(model, dialect.calls.marks[:1]) if dialect.calls and not settings.allowed else []
    return replace(settings, bad_words=(*settings.bad_words, *((token,) for token in openers)))


def _token_ids(model: ServedModel, markers: Sequence[str]) -> list[int]:
    tokens = map(model.tokenizer_for("messages").token_id, markers)
    return [token for token in tokens if token is not None and token < model.limits.vocab_size]
