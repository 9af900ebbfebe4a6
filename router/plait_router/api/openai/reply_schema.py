"""The replies of the OpenAI routes, for the OpenAPI document. The routes themselves build plain dicts."""

from typing import Literal

from pydantic import BaseModel, Field

FinishReason = Literal["stop", "length", "tool_calls"]


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = Field(description="Drafted tokens that were accepted")
    rejected_prediction_tokens: int


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class TokenSource(BaseModel):
    text: str
    drafted: bool


class PromptLogprob(BaseModel):
    logprob: float
    rank: int
    decoded_token: str


class _Head(BaseModel):
    id: str
    created: int
    model: str


class _Choice(BaseModel):
    index: int
    finish_reason: FinishReason | None = Field(description="Null in a stream, until the choice ends")
    stop_reason: str | int | None = Field(None, description="The stop string or stop token")
    token_ids: list[int] | None = Field(None, description="With return_token_ids")
    token_sources: list[TokenSource] | None = Field(None, description="With return_token_sources")


class _AboutThePrompt(BaseModel):
    prompt_token_ids: list[int] | None = Field(None, description="With return_token_ids")
    prompt_logprobs: list[dict[str, PromptLogprob] | None] | None = Field(None, description="By token id")


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]
    refusal: None


class CalledFunction(BaseModel):
    name: str
    arguments: str = Field(description="JSON")


class ReplyToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class _Thought(BaseModel):
    reasoning: str | None = None
    reasoning_content: str | None = Field(None, description="The same as reasoning")


class ReplyMessage(_Thought):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: list[ReplyToolCall] | None = None


class ChatChoice(_Choice):
    message: ReplyMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_AboutThePrompt, _Head):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage


class FunctionDelta(BaseModel):
    name: str | None = None
    arguments: str


class ToolCallDelta(BaseModel):
    index: int
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionDelta


class ChatDelta(_Thought):
    role: Literal["assistant"] | None = None
    content: str | None = None
    refusal: None = None
    tool_calls: list[ToolCallDelta] | None = None


class ChatChunkChoice(_Choice):
    delta: ChatDelta
    logprobs: ChatLogprobs | None


class ChatCompletionChunk(_AboutThePrompt, _Head):
    """The data of an event. The last event's is [DONE]."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: CompletionUsage | None = Field(None, description="With stream_options.include_usage")


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_AboutThePrompt, _Choice):
    text: str
    logprobs: CompletionLogprobs | None


class CompletionChunk(_Head):
    """The data of an event. The last event's is [DONE]."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage | None = Field(None, description="With stream_options.include_usage")


class TextCompletion(_Head):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage


class ModelCard(BaseModel):
    """With the fields of both OpenAI's and Anthropic's cards."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None = Field(None, description="The model that an adapter changes")
    max_model_len: int
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_input_tokens: int


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: bool
    first_id: str
    last_id: str
