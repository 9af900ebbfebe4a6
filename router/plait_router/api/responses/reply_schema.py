"""The replies of the Responses API, for the OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel, Field, RootModel


class OutputTextPart(BaseModel):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[Any]


class PlainTextPart(BaseModel):
    type: Literal["input_text", "reasoning_text"]
    text: str


class _Item(BaseModel):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: list[OutputTextPart | PlainTextPart]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: list[Any]
    content: list[PlainTextPart]


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = Field(description="JSON")


class FunctionOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str


OutputItem = MessageItem | ReasoningItem | FunctionCallItem


class InputTokensDetails(BaseModel):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(BaseModel):
    reasoning_tokens: int


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseFailure(BaseModel):
    code: str
    message: str


class IncompleteDetails(BaseModel):
    reason: Literal["max_output_tokens"]


class ModelResponse(BaseModel):
    """From `model` on, it repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    store: bool
    model: str
    temperature: float
    top_p: float
    instructions: str | None
    previous_response_id: str | None
    max_output_tokens: int | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, Any]
    truncation: Literal["disabled"]
    background: bool
    top_logprobs: int
    metadata: dict[str, str]
    prompt_cache_key: str | None
    safety_identifier: str | None
    user: str | None


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response.deleted"]
    deleted: bool


class InputItems(BaseModel):
    object: Literal["list"]
    data: list[OutputItem | FunctionOutputItem]
    first_id: str
    last_id: str
    has_more: bool


class _Event(BaseModel):
    sequence_number: int


class ResponseStateEvent(_Event):
    type: Literal[
        "response.created", "response.in_progress", "response.completed", "response.incomplete", "response.failed"
    ]
    response: ModelResponse


class OutputItemEvent(_Event):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem


class _InsideAnItem(_Event):
    item_id: str
    output_index: int


class ContentPartEvent(_InsideAnItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    content_index: int
    part: OutputTextPart | PlainTextPart


class ResponseDeltaEvent(_InsideAnItem):
    type: Literal[
        "response.output_text.delta", "response.reasoning_text.delta", "response.function_call_arguments.delta"
    ]
    content_index: int | None = None
    delta: str
    logprobs: list[Any] | None = None


class TextDoneEvent(_InsideAnItem):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    content_index: int
    text: str
    logprobs: list[Any] | None = None


class ArgumentsDoneEvent(_InsideAnItem):
    type: Literal["response.function_call_arguments.done"]
    arguments: str


class ResponseEvent(RootModel[Any]):
    """The data of an event, whose name is its type."""

    root: (
        ResponseStateEvent
        | OutputItemEvent
        | ContentPartEvent
        | ResponseDeltaEvent
        | TextDoneEvent
        | ArgumentsDoneEvent
    )
