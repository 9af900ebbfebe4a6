"""Runs one generation for one client, for as long as that client listens."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from plait_router.api.body import Fields, with_body
from plait_router.api.errors import ApiError, as_api_error
from plait_router.api.reply import Job, Timing
from plait_router.api.served_model import ServedModel, blaming
from plait_router.api.wire import json_response
from plait_router.generation import EngineFailed, Generation, Generator, Overloaded, Update
from plait_router.metrics import Metrics

T = TypeVar("T")

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}
_INLINE_TOKENS = 256  # more are put into a reply in a thread


class Delivery:
    def __init__(self, generator: Generator, model: ServedModel, metrics: Metrics) -> None:
        self._generator, self._model, self._metrics = generator, model, metrics

    async def respond(self, http: HttpRequest, prepare: Callable[[ServedModel, Fields], Job]) -> Response:
        arrived = time.perf_counter()
        self._metrics.requests.inc()
        try:
            job = await with_body(http, self._model.settings.payload_limit, lambda body: prepare(self._model, body))
            if job.wanted:
                grammar = await self._model.compile(job.wanted)
                job = replace(job, requests=[replace(request, grammar=grammar) for request in job.requests])
        except asyncio.CancelledError:  # only a shutdown cancels a request
            raise EngineFailed("the server is shutting down") from None
        except ApiError as error:
            self._metrics.failures.labels("template" if error.code == "template_error" else "validation").inc()
            raise
        return _GenerationResponse(self._generator, job, self._metrics, arrived)


class _GenerationResponse(Response):
    """Submits its request only once it is being sent, so that one `finally` covers the generation's whole life."""

    def __init__(self, generator: Generator, job: Job, metrics: Metrics, arrived: float) -> None:
        super().__init__()
        self._generator, self._job, self._reply, self._metrics = generator, job, job.reply, metrics
        self._arrived, self._validation = arrived, time.perf_counter() - arrived
        self._ends: dict[int, Update] = {}
        self._failure = "dropped"  # unless it ends, or fails otherwise

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:  # no header is out yet, so a refusal here still gets its own status
            generation = self._generator.submit(*self._job.requests)
        except (Overloaded, EngineFailed) as error:
            self._metrics.failures.labels("overloaded" if isinstance(error, Overloaded) else "generation").inc()
            raise
        sending = asyncio.create_task(
            self._stream(generation, send) if self._reply.streamed else self._answer(generation, scope, receive, send)
        )
        # Waiting for a failed write instead would miss a client that leaves while it is queued or in prefill.
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            timeout = self._reply.keep_alive if self._reply.streamed else None
            while not (await asyncio.wait((sending, leaving), timeout=timeout, return_when=asyncio.FIRST_COMPLETED))[0]:
                await _send_events(send, b":\n\n")
            if sending.done():
                sending.result()
        finally:
            generation.cancel()
            sending.cancel()
            leaving.cancel()
            if len(self._ends) < len(self._job.requests):
                self._metrics.failures.labels(self._failure).inc()

    async def _answer(self, generation: Generation, scope: Scope, receive: Receive, send: Send) -> None:
        parts: list[list[Update]] = [[] for _ in self._job.requests]
        async for update in self._updates(generation):
            parts[update.index].append(update)
        wholes = [_joined(each) for each in parts]
        headers = self._reply.headers(wholes, Timing(self._validation, time.perf_counter() - self._arrived))
        response = await _build(wholes, lambda: json_response(self._reply.whole(wholes), headers=headers))
        await response(scope, receive, send)

    async def _stream(self, generation: Generation, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in (_STREAM_HEADERS | self._reply.headers()).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        failure = None
        try:
            async for update in self._updates(generation):
                await _send_events(send, await _build([update], lambda: self._reply.events(update)))  # noqa: B023
        except (EngineFailed, ApiError) as error:
            failure = as_api_error(error)
        await send({"type": "http.response.body", "body": self._reply.last_events(failure)})

    async def _updates(self, generation: Generation) -> AsyncIterator[Update]:
        """Unless this raises, each completion's last update has a finish reason."""
        job = self._job
        try:
            with blaming(job.wanted.field if job.wanted else ""):
                async for update in generation:
                    if update.finish_reason:
                        self._ends[update.index] = update
                    if update.finish_reason and len(self._ends) == len(job.requests):
                        ends, total = (
                            [end for _, end in sorted(self._ends.items())],
                            time.perf_counter() - self._arrived,
                        )
                        self._metrics.count_success(job.requests, ends, self._validation, total)
                    yield update
            if len(self._ends) < len(job.requests):
                raise EngineFailed("the engine dropped the request before its end")
        except (EngineFailed, ApiError):
            self._failure = "generation"
            raise


def _joined(updates: Sequence[Update]) -> Update:
    tokens = tuple(token for update in updates for token in update.tokens)
    return replace(updates[-1], tokens=tokens, prompt_logprobs=updates[0].prompt_logprobs)


async def _build(updates: Sequence[Update], work: Callable[[], T]) -> T:
    size = sum(len(update.tokens) + len(update.prompt_logprobs) for update in updates)
    return work() if size <= _INLINE_TOKENS else await asyncio.to_thread(work)


async def _send_events(send: Send, events: bytes) -> None:
    await send({"type": "http.response.body", "body": events, "more_body": True})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
