"""The replies of the Messages API, for the OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel, Field, RootModel


class ReplyText(BaseModel):
    type: Literal["text"]
    text: str


class ReplyThinking(BaseModel):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ReplyToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


ReplyBlock = ReplyText | ReplyThinking | ReplyToolUse


class ThinkingTokens(BaseModel):
    thinking_tokens: int


class MessageUsage(BaseModel):
    input_tokens: int = Field(description="Those that were not cached")
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class MessageStop(BaseModel):
    stop_reason: Literal["end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"] | None
    stop_sequence: str | None


class AssistantMessage(MessageStop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyBlock]
    usage: MessageUsage


class InputTokens(BaseModel):
    input_tokens: int


class MessageStartEvent(BaseModel):
    type: Literal["message_start"]
    message: AssistantMessage


class BlockStartEvent(BaseModel):
    type: Literal["content_block_start"]
    index: int
    content_block: ReplyBlock


class BlockDelta(BaseModel):
    """It has the one field that its type names."""

    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None


class BlockDeltaEvent(BaseModel):
    type: Literal["content_block_delta"]
    index: int
    delta: BlockDelta


class BlockStopEvent(BaseModel):
    type: Literal["content_block_stop"]
    index: int


class MessageDeltaEvent(BaseModel):
    type: Literal["message_delta"]
    delta: MessageStop
    usage: MessageUsage


class MessageStopEvent(BaseModel):
    type: Literal["message_stop"]


class MessageEvent(RootModel[Any]):
    """The data of an event, whose name is its type."""

    root: MessageStartEvent | BlockStartEvent | BlockDeltaEvent | BlockStopEvent | MessageDeltaEvent | MessageStopEvent
