"""Renders a chat with the template that suits it. What that template would drop in silence is refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from plait_router.chat.conversation import Conversation, Effort, Message
from plait_router.chat.dialects import Dialect, dialect_of, spellings
from plait_router.chat.parser import Expected
from plait_router.chat.template_fit import Fit, TemplateInput, TracedChat
from plait_router.chat.turns import template_messages
from plait_router.text.chat_template import ChatTemplate, ChatTemplateError
from plait_router.text.control_tokens import Seams
from plait_router.text.tokenizer import Tokenizer
from plait_router.validation.errors import ApiError
from plait_router.validation.fields import Fields
from plait_router.validation.served_model import blaming

# A model that has not seen the format begins its answer in prose, and the mask then leaves it only a call.
_FORMAT_NOTE = "Once you need no more tool calls, reply with only {}"
_EFFORTS: tuple[Effort, ...] = get_args(Effort)  # in rising order


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # it knows which control tokens are text, so it goes to the tokenizer as it is
    expected: Expected
    must_call: bool


def render_prompt(chat: Conversation, tokenizer: Tokenizer, allow_control_tokens: bool = False) -> ChatPrompt:
    callable_tools = chat.callable_tools()
    messages = chat.messages
    if callable_tools and chat.answer_format and not chat.must_call:
        messages = _with_note(messages, _FORMAT_NOTE.format(chat.answer_format.in_words))
    tools = [offered.definition for offered in chat.tools] if callable_tools else None
    variables = _variables(chat, tokenizer.template)

    fit = _best_fit(chat, tokenizer, TracedChat(messages, tools, variables), with_tools=bool(callable_tools))
    dialect = dialect_of(fit.template.source)
    given = TemplateInput(template_messages(messages), tools, variables)
    with blaming("messages"):
        text = fit.render(given, continues=chat.continues)
        if not allow_control_tokens:
            seams = Seams(tokenizer.control_tokens, fit.template.words)
            marked = _marked(given, seams, dialect.markers)
            marked_text = text if marked == given else fit.render(marked, continues=chat.continues)
            text = seams.find(text, marked_text)
    expected = Expected(
        dialect.after(text),
        callable_tools,
        parallel=chat.parallel_calls,
        thinking=dialect.is_thinking(text) or _continues_a_thought(chat, dialect, text),
        structured=chat.answer_format is not None,
    )
    return ChatPrompt(text, expected, chat.must_call)


def _continues_a_thought(chat: Conversation, dialect: Dialect, prompt: str) -> bool:
    """Whether the client has written the beginning of the model's thought."""
    last = chat.messages[-1]
    if not (chat.continues and dialect.thinking and last.role == "assistant"):
        return False
    before_it = prompt.rstrip().removesuffix(last.content.strip())
    is_opened = dialect.is_thinking(before_it)  # as Nemotron Nano 2's template does
    openings, closings = map(spellings, dialect.thinking)
    is_closed = any(closing in last.content for closing in closings)
    return (is_opened or last.content.lstrip().startswith(openings)) and not is_closed


def _marked(chat: TemplateInput, seams: Seams, own_markers: Sequence[str]) -> TemplateInput:
    """Agents send the model's replies back as it wrote them, so an assistant's content keeps the model's markers."""
    messages = []
    for message in chat.messages:
        marked = {key: value if key in ("role", "content") else seams.mark(value) for key, value in message.items()}
        allowed = own_markers if message["role"] == "assistant" else ()
        messages.append(marked | {"content": seams.mark_text(message["content"], allowed)})
    variables = {name: seams.mark(value) for name, value in chat.variables.items()}
    return TemplateInput(messages, seams.mark(chat.tools), variables)


def _with_note(messages: Sequence[Message], note: str) -> list[Message]:
    """It joins the last user message. A new system message would displace the template's own, which explains calls."""
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    at = users[-1] if users else 0
    noted = replace(messages[at], content=f"{messages[at].content}\n\n{note}")
    return [*messages[:at], noted, *messages[at + 1 :]]


