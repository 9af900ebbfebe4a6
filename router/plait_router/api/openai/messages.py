"""Chat messages and tools, as clients send them and as templates want them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from plait_router.api.body import Fields, Object, parse_object
from plait_router.api.errors import ApiError
from plait_router.api.formats import ObjectOrString
from plait_router.tools.dialects import Tool

_NO_PARAMETERS = {"type": "object", "properties": {}}


class TextPart(Object):
    type: Literal["text"]
    text: str


def _flat_content(content: object) -> object:
    """Join text parts, since many templates would print the list itself."""
    if not isinstance(content, list):
        return content
    for index, part in enumerate(content):
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError(f'part {index} is not {{"type": "text", "text": "..."}}; the model reads text only')
    return "\n".join(part["text"] for part in content)


def _no_function_call(call: object) -> None:
    raise ValueError("not supported; use tool_calls")


class FunctionCall(Object):
    name: str
    arguments: ObjectOrString = ""  # TGI's replies had an object

    def for_template(self) -> Fields:
        try:
            arguments = self.arguments if isinstance(self.arguments, dict) else parse_object(self.arguments or "{}")
        except ApiError:  # a model's own broken call, which a client may send back with its complaint
            return {"name": self.name, "arguments": self.arguments}
        return {"name": self.name, "arguments": arguments}


class ToolCall(Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=1024)
    function_call: Annotated[None, PlainValidator(_no_function_call, json_schema_input_type=None)] = None
    content: Annotated[str | None, BeforeValidator(_flat_content, json_schema_input_type=str | list[TextPart])] = Field(
        None, validate_default=True
    )
    name: str | None = None
    tool_call_id: str | None = None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_plan: str = ""

    @field_validator("tool_calls")
    @classmethod
    def _only_from_the_assistant(cls, calls: list[ToolCall], info: ValidationInfo) -> list[ToolCall]:
        if calls and info.data.get("role") != "assistant":
            raise ValueError("only the assistant calls tools")
        return calls

    @field_validator("content")
    @classmethod
    def _needed(cls, content: str | None, info: ValidationInfo) -> str | None:
        if content is None and info.data.get("role") != "assistant":
            raise ValueError("field required")
        return content

    def for_template(self) -> Fields:
        # Templates do not know the developer role, and Granite's drops such a message in silence.
        message: Fields = {"role": "system" if self.role == "developer" else self.role, "content": self.content or ""}
        if self.name is not None:
            message["name"] = self.name
        if thought := self.reasoning or self.reasoning_content or self.tool_plan:
            message |= dict.fromkeys(("reasoning", "reasoning_content", "tool_plan"), thought)
        return message


def conversation(messages: Sequence[Message]) -> list[Fields]:
    """Granite matches results to calls by their order, and Cohere by the first call ever with that id.

    So results are put in the order of their calls, and an id that is missing or was used before is replaced.
    """
    turns: list[tuple[Fields, list[tuple[int, Fields]]]] = [({}, [])]  # each message, and the results that follow it
    used: set[str] = set()
    calls: list[tuple[str | None, str]] = []  # the latest ones: the client's id and the template's
    unanswered: dict[int, None] = {}
    for index, message in enumerate(messages):
        fields = message.for_template()
        if message.role == "tool":
            matching = [
                at for at, (theirs, _) in enumerate(calls) if message.tool_call_id in (theirs, None) or not theirs
            ]
            if calls and not matching:
                problem = f"the assistant's last calls have no id {message.tool_call_id!r}"
                raise ApiError(problem, f"messages[{index}].tool_call_id", code="tool_error")
            at = next((at for at in matching if at in unanswered), matching[-1] if matching else 0)
            unanswered.pop(at, None)
            turns[-1][1].append((at, fields | {"tool_call_id": calls[at][1] if calls else message.tool_call_id or ""}))
            continue
        if message.tool_calls:
            calls, fields["tool_calls"], unanswered = [], [], dict.fromkeys(range(len(message.tool_calls)))
            for call in message.tool_calls:
                ours = call.id if call.id and call.id not in used else f"call-{index}-{len(calls)}"
                used.add(ours)
                calls.append((call.id, ours))
                fields["tool_calls"].append({"id": ours, "type": "function", "function": call.function.for_template()})
        turns.append((fields, []))
    ordered = ([turn, *(result for _, result in sorted(results, key=lambda each: each[0]))] for turn, results in turns)
    return [message for group in ordered for message in group if message]


class Function(Object):
    name: Annotated[str, Field(pattern=r'^[^\s"\\<>]+$')]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None  # TGI's older name for the parameters
    strict: bool = False


class ToolSpec(Object):
    type: Literal["function"] = "function"
    function: Function
    _sent: Fields = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, fields: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        spec = handler(fields)
        spec._sent = fields
        return spec

    def tool(self) -> Tool:
        function = self.function
        return Tool(function.name, function.parameters or function.arguments or _NO_PARAMETERS, function.strict)

    def for_template(self) -> Fields:
        """As it was sent, since Granite's template prints it whole. Cohere's needs the parameters."""
        function = {
            key: value for key, value in self._sent["function"].items() if value is not None and key != "arguments"
        }
        return {**self._sent, "type": "function", "function": function | {"parameters": self.tool().parameters}}
