"""The replies of TGI's routes, for the OpenAPI document."""

from typing import Literal

from pydantic import BaseModel, Field


class PrefillToken(BaseModel):
    id: int
    text: str
    logprob: float | None


class GeneratedToken(BaseModel):
    id: int
    text: str
    logprob: float
    special: bool


class _Summary(BaseModel):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: int | None = Field(description="Null if nothing was sampled")


class _Tokens(_Summary):
    prefill: list[PrefillToken]
    tokens: list[GeneratedToken]
    top_tokens: list[list[GeneratedToken]] | None = None


class BestOfSequence(_Tokens):
    generated_text: str


class GenerateDetails(_Tokens):
    best_of_sequences: list[BestOfSequence] | None = None


class GenerateReply(BaseModel):
    generated_text: str
    details: GenerateDetails | None = None


class StreamDetails(_Summary):
    input_length: int


class TokenEvent(BaseModel):
    """The data of an event. Only the last has the whole text and the details."""

    index: int
    token: GeneratedToken
    top_tokens: list[GeneratedToken] | None = None
    generated_text: str | None
    details: StreamDetails | None


class Info(BaseModel):
    model_id: str
    model_sha: str | None
    model_pipeline_tag: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: None
    docker_label: None