def _best_fit(chat: Conversation, tokenizer: Tokenizer, traced: TracedChat, *, with_tools: bool) -> Fit:
    """The first template that prints all of the chat."""
    fits = []
    for template in _templates_for(chat, tokenizer, with_tools=with_tools):
        fits.append(traced.fit(template, continues=chat.continues))
        if fits[-1].loss == 0:
            return fits[-1]
    best = min(fits, key=lambda fit: fit.loss)
    if best.dropped is None:  # rendering the chat itself gives the template's own error
        return best
    field = best.dropped[0]
    code = "tool_error" if "tool" in field else "template_error"
    message = "this model's chat template would drop it; leave it out, or give another template with --chat-template"
    raise ApiError(message, field, code=code)


def _templates_for(chat: Conversation, tokenizer: Tokenizer, *, with_tools: bool) -> list[ChatTemplate]:
    names = ["default"]
    if with_tools or any(message.calls or message.role == "tool" for message in chat.messages):
        names = ["tool_use", "default", "rag"]
    elif chat.documents:
        names = ["default", "rag", "tool_use"]
    templates = [tokenizer.templates[name] for name in names if name in tokenizer.templates]
    if not templates:
        message = "this model has no default chat template; use /v1/completions, or give one with --chat-template"
        raise ApiError(message, "messages", code="template_error")
    if with_tools:
        templates += [template.keeping_tools for template in templates if template.keeping_tools]
        templates = [template for template in templates if dialect_of(template.source).calls]
        if not templates:
            raise ApiError("this model's chat template has no tool calls in a known form", "tools", code="tool_error")
    if chat.documents:
        templates = [template for template in templates if "documents" in template.variables]
        if not templates:
            raise ApiError("this model's chat template has no place for them", "documents", code="template_error")
    return templates


def with_default_variables(chat: Conversation, defaults: Mapping[str, Any]) -> Conversation:
    """The chat's own variables win, and so do those that its reasoning effort sets."""
    decided = {*_switches(chat), *(["reasoning_effort"] if chat.reasoning_effort else [])}
    kept = {name: value for name, value in defaults.items() if name not in decided}
    return replace(chat, variables={**kept, **chat.variables}) if kept else chat


def _variables(chat: Conversation, template: ChatTemplate | None) -> Fields:
    switches = _switches(chat)
    if chat.reasoning_effort and template and "reasoning_effort" in template.variables:
        switches["reasoning_effort"] = _nearest_effort(chat.reasoning_effort, template, switches)
    variables = {"add_generation_prompt": not chat.continues, **switches, **chat.variables}
    if chat.documents:
        variables["documents"] = list(chat.documents)
    return variables


def _nearest_effort(wanted: Effort, template: ChatTemplate, switches: Fields) -> Effort:
    """Qwen3.8's and Mistral's templates fail on a level that they do not know. Of two as near, the higher one wins."""
    levels = [level for level in reversed(_EFFORTS) if level != "none" or wanted == "none"]
    for level in sorted(levels, key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(wanted))):
        try:
            template.render([{"role": "user", "content": "Hello"}], variables=switches | {"reasoning_effort": level})
        except ChatTemplateError:
            continue
        return level
    return wanted


def _switches(chat: Conversation) -> Fields:
    """Each family has its own names, and a template ignores those of the others."""
    effort = chat.reasoning_effort
    if effort is None:
        return {}
    how_hard = {
        "low_effort": effort in ("minimal", "low"),  # Granite 4.2, Nemotron 3 Super
        "medium_effort": effort in ("minimal", "low", "medium"),  # Nemotron 3 Ultra, which has no lower one
        "reasoning_effort": effort,
    }
    if not chat.effort_switches_thinking:
        return how_hard
    thinks = effort != "none"
    return how_hard | {
        "enable_thinking": thinks,  # Granite 4.2, Qwen3, Nemotron 3
        "thinking": thinks,  # Granite 3.2 and 3.3
        "reasoning": thinks,  # Command A Reasoning, North
    }
