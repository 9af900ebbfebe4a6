"""What the HTTP routes ask of the engine, and what they get back."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from plait_proto.shard_pb2 import Logprobs
from plait_router.structured.matcher import Matcher
from plait_router.text.thinking import Thinking

FinishReason = Literal["eos", "stop_string", "length"]


class Overloaded(Exception):
    """Too many requests are in flight."""

    def __init__(self, count: int, limit: str = "which is the limit") -> None:
        super().__init__(f"{count} requests are in flight, {limit}; retry, or raise --max-concurrent-requests")


class EngineFailed(Exception):
    """The shards are gone, or the server is stopping."""


class RequestFailed(EngineFailed):
    """The shards cannot run this request, though they run others."""


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_input_tokens: int  # below max_total_tokens
    max_total_tokens: int
    max_concurrent_requests: int = 128
    unweighed_requests: int | None = None  # any more are taken only while the open ones hold little memory
    hidden_size: int = 0
    largest_embedding: float = 0.0  # the greatest magnitude in a prompt's embeddings
    input_is_chosen: bool = False  # by --max-input-tokens; otherwise it follows max_total_tokens
    total_flag: str | None = "--max-total-tokens"  # what raises that; None if it is all that the model was made for

    def or_raise_total(self) -> str:
        """The end of an error's advice, if a flag would help."""
        return f" or raise {self.total_flag}" if self.total_flag else ""

    def or_raise_input(self, tokens: int) -> str:
        """Likewise, with every flag that stands in the way of a prompt of this length."""
        is_over_total = tokens >= self.max_total_tokens
        if not is_over_total:
            return " or raise --max-input-tokens"
        if self.total_flag and self.input_is_chosen:
            return f" or raise --max-input-tokens and {self.total_flag}"
        return self.or_raise_total()

    @property
    def assured_requests(self) -> int:
        """So many are always taken."""
        return self.unweighed_requests or self.max_concurrent_requests


@dataclass(frozen=True)
class Request:
    """One completion. The routes have checked it against the `Limits`."""

    prompt: tuple[int, ...]
    max_tokens: int  # 0 only reads the prompt
    temperature: float = 0.0  # 0 is greedy; otherwise at least 1e-5
    top_k: int = 0  # 0 is off; at most the vocabulary's size
    top_p: float = 1.0  # 1 is off; 0 keeps the most likely token alone
    seed: int | None = None  # unsigned, 64 bits
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False

    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    # Together, these always leave some token.
    min_tokens: int = 0
    allowed: bytes = b""  # a bit a token, lowest first; empty allows all
    bad_words: tuple[tuple[int, ...], ...] = ()
    grammar: Matcher | None = None  # at its start

    stop_token_ids: frozenset[int] = frozenset()
    include_stop: bool = False  # in the text
    skip_special_tokens: bool = True
    markers: frozenset[int] = frozenset()  # special tokens that stay in the text even so, for a parser

    logprobs: int | None = None  # score the output, and list this many of the likeliest tokens
    logprobs_as_sampled: bool = False  # rather than the model's own
    prompt_logprobs: int | None = None
    priority: int = 0  # the lowest leaves the queue first
    cache_salt: str = ""  # only requests with the same one share prefixes
    adapter: int = 0  # from 1
    thinking: Thinking | None = None  # if the reply may begin with a thought
    logprob_token_ids: tuple[int, ...] = ()  # `logprobs` lists the chosen token and these, in place of the likeliest
    reply_bytes: int = 0  # that its route holds for the reply; they count towards the queue's memory

    # [prompt, hidden_size] of little-endian fp32, which the model reads in place of tokens. The prompt then holds
    # placeholders: they are negative, and equal only where their rows are.
    embeddings: bytes = field(default=b"", repr=False)

    adapter_name: str = ""  # with it, the engine sets `adapter` to the version that has this name at submission


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    accepted_draft_tokens: int
    rejected_draft_tokens: int
    cached_tokens: int = 0  # of the prompt
    reasoning_tokens: int = 0  # of the completion


class Token(NamedTuple):
    id: int
    text: str  # that became safe to send with this token
    offset: int  # characters before the token's own
    logprobs: Logprobs | None
    drafted: bool = False  # a draft had guessed it


@dataclass(frozen=True)
class Update:
    """What some steps added to a completion. The last update has a finish reason."""

    tokens: tuple[Token, ...]
    finish_reason: FinishReason | None
    usage: Usage  # so far
    index: int = 0  # among the requests that were submitted together
    stop_reason: str | int | None = None  # the stop string or stop token
    prompt_logprobs: Sequence[Logprobs] = ()  # in the first update, from the prompt's second token on
    seed: int = 0
    queue_seconds: float = 0.0

    @property
    def text(self) -> str:
        return "".join([token.text for token in self.tokens])

    @property
    def token_ids(self) -> tuple[int, ...]:
        return tuple(token.id for token in self.tokens)


class Generation(Protocol):
    def __aiter__(self) -> AsyncIterator[Update]:
        """Yield updates until every completion has ended, or raise `EngineFailed` or `GrammarError`."""

    def cancel(self) -> None:
        """Give up the request's place. Its owner calls this on every path; after the end it does nothing."""


class Generator(Protocol):
    @property
    def limits(self) -> Limits: ...

    @property
    def eos_token_ids(self) -> frozenset[int]: ...

    def check_room(self) -> None:
        """Raise what `submit` would, before any work is spent on a request."""

    def submit(self, *requests: Request) -> Generation:
        """Queue the completions of one client's request, or raise `Overloaded` or `EngineFailed`.

        It raises `ApiError` if their adapter has been unloaded since they were checked.
        """

    async def healthy(self) -> bool: ...
