"""The request bodies of the OpenAI routes, with every check that needs no knowledge of the model."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from plait_router.api.errors import ApiError
from plait_router.api.unsupported import (
    UNSUPPORTED_IN_CHAT,
    UNSUPPORTED_IN_COMPLETIONS,
    NeutralValues,
    refuse_unsupported,
)

# Stop strings are searched after every token, on the loop that all streams share.
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024


def _valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start:,} is a lone surrogate, which is not valid Unicode") from None
    return text


def _stop_list(stop: object) -> object:
    if isinstance(stop, str):
        return [stop]
    if not isinstance(stop, list):
        raise ValueError("expected a string or a list of strings")
    return stop


def _one_prompt(prompt: object) -> str | list[int]:
    if isinstance(prompt, list) and prompt and all(isinstance(item, str | list) for item in prompt):
        if len(prompt) > 1:
            raise ValueError("batched prompts are not supported; send one prompt in each request")
        [prompt] = prompt
    if isinstance(prompt, str):
        return _valid_unicode(prompt)
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return prompt
    raise ValueError("expected a string or a list of token ids")


def _flat_content(content: object) -> object:
    """Join text parts, since many templates would print the list itself."""
    if not isinstance(content, list):
        return content
    for index, part in enumerate(content):
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError(f'part {index} is not {{"type": "text", "text": "..."}}; the model reads text only')
    return "\n".join(part["text"] for part in content)


def _no_tool_calls(calls: object) -> None:
    if calls != []:
        raise ValueError("tool calls are not supported")


Text = Annotated[str, AfterValidator(_valid_unicode)]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH), AfterValidator(_valid_unicode)]


class _Object(BaseModel):
    """A JSON object in which null means absent, unknown keys are ignored and no type is converted."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> dict[str, Any]:
        if not isinstance(fields, dict):
            raise ValueError("expected a JSON object")
        return {name: value for name, value in fields.items() if value is not None and name in cls.model_fields}


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    tool_calls: Annotated[None, PlainValidator(_no_tool_calls)] = None
    function_call: Annotated[None, PlainValidator(_no_tool_calls)] = None
    content: Annotated[Text, BeforeValidator(_flat_content)]
    name: Text | None = None

    def for_template(self) -> dict[str, str]:
        # Templates do not know the developer role, and Granite's drops such a message in silence.
        message = {"role": "system" if self.role == "developer" else self.role, "content": self.content}
        return message if self.name is None else message | {"name": self.name}


class GenerationBody(_Object):
    """What chat and text completions have in common."""

    unsupported: ClassVar[NeutralValues]
    prompt_field: ClassVar[str]

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS), BeforeValidator(_stop_list)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """Read a body, or raise an `ApiError` that names the first bad field."""
        try:
            fields = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError("the body must be a JSON object")
        refuse_unsupported(fields, cls.unsupported)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
            message = first["msg"].removeprefix("Value error, ")
            raise ApiError(message[0].lower() + message[1:], path.removeprefix(".")) from None


class CompletionBody(GenerationBody):
    unsupported = UNSUPPORTED_IN_COMPLETIONS
    prompt_field = "prompt"

    prompt: Annotated[str | list[int], PlainValidator(_one_prompt)]


class ChatBody(GenerationBody):
    unsupported = UNSUPPORTED_IN_CHAT
    prompt_field = "messages"

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
