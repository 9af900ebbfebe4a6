"""Renders a chat with the template that suits it. What that template would drop in silence is refused."""

import json
import re
from dataclasses import dataclass, replace

from plait_router.api.body import Fields
from plait_router.api.errors import ApiError
from plait_router.api.openai.messages import conversation
from plait_router.api.openai.schema import Chat
from plait_router.api.served_model import blaming
from plait_router.text.chat_template import ChatTemplate
from plait_router.text.tokenizer import Tokenizer
from plait_router.tools.dialects import CallSyntax, Tool, dialect_of
from plait_router.tools.parser import Expected


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    expected: Expected
    must_call: bool


def render_chat(chat: Chat, tokenizer: Tokenizer) -> ChatPrompt:
    callable_tools = _callable_tools(chat)
    messages = conversation(chat.messages)
    with_calls = any("tool_calls" in message for message in messages)
    template = _choose_template(chat, tokenizer, with_tools=bool(callable_tools) or with_calls)
    dialect = dialect_of(template.source)
    if callable_tools and not dialect.calls:
        raise ApiError("this model's chat template has no tool calls in a known form", "tools", code="tool_error")
    if callable_tools and not re.search(r"\btools\b", template.source):
        raise ApiError("this model's chat template has no place for them", "tools", code="tool_error")
    if with_calls and "tool_calls" not in template.source:
        if not dialect.calls:
            raise ApiError("this model's chat template has no tool calls", "messages", code="tool_error")
        messages = [_with_calls_as_content(message, dialect.calls) for message in messages]

    no_tools: list[Fields] | None = [] if chat.documents else None  # with documents, Cohere's template loops over them
    tools = [spec.for_template() for spec in chat.tools] if callable_tools else no_tools
    variables = _variables(chat)
    with blaming("messages"):
        text = (template.render_open if chat.continue_final_message else template.render)(messages, tools, variables)
    named = isinstance(chat.tool_choice, tuple)
    expected = Expected(dialect.after(text), callable_tools, chat.parallel_tool_calls and not named)
    return ChatPrompt(
        text, replace(expected, thinking=dialect.is_thinking(text)), named or chat.tool_choice == "required"
    )


def _callable_tools(chat: Chat) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for index, spec in enumerate(chat.tools):
        if spec.function.name in tools:
            raise ApiError("an earlier tool has this name", f"tools[{index}].function.name", code="tool_error")
        tools[spec.function.name] = spec.tool()
    match chat.tool_choice:
        case "none":
            return []
        case "required" if not tools:
            raise ApiError("a call is required, but there are no tools", "tool_choice", code="tool_error")
        case (name,):
            if name not in tools:
                raise ApiError(f"no tool is named {name!r}", "tool_choice", code="tool_error")
            return [tools[name]]
    return list(tools.values())


def _choose_template(chat: Chat, tokenizer: Tokenizer, *, with_tools: bool) -> ChatTemplate:
    names = [*["tool_use"] * with_tools, "default", *["rag", "tool_use"] * bool(chat.documents)]
    templates = [tokenizer.templates[name] for name in names if name in tokenizer.templates]
    if not templates:
        message = "this model has no default chat template; use /v1/completions, or give one with --chat-template"
        raise ApiError(message, "messages", code="template_error")
    for template in templates:
        if not chat.documents or "documents" in template.variables:
            return template
    raise ApiError("this model's chat template has no place for them", "documents", code="template_error")


def _variables(chat: Chat) -> Fields:
    for name in chat.chat_template_kwargs.keys() & {"messages", "tools"}:
        raise ApiError("send it as a field of the body", f"chat_template_kwargs.{name}")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise ApiError("it cannot be combined with add_generation_prompt", "continue_final_message")
    variables = {"add_generation_prompt": not chat.continue_final_message, **chat.chat_template_kwargs}
    if chat.add_generation_prompt is not None:
        variables["add_generation_prompt"] = chat.add_generation_prompt
    return variables | ({"documents": chat.documents} if chat.documents else {})


def _with_calls_as_content(message: Fields, syntax: CallSyntax) -> Fields:
    """Granite 3's templates print a message's content and nothing else."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    opening, closing = syntax.marks
    written = [calls] if syntax.layout == "array" and calls else calls
    text = "".join(opening + json.dumps(each, ensure_ascii=False) + closing for each in written)
    return message | {"content": message["content"] + text}
