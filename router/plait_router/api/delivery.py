"""Runs one generation for one client, for as long as that client listens."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from plait_router.api.errors import as_api_error
from plait_router.api.preparation import Preparation, disconnect
from plait_router.api.record import Record, record_of
from plait_router.api.reply import Job, Timing, joined
from plait_router.api.wire import json_response, long_json_response
from plait_router.generation import EngineFailed, Generation, Generator, Overloaded, Request, Update, Usage
from plait_router.metrics import Metrics
from plait_router.sequence_stats import RequestObserver
from plait_router.validation.errors import ApiError
from plait_router.validation.fields import Fields
from plait_router.validation.served_model import ServedModel, blaming, check_output_scores

T = TypeVar("T")

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}
_FAILURE_KINDS: dict[str | None, str] = {
    "template_error": "template",
    "overloaded": "overloaded",
    "disconnected": "dropped",
}
_INLINE_TOKENS = 256  # more are put into a reply in a thread


class Delivery:
    def __init__(
        self, generator: Generator, model: ServedModel, metrics: Metrics, preparation: Preparation | None = None
    ) -> None:
        self._generator = generator
        self._model = model
        self._metrics = metrics
        self._preparation = preparation or Preparation(model)
        self._seeds = None if model.settings.seed is None else random.Random(model.settings.seed)

    async def respond(self, http: HttpRequest, prepare: Callable[[ServedModel, Fields], Job]) -> Response:
        return await self.respond_with(http, lambda: self._preparation.run(http, prepare))

    async def respond_with(self, http: HttpRequest, prepared: Callable[[], Awaitable[Job]]) -> Response:
        """For a route whose job takes more than its body to prepare."""
        self._metrics.requests.inc()
        record = record_of(http.scope)
        record.model = self._model.settings.names[0]
        try:
            self._generator.check_room()
            job = await prepared()
            if not job.reply.streamed:
                check_output_scores(job.requests, sum(map(_fewest_tokens, job.requests)))
        except asyncio.CancelledError:  # only a shutdown cancels a request
            raise EngineFailed("the server is shutting down") from None
        except (ApiError, Overloaded, EngineFailed) as error:
            self._metrics.failures.labels(_kind(error)).inc()
            raise
        record.adapter = job.requests[0].adapter_name or None
        return _GenerationResponse(self._generator, self._seeded(job), self._metrics, record)

    def _seeded(self, job: Job) -> Job:
        if self._seeds is None or job.requests[0].seed is not None:
            return job
        return replace(job, requests=[replace(each, seed=self._seeds.getrandbits(63)) for each in job.requests])


def _fewest_tokens(request: Request) -> int:
    runs_to_its_limit = request.ignore_eos and not (request.stop or request.stop_token_ids)
    return request.max_tokens if runs_to_its_limit else request.min_tokens


def _kind(error: Exception) -> str:
    if isinstance(error, ApiError):
        return _FAILURE_KINDS.get(error.code, "validation")
    return "overloaded" if isinstance(error, Overloaded) else "generation"


class _GenerationResponse(Response):
    """Submits its request only once it is being sent, so that one `finally` covers the generation's whole life."""

    def __init__(self, generator: Generator, job: Job, metrics: Metrics, record: Record) -> None:
        super().__init__()
        self._generator = generator
        self._job = job
        self._reply = job.reply
        self._metrics = metrics
        self._record = record
        self._validation = record.elapsed()
        record.id = job.reply.headers().get("x-request-id")
        record.submitted = self._validation
        self._usages: dict[int, Usage] = {}
        self._ends: dict[int, Update] = {}
        self._failure = "dropped"  # unless it ends, or fails otherwise

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:  # no header is out yet, so a refusal here still gets its own status
            generation = self._generator.submit(*self._job.requests)
        except (ApiError, Overloaded, EngineFailed) as error:
            self._metrics.failures.labels(_kind(error)).inc()
            raise
        sending = asyncio.create_task(
            self._stream(generation, send) if self._reply.streamed else self._answer(generation, scope, receive, send)
        )
        # Waiting for a failed write instead would miss a client that leaves while it is queued or in prefill.
        leaving = asyncio.create_task(disconnect(receive))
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
                self._record.error = self._record.error or "disconnected"
            self._count_tokens()

    def _count_tokens(self) -> None:
        """A prompt counts once, by the first of its choices, which all hold the same tuple."""
        record = self._record
        requests = self._job.requests
        usages = self._usages
        firsts = [usage for at, usage in usages.items() if not at or requests[at].prompt is not requests[at - 1].prompt]
        record.prompt_tokens = sum(usage.prompt_tokens for usage in firsts)
        record.cached_tokens = sum(usage.cached_tokens for usage in firsts)
        record.completion_tokens = sum(usage.completion_tokens for usage in usages.values())
        record.accepted_draft_tokens = sum(usage.accepted_draft_tokens for usage in usages.values())
        self._metrics.count_tokens(record.prompt_tokens, record.cached_tokens, record.completion_tokens)

    async def _answer(self, generation: Generation, scope: Scope, receive: Receive, send: Send) -> None:
        parts: list[list[Update]] = [[] for _ in self._job.requests]
        async for update in self._updates(generation):
            parts[update.index].append(update)
        wholes = [joined(each) for each in parts]
        headers = self._reply.headers(wholes, Timing(self._validation, self._record.elapsed()))
        response = await _build(wholes, lambda: self._whole(wholes, headers))
        self._reply.before_last_bytes()
        await response(scope, receive, send)

    def _whole(self, updates: Sequence[Update], headers: dict[str, str]) -> Response:
        respond = json_response if _size(updates) <= _INLINE_TOKENS else long_json_response
        return respond(self._reply.whole(updates), headers=headers)

    async def _stream(self, generation: Generation, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in (_STREAM_HEADERS | self._reply.headers()).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if first_events := self._reply.first_events():
            await _send_events(send, first_events)
        failure = None
        try:
            async for update in self._updates(generation):
                await _send_events(send, await _build([update], lambda: self._reply.events(update)))  # noqa: B023
        except (EngineFailed, ApiError) as error:
            self._record.error = (failure := as_api_error(error)).code
        last_events = self._reply.last_events(failure)
        self._reply.before_last_bytes()
        await send({"type": "http.response.body", "body": last_events})

    async def _updates(self, generation: Generation) -> AsyncIterator[Update]:
        """Unless this raises, each completion's last update has a finish reason."""
        job = self._job
        record = self._record
        observer = RequestObserver(self._metrics.sequences, record.adapter or "", len(job.requests), self._validation)
        held = 0  # tokens that wait for the whole reply
        try:
            with blaming(job.wanted.field if job.wanted else ""):
                async for update in generation:
                    observer.observe(update, record.elapsed())
                    if not self._usages:
                        record.started = self._validation + update.queue_seconds
                        record.first_token = record.elapsed()
                        self._metrics.first_token.observe(record.first_token)
                    self._usages[update.index] = update.usage
                    if not job.reply.streamed:
                        held += len(update.tokens)
                        check_output_scores(job.requests, held)
                    if update.finish_reason:
                        self._ends[update.index] = update
                    if update.finish_reason and len(self._ends) == len(job.requests):
                        ends = [end for _, end in sorted(self._ends.items())]
                        self._metrics.count_success(job.requests, ends, self._validation, record.elapsed())
                    yield update
            if len(self._ends) < len(job.requests):
                raise EngineFailed("the engine dropped the request before its end")
        except (EngineFailed, ApiError):
            self._failure = "generation"
            raise


def _size(updates: Sequence[Update]) -> int:
    return sum(len(update.tokens) + len(update.prompt_logprobs) for update in updates)


async def _build(updates: Sequence[Update], work: Callable[[], T]) -> T:
    return work() if _size(updates) <= _INLINE_TOKENS else await asyncio.to_thread(work)


async def _send_events(send: Send, events: bytes) -> None:
    await send({"type": "http.response.body", "body": events, "more_body": True})
