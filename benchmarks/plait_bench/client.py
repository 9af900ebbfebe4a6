"""The HTTP side: finds a server's model, and sends one round of requests."""

import asyncio
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

import aiohttp

from plait_bench.prompts import Prompt
from plait_bench.samples import Recording, Sample, error_text, read_sample
from plait_bench.settings import BenchError, Server, Settings

_CONNECT_TIMEOUT_S = 30


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    max_tokens: int
    seed: int | None = None


@dataclass(frozen=True)
class Round:
    """One server's share of a round. Samples are in the order of the requests."""

    duration_s: float
    samples: list[Sample]

    @property
    def errors(self) -> list[str]:
        return [sample.error for sample in self.samples if sample.error]


def open_session(settings: Settings) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # A server drops idle connections while the other one is measured, so reuse would be uneven, and would race.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=settings.timeout_s),
        headers={"Accept-Encoding": "identity"},  # compression would hold tokens back
    )


async def find_model(session: aiohttp.ClientSession, server: Server) -> str:
    """The model to ask for. Calls the server even when the user named one, to find out early if it is there."""
    url = f"{server.url}/models"
    try:
        async with session.get(url, headers=_headers(server), allow_redirects=False) as response:
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
        raise BenchError(f"cannot reach {server.url}: {_cause(error)}") from None
    if server.model is not None:
        return server.model
    if response.status != 200:
        advice = "check --api-key" if response.status in (401, 403) else "check the URL, or give --model"
        raise BenchError(f"{url} answered HTTP {response.status} ({error_text(body)}); {advice}")
    try:
        return str(json.loads(body)["data"][0]["id"])
    except (LookupError, TypeError, ValueError):
        raise BenchError(f"{url} lists no model; check the URL, or give --model") from None


async def send_round(
    session: aiohttp.ClientSession, server: Server, requests: Sequence[Request], streams: int, settings: Settings
) -> Round:
    """Keep `streams` requests in flight until all are answered.

    While the clock runs, this only stamps and stores bytes. Encoding comes before and parsing after, so that the
    client takes little from a server on the same cores.
    """
    waiting = iter([_encode(request, server, settings) for request in requests])
    recordings: list[Recording] = []

    async def stream() -> None:
        for url, body in waiting:
            recording = Recording(perf_counter() - began)
            recordings.append(recording)
            recording.error = await _post(session, server, url, body, recording.pieces)

    began = perf_counter()
    await asyncio.gather(*(stream() for _ in range(streams)))
    duration = perf_counter() - began
    return Round(duration, [read_sample(recording) for recording in recordings])


def _encode(request: Request, server: Server, settings: Settings) -> tuple[str, bytes]:
    chat = "messages" in request.prompt
    body = {
        "model": server.model,
        **request.prompt,
        "max_tokens": request.max_tokens,
        "temperature": settings.temperature,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if request.seed is not None:
        body["seed"] = request.seed
    if settings.ignore_eos:
        body["ignore_eos"] = True
    if not chat:
        body["return_token_ids"] = True  # with no tokenizer, the ids are all that shows a token's arrival
    path = "chat/completions" if chat else "completions"
    return f"{server.url}/{path}", json.dumps(body | settings.extra).encode()


async def _post(
    session: aiohttp.ClientSession, server: Server, url: str, body: bytes, pieces: list[tuple[float, bytes]]
) -> str | None:
    """Append the response to `pieces`, and return what went wrong, if anything."""
    sent = perf_counter()
    try:
        async with session.post(url, data=body, headers=_headers(server), allow_redirects=False) as response:
            if response.status != 200:
                return f"HTTP {response.status}: {error_text(await response.read())}"
            if response.content_type in ("application/json", "text/html"):
                return f"the server answered with {response.content_type}, not a stream"
            async for piece in response.content.iter_any():
                pieces.append((perf_counter() - sent, piece))
    except (aiohttp.ClientError, TimeoutError) as error:
        return _cause(error)
    return None


def _headers(server: Server) -> dict[str, str]:
    login = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
    return {"Content-Type": "application/json", **login}


def _cause(error: Exception) -> str:
    match error:
        case aiohttp.ConnectionTimeoutError():
            return f"no connection within {_CONNECT_TIMEOUT_S} s"
        case TimeoutError():
            return "the server was silent for longer than --timeout"
        case aiohttp.ClientPayloadError() | aiohttp.ServerDisconnectedError():
            return "the connection closed before the response ended"
        case aiohttp.ClientOSError(errno=int(code)) if code > 0 and not isinstance(error, aiohttp.ClientSSLError):
            return os.strerror(code).lower()
    return " ".join(str(error).split()) or type(error).__name__
