"""The shapes in which people save a chat, a prompt or a text as JSON."""

import json
from dataclasses import dataclass
from typing import Any

_SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant ai bot chatbot gpt model function_call",
    "tool": "tool function ipython observation",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}


@dataclass(frozen=True)
class Chat:
    """Up to where the model is to answer."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


def read_record(record: object) -> Chat | str:
    """A chat, or a text to go on with. A `ValueError` says what is wrong."""
    match record:
        case {"messages": list(messages), **rest} | {"conversations": list(messages), **rest}:
            system = [{"role": "system", "content": rest["system"]}] if rest.get("system") else []
            return Chat(system + _unanswered(messages), _tools(rest.get("tools")))
        case {"conversation": list(messages)}:
            return Chat(_unanswered(messages))
        case {"prompt": [{}, *_] as messages} | ([{"role": _}, *_] as messages):
            return Chat(_unanswered(list(messages)))
        case {"instruction": str(task), **rest} | {"question": str(task), **rest} if isinstance(
            matter := rest.get("input") or rest.get("context"), str
        ):
            return read_record(f"{task}\n\n{matter}")
        case {"prompt": str(text)} | {"instruction": str(text)} | {"question": str(text)} if text.strip():
            return read_record(text)
        case {"turns": [str(text), *_]} | str(text) if text.strip():
            return Chat([{"role": "user", "content": text}])
        case {"text": str(text)}:
            return text
        case list():
            raise ValueError("a JSON array; write one of its items on each line")
    raise ValueError('expected an object with "messages", "prompt" or "text" that is not empty')


def _tools(saved: object) -> list[dict[str, Any]] | None:
    try:
        tools = json.loads(saved) if saved and isinstance(saved, str) else saved
    except json.JSONDecodeError:
        tools = saved
    if tools and not isinstance(tools, list):
        raise ValueError('"tools" must be a list')
    return list(tools) if isinstance(tools, list) and tools else None


def _unanswered(saved: list[Any]) -> list[dict[str, Any]]:
    """A draft learns the target's own answers, so a saved one is dropped."""
    messages = [_message(number, message) for number, message in enumerate(saved, 1)]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise ValueError("the chat holds nothing to answer")
    return messages


def _message(number: int, message: object) -> dict[str, Any]:
    match message:
        case {"from": str(spelling), "value": content}:  # ShareGPT
            return _message(number, {"role": spelling, "content": content})
        case {"role": str(spelling), **rest}:
            if (role := _ROLES.get(spelling.lower())) is None:
                raise ValueError(f'message {number} has the role "{spelling}"; use one of {", ".join(_SPELLINGS)}')
            content = rest.get("content") or rest.get("parts") or ""
            if isinstance(content, list):
                content = "".join(_text_of(number, part) for part in content)
            if isinstance(content, str) and (content or role != "user"):
                present = {str(key): value for key, value in rest.items() if value is not None}
                return present | {"role": role, "content": content}
    raise ValueError(f'message {number} must be an object with a "role" and text as its "content"')


def _text_of(number: int, part: object) -> str:
    match part:
        case {"text": str(text)} | str(text):
            return text
    raise ValueError(f"message {number} has a part that is not text")
