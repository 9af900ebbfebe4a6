"""How each family of models marks its calls, thoughts and answers. The chat template tells which one is served."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

Marks = tuple[str, str]  # an opening and a closing marker


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False


@dataclass(frozen=True)
class CallSyntax:
    marks: Marks  # the closing one may be empty
    # Between the marks: one JSON object, an array of them, or <function=...> with <parameter=...> elements.
    layout: Literal["object", "array", "xml"]
    name_key: str = "name"
    arguments_key: str = "arguments"
    id_key: str | None = None


@dataclass(frozen=True)
class Dialect:
    calls: CallSyntax | None = None
    thinking: Marks | None = None
    answer: Marks | None = None

    @property
    def markers(self) -> list[str]:
        pairs = self.calls.marks if self.calls else None, self.thinking, self.answer
        return [marker for pair in pairs if pair for marker in pair if marker]

    def is_thinking(self, prompt: str) -> bool:
        """Whether the template has opened a thought, which the model goes on with."""
        return self.thinking is not None and prompt.rstrip().endswith(self.thinking[0])

    def after(self, prompt: str) -> "Dialect":
        """What can still follow a prompt that ends with a closed thought or an opened answer."""
        passed = tuple(pair[side] for pair, side in ((self.thinking, 1), (self.answer, 0)) if pair)
        return replace(self, thinking=None) if prompt.rstrip().endswith(passed) else self


_TAGS = "<tool_call>", "</tool_call>"
_ACTIONS = "<|START_ACTION|>", "<|END_ACTION|>"
# Each is chosen by a text that its templates hold, and the first one wins.
_CALLS = {
    "<parameter=": CallSyntax(_TAGS, "xml"),  # Granite 4.2
    "<tool_call>": CallSyntax(_TAGS, "object"),  # Granite 4.0 and 4.1
    "<|tool_call|>": CallSyntax(("<|tool_call|>", ""), "array"),  # Granite 3
    "<|START_ACTION|>": CallSyntax(_ACTIONS, "array", "tool_name", "parameters", "tool_call_id"),  # Command R7B and A
}
_THINKING = ("<think>", "</think>"), ("<|START_THINKING|>", "<|END_THINKING|>")
_ANSWERS = ("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<|START_TEXT|>", "<|END_TEXT|>")


def dialect_of(template: str) -> Dialect:
    return Dialect(
        calls=next((syntax for sign, syntax in _CALLS.items() if sign in template), None),
        thinking=next((marks for marks in _THINKING if marks[0] in template), None),
        answer=next((marks for marks in _ANSWERS if marks[0] in template), None),
    )
