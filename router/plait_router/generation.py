"""What the HTTP routes ask of the engine, and what they get back."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal, Protocol

FinishReason = Literal["eos", "stop_string", "length"]


class Overloaded(Exception):
    """Too many requests are in flight."""


class EngineFailed(Exception):
    """The shards are gone, or the server is stopping."""


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_input_tokens: int  # below max_total_tokens
    max_total_tokens: int


@dataclass(frozen=True)
class Request:
    """One completion. The routes have checked it against the `Limits`."""

    prompt: tuple[int, ...]
    max_tokens: int  # at least 1
    temperature: float = 0.0  # 0 is greedy; otherwise at least 1e-5
    top_k: int = 0  # 0 is off; at most the vocabulary's size
    top_p: float = 1.0  # 1 is off; 0 keeps the most likely token alone
    seed: int | None = None  # unsigned, 64 bits
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    accepted_draft_tokens: int
    rejected_draft_tokens: int


@dataclass(frozen=True)
class Update:
    """What a step added to a completion. The last update has a finish reason."""

    text: str
    token_ids: tuple[int, ...]
    finish_reason: FinishReason | None
    usage: Usage  # so far


class Generation(Protocol):
    def __aiter__(self) -> AsyncIterator[Update]:
        """Yield the updates, or raise `EngineFailed`."""

    def cancel(self) -> None:
        """Give up the request's place. Its owner calls this on every path; after the end it does nothing."""


class Generator(Protocol):
    @property
    def limits(self) -> Limits: ...

    def submit(self, request: Request) -> Generation:
        """Queue a request, or raise `Overloaded` or `EngineFailed`."""

    async def healthy(self) -> bool: ...
