"""What a benchmark run is asked to do, checked before any request goes out."""

import math
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit


class BenchError(Exception):
    """The run cannot start. The message is one line, written for the user."""


@dataclass(frozen=True)
class Server:
    """A server under test. The runner asks the server for `model` when it is None."""

    url: str  # ends in /v1
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Settings:
    """The load. Saved whole in the JSON report, so it holds no secret and its field names are part of that format."""

    streams: tuple[int, ...] = (1,)
    requests: int | None = None  # in each round; None means one for each stream
    rounds: int = 6
    warmup: int = 1
    prompt_file: str | None = None
    token_ids: bool = False
    vocab_size: int = 32_000
    prompt_tokens: int = 64
    max_tokens: int = 128
    ignore_eos: bool = True
    temperature: float = 0.0
    seed: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    timeout_s: float = 600.0

    def __post_init__(self) -> None:
        for option, value, least in [
            ("--streams", min(self.streams), 1),
            ("--rounds", self.rounds, 1),
            ("--warmup", self.warmup, 0),
            ("--vocab-size", self.vocab_size, 1),
            ("--prompt-tokens", self.prompt_tokens, 1),
            ("--max-tokens", self.max_tokens, 1),
            ("--temperature", self.temperature, 0),
            ("--seed", self.seed or 0, 0),
        ]:
            if not least <= value < math.inf:
                raise BenchError(f"{option} must be {least} or more, not {value}")
        if not 0 < self.timeout_s < math.inf:
            raise BenchError(f"--timeout must be more than 0 seconds, not {self.timeout_s}")
        if self.requests is not None and self.requests < max(self.streams):
            raise BenchError(f"--requests {self.requests} cannot fill {max(self.streams)} streams; raise it")
        if self.token_ids and self.prompt_file is not None:
            raise BenchError("--token-ids and --prompts both choose the prompts; give one of them")
        if taken := sorted(self.extra.keys() & _OWN_FIELDS):
            raise BenchError(f"--extra may not set {', '.join(taken)}: the benchmark sets that itself")

    @property
    def repeatable(self) -> bool:
        """Whether two correct servers of one model should give the same output."""
        return self.temperature == 0 or self.seed is not None


# Overriding one of these would make the report describe a load that was not sent.
_OWN_FIELDS = {"ignore_eos", "max_tokens", "messages", "model", "n", "prompt", "seed", "stream", "temperature"}


def api_url(url: str) -> str:
    """The /v1 base of a server, from its address with or without a scheme and /v1."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError as error:
        raise BenchError(f"{url!r} is not a URL: {error}") from None
    if not valid:
        raise BenchError(f"{url!r} is not an HTTP URL; write it like http://HOST:PORT")
    if parts.username is not None or parts.query:
        raise BenchError("a URL may not hold a login or a query, as it is saved in the report; use --api-key")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}/v1"
